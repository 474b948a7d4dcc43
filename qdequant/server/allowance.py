"""Bounds what all requests hold together."""

import contextlib
import threading
from collections.abc import Iterator

from qdequant.server.errors import ApiError


class Allowance:
    """So many of `what`, of which any thread may take some for a while."""

    def __init__(self, most: int, what: str) -> None:
        self._most, self._what, self._lock = most, what, threading.Lock()
        self.taken = 0

    @contextlib.contextmanager
    def share(self) -> Iterator["Share"]:
        """One request's part, which is empty at first, and is given back at the end."""
        share = Share(self)
        try:
            yield share
        finally:
            share.resize(0)

    def exchange(self, old: int, new: int) -> None:
        if new > self._most:
            raise ApiError(400, f"a request must have at most {self._most:,} {self._what}, found {new:,}")
        with self._lock:
            if self.taken - old + new > self._most:
                raise ApiError(429, f"the server is at its limit of {self._most:,} {self._what}: try again soon")
            self.taken += new - old


class Share:
    def __init__(self, allowance: Allowance) -> None:
        self._allowance, self._size = allowance, 0

    def resize(self, size: int) -> None:
        """Raises, and stays as it is, if the others leave too little."""
        self._allowance.exchange(self._size, size)
        self._size = size
