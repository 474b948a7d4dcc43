"""`qdequant inspect`."""

import collections
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gguf import GGUFValueType

from qdequant.cli.json_text import Members, json_pieces
from qdequant.cli.terminal import counted, printable, shape_text, table, warn
from qdequant.cli.verdict import judge, verdict_text
from qdequant.files.header import Entry
from qdequant.files.metadata import Items, Metadata
from qdequant.files.model import StoredModel, read_model

_PREVIEW_ITEMS = 8
_PREVIEW_CHARACTERS = 100
_PREVIEW_BYTES = 4 * _PREVIEW_CHARACTERS  # of UTF-8
_JSON_RUN = 2**12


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
    if as_json:
        _print_json(model, entries)
    else:
        print(_as_text(model, entries))
    sys.stdout.flush()
    for warning in (*model.damages, *(entry.misfit for entry in entries if entry.misfit)):
        warn(warning)


def _shares(entries: Sequence[Entry]) -> list[_TypeShare]:
    by_type = collections.defaultdict(list)
    for entry in entries:
        by_type[entry.type_name].append(entry)
    total = sum(entry.nbytes for entry in entries)
    shares = []
    for name, group in by_type.items():
        if group[0].is_known:
            format, nbytes = group[0].format, sum(entry.nbytes for entry in group)
            shares.append(_TypeShare(name, len(group), nbytes, nbytes / max(total, 1), format.bits_per_weight))
        else:
            shares.append(_TypeShare(name, len(group), None, None, None))
    return sorted(shares, key=lambda share: -(share.nbytes or 0))


def _size(entry: Entry) -> int | None:
    return entry.nbytes if entry.is_known else None


def _print_json(model: StoredModel, entries: Sequence[Entry]) -> None:
    report = {
        "metadata": Members((key, model.metadata.stream(key, _JSON_RUN)) for key in model.metadata),
        "tensors": [
            {"name": entry.name, "type": entry.type_name, "shape": entry.shape, "nbytes": _size(entry)}
            for entry in entries
        ],
        "types": [share._asdict() for share in _shares(entries)],
        "model": judge(model)._asdict(),
    }
    sys.stdout.writelines(json_pieces(Members(report.items())))
    print()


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
        verdict_text(judge(model)),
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
    value = metadata.stream(key, run=1, string_bytes=_PREVIEW_BYTES)
    show = "{:.7g}".format if metadata.fields[key].kind == GGUFValueType.FLOAT32 else repr
    text = ""
    for piece in _pieces(value, show, _PREVIEW_ITEMS):
        text += piece
        if len(text) > _PREVIEW_CHARACTERS:
            return f"{text[: _PREVIEW_CHARACTERS - 3]}..."
    return text


def _pieces(value: Any, show: Callable[[Any], str], most_items: int | None = None) -> Iterator[str]:
    if not isinstance(value, Items):
        yield show(value)
        return
    yield "["
    for index, (item,) in enumerate(value.runs):
        yield ", " if index else ""
        if index == most_items:
            yield "..."
            break
        yield from _pieces(item, show)
    yield "]"


def _number(value: float | None, spec: str) -> str:
    return "?" if value is None else format(value, spec)
