"""A K/V cache and attention in plain NumPy, and a real cache driven alongside it."""

import dataclasses

import numpy as np

from qdequant import KVCache
from qdequant.dtypes import bfloat16
from tests.kvcache.codes import stored
from tests.support import assert_same_bits, poisoned, relative_error, to_device, to_host

DTYPES = (np.dtype(np.float32), np.dtype(np.float16), bfloat16())
TOLERANCE = 3e-3
BFLOAT16_ROUNDING = 2e-3
MAX_ROLLBACK = 64


def attention(q, k, v, scale=None, sliding_window=None, softcap=None, sinks=None, causal=True):
    """In float64, for queries at the last positions of `k` and `v`."""
    q, k, v = (np.asarray(array, np.float64).swapaxes(0, 1) for array in (q, k, v))
    (heads, rows, dim), (kv_heads, length, _) = q.shape, k.shape
    scores = (q.reshape(kv_heads, -1, dim) @ k.swapaxes(1, 2)).reshape(heads, rows, length)
    scores *= dim**-0.5 if scale is None else scale
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)
    age = np.arange(length - rows, length)[:, None] - np.arange(length)
    scores[:, ((age < 0) & causal) | (age >= (sliding_window or length))] = -np.inf
    largest = scores.max(-1, keepdims=True)
    weights = np.exp(scores - largest)
    total = weights.sum(-1, keepdims=True)
    if sinks is not None:
        total += np.exp(np.asarray(sinks, np.float64)[:, None, None] - largest)
    return ((weights / total).reshape(kv_heads, -1, length) @ v).reshape(heads, rows, -1).swapaxes(0, 1)


def fill_with_nan(cache):
    """All ones is NaN as a scale and as a float16 value."""
    for array in (*cache._storage.pools, cache._storage.slots):
        array.fill(0xFF)


@dataclasses.dataclass
class History:
    rows: np.ndarray
    """(length, layers, side, heads, width), as appended. A layer uses the first heads and channels."""
    recent_start: int = 0
    floor: int = 0

    def cut(self, length):
        return History(self.rows[:length], min(self.recent_start, length), min(self.floor, length))


@dataclasses.dataclass
class Layer:
    num_kv_heads: int
    head_dim: int
    v_dim: int
    k_bits: int
    v_bits: int
    window: int | None
    latent: bool

    @classmethod
    def of(cls, cache, layer):
        settings = (getattr(cache, field.name) for field in dataclasses.fields(cls))
        return cls(*(value[layer] if isinstance(value, tuple) else value for value in settings))

    def sides(self, rows):
        """The keys and values in (positions, side, heads, width)."""
        heads = rows[:, :, : self.num_kv_heads]
        return heads[:, 0, :, : self.head_dim], heads[:, 0 if self.latent else 1, :, : self.v_dim]

    def arguments(self, rows):
        return dict(zip("k" if self.latent else "kv", map(to_device, self.sides(rows)), strict=False))


class Mirror:
    """A cache whose memory starts as NaN, and a record of all that went into it."""

    def __init__(self, num_layers=1, num_kv_heads=2, head_dim=64, *, capacity=2048, seed=0, **options):
        self.cache = KVCache(num_layers, num_kv_heads, head_dim, capacity=capacity, **options)
        fill_with_nan(self.cache)
        self.random = np.random.default_rng(seed)
        self.layers = [Layer.of(self.cache, layer) for layer in range(num_layers)]
        self.row_shape = (num_layers, 2, np.max(num_kv_heads), max(np.max(head_dim), np.max(self.cache.v_dim)))
        self.histories = {}
        self.counts, self.step_rows = {}, 0

    def new(self, length=0):
        seq = self.cache.new_sequence()
        self.histories[seq] = History(np.empty((0, *self.row_shape), np.float32))
        if length:
            self.step({seq: length})
        return seq

    def fork(self, seq, length=None):
        child = self.cache.fork(seq, length)
        self.histories[child] = self.histories[seq].cut(len(self.histories[seq].rows) if length is None else length)
        return child

    def truncate(self, seq, length):
        self.cache.truncate(seq, length)
        self.histories[seq] = self.histories[seq].cut(length)

    def free(self, seq):
        self.cache.free(seq)
        del self.histories[seq]

    def plan(self, counts, rows=None, dtype=np.float32, pad_to=None):
        """Plans a step, and returns the rows that must be appended in it."""
        self.cache.plan(counts, pad_to=pad_to)
        self.counts, self.step_rows = counts, pad_to or sum(counts.values())
        if rows is None:
            rows = self.random.standard_normal((self.step_rows, *self.row_shape), np.float32).astype(dtype)
        has_ring = any(layer.k_bits < 8 or (layer.v_bits < 8 and not layer.latent) for layer in self.layers)
        recent, self.rows = self.cache.recent if has_ring else 0, rows
        self.slide_windows()
        for seq, new_rows in self._by_sequence(rows):
            history = self.histories[seq]
            history.rows = np.concatenate([history.rows, new_rows.astype(np.float32)])
            history.recent_start = max(history.recent_start, len(history.rows) - recent)
        return rows

    def step(self, counts, rows=None, dtype=np.float32, pad_to=None):
        rows = self.plan(counts, rows, dtype, pad_to)
        for i, layer in enumerate(self.layers):
            self.cache.append(i, **layer.arguments(rows[:, i]))

    def slide_windows(self):
        if any(layer.window for layer in self.layers):
            for history in self.histories.values():
                history.floor = max(history.floor, len(history.rows) - MAX_ROLLBACK)

    def restore(self, data, history):
        seq = self.cache.restore(data)
        self.slide_windows()
        self.histories[seq] = dataclasses.replace(history)
        return seq

    def expected(self, seq, layer=0):
        """All the positions, also those behind a window."""
        history, spec = self.histories[seq], self.layers[layer]
        k, v = spec.sides(history.rows[:, layer])
        options = history.recent_start, self.cache.rotate, self.cache.center
        if not spec.latent:
            return stored(k, spec.k_bits, *options), stored(v, spec.v_bits, *options)
        padded = spec.v_dim + -spec.v_dim % 32
        k = stored(k, spec.k_bits, *options, largest_rotation=min(padded & -padded, 256))
        return k, k[..., : spec.v_dim]

    def check_read(self, seq, dtype=np.float32):
        assert self.cache.length(seq) == len(self.histories[seq].rows)
        assert self.cache.recent_start(seq) == self.histories[seq].recent_start
        for i, layer in enumerate(self.layers):
            first = max(self.histories[seq].floor - layer.window, 0) if layer.window else 0
            for found, expected in zip(self.cache.read(seq, i, dtype), self.expected(seq, i), strict=True):
                assert_same_bits(to_host(found), expected[first:].astype(dtype))

    def queries(self, group_size, dtype=np.float32, layer=0):
        shape = (self.step_rows, group_size * self.layers[layer].num_kv_heads, self.layers[layer].head_dim)
        return self.random.standard_normal(shape, np.float32).astype(dtype)

    def attend(self, q, layer=0, sinks=None, fresh=False, **options):
        out = poisoned((*q.shape[:2], self.layers[layer].v_dim), q.dtype)
        if fresh:
            options |= self.layers[layer].arguments(self.rows[:, layer])
        sinks = None if sinks is None else to_device(sinks)
        assert self.cache.attend(layer, to_device(q), sinks=sinks, out=out, **options) is out
        return to_host(out)

    def check_attend(self, q, layer=0, tolerance=TOLERANCE, **options):
        self.check_output(q, self.attend(q, layer, **options), layer, tolerance, **options)

    def check_output(self, q, found, layer=0, tolerance=TOLERANCE, fresh=False, **options):
        """Row by row: the large early rows of a prefill would otherwise hide an error in the late ones."""
        tolerance += BFLOAT16_ROUNDING if q.dtype == bfloat16() else 0
        for (seq, queries), (_, rows) in zip(self._by_sequence(q), self._by_sequence(found), strict=True):
            spec, seen = self.layers[layer], self.expected(seq, layer)
            if fresh:
                own = spec.sides(self.histories[seq].rows[-len(rows) :, layer])
                seen = [np.concatenate([side[: -len(rows)], exact]) for side, exact in zip(seen, own, strict=True)]
            expected = attention(queries, *seen, **{"sliding_window": spec.window, **options})
            errors = np.array([relative_error(*pair) for pair in zip(rows, expected, strict=True)])
            assert errors.max() < tolerance, f"row {errors.argmax()} of {seq}"
        assert not found[sum(self.counts.values()) :].astype(np.float32).any()

    def _by_sequence(self, rows):
        return zip(self.counts, np.split(rows, np.cumsum(list(self.counts.values())))[:-1], strict=True)
