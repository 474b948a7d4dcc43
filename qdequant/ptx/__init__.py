"""A small typed PTX builder. It knows nothing of quantization."""

from qdequant.ptx.builder import Routine, module_text, table_text, wide_parameters
from qdequant.ptx.index import Index
from qdequant.ptx.memory import VECTOR_BYTES, WORD_BYTES, Memory, UnalignedSharedMemory
from qdequant.ptx.target import Target
from qdequant.ptx.values import (
    EXPONENT_BITS,
    EXPONENT_UNIT,
    LANES,
    Code,
    Float,
    Half,
    Int,
    Long,
    Predicate,
    Variable,
    vector,
)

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
