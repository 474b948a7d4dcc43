"""A small typed PTX builder. It knows nothing of quantization."""

from qdequant.ptx.builder import Code, Routine, Variable, module_text, table_text
from qdequant.ptx.index import Index
from qdequant.ptx.memory import Memory, UnalignedSharedMemory
from qdequant.ptx.values import Float, Int, Long, Predicate

__all__ = [
    "Code",
    "Float",
    "Index",
    "Int",
    "Long",
    "Memory",
    "Predicate",
    "Routine",
    "UnalignedSharedMemory",
    "Variable",
    "module_text",
    "table_text",
]
