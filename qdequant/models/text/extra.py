"""The libraries of the extra `text`, which are imported only when they are needed."""

import importlib
from typing import Any


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"text needs {module}: pip install 'qdequant[text]'", name=module) from error
