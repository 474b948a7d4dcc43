"""A peer's shared libraries. Needs no GPU."""

import ctypes
from pathlib import Path


def load_library(folder: Path, stem: str) -> ctypes.CDLL:
    paths = sorted(folder.glob(f"{stem}.so*"))
    if not paths:
        raise FileNotFoundError(f"{folder} holds no {stem}.so")
    return ctypes.CDLL(str(paths[0]), ctypes.RTLD_GLOBAL)
