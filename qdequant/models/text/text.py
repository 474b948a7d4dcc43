"""What a model does with text."""

import codecs
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from qdequant.models.text.chat import Chat, template_source
from qdequant.models.text.tokenizer import Tokenizer, check_text


class Text:
    """Nothing is read from `metadata`, or checked, until it is needed."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata

    @property
    def has_chat_template(self) -> bool:
        """True also for a file that has none but has ChatML's tokens."""
        return template_source(self._metadata) is not None

    def encode(self, text: str) -> list[int]:
        """With the start and end tokens that the file asks for, once. Special tokens in the text become their ids."""
        tokenizer = self._tokenizer
        ids = tokenizer.encode(tokenizer.specials.split(check_text(text, "text")))
        return ids if ids[len(tokenizer.start) :][-1:] == tokenizer.end else ids + tokenizer.end

    def decode(self, tokens: Iterable[int]) -> str:
        """Special tokens are written out, but for those that `encode` adds. Invalid bytes become U+FFFD."""
        return b"".join(self._tokenizer.spell(tokens, may_be_whole=True)).decode(errors="replace")

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text of a continuation as its tokens come. One that ends inside a character waits for the next."""
        return codecs.iterdecode(self._tokenizer.spell(tokens, may_be_whole=False), "utf-8", errors="replace")

    def chat_prompt(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """The ids that ask for the assistant's next turn. Special tokens in a message stay text."""
        return self._chat.prompt(messages)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._metadata)

    @cached_property
    def _chat(self) -> Chat:
        return Chat(self._metadata, self._tokenizer)
