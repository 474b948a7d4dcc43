"""The files of kernels/ as self-contained sources, so that a change to any header changes the compiler's cache key."""

import functools
import posixpath
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from qdequant.device.driver import Driver, Module
from qdequant.structs import Enumeration, Struct

_PACKAGE = Path(__file__).parent.parent
_INCLUDE = re.compile(r'#include "(.+)"')
_shared_modules: dict[tuple[Driver, int, str], Module] = {}
"""Threads that load one at once must all get the one that is kept, since a graph does not keep its kernels loaded."""


def instantiate(file: str, constants: Mapping[str, int], types: Iterable[Enumeration | Struct]) -> str:
    """`file`, after the constants and types that Python defines for it."""
    lines = [f"constexpr {type(value).__name__} {name} = {str(value).lower()};" for name, value in constants.items()]
    return "\n".join([*lines, *(kind.declaration for kind in types), _with_headers(file)])


def shared_module(driver: Driver, text: str) -> Module:
    """The module of `text`, loaded once for each GPU. So it must keep no caller's state in its constant bank."""
    if (key := (driver, driver.current_device(), text)) not in _shared_modules:
        _shared_modules.setdefault(key, driver.load_cuda(text))
    return _shared_modules[key]


@functools.cache
def _with_headers(file: str) -> str:
    installed = _PACKAGE / "kernels"
    return "\n".join(paste(installed if installed.is_dir() else _PACKAGE.parent / "kernels", file, set()))


def paste(folder: Path, file: str, seen: set[str]) -> list[str]:
    """The lines of `file` and its headers, once each. `#line` keeps the compiler's messages true to the files."""
    if file in seen:
        return []
    seen.add(file)
    lines = [f'#line 1 "{file}"']
    for number, line in enumerate((folder / file).read_text(encoding="ascii").splitlines(), 1):
        if include := _INCLUDE.match(line):
            header = posixpath.normpath(posixpath.join(posixpath.dirname(file), include[1]))
            lines += [*paste(folder, header, seen), f'#line {number + 1} "{file}"']
        else:
            lines.append("" if line == "#pragma once" else line)
    return lines
