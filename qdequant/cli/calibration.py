"""`qdequant imatrix`, and the calibration that `qdequant quantize --text` shares with it."""

import sys
from collections.abc import Collection, Iterator, Mapping

from qdequant.cli.chunks import chunks_for
from qdequant.cli.signals import unwinding_on_signals
from qdequant.cli.terminal import counted, printable, warn, warnings_on_one_line
from qdequant.device import get_backend
from qdequant.files.imatrix import Imatrix, Sums, write_imatrix
from qdequant.files.model import StoredModel, read_model
from qdequant.files.replacing import check_target
from qdequant.formats import Format
from qdequant.models.building import read_config
from qdequant.models.calibration.importance import gather_importance
from qdequant.models.calibration.moments import gather_moments
from qdequant.models.calibration.probes import measure_divergences
from qdequant.models.checkpoint.names import EMBEDDING
from qdequant.models.layerwise.model import LayerwiseModel
from qdequant.models.layerwise.settings import Settings
from qdequant.ops.quantize import SEARCHED_TYPES
from qdequant.quantizer.feedback import Feedback
from qdequant.quantizer.plan import Plan
from qdequant.quantizer.roles import layer_of
from qdequant.quantizer.sensitivity import Divergences

_MOST_LISTED_EXPERTS = 8


def imatrix(path: str, target: str, *, text: str, context: int, limit: int | None) -> None:
    stored = read_model(path)
    check_target(target, [text, *(header.path for header in stored.headers)])
    found = Calibration(stored, text, context, limit, with_head=False).imatrix
    with unwinding_on_signals():
        write_imatrix(target, found, context)
    chunks = f"{counted(found.chunks, 'chunk')} of {context:,} tokens"
    print(f"{printable(target)}: the importance for {counted(len(found.entries), 'tensor')}, from {chunks}")


class Calibration:
    """What a text shows of a model, under the file's names for its tensors."""

    def __init__(self, stored: StoredModel, text: str, context: int, limit: int | None, with_head: bool) -> None:
        """It gathers the importance. Without the head, that is only for the layers' matrices, like llama-imatrix's."""
        try:
            read_config(stored)
        except NotImplementedError as error:
            raise NotImplementedError(f"--text must run the model, so {error}") from None
        chunks = chunks_for([stored], text, context, limit)
        with warnings_on_one_line():
            self._model = LayerwiseModel(get_backend(), stored, chunks, Settings(), progress=sys.stderr.isatty())
        self._file_names, found = self._model.file_names, gather_importance(self._model, with_head)
        self._sums = {name: own for name, own in found.items() if with_head or name.startswith("blk.")}
        if lost := [name for name in self._sums if name not in self._file_names]:
            warn(f"{lost[0]} and {len(lost) - 1:,} more get no importance, since the file holds them in an older form")
        _warn_of_unreached_experts(self._sums)
        entries = {self._file_names[name]: own for name, own in self._sums.items() if name in self._file_names}
        self.imatrix = Imatrix(text, entries, text, len(self._model.chunks))

    def divergences(self, names: Collection[str]) -> Divergences:
        used = [name for name in dict.fromkeys([EMBEDDING, *self._sums]) if self._file_names.get(name) in names]
        totals: dict[str, tuple[Format, float]] = {}
        for name, (format, divergence) in measure_divergences(self._model, used, self._sums).items():
            _, of_other_parts = totals.get(self._file_names[name], (format, 0))
            totals[self._file_names[name]] = format, of_other_parts + divergence
        return totals

    def feedbacks(self, plan: Plan) -> Iterator[tuple[str, Feedback]]:
        wanted = {own.name for own in plan.tensors if own.format.name in SEARCHED_TYPES and not own.is_copy}
        for names, groups, rows in gather_moments(self._model, wanted) if wanted else ():
            shared = Feedback(self._model.backend, groups, rows)
            yield from ((name, shared) for name in names)


def _warn_of_unreached_experts(entries: Mapping[str, Sums]) -> None:
    by_layer = {layer_of(name): sums.counts for name, sums in entries.items() if "_exps" in name}
    unreached = [f"{expert} in layer {layer}" for layer, own in by_layer.items() for expert in (own == 0).nonzero()[0]]
    if unreached:
        listed = ", ".join(unreached[:_MOST_LISTED_EXPERTS]) + ", ..." * (len(unreached) > _MOST_LISTED_EXPERTS)
        warn(f"no token reached {counted(len(unreached), 'expert')} ({listed}). A longer or more varied text may")
