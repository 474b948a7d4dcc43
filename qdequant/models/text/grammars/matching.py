"""Follows a reply through a compiled grammar, and says which tokens may come next."""

import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from qdequant.models.text.extra import require
from qdequant.models.text.grammars.vocabulary import Vocabulary
from qdequant.sizes import ceil_div

PARSER_LIMITS = {"max_lexer_states": 50_000, "verbose_errors": False}
"""Where we depart from llguidance's own. A state takes up to 2 KB, and a verbose error would quote the reply."""
_MAX_ERROR_CHARACTERS = 500
_QUICK_SECONDS = 0.001


class Grammar:
    """A grammar that is known to compile. Any number of replies may follow it at once.

    Its masks are steady if no user wrote its rules: those may be so ambiguous that one mask takes 100 ms.
    """

    def __init__(self, vocabulary: Vocabulary, source: str, has_steady_masks: bool) -> None:
        self.vocabulary, self._source, self.has_steady_masks = vocabulary, source, has_steady_masks

    def constraint(self, stop_tokens: Collection[int]) -> "GrammarConstraint":
        """The engine's `Constraint` for one reply."""
        return GrammarConstraint(self, stop_tokens)

    def new_matcher(self) -> Any:
        """Compiles again, in a few milliseconds as a rule. Copies of one matcher would share a lock and its errors."""
        library = require("llguidance")
        limits = library.LLParserLimits(**PARSER_LIMITS)
        return library.LLMatcher(self.vocabulary.tokenizer, self._source, log_level=0, limits=limits)


class GrammarConstraint:
    """Allows a stop token exactly where the grammar may end. It costs nothing until its first mask."""

    def __init__(self, grammar: Grammar, stop_tokens: Collection[int]) -> None:
        self._grammar, self._vocabulary, self._matcher = grammar, grammar.vocabulary, None
        self._stop_tokens, self._was_slow = stop_tokens, False

    @property
    def parallel_fill(self) -> Callable[..., list[memoryview | ValueError | None]] | None:
        return GrammarConstraint._fill_in_parallel if self._grammar.has_steady_masks else None

    def mask_after(self, tokens: Sequence[int]) -> memoryview | None:
        """Goes on by those tokens. Gives a bit for each token that may follow, or None if the reply is complete."""
        matcher = self._advance(tokens)
        start = time.thread_time()
        mask = memoryview(bytearray(matcher.compute_bitmask()))  # which lets go of the GIL
        self._was_slow = time.thread_time() - start > _QUICK_SECONDS
        if isinstance(result := self._finish(matcher, mask), ValueError):
            raise result
        return result

    @staticmethod
    def _fill_in_parallel(
        work: Sequence[tuple["GrammarConstraint", Sequence[int]]],
    ) -> list[memoryview | ValueError | None]:
        """The constraints are of one vocabulary."""
        vocabulary, matchers = work[0][0]._vocabulary, [own._advance(tokens[:-1]) for own, tokens in work]
        if last := [(matcher, tokens[-1]) for matcher, (_, tokens) in zip(matchers, work, strict=True) if tokens]:
            vocabulary.executor.consume_token_par(last)
        masks = np.empty((len(work), ceil_div(vocabulary.end + 1, 32)), np.int32)
        rows = [(matcher, row) for row, matcher in enumerate(matchers)]
        require("llguidance.numpy").fill_next_token_bitmask_par(vocabulary.executor, rows, masks)
        return [own._finish(matchers[row], masks[row].data.cast("B")) for row, (own, _) in enumerate(work)]

    def _finish(self, matcher: Any, mask: memoryview) -> memoryview | ValueError | None:
        """Puts the request's stop tokens in the place of llguidance's end."""
        if matcher.is_error():
            return ValueError(f"the grammar cannot go on: {reason_of(matcher.get_error())}")
        may_end = _take_bit(mask, self._vocabulary.end) and matcher.is_accepting()
        if may_end and mask.tobytes() == bytes(len(mask)):
            return None
        for token in self._stop_tokens:
            if token < self._vocabulary.size and (may_end or (_take_bit(mask, token) and self._ends(matcher, token))):
                mask[token // 8] |= 1 << token % 8
        return mask[: 4 * ceil_div(self._vocabulary.size, 32)]

    def _advance(self, tokens: Sequence[int]) -> Any:
        """A token may take as long as its mask did, and llguidance lets go of the GIL only for two or more matchers."""
        matcher = self._matcher = self._matcher or self._grammar.new_matcher()
        for token in tokens:
            if self._was_slow:
                library = require("llguidance")
                idle = library.LLMatcher(self._vocabulary.tokenizer, "", log_level=0)
                library.LLExecutor(1).consume_token_par([(matcher, token), (idle, token)])
            else:
                matcher.consume_token(token)
        return matcher

    def _ends(self, matcher: Any, token: int) -> bool:
        """Whether the grammar itself names the token as its last. A text's token would be missing from the reply."""
        is_special: bool = self._vocabulary.tokenizer.is_special_token(token)
        return is_special and matcher.validate_tokens([token, self._vocabulary.end]) == 2


def reason_of(error: str) -> str:
    """An error of llguidance, without its advice on options that we do not offer."""
    error = error.removesuffix("\n<non-verbose/>").replace("Unimplemented keys", "these keywords cannot be enforced")
    if "coerce_one_of" in error:
        return "oneOf can be enforced only where its choices plainly exclude each other; use anyOf"
    if error == "NoExtensionBias":
        return "no token of the model fits"
    return error[:_MAX_ERROR_CHARACTERS]


def _take_bit(mask: memoryview, token: int) -> bool:
    """Clears the token's bit, and says whether it was set."""
    bit = mask[token // 8] & 1 << token % 8
    mask[token // 8] ^= bit
    return bool(bit)
