"""Reads a LoRA in llama.cpp's GGUF form: `NAME.lora_a` and `NAME.lora_b` for each matrix that it changes."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from qdequant.device.host_bytes import copy_of
from qdequant.files.cursor import bad_file
from qdequant.files.model import Stored, StoredModel
from qdequant.formats import reference

Floats = npt.NDArray[np.float32]
Halves = npt.NDArray[np.float16]

_ALPHA, _INVOCATION = "adapter.lora.alpha", "adapter.alora.invocation_tokens"
_TOP_EXPONENT = 15
"""That of float16's largest power of two."""


class Update(NamedTuple):
    """What is added to a matrix: `(b * gains) @ a`. Any axes for experts come first, and broadcast.

    Each column of `b` and each row of `a` is scaled to fill float16, so factors of any size keep their digits.
    """

    b: Halves
    gains: Floats
    a: Halves

    @property
    def rank(self) -> int:
        return int(self.gains.shape[-1])

    @property
    def shape(self) -> tuple[int, ...]:
        return *np.broadcast_shapes(self.b.shape[:-2], self.a.shape[:-2]), self.b.shape[-2], self.a.shape[-1]

    def fits(self, matrix: Stored) -> bool:
        """Leading axes of one count for nothing, as in ggml."""
        return (1,) * len(matrix.entry.shape) + self.shape == (1,) * len(self.shape) + matrix.entry.shape

    def of_rows(self, numbers: npt.NDArray[np.intp]) -> "Update":
        """Numbers with two axes make a stack of one matrix."""
        return self._replace(b=self.b[..., numbers, :])

    def transposed(self) -> "Update":
        return Update(self.a.swapaxes(-1, -2), self.gains, self.b.swapaxes(-1, -2))


class Adapter(NamedTuple):
    path: str
    architecture: str
    updates: dict[str, Update]
    """By the names of their matrices, with the scale in their gains."""
    norms: dict[str, Floats]
    """Whole weights, in place of the model's. mergekit writes those."""
    scale: float


def is_adapter(file: StoredModel) -> bool:
    return bool(file.metadata.get("general.type") == "adapter")


def read_adapter(file: StoredModel, scale: float = 1) -> Adapter:
    """Checks all that needs no model. The file is not needed afterwards."""
    architecture, alpha = _read_keys(file)
    file.check_undamaged()
    updates, norms = {}, {}
    for name in file.tensors:
        if pair := re.fullmatch(r"(.+)\.lora_[ab]", name):
            if pair[1] not in updates:
                updates[pair[1]] = _read_update(file, pair[1], alpha, scale)
        elif re.fullmatch(r".*_norm\w*\.weight", name):
            norms[name] = _read_values(file, name)
        else:
            raise NotImplementedError(f"{file.path}: a tensor must be a lora_a, a lora_b or a norm, found {name}")
    if not updates:
        raise bad_file(file.path, "an adapter must have a lora_a and a lora_b, found none")
    return Adapter(file.path, architecture, updates, norms, scale)


def stack_updates(updates: Sequence[Update | None]) -> Update:
    """One for each expert, as one of the largest rank. Zeros fill up the rest."""
    present = {expert: update for expert, update in enumerate(updates) if update}
    count, (rank, (rows, columns)) = len(updates), max((own.rank, own.shape[-2:]) for own in present.values())
    b, a = np.zeros((count, rows, rank), np.float16), np.zeros((count, rank, columns), np.float16)
    gains = np.zeros((count, rank), np.float32)
    for expert, own in present.items():
        b[expert, :, : own.rank], gains[expert, : own.rank], a[expert, : own.rank] = own
    return Update(b, gains, a)


def _read_keys(file: StoredModel) -> tuple[str, float]:
    """The architecture and alpha."""
    keys = file.metadata
    if not is_adapter(file):
        found = keys.get("general.type")
        raise ValueError(f"{file.path} must be an adapter, whose general.type is 'adapter', found {found!r:.80}")
    if (kind := keys.get("adapter.type")) != "lora":
        raise NotImplementedError(f"{file.path}: adapter.type must be 'lora', found {kind!r:.80}")
    if keys.get(_INVOCATION, []) != []:
        raise NotImplementedError(
            f"{file.path}: a LoRA must apply to all tokens, found an activated LoRA, which has {_INVOCATION}"
        )
    if not isinstance(architecture := keys.get("general.architecture"), str):
        raise bad_file(file.path, f"general.architecture must be a text, found {architecture!r:.80}")
    if type(alpha := keys.get(_ALPHA, 0)) not in (int, float) or not math.isfinite(alpha):
        raise bad_file(file.path, f"{_ALPHA} must be a finite number, found {alpha!r:.80}")
    return architecture, alpha


def _read_update(file: StoredModel, name: str, alpha: float, scale: float) -> Update:
    for own, other in ("a", "b"), ("b", "a"):
        if f"{name}.lora_{own}" not in file.tensors:
            raise bad_file(file.path, f"{name} must have a lora_a and a lora_b, found only its lora_{other}")
    a, b = (np.atleast_2d(_read_values(file, f"{name}.lora_{side}")) for side in "ab")
    found, expected = f"{a.shape} and {b.shape}", "(rank, columns) and (rows, rank)"
    if name.endswith("token_embd.weight"):  # whose rows are looked up in lora_a
        a, b, expected = b.swapaxes(-1, -2), a, "(tokens, rank) and (columns, rank)"
    stacks = {factor.shape[:-2] for factor in (a, b) if math.prod(factor.shape[:-2]) > 1}
    if a.shape[-2] != (rank := b.shape[-1]) or len(stacks) > 1 or not (a.size and b.size):
        raise bad_file(file.path, f"lora_a and lora_b of {name} must have the shapes {expected}, found {found}")
    factor = scale * alpha / rank if alpha else scale
    (a_halves, a_exponents), (b_halves, b_exponents) = _as_halves(a, axis=-1), _as_halves(b, axis=-2)
    gains = np.ldexp(float(factor), a_exponents + b_exponents)
    if np.abs(gains).max() > np.finfo(np.float32).max:
        raise ValueError(f"{file.path}: the update of {name} must fit float32, found one beyond it at {factor:g} times")
    return Update(b_halves, gains.astype(np.float32), a_halves)


def _read_values(file: StoredModel, name: str) -> Floats:
    entry = (stored := file.tensors[name]).entry
    values: Floats = reference.dequantize(copy_of(stored.data), entry.format).reshape(entry.shape)
    if not (is_finite := np.isfinite(values)).all():
        raise bad_file(file.path, f"{name} must be finite, found {values[~is_finite][0]}")
    return values


def _as_halves(values: Floats, axis: int) -> tuple[Halves, npt.NDArray[np.intc]]:
    """The values over a power of two for each line along the axis, and its exponent."""
    exponents = np.frexp(np.abs(values).max(axis, keepdims=True))[1] - _TOP_EXPONENT
    return np.ldexp(values, -exponents).astype(np.float16), exponents.squeeze(axis)
