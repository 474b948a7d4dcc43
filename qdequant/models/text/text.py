"""What a model does with text."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, cast

from qdequant.models.text.chat import Chat
from qdequant.models.text.chat_formats import TEMPLATE_KEY, template_source
from qdequant.models.text.detokenizer import Detokenizer
from qdequant.models.text.grammars import Grammars
from qdequant.models.text.keys import has_vocabulary, token_texts
from qdequant.models.text.stops import stop_tokens
from qdequant.models.text.tokenizer import Tokenizer, check_text

_SLICE = 2**16
"""The characters that an estimate encodes at a time."""


class Text:
    """A file's tokenizer and chat template, for any thread. Nothing is read from `metadata` until it is needed."""

    def __init__(self, metadata: Mapping[str, Any], chat_template: str | None = None) -> None:
        if chat_template is not None:
            if not check_text(chat_template, "chat_template").strip():
                raise ValueError("chat_template must be a template's text or None, found an empty text")
            metadata = ChainMap({TEMPLATE_KEY: chat_template}, cast(dict[str, Any], metadata))
        self._metadata = metadata

    def grammars(self, vocab_size: int) -> Grammars:
        """A new compiler of grammars, for a model with so many logits."""
        return Grammars(self._metadata, vocab_size)

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        return stop_tokens(self._metadata)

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
            self.chat.check()

    def encode(self, text: str, *, add_special: bool = True, parse_special: bool = True) -> list[int]:
        """A text's ids, with the start and end tokens that the file asks for. Special tokens in it become their ids."""
        tokenizer, text = self._tokenizer, check_text(text, "text")
        parts = tokenizer.specials.split(text) if parse_special or not text else [text]
        return tokenizer.encode(parts) + tokenizer.end if add_special else tokenizer.encode_bare(parts)

    def estimate_excess(self, parts: Sequence[str | int], most_tokens: int) -> int | None:
        """About how many tokens a long text has, if its beginning alone has twice too many. Otherwise None."""
        texts = [part for part in parts if isinstance(part, str)]
        num_characters, num_read, num_tokens = sum(map(len, texts)), 0, 0
        if num_characters < 8 * most_tokens + _SLICE:  # so few prompts that fit are encoded twice
            return None
        for piece in (text[start : start + _SLICE] for text in texts for start in range(0, len(text), _SLICE)):
            num_read, num_tokens = num_read + len(piece), num_tokens + len(self.encode(piece, add_special=False))
            if num_tokens > 2 * most_tokens:
                return num_tokens * num_characters // num_read
        return None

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

    def token_bytes(self, token: int) -> bytes:
        return b"".join(self._tokenizer.spell([token], may_be_whole=False))

    def detokenizer(self) -> Detokenizer:
        """A new incremental decoder, for one reply."""
        return Detokenizer(self._tokenizer)

    def chat_prompt(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> list[int]:
        """The ids that ask for the assistant's next turn. Special tokens in a message stay text."""
        return self.chat.prompt(messages, **options).ids

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._metadata)

    @cached_property
    def chat(self) -> Chat:
        return Chat(self._metadata, self._tokenizer)
