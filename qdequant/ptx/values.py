"""Typed registers. Each is written once, and its operators emit the instruction that computes a new one."""

from __future__ import annotations

import functools
import struct
from typing import TYPE_CHECKING, ClassVar, Self, TypeVar

if TYPE_CHECKING:
    from qdequant.ptx.builder import Code

EXPONENT_BITS = 0x7F800000
EXPONENT_UNIT = 1 << 23
"""One step of a float32's exponent."""
LANES = 32
_BITS_OF_ONE = 127 * EXPONENT_UNIT


class Register:
    __slots__ = ("code", "name")
    prefix: ClassVar[str]
    storage: ClassVar[str]

    def __init__(self, code: Code, name: str) -> None:
        self.code = code
        self.name = name

    def __str__(self) -> str:
        return self.name

    def shuffle(self, mode: str, lane: Int | int) -> Self:
        """That lane's 32 bits with "idx", and with "bfly" those of the lane whose number differs in these bits."""
        return self.code.compute(type(self), f"shfl.sync.{mode}.b32", f"{self}, {lane}, {LANES - 1}, 0xffffffff")

    def uniform(self) -> Self:
        """Itself, if all lanes agree on it. From the shuffle ptxas learns that, and keeps one copy for the warp."""
        return self.shuffle("idx", 0)

    def __bool__(self) -> bool:
        raise TypeError("a register has no value while the kernel is being written")


R = TypeVar("R", bound=Register)


class Predicate(Register):
    __slots__ = ()
    prefix, storage = "%p", "pred"

    def __and__(self, other: Predicate) -> Predicate:
        return self.code.compute(Predicate, "and.pred", f"{self}, {other}")

    def __or__(self, other: Predicate) -> Predicate:
        return self.code.compute(Predicate, "or.pred", f"{self}, {other}")

    def __invert__(self) -> Predicate:
        return self.code.compute(Predicate, "not.pred", self.name)

    def in_any_lane(self) -> Predicate:
        return self.code.compute(Predicate, "vote.sync.any.pred", f"{self}, 0xffffffff")

    def select(self, if_true: R, if_false: R | int) -> R:
        return self.code.compute(type(if_true), f"selp.{if_true.storage}", f"{if_true}, {if_false}, {self}")


class Half(Register):
    """Sixteen bits, for the conversions that need such a register."""

    __slots__ = ()
    prefix, storage = "%h", "b16"


class _Integer(Register):
    """Unsigned and wrapping, unless a method says otherwise."""

    __slots__ = ()
    width: ClassVar[int]

    def _apply(self, operation: str, other: object) -> Self:
        return self.code.compute(type(self), f"{operation}{self.width}", f"{self.name}, {other}")

    def _compare(self, comparison: str, other: object) -> Predicate:
        return self.code.compute(Predicate, f"setp.{comparison}{self.width}", f"{self.name}, {other}")

    def __add__(self, other: Self | int) -> Self:
        return self if other == 0 else self._apply("add.u", other)

    def __sub__(self, other: Self | int) -> Self:
        return self if other == 0 else self._apply("sub.u", other)

    def __mul__(self, other: Self | int) -> Self:
        return self if other == 1 else self._apply("mul.lo.u", other)

    def __floordiv__(self, other: Self | int) -> Self:
        if isinstance(other, int) and other.bit_count() == 1:
            return self >> (other.bit_length() - 1)
        return self._apply("div.u", other)

    def __mod__(self, other: Self | int) -> Self:
        if isinstance(other, int) and other.bit_count() == 1:
            return self & (other - 1)
        return self._apply("rem.u", other)

    def __and__(self, other: Self | int) -> Self:
        return self._apply("and.b", hex(other) if isinstance(other, int) else other)

    def __or__(self, other: Self | int) -> Self:
        return self._apply("or.b", hex(other) if isinstance(other, int) else other)

    def __xor__(self, other: Self | int) -> Self:
        return self._apply("xor.b", hex(other) if isinstance(other, int) else other)

    def __lshift__(self, count: Int | int) -> Self:
        return self if count == 0 else self._apply("shl.b", count)

    def __rshift__(self, count: Int | int) -> Self:
        return self if count == 0 else self._apply("shr.u", count)

    def __lt__(self, other: Self | int) -> Predicate:
        return self._compare("lt.u", other)

    def __ge__(self, other: Self | int) -> Predicate:
        return self._compare("ge.u", other)

    def equals(self, other: Self | int) -> Predicate:
        return self._compare("eq.u", other)

    def is_negative(self) -> Predicate:
        return self._compare("lt.s", 0)

    def min(self, other: Self | int) -> Self:
        return self._apply("min.u", other)

    def max(self, other: Self | int) -> Self:
        return self._apply("max.u", other)

    def clamp_signed(self, low: int, high: int) -> Self:
        return self._apply("max.s", low)._apply("min.s", high)

    def to_float(self) -> Float:
        """The value, read as signed."""
        return self.code.compute(Float, f"cvt.rn.f32.s{self.width}", self.name)


class Long(_Integer):
    __slots__ = ()
    prefix, storage, width = "%rd", "b64", 64

    def low(self) -> Int:
        return self.code.compute(Int, "cvt.u32.u64", self.name)

    def from_lane(self, lane: Int) -> Long:
        low, high = (half.low().shuffle("idx", lane) for half in (self, self >> 32))
        return self.code.compute(Long, "mov.b64", f"{{{low}, {high}}}")


class Int(_Integer):
    __slots__ = ()
    prefix, storage, width = "%r", "b32", 32
    paired_bytes: ClassVar[tuple[int, ...]] = (0, 2, 1, 3)

    def widen(self) -> Long:
        return self.code.compute(Long, "cvt.u64.u32", self.name)

    def times(self, other: Int | int) -> Long:
        """The whole 64-bit product."""
        return self.code.compute(Long, "mul.wide.u32", f"{self}, {other}")

    def bits(self, start: Int | int, count: int) -> Int:
        return (self >> start) & ((1 << count) - 1)

    def shift_and_add(self, count: int, addend: int) -> Int:
        """`(self >> count) + addend`, spelled so that it becomes one instruction."""
        return self.code.compute(Int, "mad.hi.u32", f"{self}, {1 << 32 - count:#x}, {addend:#x}")

    def sign_extend(self, bits: int) -> Int:
        return self.code.compute(Int, "bfe.s32", f"{self}, 0, {bits}")

    def popcount(self) -> Int:
        return self.code.compute(Int, "popc.b32", self.name)

    def funnel(self, high: Int, count: Int | int) -> Int:
        """The low word of `high:self` shifted right by `count` modulo 32."""
        return self if count == 0 else self.code.compute(Int, "shf.r.wrap.b32", f"{self}, {high}, {count}")

    def permute(self, high: Int | int, selector: Int | int) -> Int:
        """Each nibble of `selector` picks a byte: 0-3 of self, 4-7 of `high`; with 8 added, that byte's sign."""
        choice = hex(selector) if isinstance(selector, int) else selector
        return self.code.compute(Int, "prmt.b32", f"{self}, {high}, {choice}")

    def insert_byte(self, number: int, into: Int, place: int) -> Int:
        """`into`, with its byte `place` replaced by this word's byte `number`."""
        return self.permute(into, 0x7654 & ~(0xF << 4 * place) | number << 4 * place)

    def byte_pairs(self) -> tuple[Int, Int]:
        """The bytes in the order of `paired_bytes`, each at the bottom of a half."""
        odd = self.permute(0, 0x4341)
        return odd * -256 + self, odd  # a multiply-add, which spares the busier logic unit

    def every_other_byte(self, high: Int, first: Int | int) -> Int:
        """The even bytes of `high:self`, or the odd ones if `first` is 1."""
        return (
            _EveryOtherByte(self, high, first)
            if isinstance(first, int)
            else self.permute(high, first * 0x1111 + 0x6420)
        )

    def byte(self, number: Int | int) -> Int:
        return self.permute(0, number | 0x4440)

    def as_float(self) -> Float:
        return Float(self.code, self.name)

    def as_half(self) -> Half:
        return self.code.compute(Half, "cvt.u16.u32", self.name)

    def f16_to_float(self) -> Float:
        """The value of the float16 in the low half."""
        return self.code.compute(Float, "cvt.f32.f16", self.as_half().name)


class _EveryOtherByte(Int):
    """Takes bytes straight from the words that they came from, where it can, which leaves its own `prmt` unused."""

    __slots__ = ("_first", "_sources")
    paired_bytes = (0, 1, 2, 3)

    def __init__(self, low: Int, high: Int, first: int) -> None:
        super().__init__(low.code, low.permute(high, first * 0x1111 + 0x6420).name)
        self._sources, self._first = (low, high), first

    def insert_byte(self, number: int, into: Int, place: int) -> Int:
        return self._sources[number // 2].insert_byte(number % 2 * 2 + self._first, into, place)

    def byte_pairs(self) -> tuple[Int, Int]:
        low, high = (source.byte_pairs()[self._first] for source in self._sources)
        return low, high


class Float(Register):
    """Every operation is rounded on its own: an explicit `.rn` also forbids ptxas to fuse it with another."""

    __slots__ = ()
    prefix, storage = "%r", "b32"

    def __add__(self, other: Float | float) -> Float:
        return self.code.compute(Float, "add.rn.f32", f"{self.name}, {_operand(other)}")

    def __sub__(self, other: Float | float) -> Float:
        return self.code.compute(Float, "sub.rn.f32", f"{self.name}, {_operand(other)}")

    def __mul__(self, other: Float | float) -> Float:
        return self.code.compute(Float, "mul.rn.f32", f"{self.name}, {_operand(other)}")

    def __neg__(self) -> Float:
        return self.code.compute(Float, "neg.f32", self.name)

    def __abs__(self) -> Float:
        return self.code.compute(Float, "abs.f32", self.name)

    def __ge__(self, other: Float | float) -> Predicate:
        return self.code.compute(Predicate, "setp.ge.f32", f"{self.name}, {_operand(other)}")

    def max(self, other: Float) -> Float:
        """Passes over a NaN."""
        return self.code.compute(Float, "max.f32", f"{self}, {other}")

    def reciprocal_of_power_of_two(self) -> Float:
        """Mirrors the exponent around that of 1."""
        return self.code.compute(Float, "sub.u32", f"{2 * _BITS_OF_ONE:#x}, {self}")

    def fma(self, factor: Float | float, addend: Float) -> Float:
        return self.code.compute(Float, "fma.rn.f32", f"{self.name}, {_operand(factor)}, {addend.name}")

    def is_nan(self) -> Predicate:
        return self.code.compute(Predicate, "setp.nan.f32", f"{self}, {self}")

    def as_int(self) -> Int:
        return Int(self.code, self.name)


def _operand(value: Float | float) -> str:
    return value.name if isinstance(value, Float) else _literal(value)


@functools.cache
def _literal(value: float) -> str:
    return "0f" + struct.pack(">f", value).hex().upper()
