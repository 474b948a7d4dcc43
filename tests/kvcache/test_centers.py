"""What the centre, the opening and the searched scales gain, against the unquantized truth."""

import numpy as np
import pytest

from tests.kvcache.codes import round_trip
from tests.kvcache.model import Mirror, attention
from tests.kvcache.variants import CENTERED, USUAL, cases, each_gpu, variant
from tests.support import assert_same_bits, relative_error, to_host

BIASED = [3, 10, 21, 38]


def biased_rows(mirror, length, bias):
    rows = mirror.random.standard_normal((length, *mirror.row_shape), np.float32)
    rows[:, :, 0, :, BIASED] += bias
    return rows


@pytest.mark.parametrize("steps", [[300], [1, 299], [1] * 9 + [291]], ids=len)
@pytest.mark.parametrize("options", cases([USUAL, CENTERED]))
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


@each_gpu
@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("scoring", [{"softcap": 4.0}, {}], ids=["capped", "plain"])
def test_caps_and_sinks_see_the_centres(scoring, fresh, rows, gpu):
    mirror = Mirror(**CENTERED, num_kv_heads=1)
    kv, seq = biased_rows(mirror, 40 + rows, 9), mirror.new()
    kv[:, :, 1] += 3
    mirror.step({seq: 40}, kv[:40])
    mirror.step({seq: rows}, kv[40:])
    mirror.check_attend(mirror.queries(2), sinks=np.float32([3, 5]), fresh=fresh, **scoring)


def test_going_back_into_the_opening_finds_a_new_centre():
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


def test_without_a_ring_the_steps_change_no_bit():
    def read(counts):
        mirror = Mirror(**USUAL, recent=0)
        rows, seq = biased_rows(mirror, sum(counts), 7), mirror.new()
        for step in np.split(rows, np.cumsum(counts)[:-1]):
            mirror.step({seq: len(step)}, step)
        return to_host(mirror.cache.read(seq, 0)[0])

    assert_same_bits(read([1, 6, 1, 142]), read([150]))


def test_first_rows_that_are_huge_or_nan_spoil_no_later_one():
    for factor in 1000, np.nan:
        mirror = Mirror(**USUAL, recent=0)
        rows, seq = biased_rows(mirror, 40, 0), mirror.new()
        rows[:8] *= factor
        mirror.step({seq: 40}, rows)
        assert relative_error(to_host(mirror.cache.read(seq, 0)[0])[8:], rows[8:, 0, 0]) < 0.09


@pytest.mark.parametrize(("options", "side", "gain"), [(USUAL, 0, 0.97), (variant(256, 4, 2), 1, 0.95)])
def test_searched_scales_beat_ggmls(options, side, gain):
    mirror = Mirror(**options, recent=0)
    seq = mirror.new(100)
    truth, found = mirror.rows[8:, 0, side], to_host(mirror.cache.read(seq, 0)[side])[8:]
    bits = options["v_bits" if side else "k_bits"]
    assert relative_error(found, truth) < gain * relative_error(round_trip(truth, bits), truth)
