"""GGUF's types of metadata values, and Python values that remember theirs.

Only a value that `save` would store as another type is marked. The marks are on a list's items, so that copies, slices
and sums of the list keep them.
"""

import sys
from typing import Any, ClassVar, Self

from gguf import GGUFValueType as Kind

STRUCT_CODES = {
    Kind.UINT8: "B",
    Kind.INT8: "b",
    Kind.UINT16: "H",
    Kind.INT16: "h",
    Kind.UINT32: "I",
    Kind.INT32: "i",
    Kind.UINT64: "Q",
    Kind.INT64: "q",
    Kind.FLOAT32: "f",
    Kind.FLOAT64: "d",
    Kind.BOOL: "?",
}
INTEGER_RANGES = {
    Kind.UINT32: range(2**32),
    Kind.INT32: range(-(2**31), 2**31),
    Kind.UINT64: range(2**64),
    Kind.INT64: range(-(2**63), 2**63),
}
"""The types in which a plain integer is stored. It takes the first whose range it fits."""
_UNMARKED = (Kind.UINT32, Kind.FLOAT32, Kind.BOOL, Kind.STRING, Kind.ARRAY)


class Marked:
    """A metadata value that remembers its GGUF type. It pickles as the plain value, which any program can read."""

    __slots__ = ()
    kind: ClassVar[Kind]
    plain: ClassVar[type]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return self.plain, (self.plain(self),)

    def __deepcopy__(self, memo: object = None) -> Self:
        copy: Any = type(self)
        return copy(self)  # type: ignore[no-any-return]

    __copy__ = __deepcopy__

    # Both libraries know Python's numbers by their exact types: NumPy would widen float32, and CuPy would raise.
    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*map(_unmarked, inputs), **options)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *inputs: Any, **options: Any) -> Any:
        return kernel(*map(_unmarked, inputs), **options)


def _unmarked(value: Any) -> Any:
    return value.plain(value) if isinstance(value, Marked) else value


def _marked_type(plain: type, kind: Kind) -> type:
    marked_type = type(plain.__name__, (Marked, plain), {"__slots__": (), "kind": kind, "plain": plain})
    if yaml := sys.modules.get("yaml"):  # which gguf imports, and which knows only exact types
        for dumper in (yaml.representer.SafeRepresenter, yaml.representer.Representer):
            dumper.add_representer(marked_type, dumper.yaml_representers[plain])
    return marked_type


_NUMBERS = {kind: _marked_type(float if kind == Kind.FLOAT64 else int, kind) for kind in Kind if kind not in _UNMARKED}
_EMPTY_LISTS = {kind: _marked_type(list, kind) for kind in Kind}


def marked(value: Any, kind: Kind) -> Any:
    """Makes a value remember `kind`, its GGUF type or its items', wherever `save` would not infer that."""
    if value == []:
        return _EMPTY_LISTS[kind]()
    if kind in _UNMARKED:
        return value
    if isinstance(value, list):
        return list(map(_NUMBERS[kind], value))
    return value if kind != Kind.FLOAT64 and kind == integer_kind(value, value) else _NUMBERS[kind](value)


def integer_kind(least: int, most: int) -> Kind | None:
    return next((kind for kind, fits in INTEGER_RANGES.items() if fits.start <= least and most < fits.stop), None)
