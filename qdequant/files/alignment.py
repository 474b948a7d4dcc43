"""The multiple to which a file pads its header and its tensors."""

import itertools
from collections.abc import Callable

from gguf import GGUF_DEFAULT_ALIGNMENT, Keys

from qdequant.files.cursor import bad_file
from qdequant.files.header import Header
from qdequant.sizes import round_up


def alignment_of(header: Header, of_first_shard: int = GGUF_DEFAULT_ALIGNMENT) -> int:
    stated = header.metadata.integer(Keys.General.ALIGNMENT)
    if stated is None:
        return of_first_shard if of_first_shard == GGUF_DEFAULT_ALIGNMENT else _infer(header, of_first_shard)
    if stated <= 0 or stated.bit_count() != 1:
        raise bad_file(header.path, f"{Keys.General.ALIGNMENT} must be a power of two, found {stated}")
    return stated


def _infer(header: Header, of_first_shard: int) -> int:
    """A later shard's alignment, which it does not state: llama.cpp pads it to 32, and gguf-py as it does the first.

    The file's size speaks only for the smaller of the two, as a file with the larger may have been cut to any size.
    """
    spans = sorted((entry.offset, entry.nbytes) for entry in header.entries if entry.nbytes)

    def offsets_are_aligned(alignment: int) -> bool:
        return all(entry.offset % alignment == 0 for entry in header.entries)

    def padding_is_blank(alignment: int) -> bool:
        return header.is_blank(header.end, round_up(header.end, alignment))

    def tensors_follow_closely(alignment: int) -> bool:
        return all(round_up(sum(span), alignment) == after for span, (after, _) in itertools.pairwise(spans))

    def data_reaches_the_end(alignment: int) -> bool:
        data_bytes = sum(spans[-1]) if spans else 0
        return round_up(header.end, alignment) + round_up(data_bytes, alignment) >= header.file_bytes

    clues: list[Callable[[int], bool]]
    clues = [offsets_are_aligned, padding_is_blank, tensors_follow_closely, data_reaches_the_end]
    return max((of_first_shard, GGUF_DEFAULT_ALIGNMENT), key=lambda alignment: [clue(alignment) for clue in clues])
