"""A paged, low-bit K/V cache, and attention straight from it."""

from qdequant.kvcache.cache import KVCache
from qdequant.kvcache.sequences import SequenceHandle

__all__ = ["KVCache", "SequenceHandle"]
