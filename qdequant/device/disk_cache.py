"""Keeps the compiler's work on disk."""

import contextlib
import hashlib
import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path


def remembered(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gave for `key` before, if that is still on disk and intact; else what it gives now."""
    if (content := recall(key)) is None:
        content = build()
        if path := _path_of(key):
            with contextlib.suppress(OSError):
                _write_atomically(path, _digest(content).encode() + b"\n" + content)
    return content


def recall(key: str) -> bytes | None:
    if path := _path_of(key):
        with contextlib.suppress(OSError):
            checksum, _, content = path.read_bytes().partition(b"\n")
            if checksum == _digest(content).encode():
                return content
    return None


def _path_of(key: str) -> Path | None:
    folder = _user_folder()
    return folder and folder / f"{_digest(key.encode())}.built"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _write_atomically(path: Path, content: bytes) -> None:
    """Writes the file whole or not at all, since several processes may write and read it at once."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    partial = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _user_folder() -> Path | None:
    """The user's cache folder, unless it cannot be made or someone else could put code in it."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "qdequant").absolute()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):  # RuntimeError: the user has no home
        return None
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)):
        return None
    return folder
