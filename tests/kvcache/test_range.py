"""At the ends of float16's range, attention is right or NaN: never a plausible number or an infinity."""

import numpy as np
import pytest

from tests.kvcache.codes import SINK_TOKENS
from tests.kvcache.model import Mirror, attention
from tests.kvcache.variants import FLOAT16, UNROTATED, USUAL, WIDE_VALUES, cases, variant
from tests.support import ON_GPU, relative_error, to_host

LARGEST = 65504
EIGHT_BITS = variant(128, 8, 8) if ON_GPU else WIDE_VALUES
each_kernel = pytest.mark.parametrize(
    ("rows", "gpu"), [(2, "geforce"), (20, "geforce"), (20, "hopper")], indirect=["gpu"]
)


def last_row(options, rows, change, dtype=np.float32, **scoring):
    """The result and the unquantized truth, after `change(q, k, v)` on the step's Gaussian rows.

    At 8 bits they follow the sink tokens, which are not coded.
    """
    mirror, first = Mirror(**options, num_kv_heads=1, recent=0), SINK_TOKENS * (options is EIGHT_BITS)
    kv = mirror.random.standard_normal((first + rows, *mirror.row_shape), np.float32)
    q = mirror.random.standard_normal((rows, 1, options["head_dim"]), np.float32)
    k, v = mirror.layers[0].sides(kv[:, 0])
    change(q, k[first:], v[first:])
    seq = mirror.new()
    for step in filter(len, np.split(kv, [first])):
        mirror.step({seq: len(step)}, step)
    with np.errstate(invalid="ignore"):
        return mirror.attend(q.astype(dtype), **scoring)[-1], attention(q, k, v, **scoring)[-1]


@each_kernel
@pytest.mark.parametrize("scoring", [{}, {"softcap": 30.0}], ids=["plain", "capped"])
@pytest.mark.parametrize(("options", "key"), [(FLOAT16, 7e4), (EIGHT_BITS, 1e7), (UNROTATED[0], 2e6), (USUAL, 1e7)])
def test_a_key_that_cannot_be_stored_gives_nan(options, key, rows, gpu, scoring):
    def change(q, k, v):
        k[1, 0, 0], q[..., 0], q[..., 1:] = key, -1e-4, 0

    assert np.isnan(last_row(options, rows, change, **scoring)[0]).all()


@each_kernel
def test_a_key_that_fits_its_codes_but_not_float16_is_right_or_nan(rows, gpu):
    def change(q, k, v):
        k[1, 0, :32], q[..., 0], q[..., 1:32] = 0, -1e-4, 0
        k[1, 0, 0] = 1e5

    found, truth = last_row(EIGHT_BITS, rows, change)
    assert np.isnan(found).all() or relative_error(found, truth) < 0.02


@each_kernel
@pytest.mark.parametrize("position", [0, SINK_TOKENS + 1], ids=["sink token", "marked"])
def test_a_key_too_far_from_its_centre_is_right_or_nan(position, rows, gpu):
    mirror = Mirror(**EIGHT_BITS, num_kv_heads=1)
    kv, seq = mirror.random.standard_normal((SINK_TOKENS + rows, *mirror.row_shape), np.float32), mirror.new()
    k, v = mirror.layers[0].sides(kv[:, 0])
    k[..., 0], k[position, :, 0] = 4e4, -4e4
    for step in np.split(kv, [SINK_TOKENS]):
        mirror.step({seq: len(step)}, step)
    q = np.zeros_like(mirror.queries(1))
    q[..., 0] = 1e-4
    found = mirror.attend(q, scale=0.01)[-1]
    assert np.isnan(found).all() or relative_error(found, attention(q, k, v, scale=0.01)[-1]) < 0.02


@each_kernel
@pytest.mark.parametrize("scoring", [{"sinks": np.float32([0])}, {"softcap": 30.0}], ids=["sinks", "capped"])
def test_a_query_beyond_the_range_gives_nan(rows, gpu, scoring):
    def change(q, k, v):
        q[..., 0], k[..., 0] = 7e4, -1e-4

    assert np.isnan(last_row(FLOAT16, rows, change, **scoring)[0]).all()


@each_kernel
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("options", cases([FLOAT16, EIGHT_BITS, UNROTATED[0]]))
def test_a_value_beyond_the_range_gives_nan(options, dtype, rows, gpu):
    def change(q, k, v):
        v[1, 0, 3] = 7e4

    found, _ = last_row(options, rows, change, dtype)
    assert np.isnan(found[0, 3])
    assert not np.isinf(found).any()


@each_kernel
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("options", cases([FLOAT16, EIGHT_BITS, UNROTATED[0]]))
def test_the_largest_float16_is_a_value_like_any(options, dtype, rows, gpu):
    def change(q, k, v):
        v[...], q[...] = -LARGEST, 0  # so that the keys' rounding does not weigh them against the sink tokens

    found, truth = last_row(options, rows, change, dtype)
    np.testing.assert_allclose(found, truth, rtol=2e-3)


@pytest.mark.parametrize("gpu", ["geforce"], indirect=True)
def test_rounded_weights_do_not_take_the_largest_values_to_infinity(gpu):
    mirror = Mirror(**FLOAT16, num_kv_heads=1)
    kv = mirror.random.standard_normal((80, *mirror.row_shape), np.float32)
    kv[:, :, 1] = LARGEST
    mirror.step({mirror.new(): 80}, kv)
    q = mirror.queries(4, np.float16) * 4
    assert (mirror.attend(q.astype(np.float32)) >= LARGEST + 16).any()  # which float16 rounds to infinity
    np.testing.assert_allclose(mirror.attend(q), LARGEST, rtol=1e-3)


def test_reading_back_the_largest_float16_at_8_bits():
    mirror = Mirror(**EIGHT_BITS)
    seq = mirror.new(SINK_TOKENS)
    mirror.step({seq: 1}, np.full((1, *mirror.row_shape), LARGEST, np.float32))
    for side in mirror.cache.read(seq, 0, np.float16):
        np.testing.assert_allclose(to_host(side)[-1], LARGEST, rtol=2e-3)
