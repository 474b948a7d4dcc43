"""Exported sequences of version 1, in which a side of 8 bits had no centre by default, and so no sink tokens.

Such a side gets its first positions as sink tokens, in float16, and a centre of zero. Its other records stay the same.
"""

import copy
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from qdequant.device.host_bytes import Bytes
from qdequant.kvcache.layout import CacheLayout
from qdequant.kvcache.records import split_by_side
from qdequant.kvcache.sequences import SequenceExtent
from qdequant.kvcache.settings import LayerSpec
from qdequant.kvcache.variant import GROUP, SINK_TOKENS, Side

_QUAD = 4
_ZERO_CODE = np.float32(128)


def with_8_bits_uncentered(layout: CacheLayout) -> CacheLayout:
    def uncentered(layer: LayerSpec) -> LayerSpec:
        keys, values = (side._replace(centered=side.rotated) for side in layer.variant[:2])
        return layer._replace(variant=layer.variant._replace(keys=keys, values=values))

    settings = copy.copy(layout.settings)
    settings.layers = tuple(map(uncentered, settings.layers))
    return CacheLayout(settings)


def add_sink_tokens(old: CacheLayout, new: CacheLayout, sequence: SequenceExtent, records: Bytes) -> Bytes:
    return np.concatenate([part.reshape(-1) for part in _parts(old, new, sequence, records)])


def _parts(old: CacheLayout, new: CacheLayout, sequence: SequenceExtent, records: Bytes) -> Iterator[Bytes]:
    by_side = split_by_side(old, sequence, records)
    for old_layer, layer, location in zip(old.layers, new.layers, new.locations, strict=True):
        first = new.groups[location.group].window_start(sequence.floor)
        for old_side, side in zip(old_layer.variant.stored, layer.variant.stored, strict=True):
            own = next(by_side)
            if old_side == side:
                yield own
                continue
            own = own.reshape(sequence.length - first, layer.kv_heads, side.old.token_bytes)
            early, later = np.split(own, [max(SINK_TOKENS - first, 0)])
            tile = np.zeros((side.sink_tokens.tokens, layer.kv_heads, side.sink_tokens.token_bytes), np.uint8)
            tile[first : first + len(early)] = _as_float16(side, early)  # a window may have lost the first ones
            yield tile if sequence.length >= SINK_TOKENS else tile[: sequence.length]
            yield later


def _as_float16(side: Side, records: Bytes) -> Bytes:
    """Converts records of 8 bits to records of 16. docs/kvcache-layout.md has the order of their values."""
    groups = *records.shape[:2], side.old.groups
    codes, scales = np.split(records, [side.old.code_bytes], axis=-1)
    by_piece = codes.reshape(*groups, 2, GROUP // _QUAD, 2).swapaxes(-1, -2).reshape(*groups, GROUP)
    with np.errstate(over="ignore", invalid="ignore"):
        values: npt.NDArray[np.float16] = ((by_piece - _ZERO_CODE) * scales.copy().view("<f2")[..., None]).astype("<f2")
    values[np.isinf(values)] = np.nan  # as `append` stores them
    return np.reshape(values.view(np.uint8), (*groups[:2], side.sink_tokens.token_bytes))
