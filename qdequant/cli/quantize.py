"""`qdequant quantize`."""

import argparse
import collections
import re
import sys
from collections.abc import Mapping, Sequence

from qdequant.cli.eval_flags import DEFAULT_CONTEXT
from qdequant.cli.signals import unwinding_on_signals
from qdequant.cli.terminal import counted, printable, shape_text, table, warn
from qdequant.files.imatrix import Imatrix, read_imatrix
from qdequant.files.model import read_model
from qdequant.files.replacing import check_target
from qdequant.formats import find_format
from qdequant.ops.quantize import WRITABLE_TYPES
from qdequant.quantizer.budget import OPEN_MIX, Budget, Fitting
from qdequant.quantizer.cautions import cautions
from qdequant.quantizer.choices import Override
from qdequant.quantizer.error import SquaredError
from qdequant.quantizer.mixes import MIXES
from qdequant.quantizer.pipeline import execute
from qdequant.quantizer.plan import Plan, TensorPlan, make_plan
from qdequant.quantizer.rules import Mix

_TENSOR_TYPES = ("F32", *WRITABLE_TYPES)


def quantize(
    path: str,
    target: str,
    goal: Mix | Budget,
    *,
    imatrix: str | None,
    overrides: Sequence[Override] | None,
    text: str | None,
    context: int,
    limit: int | None,
    is_dry_run: bool,
) -> None:
    if text is None and (limit, context) != (None, DEFAULT_CONTEXT):
        raise ValueError("--context and --chunks need --text, found none")
    overrides, mix, progress = overrides or (), goal if isinstance(goal, Mix) else OPEN_MIX, sys.stderr.isatty()
    model, importance = read_model(path), None if imatrix is None else read_imatrix(imatrix)
    plan, calibration = make_plan(model, mix, overrides, importance), None
    _refuse_early(plan, goal, overrides, text, None if is_dry_run else target)
    if text is not None:
        from qdequant.cli.calibration import Calibration  # the models would slow the start of all other runs

        calibration = Calibration(model, text, context, limit, with_head=True)
        plan = make_plan(model, mix, overrides, importance := calibration.imatrix)
    if isinstance(goal, Budget):
        fitting = Fitting(plan, goal, overrides)
        plan = fitting.solve(calibration.divergences(fitting.open_names) if calibration else {}, progress)
    for caution in cautions(plan, mix, overrides, importance):
        warn(caution)

    if is_dry_run:
        print(_types_by_tensor(plan.tensors), end="\n\n")
    else:
        feedbacks = calibration.feedbacks(plan) if calibration else ()
        with unwinding_on_signals():
            squares = execute(plan, target, progress=progress, feedbacks=feedbacks)
        print(_errors_by_type(plan.tensors, squares), end="\n\n")
    print(_summary(plan, f"{printable(target)}{' (not written)' * is_dry_run}", mix))


def _refuse_early(
    plan: Plan, goal: Mix | Budget, overrides: Sequence[Override], text: str | None, target: str | None
) -> None:
    """A size that cannot be reached, or a target that cannot be written, must not wait for the calibration."""
    if text is not None:
        plan = plan.with_keys_of(Imatrix(text, {}, text, chunks=1))._replace(inputs=[*plan.inputs, text])
    nbytes = Fitting(plan, goal, overrides).least_bytes if isinstance(goal, Budget) else plan.header().data_bytes
    if target is not None:
        check_target(target, plan.inputs, nbytes)


def parse_goal(text: str) -> Mix | Budget:
    if text[:1].isdecimal():
        try:
            return Budget.parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
    if text.upper() not in MIXES:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(sorted(MIXES))} or a size, found {text!r}")
    return MIXES[text.upper()]


def parse_override(text: str) -> Override:
    pattern, _, name = text.rpartition("=")
    if not pattern:
        raise argparse.ArgumentTypeError(f"expected PATTERN=TYPE, found {text!r}")
    if name.upper() not in _TENSOR_TYPES:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(_TENSOR_TYPES)} after =, found {name!r}")
    try:
        return Override(re.compile(pattern, re.IGNORECASE), find_format(name))
    except re.error as error:
        raise argparse.ArgumentTypeError(f"expected a regular expression, found {pattern!r}: {error}") from None


def _summary(plan: Plan, target: str, mix: Mix) -> str:
    (weights, nbytes), header = _sizes(plan.tensors), plan.header()
    facts = [counted(len(plan.tensors), "tensor"), counted(len(header.header()) + header.data_bytes, "byte")]
    facts = [mix.name] * (mix is not OPEN_MIX) + facts + [f"{8 * nbytes / max(weights, 1):.2f} bits per weight"]
    return f"{target}: {', '.join(facts)}"


def _types_by_tensor(tensors: Sequence[TensorPlan]) -> str:
    rows = [(own.name, shape_text(own.source.shape), own.format.name, f"{_sizes([own])[1]:,}") for own in tensors]
    return table("<<<>", [("tensor", "shape", "type", "bytes"), *rows])


def _errors_by_type(tensors: Sequence[TensorPlan], squares: Mapping[str, SquaredError]) -> str:
    groups = collections.defaultdict(list)
    for tensor in tensors:
        groups[tensor.format.name, tensor.is_copy].append(tensor)
    rows: list[Sequence[str]] = [("type", "tensors", "weights", "bytes", "error", "worst", "in")]
    for (type_name, is_copy), group in sorted(groups.items(), key=lambda item: -_sizes(item[1])[1]):
        found = {tensor.name: squares[tensor.name] for tensor in group}
        worst = max(found, key=lambda name: found[name].relative_error)
        errors = (f"{each.relative_error:.2%}" for each in (sum(found.values(), SquaredError()), found[worst]))
        counts = (f"{count:,}" for count in (len(group), *_sizes(group)))
        rows.append((type_name, *counts, *(("copied", "", "") if is_copy else (*errors, worst))))
    return table("<>>>>><", rows)


def _sizes(tensors: Sequence[TensorPlan]) -> tuple[int, int]:
    """The number of weights in these tensors, and their bytes in the output."""
    weights = sum(tensor.source.values for tensor in tensors)
    return weights, sum(tensor.format.bytes_of(tensor.source.values) for tensor in tensors)
