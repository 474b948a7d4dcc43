"""What a model does with text."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from qdequant.models.text.chat import Chat
from qdequant.models.text.chat_formats import template_source
from qdequant.models.text.detokenizer import Detokenizer
from qdequant.models.text.keys import has_vocabulary, token_texts
from qdequant.models.text.tokenizer import Tokenizer, check_text


class Text:
    """A file's tokenizer and chat template, for any thread. Nothing is read from `metadata` until it is needed."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata

    @property
    def has_chat_template(self) -> bool:
        """Whether the file has a template, or else the tokens of a known chat format."""
        return bool(template_source(self._metadata))

    @cached_property
    def longest_token(self) -> int:
        """The most characters that one token stands for."""
        return max(map(len, token_texts(self._metadata)), default=0)

    @cached_property
    def is_readable(self) -> bool:
        """Whether ids can be decoded. A model runs on ids even without a vocabulary that we can read."""
        try:
            return has_vocabulary(self._metadata) and self._tokenizer is not None
        except (NotImplementedError, ImportError):
            return False

    def check(self, *, chat: bool) -> None:
        """Raises now if the vocabulary, the template or a library is missing. Leaves the slow part to `encode`."""
        _ = self._tokenizer
        if chat:
            self._chat.check()

    def encode(self, text: str) -> list[int]:
        """A text's ids, with the start and end tokens that the file asks for. Special tokens in it become their ids."""
        tokenizer = self._tokenizer
        return tokenizer.encode(tokenizer.specials.split(check_text(text, "text"))) + tokenizer.end

    def encode_pair(self, context: str | list[int], continuation: str) -> tuple[list[int], list[int]]:
        """The ids of a context and of the text that follows it. A token that spans two texts is the continuation's."""
        tokenizer, continuation = self._tokenizer, check_text(continuation, "a continuation")
        text = check_text(context, "a context") if isinstance(context, str) else self.decode(context)
        alone, joined = (tokenizer.encode(tokenizer.specials.split(each)) for each in (text, text + continuation))
        shared = next((i for i, pair in enumerate(zip(alone, joined, strict=False)) if pair[0] != pair[1]), len(alone))
        if isinstance(context, str):
            return joined[:shared], joined[shared:]
        if shared < len(alone):
            raise ValueError(
                "a token spans a context of ids and its continuation, so give both as texts or both as ids"
            )
        return context, joined[shared:]

    def decode(self, tokens: Iterable[int]) -> str:
        """The ids' text, without the special tokens that `encode` adds. Invalid bytes become U+FFFD."""
        return b"".join(self._tokenizer.spell(tokens, may_be_whole=True)).decode(errors="replace")

    def detokenizer(self) -> Detokenizer:
        """A new incremental decoder, for one reply."""
        return Detokenizer(self._tokenizer)

    def chat_prompt(self, messages: Sequence[Mapping[str, Any]], *, thinking: bool | str | None = None) -> list[int]:
        """The ids that ask for the assistant's next turn. Special tokens in a message stay text."""
        return self._chat.prompt(messages, thinking)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._metadata)

    @cached_property
    def _chat(self) -> Chat:
        return Chat(self._metadata, self._tokenizer)
