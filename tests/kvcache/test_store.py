"""`append` and `read`: the bits that come back."""

import numpy as np
import pytest

from qdequant import KVCache
from tests.kvcache.codes import hadamard
from tests.kvcache.model import DTYPES, Mirror
from tests.kvcache.variants import UNPAGED, UNROTATED, USUAL, VARIANTS, cases
from tests.support import Foreign, assert_same_bits, relative_error, to_device, to_host


@pytest.mark.parametrize("options", cases([*VARIANTS, UNPAGED]))
def test_read_is_exact_for_every_type(options):
    mirror = Mirror(**options, recent=20, page_size=64, max_sequences=4)
    first, second = mirror.new(), mirror.new()
    for counts, dtype in zip([{first: 3, second: 131}, {second: 1, first: 1}, {first: 70}], DTYPES, strict=True):
        mirror.step(counts, dtype=dtype)
    for seq, dtype in zip([first, second, first], DTYPES, strict=True):
        mirror.check_read(seq, dtype)


@pytest.mark.parametrize("options", cases(UNROTATED))
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ties_zeros_and_extreme_scales_round_as_in_gguf(options, dtype):
    mirror = Mirror(**options, recent=0)
    shape = (40, *mirror.row_shape)
    ties = mirror.random.integers(-4, 5, shape)  # equal extremes of both signs, and values halfway between codes
    halves = np.concatenate([np.full((*shape[:-1], 1), 127), mirror.random.integers(-99, 99, shape)[..., 1:] + 0.5], -1)
    scaled = mirror.random.standard_normal(shape) * 10.0 ** mirror.random.integers(-7, 5, (*shape[:-1], 1))
    rows = np.concatenate([ties, halves, scaled, 0.0 * ties[:4]]).astype(dtype)
    seq = mirror.new()
    mirror.step({seq: len(rows)}, rows)
    mirror.check_read(seq)


@pytest.mark.parametrize("counts", [(5, 6, 5), (7, 2, 8, 1, 9), (1, 1, 1, 1, 1, 1, 1, 9)], ids=str)
def test_sink_tokens_are_whole_however_a_blocks_rows_cut_their_sequences(counts):
    mirror = Mirror(head_dim=128, k_bits=8, v_bits=8, max_sequences=len(counts))  # a block has eight rows
    step = {mirror.new(): count for count in counts}
    mirror.step(step)
    for seq in step:
        mirror.check_read(seq)


def test_each_layer_has_its_own_widths():
    mirror = Mirror(3, head_dim=32, k_bits=[5, 2, 7], v_bits=[4, 8, 6], rotate=False, recent=5, page_size=64)
    seq = mirror.new(70)
    mirror.check_read(seq)
    mirror.step({seq: 1})
    for layer in range(3):
        mirror.check_attend(mirror.queries(2), layer)


def test_the_model_rotates_by_a_hadamard_matrix():
    sylvester = np.ones((1, 1))
    for _ in range(5):
        sylvester = np.kron([[1, 1], [1, -1]], sylvester)
    np.testing.assert_allclose(hadamard(np.eye(96, dtype=np.float32)), np.kron(np.eye(3), sylvester) / 32**0.5, 1e-6)


def test_rotation_shrinks_the_error_of_outliers():
    def error(rotate):
        mirror = Mirror(head_dim=32, k_bits=5, v_bits=4, rotate=rotate, recent=0)
        rows = mirror.random.standard_normal((50, *mirror.row_shape), np.float32)
        rows[..., 7] += 12
        seq = mirror.new()
        mirror.step({seq: 50}, rows)
        return relative_error(to_host(mirror.cache.read(seq, 0)[1]), rows[:, 0, 1])

    assert error(rotate=True) < 0.7 * error(rotate=False)


def test_a_nan_stays_visible_and_stays_in_its_row():
    mirror = Mirror(**USUAL, recent=2)
    rows = mirror.random.standard_normal((6, *mirror.row_shape), np.float32)
    rows[[1, 5], ..., 9] = np.nan
    seq = mirror.new()
    mirror.step({seq: 6}, rows)
    for side in mirror.cache.read(seq, 0):
        assert np.isnan(to_host(side)).any(axis=(1, 2)).tolist() == [False, True, False, False, False, True]


def test_the_ring_forgets_after_truncate_and_refills():
    mirror = Mirror(**USUAL, recent=40)
    seq = mirror.new(200)
    for length, rows, recent_start in [(170, 3, 160), (100, 10, 100), (110, 35, 105), (0, 7, 0)]:
        mirror.truncate(seq, length)
        mirror.check_read(seq)
        mirror.step({seq: rows})
        assert mirror.cache.recent_start(seq) == recent_start
        mirror.check_read(seq)


@pytest.mark.parametrize("options", cases([{"k_bits": 4, "recent": 0}, {"k_bits": 8, "v_bits": 16}]))
def test_without_a_ring_recent_start_is_the_length(options):
    cache = KVCache(1, 1, 32, capacity=256, **options)
    seq = cache.new_sequence()
    cache.plan({seq: 9})
    assert cache.recent_start(seq) == 9


def test_appending_again_overwrites_and_read_leaves_the_step_alone():
    mirror = Mirror(**USUAL)
    other, seq = mirror.new(20), mirror.new()
    rows = mirror.plan({seq: 5})
    for scale in (3, 1):
        mirror.cache.append(0, to_device(scale * rows[:, 0, 0]), to_device(scale * rows[:, 0, 1]))
        mirror.check_read(other)
    mirror.check_read(seq)


def test_planning_again_without_appending_skips_positions():
    mirror = Mirror(**USUAL, recent=4)
    seq = mirror.new()
    mirror.plan({seq: 3})
    mirror.step({seq: 6})
    assert_same_bits(to_host(mirror.cache.read(seq, 0)[0])[3:], mirror.expected(seq)[0][3:])


def test_padding_rows_are_ignored():
    mirror = Mirror(**USUAL)
    first, second = mirror.new(3), mirror.new(4)
    mirror.step({second: 1}, pad_to=9)
    mirror.step({}, pad_to=2)
    mirror.step({})
    mirror.check_read(first)
    mirror.check_read(second)


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda wide: wide[:, 1:3, :64], id="fused"),
        pytest.param(lambda wide: wide[:, :2, 1:65], id="misaligned"),
        pytest.param(lambda wide: wide[:, :2, ::2], id="spread"),
        pytest.param(lambda wide: wide[::-1, ::-2, 64:], id="reversed"),
    ],
)
def test_strided_and_foreign_inputs(view):
    mirror = Mirror(**USUAL)
    wide = mirror.random.standard_normal((5, 4, 128), np.float32).astype(np.float16)
    seq, on_device = mirror.new(), view(to_device(wide))
    mirror.plan({seq: 5}, np.stack([view(wide)] * 2, 1)[:, None])
    mirror.cache.append(0, on_device, Foreign(on_device))
    mirror.check_read(seq)
    mirror.check_output(view(wide), to_host(mirror.cache.attend(0, on_device)))


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 7, 8, 16])
@pytest.mark.parametrize(("paged", "max_sequences"), [(True, 3), (False, 4), (False, 64)])
def test_memory_is_the_codes_the_scales_the_rings_and_the_sink_tokens(bits, paged, max_sequences):
    cache = KVCache(
        3, 2, 128, capacity=4096, k_bits=bits, v_bits=bits, paged=paged, max_sequences=max_sequences, recent=64
    )
    values_per_position = 3 * 2 * 2 * 128
    pool = 4096 * values_per_position * (bits / 8 + (1 / 16 if bits < 16 else 0))
    rings = max_sequences * 64 * values_per_position * (1 + 1 / 16) if bits < 8 else 0
    sink_tokens = max_sequences * 9 * values_per_position * 2 if bits < 16 else 0
    assert cache.nbytes == pool + rings + sink_tokens
