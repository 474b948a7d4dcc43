"""Layers with their own heads, widths and windows, and the pages that a window gives back."""

import numpy as np
import pytest

from qdequant import CacheFullError, KVCache
from qdequant.kvcache.layout import CacheLayout
from qdequant.kvcache.settings import CacheSettings
from tests.kvcache.model import Mirror
from tests.kvcache.variants import USUAL
from tests.support import to_host


def test_each_layer_has_its_own_heads_widths_and_window():
    layers = {"v_dim": [None, 64, None], "k_bits": 4, "v_bits": 4, "latent": [False, True, False]}
    mirror = Mirror(3, [2, 1, 1], [64, 72, 64], **layers, window=[40, None, 70], recent=16, page_size=64)
    assert (mirror.cache.v_dim, mirror.cache.window) == ((64, 64, 64), (40, None, 70))
    long, short = mirror.new(200), mirror.new(3)
    mirror.step({long: 1, short: 20})
    for seq in long, short:
        mirror.check_read(seq)
    for layer in range(3):
        mirror.check_attend(mirror.queries(2, layer=layer), layer)


@pytest.mark.parametrize(
    ("steps", "gpu"), [([1100], "hopper"), ([100, 1100, 100], "geforce"), ([130] * 6, "geforce")], indirect=["gpu"]
)
def test_a_prefill_longer_than_the_window_and_its_pool(steps, gpu):
    mirror = Mirror(**USUAL, num_kv_heads=1, window=50, page_size=64, max_sequences=1)
    seq, nbytes = mirror.new(), mirror.cache.nbytes
    for count in steps:
        mirror.step({seq: count})
        mirror.check_attend(mirror.queries(1))
        assert mirror.cache.nbytes > nbytes or count < 1000
    mirror.check_read(seq)
    for _ in range(3):
        mirror.step({seq: 100})
    mirror.check_read(seq)
    assert mirror.cache.nbytes == nbytes


def test_with_only_windows_a_sequence_outgrows_the_capacity():
    mirror = Mirror(**USUAL, num_kv_heads=1, window=60, page_size=64, capacity=320)
    seq = mirror.new(320)
    for _ in range(8):
        assert mirror.cache.pages_needed({seq: 127}) <= mirror.cache.free_pages
        mirror.step({seq: 127})
    mirror.check_read(seq)
    mirror.check_attend(mirror.queries(2), sliding_window=17)
    assert mirror.cache.pages_needed({seq: 200}) > mirror.cache.free_pages
    with pytest.raises(CacheFullError):
        mirror.cache.plan({seq: 200})


def test_a_sequence_that_rests_gives_its_pages_back_too():
    mirror = Mirror(**USUAL, num_kv_heads=1, window=10, page_size=64, capacity=512)
    resting = mirror.new(512)
    assert mirror.cache.free_pages == 6
    mirror.new(6 * 64)
    mirror.check_read(resting)


@pytest.mark.parametrize("go_back", [KVCache.truncate, KVCache.fork])
def test_going_back_ends_where_the_window_is_gone(go_back):
    mirror = Mirror(2, 1, **USUAL, window=[None, 30], page_size=64)
    seq = mirror.new(300)
    mirror.step({seq: 1})
    with pytest.raises(ValueError, match="must be 0 or from 236 to 301, found 235, whose window of 30"):
        go_back(mirror.cache, seq, 235)
    mirror.check_attend(mirror.queries(1), 1)
    for length in 236, 0:
        seq = getattr(mirror, go_back.__name__)(seq, length) or seq
        mirror.step({seq: 2})
        mirror.check_read(seq)
        mirror.check_attend(mirror.queries(1), 1)


def test_gemma_3_27b_at_131072_positions_takes_6_2_gb():
    windows = [None if layer % 6 == 5 else 1024 for layer in range(62)]
    others = {"v_dim": None, "latent": False, "center": None, "rotate": True, "paged": True, "recent": 128}
    sizes = {"num_kv_heads": 16, "head_dim": 128, "capacity": 131072, "max_sequences": 1, "page_size": 256}
    layout = CacheLayout(CacheSettings(62, window=windows, k_bits=8, v_bits=8, **sizes, **others))
    positions = 10 * 131072 + 52 * 2048
    assert sum(group.pool_pages * group.page_bytes for group in layout.groups) == positions * 16 * 2 * 136 < 6.2e9


def test_decoding_never_leaves_a_windows_pool():
    cache = KVCache(2, 1, 32, window=[None, 100], capacity=1 << 15, page_size=64, max_sequences=12)
    sequences, nbytes = [cache.new_sequence() for _ in range(12)], cache.nbytes
    for counts in np.random.default_rng(0).integers(1, 9, (300, 12)).tolist():
        cache.plan(dict(zip(sequences, counts, strict=True)))
        assert cache.nbytes == nbytes


def test_overflow_pages_follow_the_step_and_no_resting_sequence_keeps_them():
    mirror = Mirror(**USUAL, num_kv_heads=1, window=100, page_size=64, capacity=1 << 14, max_sequences=3)
    cache, nbytes = mirror.cache, mirror.cache.nbytes

    def overflow_pages():
        return (cache.nbytes - nbytes) // cache._layout.groups[0].page_bytes

    resting = mirror.new(6000)
    twin = mirror.fork(resting)
    assert overflow_pages() == 94 - 20
    seq = mirror.new(1200)
    assert overflow_pages() == 3 + 19 - 20
    mirror.step({seq: 1})
    assert overflow_pages() == 0
    for live in resting, twin, seq:
        mirror.check_read(live)


def test_a_restored_long_step_goes_to_overflow_pages():
    source = Mirror(**USUAL, num_kv_heads=1, window=100, page_size=64, capacity=4096)
    target = Mirror(**USUAL, num_kv_heads=1, window=100, page_size=64, capacity=4096, max_sequences=1)
    seq = source.new(2000)
    target.step({})
    target.check_read(target.restore(source.cache.export(seq), source.histories[seq]))
    with pytest.raises(ValueError, match="needs a step"):
        target.cache.positions()


def test_overflow_pages_keep_their_bytes_as_their_array_grows_and_shrinks(backend):
    storage = KVCache(1, 1, 32, window=9, capacity=256)._storage
    storage.fit_overflow([3])
    pages = np.random.default_rng(0).integers(0, 256, storage.overflow[0].shape, np.uint8)
    backend.memory.write(storage.overflow[0], pages)
    for size in 7, 3:
        storage.fit_overflow([size])
        assert len(storage.overflow[0]) == size
        np.testing.assert_array_equal(to_host(storage.overflow[0])[:3], pages)


def test_without_paging_short_sequences_need_no_overflow_pages():
    cache = KVCache(2, 1, 32, window=[None, 100], capacity=1024, paged=False)
    nbytes = cache.nbytes
    cache.plan({cache.new_sequence(): 1 for _ in range(cache.max_sequences)})
    assert cache.nbytes == nbytes
