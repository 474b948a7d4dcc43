"""`linear` against float64 on the reference's weights."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qdequant
from qdequant.dtypes import FLOAT_NAMES
from qdequant.formats import FORMATS, find_format, reference
from tests.ops.products import activations, each_gpu, forced, in_float64, planned_for, tolerance, weight_of
from tests.oracle import FencedOutput, at_offset, dtypes, seeds, tame_weights
from tests.support import ON_GPU, Foreign, poisoned, pretending, relative_error, to_device, to_host

FEW, MANY = 3, 150
each_path = pytest.mark.parametrize("rows", [1, FEW, MANY], ids=["one row", "few rows", "many rows"])


def check(x, weight, values, out_offset=0):
    expected = x.astype(np.float64) @ values.T
    out = FencedOutput(expected.shape, x.dtype, out_offset)
    assert qdequant.linear(to_device(x), weight, out=out.array) is out.array
    assert relative_error(out.read(), expected) < tolerance(x.dtype)


@pytest.mark.parametrize("rows", [1, FEW, 7, MANY])
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_every_type(format, rows):
    k = 4352 if ON_GPU else 512 if format.block_values > 1 else 200
    check(activations((rows, k)), *weight_of(format.name, (37, k)))


@settings(max_examples=60 if ON_GPU else 20)
@given(
    format=st.sampled_from(FORMATS),
    n=st.integers(16, 3000 if ON_GPU else 150),
    k=st.integers(96, 9000 if ON_GPU else 1500),
    leading=st.sampled_from([(), (1,), (2,), (8,), (9,), (2, 1, 8), (5, 30)]),
    dtype=dtypes,
    offset=st.sampled_from([0, 0, 1, 2, 4, 8]),
    out_offset=st.sampled_from([0, 1]),
    seed=seeds,
)
def test_any_shape_and_address(format, n, k, leading, dtype, offset, out_offset, seed):
    k += -k % format.block_values
    check(activations((*leading, k), dtype, seed), *weight_of(format.name, (n, k), offset, seed=seed), out_offset)


@pytest.mark.parametrize(
    ("name", "n", "k"),
    [("Q4_0", 1, 32), ("Q4_0", 40, 96), ("MXFP4", 40, 576), ("Q6_K", 100, 2816), ("Q4_0", 1100, 64), ("F16", 20, 1)],
)
def test_short_rows_many_passes_and_many_tiles(name, n, k):
    for rows in 1, 9:
        check(activations((rows, k)), *weight_of(name, (n, k), offset=2))


@each_path
def test_padded_rows(rows):
    check(activations((rows, 45)), *weight_of("Q4_0", (20, 45)))


@each_path
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("scale", [1e20, 1e-20])
def test_activations_beyond_float16(scale, dtype, rows):
    check(activations((rows, 256), dtype, scale=scale), *weight_of("Q4_K", (20, 256)))


@pytest.mark.parametrize("rows", [1, FEW])
@pytest.mark.parametrize("name", ["TQ2_0", "IQ2_XXS", "Q8_0"])
def test_activations_of_one_sign_on_long_rows(name, rows):
    """Rounding errors that would cancel for activations of both signs add up here."""
    check(activations((rows, 14336), scale=2**-5) ** 2, *weight_of(name, (16, 14336)))


@pytest.mark.parametrize("rows", [2, 16, 40])
@pytest.mark.parametrize("name", ["Q2_K", "Q4_K", "Q5_K", "Q4_1", "Q5_1"])
def test_a_mean_or_a_spike_in_x_meets_weights_with_a_minimum(name, rows):
    """These weights are small differences of a scaled code and the minimum, and their rows add up to nothing."""
    trained = np.random.default_rng(0).normal(0, 0.02, (32, 1024)).astype(np.float32)
    trained[:, 5] *= 0.01
    weight = qdequant.quantize(to_device(trained - trained.mean(1, keepdims=True)), name)
    values = reference.dequantize(to_host(weight.data), find_format(name)).reshape(trained.shape)
    x = activations((rows, 1024), "float32", scale=1)
    check(x + 3, weight, values)
    x[:, 5] = 1000
    check(x, weight, values)


@pytest.mark.parametrize("rows", [1, FEW, 16, MANY])
def test_a_spike_in_x_meets_a_code_that_its_minimum_cancels(rows):
    """One row's codes are subnormal, for which a GPU's tensor cores keep fewer bits of the sum than the emulator's."""
    format = find_format("Q2_K")
    blocks = tame_weights(format, (20, 1024))[0].reshape(-1, format.block_bytes)
    blocks[:, format.offsets["d"] :] = np.float16([2**-12, 2**-11]).view(np.uint8)
    blocks[:, 0], blocks[:, format.offsets["qs"]] = 0xDD, 2
    values = reference.dequantize(blocks, format).reshape(20, 1024)
    assert not values[:, 0].any()
    x = activations((rows, 1024), "float32", scale=1)
    x[:, 0] = 1.3 * 2**14
    check(x, qdequant.Tensor(to_device(blocks), "Q2_K", (20, 1024)), values)


@pytest.mark.parametrize(("d", "dmin"), [(0, 1), (1, 0), (-1, -7), (1, -7), (2**-12, 1), (1, 2**-12), (2**-24, 2**-21)])
def test_any_ratio_of_a_blocks_minimum_to_its_scale(d, dmin):
    format = find_format("Q5_K")
    blocks = tame_weights(format, (20, 512))[0].reshape(-1, format.block_bytes)
    blocks[:, :4] = np.float16([d, dmin]).view(np.uint8)
    values = reference.dequantize(blocks, format).reshape(20, 512)
    check(activations((FEW, 512), "float32"), qdequant.Tensor(to_device(blocks), "Q5_K", (20, 512)), values)


@each_path
@pytest.mark.parametrize("dtype", FLOAT_NAMES)
@pytest.mark.parametrize("name", ["Q4_0", "IQ1_S"])
def test_subnormal_scales(name, dtype, rows):
    format = find_format(name)
    blocks = tame_weights(format, (20, 256))[0].reshape(-1, format.block_bytes)
    blocks[:, 0], blocks[:, 1] = np.arange(len(blocks)) % 3 + 1, 0
    values = reference.dequantize(blocks, format).reshape(20, 256)
    check(activations((rows, 256), dtype, scale=3000), qdequant.Tensor(to_device(blocks), name, (20, 256)), values)


@each_path
@pytest.mark.parametrize("name", ["Q8_0", "Q5_K", "BF16"])
def test_weights_beyond_float16(name, rows):
    check(activations((rows, 256), scale=2**-12), *weight_of(name, (20, 256), smallest=1e5, largest=1e6))


@each_path
def test_outlier_activation_that_meets_zero_weights(rows):
    format = find_format("Q8_0")
    data = tame_weights(format, (20, 64))[0].reshape(20, -1)
    data[:, format.offsets["qs"] + 5] = 0
    x = activations((rows, 64))
    x[:, 5] = 60000
    check(x, qdequant.Tensor(data, "Q8_0"), reference.dequantize(data, format).reshape(20, 64))


@each_path
def test_the_limits_of_the_range_within_a_row(rows):
    """The largest weights and the largest activation meet zeros, so that only the smallest count."""
    format = find_format("Q4_0")
    large, small = (tame_weights(format, (20, k), 0, size, 2 * size)[0] for k, size in ((32, 2**10), (224, 2**-10)))
    data = np.hstack([large.reshape(20, -1), small.reshape(20, -1)])
    data[:, format.block_bytes + format.offsets["qs"]] = 0x88
    values = reference.dequantize(data, format).reshape(20, 256)
    x = activations((rows, 256), "float32", scale=1)
    x[:, :32], x[:, 32] = 0, 2**28
    check(x, qdequant.Tensor(to_device(data), "Q4_0"), values)


@each_path
def test_smallest_mxfp4_scales(rows):
    format = find_format("MXFP4")
    blocks = tame_weights(format, (20, 64))[0].reshape(-1, format.block_bytes)
    blocks[:, 0] = np.arange(len(blocks)) % 3
    values = reference.dequantize(blocks, format).reshape(20, 64)
    check(activations((rows, 64), "float32", scale=1e30), qdequant.Tensor(blocks, "MXFP4", (20, 64)), values)


@each_path
def test_nan_stays_in_its_row_and_column(rows):
    data, values = tame_weights(find_format("Q8_0"), (20, 96))
    data.reshape(20, -1)[7, :2] = 0xFF
    x = activations((rows, 96))
    x[1:2, 5], values[7] = np.nan, np.nan
    found, expected = to_host(qdequant.linear(to_device(x), qdequant.Tensor(data, "Q8_0", (20, 96)))), x @ values.T
    np.testing.assert_array_equal(np.isnan(found), np.isnan(expected))
    assert relative_error(np.nan_to_num(found), np.nan_to_num(expected)) < tolerance(x.dtype)


@pytest.mark.parametrize("dtype", FLOAT_NAMES)
@pretending(compute_capability=75)
def test_several_slabs(dtype, monkeypatch):
    monkeypatch.setattr("qdequant.ops.linear.plan.SCRATCH_BYTES", 7 * 64 * 4)
    check(activations((MANY, 64), dtype), *weight_of("Q5_1", (30, 64)))


@pytest.mark.parametrize(("name", "dtype"), [("F32", "float32"), ("F16", "float16"), ("BF16", "bfloat16")])
def test_weights_of_the_activations_type(name, dtype):
    check(activations((MANY, 70), dtype), *weight_of(name, (30, 70)))


@each_path
def test_strided_x_and_one_expert(rows):
    weight, values = weight_of("Q3_K", (3, 17, 256))
    x = activations((512, rows))
    found = qdequant.linear(Foreign(to_device(x)[::2].T), weight[1])
    assert relative_error(to_host(found), x[::2].T.astype(np.float64) @ values[1].T) < tolerance(x.dtype)


@each_path
def test_same_bits_on_every_run(rows):
    weight, _ = weight_of("Q4_K", (2000 if ON_GPU else 20, 2048))
    x = to_device(activations((rows, 2048), "float32"))
    assert len({to_host(qdequant.linear(x, weight)).tobytes() for _ in range(20 if ON_GPU else 2)}) == 1


@pytest.mark.parametrize(
    ("leading", "ids_shape", "id_type"),
    [
        ((), (3,), np.int32),
        ((), (), np.int64),
        ((2, 1), (2, 3), np.int64),
        ((2, 3), (2, 3), np.uint8),
        ((2, 1), (3,), np.int32),
        ((2, 1, 2), (2, 3, 1), np.int32),
        ((2, 3, 2), (2, 1, 2), np.int16),
    ],
)
def test_experts(leading, ids_shape, id_type):
    weight, values = weight_of("Q4_0", (5, 19, 96))
    x, ids = activations((*leading, 96)), np.random.default_rng(0).integers(0, 5, ids_shape).astype(id_type)
    expected = (values[ids] @ x.astype(np.float64)[..., None])[..., 0]
    out = FencedOutput(expected.shape, x.dtype)
    qdequant.linear(to_device(x), weight, experts=to_device(ids), out=out.array)
    assert relative_error(out.read(), expected) < tolerance(x.dtype)


def test_expert_out_of_range_gives_nan():
    weight, values = weight_of("Q4_0", (5, 19, 96))
    x = activations(96)
    found = to_host(qdequant.linear(to_device(x), weight, experts=to_device([5, 4, -1, 2**32])))
    assert np.isnan(found[[0, 2, 3]]).all()
    assert relative_error(found[1], values[4] @ x) < tolerance(x.dtype)


def test_empty_products():
    assert qdequant.linear(to_device(activations((0, 32))), weight_of("Q4_0", (4, 32))[0]).shape == (0, 4)
    assert qdequant.linear(to_device(activations((2, 32))), qdequant.Tensor(b"", "Q4_0", (0, 32))).shape == (2, 0)
    x, out = to_device(activations((2, 0))), poisoned((2, 4), np.float16)
    assert (to_host(qdequant.linear(x, qdequant.Tensor(b"", "Q4_0", (4, 0)), out=out)) == 0).all()
    found = to_host(qdequant.linear(x, qdequant.Tensor(b"", "Q4_0", (3, 4, 0)), experts=to_device([2, 3])))
    np.testing.assert_array_equal(found, [[0] * 4, [np.nan] * 4])


@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "ids_shape", "message"),
    [
        ((2, 64), (4, 32), None, r"x \(2, 64\) and weight \(4, 32\)"),
        ((), (4, 32), None, r"x \(\) and weight \(4, 32\)"),
        ((2, 32), (2, 2, 32), None, r"weight \(2, 2, 32\)"),
        ((2, 32), (4, 32), (2,), r"with experts=; found x \(2, 32\) and weight \(4, 32\)"),
        ((2, 32), (2, 2, 32), (3,), r"experts \(3,\) and x \(2, 32\)"),
    ],
)
def test_mismatch_names_both_shapes(x_shape, weight_shape, ids_shape, message):
    weight = qdequant.Tensor(tame_weights(find_format("Q4_0"), (128,))[0], "Q4_0", weight_shape)
    ids = None if ids_shape is None else to_device(np.ones(ids_shape, np.int32))
    with pytest.raises(ValueError, match=message):
        qdequant.linear(to_device(activations(x_shape)), weight, experts=ids)


def test_bad_types_and_outputs():
    (weight, values), x = weight_of("Q4_0", (32, 32)), to_device(activations((2, 32)))
    with pytest.raises(TypeError, match=r"x must be float32.*found float64"):
        qdequant.linear(to_device(values), weight)
    with pytest.raises(TypeError, match="weight must be a Tensor"):
        qdequant.linear(x, values)
    with pytest.raises(TypeError, match="experts must be integers"):
        qdequant.linear(x, weight, experts=x)
    with pytest.raises(TypeError, match="float16, found float32"):
        qdequant.linear(x, weight, out=poisoned((2, 32), np.float32))
    with pytest.raises(ValueError, match="overlap x"):
        qdequant.linear(x, weight, out=x)


@pretending(compute_capability=75)
def test_gpu_before_sm_80_takes_the_other_path(monkeypatch):
    monkeypatch.setattr("qdequant.ops.linear.product.load_product", None)
    x = activations((1, 32))
    check(x, *weight_of("Q4_0", (20, 32)))
    empty = qdequant.linear(to_device(x[:, :0]), qdequant.Tensor(b"", "Q4_0", (2, 3, 0)), experts=to_device([1]))
    assert to_host(empty).tolist() == [[0, 0, 0]]
    with pytest.raises(qdequant.NoDeviceError, match=r"experts needs .* 8\.0 .* found 7\.5"):
        qdequant.linear(to_device(x), weight_of("Q4_0", (2, 20, 32))[0], experts=to_device([1]))


@each_gpu
@pytest.mark.parametrize("rows", [1, 7, 16, 40])
@pytest.mark.parametrize("name", ["Q4_1", "Q6_K", "BF16"])
def test_scales_that_grow_along_a_row_and_differ_between_rows(name, rows, gpu):
    """Each step outgrows float16 under the last one's factor, while `x` shrinks so that all count alike."""
    format, sizes = find_format(name), 2.0 ** np.arange(-6, 10, 3)
    pieces = [tame_weights(format, (18, 256), i, size, 2 * size)[0].reshape(18, -1) for i, size in enumerate(sizes)]
    data = np.concatenate([np.hstack(pieces), np.hstack(pieces[:1] * len(sizes))])
    values = reference.dequantize(data, format).reshape(36, -1)
    x = (activations((rows, values.shape[1]), "float32") / np.repeat(sizes, 256)).astype(np.float32)
    x *= 2.0 ** (20 * (np.arange(rows)[:, None] % 3 - 1))
    with planned_for(gpu, multiprocessors=1), forced("tiles, whole" if rows > 16 else "few rows, whole"):
        found = to_host(qdequant.linear(to_device(x), qdequant.Tensor(to_device(data), name)))
    expected, row_sizes = x.astype(np.float64) @ values.T, np.abs(x).max(axis=1, keepdims=True)
    for half in slice(0, 18), slice(18, 36):
        assert relative_error(found[:, half] / row_sizes, expected[:, half] / row_sizes) < tolerance(x.dtype)


@each_gpu
@pytest.mark.parametrize("rows", [1, 5, 40])
@pytest.mark.parametrize("name", ["Q4_1", "F16"])
def test_nan_in_the_next_row_stays_out_of_an_unfilled_step(name, rows, gpu):
    data, values = tame_weights(find_format(name), (40, 608))
    data.reshape(40, -1)[1::2], values[1::2] = 0xFF, np.nan
    x = activations((rows, 608))
    with planned_for(gpu, multiprocessors=1):
        found = to_host(qdequant.linear(to_device(x), qdequant.Tensor(at_offset(data, 2), name, (40, 608))))
    assert np.isnan(found[:, 1::2]).all()
    assert relative_error(found[:, ::2], x @ values[::2].T) < tolerance(x.dtype)


@pytest.mark.parametrize("on_device", [False, True])
def test_a_tensors_data_is_a_flat_view_of_its_bytes(on_device):
    data = tame_weights(find_format("F16"), (3, 4, 8))[0]
    source = (to_device if on_device else np.array)(data.view(np.float16).reshape(3, 4, 8))
    tensor = qdequant.Tensor(source, "F16")
    assert (type(tensor.data), tensor.data.dtype, tensor.data.shape) == (type(source), np.uint8, data.shape)
    source[1, 0, 0], data[64:66] = 1, (0x00, 0x3C)
    assert tensor[1].data.tolist() == data[64:128].tolist()


@pytest.mark.parametrize("rows", [1, FEW])
def test_a_last_run_with_fewer_steps_than_warps(rows):
    with forced("few rows, shared", wanted=lambda choice: 0 < 17 % choice.run_steps < choice.tiling.warps) as taken:
        check(activations((rows, 17 * 256)), *weight_of("Q6_K", (20, 17 * 256)))
    assert taken
    assert all(taken)


@pytest.mark.parametrize("shares", [8, 9, 16, 17])
def test_shares_are_merged_from_the_first_to_the_last(shares, monkeypatch):
    """Each share is one step with one exact term, so only the merging rounds."""
    monkeypatch.setattr("qdequant.ops.linear.few_rows.choice._RUNS", [shares])
    monkeypatch.setattr("qdequant.ops.linear.few_rows.choice._MAX_UNSPLIT_STEPS", 1)
    random, format = np.random.default_rng(shares), find_format("Q8_0")
    blocks = np.zeros((16, 8 * shares, format.block_bytes), np.uint8)
    blocks[..., :2] = np.float16([1]).view(np.uint8)
    blocks[:, ::8, format.offsets["qs"]] = codes = random.integers(1, 128, (16, shares))
    x = np.zeros((FEW, 256 * shares), np.float32)
    x[:, ::256] = 2.0 ** random.integers(-14, 14, (FEW, shares))
    with planned_for("wgmma"), forced("few rows, shared") as taken:
        found = to_host(qdequant.linear(to_device(x), qdequant.Tensor(to_device(blocks.reshape(16, -1)), "Q8_0")))
    assert [choice.run_steps for choice in taken] == [1]
    np.testing.assert_array_equal(found, np.cumsum(x[:, None, ::256] * np.float32(codes), axis=-1)[..., -1])


def test_the_merge_of_a_tile_with_one_share_waits_too():
    """The first run of steps is longer than the first tile."""
    with planned_for("wgmma", multiprocessors=2), forced("tiles, shared", wanted=lambda c: c.run_steps > 3) as taken:
        check(activations((9, 3 * 256)), *weight_of("Q4_0", (300, 3 * 256)))
    assert taken
    assert all(taken)


@pytest.mark.parametrize("rows", [FEW, 5])
@pytest.mark.parametrize(("dtype", "path"), [("float16", "few rows, whole"), ("float32", "few rows, shared")])
def test_the_next_pass_of_x_is_loaded_ahead(dtype, path, rows):
    def has_a_short_last_pass(choice):
        return choice.tiling.looks_ahead and choice.run_steps % choice.tiling.warps

    with forced(path, wanted=has_a_short_last_pass) as taken:
        check(activations((rows, 19 * 256), dtype), *weight_of("Q4_K", (20, 19 * 256)))
    assert taken
    assert all(taken)


@pytest.mark.parametrize("is_banked", [False, True])
@pytest.mark.parametrize("rows", [1, FEW])
@pytest.mark.parametrize("name", ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"])
def test_either_form_of_a_code_book(name, rows, is_banked):
    with (
        planned_for("wgmma"),
        forced("few rows, whole", wanted=lambda choice: choice.tiling.has_banked_book == is_banked) as taken,
    ):
        check(activations((rows, 768)), *weight_of(name, (40, 768)))
    assert taken
    assert all(taken)


@pytest.mark.parametrize("staged_rows", [2, 4])
def test_four_rows_keep_their_own_ranges_through_any_staging(staged_rows):
    scales = np.float32([1, 2**30, 2**-30, 2**9])[:, None]
    x, (weight, values) = activations((4, 768), "float32") * scales, weight_of("IQ3_S", (40, 768))
    with (
        planned_for("wgmma"),
        forced("few rows, whole", wanted=lambda choice: choice.tiling.staged_rows == staged_rows) as taken,
    ):
        found = to_host(qdequant.linear(to_device(x), weight, out=poisoned((4, 40), np.float32)))
    assert [choice.tiling.height for choice in taken] == [4]
    assert relative_error(found / scales, in_float64(x, values) / scales) < tolerance(x.dtype)


@pytest.mark.parametrize("rows", [FEW, 16])
@pytest.mark.parametrize("scale", [-128, 127])
def test_the_extremes_of_an_integer_scale(scale, rows):
    format = find_format("Q6_K")
    blocks = tame_weights(format, (20, 512))[0].reshape(-1, format.block_bytes)
    blocks[:, format.offsets["scales"] : format.offsets["d"]] = np.int8(scale).view(np.uint8)
    values = reference.dequantize(blocks, format).reshape(20, 512)
    with forced("few rows, whole"):
        check(activations((rows, 512), "float32"), qdequant.Tensor(to_device(blocks), "Q6_K", (20, 512)), values)


@pytest.mark.parametrize(("n", "offset"), [(47, 0), (48, 0), (48, 1), (48, 15)])
@pytest.mark.parametrize(("name", "k"), [("Q4_K", 512), ("Q6_K", 2048), ("Q6_K", 768), ("MXFP4", 96), ("Q4_0", 32)])
def test_bulk_copies_cover_their_pieces_and_stay_within_the_weight(name, k, n, offset):
    """One block takes the strips at the array's ends and those between, in passes that begin at any skew."""
    (weight, values), (gate, gate_values) = (weight_of(name, (n, k), offset, seed=seed) for seed in (1, 2))
    x = activations((1, k), "float32")

    def has_one_small_block(choice):
        return choice.blocks == 1 and choice.tiling.warps <= 2

    with planned_for("bulk mma", multiprocessors=1), forced("few rows, whole", wanted=has_one_small_block) as taken:
        check(x, weight, values)
        found = to_host(qdequant.linear(to_device(x), weight, gate=gate))
    assert relative_error(found, in_float64(x, values, gate=gate_values)) < tolerance(x.dtype)
    assert all(taken)


def test_a_skew_that_takes_a_copy_into_one_more_vector():
    """The second run of three steps begins 6 bytes into a vector, and the third 12."""
    with planned_for("bulk mma"), forced("few rows, shared", wanted=lambda choice: choice.tiling.warps == 3) as taken:
        check(activations((1, 24 * 256)), *weight_of("Q6_K", (16, 24 * 256)))
    assert taken
    assert all(taken)


def folded(**wanted):
    """Forces a folded strip, in a tiling that has those properties."""

    def is_wanted(choice):
        return choice.tiling.strip.is_folded and all(getattr(choice.tiling, key) == wanted[key] for key in wanted)

    return forced("few rows, whole", wanted=is_wanted)


@pytest.mark.parametrize("format", [format for format in FORMATS if format.block_values > 1], ids=str)
def test_every_block_type_folds(format):
    with folded() as taken:
        check(activations((1, 1536)), *weight_of(format.name, (21, 1536)))
    assert taken
    assert all(taken)


@each_gpu
@pytest.mark.parametrize(("n", "offset"), [(23, 0), (24, 0), (24, 1), (24, 15)])
@pytest.mark.parametrize(("name", "k"), [("Q4_K", 1536), ("IQ2_XXS", 2560), ("MXFP4", 512)])
def test_folded_copies_cover_both_halves_and_stay_within_the_weight(name, k, n, offset, gpu):
    with planned_for(gpu, multiprocessors=1), folded(warps=min(2, k // 512)) as taken:
        check(activations((1, k)), *weight_of(name, (n, k), offset))
    assert taken
    assert all(taken)


@pytest.mark.parametrize("looks_ahead", [False, True])
def test_each_half_of_a_folded_row_has_its_own_range_and_mean(looks_ahead):
    """The second half of `x` is far past float16's range, and its weights are as much smaller."""
    format, half = find_format("Q4_1"), 21 * 256
    pieces = [
        tame_weights(format, (9, half), i, size, 2 * size)[0].reshape(9, -1) for i, size in enumerate((512, 2**-9))
    ]
    data = np.hstack(pieces)
    x = (activations((1, 2 * half), "float32", scale=1) + np.repeat([1, -2], half)) * np.repeat([1, 2**18], half)
    values = reference.dequantize(data, format).reshape(9, -1)
    with planned_for("wgmma"), folded(looks_ahead=looks_ahead, has_one_pass=False) as taken:
        check(x.astype(np.float32), qdequant.Tensor(to_device(data), "Q4_1"), values)
    assert taken
    assert all(taken)


@pytest.mark.parametrize("k", [768, 544])
def test_rows_that_do_not_halve_into_whole_steps_are_not_folded(k):
    with folded() as taken:
        check(activations((1, k)), *weight_of("Q4_0", (20, k)))
    assert taken == [None]


@pytest.mark.parametrize("offset", [0, 1, 2, 4, 8])
@pytest.mark.parametrize("name", ["Q2_K", "Q6_K", "IQ1_S", "IQ2_XS", "IQ2_S", "IQ3_S", "NVFP4"])
def test_fields_of_which_a_lane_has_one_or_two_bytes_at_any_alignment(name, offset):
    for k in 768, 2048:  # neighbouring rows with different skews, and with one
        check(activations((1, k)), *weight_of(name, (18, k), offset))
