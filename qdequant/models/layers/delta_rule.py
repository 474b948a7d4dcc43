"""The gated delta rule of Qwen3.5 with its convolution, for ragged batches. The kernels are in kernels/model/delta/."""

from typing import Any, NamedTuple

import numpy as np

from qdequant.device import Array, Properties
from qdequant.kvcache.model_cache import MAX_DRAFTS
from qdequant.models.layers.kernels import KernelFile, Kernels, ModelKernel
from qdequant.ptx import LANES
from qdequant.structs import Struct, pointer

_HEAD_DIMS = (32, 64, 128)
_TAPS = range(2, 9)

_LINE_BYTES = 128
LINE_VALUES = _LINE_BYTES // np.float32().itemsize
"""A layer's state is whole lines of the cache, so that it is aligned behind any other layer's."""

_TILE = 16
CHUNK_ROWS = 32
"""A prefill goes in chunks of this many rows, and its state can be kept at the end of any."""
_ROW_PADDING_BYTES = 16
_PREPARE_THREADS = 128
_FINISH_THREADS = 256
_SCAN_WARPS = 2
"""In a block, with a tile's worth of values each. More of them fetch less in all, but fill fewer multiprocessors."""
_FETCH_WARPS = 2
_MAX_STAGES = 4
"""Four leave room for only one block on an H100's multiprocessor, so that early blocks cannot pile onto a few."""
_MAX_GUESSED_SLOTS = 2
"""Up to so many decoding sequences have their states prefetched, on the guess that entry i has slot i."""

_FLOATS = pointer("const float")
_PARAMETERS = Struct(
    "DeltaParameters",
    table=pointer("const int"),
    slots=pointer("float"),
    convolution=_FLOATS,
    dt_bias=_FLOATS,
    decay=_FLOATS,
    norm=_FLOATS,
    mixed=_FLOATS,
    z=_FLOATS,
    beta=_FLOATS,
    alpha=_FLOATS,
    result=pointer("float"),
    key_records=pointer(),
    head_records=pointer(),
    mixed_stride=np.int32,
    z_stride=np.int32,
    beta_stride=np.int32,
    alpha_stride=np.int32,
    slot_stride=np.int32,
    layer_offset=np.int32,
    decodes=np.int32,
    prefills=np.int32,
    guessed_slots=np.int32,
    keeps_first_row=np.int32,
    epsilon=np.float32,
)


class DeltaShape(NamedTuple):
    key_heads: int
    value_heads: int
    head_dim: int
    taps: int
    epsilon: float
    max_drafts: int = 0
    """The most rows of a decoding entry that may be taken back."""
    has_grouped_heads: bool = False
    """Whether the value heads of one key head are neighbours. Otherwise the key heads take turns."""
    has_sigmoid_gate: bool = False
    """Whether the output's gate is a sigmoid, and not SiLU."""

    @property
    def channels(self) -> int:
        """The width of the convolution: the queries, the keys and the values."""
        return (2 * self.key_heads + self.value_heads) * self.head_dim

    @property
    def state_values(self) -> int:
        """The float32 that a layer keeps for a sequence: each head's state, and the convolution's last inputs.

        With drafts, each head also has a journal: their keys and corrections, and a line for their decays and position.
        """
        journal = 2 * self.max_drafts * self.head_dim + LINE_VALUES if self.max_drafts else 0
        return self.value_heads * (self.head_dim**2 + journal) + (self.taps + self.max_drafts) * self.channels


class DeltaWeights(NamedTuple):
    """A layer's weights, as contiguous float32 on the device, aligned to 16 bytes."""

    convolution: Array
    """(channels, taps), with the last tap on the newest row."""
    dt_bias: Array
    decay: Array
    """GGUF's `ssm_a`, which is negative."""
    norm: Array


ENTRY_FIELDS = ("first_row", "rows", "slot", "start", "snapshot_rows", "snapshot_slot")
"""A sequence's part in a step.

`start` is the first row's position. At 0 the state begins as zeros, whatever the slot holds. Any other must be where
the slot's state is stored, or for a decoding entry past some drafts of its last step, which are thereby accepted. From
anywhere else the results are wrong, but finite, which lets a draft model skip steps.

Unless `snapshot_rows` is 0, it is whole chunks of a prefill, after which the state also goes to `snapshot_slot`.
"""
ENTRY = Struct("Entry", **dict.fromkeys(ENTRY_FIELDS, np.int32))


class Entries(NamedTuple):
    """The sequences of a step. They cover consecutive rows, and no two have the same slot. Padding has no rows."""

    table: Array
    """Device int32, with a row of `ENTRY_FIELDS` for each."""
    num_decodes: int
    """The first so many entries decode: each has a row that is sure, and then its drafts. The others are prefills."""
    max_decode_rows: int = 1
    keeps_first_row: bool = True
    """Whether a decoding entry's state is stored after its first row, with the drafts ready to be accepted.

    If not, it is stored at `start` and the rows leave no trace, so that the entry can run again with other inputs.
    """


class _Layout(NamedTuple):
    """The sizes of the kernels' structs, which assert them."""

    slot_values: int
    key_record_bytes: int
    head_record_bytes: int
    stage_bytes: int
    scan_warps: int
    stages: int


class DeltaRule:
    """The kernels that advance a layer's states."""

    def __init__(self, kernels: Kernels, shape: DeltaShape) -> None:
        _check(shape)
        self._memory, self._shape = kernels.backend.memory, shape
        self._layout = layout = _lay_out(shape, kernels.backend.driver.properties())
        constants = _constants(shape, layout)

        def kernel(name: str, threads: int, shared_bytes: int = 0) -> ModelKernel:
            file = KernelFile(f"delta/{name}.cu", constants, (_PARAMETERS,))
            return kernels.kernel(file, f"delta_{name}", threads, shared_bytes)

        self._step = kernel("step", constants["DECODE_THREADS"])
        self._verify = kernel("verify", constants["DECODE_THREADS"]) if shape.max_drafts else None
        self._prepare = kernel("prepare", _PREPARE_THREADS)
        self._scan = kernel("scan", (layout.scan_warps + _FETCH_WARPS) * LANES, layout.stages * layout.stage_bytes)
        self._finish = kernel("finish", _FINISH_THREADS)

    def __call__(
        self,
        states: Array,
        layer: int,
        weights: DeltaWeights,
        entries: Entries,
        mixed: Array,
        z: Array,
        beta: Array,
        alpha: Array,
    ) -> Array:
        """Advances the entries' states, and gives their normed and gated outputs as (rows, value_heads * head_dim).

        `states` is (slots, layers, the most `state_values` of any layer). The inputs are float32 rows at any stride,
        and those of `mixed` and `z` must be aligned to 16 bytes.
        """
        shape, decodes = self._shape, entries.num_decodes
        _check_states(shape, states)
        result = self._memory.scratch((len(mixed), shape.value_heads * shape.head_dim), np.float32)
        inputs = {"mixed": mixed, "z": z, "beta": beta, "alpha": alpha}
        parameters = {
            **weights._asdict(),
            **inputs,
            **{f"{name}_stride": rows.strides[0] // rows.itemsize for name, rows in inputs.items()},
            "table": entries.table,
            "slots": states,
            "slot_stride": states.strides[0] // states.itemsize,
            "layer_offset": layer * states.strides[1] // states.itemsize,
            "result": result,
            "decodes": decodes,
            "prefills": len(entries.table) - decodes,
            "guessed_slots": min(decodes, len(states)) if decodes <= _MAX_GUESSED_SLOTS else 0,
            "keeps_first_row": entries.keeps_first_row,
            "epsilon": shape.epsilon,
        }
        if decodes:
            decode = self._decode_kernel(entries)
            decode((shape.value_heads, decodes, 1), key_records=None, head_records=None, **parameters)
        if parameters["prefills"]:
            self._prefill(parameters["prefills"], len(mixed), parameters)
        return result

    def _decode_kernel(self, entries: Entries) -> ModelKernel:
        rows, drafts = entries.max_decode_rows, self._shape.max_drafts
        if not 1 <= rows <= 1 + drafts:
            raise ValueError(f"max_decode_rows must be from 1 to {1 + drafts} with max_drafts={drafts}, found {rows}")
        if rows == 1 and entries.keeps_first_row:
            return self._step
        if not self._verify:
            raise ValueError("keeps_first_row=False needs max_drafts of at least 1, found 0")
        return self._verify

    def _prefill(self, prefills: int, rows: int, parameters: dict[str, Any]) -> None:
        shape, layout, chunks = self._shape, self._layout, rows // CHUNK_ROWS + prefills
        parameters = parameters | {
            "key_records": self._memory.scratch((chunks, shape.key_heads, layout.key_record_bytes), np.uint8),
            "head_records": self._memory.scratch((chunks, shape.value_heads, layout.head_record_bytes), np.uint8),
        }
        scan_blocks = shape.value_heads * shape.head_dim // (layout.scan_warps * _TILE)
        self._prepare((shape.key_heads, chunks, 1), **parameters)
        self._scan((scan_blocks, prefills, 1), **parameters)
        self._finish((shape.value_heads, chunks, 1), **parameters)


def _check(shape: DeltaShape) -> None:
    if shape.head_dim not in _HEAD_DIMS:
        raise NotImplementedError(f"the delta rule's head_dim must be one of {_HEAD_DIMS}, found {shape.head_dim}")
    if shape.taps not in _TAPS:
        raise NotImplementedError(f"the delta rule's taps must be from {_TAPS[0]} to {_TAPS[-1]}, found {shape.taps}")
    if not 0 < shape.key_heads <= shape.value_heads or shape.value_heads % shape.key_heads:
        raise NotImplementedError(
            "the delta rule's value_heads must be a multiple of its key_heads, "
            f"found {shape.value_heads} and {shape.key_heads}"
        )
    if not 0 <= shape.max_drafts <= MAX_DRAFTS:
        raise NotImplementedError(
            f"the delta rule's max_drafts must be from 0 to {MAX_DRAFTS}, found {shape.max_drafts}"
        )


def _check_states(shape: DeltaShape, states: Array) -> None:
    if (values := states.shape[2]) < shape.state_values or values % LINE_VALUES:
        raise ValueError(
            f"a layer's states need at least {shape.state_values} values, and a multiple of {LINE_VALUES}, "
            f"found {values}"
        )


def _lay_out(shape: DeltaShape, properties: Properties) -> _Layout:
    def padded(row_bytes: int, rows: int = CHUNK_ROWS) -> int:
        return rows * (row_bytes + _ROW_PADDING_BYTES)

    half, single = np.float16().itemsize, np.float32().itemsize
    scan_warps = min(_SCAN_WARPS, shape.head_dim // _TILE)
    key_record = 3 * padded(shape.head_dim * half)
    head_record = 2 * padded(CHUNK_ROWS * half) + padded(CHUNK_ROWS * single, rows=1)
    stage = key_record + head_record + padded(scan_warps * _TILE * single)
    return _Layout(
        slot_values=shape.state_values,
        key_record_bytes=key_record,
        head_record_bytes=head_record,
        stage_bytes=stage,
        scan_warps=scan_warps,
        stages=min(_MAX_STAGES, properties.shared_bytes_per_block // stage),
    )


def _constants(shape: DeltaShape, layout: _Layout) -> dict[str, int]:
    return {
        "KEY_HEADS": shape.key_heads,
        "VALUE_HEADS": shape.value_heads,
        "HAS_GROUPED_HEADS": shape.has_grouped_heads,
        "HAS_SIGMOID_GATE": shape.has_sigmoid_gate,
        "HEAD_DIM": shape.head_dim,
        "TAPS": shape.taps,
        "CHUNK": CHUNK_ROWS,
        "MAX_DRAFTS": shape.max_drafts,
        "LINE_BYTES": _LINE_BYTES,
        "DECODE_THREADS": max(4 * shape.head_dim, (1 + MAX_DRAFTS) * LANES),  # at least a warp for each row
        "PREPARE_THREADS": _PREPARE_THREADS,
        "FINISH_THREADS": _FINISH_THREADS,
        "FETCH_WARPS": _FETCH_WARPS,
        **{name.upper(): size for name, size in layout._asdict().items()},
    }
