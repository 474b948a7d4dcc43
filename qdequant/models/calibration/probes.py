"""Measures what a tensor's error does to the model's output, by quantizing that tensor alone.

A probe leaves the exact activations at the first stage that uses its tensor, and from there has its own:

    exact    ──┬───────┬───────┬── ... ──► logits
    probe 1    └─coarse────────┼── ... ──► logits, and their KL from the exact ones
    probe 2            └─coarse┴── ... ──► logits, ...
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from qdequant.device import Array
from qdequant.files.imatrix import Sums
from qdequant.files.progress import progress_bar
from qdequant.formats import Format, find_format
from qdequant.models.checkpoint.weights import Resident
from qdequant.models.layers.decoder import Block
from qdequant.models.layerwise.model import PASS_BYTES, Activations, LayerwiseModel
from qdequant.models.layerwise.steps import Chunks, even_parts, spread
from qdequant.models.scoring.token_scorer import TOKEN_SCORE, TokenScorer
from qdequant.ops.dequantize import dequantize
from qdequant.ops.quantize import WRITABLE_TYPES, quantize, start_quantize
from qdequant.ops.quantize.faults import TensorPart
from qdequant.ptx import WORD_BYTES
from qdequant.tensor import Tensor
from qdequant.tensor.layout import Layout
from qdequant.tensor.packed import BYTE

_SLAB_VALUES = 2**25
_PROBE_TYPES = "Q3_K", "Q4_0"
"""The first that a row is whole blocks of. Their error is far above float16's, and small enough to act linearly."""


class _Coarse(NamedTuple):
    """The array that holds a tensor on the GPU, as it would be with that tensor's values quantized."""

    resident: Resident
    array: Array

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        exact, self.resident.array = self.resident.array, self.array
        try:
            yield
        finally:
            self.resident.array = exact


def measure_divergences(
    model: LayerwiseModel, names: Sequence[str], importance: Mapping[str, Sums]
) -> dict[str, tuple[Format, float]]:
    """For each of those tensors that can be probed, a type and the mean KL that the tensor causes in it."""
    # All probes together get about one full pass, which bounds a large model's time.
    count = min(max(PASS_BYTES // (max(len(names), 1) * model.chunk_bytes), 1), model.steps.batch_chunks)
    chunks, found = spread(model.chunks, count), dict[str, tuple[Format, float]]()
    parts = list(even_parts(len(names), max(model.most_chunks // count - 2, 1))) if names else []
    with progress_bar("sensitivity", len(parts) * len(model.stages), model.progress, unit="block") as advance:
        for part in parts:
            probes = _Probes(model, chunks, names[part.start : part.stop], importance)
            for stage in model.stages:
                probes.advance(stage)
                advance(1)
            found |= probes.divergences()
    return found


class _Probes:
    def __init__(
        self, model: LayerwiseModel, chunks: Chunks, names: Sequence[str], importance: Mapping[str, Sums]
    ) -> None:
        self._model, self._names, self._importance, self._memory = model, names, importance, model.backend.memory
        self._exact, self._probes = model.start(chunks), dict[str, Activations]()
        self._formats: dict[str, Format] = {}

    def advance(self, stage: Block) -> None:
        model, before = self._model, self._exact.copy()
        model.advance(self._exact, stage)
        for name in self._names:
            with self._coarsened(name, before).in_place():
                if name in self._probes:
                    model.advance(self._probes[name], stage)
        model.matrices.end_stage()

    def divergences(self) -> dict[str, tuple[Format, float]]:
        model, slices = self._model, self._model.hidden_slices(self._exact)
        scorer, totals = TokenScorer(model.kernels, model.vocab_size), dict.fromkeys(self._names, 0.0)
        model.logits(slices[0])  # which loads the head
        coarse = {name: self._coarsened(name, self._exact) for name in self._names}
        probed = {name: model.hidden_slices(probe) for name, probe in self._probes.items()}
        for number, hidden in enumerate(slices):
            exact, targets = model.logits(hidden), self._memory.upload_to_scratch(np.zeros(len(hidden), np.int32))
            scores = self._memory.scratch((len(self._probes), len(hidden), TOKEN_SCORE.size // WORD_BYTES), np.int32)
            for (name, own_slices), own_scores in zip(probed.items(), scores, strict=True):
                with coarse[name].in_place():
                    scorer(targets, own_scores, model.logits(own_slices[number]), exact)
            for name, own in zip(self._probes, self._memory.download(scores).view(TOKEN_SCORE.dtype), strict=True):
                if not np.isfinite(own["nll"]).all():
                    raise FloatingPointError(f"the logits must be finite with {name} quantized, found NaN or Inf")
                totals[name] += float(own["kl"].sum())
        model.matrices.free_all()
        return {name: (self._formats[name], totals[name] / self._exact.chunks.size) for name in self._probes}

    def _coarsened(self, name: str, start: Activations) -> _Coarse:
        """It changes nothing unless the tensor is loaded and can be probed. A new probe begins at `start`."""
        if not (location := self._model.matrices.loaded.get(name)) or not (format := _probe_format(location.layout)):
            return _Coarse(Resident(), None)
        if name not in self._probes:
            self._probes[name], self._formats[name] = start.copy(), format
        (resident, offset, layout), sums = location, self._importance.get(name)
        own = (array := resident.array.copy())[offset : offset + layout.nbytes].reshape(layout.shape[0], -1)
        importance = sums.importance().reshape(*layout.shape[:-2], -1) if sums else None
        slice_values = math.prod(layout.shape[1:])
        for part in even_parts(len(own), max(_SLAB_VALUES // slice_values, 1)):
            rows, place = slice(part.start, part.stop), TensorPart(repr(name), layout.shape, part.start * slice_values)
            slab = Tensor(own[rows].reshape(-1), layout.format.qtype, (len(part), *layout.shape[1:]))
            weights = importance if importance is None or importance.ndim == 1 else importance[rows]
            coarse = start_quantize(slab, format.qtype, importance=weights, part=place).result()
            # Back in the file's type, the products keep their kernels.
            values = dequantize(coarse) if layout.format.name == "F32" else quantize(coarse, slab.qtype).data
            self._memory.copy(own[rows], values.view(BYTE).reshape(len(part), -1))
        return _Coarse(resident, array)


def _probe_format(layout: Layout) -> Format | None:
    fitting = (format for format in map(find_format, _PROBE_TYPES) if layout.shape[-1] % format.block_values == 0)
    if (format := next(fitting, None)) is None or layout.format.name not in ("F32", *WRITABLE_TYPES):
        return None
    return format if format.bytes_of(layout.shape[-1]) < layout.row_bytes else None
