"""The library's own errors and warnings. A bad argument is a plain `ValueError`, `TypeError` or `IndexError`."""

import sys
import warnings


class Error(Exception):
    """Base of every error that is particular to qdequant."""


class FormatError(Error, ValueError):
    """Bytes or a file that are not what they claim to be."""


class UnsupportedTypeError(Error, NotImplementedError):
    """A ggml type that qdequant does not know."""


class NoDeviceError(Error, RuntimeError):
    """No GPU that can do the work."""


class CacheFullError(Error, MemoryError):
    """A K/V cache has run out of pages or of sequences."""


class PromptTooLongError(Error, ValueError):
    """A prompt has `length` tokens, of at most `limit`, in a model whose sequences have at most `context`."""

    def __init__(self, message: str, length: int = 0, limit: int = 0, context: int = 0) -> None:
        super().__init__(message)
        self.length, self.limit, self.context = length, limit, context


def warn_caller(message: str) -> None:
    """Points at the user's line, however many frames of ours and of torch's lie between."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("qdequant", "torch", "functools"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
