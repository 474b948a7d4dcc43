"""A format's code book, as a table in the module of any kernel that decodes it."""

from qdequant.formats import Format
from qdequant.ptx import VECTOR_BYTES, Code, Long, Memory, table_text

_NAME = "code_book"


def declarations(format: Format) -> list[str]:
    return [] if format.code_book is None else [table_text(_NAME, format.code_book)]


def address(code: Code) -> Long:
    return code.value(Long, _NAME)


def in_global_memory(code: Code, format: Format) -> Memory | None:
    return None if format.code_book is None else Memory("global.nc", address(code), VECTOR_BYTES)
