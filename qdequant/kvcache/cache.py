"""The `KVCache` class: checks every call, then leaves it to the allocator and the launcher."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from qdequant.arguments import contiguous_floats, integer
from qdequant.device import AMPERE, Array, Backend, get_backend
from qdequant.device.torch_rules import breaks_torch_graph
from qdequant.dtypes import float_type
from qdequant.kvcache import checks, export_format, records
from qdequant.kvcache.allocator import Allocator
from qdequant.kvcache.launcher import NO_FRESH_ROWS, CacheLauncher
from qdequant.kvcache.layout import CacheLayout
from qdequant.kvcache.modules import Modules, Patch
from qdequant.kvcache.sequences import Growth, SequenceHandle
from qdequant.kvcache.settings import DEFAULT_RECENT, CacheSettings
from qdequant.kvcache.storage import Storage
from qdequant.kvcache.tables import StepCounts, Tables
from qdequant.ptx import VECTOR_BYTES

_MAX_PADDING = 1 << 15  # each row of it costs `attend` a block for every head
_NO_STEP = StepCounts.of([], padding=0)


class KVCache:
    """Keys and values of many sequences at 2 to 8 bits (or float16), and attention over them.

    A step is one `plan`, then `append` and `attend` for each layer. The cache lives on the GPU that is current when it
    is made, which must have compute capability 8.0 or later. Its calls must be ordered: use one stream at a time.

    `num_kv_heads`, `head_dim`, `v_dim`, `window`, `latent`, `k_bits` and `v_bits` are one value, or one per layer.

    Args:
        head_dim: A multiple of 8, up to 576.
        v_dim: The width of the values: a multiple of 8, up to 512. By default `head_dim`.
        window: None, or the sliding window. Pages behind it go back to the pool.
        latent: Whether the values are the first `v_dim` channels of the keys.
        capacity: Positions in the pool, over all sequences; rounded up to whole pages.
        k_bits, v_bits: 2 to 8, or 16 for float16.
        recent: For sides under 8 bits, how many of a sequence's newest positions are also kept at 8 bits.
        rotate: For sides under 8 bits, whether rows are stored in a Hadamard basis, which spreads outliers.
        center: Whether a mean is taken off each channel before coding. By default, if `rotate` is true.
        page_size: A power of two from 64 to 4,096.
        paged: If false, each sequence owns a contiguous `capacity // max_sequences` positions.
    """

    @breaks_torch_graph
    def __init__(
        self,
        num_layers: int,
        num_kv_heads: int | Sequence[int],
        head_dim: int | Sequence[int],
        *,
        capacity: int,
        max_sequences: int = 16,
        k_bits: npt.ArrayLike = 8,
        v_bits: npt.ArrayLike = 8,
        recent: int = DEFAULT_RECENT,
        rotate: bool = True,
        page_size: int = 256,
        paged: bool = True,
        v_dim: int | Sequence[int | None] | None = None,
        window: int | Sequence[int | None] | None = None,
        latent: bool | Sequence[bool] = False,
        center: bool | None = None,
    ) -> None:
        self._settings = CacheSettings(
            num_layers,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            capacity=capacity,
            max_sequences=max_sequences,
            k_bits=k_bits,
            v_bits=v_bits,
            recent=recent,
            rotate=rotate,
            page_size=page_size,
            paged=paged,
            v_dim=v_dim,
            window=window,
            latent=latent,
            center=center,
        )
        self._layout = layout = self._lay_out()
        self._backend = backend = self._open_backend()
        gpu = backend.driver.properties()
        gpu.require(AMPERE, "KVCache")
        self._allocator = Allocator(layout)
        self._storage = Storage(backend, layout)
        self._anchor = self._storage.pools[0]  # tells a call's scope the cache's GPU
        self._tables = Tables(layout, gpu.multiprocessors)
        self._modules = Modules(backend)
        self._write_tables([])
        self._launcher = CacheLauncher(backend, layout, self._storage, self._modules)
        self._step: StepCounts | None = None
        self._growth: Growth = []

    def __reduce__(self) -> NoReturn:
        """Refuses, since a copy would go on using the constant banks of the original."""
        raise TypeError("a KVCache cannot be copied or pickled; to reuse a sequence, fork it")

    @property
    def num_layers(self) -> int:
        return len(self._layout.layers)

    @property
    def num_kv_heads(self) -> int | tuple[int, ...]:
        return self._settings.num_kv_heads.as_given

    @property
    def head_dim(self) -> int | tuple[int, ...]:
        return self._settings.head_dim.as_given

    @property
    def v_dim(self) -> int | tuple[int, ...]:
        return self._settings.v_dim.as_given

    @property
    def window(self) -> int | tuple[int | None, ...] | None:
        return self._settings.window.as_given

    @property
    def latent(self) -> bool | tuple[bool, ...]:
        return self._settings.latent.as_given

    @property
    def k_bits(self) -> int | tuple[int, ...]:
        return self._settings.k_bits.as_given

    @property
    def v_bits(self) -> int | tuple[int, ...]:
        return self._settings.v_bits.as_given

    @property
    def capacity(self) -> int:
        """The positions in the pool, rounded up to whole pages."""
        return self._settings.capacity

    @property
    def max_sequences(self) -> int:
        return self._settings.max_sequences

    @property
    def recent(self) -> int:
        return self._settings.recent

    @property
    def rotate(self) -> bool:
        return self._settings.rotate

    @property
    def center(self) -> bool | None:
        return self._settings.center

    @property
    def page_size(self) -> int:
        return self._settings.page_size

    @property
    def paged(self) -> bool:
        return self._settings.paged

    @property
    def nbytes(self) -> int:
        """The device memory of the pages, the rings and the sink tokens."""
        return self._storage.nbytes

    @property
    def free_pages(self) -> int:
        return self._allocator.free_pages

    def pages_needed(self, counts: Mapping[SequenceHandle, int]) -> int:
        """How many free pages `plan(counts)` would take, with the copies that shared pages need."""
        return self._allocator.pages_needed(self._allocator.growth(counts))

    def length(self, seq: SequenceHandle) -> int:
        """The positions that have been planned, appended or not."""
        return self._allocator.state(seq).length

    def recent_start(self, seq: SequenceHandle) -> int:
        """The first position that is read from the 8-bit ring; the length, if there is none."""
        return self._allocator.state(seq).recent_start

    # The calls that give a handle have no decorator, in whose frame Ctrl-C could lose it.
    def new_sequence(self) -> SequenceHandle:
        """An empty sequence. Raises `CacheFullError` if `max_sequences` are live."""
        sequence = SequenceHandle()
        try:
            self._start_empty(sequence)
            return sequence
        except BaseException:  # the caller has no handle to free
            self._allocator.free(sequence)
            raise

    def fork(self, seq: SequenceHandle, length: int | None = None, *, stream: object = None) -> SequenceHandle:
        """A new sequence that starts with the first `length` positions of `seq`, by default all. Ends the step."""
        sequence = SequenceHandle()
        try:
            self._start_as_fork(sequence, seq, length, stream)
            return sequence
        except BaseException:  # the caller has no handle to free
            self._allocator.free(sequence)
            raise

    @breaks_torch_graph
    def truncate(self, seq: SequenceHandle, length: int) -> None:
        """Keeps the first `length` positions. Ends the step."""
        state = self._allocator.state(seq)
        length = self._allocator.earlier_length(state, length)
        self._step = None
        self._allocator.truncate(state, length)

    @breaks_torch_graph
    def free(self, seq: SequenceHandle) -> None:
        """Gives back the sequence and the pages that only it holds. Ends the step."""
        self._allocator.state(seq)
        self._step = None
        self._allocator.free(seq)

    @breaks_torch_graph
    def plan(self, counts: Mapping[SequenceHandle, int], *, pad_to: int | None = None, stream: object = None) -> None:
        """Starts a step in which each sequence gains that many positions. Does all of it, or raises and does none.

        The step's rows are in the order of `counts`. `pad_to` fills it up to that many rows, which `append` ignores and
        `attend` answers with zeros, so that one CUDA graph serves smaller batches.
        """
        growth = self._allocator.growth(counts)
        row_counts = [count for _, count in growth]
        rows = sum(row_counts)
        padding = 0 if pad_to is None else integer(pad_to, "pad_to", rows, rows + _MAX_PADDING) - rows
        self._start_step(growth, StepCounts.of(row_counts, padding), stream)

    @breaks_torch_graph
    def positions(self) -> npt.NDArray[np.int32]:
        """Each row's position in its sequence, as RoPE needs it: (rows,), on the host. Padding gets 0."""
        positions = np.zeros(self._current_step("positions").rows, np.int32)
        real_rows = [at for state, count in self._growth for at in range(state.length - count, state.length)]
        positions[: len(real_rows)] = real_rows
        return positions

    @breaks_torch_graph
    def append(self, layer: int, k: Array, v: Array | None = None, *, stream: object = None) -> None:
        """Stores the step's keys and values, in float32, float16 or bfloat16.

        They are (rows, num_kv_heads, head_dim) and (rows, num_kv_heads, v_dim). A latent layer takes no `v`.
        """
        layer, step = self._checked_layer(layer), self._current_step("append")
        with self._backend.driver.scope(stream, self._anchor, k, v):
            k, v = checks.keys_and_values(self._backend, self._layout.layers[layer], step.rows, k, v)
            if step.rows:
                self._launcher.append(layer, step, k, v)

    @breaks_torch_graph
    def attend(
        self,
        layer: int,
        q: Array,
        *,
        scale: float | None = None,
        sliding_window: int | None = None,
        softcap: float | None = None,
        sinks: Array | None = None,
        k: Array | None = None,
        v: Array | None = None,
        causal: bool = True,
        out: Array | None = None,
        stream: object = None,
    ) -> Array:
        """Attention of the step's rows over their sequences: (rows, num_heads, v_dim), in the dtype of `q`.

        Args:
            q: (rows, num_heads, head_dim), where `num_heads` is a multiple of `num_kv_heads`.
            scale: Multiplies the scores; by default `head_dim ** -0.5`.
            sliding_window: A query sees that many positions, its own included. By default, and at most, `window`.
            softcap: Scores become `softcap * tanh(score / softcap)`.
            sinks: (num_heads,) on the device: logits that join the softmax's denominator only.
            k, v: What `append` was given. Queries then see the step's own rows unquantized.
            causal: If false, a query also sees its sequence's later rows in the step.
        """
        layer, step = self._checked_layer(layer), self._current_step("attend")
        backend, memory, spec = self._backend, self._backend.memory, self._layout.layers[layer]
        with backend.driver.scope(stream, self._anchor, q, sinks, out, k, v):
            q = checks.queries(backend, spec, step.rows, q)
            own_rows = None if k is None and v is None else checks.keys_and_values(backend, spec, step.rows, k, v)
            sinks = None if sinks is None else contiguous_floats(backend, sinks, "sinks", q.shape[1:2])
            scoring = checks.scoring(spec, scale, softcap, sliding_window, causal, sinks)
            shape = step.rows, q.shape[1], spec.variant.values.width
            result = memory.allocate(shape, q.dtype) if out is None else checks.output(backend, out, shape, q, sinks)
            aligned = memory.scratch(shape, q.dtype) if memory.address(result) % VECTOR_BYTES else result
            fresh = self._launcher.stage_fresh(layer, step, *own_rows) if own_rows else NO_FRESH_ROWS
            self._launcher.attend(layer, step, q, fresh, scoring, aligned)
            if aligned is not result:
                result[...] = aligned
        return result if out is None else out

    @breaks_torch_graph
    def read(
        self, seq: SequenceHandle, layer: int, dtype: Any = np.float32, *, stream: object = None
    ) -> tuple[Array, Array]:
        """The keys and values that `attend` sees, each (positions, num_kv_heads, width). Leaves the step alone.

        With a window, they are the positions still held, which end at the sequence's length.
        """
        state, layer, dtype = self._allocator.state(seq), self._checked_layer(layer), float_type(dtype)
        (keys, values, _), heads, _ = self._layout.layers[layer]
        held = state.length - self._layout.groups[self._layout.locations[layer].group].window_start(state.floor)
        with self._backend.driver.scope(stream, self._anchor):
            self._refuse_capture("read")
            k, v = (self._backend.memory.allocate((held, heads, side.width), dtype) for side in (keys, values))
            if held:
                self._launcher.read(layer, state, k, v)
        return k, v

    @breaks_torch_graph
    def export(self, seq: SequenceHandle, *, stream: object = None) -> bytes:
        """The sequence as it is stored, for `restore`. Waits for the stream, and leaves the step alone."""
        state = self._allocator.state(seq)
        with self._backend.driver.scope(stream, self._anchor):
            self._refuse_capture("export")
            fill = functools.partial(records.download, self._backend, self._layout, self._storage, state)
            return export_format.encode(self._layout, state.extent, fill)

    def restore(self, data: bytes, *, stream: object = None) -> SequenceHandle:
        """A new sequence that behaves as the exported one would, bit for bit. Ends the step.

        The caches may differ in `capacity`, `max_sequences`, `page_size` and `paged`. Other settings or damaged data
        raise `FormatError`, and too little room `CacheFullError`. Neither changes anything.
        """
        sequence = SequenceHandle()
        try:
            self._start_from_export(sequence, data, stream)
            return sequence
        except BaseException:  # the caller has no handle to free
            self._allocator.free(sequence)
            raise

    @breaks_torch_graph
    def _start_empty(self, sequence: SequenceHandle) -> None:
        self._allocator.add(sequence)

    @breaks_torch_graph
    def _start_as_fork(self, sequence: SequenceHandle, of: SequenceHandle, length: int | None, stream: object) -> None:
        parent = self._allocator.state(of)
        length = self._allocator.earlier_length(parent, parent.length if length is None else length)
        with self._backend.driver.scope(stream, self._anchor):
            self._refuse_capture("fork")
            copies = self._allocator.fork(sequence, parent, length)
            self._step = None
            self._storage.copy_pages(copies)
            self._storage.copy_slot(parent.slot, self._allocator.state(sequence).slot)

    @breaks_torch_graph
    def _start_from_export(self, sequence: SequenceHandle, data: bytes, stream: object) -> None:
        extent, payload = export_format.decode(self._layout, data)
        with self._backend.driver.scope(stream, self._anchor):
            self._refuse_capture("restore")
            self._allocator.check_room_to_add(extent.length, extent.floor)
            self._step = None
            self._slide_windows()
            state = self._allocator.add(sequence, extent)
            self._fit_overflow()
            self._write_tables([])  # a stale graph must not find overflow pages that have moved
            records.upload(self._backend, self._layout, self._storage, state, payload)

    def _start_step(self, growth: Growth, step: StepCounts, stream: object, patch: Patch | None = None) -> None:
        before = None
        try:
            with self._backend.driver.scope(stream, self._anchor):
                self._refuse_capture("plan")
                self._allocator.check_room(growth)
                self._step = None
                self._slide_windows()
                before = self._allocator.undo_of(growth)
                copies = self._allocator.grow(growth, step.drafts > 0)
                self._fit_overflow()
                self._storage.copy_pages(copies)
                self._write_tables(growth, step, patch)
            self._growth, self._step = growth, step
        except BaseException:
            if before is not None:
                self._step = None
                self._allocator.undo(before)
            raise

    def _slide_windows(self) -> None:
        self._allocator.slide_windows()
        if copies := self._allocator.copies_from_overflow():
            self._storage.copy_pages(copies)
            self._allocator.remap(copies)

    def _fit_overflow(self) -> None:
        if self._layout.narrowest_window:
            self._storage.fit_overflow(pool.overflow_pages() for pool in self._allocator.pools)

    def _write_tables(self, growth: Growth, step: StepCounts = _NO_STEP, patch: Patch | None = None) -> None:
        overflow = self._storage.overflow
        addresses = [self._backend.memory.address(pages) for pages in overflow]
        tables = self._tables.encode(growth, addresses, step)
        self._modules.write_tables(tables, overflow[:], self._idle_sources(step), patch)

    def _open_backend(self) -> Backend:
        return get_backend()

    def _lay_out(self) -> CacheLayout:
        return CacheLayout(self._settings)

    def _idle_sources(self, step: StepCounts) -> Collection[str]:
        """The sources whose kernels the step will not run. Here none: a caller's graph may replay any after a plan."""
        return ()

    def _checked_layer(self, layer: int) -> int:
        return integer(layer, "layer", 0, self.num_layers - 1, IndexError)

    def _current_step(self, call: str) -> StepCounts:
        if self._step is None:
            raise ValueError(
                f"{call} needs a step, and there is none: call plan first, and after fork, restore, truncate or free"
            )
        return self._step

    def _refuse_capture(self, call: str) -> None:
        if self._backend.driver.is_capturing():
            raise RuntimeError(
                f"{call} cannot be captured in a CUDA graph: call it between replays, on the same stream"
            )
