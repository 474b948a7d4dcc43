"""Joins code into routines, and kernels into the text of a module."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from qdequant.ptx.target import Target
from qdequant.ptx.values import UNBOUND, Code, Register
from qdequant.structs import Struct, pointer

_TABLE_WORDS_PER_LINE = 8


class Routine:
    """Code that is written once and pasted at each call, which is far quicker than writing it again.

    `write` takes a `Code` and registers of the given kinds, and returns registers that it computed.
    """

    def __init__(self, write: Callable[..., Sequence[Register]], *kinds: type[Register]) -> None:
        code = Code(UNBOUND)
        self._results = write(code, *(kind(code, f"?{number}?") for number, kind in enumerate(kinds)))
        self._body = code.body()

    def __call__(self, code: Code, *arguments: Register) -> list[Any]:
        body = self._body
        for number, argument in enumerate(arguments):
            body = body.replace(f"?{number}?", argument.name)
        namespace = code.paste(body)
        return [type(result)(code, result.name.replace(UNBOUND, namespace)) for result in self._results]


def wide_parameters(pointers: Sequence[str], numbers: Sequence[str]) -> Struct:
    """A kernel's parameters, each of 64 bits, as `Code.pointer` and `Code.parameter` read them."""
    return Struct("Parameters", **dict.fromkeys(pointers, pointer()), **dict.fromkeys(numbers, np.uint64))


def table_text(name: str, data: npt.NDArray[np.uint8]) -> str:
    """Declares `data` in global memory."""
    words = [f"{word:#010x}" for word in np.frombuffer(data.tobytes(), "<u4").tolist()]
    lines = (", ".join(words[at : at + _TABLE_WORDS_PER_LINE]) for at in range(0, len(words), _TABLE_WORDS_PER_LINE))
    return f".global .align 16 .b32 {name}[{len(words)}] = {{\n    " + ",\n    ".join(lines) + "\n};"


def module_text(title: str, target: Target, parts: Iterable[str]) -> str:
    header = f"// {title}\n.version {target.version}\n.target {target.name}\n.address_size 64"
    return "\n\n".join([header, *parts]) + "\n"
