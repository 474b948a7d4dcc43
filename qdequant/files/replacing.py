"""Output that takes its target's place only when it is complete and on the disk."""

import contextlib
import errno
import functools
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def atomic_write(
    target: str, check: Callable[[Path], None] = lambda final: None, nbytes: int = 0, *, is_trial: bool = False
) -> Iterator[BinaryIO]:
    """Gives a file that replaces `target` if the block ends without an error.

    `check` may refuse the path that `target` leads to, by an `OSError`. The output will take at least `nbytes`.
    A trial replaces nothing.
    """
    final = Path(os.path.realpath(target))  # a link stays, and leads to the new file
    partial = final.parent / f"qdequant-{os.urandom(8).hex()}.partial"
    try:
        _check_replaceable(target, final)
        check(final)
        with partial.open("x+b") as file:
            if final.exists():
                shutil.copymode(final, partial)
            _check_room(partial, nbytes)
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not is_trial:
            _replace(final, partial)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(final), str(partial)):  # not about the output
            raise
        raise OSError(error.errno, f"not written: {error.strerror}", target) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def refuse_inputs(inputs: Sequence[str], final: Path) -> None:
    if final.exists() and any(map(final.samefile, inputs)):
        raise FileExistsError(errno.EEXIST, "the output would replace the input")


def check_target(target: str, inputs: Sequence[str], nbytes: int = 0) -> None:
    """Raises before long work what writing the result would."""
    with atomic_write(target, functools.partial(refuse_inputs, inputs), nbytes, is_trial=True):
        pass


def _replace(final: Path, partial: Path) -> None:
    """Renames `partial` to `final`. Windows will not overwrite a mapped file, but lets it be moved out of the way."""
    try:
        partial.replace(final)
        return
    except PermissionError:
        if not final.exists():
            raise
    old = partial.with_suffix(".replaced")
    try:
        final.rename(old)
        partial.rename(final)
    finally:
        if not final.exists():
            old.rename(final)
        elif not partial.exists():
            _delete_when_closed(old)


def _delete_when_closed(path: Path) -> None:
    with contextlib.suppress(OSError):  # the output is complete by now, so this is no reason to fail
        if sys.platform == "win32":
            os.close(os.open(path, os.O_RDONLY | os.O_TEMPORARY))
        else:
            path.unlink()


def _check_replaceable(target: str, final: Path) -> None:
    if final.exists():
        if not final.is_file():
            raise FileExistsError(errno.EEXIST, "the output must be a regular file, found a folder, a pipe or a device")
        if not final.stat().st_mode & stat.S_IWUSR:  # which a rename would not notice
            raise PermissionError(errno.EACCES, "the output is read-only")
    if os.path.basename(target) in ("", os.curdir, os.pardir):  # noqa: PTH119 (a Path forgets a trailing slash)
        raise IsADirectoryError(errno.EISDIR, "the output must be a file, found the name of a folder")


def _check_room(partial: Path, nbytes: int) -> None:
    total, _, free = shutil.disk_usage(partial)
    if total and free < nbytes:  # some network file systems report no sizes
        raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)}: {nbytes:,} bytes are needed, {free:,} are free")
