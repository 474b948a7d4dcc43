"""A reply's text as its tokens come."""

import codecs

from qdequant.models.text.tokenizer import Tokenizer


class Detokenizer:
    """Turns one continuation's ids into whole characters. A token may hold only some of a character's bytes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._decoder = tokenizer, codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token: int) -> str:
        """The characters that this token completes, which may be none. Invalid bytes become U+FFFD."""
        return self._decoder.decode(b"".join(self._tokenizer.spell([token], may_be_whole=False)))

    @property
    def is_inside_character(self) -> bool:
        """Whether the last token ended with only some of a character's bytes."""
        return bool(self._decoder.getstate()[0])

    def finish(self) -> str:
        """U+FFFD if the last token ended inside a character, and else nothing."""
        return self._decoder.decode(b"", final=True)
