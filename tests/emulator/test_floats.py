import itertools
import math
import operator

import numpy as np
import pytest

from tests.emulator.exact import DTYPES, ROUNDINGS, apply, random_floats, rounded
from tests.emulator.harness import cuda_module, evaluate, poisoned, random_integers
from tests.support import assert_same_bits

pytestmark = pytest.mark.emulator

CANONICAL_NAN = np.uint32(0x7FFFFFFF).view(np.float32)
SIGNALLING_NAN = np.uint32(0xFF800001).view(np.float32)
SUBNORMAL = 2.0**-130
OPERATIONS = {
    "add": ("a, b", operator.add),
    "sub": ("a, b", operator.sub),
    "mul": ("a, b", operator.mul),
    "fma": ("a, b, c", lambda a, b, c: a * b + c),
}


def singles(*numbers):
    return np.array(numbers, np.float32)


@pytest.mark.parametrize("opcode", OPERATIONS)
@pytest.mark.parametrize(
    ("name", "rounding"), [("f16", "rn"), ("bf16", "rn"), ("f64", "rn"), *(("f32", mode) for mode in ROUNDINGS)]
)
def test_arithmetic_is_correctly_rounded(opcode, name, rounding):
    operands, function = OPERATIONS[opcode]
    inputs = [random_floats(name, seed) for seed in range(operands.count(",") + 1)]
    expected = apply(function, name, rounding, *inputs)
    assert_same_bits(evaluate(f"{opcode}.{rounding}.{name} d, {operands}", DTYPES[name], *inputs), expected)
    if expected.itemsize == 2:
        pairs = evaluate(f"{opcode}.rn.{name}x2 d, {operands}", "u4", *(array.view("u4") for array in inputs))
        assert_same_bits(pairs.view(expected.dtype), expected)


@pytest.mark.parametrize(
    "row",
    [(1 + 2**-12, 1 + 2**-12, 2**-80), (2**-75 * (1 + 2**-23), 2**-75 * (1 - 2**-23), SUBNORMAL + 2**-149)],
    ids=["normal", "subnormal"],
)
def test_fma_does_not_round_twice(row):
    inputs = [singles(number) for number in row]
    expected = apply(OPERATIONS["fma"][1], "f32", "rn", *inputs)
    assert expected != np.float32(row[0] * row[1] + row[2])
    assert_same_bits(evaluate("fma.rn.f32 d, a, b, c", "f4", *inputs), expected)


@pytest.mark.parametrize(("name", "storage"), [("f16", "u2"), ("f16x2", "u4")])
def test_fma_of_halves_at_the_edges(name, storage):
    inf, nan = np.inf, np.uint16(0x7FFF).view(np.float16)
    rows = [
        (inf, 0, 1, nan),
        (2, 3, 1, 7),
        (3, 0, -0.0, 0),
        (-0.0, -inf, 0, nan),
        (inf, 1, -inf, nan),
        (-inf, 2, 1, -inf),
        (65504, 2, -65504, 65504),
        (65504, 1, 16, inf),
        (-3, 0, -0.0, -0.0),
        (2**-14, 2**-10, 2**-24, 2**-23),
        (3, 683, 2**-24, 2050),  # a tie but for the addend, which float32 would lose
        (1, 1, nan, nan),
    ]
    *inputs, expected = np.array(rows, np.float16).T.copy().view(storage)
    assert evaluate(f"fma.rn.{name} d, a, b, c", storage, *inputs).tolist() == expected.tolist()


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_division_is_correctly_rounded(rounding):
    a, b = random_floats("f32", 0), random_floats("f32", 1)
    assert_same_bits(
        evaluate(f"div.{rounding}.f32 d, a, b", "f4", a, b), apply(operator.truediv, "f32", rounding, a, b)
    )
    assert_same_bits(evaluate(f"rcp.{rounding}.f32 d, a", "f4", a), apply(lambda a: 1 / a, "f32", rounding, a))


@pytest.mark.parametrize(
    ("instruction", "oracle"),
    [
        ("ex2.approx.ftz.f32 d, a", lambda a: 2**a),
        ("lg2.approx.f32 d, a", math.log2),
        ("tanh.approx.f32 d, a", math.tanh),
        ("sqrt.rn.f32 d, a", math.sqrt),
        ("rsqrt.approx.f32 d, a", lambda a: a**-0.5),
        ("div.approx.f32 d, 0f40400000, a", lambda a: 3 / a),
        ("div.full.f32 d, a, 3.0", lambda a: a / 3),
    ],
)
def test_approximations(instruction, oracle):
    a = np.random.default_rng(0).uniform(0.01, 20, 100).astype(np.float32)
    np.testing.assert_allclose(evaluate(instruction, "f4", a), [oracle(x) for x in a.tolist()], rtol=2**-22)


@pytest.mark.parametrize(
    ("opcode", "a", "b", "expected"),
    [
        ("add", np.inf, -np.inf, CANONICAL_NAN),
        ("mul", SIGNALLING_NAN, 1, CANONICAL_NAN),
        ("mul", SUBNORMAL, 2.0**20, 2.0**-110),
        ("mul.ftz", -SUBNORMAL, 2.0**20, -0.0),
        ("mul.ftz", 2.0**-110, -(2.0**-20), -0.0),
        ("sub.rn", 3, 3, 0.0),
        ("sub.rm", 3, 3, -0.0),
        ("add.rz", np.inf, 1, np.inf),
        ("add.sat", 0.75, 0.5, 1),
        ("add.sat", np.nan, 0.5, 0),
        ("div.approx", 2.0**127, 2.0**127, 0),
        ("max", SIGNALLING_NAN, -2, -2),
        ("min", 2, np.nan, 2),
        ("min", np.nan, np.nan, CANONICAL_NAN),
        ("max.NaN", 2, np.nan, CANONICAL_NAN),
        ("max", 0.0, -0.0, 0.0),
        ("max", -0.0, 0.0, 0.0),
        ("min", 0.0, -0.0, -0.0),
        ("max.ftz", SUBNORMAL, -1, 0.0),
        ("copysign", -0.0, 5, -5),
    ],
)
def test_special_values(opcode, a, b, expected):
    assert_same_bits(evaluate(f"{opcode}.f32 d, a, b", "f4", singles(a, a), singles(b, b)), singles(expected, expected))


@pytest.mark.parametrize("test", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_ordered_and_unordered_comparisons(test):
    a, b = singles(*itertools.product([-np.inf, -1, -0.0, 0, 2, np.nan], repeat=2)).T
    unordered, holds = np.isnan(a) | np.isnan(b), getattr(operator, test)(a, b)
    assert_same_bits(evaluate(f"set.{test}.f32.f32 d, a, b", "f4", a, b), (holds & ~unordered).astype("f4"))
    assert_same_bits(
        evaluate(f"setp.{test}u.f32 %p0, a, b; selp.u32 d, 1, 0, %p0", "u4", a, b), (holds | unordered).astype("u4")
    )
    pairs = evaluate(f"set.{test}u.f16x2.f16x2 d, a, b", "u4", a.astype("f2").view("u4"), b.astype("f2").view("u4"))
    assert_same_bits(pairs.view("f2"), (holds | unordered).astype("f2"))


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(("result", "source"), [("f16", "f32"), ("bf16", "f32"), ("f32", "f64"), ("f16", "f64")])
def test_narrowing_conversions(result, source, rounding):
    a = random_floats(source, 0)
    found = evaluate(f"cvt.{rounding}.{result}.{source} d, a", DTYPES[result], a)
    assert_same_bits(found, apply(lambda a: a, result, rounding, a))


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_every_half_widens_exactly_and_every_tie_narrows_to_even(name):
    infinity = np.array(np.inf, DTYPES[name]).view(np.uint16)
    halves = np.arange(infinity, dtype=np.uint16).view(DTYPES[name])
    wide = evaluate(f"cvt.f32.{name} d, a", "f4", halves)
    assert_same_bits(wide, halves.astype(np.float32))
    ties = wide[:-1] + np.diff(wide) / 2
    pairs = evaluate(f"cvt.rn.{name}x2.f32 d, a, b", "u4", -ties, ties).view(np.uint16).reshape(-1, 2)
    even = (np.arange(len(ties)) + 1) // 2 * 2
    np.testing.assert_array_equal(pairs, np.stack([even, even | 0x8000], axis=1))


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(("source", "dtype"), [("s32", "i4"), ("u64", "u8"), ("s64", "i8")])
def test_integers_to_floats(source, dtype, rounding):
    a = random_integers(np.dtype(dtype), 0)
    a[0] = 2 ** (8 * a.itemsize - 2) + 2 ** (8 * a.itemsize - 26) + 1  # just above a tie
    expected = np.array([rounded(number, "f32", rounding) for number in a.tolist()], "f4")
    assert_same_bits(evaluate(f"cvt.{rounding}.f32.{source} d, a", "f4", a), expected)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(
    ("result", "dtype"), [("s16", "i2"), ("u32", "u4"), ("s32", "i4"), ("u64", "u8"), ("s64", "i8")]
)
def test_floats_to_integers_saturate(result, dtype, rounding):
    a = np.concatenate([random_floats("f32", 0), singles(0.5, 1.5, -2.5, 2**31, 2**32, 2**63, 2**64)])
    limits = np.iinfo(dtype)
    expected = [min(max(ROUNDINGS[rounding](number), limits.min), limits.max) for number in a.tolist()]
    assert evaluate(f"cvt.{rounding}i.{result}.f32 d, a", dtype, a).tolist() == expected


@pytest.mark.parametrize(
    ("opcode", "number", "expected"),
    [
        ("cvt.rzi.s32", np.nan, np.int32(0)),
        ("cvt.rpi.s32", SUBNORMAL, np.int32(1)),
        ("cvt.rpi.ftz.s32", SUBNORMAL, np.int32(0)),
        ("cvt.rn.f16", np.nan, np.uint16(0x7FFF)),
        ("cvt.rn.bf16", SIGNALLING_NAN, np.uint16(0x7FFF)),
        ("cvt.rn.relu.f16", -3, np.float16(0)),
        ("cvt.rn.satfinite.f16", -np.inf, np.float16(-65504)),
        ("cvt.rna.tf32", -1 - 2**-11, np.float32(-1 - 2**-10)),
        ("cvt.rna.tf32", 1 + 2**-12, np.float32(1)),
        ("cvt.rni.f32", -2.5, np.float32(-2)),
        ("cvt.sat.f32", 7, np.float32(1)),
        ("abs", -0.0, np.float32(0)),
        ("neg.ftz", SUBNORMAL, np.float32(-0.0)),
    ],
)
def test_special_conversions(opcode, number, expected):
    assert_same_bits(evaluate(f"{opcode}.f32 d, a", expected.dtype, singles(number, number)), np.full(2, expected))


def test_the_half_headers_and_the_math_library():
    module = cuda_module("""
        #include <cuda_bf16.h>
        #include <cuda_fp16.h>
        KERNEL test(const float2* in, float* out) {
            const float2 x = in[threadIdx.x];
            const __half2 h = __float22half2_rn(x);
            const __nv_bfloat162 b = __float22bfloat162_rn(x);
            const float results[] = {
                __high2float(__hfma2(h, __lowhigh2highlow(h), __habs2(h))), __low2float(__hmax2(h, __hneg2(h))),
                __half2float(__hdiv(h.x, h.y)), __low2float(h2exp(h)), float(__hlt(h.x, h.y)),
                __high2float(__hmul2(b, b)), __bfloat162float(b.x + b.y), expf(x.x), logf(x.y), tanhf(x.x),
                powf(x.x, x.y), sinf(x.x), float(exp(double(x.x))), roundf(x.y), float(isfinite(x.x)),
            };
            for (float result : results) out[threadIdx.x] = result, out += blockDim.x;
        }""")
    pairs = np.random.default_rng(0).uniform(0.5, 3, (64, 2)).astype(DTYPES["bf16"]).astype(np.float32)
    out = poisoned((15, 64), np.float32)
    module.launch("test", (1,), (64,), (pairs, out))
    x, y = pairs.astype(np.float64).T
    np.testing.assert_allclose(out[:5], [y * x + y, x, x / y, np.exp(x), x < y], rtol=2**-10)
    np.testing.assert_allclose(out[5:7], [y * y, x + y], rtol=2**-8)
    library = [np.exp(x), np.log(y), np.tanh(x), x**y, np.sin(x), np.exp(x), np.floor(y + 0.5), np.isfinite(x)]
    np.testing.assert_allclose(out[7:], library, rtol=1e-6)
