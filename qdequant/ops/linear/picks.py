"""How a kernel finds a result row's expert, its weight and its row of `x`."""

from typing import NamedTuple

from qdequant.dtypes import FLOAT_BYTES
from qdequant.ops.floats import QUIET_NAN, load_float
from qdequant.ptx import WORD_BYTES, Float, Int, Long, Predicate


class Expert(NamedTuple):
    number: Int
    """The expert's id, or the count of experts for any id that is out of range."""

    @property
    def matrix(self) -> Int:
        """The index of the matrix to read, which is in range even if the id is not."""
        return self.number.min(self.number.code.number("experts") - 1)

    def stored_at(self, is_pooled: bool) -> Int:
        """Its place in the weight's array. In a pool that is its slot, which is negative if it has none."""
        if not is_pooled:
            return self.matrix
        code = self.number.code
        return code.load("global", code.pointer("slots") + self.matrix.times(WORD_BYTES), 0, WORD_BYTES)[0]

    def nan_if_missing(self, value: Float) -> Float:
        return (self.number < self.number.code.number("experts")).select(value, QUIET_NAN)


def expert_of(row: Int) -> Expert:
    code = row.code
    found = code.load_index(code.pointer("ids"), _item(row, "id").widen(), code.number("id_bytes"), "global")
    return Expert(found.min(code.parameter("experts")).low())


def expert_weight_of(row: Int, dtype: str) -> Float:
    return load_float(row.code.pointer("expert_weights") + _item(row, "id").times(FLOAT_BYTES[dtype]), dtype)


def is_skipped(expert_weight: Float) -> Predicate:
    return abs(expert_weight).as_int().equals(0)


def x_address_of(row: Int, with_experts: bool, dtype: str) -> Long:
    code = row.code
    x_row = _item(row, "x") if with_experts else row + code.number("first_row")
    return code.pointer("x") + x_row.times(code.number("x_stride" if with_experts else "k")) * FLOAT_BYTES[dtype]


def _item(row: Int, array: str) -> Int:
    code = row.code
    return (row + code.number("first_row")) // code.number(f"{array}_repeat") % code.number(f"{array}_count")
