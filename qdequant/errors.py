"""The library's own errors. A bad argument is a plain `ValueError`, `TypeError` or `IndexError`."""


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
