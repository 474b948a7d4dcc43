"""`qdequant inspect`."""

import collections
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gguf import GGUFValueType

from qdequant.cli.terminal import counted, printable, shape_text, table
from qdequant.files.header import Entry
from qdequant.files.metadata import Metadata
from qdequant.files.model import StoredModel, read_model

_PREVIEW_ITEMS = 8
_PREVIEW_CHARACTERS = 100


class _TypeShare(NamedTuple):
    """The sizes are None for an unknown type."""

    type: str
    tensors: int
    nbytes: int | None
    share: float | None
    bits_per_weight: float | None


def inspect(path: str, as_json: bool) -> None:
    model = read_model(path)
    entries = [stored.entry for stored in model.tensors.values()]
    print(_as_json(model, entries) if as_json else _as_text(model, entries))


def _shares(entries: Sequence[Entry]) -> list[_TypeShare]:
    by_type = collections.defaultdict(list)
    for entry in entries:
        by_type[entry.type_name].append(entry)
    total = sum(entry.nbytes for entry in entries)
    shares = []
    for name, group in by_type.items():
        if group[0].is_known:
            format, nbytes = group[0].format, sum(entry.nbytes for entry in group)
            bits = 8 * format.block_bytes / format.block_values
            shares.append(_TypeShare(name, len(group), nbytes, nbytes / max(total, 1), bits))
        else:
            shares.append(_TypeShare(name, len(group), None, None, None))
    return sorted(shares, key=lambda share: -(share.nbytes or 0))


def _size(entry: Entry) -> int | None:
    return entry.nbytes if entry.is_known else None


def _as_json(model: StoredModel, entries: Sequence[Entry]) -> str:
    report = {
        "metadata": {key: _json_value(value) for key, value in model.metadata.items()},
        "tensors": [
            {"name": entry.name, "type": entry.type_name, "shape": entry.shape, "nbytes": _size(entry)}
            for entry in entries
        ],
        "types": [share._asdict() for share in _shares(entries)],
    }
    return json.dumps(report, indent=2)


def _json_value(value: Any) -> Any:
    """JSON has no numbers for NaN and the infinities, so their names go in strings."""
    if isinstance(value, list):
        return [_json_value(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _as_text(model: StoredModel, entries: Sequence[Entry]) -> str:
    metadata = [(key, str(field), _preview(model.metadata, key)) for key, field in model.metadata.fields.items()]
    tensors = [(entry.name, entry.type_name, shape_text(entry.shape), _number(_size(entry), ",")) for entry in entries]
    types = [
        (name, f"{count:,}", _number(nbytes, ","), _number(share, ".1%"), _number(bits, ".4g"))
        for name, count, nbytes, share, bits in _shares(entries)
    ]
    sections = [
        table("<<<", [("metadata", "type", "value"), *metadata]),
        table("<<>>", [("tensor", "type", "shape", "bytes"), *tensors]),
        table("<>>>>", [("type", "tensors", "bytes", "share", "bits per weight"), *types]),
        _summary(model, entries),
    ]
    return "\n\n".join(sections)


def _summary(model: StoredModel, entries: Sequence[Entry]) -> str:
    facts = [
        f"GGUF version {model.headers[0].version}",
        counted(len(model.headers), "file"),
        counted(len(entries), "tensor"),
        counted(weights := sum(entry.values for entry in entries), "weight"),
    ]
    if weights and all(entry.is_known for entry in entries):
        nbytes = sum(entry.nbytes for entry in entries)
        facts += [counted(nbytes, "byte"), f"{8 * nbytes / weights:.2f} bits per weight"]
    return f"{printable(model.path)}: {', '.join(facts)}"


def _preview(metadata: Metadata, key: str) -> str:
    field = metadata.fields[key]
    value = metadata.preview(key, _PREVIEW_ITEMS)
    show = "{:.7g}".format if field.kind == GGUFValueType.FLOAT32 else repr
    if field.length is None:
        text = show(value)
    else:
        text = f"[{', '.join(map(show, value))}{', ...' if field.length > len(value) else ''}]"
    return text if len(text) <= _PREVIEW_CHARACTERS else f"{text[: _PREVIEW_CHARACTERS - 3]}..."


def _number(value: float | None, spec: str) -> str:
    return "?" if value is None else format(value, spec)
