"""Collects instructions into kernels, and kernels into the text of a module."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic

import numpy as np
import numpy.typing as npt

from qdequant.ptx.target import Target
from qdequant.ptx.values import Half, Int, Long, Predicate, R, Register
from qdequant.structs import Struct, pointer

_ACCESS_TYPES = {1: "u8", 2: "u16", 4: "u32", 8: "v2.u32", 16: "v4.u32"}
_KINDS = (Predicate, Half, Int, Long)
_TABLE_WORDS_PER_LINE = 8
_UNBOUND = "#"
_READ_ONLY_SPACE = "global.nc"
_LEAVE_MEMORY_ALONE = ("bra ", "ld.", "mma.", "mov.", "ret", "shfl.")
"""Any other instruction may write memory, or let this thread see what others wrote."""


class Code:
    """A run of instructions. Asking twice for the same value emits it once, so callers need not share work by hand."""

    def __init__(self, namespace: str = "") -> None:
        self._namespace = namespace
        self._lines: list[str] = []
        self._counts = dict.fromkeys((kind.prefix for kind in _KINDS), 0)
        self._known: dict[tuple[str, str], Any] = {}
        self._known_until_write: dict[tuple[str, str], Any] = {}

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
        """Read anew."""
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
        """Atomically."""
        before = self.register(Int)
        self.emit(f"atom.{space}.add.u32 {before}, [{address}], {addend}", when)
        return before

    def exit(self, when: Predicate | None = None) -> None:
        self.emit("ret", when)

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
        """Like `range`, but the body runs at least once."""
        counter = Variable(self.value(Int, str(start)))
        with self.loop() as again_if:
            turn = counter.get()
            yield turn
            counter.set(turn + stride)
            again_if(turn + stride < stop)

    @contextlib.contextmanager
    def count(self, start: Int, stop: Int, stride: Int | int) -> Iterator[Int]:
        """Like `range`."""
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
        """`parameters` come from `wide_parameters`."""
        declared = ",\n".join(f"    .param .u64 {parameter}" for parameter in parameters.names)
        return "\n".join([f".visible .entry {name}(\n{declared}\n)", *directives, "{", self.body(), "    ret;", "}"])

    def paste(self, text: str) -> str:
        """Appends a routine's body under a namespace of its own, which it returns."""
        namespace = f"{len(self._lines)}_"
        self._known_until_write.clear()
        self._lines.append(text.replace(_UNBOUND, namespace))
        return namespace


class Routine:
    """Code that is written once and pasted at each call, which is far quicker than writing it again.

    `write` takes a `Code` and registers of the given kinds, and returns registers that it computed.
    """

    def __init__(self, write: Callable[..., Sequence[Register]], *kinds: type[Register]) -> None:
        code = Code(_UNBOUND)
        self._results = write(code, *(kind(code, f"?{number}?") for number, kind in enumerate(kinds)))
        self._body = code.body()

    def __call__(self, code: Code, *arguments: Register) -> list[Any]:
        body = self._body
        for number, argument in enumerate(arguments):
            body = body.replace(f"?{number}?", argument.name)
        namespace = code.paste(body)
        return [type(result)(code, result.name.replace(_UNBOUND, namespace)) for result in self._results]


class Variable(Generic[R]):
    """A register that may be written again. Reads are copies, so that no remembered value goes stale."""

    def __init__(self, initial: R) -> None:
        self.register = initial.code.register(type(initial))
        """Only for instructions that update it in place."""
        self.set(initial)

    def get(self) -> R:
        copy = self.register.code.register(type(self.register))
        copy.code.emit(f"mov.{copy.storage} {copy}, {self.register}")
        return copy

    def set(self, value: R) -> None:
        value.code.emit(f"mov.{value.storage} {self.register}, {value}")


def wide_parameters(pointers: Sequence[str], numbers: Sequence[str]) -> Struct:
    """Each has 64 bits, as `Code.pointer` and `Code.parameter` read them."""
    return Struct("Parameters", **dict.fromkeys(pointers, pointer()), **dict.fromkeys(numbers, np.uint64))


def vector(registers: Sequence[Register]) -> str:
    return registers[0].name if len(registers) == 1 else f"{{{', '.join(item.name for item in registers)}}}"


def table_text(name: str, data: npt.NDArray[np.uint8]) -> str:
    """Declares `data` in global memory."""
    words = [f"{word:#010x}" for word in np.frombuffer(data.tobytes(), "<u4").tolist()]
    lines = (", ".join(words[at : at + _TABLE_WORDS_PER_LINE]) for at in range(0, len(words), _TABLE_WORDS_PER_LINE))
    return f".global .align 16 .b32 {name}[{len(words)}] = {{\n    " + ",\n    ".join(lines) + "\n};"


def module_text(title: str, target: Target, parts: Iterable[str]) -> str:
    header = f"// {title}\n.version {target.version}\n.target {target.name}\n.address_size 64"
    return "\n\n".join([header, *parts]) + "\n"
