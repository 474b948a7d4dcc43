"""The loop of a worker process. `workers.py` starts it, with the path of a script that defines `answer(request)`.

One call into a library can take any time or memory, which only the end of a process interrupts.

Each line of stdin is a request in JSON, and gets a line on stdout: its outcome and a detail.
"""

import contextlib
import faulthandler
import json
import mmap
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path


def _address_space() -> int:
    """The bytes that the process has mapped."""
    return int(Path("/proc/self/statm").read_bytes().split()[0]) * mmap.PAGESIZE if sys.platform == "linux" else 0


@contextlib.contextmanager
def _address_space_of(most_bytes: int) -> Iterator[None]:
    """Makes an allocation past this limit raise MemoryError. Only Linux enforces one."""
    if sys.platform != "linux":
        yield
        return
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Rust aborts where Python raises
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    lowered = most_bytes if soft == resource.RLIM_INFINITY else min(most_bytes, soft)
    resource.setrlimit(resource.RLIMIT_AS, (lowered, hard))
    yield
    resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def _serve(script: str) -> None:
    answer = runpy.run_path(script)["answer"]
    at_start = _address_space()
    for line in sys.stdin.buffer:
        request = json.loads(line)
        faulthandler.dump_traceback_later(request["seconds"], exit=True)  # its watchdog does not need the GIL
        with _address_space_of(at_start + request["bytes"]):
            outcome = answer(request)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(outcome), flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
