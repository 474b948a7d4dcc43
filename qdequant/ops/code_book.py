"""A format's code book, as a table in the module of any kernel that decodes it."""

from qdequant.formats import CodeBook, Format
from qdequant.ptx import VECTOR_BYTES, Code, Int, Long, Memory, table_text

_NAME = "code_book"


def declarations(format: Format) -> list[str]:
    return [] if format.code_book is None else [table_text(_NAME, format.code_book)]


def address(code: Code) -> Long:
    return code.value(Long, _NAME)


def in_global_memory(code: Code, format: Format) -> CodeBook:
    start = code.register(Long) if format.code_book is None else address(code)  # without a book, nothing reads it
    return CodeBook(Memory("global.nc", start, VECTOR_BYTES))


def nbytes(format: Format) -> int:
    return 0 if format.code_book is None else format.code_book.nbytes


def in_shared_memory(format: Format, target: Int, threads: int) -> CodeBook:
    """Has the block's first `threads` copy the code book to `target`, and wait for each other."""
    code = target.code
    if size := nbytes(format):
        with code.count(code.special("tid.x") * VECTOR_BYTES, code.value(Int, size), threads * VECTOR_BYTES) as at:
            words = code.load("global.nc", address(code) + at.widen(), 0, VECTOR_BYTES)
            code.store("shared", target + at, words, VECTOR_BYTES)
        code.emit(f"bar.sync 1, {threads}")
    return CodeBook(Memory("shared", target, VECTOR_BYTES))
