"""Reads host bytes through their owner, if it knows a better way than the memory that they show."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

Bytes = npt.NDArray[np.uint8]


class Backing(ABC):
    """The buffer under some arrays, whose content lives elsewhere and may be lost: a file, say."""

    @abstractmethod
    def read_view(self, view: Bytes, into: Bytes) -> None:
        """Fills `into` with what `view` stands for, if `check_intact` passes afterwards."""

    @abstractmethod
    def check_intact(self) -> None:
        """Raises if the views no longer show what they stand for."""


def copy_bytes(source: Bytes, into: Bytes) -> None:
    """Copies flat, contiguous bytes by the best way there is. Other threads run meanwhile."""
    copy_unchecked(source, into)
    check_intact(source)  # afterwards, to notice a write during the read too


def copy_of(source: Bytes) -> Bytes:
    """A copy of the bytes. Unlike reading a file's map, this leaves none of its pages resident."""
    copy_bytes(source, copy := np.empty_like(source))
    return copy


def copy_unchecked(source: Bytes, into: Bytes) -> None:
    """Copies one of many pieces. Call `check_all_intact` after the last, since each check is a system call."""
    if backing := _backing_of(source):
        backing.read_view(source, into)
    else:
        into[...] = source


def check_all_intact(arrays: Iterable[npt.NDArray[Any]]) -> None:
    for backing in {backing for backing in map(_backing_of, arrays) if backing}:
        backing.check_intact()


def check_intact(array: npt.NDArray[Any]) -> None:
    """Call this before reading a caller's array in any other way than `copy_bytes`."""
    if backing := _backing_of(array):
        backing.check_intact()


def _backing_of(array: npt.NDArray[Any]) -> Backing | None:
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, Backing) else None
