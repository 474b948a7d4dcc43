"""What forks share, and when they copy."""

import pytest

from qdequant import CacheFullError, KVCache
from tests.kvcache.model import Mirror
from tests.kvcache.variants import UNPAGED, USUAL


@pytest.fixture
def mirror():
    return Mirror(**USUAL, capacity=6 * 64, page_size=64, recent=10)


def test_whole_pages_are_never_copied(mirror):
    parent = mirror.new(128)
    child = mirror.fork(parent)
    assert mirror.cache.free_pages == 4
    assert mirror.cache.pages_needed({child: 64}) == 1
    mirror.free(parent)
    assert mirror.cache.free_pages == 4
    mirror.step({mirror.new(): 4 * 64})
    mirror.check_read(child)


def test_the_last_owner_of_a_partly_filled_page_keeps_it(mirror):
    parent = mirror.new(100)
    family = [parent, mirror.fork(parent), mirror.fork(parent, 70)]
    assert [mirror.cache.pages_needed(dict.fromkeys(family[:n], 1)) for n in (1, 2, 3)] == [1, 2, 2]
    mirror.step(dict.fromkeys(family, 1))
    assert mirror.cache.free_pages == 2
    for seq in family:
        mirror.check_read(seq)


def test_truncating_into_a_shared_page_copies_it_before_a_write(mirror):
    parent = mirror.new(128)
    child = mirror.fork(parent)
    mirror.truncate(parent, 30)
    assert mirror.cache.pages_needed({parent: 1}) == 1
    mirror.step({parent: 60})
    mirror.check_read(parent)
    mirror.check_read(child)


def test_a_full_pool_changes_nothing_and_keeps_the_step(mirror):
    parent = mirror.new(4 * 64 + 1)
    child = mirror.fork(parent)
    other = mirror.new(3)
    with pytest.raises(CacheFullError, match="needs 1 pages, and 0 are free"):
        mirror.cache.plan({other: 1, child: 1})
    for seq in (parent, child, other):
        mirror.check_read(seq)
    mirror.check_attend(mirror.queries(1))


def test_without_paging_a_sequence_has_exactly_its_share():
    mirror = Mirror(**UNPAGED, capacity=512, max_sequences=5)
    first, second = mirror.new(102), mirror.new(102)
    with pytest.raises(CacheFullError, match="holds 102 positions, and the step needs 103"):
        mirror.cache.plan({first: 1})
    child = mirror.fork(first, 99)
    mirror.free(first)
    mirror.step({mirror.new(): 102, child: 3})
    mirror.check_read(second)
    mirror.check_read(child)


def test_positions_continue_each_sequence():
    cache = KVCache(1, 1, 64, capacity=1024)
    first = cache.new_sequence()
    cache.plan({first: 300})
    second = cache.fork(first, 7)
    with pytest.raises(ValueError, match="positions needs a step"):
        cache.positions()
    cache.plan({second: 3, first: 1}, pad_to=6)
    assert cache.positions().tolist() == [7, 8, 9, 300, 0, 0]


def test_a_fork_copies_a_ring_of_one_row():
    mirror = Mirror(**USUAL, recent=1)
    mirror.check_read(mirror.fork(mirror.new(5)))
