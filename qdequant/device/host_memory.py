"""Large arrays that stay in host memory: whether there is room for them, and filling them."""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from qdequant.device.host_bytes import Bytes, check_all_intact, copy_unchecked
from qdequant.device.staging import BUFFER_BYTES, usable_cores

_MEMINFO, _CONTAINER = Path("/proc/meminfo"), Path("/sys/fs/cgroup")


class HostMemoryError(MemoryError):
    """No smaller use of the GPU would help."""


def check_host_room(nbytes: int) -> None:
    """Linux grants more than it has, and kills the process that pins it. Other systems refuse by themselves."""
    if not nbytes:
        return
    limits = []
    if _MEMINFO.exists() and (match := re.search(r"MemAvailable: +(\d+) kB", _MEMINFO.read_text())):
        limits.append(int(match[1]) * 1024)
    if (limit := _CONTAINER / "memory.max").exists() and (text := limit.read_text().strip()).isdecimal():
        held = re.findall(r"^(?:anon|shmem) (\d+)$", (_CONTAINER / "memory.stat").read_text(), re.MULTILINE)
        limits.append(max(int(text) - sum(map(int, held)), 0))  # what files take can be reclaimed
    if limits and nbytes > min(limits):
        raise HostMemoryError(f"out of host memory: {nbytes:,} bytes are needed, and {min(limits):,} are available")


def copy_in_threads(copies: Sequence[tuple[Bytes, Bytes]], advance: Callable[[int], object]) -> None:
    """Each of `copies` is a source and its target."""

    def copy(source: Bytes, target: Bytes) -> int:
        copy_unchecked(source, target)
        return source.size

    pool = ThreadPoolExecutor(usable_cores(), "qdequant-pin")
    try:
        jobs = [
            pool.submit(copy, source[at : at + BUFFER_BYTES], target[at : at + BUFFER_BYTES])
            for source, target in copies
            for at in range(0, source.size, BUFFER_BYTES)
        ]
        for job in jobs:
            advance(job.result())
    finally:
        pool.shutdown(cancel_futures=True)
    check_all_intact(source for source, _ in copies)
