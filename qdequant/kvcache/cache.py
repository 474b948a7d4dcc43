"""The `KVCache` class: checks every call, then leaves it to the allocator and the launcher."""

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from qdequant.arguments import flag, float_array, integer, output_array, overlaps, real
from qdequant.device import AMPERE, Array, get_backend
from qdequant.dtypes import float_type
from qdequant.kvcache.allocator import ContiguousAllocator, Growth, PagedAllocator, SequenceHandle
from qdequant.kvcache.launcher import Launcher, Scoring
from qdequant.kvcache.layout import MAX_PAGES, MAX_SEQUENCES, CacheLayout, Variant, widths_per_layer
from qdequant.kvcache.modules import Modules
from qdequant.kvcache.spans import Splitter
from qdequant.kvcache.storage import Storage
from qdequant.kvcache.tables import Step, Tables
from qdequant.ptx import VECTOR_BYTES
from qdequant.sizes import round_up

_MAX_PADDING = 1 << 15  # each row of padding takes a plane of the grid, which has fewer than 2**16
_LARGEST_SCALE = 1e30
_SOFTCAP_RANGE = 1e-30, 1e30  # beyond it, the kernel's float32 quotient of scale and cap degenerates
_NO_WINDOW = 1 << 30  # longer than any sequence, and safe to add to a position


class KVCache:
    """Keys and values of many sequences at 2 to 8 bits (or float16), and causal attention over them.

    A step is one `plan`, then `append` and `attend` for each layer. The cache lives on the GPU that is current when it
    is made, which must have compute capability 8.0 or later. Its calls must be ordered: use one stream at a time.

    Args:
        head_dim: A multiple of 16, up to 256.
        capacity: Positions in the pool, over all sequences; rounded up to whole pages.
        k_bits, v_bits: 2 to 8, or 16 for float16. One integer, or one per layer.
        recent: For sides under 8 bits, how many of a sequence's newest positions are also kept at 8 bits.
        rotate: For sides under 8 bits, whether rows are stored in a Hadamard basis, which spreads outliers.
        page_size: A power of two from 64 to 4,096.
        paged: If false, each sequence owns a contiguous `capacity // max_sequences` positions.
    """

    def __init__(
        self,
        num_layers: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        capacity: int,
        max_sequences: int = 16,
        k_bits: npt.ArrayLike = 8,
        v_bits: npt.ArrayLike = 8,
        recent: int = 128,
        rotate: bool = True,
        page_size: int = 256,
        paged: bool = True,
    ) -> None:
        num_layers = integer(num_layers, "num_layers", 1)
        if (head_dim := integer(head_dim, "head_dim", 16, 256)) % 16:
            raise ValueError(f"head_dim must be a multiple of 16, found {head_dim}")
        if (page_size := integer(page_size, "page_size", 64, 4096)).bit_count() != 1:
            raise ValueError(f"page_size must be a power of two, found {page_size}")
        capacity = round_up(integer(capacity, "capacity", 1), page_size)
        if capacity > MAX_PAGES * page_size:
            raise ValueError(
                f"capacity must be at most {MAX_PAGES} pages, found {capacity // page_size}: raise page_size"
            )
        max_sequences = integer(max_sequences, "max_sequences", 1, MAX_SEQUENCES)
        rotate, paged = flag(rotate, "rotate"), flag(paged, "paged")
        if not paged and capacity < max_sequences:
            raise ValueError(
                f"with paged=False, capacity must be at least {max_sequences} (max_sequences), found {capacity}"
            )
        k_widths = widths_per_layer(k_bits, "k_bits", num_layers)
        v_widths = widths_per_layer(v_bits, "v_bits", num_layers)
        self._k_bits = k_widths if np.ndim(k_bits) else k_widths[0]
        self._v_bits = v_widths if np.ndim(v_bits) else v_widths[0]
        self._layout = CacheLayout(
            layers=tuple(Variant(head_dim, k, v, rotate, paged) for k, v in zip(k_widths, v_widths, strict=True)),
            kv_heads=integer(num_kv_heads, "num_kv_heads", 1),
            capacity=capacity,
            max_sequences=max_sequences,
            page_size=page_size,
            recent=integer(recent, "recent", 0),
            paged=paged,
        )

        self._backend = backend = get_backend()
        gpu = backend.driver.properties()
        gpu.require(AMPERE, "KVCache")
        self._allocator = PagedAllocator(self._layout) if paged else ContiguousAllocator(self._layout)
        self._storage = Storage(backend, self._layout)
        self._tables = Tables(self._layout, Splitter(gpu.multiprocessors, self._layout.kv_heads))
        self._modules = Modules(backend, self._tables.encode([]))
        self._launcher = Launcher(backend, self._layout, self._storage, self._modules)
        self._step: Step | None = None
        self._growth: Growth = []

    def __reduce__(self) -> NoReturn:
        """A copy would go on using the constant banks of the original."""
        raise TypeError("a KVCache cannot be copied or pickled; to reuse a sequence, fork it")

    @property
    def num_layers(self) -> int:
        return len(self._layout.layers)

    @property
    def num_kv_heads(self) -> int:
        return self._layout.kv_heads

    @property
    def head_dim(self) -> int:
        return self._layout.layers[0].head_dim

    @property
    def capacity(self) -> int:
        """Rounded up to whole pages."""
        return self._layout.capacity

    @property
    def max_sequences(self) -> int:
        return self._layout.max_sequences

    @property
    def k_bits(self) -> int | tuple[int, ...]:
        return self._k_bits

    @property
    def v_bits(self) -> int | tuple[int, ...]:
        return self._v_bits

    @property
    def recent(self) -> int:
        return self._layout.recent

    @property
    def rotate(self) -> bool:
        return self._layout.layers[0].rotate

    @property
    def page_size(self) -> int:
        return self._layout.page_size

    @property
    def paged(self) -> bool:
        return self._layout.paged

    @property
    def nbytes(self) -> int:
        """The device memory of the pool and the rings."""
        return int(self._storage.pool.nbytes + self._storage.rings.nbytes)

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

    def new_sequence(self) -> SequenceHandle:
        """An empty sequence. Raises `CacheFullError` if `max_sequences` are live."""
        sequence = SequenceHandle()
        try:
            self._allocator.add(sequence)
            return sequence
        except BaseException:  # the caller has no handle to free
            self._allocator.free(sequence)
            raise

    def fork(self, seq: SequenceHandle, length: int | None = None, *, stream: object = None) -> SequenceHandle:
        """A new sequence that starts with the first `length` positions of `seq`, by default all. Ends the step."""
        parent = self._allocator.state(seq)
        length = parent.length if length is None else integer(length, "length", 0, parent.length)
        sequence = SequenceHandle()
        try:
            with self._backend.driver.scope(stream, self._storage.pool):
                self._refuse_capture("fork")
                copies = self._allocator.fork(sequence, parent, length)
                self._step = None
                self._storage.copy_pages(copies)
                if parent.recent_start < length:
                    self._storage.copy_ring(parent, self._allocator.state(sequence))
            return sequence
        except BaseException:  # the caller has no handle to free
            self._allocator.free(sequence)
            raise

    def truncate(self, seq: SequenceHandle, length: int) -> None:
        """Keeps the first `length` positions. Ends the step."""
        state = self._allocator.state(seq)
        length = integer(length, "length", 0, state.length)
        self._step = None
        self._allocator.truncate(state, length)

    def free(self, seq: SequenceHandle) -> None:
        """Gives back the sequence and the pages that only it holds. Ends the step."""
        self._allocator.state(seq)
        self._step = None
        self._allocator.free(seq)

    def plan(self, counts: Mapping[SequenceHandle, int], *, pad_to: int | None = None, stream: object = None) -> None:
        """Starts a step in which each sequence gains that many positions. Does all of it, or raises and does none.

        The step's rows are in the order of `counts`. `pad_to` fills it up to that many rows, which `append` ignores and
        `attend` answers with zeros, so that one CUDA graph serves smaller batches.
        """
        growth = self._allocator.growth(counts)
        row_counts = [count for _, count in growth]
        rows = sum(row_counts)
        padding = 0 if pad_to is None else integer(pad_to, "pad_to", rows, rows + _MAX_PADDING) - rows
        step = Step.of(row_counts, padding)
        before = self._allocator.snapshot(growth)
        try:
            with self._backend.driver.scope(stream, self._storage.pool):
                self._refuse_capture("plan")
                self._check_tables(growth, step)
                copies = self._allocator.grow(growth)
                self._step = None  # after a failure from here on, the banks may hold either step
                self._storage.copy_pages(copies)
                self._modules.write_tables(self._tables.encode(growth))
            self._growth, self._step = growth, step
        except BaseException:
            if self._allocator.restore(before):
                self._step = None
            raise

    def positions(self) -> npt.NDArray[np.int32]:
        """Each row's position in its sequence, as RoPE needs it: (rows,), on the host. Padding gets 0."""
        positions = np.zeros(self._current_step("positions").rows, np.int32)
        real_rows = [at for state, count in self._growth for at in range(state.length - count, state.length)]
        positions[: len(real_rows)] = real_rows
        return positions

    def append(self, layer: int, k: Array, v: Array, *, stream: object = None) -> None:
        """Stores the step's keys and values, each (rows, num_kv_heads, head_dim) in float32, float16 or bfloat16."""
        layer, step = self._checked_layer(layer), self._current_step("append")
        shape = (step.rows, self.num_kv_heads, self.head_dim)
        with self._backend.driver.scope(stream, self._storage.pool, k, v):
            k, v = float_array(self._backend, k, "k"), float_array(self._backend, v, "v")
            for name, array in (("k", k), ("v", v)):
                if array.shape != shape:
                    raise ValueError(f"{name} must have shape {shape} in this step, found {array.shape}")
            if step.rows:
                self._launcher.append(layer, k, v)

    def attend(
        self,
        layer: int,
        q: Array,
        *,
        scale: float | None = None,
        sliding_window: int | None = None,
        softcap: float | None = None,
        sinks: Array | None = None,
        out: Array | None = None,
        stream: object = None,
    ) -> Array:
        """Causal attention of the step's rows over their sequences, in the shape and dtype of `q`.

        Args:
            q: (rows, num_heads, head_dim), where `num_heads` is a multiple of `num_kv_heads`.
            scale: Multiplies the scores; by default `head_dim ** -0.5`.
            sliding_window: A query sees that many positions, its own included.
            softcap: Scores become `softcap * tanh(score / softcap)`.
            sinks: (num_heads,) on the device: logits that join the softmax's denominator only.
        """
        layer, step = self._checked_layer(layer), self._current_step("attend")
        memory = self._backend.memory
        with self._backend.driver.scope(stream, self._storage.pool, q, sinks, out):
            q = self._checked_queries(q, step)
            window = _NO_WINDOW if sliding_window is None else integer(sliding_window, "sliding_window", 1)
            scoring = Scoring(
                scale=self.head_dim**-0.5 if scale is None else real(scale, "scale", -_LARGEST_SCALE, _LARGEST_SCALE),
                softcap=0.0 if softcap is None else real(softcap, "softcap", *_SOFTCAP_RANGE),
                window=min(window, _NO_WINDOW),
                sinks=None if sinks is None else self._checked_sinks(sinks, q.shape[1]),
            )
            result = memory.allocate(q.shape, q.dtype) if out is None else self._checked_out(out, q, scoring.sinks)
            aligned = memory.scratch(q.shape, q.dtype) if memory.address(result) % VECTOR_BYTES else result
            self._launcher.attend(layer, step, q, scoring, aligned)
            if aligned is not result:
                result[...] = aligned
        return result if out is None else out

    def read(
        self, seq: SequenceHandle, layer: int, dtype: Any = np.float32, *, stream: object = None
    ) -> tuple[Array, Array]:
        """The keys and values that `attend` sees, each (length, num_kv_heads, head_dim). Leaves the step alone."""
        state, layer, dtype = self._allocator.state(seq), self._checked_layer(layer), float_type(dtype)
        shape = (state.length, self.num_kv_heads, self.head_dim)
        with self._backend.driver.scope(stream, self._storage.pool):
            self._refuse_capture("read")
            k, v = (self._backend.memory.allocate(shape, dtype) for _ in "kv")
            if state.length:
                self._launcher.read(layer, state, k, v)
        return k, v

    def _check_tables(self, growth: Growth, step: Step) -> None:
        try:
            self._tables.check_fit(growth, step)
        except ValueError:
            self._allocator.check_room(growth)  # a larger page_size is no cure for a full pool
            raise

    def _checked_layer(self, layer: int) -> int:
        return integer(layer, "layer", 0, self.num_layers - 1, IndexError)

    def _current_step(self, call: str) -> Step:
        if self._step is None:
            raise ValueError(
                f"{call} needs a step, and there is none: call plan first, and after fork, truncate or free"
            )
        return self._step

    def _checked_queries(self, q: object, step: Step) -> Array:
        array = float_array(self._backend, q, "q")
        heads = array.shape[1] if array.ndim == 3 else 0
        if array.shape != (step.rows, heads, self.head_dim) or not heads or heads % self.num_kv_heads:
            raise ValueError(
                f"q must have shape ({step.rows}, a multiple of {self.num_kv_heads}, {self.head_dim}) in this step, "
                f"found {array.shape}"
            )
        return array

    def _checked_out(self, out: object, q: Array, sinks: Array | None) -> Array:
        backend = self._backend
        array = output_array(backend, out, q.shape, q.dtype)
        is_q = backend.memory.is_contiguous(q) and backend.memory.address(q) == backend.memory.address(array)
        if not is_q and overlaps(backend, q, array):
            raise ValueError("out must be q itself or lie outside it, found it between the first and last bytes of q")
        if sinks is not None and overlaps(backend, sinks, array):
            raise ValueError("out must not overlap sinks")
        return array

    def _checked_sinks(self, sinks: object, heads: int) -> Array:
        array = float_array(self._backend, sinks, "sinks")
        if array.shape != (heads,):
            raise ValueError(f"sinks must have shape ({heads},), found {array.shape}")
        return self._backend.memory.contiguous(array, array.itemsize)

    def _refuse_capture(self, call: str) -> None:
        if self._backend.driver.is_capturing():
            raise RuntimeError(
                f"{call} cannot be captured in a CUDA graph: call it between replays, on the same stream"
            )
