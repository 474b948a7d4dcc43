"""A paged, low-bit K/V cache, and attention straight from it."""

from qdequant.kvcache.allocator import SequenceHandle
from qdequant.kvcache.cache import KVCache

__all__ = ["KVCache", "SequenceHandle"]
