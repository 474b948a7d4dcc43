"""The keys and tensors that the rules edit, and the rules that any architecture may need."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from qdequant.device.host_bytes import Bytes
from qdequant.errors import FormatError
from qdequant.files.adapter import Update
from qdequant.files.model import Stored
from qdequant.formats import Format
from qdequant.models.checkpoint.keys import Keys


class EditedFile(Keys):
    def __init__(
        self,
        metadata: dict[str, Any],
        name: str,
        tensors: dict[str, Stored],
        vocabulary: int | None,
        updates: dict[str, Update],
    ) -> None:
        super().__init__(metadata, name)
        self.metadata, self.tensors, self.vocabulary, self._updates = metadata, tensors, vocabulary, updates

    def has(self, key: str) -> bool:
        return self.name(key) in self.metadata

    def put(self, key: str, value: Any) -> None:
        self.metadata[self.name(key)] = value

    def put_defaults(self, defaults: Mapping[str, Any]) -> None:
        for key, value in defaults.items():
            self.metadata.setdefault(self.name(key), value)

    def pop(self, key: str) -> Any:
        return self.metadata.pop(self.name(key))

    def matches(self, pattern: str) -> list[re.Match[str]]:
        return [match for name in self.tensors if (match := re.fullmatch(pattern, name))]

    def add_tensor(
        self, name: str, like: Stored, shape: tuple[int, ...], data: Bytes, format: Format | None = None
    ) -> None:
        """Adds a tensor, by default of the type of `like`, or replaces `like` itself."""
        if self.tensors.get(name, like) is not like:
            raise FormatError(f"the model must hold {name} in one spelling, found it and {like.entry.name}")
        entry = like.entry._replace(name=name, shape=shape, offset=0, nbytes=data.size)
        self.tensors[name] = Stored(
            entry._replace(type_id=format.qtype) if format else entry, data, origin=like.name_in_file
        )

    def pop_update(self, name: str, stored: Stored) -> Update | None:
        """The adapter's update of a matrix that is being replaced. One of another shape stays, to be checked later."""
        return self._updates.pop(name) if name in self._updates and self._updates[name].fits(stored) else None

    def add_update(self, name: str, update: Update) -> None:
        if name in self._updates:
            raise FormatError(f"the adapter must hold {name} in one spelling, found two")
        self._updates[name] = update


Rule = Callable[[EditedFile], None]


def rename_keys(names: Mapping[str, str]) -> Rule:
    """Where a file has both spellings, llama.cpp's wins, as it does in ollama."""

    def rule(file: EditedFile) -> None:
        file.put_defaults({new: file.pop(old) for old, new in names.items() if file.has(old)})

    return rule


def rename_layer_tensors(names: Mapping[str, str]) -> Rule:
    def rule(file: EditedFile) -> None:
        for match in file.matches(r"(blk\.\d+\.)(.+)"):
            if match[2] in names:
                stored = file.tensors.pop(match[0])
                file.add_tensor(match[1] + names[match[2]], stored, stored.entry.shape, stored.data)
                if update := file.pop_update(match[0], stored):
                    file.add_update(match[1] + names[match[2]], update)

    return rule


def drop_matching(pattern: str) -> Rule:
    def rule(file: EditedFile) -> None:
        for match in file.matches(pattern):
            del file.tensors[match[0]]

    return rule


def drop_tensors(*prefixes: str) -> Rule:
    def rule(file: EditedFile) -> None:
        file.tensors = {name: stored for name, stored in file.tensors.items() if not name.startswith(prefixes)}

    return rule
