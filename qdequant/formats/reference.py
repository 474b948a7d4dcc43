"""The CPU reference that results are held to: gguf-py, and NumPy for the types that it lacks."""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
from gguf import GGMLQuantizationType, quants

from qdequant.formats.description import Format

Bytes = npt.NDArray[np.uint8]

_SCALARS: dict[str, Any] = {
    "F64": "<f8",
    "I8": "<i1",
    "I16": "<i2",
    "I32": "<i4",
    "I64": "<i8",
}


def _leading_scale(blocks: Bytes, dtype: str) -> npt.NDArray[np.float32]:
    return blocks[:, : np.dtype(dtype).itemsize].copy().view(dtype).astype(np.float32)


def _q1_0(blocks: Bytes) -> npt.NDArray[Any]:
    d = _leading_scale(blocks, "<f2")
    return np.where(np.unpackbits(blocks[:, 2:], axis=1, bitorder="little"), d, -d)


def _q2_0(blocks: Bytes) -> npt.NDArray[Any]:
    codes = (blocks[:, 2:, None] >> np.arange(0, 8, 2, dtype=np.uint8) & 3).reshape(len(blocks), -1)
    return (codes.astype(np.float32) - 1) * _leading_scale(blocks, "<f2")


def _f8_e4m3(blocks: Bytes) -> npt.NDArray[Any]:
    import ml_dtypes  # slow to import

    return np.asarray(blocks.view(ml_dtypes.float8_e4m3fn))


def _mxfp4_ollama(blocks: Bytes) -> npt.NDArray[Any]:
    """Decodes ollama's MXFP4 by moving the nibbles to ggml's places, as ollama itself does when it loads them."""
    nibbles = np.stack([blocks[:, 1:] & 15, blocks[:, 1:] >> 4], axis=-1).reshape(len(blocks), 2, 16)
    return quants.dequantize(np.hstack([blocks[:, :1], nibbles[:, 0] | nibbles[:, 1] << 4]), GGMLQuantizationType.MXFP4)


_BLOCKS: dict[str, Callable[[Bytes], npt.NDArray[Any]]] = {
    "F8_E4M3": _f8_e4m3,
    "MXFP4_OLLAMA": _mxfp4_ollama,
    "Q1_0": _q1_0,
    "Q2_0": _q2_0,
    "Q8_1": lambda blocks: _leading_scale(blocks, "<f2") * blocks[:, 4:].view(np.int8),
    "Q8_K": lambda blocks: _leading_scale(blocks, "<f4") * blocks[:, 4:260].view(np.int8),
}


def dequantize(data: Bytes, format: Format) -> npt.NDArray[np.float32]:
    """The flat float32 values of whole blocks."""
    data = np.ascontiguousarray(data).reshape(-1)
    if not data.size:
        return np.empty(0, np.float32)
    with np.errstate(all="ignore"):
        if format.name in _SCALARS:
            values = data.view(_SCALARS[format.name])
        elif format.name in _BLOCKS:
            values = _BLOCKS[format.name](data.reshape(-1, format.block_bytes))
        else:
            values = quants.dequantize(data, GGMLQuantizationType(format.id))
        return np.array(values, np.float32).reshape(-1)


def random_blocks(format: Format, count: int, rng: np.random.Generator) -> Bytes:
    """Blocks of random bytes. Any bytes are valid, though some scales come out as Inf or NaN."""
    return rng.integers(0, 256, count * format.block_bytes, dtype=np.uint8)


def count_mismatches(found: npt.NDArray[Any], expected: npt.NDArray[np.float32]) -> int:
    """How many of `found` differ in any bit from `expected` rounded once. Any NaN matches any other."""
    with np.errstate(all="ignore"):
        found, rounded = found.reshape(-1), expected.reshape(-1).astype(found.dtype)
        both_nan = np.isnan(found) & np.isnan(rounded)
    bits = f"u{found.itemsize}"
    return int(np.count_nonzero((found.view(bits) != rounded.view(bits)) & ~both_nan))
