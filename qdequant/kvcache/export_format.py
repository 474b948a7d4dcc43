"""The bytes of an exported sequence around its records. docs/kvcache-export.md defines them."""

import json
import struct
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from qdequant.device.host_bytes import Bytes
from qdequant.errors import FormatError
from qdequant.kvcache import migration
from qdequant.kvcache.layout import CacheLayout
from qdequant.kvcache.records import records_size
from qdequant.kvcache.sequences import SequenceExtent
from qdequant.kvcache.settings import MAX_LENGTH, LayerSpec

VERSION = 2

_MAGIC = b"QDKV"
_HEAD = struct.Struct("<4sIIIII")  # magic, version, length, recent_start, floor, bytes of the settings
_CHECKSUM = struct.Struct("<I")


def encode(layout: CacheLayout, sequence: SequenceExtent, fill: Callable[[Bytes], None]) -> bytes:
    """The exported bytes of a sequence, whose records `fill` writes."""
    settings = json.dumps(_settings(layout), separators=(",", ":")).encode()
    *numbers, marks_uncentered = sequence
    head = _HEAD.pack(_MAGIC, VERSION if marks_uncentered else 1, *numbers, len(settings)) + settings
    fill(records := np.empty(records_size(layout, sequence), np.uint8))
    return b"".join([head, records.data, _CHECKSUM.pack(zlib.crc32(records.data, zlib.crc32(head)))])


def decode(layout: CacheLayout, data: Any) -> tuple[SequenceExtent, Bytes]:
    """The sequence and its records, if `data` is whole and from a cache with the same settings."""
    try:
        view = memoryview(data).cast("B")
    except TypeError:
        raise TypeError(f"data must be the bytes that export gave, found {type(data).__name__}") from None
    if len(view) < _HEAD.size + _CHECKSUM.size:
        raise FormatError(f"an exported sequence has at least {_HEAD.size + _CHECKSUM.size} bytes, found {len(view)}")
    magic, version, *numbers, settings_size = _HEAD.unpack_from(view)
    if magic != _MAGIC:
        raise FormatError(f"an exported sequence starts with {_MAGIC!r}, found {magic!r}")
    if not 1 <= version <= VERSION:
        raise FormatError(f"this release reads exported sequences of versions 1 to {VERSION}, found version {version}")
    body = view[: -_CHECKSUM.size]
    if _CHECKSUM.pack(zlib.crc32(body)) != view[-_CHECKSUM.size :]:
        raise FormatError("the exported sequence is damaged or cut short: its checksum does not match")

    found = _parse_settings(body[_HEAD.size : _HEAD.size + settings_size])
    written_as = _layout_of_version_1(layout, found) if version == 1 else layout
    _check_settings(_settings(written_as), found)
    length, recent_start, floor = numbers
    sequence = SequenceExtent(length, recent_start, floor, marks_uncentered=version > 1)
    records = np.frombuffer(body[_HEAD.size + settings_size :], np.uint8)
    highest_floor = length if layout.narrowest_window else 0
    if not (length - _recent(layout) <= recent_start <= length <= MAX_LENGTH and floor <= highest_floor):
        raise FormatError(f"no sequence has length {length}, recent_start {recent_start} and floor {floor}")
    if len(records) != (expected := records_size(written_as, sequence)):
        raise FormatError(f"a sequence of {length} positions has {expected} bytes of records, found {len(records)}")
    return sequence, records if written_as is layout else migration.add_sink_tokens(
        written_as, layout, sequence, records
    )


def _layout_of_version_1(layout: CacheLayout, found: dict[str, Any]) -> CacheLayout:
    """The layout that this cache's arguments gave in version 1, unless the exported sequence has today's centres."""
    if layout.settings.center is not None or found.get("center") == _settings(layout)["center"]:
        return layout
    return migration.with_8_bits_uncentered(layout)


def _recent(layout: CacheLayout) -> int:
    return layout.settings.recent if layout.ring_rows else 0


def _settings(layout: CacheLayout) -> dict[str, Any]:
    """The settings that decide the stored bytes. `rotate` and `center` are given by their effect on each side."""
    layers = [_layer_settings(layer) for layer in layout.layers]
    by_name = {name: [layer[name] for layer in layers] for name in layers[0]}
    return {"num_layers": len(layers), "recent": _recent(layout), **by_name}


def _layer_settings(layer: LayerSpec) -> dict[str, Any]:
    keys, values, latent = layer.variant
    return {
        "num_kv_heads": layer.kv_heads,
        "head_dim": keys.width,
        "v_dim": values.width,
        "window": layer.window,
        "latent": latent,
        "k_bits": keys.bits,
        "v_bits": values.bits,
        "rotate": [keys.rotated, values.rotated],
        "center": [keys.centered, values.centered],
    }


def _parse_settings(text: memoryview) -> dict[str, Any]:
    try:
        return dict(json.loads(bytes(text)))
    except (ValueError, TypeError, RecursionError) as error:
        raise FormatError(f"the settings of the exported sequence are not a JSON object: {error}") from None


def _check_settings(own: dict[str, Any], found: dict[str, Any]) -> None:
    for name, expected in own.items():
        if (value := found.get(name)) == expected:
            continue
        if isinstance(expected, list) and isinstance(value, list) and len(value) == len(expected):
            layer = next(i for i, own_value in enumerate(expected) if own_value != value[i])
            name, expected, value = f"{name} of layer {layer}", expected[layer], value[layer]
        if isinstance(expected, list):
            name += ", for its keys and its values,"
        raise FormatError(f"{name} must be {expected}, as in this cache, found {value} in the exported sequence")
