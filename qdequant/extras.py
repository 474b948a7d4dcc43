"""The libraries of the extras, which are imported only when they are needed."""

import importlib
from typing import Any


def require(module: str, *, user: str = "text", extra: str = "text") -> Any:
    """`user` is what needs the module, for the message."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{user} needs {module}: pip install 'qdequant[{extra}]'", name=module) from error
