import math
import operator
from fractions import Fraction

import numpy as np
import pytest

from tests.emulator.harness import assert_exact, random_integers

pytestmark = pytest.mark.emulator

DTYPES = {f"{sign}{bits}": np.dtype(f"{kind}{bits // 8}") for sign, kind in ("uu", "si") for bits in (8, 16, 32, 64)}
every_type = pytest.mark.parametrize("name", ["u16", "s16", "u32", "s32", "u64", "s64"])
long_types = pytest.mark.parametrize("name", ["u32", "s32", "u64", "s64"])


def operands(name, count):
    return [random_integers(DTYPES[name], seed) for seed in range(count)]


def counts(seed, limit=70):
    return np.random.default_rng(seed).integers(0, limit, 400, np.uint32)


@every_type
def test_arithmetic(name):
    dtype, (a, b, c) = DTYPES[name], operands(name, 3)
    bits = 8 * dtype.itemsize
    for opcode, oracle in {
        "add": operator.add,
        "sub": operator.sub,
        "mul.lo": operator.mul,
        "mul.hi": lambda a, b: a * b >> bits,
        "min": min,
        "max": max,
    }.items():
        assert_exact(f"{opcode}.{name} d, a, b", dtype, oracle, a, b)
    assert_exact(f"mad.lo.{name} d, a, -3, b", dtype, lambda a, b: b - 3 * a, a, b)
    assert_exact(f"mad.hi.{name} d, a, b, c", dtype, lambda a, b, c: (a * b >> bits) + c, a, b, c)


@pytest.mark.parametrize("name", ["u16", "s16", "u32", "s32"])
def test_wide_products(name):
    a, b = operands(name, 2)
    c = random_integers(np.dtype(f"u{2 * a.itemsize}"), 2)
    assert_exact(f"mul.wide.{name} d, a, b", c.dtype, operator.mul, a, b)
    assert_exact(f"mad.wide.{name} d, a, b, c", c.dtype, lambda a, b, c: a * b + c, a, b, c)


@pytest.mark.parametrize(("half", "first"), [("lo", 0), ("hi", 2)])
def test_dots_of_pairs(half, first):
    def dot(a, b, c):
        return sum(map(operator.mul, (a % 65536, a // 65536), b.to_bytes(4, "little")[first:])) + c

    assert_exact(f"dp2a.{half}.u32.u32 d, a, b, c", "u4", dot, *operands("u32", 3))


def test_dots_of_bytes():
    def dot(a, b, c):
        return sum(map(operator.mul, a.to_bytes(4), b.to_bytes(4))) + c

    assert_exact("dp4a.u32.u32 d, a, b, c", "u4", dot, *operands("u32", 3))


@every_type
def test_division_truncates(name):
    a, b = operands(name, 2)
    b[b == 0] = 7
    assert_exact(f"div.{name} d, a, b", a.dtype, lambda a, b: math.trunc(Fraction(a, b)), a, b)
    assert_exact(f"rem.{name} d, a, b", a.dtype, lambda a, b: a - b * math.trunc(Fraction(a, b)), a, b)


def test_signs_and_saturation():
    a, b = operands("s32", 2)
    assert_exact("abs.s32 d, a", "i4", abs, a)
    assert_exact("neg.s32 d, a", "i4", operator.neg, a)
    assert_exact("sub.sat.s32 d, a, b", "i4", lambda a, b: min(max(a - b, -(2**31)), 2**31 - 1), a, b)


@every_type
def test_shifts_clamp_their_count(name):
    (a,) = operands(name, 1)
    count = np.where(counts(1, 8) == 0, random_integers(np.uint32, 2), counts(3))
    assert_exact(f"shr.{name} d, a, b", a.dtype, operator.rshift, a, count)
    assert_exact(f"shl.b{name[1:]} d, a, b", a.dtype, lambda a, n: a << min(n, 64), a, count)


@pytest.mark.parametrize(("mode", "limit"), [("clamp", lambda n: min(n, 32)), ("wrap", lambda n: n % 32)])
def test_funnel_shifts(mode, limit):
    inputs = (*operands("u32", 2), counts(2))
    assert_exact(f"shf.l.{mode}.b32 d, a, b, c", "u4", lambda a, b, n: (b << 32 | a) << limit(n) >> 32, *inputs)
    assert_exact(f"shf.r.{mode}.b32 d, a, b, c", "u4", lambda a, b, n: (b << 32 | a) >> limit(n), *inputs)


@long_types
def test_bit_fields(name):
    a, b = operands(name, 2)
    bits = 8 * a.itemsize

    def extract(word, start, length):
        field = word >> start & (1 << length) - 1
        return field - (1 << length) if name[0] == "s" and length and field >> length - 1 else field

    def insert(field, word, start, length):
        return sum((field >> i - start if start <= i < start + length else word >> i) % 2 << i for i in range(bits))

    assert_exact(f"bfe.{name} d, a, b, c", a.dtype, extract, a, counts(1), counts(2))
    assert_exact(f"bfi.b{bits} d, a, b, c, e", a.dtype, insert, a, b, counts(1), counts(2))


@long_types
def test_bit_counts(name):
    (a,) = operands(name, 1)
    bits = 8 * a.itemsize
    assert_exact(f"popc.b{bits} d, a", "u4", lambda a: (a % 2**bits).bit_count(), a)
    assert_exact(f"clz.b{bits} d, a", "u4", lambda a: bits - (a % 2**bits).bit_length(), a)
    assert_exact(f"brev.b{bits} d, a", a.dtype, lambda a: int(f"{a % 2**bits:0{bits}b}"[::-1], 2), a)
    assert_exact(f"bfind.{name} d, a", "u4", lambda a: max(a, ~a).bit_length() - 1, a)
    assert_exact(f"bfind.shiftamt.u{bits} d, a", "u4", lambda a: bits - (a % 2**bits).bit_length() if a else -1, a)


def permute(low, high, selector):
    pool = (high << 32 | low).to_bytes(8, "little")
    nibbles = [selector >> shift & 15 for shift in (0, 4, 8, 12)]
    return int.from_bytes([255 * (pool[n - 8] > 127) if n > 7 else pool[n] for n in nibbles], "little")


def test_byte_permutation():
    a, b, c = operands("u32", 3)
    assert_exact("prmt.b32 d, a, b, c", "u4", permute, a, b, c)
    for selector in (0x7650, 0x0123, 0x5140, 0x3333, 0xBA98, 0x1F80):
        assert_exact(f"prmt.b32 d, a, b, {selector:#x}", "u4", lambda a, b, s=selector: permute(a, b, s), a, b)


def test_every_truth_table_reproduces_itself():
    rows = [np.array([0x01010101 * pattern], np.uint32) for pattern in (0xF0, 0xCC, 0xAA)]
    checks = "".join(
        f"lop3.b32 %r1, a, b, c, {table}; xor.b32 %r1, %r1, {0x01010101 * table}; or.b32 d, d, %r1;"
        for table in range(256)
    )
    assert_exact(f"mov.b32 d, 0; {checks} not.b32 d, d", "u4", lambda *_: -1, *rows)


@every_type
def test_comparisons(name):
    a, b = operands(name, 2)
    for test in ("eq", "ne", "lt", "le", "gt", "ge"):
        oracle = getattr(operator, test)
        assert_exact(f"setp.{test}.{name} %p0, a, b; selp.s32 d, 1, 0, %p0", "u4", oracle, a, b)
    assert_exact(f"set.lt.u32.{name} d, a, b", "u4", lambda a, b: -(a < b), a, b)


@pytest.mark.parametrize(("name", "combine"), [("and", operator.and_), ("or", operator.or_), ("xor", operator.xor)])
def test_comparisons_with_a_combiner(name, combine):
    statements = f"""
        setp.lo.u32 %p2, c, 999; setp.hi.{name}.u32 %p0|%p1, a, b, !%p2;
        selp.b32 d, 1, 0, %p0; @%p1 add.u32 d, d, 2"""
    assert_exact(
        statements, "u4", lambda a, b, c: combine(a > b, c >= 999) + 2 * combine(a <= b, c >= 999), *operands("u32", 3)
    )


@pytest.mark.parametrize("result", DTYPES)
def test_conversions_chop_or_saturate_and_then_extend(result):
    limits = np.iinfo(DTYPES[result])
    registers = random_integers(np.uint64, 0, count=60)

    def chop(number, name):
        return np.array(number % 2**64, np.uint64).astype(DTYPES[name]).item()

    for source in DTYPES:
        assert_exact(f"cvt.{result}.{source} d, a", "u8", lambda a, s=source: chop(chop(a, s), result), registers)
        assert_exact(
            f"cvt.sat.{result}.{source} d, a",
            "u8",
            lambda a, s=source: min(max(chop(a, s), limits.min), limits.max),
            registers,
        )


def test_packing_and_unpacking():
    rotate = "mov.b64 {%h0, %h1, %h2, %h3}, a; mov.b64 d, {%h1, %h2, %h3, %h0}"
    assert_exact(rotate, "u8", lambda a: a >> 16 | a << 48, *operands("u64", 1))
    assert_exact("mov.b32 {_, %h0}, a; mov.b32 d, {%h0, 7}", "u4", lambda a: a >> 16 | 7 << 16, *operands("u32", 1))
