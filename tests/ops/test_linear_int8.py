"""`linear` in 8 bits, against float64 and against the same rounding in NumPy."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import qdequant
from qdequant.dtypes import FLOAT_NAMES, float_type
from qdequant.formats import FORMATS, BlockFormat
from qdequant.ops.linear import plan as linear_plan
from qdequant.ops.linear.call import Stored
from qdequant.ops.linear.int8 import plan
from tests.ops.planning import MACHINES, layout, parts_of
from tests.ops.products import (
    ACTIVATIONS,
    activations,
    each_gpu,
    in_float64,
    in_int8,
    planned_for,
    runs_here,
    weight_of,
)
from tests.oracle import FencedOutput, dtypes, seeds
from tests.support import ON_GPU, assert_same_bits, planning_anew, poisoned, relative_error, to_device, to_host

BLOCK_FORMATS = [format for format in FORMATS if isinstance(format, BlockFormat)]
PROMISED_ERROR = 0.025
ALIKE = {"smallest": 0.25, "largest": 1}


def rounded(rows):
    """Each row, rotated by 128 columns and rounded to 255 levels."""
    index = np.arange(128)
    parity = np.vectorize(lambda bits: (-1) ** int(bits).bit_count())
    rotation = parity(index & index >> 1)[:, None] * parity(index[:, None] & index) / np.sqrt(128)
    padded = np.pad(rows.astype(np.float64), ((0, 0), (0, -rows.shape[1] % 128)))
    turned = (padded.reshape(len(rows), -1, 128) @ rotation).reshape(padded.shape)
    scales = np.abs(turned).max(axis=1, keepdims=True) / 127
    return np.rint(turned / scales) * scales


def smoothing_factors(x):
    """The root of each column's mean share of its 128, in 64 of the rows, if that is over 1."""
    padded = np.pad(x, ((0, 0), (0, -x.shape[1] % 128)))
    sample = np.abs(padded[np.arange(1, 128, 2) * len(x) // 128]).reshape(64, -1, 128)
    return np.sqrt((sample / sample.mean(axis=2, keepdims=True)).mean(axis=0).clip(min=1)).ravel()[: x.shape[1]]


def product(x, weight, out=None, **options):
    arrays = {
        name: to_device(own) if isinstance(own, np.ndarray) and own is not out else own for name, own in options.items()
    }
    return to_host(qdequant.linear(to_device(x), weight, precision="int8", out=out, **arrays))


@pytest.mark.parametrize("format", BLOCK_FORMATS, ids=str)
def test_every_block_type_errs_as_its_rounding_must(format):
    k = 4352 if ON_GPU else 512 + format.block_values % 128
    x, (weight, values) = activations((19, k), "float32"), weight_of(format.name, (21, k), **ALIKE)
    with in_int8():
        found = product(x, weight, out=poisoned((19, 21), np.float32))
    factors = smoothing_factors(x)
    exact, ideal = in_float64(x, values), rounded(x / factors) @ rounded(values * factors).T
    assert relative_error(found, exact) < 1.15 * relative_error(ideal, exact) < PROMISED_ERROR
    assert relative_error(found, ideal) < 0.6 * relative_error(ideal, exact)


def check(x, weight, gate=None, out_offset=0, **options):
    """`weight` and `gate` are pairs from `weight_of`. A gate's error adds to the weight's."""
    expected = in_float64(x, weight[1], gate=gate and gate[1], **options)
    out = FencedOutput(expected.shape, x.dtype, out_offset)
    product(x, weight[0], gate=gate and gate[0], out=out.array, **options)
    assert relative_error(out.read(), expected) < PROMISED_ERROR * (1.5 if gate else 1)


@each_gpu
@settings(max_examples=40 if ON_GPU else 5)
@given(data=st.data(), format=st.sampled_from(BLOCK_FORMATS), dtype=dtypes, seed=seeds)
def test_any_type_shape_rows_and_options(gpu, data, format, dtype, seed):
    assume(runs_here(gpu))
    n, k = data.draw(st.integers(16, 1500 if ON_GPU else 150)), data.draw(st.integers(32, 5000 if ON_GPU else 400))
    k += -k % format.block_values
    tokens = data.draw(st.sampled_from([3, 8, 70, *([128, 193, 700, 2500] if ON_GPU else [])]))
    experts = data.draw(st.sampled_from([(), (), (1,), (3,)]))
    shape, leading, options = (*experts, n, k), (tokens,), {}

    def maybe(name, option_shape, scale=0.1):
        if option_type := data.draw(st.sampled_from([None, *FLOAT_NAMES]), label=name):
            options[name] = activations(option_shape, option_type, seed + len(options), scale)

    if experts:
        leading, options["experts"] = (tokens, 1), np.random.default_rng(seed).integers(0, experts[0], (tokens, 2))
        maybe("expert_weights", (tokens, 2), scale=1)
    maybe("bias", (*experts, n))
    maybe("add", (tokens, 2, n) if experts and "expert_weights" not in options else (tokens, n))
    offsets, gate = st.sampled_from([0, 0, 1, 2, 4, 8]), None
    if gate_type := data.draw(st.sampled_from([None, format.name, "Q8_0", "F16"]), label="gate"):
        gate = weight_of(gate_type, shape, data.draw(offsets), seed=seed + 1, **ALIKE)
        options["activation"] = data.draw(st.sampled_from(list(ACTIVATIONS)))
    weight = weight_of(format.name, shape, data.draw(offsets), seed=seed, **ALIKE)
    with planned_for(gpu, data.draw(st.sampled_from([None, 1, 3]))), in_int8(data.draw(st.integers(0, 3))):
        check(activations((*leading, k), dtype, seed), weight, gate, data.draw(st.integers(0, 1)), **options)


@pytest.mark.parametrize(("gpu", "pick"), [*(("wgmma", i) for i in range(4)), ("mma", 0), ("mma", 1), ("bulk mma", 1)])
def test_each_tiling_takes_several_tiles_through_its_ring(gpu, pick):
    weight, bias = weight_of("Q4_0", (264, 512), **ALIKE), activations(264, scale=0.1)
    with planned_for(gpu, multiprocessors=2), in_int8(pick):
        check(activations((200, 512)), weight, bias=bias, add=activations((200, 264), "float32", scale=0.1))


def test_more_groups_than_a_band_holds():
    with planned_for("mma"), in_int8():
        check(activations((17 * 128 + 5, 32)), weight_of("Q4_0", (24, 32), **ALIKE))


@pytest.mark.parametrize("dtype", FLOAT_NAMES)
@pytest.mark.parametrize("k", [96, 1056])
def test_a_few_channels_sixty_times_the_rest(k, dtype):
    x, (weight, values) = activations((20, k), dtype), weight_of("Q4_0", (40, k), **ALIKE)
    x[:, [3, 70, k - 1]] *= 60
    with in_int8():
        assert relative_error(product(x, weight), in_float64(x, values)) < PROMISED_ERROR


@pytest.mark.parametrize("spoilt", [0, np.nan, np.inf])
@pytest.mark.parametrize("name", ["Q4_0", "IQ4_NL"])
def test_outlying_channels_whose_weights_are_small_in_turn(name, spoilt):
    """Trained models have such. Without smoothing, they would multiply the error of the weights' rounding."""
    x, values = activations((24, 256), "float32"), activations((40, 256), "float32", seed=2)
    x[:, [1, 70, 254]] *= 60
    values[:, [1, 70, 254]] = 0
    x[:20], weight = spoilt, qdequant.quantize(to_device(values), name)
    with in_int8():
        found = product(x, weight)[20:]
    assert relative_error(found, in_float64(x[20:], to_host(qdequant.dequantize(weight)))) < PROMISED_ERROR


def test_rows_unlike_those_that_decide_the_smoothing():
    x, (weight, values) = activations((24, 256), "float32"), weight_of("Q4_0", (40, 256), **ALIKE)
    x[:12, [1, 200]] *= 1e4
    x[18:, [9, 100]] *= 60
    with in_int8():
        found = product(x, weight)
    for rows in slice(0, 12), slice(12, 18), slice(18, 24):
        assert relative_error(found[rows], in_float64(x[rows], values)) < PROMISED_ERROR


def test_a_mean_in_x_and_in_the_weights():
    """Without its signs, the rotation would gather each step's mean in one value."""
    weight = qdequant.quantize(to_device(activations((16, 512), "float32", seed=2) + 0.05), "Q4_1")
    x, values = activations((9, 512), "float32", scale=1), to_host(qdequant.dequantize(weight))
    with in_int8():
        assert relative_error(product(x, weight), in_float64(x, values)) < PROMISED_ERROR
        weight, values = weight_of("Q8_0", (64, 512), **ALIKE)
        assert relative_error(product(x + 4, weight), in_float64(x + 4, values)) < PROMISED_ERROR


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_row_has_its_own_range(dtype):
    scales = np.float32([1e-30, 1e-9, 1, 1e6, 1e30, 0, 1, 1, 1])[:, None]
    x, (weight, values) = activations((9, 384), "float32") * scales, weight_of("Q5_0", (48, 384), **ALIKE)
    x[6, 200], x[7, 5], x[8, :128] = np.nan, np.inf, 0
    with in_int8():
        found = product(x := x.astype(float_type(dtype)), weight).astype(np.float64)
    for row in 0, 1, 2, 3, 4, 8:
        assert relative_error(found[row], in_float64(x[row], values)) < PROMISED_ERROR
    assert (found[5] == 0).all()
    assert np.isnan(found[6:8]).all()


def test_float16_at_both_ends_of_its_range():
    x, (weight, values) = activations((2, 256), scale=1), weight_of("Q4_0", (32, 256), smallest=2**-12, largest=2**-10)
    x[0], x[1] = np.sign(x[0]) * 65504, x[1] * 2**-20
    tall, tall_values = weight_of("Q4_0", (32, 256), smallest=2**12, largest=2**14)
    with in_int8():
        assert relative_error(product(x, weight)[0], in_float64(x[0], values)) < PROMISED_ERROR
        assert relative_error(product(x, tall)[1], in_float64(x[1], tall_values)) < PROMISED_ERROR


@pytest.mark.parametrize("name", ["Q4_K", "Q8_0", "MXFP4"])
def test_each_weight_row_has_its_own_range(name):
    rows = activations((6, 512), "float32", scale=1) * np.float32([1e-4, 1, 1e4, 0, 1, 1])[:, None]
    rows[4, :256] = 0
    weight = qdequant.quantize(to_device(rows), name)
    x, values = activations((40, 512), "float32"), to_host(qdequant.dequantize(weight))
    with in_int8():
        found = product(x, weight)
    for column in 0, 1, 2, 4, 5:
        assert relative_error(found[:, column], in_float64(x, values)[:, column]) < PROMISED_ERROR
    assert (found[:, 3] == 0).all()


@pytest.mark.parametrize("scale", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_spoils_its_own_column(scale):
    weight, _ = weight_of("Q8_0", (8, 256), **ALIKE)
    data = to_host(weight.data).reshape(8, -1, 34).copy()
    data[2, 5, :2] = np.float16([scale]).view(np.uint8)
    with in_int8():
        found = product(activations((4, 256)), qdequant.Tensor(to_device(data.ravel()), "Q8_0", (8, 256)))
    np.testing.assert_array_equal(np.isfinite(found), np.tile(np.arange(8) != 2, (4, 1)))


def test_skipped_picks_and_ids_out_of_range():
    (weight, values), x = weight_of("Q4_0", (2, 24, 128), **ALIKE), activations((3, 1, 128), "float32")
    ids, weights = np.int32([[0, 7], [1, 0], [2, 1]]), np.float32([[2, 0], [1, 3], [1, 1]])
    with in_int8():
        found = product(x, weight, experts=ids, expert_weights=weights)
    expected = in_float64(x, values, ids % 2, expert_weights=weights)
    assert relative_error(found[:2], expected[:2]) < PROMISED_ERROR
    assert np.isnan(found[2]).all()


@pytest.mark.parametrize("experts", [(), (2,)])
def test_weights_in_slabs_and_rows_in_parts(experts, monkeypatch):
    shape, picks = (*experts, 150, 128), {"experts": np.arange(300) % 2} if experts else {}
    monkeypatch.setattr(plan, "SLAB_BYTES", 17_000 * (1 + len(experts)))
    monkeypatch.setattr(linear_plan, "SCRATCH_BYTES", 110_000 if experts else 60_000)
    weight, gate = (weight_of("Q4_0", shape, seed=seed, **ALIKE) for seed in range(2))
    options = {"bias": activations(shape[:-1], scale=0.1), "add": activations((300, 150), scale=0.01)}
    with in_int8() as taken:
        check(activations((300, 128)), weight, gate, **options, **picks)
    assert len(taken) > 2


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("n", [516, 18])
def test_many_tokens_picks_are_summed_from_bfloat16_if_they_are_whole_vectors(n, dtype, monkeypatch):
    """Each expert has too few rows for 8 bits, so that this is the only rounding."""
    monkeypatch.setattr(plan, "fewest_rows", lambda gpu: 20)
    (weight, values), x, rng = weight_of("Q4_0", (7, n, 32)), activations((20, 5, 32), dtype), np.random.default_rng(0)
    options = {"experts": rng.integers(7, size=(20, 5)), "expert_weights": activations((20, 5), scale=1)}
    options["add"] = activations((20, n))
    with planning_anew():
        found = product(x, weight, out=poisoned((20, n), dtype), **options)
    least, most = (1e-3, 3e-3) if n % 4 == 0 else (0, 1e-3)
    assert least < relative_error(found, in_float64(x, values, **options)) < most


def test_add_may_be_out():
    (weight, values), x = weight_of("Q4_0", (72, 128), **ALIKE), activations((20, 128), "float32")
    out = to_device(residual := activations((20, 72), "float32", scale=0.1))
    with in_int8():
        assert relative_error(product(x, weight, add=out, out=out), in_float64(x, values, add=residual)) < 0.015


@pytest.mark.parametrize(
    ("name", "rows", "is_small"), [("Q4_0", 70, False), ("F16", 1100, False), ("Q4_0", 1100, True)]
)
def test_few_rows_plain_types_and_small_weights_keep_float16s_bits(name, rows, is_small, monkeypatch):
    if not is_small:
        monkeypatch.setattr(plan, "_FEWEST_WEIGHTS", 0)
    (weight, _), x = weight_of(name, (16, 32)), activations((rows, 32))
    with planning_anew():
        assert_same_bits(product(x, weight), to_host(qdequant.linear(to_device(x), weight)))


def test_many_rows_take_int8_only_if_it_is_allowed(monkeypatch):
    monkeypatch.setattr(plan, "_FEWEST_WEIGHTS", 0)
    (weight, values), x = weight_of("Q4_0", (16, 128), **ALIKE), activations((1100, 128), "float32")
    assert relative_error(to_host(qdequant.linear(to_device(x), weight)), in_float64(x, values)) < 1e-3
    with planning_anew():
        assert 2e-3 < relative_error(product(x, weight), in_float64(x, values)) < PROMISED_ERROR


@pytest.mark.parametrize("precision", ["auto", "INT8", None, 8])
def test_another_precision_is_refused(precision):
    with pytest.raises(ValueError, match=f"precision must be one of 'float16', 'int8', found {precision!r}"):
        qdequant.linear(to_device(activations((1, 32))), weight_of("Q4_0", (2, 32))[0], precision=precision)


@pytest.mark.parametrize("machine", MACHINES)
def test_plans_keep_to_the_scratch_and_the_shared_memory(machine, monkeypatch):
    monkeypatch.setattr(plan, "_FEWEST_WEIGHTS", 0)
    gpu = MACHINES[machine]
    for format in BLOCK_FORMATS[:: 1 if machine == "sm_89" else 9]:
        for *experts, n, k in (152_064, 8192), (4096, plan.MAX_COLUMNS), (16, 256), (8, 14336, 4096):
            weight, picks = layout(format.name, *experts, n, k), 2 * len(experts)
            gate = {"gate": Stored(weight, 0), "activation": "silu"}
            for part in parts_of(gpu, weight, 8192, "float32", picks, allows_int8=True, **({} if picks else gate)):
                assert part.product.slabs or picks
                assert part.scratch_bytes <= linear_plan.SCRATCH_BYTES
                launches = (launch for own in (part.product, *part.product.slabs) for launch in own.launches)
                assert max(launch.geometry.shared_bytes for launch in launches) <= gpu.shared_bytes_per_block


@pytest.mark.parametrize(
    ("machine", "shape", "fewest"),
    [
        ("sm_90", (14336, 4096), 768),
        ("sm_90", (2048, 2048), 1245),
        ("sm_89", (4096, 4096), 384),
        ("sm_89", (8, 2048, 2048), 3072),
    ],
)
def test_the_fewest_rows_are_those_in_the_manual(machine, shape, fewest):
    weight, picks = layout("Q4_K", *shape), len(shape) - 2
    (fewer,), (enough,) = (
        parts_of(MACHINES[machine], weight, n, picks=picks, allows_int8=True) for n in (fewest - 1, fewest)
    )
    assert enough.product.slabs
    assert not fewer.product.slabs


def test_rows_are_not_cut_into_parts_that_are_too_small_for_8_bits():
    weight, options = layout("MXFP4", 32, 2880, 2880), {"picks": 4, "dtype": "float32"}
    (part,) = parts_of(MACHINES["sm_89"], weight, 4096, allows_int8=True, **options)
    assert not part.product.slabs
