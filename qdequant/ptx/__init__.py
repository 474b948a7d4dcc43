"""A small typed PTX builder. It knows nothing of quantization."""

from qdequant.ptx.builder import Code, Routine, Variable, module_text, table_text, vector, wide_parameters
from qdequant.ptx.index import Index
from qdequant.ptx.memory import VECTOR_BYTES, WORD_BYTES, Memory, UnalignedSharedMemory
from qdequant.ptx.target import Target
from qdequant.ptx.values import EXPONENT_BITS, EXPONENT_UNIT, LANES, Float, Half, Int, Long, Predicate

__all__ = [
    "EXPONENT_BITS",
    "EXPONENT_UNIT",
    "LANES",
    "VECTOR_BYTES",
    "WORD_BYTES",
    "Code",
    "Float",
    "Half",
    "Index",
    "Int",
    "Long",
    "Memory",
    "Predicate",
    "Routine",
    "Target",
    "UnalignedSharedMemory",
    "Variable",
    "module_text",
    "table_text",
    "vector",
    "wide_parameters",
]
