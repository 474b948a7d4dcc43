"""What a format is, and the decorators that declare one."""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from gguf import GGMLQuantizationType

from qdequant.formats.fields import Block, BlockField, CodeBook
from qdequant.ptx import Code, Float, Index, Int, Memory

QUAD = 4
"""Block formats decode this many neighbouring values at a time, one to each byte of a word."""

SCALE_GROUP = 16
"""No block format changes its scale or offset within this many values."""

INT8_ZERO = 128
OFFSET_CODE_BITS = 5
"""The most bits of a code that has an offset."""


class Minimum(NamedTuple):
    """An offset of `-dmin * number`. `dmin` is a float16 number, and `number` is under 64."""

    dmin: Float
    number: Int


class Factors(NamedTuple):
    """A scale of `d * scale`, with one `d` for a block of 256 and an integer from -128 to 127.

    With a minimum, `d` is a float16 number, and `scale` is from 0 to 63.
    """

    d: Float
    scale: Int
    minimum: Minimum | None = None


class Codes(NamedTuple):
    """Four values, each `scale * (code - zero) + offset`.

    The codes are unsigned, and below 128 unless `zero` is 128. Wherever there is an offset, they have at most
    `OFFSET_CODE_BITS` and no `zero`, and a float32 holds `scale * code` exactly, so fusing the sum changes no bit.
    """

    word: Int
    scale: Float
    zero: int = 0
    offset: Float | None = None
    signs: Int | None = None
    """Negates each code whose byte has its top bit set here. Such codes are 1 to 63, and have no `zero`."""
    factors: Factors | None = None
    """The parts of the scale and the offset. An offset requires them, unless it and the scale are float16 numbers."""

    @classmethod
    def from_factors(cls, word: Int, d: Float, scale: Int, zero: int = 0, signs: Int | None = None) -> "Codes":
        return cls(word, d * scale.to_float(), zero, signs=signs, factors=Factors(d, scale))

    @classmethod
    def from_int8(cls, word: Int, scale: Float) -> "Codes":
        return cls(word ^ 0x80808080, scale, INT8_ZERO)


class NewerType(enum.IntEnum):
    """ggml types that the `gguf` package may not have yet."""

    Q2_0 = 42
    F8_E4M3 = 43


class ForkType(enum.IntEnum):
    """Types under an id that ggml has retired. Only the room that a file gives a tensor vouches for the id."""

    MXFP4_OLLAMA = 4


QType = GGMLQuantizationType | NewerType | ForkType


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    name: str
    id: int
    qtype: QType
    block_values: int
    block_bytes: int
    code_book: npt.NDArray[np.uint8] | None
    """The codes that the decoder looks up, if any."""
    signs_per_run: int
    """How many signs it stores for each run of eight such codes, if any."""

    def __repr__(self) -> str:
        return self.name

    @property
    def bits_per_weight(self) -> float:
        """With each weight's share of the scales."""
        return 8 * self.block_bytes / self.block_values

    def bytes_of(self, values: int) -> int:
        """The size of that many values, which are whole blocks."""
        return values // self.block_values * self.block_bytes


@dataclass(frozen=True, eq=False, repr=False)
class PlainFormat(Format):
    """One number per value."""

    dtype_name: str
    """What NumPy and torch call an array of such numbers."""
    decode: Callable[[BlockField], Float]

    def value(self, memory: Memory, at: Index) -> Float:
        return self.decode(BlockField(memory, at * self.block_bytes))


Decoder = Callable[[Block, Index], Codes]


@dataclass(frozen=True, eq=False, repr=False)
class BlockFormat(Format):
    """Blocks of small integer codes that share scales."""

    scale_values: int
    """How many neighbouring values share a scale and an offset."""
    offsets: dict[str, int]
    decode: Decoder

    def codes(self, memory: Memory, code_book: CodeBook, at: Index) -> Codes:
        """Values `at` to `at + 3` of the blocks in `memory`. `at` is a multiple of four."""
        block = Block(memory, at // self.block_values * self.block_bytes, self.offsets, code_book, self.signs_per_run)
        return self.decode(block, at % self.block_values)

    @functools.cached_property
    def has_factors(self) -> bool:
        memory = Memory("shared", Code().register(Int), 1)
        return self.codes(memory, CodeBook(memory), Index()).factors is not None


REGISTRY: list[Format] = []
_QTYPES: dict[str, QType] = {**ForkType.__members__, **NewerType.__members__, **GGMLQuantizationType.__members__}


def block_format(
    values: int,
    code_book: npt.NDArray[np.uint8] | None = None,
    *,
    per_scale: int | None = None,
    signs_per_run: int = 0,
    **field_bytes: int,
) -> Callable[[Decoder], Decoder]:
    """Declares the type that the decoder is named after. Its fields follow each other in the order given.

    `per_scale` values share a scale: by default, the whole block.
    """

    def register(decode: Decoder) -> Decoder:
        offsets, size = {}, 0
        for field, nbytes in field_bytes.items():
            offsets[field] = size
            size += nbytes
        identity = _identify(decode.__name__)
        format = BlockFormat(*identity, values, size, code_book, signs_per_run, per_scale or values, offsets, decode)
        REGISTRY.append(format)
        return decode

    return register


def plain_format(
    nbytes: int, dtype_name: str
) -> Callable[[Callable[[BlockField], Float]], Callable[[BlockField], Float]]:
    def register(decode: Callable[[BlockField], Float]) -> Callable[[BlockField], Float]:
        REGISTRY.append(PlainFormat(*_identify(decode.__name__), 1, nbytes, None, 0, dtype_name, decode))
        return decode

    return register


def _identify(function_name: str) -> tuple[str, int, QType]:
    name = function_name.upper()
    qtype = _QTYPES.get(name)
    if qtype is None:
        raise LookupError(f"gguf has no type {name}: add its id to NewerType")
    return name, qtype.value, qtype
