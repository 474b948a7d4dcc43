"""Ctrl-C between any two instructions of a call loses no page and no slot, and spoils no sequence."""

import dis
import itertools
import sys
from pathlib import Path

import pytest

from qdequant import CacheFullError, KVCache, kvcache
from tests.kvcache.model import Mirror
from tests.kvcache.variants import UNPAGED, USUAL, cases

FOLDER = str(Path(kvcache.__file__).parent)
RETURN = dis.opmap["RETURN_VALUE"]  # past which the result is the caller's to lose
SEQUENCES = 4
CALLS = {
    "new_sequence": lambda cache, seq: cache.new_sequence(),
    "fork": lambda cache, seq: cache.fork(seq, 140),
    "truncate": lambda cache, seq: cache.truncate(seq, 30),
    "free": lambda cache, seq: cache.free(seq),
}
WINDOWED = {**USUAL, "window": 125}


def interrupted(call, after):
    """Whether `call` was cut short, after that many of the package's instructions. Its result if not."""
    count = itertools.count()

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(FOLDER):
            return None
        frame.f_trace_opcodes = True
        is_leaving = frame.f_back.f_code.co_filename == __file__ and frame.f_code.co_code[frame.f_lasti] == RETURN
        if event == "opcode" and not is_leaving and next(count) == after:
            raise KeyboardInterrupt
        return trace

    sys._getframe().f_trace_opcodes = True  # Python 3.12 reports instructions only if some frame asked before
    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        return False, call()
    except KeyboardInterrupt:
        return True, None
    finally:
        sys.settrace(previous)


@pytest.mark.parametrize("options", cases([USUAL, UNPAGED, WINDOWED]))
@pytest.mark.parametrize("name", CALLS)
def test_nothing_leaks(name, options):
    mirror = Mirror(**options, num_kv_heads=1, page_size=64, recent=20, capacity=1024, max_sequences=SEQUENCES)
    cache, parent = mirror.cache, mirror.new(150)
    free_pages = cache.free_pages
    for after in itertools.count():
        seq = mirror.fork(parent)
        cache.plan({seq: 100})  # so that it has pages of its own too
        was_cut, made = interrupted(lambda seq=seq: CALLS[name](cache, seq), after)
        for live in {seq, made} & set(cache._allocator.states):
            assert cache.length(live) in (0, 30, 140, 250)
            assert cache.recent_start(live) <= cache.length(live)
            assert cache.pages_needed({live: 64}) >= 1
            cache.free(live)
        assert cache.free_pages == free_pages
        others = [cache.new_sequence() for _ in range(SEQUENCES - 1)]
        with pytest.raises(CacheFullError):
            cache.new_sequence()
        assert len({state.slot for state in cache._allocator.states.values()}) == SEQUENCES
        for other in others:
            cache.free(other)
        if not was_cut:
            break
    assert after > 20
    mirror.check_read(parent)


@pytest.mark.parametrize("options", cases([USUAL, UNPAGED, WINDOWED]))
def test_a_plan_is_whole_or_not_at_all(options):
    cache = Mirror(**options, num_kv_heads=1, page_size=64, capacity=1024, max_sequences=SEQUENCES).cache
    cache.plan({(parent := cache.new_sequence()): 10})
    free_pages = cache.free_pages
    for after in itertools.count():
        seq = cache.fork(parent)
        was_cut, _ = interrupted(lambda seq=seq: cache.plan({seq: 70}), after)
        assert (cache.length(seq), cache._step is None) in [(10, True), (80, False)]
        cache.free(seq)
        assert cache.free_pages == free_pages
        if not was_cut:
            break
    assert after > 100


def test_a_plan_that_slides_a_window_loses_no_page():
    cache = KVCache(1, 1, 32, window=10, page_size=64, capacity=512, max_sequences=1)
    for after in itertools.count():
        cache.plan({(seq := cache.new_sequence()): 400})
        was_cut, _ = interrupted(lambda seq=seq: cache.plan({seq: 70}), after)
        assert (cache.length(seq), cache.free_pages) in [(400, 6), (470, 6)]
        cache.truncate(seq, cache.length(seq) - 64)
        cache.free(seq)
        assert cache.free_pages == 8
        if not was_cut:
            break
    assert after > 100


def test_a_restore_is_whole_or_not_at_all():
    cache = KVCache(1, 1, 32, window=10, page_size=64, capacity=512, max_sequences=1)
    cache.plan({(seq := cache.new_sequence()): 100})
    data = cache.export(seq)
    cache.free(seq)
    for after in itertools.count(0, 7):
        was_cut, _ = interrupted(lambda: cache.restore(data), after)
        assert cache.free_pages == (8 if was_cut else 6)
        if not was_cut:
            break
    assert after > 100
