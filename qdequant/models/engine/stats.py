"""How busy an engine is, for other threads to read."""

from typing import NamedTuple


class EngineStats(NamedTuple):
    running: int
    waiting: int
    """Requests without a slot, the preempted ones among them."""
    preemptions: int
    """Since the engine was made."""
    used_pages: int
    """The pages that running requests hold."""
    cached_pages: int
    """The pages that only the prefix cache holds, which are given up as needed."""
    total_pages: int
    expert_hits: int = 0
    expert_misses: int = 0
    """With experts on the host: how many were in the GPU's cache when a decoding step picked them, and how many not."""
