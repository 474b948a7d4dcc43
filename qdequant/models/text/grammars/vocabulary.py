"""A file's tokens as llguidance takes them."""

import os
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NoReturn

from qdequant.extras import require
from qdequant.models.text.chat_formats import template_source
from qdequant.models.text.keys import MARKER, token_texts
from qdequant.models.text.specials import Specials
from qdequant.models.text.tokenizer import Tokenizer
from qdequant.sizes import ceil_div

_SPECIAL = b"\xff"
"""llguidance knows a special token by this first byte, which no UTF-8 has."""
_EXECUTOR_THREADS = 8


class Vocabulary:
    """llguidance gets one token more than the model has, `end`, which stands for each request's own stop tokens."""

    def __init__(self, metadata: Mapping[str, Any], vocab_size: int) -> None:
        library, tokenizer = require("llguidance"), Tokenizer(metadata)
        self.size = self.end = vocab_size
        self.mask_bytes = 4 * ceil_div(vocab_size, 32)
        """Of a mask for the engine, which has whole words and no bit for `end`."""
        self.special_ids = {
            text: token for text, token in _special_ids(tokenizer.specials, metadata).items() if token < vocab_size
        }
        """The tokens that no text matches, by their spelling. A grammar has to name them."""
        spelled = tokenizer.spell(range(min(len(token_texts(metadata)), vocab_size)), may_be_whole=False)
        tokens = [b"" if _SPECIAL in own else own for own in spelled]  # an empty token is never allowed
        tokens += [b""] * (vocab_size + 1 - len(tokens))
        for text, token in self.special_ids.items():
            tokens[token] = _SPECIAL + text.encode(errors="replace")
        self.tokenizer = library.LLTokenizer(library.TokenizerWrapper(_Tokens(tokens)))

    def split(self, text: str) -> list[str | int]:
        """The ids of the special tokens, and the texts between them."""
        return [self.special_ids.get(part, part) for part in self._special_texts.split(text) if part]

    @cached_property
    def executor(self) -> Any:
        """llguidance's threads for the masks of a step."""
        return require("llguidance").LLExecutor(min(os.cpu_count() or 1, _EXECUTOR_THREADS))

    @cached_property
    def _special_texts(self) -> re.Pattern[str]:
        return re.compile(f"({'|'.join(map(re.escape, self.special_ids)) or '(?!)'})")


class _Tokens:
    """What `llguidance.TokenizerWrapper` wraps."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes]) -> None:
        self.tokens, self.eos_token_id = tokens, len(tokens) - 1

    def __call__(self, text: bytes) -> NoReturn:
        raise NotImplementedError("no grammar of ours has llguidance choose the tokens of a text")


def _special_ids(specials: Specials, metadata: Mapping[str, Any]) -> dict[str, int]:
    """The control tokens and the tags, longest first. Gemma's tags are HTML's, which it writes inside any text."""
    tags = set(filter(MARKER.fullmatch, specials.ids))
    if "<table>" in tags:
        tags &= set(MARKER.findall(template_source(metadata)))
    return {text: token for text, token in specials.ids.items() if text in tags or text in specials.controls}
