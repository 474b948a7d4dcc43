"""One short description per ggml type. A description knows nothing of launches."""

import operator

from qdequant.errors import UnsupportedTypeError
from qdequant.formats import code_books, k_quants, legacy, nonlinear, plain, ternary  # noqa: F401 (they register)
from qdequant.formats.description import QUAD, REGISTRY, BlockFormat, Codes, Factors, ForkType, Format, PlainFormat
from qdequant.formats.fields import CodeBook

__all__ = [
    "FORMATS",
    "FORMATS_BY_ID",
    "QUAD",
    "BlockFormat",
    "CodeBook",
    "Codes",
    "Factors",
    "Format",
    "PlainFormat",
    "find_format",
]

FORMATS: tuple[Format, ...] = tuple(sorted(REGISTRY, key=operator.attrgetter("id")))
FORMATS_BY_ID = {format.id: format for format in FORMATS}
_BY_NAME = {format.name: format for format in FORMATS}
_BY_GGML_ID = {format.id: format for format in FORMATS if not isinstance(format.qtype, ForkType)}


def find_format(qtype: object) -> Format:
    """The format of a `gguf.GGMLQuantizationType`, its integer id, or its name in any letter case."""
    if isinstance(qtype, str):
        format = _BY_NAME.get(qtype.upper())
    elif hasattr(qtype, "__index__") and not isinstance(qtype, bool):
        format = (FORMATS_BY_ID if type(qtype) is ForkType else _BY_GGML_ID).get(operator.index(qtype))
    else:
        raise TypeError(f"qtype must be a GGMLQuantizationType, its id or its name, found {qtype!r}")
    if format is None:
        raise UnsupportedTypeError(f"unknown ggml type {qtype!r}; the known ones are {', '.join(_BY_NAME)}")
    return format
