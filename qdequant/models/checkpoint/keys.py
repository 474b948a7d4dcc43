"""A model's own metadata keys, each checked as it is read."""

import math
from collections.abc import Mapping
from typing import Any

from qdequant.errors import FormatError


class Keys:
    """The keys under the architecture's name. One that is read with no default is required."""

    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self._metadata, self._prefix = metadata, f"{architecture}."

    def name(self, key: str) -> str:
        return self._prefix + key

    def get(self, key: str, default: Any = None) -> Any:
        if (value := self._metadata.get(self.name(key), default)) is None:
            raise FormatError(f"the model's metadata lacks {self.name(key)}")
        return value

    def count(self, key: str, default: int | None = None, least: int = 1, layer: int | None = None) -> int:
        """An integer, which a file may list for each layer. Without a `layer`, all must have the same."""
        value = self.get(key, default)
        if isinstance(value, list) and layer is not None:
            value = self._listed(key, value, layer + 1)[layer]
        elif isinstance(value, list) and value:
            if any(item != value[0] for item in value):
                raise NotImplementedError(f"{self.name(key)} must be the same in all layers, found {value}")
            value = value[0]
        if type(value) is not int or value < least:
            raise FormatError(f"{self.name(key)} must be an integer of at least {least}, found {value!r}")
        return value

    def at_most(self, key: str, most: int, default: int | None = None, least: int = 1) -> int:
        """A count that is implemented only up to `most`."""
        if (value := self.count(key, default, least)) > most:
            raise NotImplementedError(f"{self.name(key)} must be at most {most}, found {value}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise FormatError(f"{self.name(key)} must be a finite number that is not negative, found {value!r}")
        return float(value)

    def flags(self, key: str, layers: int) -> list[bool] | None:
        """A flag for each layer, or None if the key holds no list."""
        if not isinstance(value := self.get(key, 0), list):
            return None
        return [bool(flag) for flag in self._listed(key, value, layers)]

    def integers(self, key: str, count: int | None = None, least: int = 0) -> list[int]:
        """A list of any length, or the first `count` of one."""
        value = self.get(key)
        is_valid = isinstance(value, list) and all(type(item) is int and item >= least for item in value)
        if not is_valid or len(value) < (count or 0):
            expected = f"{count} integers" if count else "integers"
            raise FormatError(f"{self.name(key)} must list {expected} of at least {least}, found {value!r:.80}")
        return list(value[:count])

    def one_of(self, key: str, *implemented: Any) -> Any:
        """The key's value, which must be one that is implemented. The first of those is the default."""
        if (value := self.get(key, implemented[0])) not in implemented:
            choices = " or ".join(map(repr, dict.fromkeys(implemented)))
            raise NotImplementedError(f"{self.name(key)} is implemented only as {choices}, found {value!r}")
        return value

    def _listed(self, key: str, values: list[Any], layers: int) -> list[Any]:
        if len(values) < layers:
            raise FormatError(f"{self.name(key)} must have a value for each of {layers} layers, found {len(values)}")
        return values[:layers]
