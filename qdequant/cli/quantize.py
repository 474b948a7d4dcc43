"""`qdequant quantize`."""

import argparse
import collections
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from qdequant.cli.signals import unwinding_on_signals
from qdequant.cli.terminal import counted, printable, table, warn
from qdequant.files.imatrix import read_imatrix
from qdequant.files.model import read_model
from qdequant.formats import find_format
from qdequant.ops.quantize import WRITABLE_TYPES
from qdequant.quantizer.cautions import cautions
from qdequant.quantizer.choices import Override
from qdequant.quantizer.error import SquaredError
from qdequant.quantizer.mixes import MIXES
from qdequant.quantizer.pipeline import execute
from qdequant.quantizer.plan import TensorPlan, make_plan
from qdequant.quantizer.rules import Mix

_TENSOR_TYPES = ("F32", *WRITABLE_TYPES)


def quantize(path: str, target: str, mix: Mix, imatrix: str | None, overrides: Sequence[Override] | None) -> None:
    overrides = overrides or ()
    model, importance = read_model(path), None if imatrix is None else read_imatrix(imatrix)
    plan = make_plan(model, mix, overrides, importance)
    for caution in cautions(plan, mix, overrides, importance):
        warn(caution)
    with unwinding_on_signals():
        squares = execute(plan, target, progress=sys.stderr.isatty())
    weights, nbytes = _sizes(plan.tensors)
    facts = counted(len(plan.tensors), "tensor"), counted(Path(target).stat().st_size, "byte")
    print(_errors_by_type(plan.tensors, squares), end="\n\n")
    print(f"{printable(target)}: {mix.name}, {', '.join(facts)}, {8 * nbytes / max(weights, 1):.2f} bits per weight")


def parse_mix(text: str) -> Mix:
    if text.upper() not in MIXES:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(sorted(MIXES))}, found {text!r}")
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
