"""What the centre, the sink tokens and the searched scales gain, against the unquantized truth."""

import numpy as np
import pytest

from tests.kvcache.codes import round_trip
from tests.kvcache.model import Mirror, attention
from tests.kvcache.variants import CENTERED, LATENT, MIXED, USUAL, WIDE_VALUES, cases, variant
from tests.support import ON_GPU, assert_same_bits, relative_error, to_host

DEFAULT = variant(64, 8, 8)
BIASED = [3, 10, 21, 38]


def biased_rows(mirror, length, bias):
    rows = mirror.random.standard_normal((length, *mirror.row_shape), np.float32)
    rows[:, :, 0, :, BIASED] += bias
    return rows


@pytest.mark.parametrize("steps", [[300], [1, 299], [1] * 9 + [291]], ids=len)
@pytest.mark.parametrize("options", cases([USUAL, CENTERED, DEFAULT]))
def test_a_key_bias_at_most_doubles_the_error(options, steps):
    def error(bias):
        mirror = Mirror(**options)
        rows, seq = biased_rows(mirror, 304, bias), mirror.new()
        if len(steps) > 1:
            rows[0] = mirror.random.standard_normal(mirror.row_shape)
        for step in np.split(rows, np.cumsum(steps)):
            mirror.step({seq: len(step)}, step)
        mirror.check_read(seq)
        q = mirror.queries(4)
        q[..., BIASED] = abs(q[..., BIASED])  # or the first position, which lacks the bias, would take all the weight
        return relative_error(mirror.attend(q), attention(q, *mirror.layers[0].sides(rows[:, 0])))

    assert error(400) < 2 * error(0)


@pytest.mark.parametrize(("rows", "gpu"), [(2, "geforce"), (20, "geforce"), (20, "hopper")], indirect=["gpu"])
@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("scoring", [{"softcap": 4.0}, {}], ids=["capped", "plain"])
def test_caps_and_sinks_see_the_centres(scoring, fresh, rows, gpu):
    mirror = Mirror(**USUAL, num_kv_heads=1)
    kv, seq = biased_rows(mirror, 40 + rows, 9), mirror.new()
    kv[:, :, 1] += 3
    mirror.step({seq: 40}, kv[:40])
    mirror.step({seq: rows}, kv[40:])
    mirror.check_attend(mirror.queries(2), sinks=np.float32([3, 5]), fresh=fresh, **scoring)


def test_going_back_into_the_sink_tokens_finds_a_new_centre():
    mirror = Mirror(**USUAL)
    parent = mirror.new()
    mirror.step({parent: 30}, biased_rows(mirror, 30, 12))
    early, late = mirror.fork(parent, 1), mirror.fork(parent, 8)
    mirror.truncate(parent, 2)
    for count in 3, 60:
        mirror.step({early: count, late: count, parent: count})
        for seq in early, late, parent:
            mirror.check_read(seq)
    mirror.check_attend(mirror.queries(1))


def test_the_default_cache_goes_back_to_any_length_around_its_sink_tokens():
    mirror = Mirror(**DEFAULT, num_kv_heads=1, page_size=64)
    parent = mirror.new()
    mirror.step({parent: 12}, biased_rows(mirror, 12, 50))
    branches = [mirror.fork(parent, length) for length in (0, 6, 7, 8, 9)]
    mirror.truncate(parent, 7)
    sequences = [parent, *branches]
    for count in 1, 1, 9:
        mirror.step(dict.fromkeys(sequences, count), biased_rows(mirror, count * len(sequences), -50))
        for seq in sequences:
            mirror.check_read(seq)


def test_without_a_ring_the_steps_change_no_bit():
    def read(counts):
        mirror = Mirror(**USUAL, recent=0)
        rows, seq = biased_rows(mirror, sum(counts), 7), mirror.new()
        for step in np.split(rows, np.cumsum(counts)[:-1]):
            mirror.step({seq: len(step)}, step)
        return to_host(mirror.cache.read(seq, 0)[0])

    assert_same_bits(read([1, 6, 1, 142]), read([150]))


def read_error(mirror, rows, first):
    mirror.step({(seq := mirror.new()): len(rows)}, rows)
    found = np.stack([to_host(side) for side in mirror.cache.read(seq, 0)], 1)
    return relative_error(found[first:], rows[first:, 0])


@pytest.mark.parametrize("factor", [1000, np.nan])
def test_first_rows_that_are_huge_or_nan_spoil_no_later_one(factor):
    mirror = Mirror(**USUAL, recent=0)
    rows = biased_rows(mirror, 40, 0)
    rows[:8] *= factor
    assert read_error(mirror, rows, first=8) < 0.09


@pytest.mark.parametrize(("size", "noise"), [(0.6, 0.1), (1, 0), (3, 0.01), (3, 1), (30, 1)])
@pytest.mark.parametrize("options", cases([USUAL, DEFAULT]))
def test_first_rows_that_are_alike_do_no_harm(options, size, noise):
    def error(**centring):
        mirror = Mirror(**options, recent=0, **centring)
        rows = biased_rows(mirror, 60, 0)
        rows[:20] = size * rows[20] + noise * rows[:20]
        return read_error(mirror, rows, first=21)

    assert error() < 1.08 * error(center=False)


@pytest.mark.parametrize("size", [1e-3, 1e-4, 1e-5])
@pytest.mark.parametrize("options", cases([DEFAULT, USUAL]))
def test_the_marks_cost_rows_with_subnormal_scales_little(options, size):
    def error(**centring):
        mirror = Mirror(**options, **centring)
        rows = biased_rows(mirror, 60, 0)
        rows[:8] = rows[0]
        error = read_error(mirror, rows * np.float32(size), first=8)
        mirror.check_read(*mirror.histories)
        return error

    assert error() < 1.08 * error(center=False)


@pytest.mark.parametrize("options", cases([USUAL, DEFAULT]))
def test_a_bias_in_every_channel_and_behind_padding_is_taken_off(options):
    def error(bias):
        mirror = Mirror(**options, recent=0)
        rows = biased_rows(mirror, 60, 0)
        rows[:20] = rows[0]
        biased = rows + bias * rows[-1]
        return read_error(mirror, biased, first=20) * np.linalg.norm(biased[20:]) / np.linalg.norm(rows[20:])

    assert error(100) < 1.5 * error(0)


@pytest.mark.parametrize(("rows", "gpu"), [(2, "geforce"), (20, "geforce"), (20, "hopper")], indirect=["gpu"])
@pytest.mark.parametrize("options", cases([USUAL, MIXED, LATENT, *([DEFAULT, variant(512, 8, 4)] if ON_GPU else [])]))
def test_attention_over_groups_with_and_without_the_centre(options, rows, gpu):
    mirror = Mirror(**options, num_kv_heads=1, recent=24)
    kv, seq = biased_rows(mirror, 70 + rows, 0), mirror.new()
    has_mean = mirror.random.random((len(kv), 1, 2, 1, 1)) < 0.5
    has_mean[:8] = True
    kv += has_mean * mirror.random.choice([-1.5, 1.5], mirror.row_shape)
    mirror.step({seq: 70}, kv[:70])
    mirror.step({seq: rows}, kv[70:])
    mirror.check_read(seq)
    mirror.check_attend(mirror.queries(2))
    mirror.check_attend(mirror.queries(2), softcap=4.0, sinks=np.float32([3, 5]), fresh=True)


@pytest.mark.parametrize(("rows", "gpu"), [(1, "geforce"), (9, "geforce"), (9, "hopper")], indirect=["gpu"])
def test_a_lone_mark_is_found_wherever_it_lies(rows, gpu):
    """Attention skips the work for marks in a step that has none. Each sequence here has one."""
    mirror = Mirror(**WIDE_VALUES, num_kv_heads=1)
    marks = [(10, 0, 0), (31, 0, 0), (13, 1, 0), (16, 1, 3), (27, 1, 4)]  # position, side and group
    kv = mirror.random.standard_normal((len(marks), 32, *mirror.row_shape), np.float32) + 2
    for own, (position, side, group) in zip(kv, marks, strict=True):
        own[position, 0, side, 0, 32 * group : 32 * group + 32] -= 6
    sequences = [mirror.new() for _ in marks]
    mirror.step(dict.fromkeys(sequences, 32), np.concatenate(kv))
    later = mirror.random.standard_normal((len(marks) * rows, *mirror.row_shape), np.float32) + 2
    mirror.step(dict.fromkeys(sequences, rows), later)
    mirror.check_attend(-abs(mirror.queries(1)) / 10)


def test_searched_scales_beat_ggmls():
    mirror = Mirror(**variant(32, 4, 2), recent=0)
    mirror.check_read(seq := mirror.new(300))
    for side, (found, bits) in enumerate(zip(mirror.cache.read(seq, 0), (4, 2), strict=True)):
        truth = mirror.rows[8:, 0, side]
        assert relative_error(to_host(found)[8:], truth) < 0.97 * relative_error(round_trip(truth, bits), truth)
