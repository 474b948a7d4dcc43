"""Generated code on disk. CuPy loads PTX and cubins only from files, and NVRTC's work is worth keeping."""

import contextlib
import functools
import hashlib
import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path


def stored(content: bytes, suffix: str) -> Path:
    """A file that holds `content`, whatever happened to an earlier one."""
    name = _digest(content) + suffix
    if (path := _find(name)) and _read(path) == content:
        return path
    return _write(name, content)


def remembered(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gave for `key` before, if that is still on disk and intact; else what it gives now."""
    name = _digest(key.encode()) + ".built"
    if path := _find(name):
        checksum, _, content = _read(path).partition(b"\n")
        if checksum.decode("latin-1") == _digest(content):
            return content
    content = build()
    _write(name, _digest(content).encode() + b"\n" + content)
    return content


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _find(name: str) -> Path | None:
    folder = _user_folder()
    return folder / name if folder else None


def _write(name: str, content: bytes) -> Path:
    if folder := _user_folder():
        with contextlib.suppress(OSError):
            return _write_atomically(folder / name, content)
    return _write_atomically(Path(_process_folder().name, name), content)


def _write_atomically(path: Path, content: bytes) -> Path:
    """Several processes may write the same file at once, and none may see a part of it."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    partial = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        return partial.replace(path)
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


@functools.cache
def _process_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="qdequant-")
