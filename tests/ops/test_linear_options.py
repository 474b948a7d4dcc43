"""`linear`'s options and experts, through each main loop, against float64."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import qdequant
from qdequant.dtypes import FLOAT_NAMES, float_type
from qdequant.formats import FORMATS, find_format
from qdequant.ops.linear import plan
from qdequant.ops.linear.tiles import route
from tests.ops.products import (
    ACTIVATIONS,
    PATHS,
    activations,
    each_gpu,
    forced,
    in_float64,
    planned_for,
    runs_here,
    tolerance,
    weight_of,
)
from tests.oracle import FencedOutput, dtypes, seeds, tame_weights
from tests.support import ON_GPU, assert_same_bits, planning_anew, poisoned, relative_error, to_device, to_host

each_path = pytest.mark.parametrize("rows", [1, 7, 70], ids=["one row", "few rows", "tiles"])
SMALL = {"smallest": 2**-6, "largest": 4}


def check(x, weight, gate=None, out_offset=0, **options):
    """`weight` and `gate` are pairs from `weight_of`, and the options are on the host."""
    expected = in_float64(x, weight[1], gate=gate and gate[1], **options)
    out = FencedOutput(expected.shape, x.dtype, out_offset)
    on_device = {name: value if isinstance(value, str) else to_device(value) for name, value in options.items()}
    qdequant.linear(to_device(x), weight[0], gate=gate and gate[0], out=out.array, **on_device)
    assert relative_error(out.read(), expected) < tolerance(x.dtype)


def picks_of(shape, experts, seed=0):
    return np.random.default_rng(seed).integers(0, experts, shape).astype(np.int32)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_mean_in_x_meets_grouped_experts_with_a_minimum(dtype):
    """Each row of weights adds up to nothing, so that an error which moves a whole group of them shows."""
    trained = np.random.default_rng(0).normal(0, 0.02, (2, 2, 16, 512)).astype(np.float32)
    packed = [qdequant.quantize(to_device(stack - stack.mean(-1, keepdims=True)), "Q5_K") for stack in trained]
    weight, gate = ((stack, to_host(qdequant.dequantize(stack))) for stack in packed)
    x = (activations((12, 1, 512), "float32", scale=1) + 3).astype(float_type(dtype))
    check(x, weight, gate, experts=picks_of((12, 2), 2), expert_weights=activations((12, 2), scale=1))


@each_gpu
@settings(max_examples=60 if ON_GPU else 8)
@given(data=st.data(), format=st.sampled_from(FORMATS), dtype=dtypes, seed=seeds)
def test_any_type_shape_rows_and_options(gpu, data, format, dtype, seed):
    assume(runs_here(gpu))
    n, k = data.draw(st.integers(16, 1500 if ON_GPU else 150)), data.draw(st.integers(96, 5000 if ON_GPU else 800))
    k += -k % 256 if format.block_values == 256 else -k % format.block_values
    tokens = data.draw(st.sampled_from([1, 2, 8, 9, 16, 33, 70, *([128, 200, 700] if ON_GPU else [])]))
    experts = data.draw(st.sampled_from([(), (), (1,), (5,)]))
    shape, leading, options = (*experts, n, k), (tokens,), {}

    def maybe(name, option_shape):
        if option_type := data.draw(st.sampled_from([None, None, *FLOAT_NAMES]), label=name):
            options[name] = activations(option_shape, option_type, seed + len(options), scale=1)

    if experts:
        leading, options["experts"] = (tokens, 1), picks_of((tokens, 2), experts[0], seed)
        maybe("expert_weights", (tokens, 2))
    maybe("bias", (*experts, n))
    maybe("add", (tokens, 2, n) if experts and "expert_weights" not in options else (tokens, n))
    offsets, gate = st.sampled_from([0, 0, 0, 1, 2, 4, 8]), None
    if gate_type := data.draw(st.sampled_from([None, None, format.name, "Q8_0"]), label="gate"):
        gate = weight_of(gate_type, shape, data.draw(offsets), seed=seed + 1, **SMALL)
        options["activation"] = data.draw(st.sampled_from(list(ACTIVATIONS)))
    weight = weight_of(format.name, shape, data.draw(offsets), seed=seed, smallest=2**-6, largest=2**7)
    multiprocessors, path = data.draw(st.sampled_from([None, 1, 3])), data.draw(st.sampled_from(PATHS))
    with planned_for(gpu, multiprocessors), forced(path, data.draw(st.integers(0, 30), label="plan")):
        check(activations((*leading, k), dtype, seed), weight, gate, data.draw(st.integers(0, 1)), **options)


@each_gpu
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("is_gated", [False, True])
def test_each_path_finishes_its_sums(is_gated, path, gpu):
    rows, shape = 5 if path.startswith("few") else 35, (70, 4384 if path == "few rows, shared" else 800)
    weight, gate = weight_of("Q5_0", shape), weight_of("Q5_0", shape, 6, seed=1, **SMALL) if is_gated else None
    options = {"bias": activations(70, scale=30), "add": activations((rows, 70), "bfloat16", scale=30)}
    with planned_for(gpu, multiprocessors=3), forced(path) as taken:
        check(activations((rows, shape[1]), "float32"), weight, gate, **options)
    assert taken
    assert all(taken)


def test_a_folded_strip_finishes_one_column_from_both_sums():
    options = {"bias": activations(21, scale=30), "add": activations((1, 21), "bfloat16", scale=30)}
    weight, other_gate = weight_of("Q5_0", (21, 1024)), weight_of("Q8_0", (21, 1024), seed=1, **SMALL)
    with forced("few rows, whole", wanted=lambda choice: choice.tiling.strip.is_folded) as taken:
        check(activations((1, 1024), "float32"), weight, **options)
        check(activations((1, 1024), "float32"), weight, other_gate, **options)
    assert taken
    assert all(taken)


def test_the_tallest_tiles():
    with planned_for("wgmma", multiprocessors=1), forced("tiles, whole") as taken:
        check(activations((500, 512)), weight_of("Q4_K", (120, 512)))
    assert taken[0].tiling.moves_registers


@each_path
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_their_range(activation, rows):
    """The gate passes `x` on and the weight gives ones, so the result is the function itself."""
    x = np.resize(np.linspace(-12, 12, 97), (rows, 64)).astype(np.float16).astype(np.float32)
    gate, weight = (qdequant.Tensor(to_device(np.eye(64, dtype=np.float32) * one), "F32") for one in (1, 0))
    bias = to_device(np.ones(64, np.float32))
    found = to_host(qdequant.linear(to_device(x), weight, bias=bias, gate=gate, activation=activation))
    np.testing.assert_allclose(found, ACTIVATIONS[activation](x.astype(np.float64)), rtol=1e-5, atol=1e-6)


@each_path
@pytest.mark.parametrize("gate_type", ["Q4_K", "Q6_K", "F16"])
def test_all_options_at_once(gate_type, rows):
    weight, gate = weight_of("Q4_K", (3, 37, 512)), weight_of(gate_type, (3, 37, 512), seed=1, **SMALL)
    options = {"bias": activations((3, 37), scale=9), "add": activations((rows, 37), "float32", scale=9)}
    options |= {"experts": picks_of((rows, 3), 3), "expert_weights": activations((rows, 3), "bfloat16", scale=1)}
    check(activations((rows, 1, 512)), weight, gate, **options)


@each_path
def test_result_is_rounded_once(rows):
    """The product alone would overflow float16, and the residual brings it back."""
    weight = qdequant.Tensor(to_device(np.full((16, 64), 2048, np.float16)), "F16")
    add = activations((rows, 16), "float32", scale=100).round() - 2**17
    found = qdequant.linear(to_device(np.ones((rows, 64), np.float16)), weight, add=to_device(add))
    assert_same_bits(to_host(found), (add + 2**17).astype(np.float16))


@each_path
def test_add_may_be_out(rows):
    (weight, values), x, residual = (
        weight_of("Q4_0", (38, 96)),
        activations((rows, 96)),
        activations((rows, 38), scale=9),
    )
    out = to_device(residual)
    qdequant.linear(to_device(x), weight, add=out, out=out)
    assert relative_error(to_host(out), in_float64(x, values, add=residual)) < tolerance(x.dtype)


@each_gpu
@pytest.mark.parametrize("skew", ["even", "all on one", "one each"])
def test_experts_with_any_skew(skew, gpu):
    ids = {"even": picks_of((45, 2), 6), "all on one": np.full((45, 2), 4), "one each": np.arange(18).reshape(9, 2)}[
        skew
    ]
    with planned_for(gpu):
        check(activations((len(ids), 1, 256)), weight_of("Q5_K", (ids.max() + 2, 20, 256)), experts=ids)


@pytest.mark.parametrize("few_rows", [0, route.FEW_ROWS], ids=["by a kernel of its own", "by each row"])
def test_picks_are_grouped(few_rows, monkeypatch):
    """One expert fills several groups, one has no pick, and some picks are skipped."""
    monkeypatch.setattr(route, "FEW_ROWS", few_rows)
    ids, weights = np.array([0, 2, 2, 2, 3])[picks_of((40, 2), 5)], activations((40, 2), "float32", scale=1)
    weights[::7, 0] = 0
    with forced("tiles, whole", wanted=lambda choice: choice.tiling.height == 16):
        check(activations((40, 1, 256)), weight_of("Q4_0", (4, 20, 256)), experts=ids, expert_weights=weights)


@each_path
def test_pick_of_weight_zero_is_skipped_and_another_bad_id_gives_nan(rows):
    (weight, values), x = weight_of("Q4_0", (3, 19, 96)), activations((rows + 1, 1, 96))
    ids, weights = picks_of((rows + 1, 4), 3), activations((rows + 1, 4), "float32", scale=1)
    weights[:, 1], weights[:, 2] = 0.0, -0.0
    expected = in_float64(x, values, ids, expert_weights=weights)
    ids[:, 1], ids[:, 2], ids[-1, 3] = -1, 99, 3
    found = to_host(qdequant.linear(to_device(x), weight, experts=to_device(ids), expert_weights=to_device(weights)))
    assert np.isnan(found[-1]).all()
    assert relative_error(found[:-1], expected[:-1]) < tolerance(x.dtype)


@each_path
def test_all_picks_skipped_leaves_the_residual(rows):
    add, ids = activations((rows, 19)), to_device(picks_of((rows, 2), 3))
    x, weights = to_device(activations((rows, 1, 96))), to_device(np.zeros((rows, 2), np.float32))
    weight, out = weight_of("Q4_0", (3, 19, 96))[0], poisoned(add.shape, add.dtype)
    qdequant.linear(x, weight, experts=ids, expert_weights=weights, add=to_device(add), out=out)
    assert_same_bits(to_host(out), add)


@planning_anew()
@pytest.mark.parametrize("with_experts", [False, True])
def test_rows_in_parts_when_the_scratch_would_be_too_large(with_experts, monkeypatch):
    monkeypatch.setattr(plan, "SCRATCH_BYTES", 20_000)
    shape, options = (2, 21, 256)[not with_experts :], {"add": activations((67, 21), scale=9)}
    if with_experts:
        options |= {"experts": picks_of((67, 2), 2), "expert_weights": activations((67, 2), scale=1)}
    x = activations((67, 1, 256) if with_experts else (67, 256))
    with forced("tiles, whole") as taken:
        check(x, weight_of("Q4_0", shape), weight_of("Q8_0", shape, **SMALL), **options)
    assert len(taken) > 4


@each_path
@pytest.mark.parametrize("shape", [(8, 320), (2, 1152), (2, 4, 96)])
def test_flat_weights(shape, rows):
    data, values = tame_weights(find_format("Q4_K"), (int(np.prod(shape)),))
    weight = qdequant.Tensor(to_device(data), "Q4_K", shape), values.reshape(shape)
    check(activations((rows, shape[-1])), weight, **({"experts": picks_of(rows, 2)} if len(shape) == 3 else {}))


def test_options_apply_to_sums_of_nothing():
    bias, add = activations((3, 4)), activations((2, 4))
    x, weight = to_device(activations((2, 0))), qdequant.Tensor(b"", "Q4_0", (3, 4, 0))
    found = qdequant.linear(x, weight, experts=to_device([2, 0]), bias=to_device(bias), add=to_device(add))
    assert_same_bits(to_host(found), bias[[2, 0]] + add)
    none = {"experts": to_device(np.zeros((2, 0), np.int32)), "expert_weights": to_device(activations((2, 0)))}
    found = qdequant.linear(
        to_device(activations((2, 1, 32))), weight_of("Q4_0", (3, 4, 32))[0], add=to_device(add), **none
    )
    assert_same_bits(to_host(found), add)
    found = qdequant.linear(
        to_device(activations((2, 32))), qdequant.Tensor(b"", "Q4_0", (0, 4, 32)), experts=to_device([0, 1])
    )
    assert np.isnan(to_host(found)).all()


def test_bad_options_are_named():
    (weight, _), (stack, _), x = (
        weight_of("Q4_0", (4, 32)),
        weight_of("Q4_0", (3, 4, 32)),
        to_device(activations((2, 32))),
    )
    ids, floats = to_device([0, 1]), to_device(activations((3, 4)))
    for error, message, options in [
        (ValueError, r"bias must have the shape \(4,\), found \(3, 4\)", {"bias": floats}),
        (TypeError, "bias must be float32", {"bias": to_device(np.ones(4))}),
        (ValueError, r"gate must have the weight's shape \(4, 32\), found \(3, 4, 32\)", {"gate": stack}),
        (TypeError, "gate must be a Tensor", {"gate": floats}),
        (ValueError, "'silu', 'gelu', 'gelu_tanh', found 'relu'", {"gate": weight, "activation": "relu"}),
        (ValueError, "expert_weights needs experts", {"expert_weights": floats}),
        (ValueError, r"add must have the result's shape \(2, 4\), found \(3, 4\)", {"add": floats}),
        (ValueError, "overlap add", {"add": floats[:2], "out": floats[1:]}),
        (ValueError, "overlap bias", {"bias": floats[1], "out": floats[1:]}),
    ]:
        with pytest.raises(error, match=message):
            qdequant.linear(x, weight, **options)
    with pytest.raises(ValueError, match="at most 65535 picks, found 65536"):
        qdequant.linear(x[0], stack, experts=to_device(np.zeros(2**16, np.int32)), expert_weights=floats)
    with pytest.raises(ValueError, match=r"expert_weights must have the experts' shape \(2,\), found \(3, 4\)"):
        qdequant.linear(x, stack, experts=ids, expert_weights=floats)
