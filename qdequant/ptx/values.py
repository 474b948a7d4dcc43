"""Typed registers, and the `Code` that they are written in. The two name each other throughout, so they share a file.

Each register is written once, and its operators emit the instruction that computes a new one.
"""

from __future__ import annotations

import contextlib
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from qdequant.structs import Struct

EXPONENT_BITS = 0x7F800000
EXPONENT_UNIT = 1 << 23
"""One step of a float32's exponent."""
LANES = 32
UNBOUND = "#"
"""The namespace of a routine's registers and labels, until it is pasted."""

_BITS_OF_ONE = 127 * EXPONENT_UNIT
_ACCESS_TYPES = {1: "u8", 2: "u16", 4: "u32", 8: "v2.u32", 16: "v4.u32"}
_READ_ONLY_SPACE = "global.nc"
_LEAVE_MEMORY_ALONE = ("bra ", "ld.", "mma.", "mov.", "ret", "shfl.")
"""The opcodes that keep earlier loads valid. Any other may write memory, or show this thread what others wrote."""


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
        """This value, on which all lanes must agree. The shuffle tells ptxas so, which keeps one copy for the warp."""
        return self.shuffle("idx", 0)

    def kept(self) -> Self:
        """This value, through a shuffle, so that ptxas keeps it in a register and no loop computes it anew."""
        return self.shuffle("idx", self.code.special("tid.x") % LANES)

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
    """An integer register, which is unsigned and wraps, unless a method says otherwise."""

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
        """The value as a float, read as signed."""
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
        return self.note_as_origin((self >> start) & ((1 << count) - 1), start, count)

    def note_as_origin(self, field: Int, start: Int | int, count: int, in_each_byte: bool = False) -> Int:
        """Gives `field`, which was made of those bits of this word, and remembers that for `bit_fields`."""
        if isinstance(start, int):
            self.code.origins[field.name] = Origin(self, start, count, in_each_byte)
        return field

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

    def byte_pairs(self, spares_multiplier: bool = False) -> tuple[Int, Int]:
        """The bytes in the order of `paired_bytes`, each at the bottom of a half. The logic unit is usually busier."""
        odd = self.permute(0, 0x4341)
        return self & 0x00FF00FF if spares_multiplier else odd * -256 + self, odd

    def every_other_byte(self, high: Int, first: Int | int) -> Int:
        """The even bytes of `high:self`, or the odd ones if `first` is 1."""
        return (
            _EveryOtherByte(self, high, first)
            if isinstance(first, int)
            else self.permute(high, first * 0x1111 + 0x6420)
        )

    def byte(self, number: Int | int) -> Int:
        field = self.permute(0, number | 0x4440)
        return self.note_as_origin(field, 8 * number, 8) if isinstance(number, int) else field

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

    def byte_pairs(self, spares_multiplier: bool = False) -> tuple[Int, Int]:
        low, high = (source.byte_pairs(spares_multiplier)[self._first] for source in self._sources)
        return low, high


class Float(Register):
    """A float32 register. Every operation is rounded on its own: an explicit `.rn` forbids ptxas to fuse it."""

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

    def max(self, other: Float | float) -> Float:
        """The greater of the two, passing over a NaN."""
        return self.code.compute(Float, "max.f32", f"{self}, {_operand(other)}")

    def min(self, other: float) -> Float:
        """The lesser of the two, passing over a NaN."""
        return self.code.compute(Float, "min.f32", f"{self}, {_operand(other)}")

    def reciprocal_of_power_of_two(self) -> Float:
        """The exact reciprocal, made by mirroring the exponent around that of 1."""
        return self.code.compute(Float, "sub.u32", f"{2 * _BITS_OF_ONE:#x}, {self}")

    def fma(self, factor: Float | float, addend: Float) -> Float:
        return self.code.compute(Float, "fma.rn.f32", f"{self.name}, {_operand(factor)}, {addend.name}")

    def is_nan(self) -> Predicate:
        return self.code.compute(Predicate, "setp.nan.f32", f"{self}, {self}")

    def as_int(self) -> Int:
        return Int(self.code, self.name)


class Origin(NamedTuple):
    """The bits that a register was made of: some of a word's, or the same ones of each of its bytes."""

    word: Int
    start: int
    width: int
    in_each_byte: bool


_KINDS = (Predicate, Half, Int, Long)


class Code:
    """A run of instructions. Asking twice for the same value emits it once, so callers need not share work by hand."""

    def __init__(self, namespace: str = "") -> None:
        self._namespace = namespace
        self._lines: list[str] = []
        self._counts = dict.fromkeys((kind.prefix for kind in _KINDS), 0)
        self._known: dict[tuple[str, str], Any] = {}
        self._known_until_write: dict[tuple[str, str], Any] = {}
        self.origins: dict[str, Origin] = {}

    def __len__(self) -> int:
        return len(self._lines)

    def register(self, kind: type[R]) -> R:
        number = self._counts[kind.prefix]
        self._counts[kind.prefix] = number + 1
        return kind(self, f"{kind.prefix}{self._namespace}{number}")

    def emit(self, instruction: str, when: Predicate | None = None) -> None:
        if not instruction.startswith(_LEAVE_MEMORY_ALONE):
            self._known_until_write.clear()
        self._lines.append(f"    {instruction};" if when is None else f"    @{when} {instruction};")

    def compute(self, kind: type[R], opcode: str, operands: str) -> R:
        """The result of an instruction that depends on its operands alone."""
        result: R | None = self._known.get((opcode, operands))
        if result is None:
            result = self._known[opcode, operands] = self.register(kind)
            self._lines.append(f"    {opcode} {result.name}, {operands};")
        return result if type(result) is kind else kind(self, result.name)

    def value(self, kind: type[R], source: int | str) -> R:
        """A constant's bits, or a variable's address."""
        return self.compute(kind, f"mov.{kind.storage.replace('b', 'u')}", str(source))

    def special(self, name: str) -> Int:
        return self.value(Int, f"%{name}")

    def parameter(self, name: str) -> Long:
        return self.compute(Long, "ld.param.u64", f"[{name}]")

    def number(self, name: str) -> Int:
        """A parameter that fits 32 bits."""
        return self.parameter(name).low()

    def pointer(self, name: str) -> Long:
        return self.compute(Long, "cvta.to.global.u64", self.parameter(name).name)

    def load(
        self,
        space: str,
        address: Int | Long,
        offset: int,
        size: int,
        when: Predicate | None = None,
        is_fixed: bool = False,
    ) -> tuple[Int, ...]:
        """The words of 1 to 16 aligned bytes. An earlier load serves again, if they cannot have changed since.

        With `is_fixed`, the caller vouches that they do not change while it has that register for their address.
        """
        known = self._known if is_fixed or space == _READ_ONLY_SPACE else self._known_until_write
        opcode, source = f"ld.{space}.{_ACCESS_TYPES[size]}", f"[{address}+{offset}]"
        key = opcode, source if when is None else f"{source} if {when}"
        if key not in known:
            known[key] = words = tuple(self.register(Int) for _ in range(max(1, size // 4)))
            self.emit(f"{opcode} {vector(words)}, {source}", when)
        return known[key]  # type: ignore[no-any-return]

    def load_or_zero(self, space: str, address: Int | Long, offset: int, size: int, when: Predicate) -> list[Int]:
        """The words at the address, or zeros where `when` fails. No earlier load serves for them."""
        words = [self.register(Int) for _ in range(max(1, size // 4))]
        for word in words:
            self.emit(f"mov.b32 {word}, 0")
        self.emit(f"ld.{space}.{_ACCESS_TYPES[size]} {vector(words)}, [{address}+{offset}]", when)
        return words

    def load_index(self, array: Long, number: Long, item_bytes: Int, space: str = _READ_ONLY_SPACE) -> Long:
        """An item of an int32 or int64 array in global memory."""
        index, address = self.register(Long), array + number * item_bytes.widen()
        self.emit(f"ld.{space}.s32 {index}, [{address}]", item_bytes.equals(4))
        self.emit(f"ld.{space}.s64 {index}, [{address}]", ~item_bytes.equals(4))
        return index

    def store(
        self, space: str, address: Int | Long, words: Sequence[Register], size: int, when: Predicate | None = None
    ) -> None:
        self.emit(f"st.{space}.{_ACCESS_TYPES[size]} [{address}], {vector(words)}", when)

    def fetch_and_add(self, space: str, address: Int | Long, addend: Int | int, when: Predicate | None = None) -> Int:
        """Adds to a word atomically, and gives its old value."""
        before = self.register(Int)
        self.emit(f"atom.{space}.add.u32 {before}, [{address}], {addend}", when)
        return before

    def exit(self, when: Predicate | None = None) -> None:
        self.emit("ret", when)

    def elect_one_lane(self) -> Predicate:
        """Holds in one lane. Unlike a test of the lane's number, it tells ptxas so. Needs Hopper."""
        is_elected = self.register(Predicate)
        self.emit(f"elect.sync _|{is_elected}, 0xffffffff")
        return is_elected

    def barrier(self) -> None:
        self.emit("bar.sync 0")

    def warp_barrier(self) -> None:
        self.emit("bar.warp.sync 0xffffffff")

    def spin(self, opcode: str, operands: str) -> None:
        """Repeats an instruction until the predicate that it gives holds."""
        start, is_done = self._label("spin"), self.register(Predicate)
        self._lines.append(f"{start}:")
        self.emit(f"{opcode} {is_done}, {operands}")
        self._lines.append(f"    @!{is_done} bra {start};")

    @contextlib.contextmanager
    def when(self, condition: Predicate) -> Iterator[None]:
        end = self._label("skip")
        self.emit(f"bra {end}", ~condition)
        with self._scope():
            yield
        self._lines.append(f"{end}:")

    @contextlib.contextmanager
    def loop(self) -> Iterator[Callable[[Predicate], None]]:
        """Yields the function that ends the body, and runs it again where a condition holds."""
        start = self._label("loop")
        self._known_until_write.clear()  # an earlier turn may have written
        self._lines += [f"{start}:", '    .pragma "nounroll";']
        with self._scope():
            yield lambda condition: self.emit(f"bra {start}", condition)

    @contextlib.contextmanager
    def repeat(self, stop: Int | int, start: Int | int = 0, stride: Int | int = 1) -> Iterator[Int]:
        """A loop like `range`, but the body runs at least once."""
        counter = Variable(self.value(Int, str(start)))
        with self.loop() as again_if:
            turn = counter.get()
            yield turn
            counter.set(turn + stride)
            again_if(turn + stride < stop)

    @contextlib.contextmanager
    def count(self, start: Int, stop: Int, stride: Int | int) -> Iterator[Int]:
        """A loop like `range`, whose body may not run at all."""
        with self.when(start < stop), self.repeat(stop, start, stride) as turn:
            yield turn

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        """Forgets what the body computed, which may not have run."""
        outer = dict(self._known)
        yield
        self._known = outer
        self._known_until_write.clear()

    def _label(self, stem: str) -> str:
        return f"${stem}_{self._namespace}{len(self._lines)}"

    def body(self) -> str:
        declarations = [
            f"    .reg .{kind.storage} {kind.prefix}{self._namespace}<{count}>;"
            for kind in _KINDS
            if (count := self._counts[kind.prefix])
        ]
        return "\n".join(declarations + self._lines)

    def as_kernel(self, name: str, parameters: Struct, directives: Sequence[str] = ()) -> str:
        """The text of a kernel with this body. `parameters` come from `wide_parameters`."""
        declared = ",\n".join(f"    .param .u64 {parameter}" for parameter in parameters.names)
        return "\n".join([f".visible .entry {name}(\n{declared}\n)", *directives, "{", self.body(), "    ret;", "}"])

    def paste(self, text: str) -> str:
        """Appends a routine's body under a namespace of its own, which it returns."""
        namespace = f"{len(self._lines)}_"
        self._known_until_write.clear()
        self._lines.append(text.replace(UNBOUND, namespace))
        return namespace


class Variable(Generic[R]):
    """A register that may be written again. Reads are copies, so that no remembered value goes stale."""

    def __init__(self, initial: R) -> None:
        self.register = initial.code.register(type(initial))
        """The register itself, only for instructions that update it in place."""
        self.set(initial)

    def get(self) -> R:
        copy = self.register.code.register(type(self.register))
        copy.code.emit(f"mov.{copy.storage} {copy}, {self.register}")
        return copy

    def set(self, value: R) -> None:
        value.code.emit(f"mov.{value.storage} {self.register}, {value}")


def vector(registers: Sequence[Register]) -> str:
    return registers[0].name if len(registers) == 1 else f"{{{', '.join(item.name for item in registers)}}}"


def _operand(value: Float | float) -> str:
    return value.name if isinstance(value, Float) else _literal(value)


@functools.cache
def _literal(value: float) -> str:
    return "0f" + struct.pack(">f", value).hex().upper()
