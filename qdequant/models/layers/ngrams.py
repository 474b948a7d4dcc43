"""Hashed n-gram embeddings, which one layer of Qwen3.8-Flash-Next adds to its residual streams.

    last tokens ── hashes ──► rows of the table ──► a value, and a key for each stream
    each stream += gated value + silu(convolution over the positions' normalized gated values)

The hashes are made on the device, where alone a step's newest tokens are known. The table may lie on the host.
"""

from typing import NamedTuple

import numpy as np

from qdequant.errors import FormatError
from qdequant.models.checkpoint.keys import Keys
from qdequant.models.layers.context import ForwardContext, LayerLoader
from qdequant.models.layers.delta_rule import ENTRY, LINE_VALUES
from qdequant.models.layers.gather import embed
from qdequant.models.layers.kernels import KernelFile
from qdequant.models.layers.merged_linear import MergedLinear
from qdequant.models.layers.norm import Residual, row_kernel
from qdequant.models.layers.pointwise import Scale
from qdequant.models.layers.streams import Streams
from qdequant.models.layers.table_update import TableUpdate
from qdequant.sizes import round_up
from qdequant.structs import Struct, pointer

_TABLE = "per_layer_token_embd"
_MAX_NGRAM, _MAX_HASHES_PER_NGRAM, _MAX_TAPS, _MAX_TABLE_ROWS = 8, 64, 8, 2**31 - 1
_FLOATS, _WIDE_INTEGERS = pointer("const float"), pointer("const unsigned long long")
_PARAMETERS = Struct(
    "NgramParameters",
    entries=pointer("const Entry"),
    slots=pointer("float"),
    tokens=pointer("const int"),
    multipliers=_WIDE_INTEGERS,
    moduli=_WIDE_INTEGERS,
    first_ids=_WIDE_INTEGERS,
    ids=pointer("int"),
    streams=pointer("float"),
    keys=_FLOATS,
    values=_FLOATS,
    key_norm=_FLOATS,
    query_norm=_FLOATS,
    input_norm=_FLOATS,
    taps=_FLOATS,
    inputs=pointer("float"),
    num_entries=np.int32,
    slot_stride=np.int32,
    layer_offset=np.int32,
    key_stride=np.int32,
    value_stride=np.int32,
    end_token=np.int32,
    epsilon=np.float32,
)


class _RingShape(NamedTuple):
    rows: int
    width: int

    @property
    def state_values(self) -> int:
        """Each row's input of the convolution, and its token."""
        return round_up(self.rows * (self.width + 1), LINE_VALUES)


class NgramBlock:
    def __init__(self, layer: LayerLoader, streams: Streams) -> None:
        config, keys, width = layer.config, layer.config.keys, streams.width
        self._backend, self._streams = layer.kernels.backend, streams
        ngram, taps = keys.at_most("ple.ngram_size", _MAX_NGRAM, least=2), keys.at_most("ple.conv_kernel", _MAX_TAPS)
        per_ngram = keys.at_most("ple.heads_per_ngram", _MAX_HASHES_PER_NGRAM)
        self._hashes, self._table = (ngram - 1) * per_ngram, layer.table(f"{_TABLE}.weight", (None, None))
        table_rows, row_size = self._table.layout.shape
        has_scale = f"{_TABLE}.scale" in layer.weights
        self._scale = Scale(layer, layer.weights.values(f"{_TABLE}.scale", (1,)).item()) if has_scale else None
        self._update = TableUpdate(layer, f"{_TABLE}.weight", self._hashes)
        outputs = {"ple_key": width, "ple_value": config.hidden_size}
        self._projections = MergedLinear(layer.without_auto_int8(), "float32", outputs, "", self._hashes * row_size)

        norms = {"key_norm": "ple_norm_key", "query_norm": "ple_norm_query", "input_norm": "ple_norm_conv"}
        by_tap = np.ascontiguousarray(layer.weights.values(f"{layer.prefix}ple_conv1d.weight", (width, taps)).T)
        self._vectors = {field: layer.vector(f"{name}.weight", width) for field, name in norms.items()}
        self._vectors["taps"] = layer.weights.keep(by_tap)
        for field, numbers in _read_hashes(keys, ngram, self._hashes, table_rows).items():
            self._vectors[field] = layer.weights.keep(np.array(numbers, np.uint64))
        self._numbers = {"end_token": keys.at_most("ple.eos_token_id", 2**31 - 1, least=0), "epsilon": config.epsilon}

        ring = _RingShape(max((taps - 1) * ngram, ngram - 1) + 1 + layer.states.max_drafts, width)
        self._state_layer = layer.states.add_recurrent(ring)
        sizes = {"STREAMS": streams.count, "NGRAM": ngram, "HASHES_PER_NGRAM": per_ngram, "TAPS": taps}
        file = KernelFile("ngrams.cu", sizes | {"RING_ROWS": ring.rows}, (ENTRY, _PARAMETERS))
        self._hash, self._gate, self._convolve, self._keep = (
            row_kernel(layer, file, f"{name}_ngrams") for name in ("hash", "gate", "convolve", "keep")
        )

    def __call__(self, residual: Residual, context: ForwardContext) -> Residual:
        streams, scratch = residual.values, self._backend.memory.scratch
        table, states = context.entries.table, context.recurrent_states
        if residual.branch is not None:
            self._streams.join(residual, streams)
        given = {
            **{field: vector.array for field, vector in self._vectors.items()},
            **self._numbers,
            "entries": table,
            "num_entries": len(table),
            "slots": states,
            "slot_stride": states.strides[0] // states.itemsize,
            "layer_offset": self._state_layer * states.strides[1] // states.itemsize,
            "tokens": context.tokens,
            "streams": streams,
            "ids": scratch((rows := len(streams), self._hashes), np.int32),
            "inputs": scratch(streams.shape, streams.dtype),
        }
        self._hash((rows, 1, 1), **given, keys=None, values=None, key_stride=0, value_stride=0)
        embedded = embed(self._backend, self._table, given["ids"]).reshape(rows, -1)
        if self._scale:
            self._scale(embedded)
        self._update(embedded, given["ids"])
        for name, projected in zip(("key", "value"), self._projections(embedded, context), strict=True):
            given |= {f"{name}s": projected, f"{name}_stride": projected.strides[0] // projected.itemsize}
        self._gate((rows, self._streams.count, 1), **given)
        self._convolve((rows, self._streams.count, 1), **given)
        self._keep((len(table), self._streams.count, 1), **given)
        return Residual(streams)


def _read_hashes(keys: Keys, ngram: int, hashes: int, table_rows: int) -> dict[str, list[int]]:
    moduli, first_ids = (
        keys.integers("ple.head_vocab_sizes", hashes, least=1),
        keys.integers("ple.head_offsets", hashes),
    )
    if (end := max(map(sum, zip(moduli, first_ids, strict=True)))) > min(table_rows, _MAX_TABLE_ROWS):
        raise FormatError(
            f"{keys.name('ple.head_offsets')} must keep within the {table_rows} rows of {_TABLE}.weight, "
            f"and below 2^31, found that they reach {end}"
        )
    return {"multipliers": keys.integers("ple.layer_multipliers", ngram), "moduli": moduli, "first_ids": first_ids}
