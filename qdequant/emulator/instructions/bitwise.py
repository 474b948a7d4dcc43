"""Logic, shifts and bit fields.

NumPy clamps shift counts as PTX does: shifting by the width or more leaves only zeros, or only sign bits.
"""

from functools import lru_cache, reduce

import numpy as np

from ..datatypes import BITS, INTEGERS, U32, Type, Value, parse_integer
from ..instruction import Function, Instruction, assign, decodes
from ..threads import Step

_LOGIC: dict[str, Function] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_UNPACKING_IDIOMS: dict[int, Function] = {0xEA: lambda a, b, c: a & b | c, 0x6A: lambda a, b, c: a & b ^ c}
_FIELD_TYPES = ("u32", "u64", "s32", "s64")
_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


@decodes(*_LOGIC)
def logic(instruction: Instruction) -> Step:
    kind = instruction.type("pred", *BITS)
    return instruction.compute(_LOGIC[instruction.opcode], kind, kind, kind)


@decodes("not")
def invert(instruction: Instruction) -> Step:
    kind = instruction.type("pred", *BITS)
    return instruction.compute(np.invert, kind, kind)


def _truth_table(table: int, inputs: int) -> Function:
    """The bitwise function of that many words that has this table. Splitting on the first keeps common ones short."""
    rows = 1 << (inputs - 1)
    ones = (1 << rows) - 1
    if_set, if_clear = table >> rows, table & ones
    if inputs == 1:
        return (lambda a: a ^ a, np.invert, lambda a: a, lambda a: a | ~a)[table]
    base, difference = _truth_table(if_clear, inputs - 1), _truth_table(if_set ^ if_clear, inputs - 1)
    if if_set == if_clear:
        return lambda a, *rest: base(*rest)
    if if_clear == 0:
        return lambda a, *rest: a & difference(*rest)
    if if_set ^ if_clear == ones:
        return lambda a, *rest: a ^ base(*rest)
    return lambda a, *rest: (a & difference(*rest)) ^ base(*rest)


@decodes("lop3")
def ternary_logic(instruction: Instruction) -> Step:
    instruction.require("b32")
    destination, *operands, literal = instruction.operands(5)
    table = parse_integer(literal) & 0xFF
    function = _UNPACKING_IDIOMS.get(table) or _truth_table(table, 3)
    sources = [instruction.source(operand, U32) for operand in operands]
    return assign(instruction.destination(destination, U32), function, *sources)


@decodes("shl", "shr")
def shift(instruction: Instruction) -> Step:
    left = instruction.opcode == "shl"
    kind = instruction.type(*BITS) if left else instruction.type(*BITS, *INTEGERS)
    operation = np.left_shift if left else np.right_shift
    if np.can_cast(np.uint32, kind.dtype):
        return instruction.compute(operation, kind, kind, U32)
    return instruction.compute(lambda a, n: operation(a, np.minimum(n, kind.bits).astype(kind.dtype)), kind, kind, U32)


@decodes("shf")
def funnel_shift(instruction: Instruction) -> Step:
    left = instruction.require("l", "r") == "l"
    clamp = instruction.require("clamp", "wrap") == "clamp"
    instruction.require("b32")

    def funnel(low: Value, high: Value, count: Value) -> Value:
        count = np.minimum(count, 32) if clamp else count & 31
        return high << count | low >> (32 - count) if left else high << (32 - count) | low >> count

    return instruction.compute(funnel, U32, U32, U32, U32)


def _low_ones(count: Value, kind: Type) -> Value:
    return ~(~kind.storage.type(0) << count)


@decodes("bfe")
def extract_field(instruction: Instruction) -> Step:
    kind = instruction.type(*_FIELD_TYPES)

    def extract(word: Value, start: Value, length: Value) -> Value:
        start, length = start & 0xFF, length & 0xFF
        mask = _low_ones(length, kind)
        if not kind.signed:
            return word >> start & mask
        field = (word.view(kind.dtype) >> start.view(np.int32)).view(kind.storage) & mask
        sign = mask ^ mask >> 1
        return (field ^ sign) - sign

    return instruction.compute(extract, kind.unsigned, kind.unsigned, U32, U32)


@decodes("bfi")
def insert_field(instruction: Instruction) -> Step:
    kind = instruction.type("b32", "b64")

    def insert(field: Value, word: Value, start: Value, length: Value) -> Value:
        start = start & 0xFF
        mask = _low_ones(length & 0xFF, kind) << start
        return word & ~mask | field << start & mask

    return instruction.compute(insert, kind, kind, kind, U32, U32)


@lru_cache(maxsize=1024)
def _byte_moves(selector: int) -> list[tuple[int, int, Value]]:
    """(source word, left shift, mask) for each set of bytes that move alike."""
    masks: dict[tuple[int, int], int] = {}
    for position in range(4):
        word, byte = divmod(selector >> 4 * position & 7, 4)
        move = (word, 8 * (position - byte))
        masks[move] = masks.get(move, 0) | 0xFF << 8 * position
    return [(word, distance, np.array(mask, np.uint32)) for (word, distance), mask in masks.items()]


def _permute(low: Value, high: Value, selector: Value) -> Value:
    if selector.ndim == 0 and not int(selector) & 0x8888:
        words = (low, high)
        parts = [
            (words[word] << distance if distance >= 0 else words[word] >> -distance) & mask
            for word, distance, mask in _byte_moves(int(selector))
        ]
        return reduce(np.bitwise_or, parts)
    parts = []
    for position in range(4):
        choice = selector >> 4 * position
        # A count that wraps below zero is huge, so only the word that holds the byte gives any bits.
        start = (choice & 7) << 3
        byte = (low >> start | high >> (start - 32)) & 0xFF
        if np.count_nonzero(choice & 8):
            byte = np.where(choice & 8, (byte >> 7) * 0xFF, byte)
        parts.append(byte << 8 * position)
    return reduce(np.bitwise_or, parts)


@decodes("prmt")
def permute_bytes(instruction: Instruction) -> Step:
    instruction.require("b32")
    return instruction.compute(_permute, U32, U32, U32, U32)


@decodes("popc")
def count_ones(instruction: Instruction) -> Step:
    kind = instruction.type("b32", "b64")
    return instruction.compute(lambda a: np.bitwise_count(a).astype(np.uint32), U32, kind)


def _bit_length(word: Value) -> Value:
    for distance in (1, 2, 4, 8, 16, 32):
        word = word | word >> distance
    return np.bitwise_count(word).astype(np.uint32)


@decodes("clz")
def count_leading_zeros(instruction: Instruction) -> Step:
    kind = instruction.type("b32", "b64")
    return instruction.compute(lambda a: kind.bits - _bit_length(a), U32, kind)


@decodes("bfind")
def find_highest_bit(instruction: Instruction) -> Step:
    as_shift = instruction.take("shiftamt")
    kind = instruction.type(*_FIELD_TYPES)

    def find(word: Value) -> Value:
        length = _bit_length(np.where(word < 0, ~word, word))
        return np.where(length, kind.bits - length if as_shift else length - 1, np.uint32(0xFFFFFFFF))

    return instruction.compute(find, U32, kind)


@decodes("brev")
def reverse_bits(instruction: Instruction) -> Step:
    kind = instruction.type("b32", "b64")

    def reverse(word: Value) -> Value:
        return _REVERSED_BYTES[np.ravel(word.byteswap()).view(np.uint8)].view(kind.storage).reshape(word.shape)

    return instruction.compute(reverse, kind, kind)
