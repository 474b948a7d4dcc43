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

    def check(self, *, chat: bool) -> None:
        """Raises now if the vocabulary, the template or a library is missing. Leaves the slow part to `encode`."""
        _ = self._chat if chat else self._tokenizer

    def encode(self, text: str) -> list[int]:
        """With the start and end tokens that the file asks for. Special tokens in the text become their ids."""
        tokenizer = self._tokenizer
        return tokenizer.encode(tokenizer.specials.split(check_text(text, "text"))) + tokenizer.end

    def decode(self, tokens: Iterable[int]) -> str:
        """Special tokens are written out, but for those that `encode` adds. Invalid bytes become U+FFFD."""
        return b"".join(self._tokenizer.spell(tokens, may_be_whole=True)).decode(errors="replace")

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text of a continuation as its tokens come. A character is given once it is whole, or not at all."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        return filter(None, map(decoder.decode, self._tokenizer.spell(tokens, may_be_whole=False)))

    def chat_prompt(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """The ids that ask for the assistant's next turn. Special tokens in a message stay text."""
        return self._chat.prompt(messages)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._metadata)

    @cached_property
    def _chat(self) -> Chat:
        return Chat(self._metadata, self._tokenizer)
