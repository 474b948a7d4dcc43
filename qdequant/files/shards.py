"""Finds the files of a split model, and checks that they belong together."""

import re
from collections.abc import Callable
from typing import NamedTuple

from gguf import Keys

from qdequant.files.cursor import bad_file
from qdequant.files.header import Header

SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})(?P<suffix>\.gguf)", re.I | re.S)


class _SplitInfo(NamedTuple):
    """What a file says about its position in a split model."""

    number: int
    """The shard's number, from 1 as in file names."""
    shards: int
    tensors: int | None
    """The number of tensors in all shards together."""

    def __str__(self) -> str:
        if self.shards == 1:
            return "a whole model"
        return f"shard {self.number} of {self.shards}" + ("" if self.tensors is None else f" ({self.tensors} tensors)")


def gather(given: Header, read: Callable[[str], Header]) -> list[Header]:
    """The headers of all files of the model that `given` belongs to, in order."""
    split = _split_info(given)
    name = SHARD_NAME.fullmatch(given.path)
    # A later shard may hold every tensor too, after a first that has only the metadata.
    has_metadata = split.number == 1 or (not name and Keys.General.ARCHITECTURE in given.metadata.fields)
    is_merged = has_metadata and split.tensors == len(given.entries)  # and has kept a shard's keys
    if split.shards == 1 or is_merged:
        return [given]
    if not name or (int(name["number"]), int(name["count"])) != split[:2]:
        ending = f"-{split.number:05}-of-{split.shards:05}.gguf"
        raise bad_file(given.path, f"mismatched shard: the file is {split}, so its name must end in {ending}")
    if not 1 <= split.number <= split.shards:
        raise bad_file(given.path, f"mismatched shard: there cannot be a {split}")

    headers = []
    for number in range(1, split.shards + 1):
        path = shard_path(name, number)
        try:
            header = given if number == split.number else read(path)
        except FileNotFoundError:
            raise bad_file(given.path, f"shard {number} of {split.shards} is missing: there is no {path}") from None
        expected = split._replace(number=number)
        if _split_info(header) != expected:
            raise bad_file(
                path, f"mismatched shard: expected {expected} to go with {given.path}, found {_split_info(header)}"
            )
        headers.append(header)

    found = sum(len(header.entries) for header in headers)
    if split.tensors not in (None, found):
        raise bad_file(given.path, f"mismatched shards: expected {split.tensors} tensors in all, found {found}")
    return headers


def shard_path(name: re.Match[str], number: int) -> str:
    """The path of shard `number`, beside the shard whose path `name` has matched."""
    return f"{name['stem']}-{number:05}-of-{name['count']}{name['suffix']}"


def _split_info(header: Header) -> _SplitInfo:
    integer = header.metadata.integer
    shards = integer(Keys.Split.LLM_KV_SPLIT_COUNT) or 1  # merging shards leaves a count of 0
    return _SplitInfo(
        (integer(Keys.Split.LLM_KV_SPLIT_NO) or 0) + 1, shards, integer(Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT)
    )
