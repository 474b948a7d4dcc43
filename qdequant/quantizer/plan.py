"""What becomes of each tensor of a file. Everything that can be refused is refused here, before any work."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gguf import GGML_QUANT_VERSION, Keys

from qdequant.device.host_bytes import Bytes
from qdequant.files.cursor import bad_file
from qdequant.files.encoding import encode_metadata, encode_shape, encode_value
from qdequant.files.header import Entry
from qdequant.files.imatrix import Floats, Imatrix
from qdequant.files.model import ORIGINAL_SHAPE, Stored, StoredModel
from qdequant.files.model_kinds import ModelKind, kind_of, runnable_format
from qdequant.files.writer import SPLIT_KEYS, HeaderBuilder
from qdequant.formats import Format
from qdequant.ops.quantize.recipes import SEARCHED_TYPES, is_searched
from qdequant.quantizer.choices import Choice, Override, choose_types
from qdequant.quantizer.roles import Role, role_of
from qdequant.quantizer.rules import Mix

_IMATRIX_PREFIX = "quantize.imatrix."


class TensorPlan(NamedTuple):
    source: Entry
    data: Bytes
    format: Format
    wanted: Format | None
    """The type before any fallback, or None for a tensor that is not quantized."""
    imatrix: Imatrix | None
    """The importance matrix, if it has data for this tensor and the tensor is not copied."""

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def is_copy(self) -> bool:
        return self.format is self.source.format

    @property
    def guesses_importance(self) -> bool:
        """Whether importance is guessed. That helps in a language model's layers, in the types that always search."""
        has_choice = self.format.name in SEARCHED_TYPES and is_searched(self.format.qtype, has_importance=False)
        return has_choice and self.imatrix is None and self.name.startswith("blk.")

    def importance(self) -> Floats | None:
        """The tensor's importance, with a row for each matrix of a stack."""
        if self.imatrix is None:
            return None
        return self.imatrix.importance(self.name).reshape(-1, self.source.shape[-1])

    def experts_without_importance(self) -> int:
        """How many matrices of a stack lack data in an entry that has some for the others."""
        return self.imatrix.experts_without_data(self.name, self.source.shape[-1]) if self.imatrix else 0


class Plan(NamedTuple):
    kind: ModelKind
    tensors: list[TensorPlan]
    keys: dict[str, bytes]
    """The output's metadata, encoded."""
    inputs: list[str]
    """The paths of the files that are read."""

    def header(self, path: str = "the output") -> HeaderBuilder:
        builder = HeaderBuilder(path, self.keys, (tensor.name for tensor in self.tensors))
        for tensor in self.tensors:
            builder.add(tensor.name, tensor.format, tensor.source.shape)
        return builder

    def with_keys_of(self, imatrix: Imatrix) -> "Plan":
        """With a header of the length that it will have once that importance matrix is gathered."""
        return self._replace(keys=_with_imatrix_keys(self.keys, imatrix))


def make_plan(model: StoredModel, mix: Mix, overrides: Sequence[Override], imatrix: Imatrix | None) -> Plan:
    model.check_undamaged()
    entries = model.listed_entries
    if unknown := [entry for entry in entries if not entry.is_known]:
        raise unknown[0].unsupported()
    is_calibrated = imatrix is not None and any(map(imatrix.has_data, model.tensors))
    choices = choose_types(model.metadata, entries, mix, overrides, is_calibrated)
    if not choices:
        raise bad_file(model.path, "nothing to quantize: expected matrices whose names end in 'weight', found none")
    if imatrix and not choices.keys() & imatrix.entries.keys():
        found = f"such as {next(iter(choices))!r}, found only others such as {next(iter(imatrix.entries))!r}"
        raise bad_file(imatrix.path, f"made for another model: expected entries for tensors {found}")
    kind = kind_of(model.metadata, model.tensors)
    tensors = [
        _plan_tensor(entry, model.tensors[entry.name], choices.get(entry.name), kind, imatrix) for entry in entries
    ]
    inputs = [file.path for file in (*model.headers, imatrix) if file]
    keys = _keys(model.metadata, mix, imatrix if is_calibrated else None)
    for entry in entries:
        if (shape := model.tensors[entry.name].entry.shape) != entry.shape:  # which only a later shard may state
            keys.setdefault(ORIGINAL_SHAPE + entry.name, encode_shape(shape))
    return Plan(kind, tensors, keys, inputs)


def _plan_tensor(
    entry: Entry, stored: Stored, choice: Choice | None, kind: ModelKind, imatrix: Imatrix | None
) -> TensorPlan:
    """Plans one tensor. `entry` has the shape that the header lists, and `stored` the one that the model uses."""
    chosen = choice.format if choice else entry.format
    format = runnable_format(kind, entry.name, stored.entry.shape, chosen)
    if not choice or format is not chosen:
        return TensorPlan(entry, stored.data, format, None, None)
    is_served = format is not entry.format and _serves(imatrix, entry)
    return TensorPlan(entry, stored.data, format, choice.wanted, imatrix if is_served else None)


def _serves(imatrix: Imatrix | None, entry: Entry) -> bool:
    """Whether the importance matrix has data for a tensor. An entry of the wrong size is refused."""
    if imatrix is None or entry.name not in imatrix.entries:
        return False
    found, expected = imatrix.importance(entry.name).size, entry.shape[-1] * (1, 1, *entry.shape)[-3]
    if found != expected and role_of(entry.name) is not Role.EMBEDDING:  # which old files have by its other axis
        cause = f"tensor {entry.name!r} of shape {entry.shape} needs {expected} values, found {found}"
        raise bad_file(imatrix.path, f"made for another model: {cause}")
    return found == expected and imatrix.has_data(entry.name)


def _keys(metadata: Mapping[str, Any], mix: Mix, imatrix: Imatrix | None) -> dict[str, bytes]:
    """The output's encoded metadata. As in llama-quantize's files, the keys that it sets come last."""
    new = {Keys.General.QUANTIZATION_VERSION: GGML_QUANT_VERSION, Keys.General.FILE_TYPE: mix.file_type}
    kept = {key: value for key, value in encode_metadata(metadata).items() if key not in (*new, *SPLIT_KEYS)}
    keys = kept | {key: encode_value(key, value) for key, value in new.items()}
    return _with_imatrix_keys(keys, imatrix) if imatrix else keys


def _with_imatrix_keys(keys: Mapping[str, bytes], imatrix: Imatrix) -> dict[str, bytes]:
    kept = {key: value for key, value in keys.items() if not key.startswith(_IMATRIX_PREFIX)}
    return kept | {key: encode_value(key, value) for key, value in _imatrix_keys(imatrix)}


def _imatrix_keys(imatrix: Imatrix) -> Iterator[tuple[str, object]]:
    yield f"{_IMATRIX_PREFIX}file", imatrix.path.encode(errors="replace")
    if imatrix.dataset is not None:
        yield f"{_IMATRIX_PREFIX}dataset", imatrix.dataset.encode(errors="replace")
    yield f"{_IMATRIX_PREFIX}entries_count", len(imatrix.entries)
    if imatrix.chunks > 0:
        yield f"{_IMATRIX_PREFIX}chunks_count", imatrix.chunks
