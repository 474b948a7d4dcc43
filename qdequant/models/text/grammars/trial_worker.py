"""The process that tries whether a grammar compiles. `trial.py` has it started."""

import functools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

threading.stack_size(2**20)  # less than the threads have that compile the grammar again
_THREAD = ThreadPoolExecutor(1)


class _SpecialsOnly:
    """A vocabulary with all that a grammar can name."""

    bos_token_id = None

    def __init__(self, vocab_size: int, specials: tuple[tuple[str, int], ...]) -> None:
        self.tokens, self.eos_token_id = [b""] * (vocab_size + 1), vocab_size
        for text, token in specials:
            self.tokens[token] = b"\xff" + text.encode(errors="replace")


@functools.lru_cache(maxsize=4)
def _tokenizer(vocab_size: int, specials: tuple[tuple[str, int], ...]) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_SpecialsOnly(vocab_size, specials)))


def answer(request: dict[str, Any]) -> tuple[str, object]:
    """A refusal comes with the name of the part that is at fault, if one is, and the reason."""
    tokenizer = _tokenizer(request["vocab_size"], tuple(map(tuple, request["specials"])))
    limits = LLParserLimits(**request["limits"])

    def error_of(source: str) -> str:
        return _THREAD.submit(lambda: LLMatcher(tokenizer, source, log_level=0, limits=limits).get_error()).result()

    if not (error := error_of(request["source"])):
        return "compiled", None
    for part in json.loads(request["source"])["grammars"][1:]:
        if own := error_of(json.dumps({"grammars": [part]})):
            return "refused", (part["name"], own)
    return "refused", (None, error)
