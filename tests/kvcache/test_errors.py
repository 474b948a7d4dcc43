"""Bad calls raise, say what was expected, and change nothing."""

import copy
import pickle
from unittest.mock import DEFAULT, Mock

import numpy as np
import pytest

from qdequant import CacheFullError, KVCache, NoDeviceError, SequenceHandle
from qdequant.kvcache.modules import Modules
from qdequant.kvcache.storage import Storage
from tests.kvcache.model import Mirror
from tests.kvcache.variants import UNPAGED, USUAL, cases
from tests.support import poisoned, pretending, to_device, to_host

ARGUMENTS = {
    "num_layers": 2,
    "num_kv_heads": 3,
    "head_dim": 80,
    "capacity": 512,
    "max_sequences": 5,
    "k_bits": (4, 16),
    "v_bits": 6,
    "recent": 7,
    "rotate": False,
    "page_size": 128,
    "paged": False,
    "v_dim": (40, 80),
    "window": (None, 30),
    "latent": (True, False),
    "center": True,
}


def array(*shape, dtype=np.float32):
    return poisoned(shape, np.float32).view(dtype)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_arguments_are_read_only_attributes(name):
    cache = KVCache(**ARGUMENTS)
    assert getattr(cache, name) == ARGUMENTS[name]
    with pytest.raises(AttributeError):
        setattr(cache, name, ARGUMENTS[name])


def test_capacity_is_rounded_up_and_numpy_integers_serve():
    cache = KVCache(np.int64(2), 1, np.int32(32), capacity=np.int64(257), k_bits=np.array([3, 8]), v_bits=np.int8(4))
    assert (cache.capacity, cache.free_pages, cache.k_bits, cache.v_bits) == (512, 2, (3, 8), 4)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"num_layers": 0}, ValueError, "num_layers must be at least 1, found 0"),
        ({"num_kv_heads": 2.0}, TypeError, "num_kv_heads must be an integer, found 2.0"),
        ({"head_dim": 84}, ValueError, "head_dim must be a multiple of 8, found 84"),
        ({"head_dim": [80, 584]}, ValueError, "from 8 to 576, found 584"),
        ({"head_dim": 576, "v_dim": None}, ValueError, "v_dim, which defaults to head_dim, must be from 8 to 512"),
        ({"v_dim": 520}, ValueError, "v_dim must be from 8 to 512, found 520"),
        ({"v_dim": 88}, ValueError, r"latent layer, v_dim must be at most 80 \(head_dim\), found 88"),
        ({"window": [None, 0]}, ValueError, "window must be from 1 to"),
        ({"latent": [True]}, ValueError, "latent must be one flag or 2 of them, found 1"),
        ({"center": 1}, TypeError, "center must be True or False"),
        ({"capacity": 0}, ValueError, "capacity must be at least 1"),
        ({"capacity": 65536 * 128 + 1}, ValueError, "at most 65536 pages, found 65537: raise page_size"),
        ({"max_sequences": 0}, ValueError, "max_sequences must be from 1"),
        ({"max_sequences": 513}, ValueError, "capacity must be at least 513"),
        ({"k_bits": 1}, ValueError, "k_bits must be from 2 to 8, or 16, found 1"),
        ({"v_bits": [4, 9]}, ValueError, "v_bits must be from 2 to 8, or 16, found 9"),
        ({"k_bits": [4]}, ValueError, "one integer or 2 of them, found 1"),
        ({"k_bits": 4.5}, TypeError, "k_bits must be an integer"),
        ({"recent": -1}, ValueError, "recent must be at least 0"),
        ({"rotate": "no"}, TypeError, "rotate must be True or False"),
        ({"page_size": 96}, ValueError, "power of two, found 96"),
        ({"page_size": 32}, ValueError, "from 64 to 4096, found 32"),
    ],
)
def test_bad_constructor_arguments(change, error, message):
    with pytest.raises(error, match=message):
        KVCache(**{**ARGUMENTS, **change})


@pretending(name="T4", compute_capability=75)
def test_an_old_gpu_is_refused():
    with pytest.raises(NoDeviceError, match=r"8\.0 \(Ampere\) or later, found 7\.5 \(T4\)"):
        KVCache(**ARGUMENTS)


def attend(cache, **options):
    return cache.attend(0, array(3, 4, 64), **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c, s: c.plan([s]), TypeError, "counts must map sequences"),
        (lambda c, s: c.plan({0: 1}), TypeError, "expected a sequence from new_sequence or fork, found 0"),
        (lambda c, s: c.plan({s: 0}), ValueError, "row count must be at least 1, found 0"),
        (lambda c, s: c.plan({s: 1.0}), TypeError, "row count must be an integer"),
        (lambda c, s: c.plan({s: 3}, pad_to=2), ValueError, "pad_to must be from 3 to .*, found 2"),
        (lambda c, s: c.plan({s: 10**12}), CacheFullError, "pages, and 7 are free"),
        (lambda c, s: c.new_sequence(), CacheFullError, "all 1 sequences are in use"),
        (lambda c, s: c.fork(s), CacheFullError, "all 1 sequences are in use"),
        (lambda c, s: c.fork(s, 4), ValueError, "length must be from 0 to 3, found 4"),
        (lambda c, s: c.truncate(s, -1), ValueError, "length must be from 0 to 3, found -1"),
        (lambda c, s: c.read(s, 1), IndexError, "layer must be from 0 to 0, found 1"),
        (lambda c, s: c.read(s, 0, np.float64), TypeError, "found .*float64"),
        (lambda c, s: c.append(-1, array(3, 2, 64), array(3, 2, 64)), IndexError, "found -1"),
        (lambda c, s: c.append(0, array(3, 2, 64), array(2, 2, 64)), ValueError, r"v must have shape \(3, 2, 64\)"),
        (lambda c, s: c.append(0, array(3, 2, 64, dtype="i4"), array(3, 2, 64)), TypeError, "k must be .* found int32"),
        (lambda c, s: c.append(0, [1.0], array(3, 2, 64)), TypeError, "k must be an array"),
        (lambda c, s: c.attend(0, array(3, 3, 64)), ValueError, r"\(3, a multiple of 2, 64\) .* found \(3, 3, 64\)"),
        (lambda c, s: c.attend(0, array(3, 0, 64)), ValueError, "q must have shape"),
        (lambda c, s: c.attend(0, array(3, 128)), ValueError, "q must have shape"),
        (lambda c, s: attend(c, scale=np.nan), ValueError, "scale must be from .* found nan"),
        (lambda c, s: attend(c, scale="1"), TypeError, "scale must be a number"),
        (lambda c, s: attend(c, softcap=0), ValueError, "softcap must be from 1e-30"),
        (lambda c, s: attend(c, softcap=np.float16(0)), ValueError, "softcap must be from"),
        (lambda c, s: attend(c, scale=np.float16("inf")), ValueError, "scale must be from"),
        (lambda c, s: attend(c, softcap=3e38), ValueError, r"softcap must be .* to 1e\+30"),
        (lambda c, s: attend(c, sliding_window=0), ValueError, "sliding_window must be at least 1"),
        (lambda c, s: c.append(0, array(3, 2, 64)), TypeError, "v must be an array, found None"),
        (lambda c, s: attend(c, k=array(3, 2, 64)), TypeError, "v must be an array, found None"),
        (lambda c, s: attend(c, v=array(3, 2, 64)), TypeError, "k must be an array"),
        (lambda c, s: attend(c, k=array(2, 2, 64), v=array(3, 2, 64)), ValueError, "k must have shape"),
        (lambda c, s: attend(c, causal=None), TypeError, "causal must be True or False"),
        (lambda c, s: c.restore("text"), TypeError, "data must be the bytes that export gave, found str"),
        (lambda c, s: c.restore(c.export(s)), CacheFullError, "all 1 sequences are in use"),
        (lambda c, s: attend(c, sinks=array(2)), ValueError, r"sinks must have shape \(4,\), found \(2,\)"),
        (lambda c, s: attend(c, out=array(3, 2, 64)), ValueError, "out must have shape"),
        (lambda c, s: attend(c, out=array(3, 4, 32, dtype="f2")), TypeError, "out must have dtype float32"),
        (lambda c, s: attend(c, out=array(3, 4, 128)[..., ::2]), ValueError, "out must be C-contiguous"),
    ],
)
def test_a_bad_call_leaves_the_step_as_it_was(call, error, message):
    mirror = Mirror(**USUAL, max_sequences=1)
    seq = mirror.new(3)
    with pytest.raises(error, match=message):
        call(mirror.cache, seq)
    assert mirror.cache.free_pages == 7
    mirror.check_read(seq)
    mirror.check_attend(mirror.queries(1))


@pytest.mark.parametrize(
    "call",
    [
        lambda c, s: c.plan({s: 1}),
        lambda c, s: c.pages_needed({s: 1}),
        lambda c, s: c.read(s, 0),
        lambda c, s: c.truncate(s, 0),
        KVCache.export,
        KVCache.fork,
        KVCache.free,
        KVCache.length,
        KVCache.recent_start,
    ],
)
def test_freed_and_foreign_sequences(call):
    cache, other = KVCache(**ARGUMENTS), KVCache(**ARGUMENTS)
    freed = cache.new_sequence()
    cache.free(freed)
    cache.new_sequence()  # takes over the freed one's ring
    for seq in (freed, other.new_sequence()):
        with pytest.raises(ValueError, match="freed or foreign"):
            call(cache, seq)


@pytest.mark.parametrize("end", [None, KVCache.fork, KVCache.free, lambda c, s: c.truncate(s, 3)])
def test_calls_outside_a_step(end):
    cache = KVCache(1, 2, **USUAL, capacity=256)
    if end:
        seq = cache.new_sequence()
        cache.plan({seq: 3})
        end(cache, seq)
    with pytest.raises(ValueError, match="append needs a step"):
        cache.append(0, array(3, 2, 64), array(3, 2, 64))
    with pytest.raises(ValueError, match="attend needs a step"):
        attend(cache)


@pytest.mark.parametrize("options", cases([USUAL, UNPAGED]))
@pytest.mark.parametrize("failing", [(Storage, "copy_pages"), (Modules, "write_tables")], ids=["copy", "tables"])
def test_an_interrupted_plan_gives_back_its_positions_and_its_copies(failing, options, monkeypatch):
    mirror = Mirror(**options, page_size=64, recent=10, max_sequences=4)
    parent = mirror.new(30)
    counts = {mirror.fork(parent, 30): 300, parent: 1, mirror.fork(parent, 20): 1, mirror.new(): 70}
    before = mirror.cache.free_pages, mirror.cache.pages_needed(counts)
    with monkeypatch.context() as patch:
        patch.setattr(*failing, Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            mirror.cache.plan(counts)
    assert (mirror.cache.free_pages, mirror.cache.pages_needed(counts)) == before
    for seq in counts:
        mirror.check_read(seq)
    mirror.step(counts)
    for seq in counts:
        mirror.check_read(seq)


@pytest.mark.parametrize("bits", [{2: 8, 3: 8}, {4, 8}, "48", [4, [8]]])
def test_widths_need_an_order(bits):
    with pytest.raises(TypeError, match="k_bits must be an integer"):
        KVCache(2, 1, 64, capacity=256, k_bits=bits)


def test_a_plan_interrupted_between_pages_leaves_forks_their_values(monkeypatch):
    mirror = Mirror(**USUAL, page_size=64, recent=0)
    parent = mirror.new(3)
    counts, pool = {mirror.fork(parent, 3): 1, mirror.fork(parent, 3): 1}, mirror.cache._allocator.pools[0]
    free_pages = mirror.cache.free_pages
    with monkeypatch.context() as patch:
        patch.setattr(pool, "_take", Mock(wraps=pool._take, side_effect=[DEFAULT, KeyboardInterrupt]))
        with pytest.raises(KeyboardInterrupt):
            mirror.cache.plan(counts)
    assert (mirror.cache.free_pages, mirror.cache.pages_needed(counts)) == (free_pages, 2)
    for seq in counts:
        mirror.check_read(seq)


def test_a_latent_layer_takes_no_values_and_a_window_no_wider_one():
    cache = KVCache(**ARGUMENTS)
    cache.plan({cache.new_sequence(): 1})
    with pytest.raises(ValueError, match="a latent layer takes no v"):
        cache.append(0, array(1, 3, 80), array(1, 3, 40))
    with pytest.raises(ValueError, match="sliding_window must be from 1 to 30, found 31"):
        cache.attend(1, array(1, 3, 80), sliding_window=31)
    q = array(1, 3, 80)
    with pytest.raises(ValueError, match="q itself or lie outside"):
        cache.attend(0, q, out=q.reshape(2, 3, 40)[:1])


def test_a_cache_refuses_to_be_copied():
    cache = KVCache(**ARGUMENTS)
    for duplicate in copy.copy, copy.deepcopy, pickle.dumps:
        with pytest.raises(TypeError, match="fork it"):
            duplicate(cache)


@pytest.mark.parametrize("rows_of_q", [slice(0, 3), slice(4, 7), slice(2, None, -1), slice(2, 7, 2), slice(0, 7, 3)])
def test_out_that_partly_overlaps_q_is_refused(rows_of_q):
    mirror, buffer = Mirror(**USUAL), array(7, 4, 64)
    mirror.new(3)
    with pytest.raises(ValueError, match="q itself or lie outside"):
        mirror.cache.attend(0, buffer[rows_of_q], out=buffer[2:5])


def test_out_may_touch_q_but_not_overlap_sinks():
    mirror = Mirror(**USUAL)
    mirror.new(3)
    q = mirror.queries(2)
    buffer = to_device(np.stack([np.full_like(q, np.nan), q, np.full_like(q, np.nan)]))
    for out in buffer[0], buffer[2]:
        mirror.check_output(q, to_host(mirror.cache.attend(0, buffer[1], out=out)))
    with pytest.raises(ValueError, match="overlap sinks"):
        mirror.cache.attend(0, buffer[1], sinks=buffer[0, 0, 0, :4], out=buffer[0])


def test_a_copied_handle_is_the_same_sequence():
    mirror = Mirror(**USUAL)
    seq = mirror.new(3)
    assert isinstance(seq, SequenceHandle)
    assert mirror.cache.length(copy.deepcopy(seq)) == mirror.cache.length(copy.copy(seq)) == 3
