"""The libraries of the extra `transformers`, which are imported only when they are needed."""

import importlib
from typing import Any


def require(module: str, user: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{user} needs {module}: pip install 'qdequant[transformers]'", name=module) from error
