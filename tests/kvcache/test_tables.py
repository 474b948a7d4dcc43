"""Page tables are compact, and what still does not fit the constant bank comes from global memory."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qdequant import KVCache
from qdequant.kvcache import modules, sources
from qdequant.kvcache.page_lists import Directories, PageList
from qdequant.kvcache.tables import BANK_BYTES
from tests.kvcache.model import Mirror
from tests.kvcache.variants import FLOAT16, USUAL
from tests.support import ON_GPU

runs = st.lists(st.tuples(st.integers(0, 1 << 20), st.integers(1, 70)), min_size=1, max_size=6)


@given(st.lists(st.tuples(st.integers(0, 1 << 24), runs), min_size=1, max_size=3))
def test_directories_lead_to_every_id(sequences):
    lists = [
        PageList(first, tuple(page + i for page, count in runs for i in range(count))) for first, runs in sequences
    ]
    directories = Directories.of(400, lists * 2)
    words = np.frombuffer(bytes(400) + directories.data, np.int32).tolist()
    for start, pages in zip(directories.places, lists * 2, strict=True):
        for index, page in enumerate(pages.ids, pages.first):
            word = words[start // 4 + index // 32]
            assert page == (index + (word >> 1) if word & 1 else words[word // 4 + index])


def test_256_forks_of_a_scattered_prefix_fit_in_the_bank():
    cache = KVCache(1, 1, 32, capacity=1 << 19, max_sequences=257)
    parent, other = cache.new_sequence(), cache.new_sequence()
    for _ in range(512):
        cache.plan({parent: 256, other: 256})
    cache.free(other)
    cache.plan(dict.fromkeys([cache.fork(parent) for _ in range(256)], 1))
    assert len(cache._modules._bank) < BANK_BYTES // 2


def test_tables_past_the_bank_are_read_from_their_copy(monkeypatch):
    monkeypatch.setattr(modules, "BANK_BYTES", 112)
    monkeypatch.setitem(sources._COMMON_CONSTANTS, "BANK_BYTES", 112)
    mirror = Mirror(2, 1, **FLOAT16, window=[None, 90], page_size=64)
    first, second = mirror.new(), mirror.new()
    for _ in range(3):
        mirror.step({first: 60, second: 64})
    mirror.step({mirror.fork(first): 1, first: 3, second: 20})
    for layer in range(2):
        mirror.check_attend(mirror.queries(2), layer)
    mirror.check_read(second)


@pytest.mark.skipif(ON_GPU, reason="its split spans would pass so low a height")
def test_spans_past_a_grids_height_take_another_launch(monkeypatch):
    monkeypatch.setattr("qdequant.kvcache.plans.MAX_GRID_HEIGHT", 9)
    mirror = Mirror(**USUAL, capacity=1 << 13, max_sequences=12)
    mirror.step({mirror.new(): 2 for _ in range(12)}, pad_to=30)
    mirror.check_attend(mirror.queries(1))


def test_a_sequence_ends_where_its_positions_would_overflow():
    cache = KVCache(1, 1, 32, window=10, capacity=4096, page_size=4096)
    cache.plan({(seq := cache.new_sequence()): 1})
    state = cache._allocator.state(seq)
    state.length = state.floor = (1 << 30) - 1
    state.pages[0] = PageList((1 << 18) - 1, state.pages[0].ids)
    with pytest.raises(ValueError, match="a length must be from 0 to 1073741823"):
        cache.plan({seq: 1})
