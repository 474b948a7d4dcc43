"""`attend` against float64 attention over what the cache holds."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qdequant.emulator import EmulatorError
from qdequant.kvcache.page_lists import PageList
from tests.kvcache.model import DTYPES, Mirror, attention
from tests.kvcache.variants import (
    DEEPSEEK,
    FLOAT16,
    MIXED,
    SLICED,
    UNPAGED,
    USUAL,
    VARIANTS,
    WIDE_VALUES,
    cases,
    each_gpu,
)
from tests.support import ON_GPU, Foreign, assert_same_bits, poisoned, pretending, relative_error, to_device, to_host

LONG = 9000 if ON_GPU else 600
"""Long enough to be cut into parts."""


@pytest.mark.parametrize(
    ("options", "gpu"),
    [
        *cases(VARIANTS, "geforce"),
        *cases(VARIANTS if ON_GPU else [USUAL, MIXED, WIDE_VALUES, DEEPSEEK, SLICED], "hopper"),
    ],
    indirect=["gpu"],
)
def test_every_variant_in_a_ragged_batch(options, gpu):
    mirror = Mirror(**options, num_kv_heads=2 if ON_GPU else 1, recent=20, page_size=64, capacity=4096, max_sequences=4)
    decoding, speculating, prefilling = mirror.new(290), mirror.new(30), mirror.new(25)
    mirror.step({decoding: 1, prefilling: 45, speculating: 2})
    mirror.check_attend(mirror.queries(3))


@each_gpu
@pytest.mark.parametrize("options", cases(VARIANTS if ON_GPU else [USUAL]))
def test_the_steps_own_rows_are_seen_unquantized(options, gpu):
    mirror = Mirror(**options, num_kv_heads=2 if ON_GPU else 1, recent=20, page_size=64, max_sequences=4)
    mirror.step({mirror.new(3): 2, mirror.new(5): 150, mirror.new(70): 1, mirror.new(41): 19}, pad_to=174)
    mirror.check_attend(mirror.queries(2), fresh=True)


@each_gpu
def test_a_prefill_with_its_own_rows_is_exact_in_a_window_of_coarse_codes(gpu):
    mirror = Mirror(**USUAL, num_kv_heads=1)
    mirror.new(512)
    q, truth = mirror.queries(1), mirror.layers[0].sides(mirror.rows[:, 0])
    expected = attention(q, *truth, sliding_window=64)
    assert relative_error(mirror.attend(q, sliding_window=64), expected) > 0.05
    assert relative_error(mirror.attend(q, sliding_window=64, fresh=True), expected) < 1e-3


@pytest.mark.parametrize(
    ("gpu", "heads", "center"), [("geforce", 128 if ON_GPU else 21, None), ("hopper", 13, True)], indirect=["gpu"]
)
def test_latent_decoding_with_many_heads_on_one(heads, center, gpu):
    mirror = Mirror(**DEEPSEEK, num_kv_heads=1, capacity=2 * LONG, center=center)
    mirror.step({(seq := mirror.new()): LONG}, mirror.random.normal(2, 1, (LONG, *mirror.row_shape)).astype(np.float32))
    mirror.step({seq: 1, mirror.new(9): 1}, pad_to=3)
    mirror.check_attend(mirror.queries(heads), scale=0.03, sinks=np.linspace(4, 8, heads, dtype=np.float32))


@pytest.mark.parametrize("length", [1, 7, 8, 9, 255, 256, 257])
@pytest.mark.parametrize("options", cases([USUAL, FLOAT16]))
def test_lengths_around_a_page(options, length):
    mirror = Mirror(**options)
    mirror.step({mirror.new(length - 1): 1})
    mirror.check_attend(mirror.queries(4))


@pytest.mark.parametrize("group_size", [1, 5, 7, 16, 71])
def test_group_sizes(group_size):
    mirror = Mirror(**USUAL)
    mirror.step({mirror.new(40): 1, mirror.new(7): 3, mirror.new(20): 9})
    mirror.check_attend(mirror.queries(group_size))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_result_has_the_type_of_the_queries(dtype):
    mirror = Mirror(**MIXED)
    mirror.step({mirror.new(20): 2})
    q = mirror.queries(2, dtype)
    found = to_host(mirror.cache.attend(0, to_device(q)))
    assert found.dtype == dtype
    mirror.check_output(q, found)


@st.composite
def scorings(draw):
    optional = {
        "scale": st.sampled_from([0.3, 0.01, -0.1, 0]),
        "sliding_window": st.integers(1, 300) | st.just(2**40),
        "softcap": st.sampled_from([0.5, 50.0, 1e20]),
        "causal": st.booleans(),
    }
    return draw(st.fixed_dictionaries({}, optional=optional))


@each_gpu
@settings(max_examples=60 if ON_GPU else 7)
@given(
    variant=st.sampled_from([(USUAL, False), (USUAL, True), (MIXED, False)]),
    recent=st.sampled_from([0, 1, 33, 128]),
    batch=st.lists(
        st.tuples(st.integers(0, 2000 if ON_GPU else 280), st.just(1) | st.integers(2, 10) | st.integers(11, 70)),
        min_size=1,
        max_size=3,
    ),
    group_size=st.integers(1, 8),
    dtype=st.sampled_from(DTYPES),
    scoring=scorings(),
    has_sinks=st.booleans(),
    padding=st.integers(0, 2),
)
def test_any_batch_and_scoring(gpu, variant, recent, batch, group_size, dtype, scoring, has_sinks, padding):
    options, fresh = variant
    mirror = Mirror(**options, recent=recent, capacity=8192, page_size=64)
    counts = {mirror.new(past): rows for past, rows in batch}
    mirror.step(counts, pad_to=sum(counts.values()) + padding)
    sinks = mirror.random.normal(1, 2, 2 * group_size).astype(dtype) if has_sinks else None
    mirror.check_attend(mirror.queries(group_size, dtype), sinks=sinks, fresh=fresh, **scoring)


@each_gpu
@pytest.mark.parametrize("window", [None, 20])
def test_without_causality_a_query_sees_the_rest_of_its_step(window, gpu):
    mirror = Mirror(**USUAL, num_kv_heads=1)
    mirror.step({mirror.new(30): 5, mirror.new(30): 200})
    mirror.check_attend(mirror.queries(2), causal=False, sliding_window=window)


@each_gpu
@pytest.mark.parametrize("rows", [1, 12])
def test_a_sink_counts_once_and_bits_repeat_however_the_work_is_split(rows, gpu):
    mirror = Mirror(**USUAL, num_kv_heads=1, capacity=2 * LONG)
    mirror.step({mirror.new(LONG): rows})
    q, sinks = mirror.queries(3), np.float32([np.log(LONG), -np.inf, np.log(LONG) + 3])
    found = mirror.attend(q, sinks=sinks)
    mirror.check_output(q, found, sinks=sinks)
    for _ in range(20 if ON_GPU else 1):
        assert_same_bits(mirror.attend(q, sinks=sinks), found)


@pytest.mark.parametrize("rows", [1, 12])
@pytest.mark.parametrize("options", cases([USUAL, MIXED]))
def test_keys_with_outlier_channels(options, rows):
    mirror = Mirror(**options)
    kv = mirror.random.standard_normal((200 + rows, *mirror.row_shape), np.float32)
    kv[:, :, 0, :, [3, 40]] += np.float32([300, -200])[:, None, None, None]
    seq = mirror.new()
    mirror.step({seq: 200}, kv[:200])
    mirror.step({seq: rows}, kv[200:])
    mirror.check_attend(mirror.queries(4), tolerance=2e-2)


@each_gpu
@pytest.mark.parametrize(("slope", "scale"), [(-1, 0.25), (1, 0.25), (-1, -0.25)])
def test_scores_that_keep_rising_or_falling(slope, scale, gpu):
    mirror = Mirror(**FLOAT16)
    kv = mirror.random.standard_normal((300, *mirror.row_shape), np.float32)
    kv[:, :, 0, :, 0] = slope * np.arange(300)[:, None, None]
    mirror.step({mirror.new(): 300}, kv)
    q = mirror.queries(1, np.float16)
    q[..., 0] = 2
    mirror.check_attend(q, scale=scale)


@each_gpu
@pytest.mark.parametrize("rows", [1, 12])
@pytest.mark.parametrize("options", cases([USUAL, FLOAT16]))
def test_nothing_before_the_window_or_after_the_end_shows(options, rows, gpu):
    mirror = Mirror(**options, recent=30, page_size=64)
    kv = mirror.random.standard_normal((180, *mirror.row_shape), np.float32)
    kv[:101] = kv[150:] = np.nan
    seq = mirror.new()
    mirror.step({seq: 180}, kv)
    mirror.truncate(seq, 150)
    mirror.step({seq: rows})
    q = mirror.queries(2)
    k, v = (to_host(side)[101:] for side in mirror.cache.read(seq, 0))
    assert relative_error(mirror.attend(q, sliding_window=50), attention(q, k, v, sliding_window=50)) < 3e-3


def test_forks_attend_to_their_own_past():
    mirror = Mirror(**USUAL, recent=40, page_size=64)
    parent = mirror.new(150)
    whole, in_the_ring, before_the_ring = (mirror.fork(parent, length) for length in (None, 130, 70))
    mirror.step({whole: 1, parent: 2, in_the_ring: 1, before_the_ring: 10})
    mirror.check_attend(mirror.queries(2))


def test_paging_changes_no_bit():
    def run(options):
        mirror = Mirror(**options, capacity=1024, max_sequences=3)
        parent = mirror.new(300)
        mirror.step({mirror.fork(parent, 200): 20, parent: 1})
        return mirror.attend(mirror.queries(2))

    assert_same_bits(run(UNPAGED), run(USUAL))


def test_a_step_of_padding_alone_gives_zeros_and_an_empty_step_nothing():
    mirror = Mirror(**USUAL)
    for pad_to in (3, 0):
        mirror.step({}, pad_to=pad_to)
        np.testing.assert_array_equal(mirror.attend(mirror.queries(2)), np.zeros((pad_to, 4, 64)))


def test_out_may_be_foreign_unaligned_or_the_queries():
    mirror = Mirror(**USUAL)
    mirror.step({mirror.new(20): 2})
    q = mirror.queries(2)
    expected, on_device = mirror.attend(q), to_device(q)
    unaligned = poisoned(q.size + 1, q.dtype)[1:].reshape(q.shape)
    foreign = Foreign(unaligned)
    assert mirror.cache.attend(0, Foreign(on_device), out=foreign) is foreign
    assert_same_bits(to_host(unaligned), expected)
    assert_same_bits(to_host(mirror.cache.attend(0, on_device, out=on_device)), expected)


@pytest.mark.parametrize("captured_counts", [[1], [1, 1], [20], [3, 12]], ids=str)
def test_a_replay_after_an_unlike_plan_stays_in_its_buffers(captured_counts):
    """Launches as a stale graph would, so that the emulator can check every access."""
    mirror = Mirror(**USUAL, num_kv_heads=1, capacity=4 * LONG + 4096)
    cache, sequences = mirror.cache, [mirror.new(LONG if i < 2 else 0) for i in range(12)]
    mirror.step(dict(zip(sequences, captured_counts, strict=False)))
    captured, q = cache._step, mirror.queries(2)
    guarded = poisoned((3, *q.shape), q.dtype)
    for counts in [[1] * 12, [70, 9, 9], [8, 8], [1, 1], [1], []]:
        cache.plan(dict(zip(sequences, counts, strict=False)))
        cache._step = captured
        cache.append(0, to_device(q[:, :1]), to_device(q[:, 1:]))
        cache.attend(0, to_device(q), out=guarded[1])
    assert np.isnan(to_host(guarded)[[0, 2]]).all()
    mirror.step({mirror.new(LONG): 1})
    mirror.check_attend(mirror.queries(2))


@pytest.mark.parametrize("rows", [1, 12])
def test_groups_of_very_unlike_scales(rows):
    mirror = Mirror(**MIXED)
    kv = mirror.random.standard_normal((40 + rows, *mirror.row_shape), np.float32)
    scales = mirror.random.choice(np.float32([0, 1e-9, 1e-4, 1, 5]), (*kv.shape[:-1], 3))
    kv[:, :, 0] *= scales.repeat(32, axis=-1)[:, :, 0, :, :80]
    kv[:, :, 1] *= 1e-3
    seq = mirror.new()
    mirror.step({seq: 40}, kv[:40])
    mirror.step({seq: rows}, kv[40:])
    mirror.check_attend(mirror.queries(2))


@pretending(multiprocessors=132)
def test_split_as_on_a_large_gpu():
    mirror = Mirror(**USUAL, num_kv_heads=1, capacity=16384)
    mirror.step({mirror.new(12000): 1})
    mirror.check_attend(mirror.queries(4), sinks=np.arange(4, dtype=np.float32))


def test_more_blocks_than_tickets_do_not_split(monkeypatch):
    monkeypatch.setattr("qdequant.kvcache.plans.TICKETS", 1)
    mirror = Mirror(**USUAL)
    mirror.step({mirror.new(1500): 2})
    mirror.check_attend(mirror.queries(4))


@pytest.mark.skipif(ON_GPU, reason="needs the emulator's checks on every access")
def test_pages_outside_the_window_are_not_read():
    mirror = Mirror(**USUAL, page_size=64)
    mirror.step({mirror.new(400): 1})
    ((state, _),) = growth = mirror.cache._growth
    state.pages[0] = PageList(0, (60000, 60000, 60000, *state.pages[0].ids[3:]))  # far outside the pool
    mirror.cache._write_tables(growth)
    mirror.check_attend(mirror.queries(2), sliding_window=200)
    with pytest.raises(EmulatorError):
        mirror.attend(mirror.queries(2))


def test_a_window_that_begins_with_a_step_for_one_row_only():
    mirror = Mirror(**USUAL, recent=0)
    mirror.step({mirror.new(95): 2})
    mirror.check_attend(mirror.queries(2), sliding_window=64)
