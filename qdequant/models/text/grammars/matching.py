"""Follows a reply through a compiled grammar, and says which tokens may come next."""

import itertools
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from qdequant.extras import require
from qdequant.models.text.grammars.vocabulary import Vocabulary
from qdequant.sizes import ceil_div

PARSER_LIMITS = {"max_lexer_states": 50_000, "verbose_errors": False}
"""Where we depart from llguidance's own. A state takes up to 2 KB, and a verbose error would quote the reply."""
_MAX_ERROR_CHARACTERS = 500
_QUICK_SECONDS = 0.001
_UNWRITTEN = 0x5A3C96E1
"""The first word of a mask that llguidance did not get to. If a true one begins so, only some drafts are lost."""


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
    """Allows a stop token exactly where the grammar may end. It costs nothing until its first mask.

    The matcher takes drafts and is then rolled back. Two things of theirs outlast that:

    - llguidance keeps its latest mask, and gives it again at a place with the same lexer state and as many lexemes
      before it, even if those were others. So the mask before the drafts is always made once more.
    - An error is final, and drafts use up lexer states, so any later error may be theirs. Rolling back is an error too,
      in a grammar with `stop` or `max_tokens`. A new matcher then goes through the reply, and takes no drafts.
    """

    def __init__(self, grammar: Grammar, stop_tokens: Collection[int]) -> None:
        self._grammar, self._vocabulary, self._stop_tokens = grammar, grammar.vocabulary, stop_tokens
        self._stop_bits = [(each, each // 8, 1 << each % 8) for each in stop_tokens if each < grammar.vocabulary.size]
        self._matcher: Any = None
        self._reply: list[int] = []
        self._takes_drafts, self._has_taken_drafts = True, False
        self._mask_seconds = 0.0
        """Of the latest mask that was made alone."""

    @property
    def parallel_fill(self) -> Callable[..., list[list[memoryview] | ValueError | None]] | None:
        return GrammarConstraint._fill_in_parallel if self._grammar.has_steady_masks else None

    def mask_after(self, tokens: Sequence[int]) -> memoryview | None:
        """Goes on by those tokens. Gives a bit for each token that may follow, or None if the reply is complete."""
        self._reply += tokens
        self._consume(tokens)
        mask = self._compute_mask()
        if self._matcher.is_error() and self._has_taken_drafts:
            mask = self._start_over()
        if self._matcher.is_error():
            raise self._error()
        return self._with_stop_tokens(mask)

    def masks_after(self, tokens: Sequence[int], drafts: Sequence[int], seconds: float) -> list[memoryview] | None:
        """As `mask_after`, and then the mask after each draft, until they have taken those seconds."""
        if (first := self.mask_after(tokens)) is None:
            return None
        masks, num_taken = [first], 0
        for draft in self._usable(drafts):
            seconds -= self._mask_seconds
            if seconds < 0 or not masks[-1][draft // 8] >> draft % 8 & 1:
                break
            self._consume([draft])
            num_taken += 1
            mask = self._with_stop_tokens(self._compute_mask())
            if mask is None or self._matcher.is_error():
                break
            masks.append(mask)
        if num_taken:
            self._has_taken_drafts = True
            self._matcher.rollback(num_taken)
            self._matcher.compute_bitmask()  # in place of the one that llguidance keeps
        return masks

    @staticmethod
    def _fill_in_parallel(work: "_Work") -> list[list[memoryview] | ValueError | None]:
        """The constraints are of one vocabulary. It lets go of the GIL twice, with drafts or without."""
        vocabulary = work[0][0]._vocabulary
        drafted = {own: usable for own, _, drafts in work if drafts and (usable := own._usable(drafts))}
        for own, tokens, _ in work:
            own._reply += tokens
            own._consume(tokens if drafted else tokens[:-1])
        if not drafted and (last := [(own._matcher, tokens[-1]) for own, tokens, _ in work if tokens]):
            vocabulary.executor.consume_token_par(last)
        later = GrammarConstraint._fill_after_drafts(vocabulary, drafted) if drafted else {}
        # These come last, so that llguidance keeps no mask of a draft.
        firsts, rows = _new_masks(vocabulary, len(work)), [(own._matcher, row) for row, (own, _, _) in enumerate(work)]
        require("llguidance.numpy").fill_next_token_bitmask_par(vocabulary.executor, rows, firsts)
        return [
            own._result(first, later.get(own, ()), drafts)
            for (own, _, drafts), first in zip(work, _rows_of(firsts), strict=True)
        ]

    @staticmethod
    def _fill_after_drafts(
        vocabulary: Vocabulary, drafted: "Mapping[GrammarConstraint, list[int]]"
    ) -> "dict[GrammarConstraint, list[memoryview]]":
        """llguidance's masks after each constraint's drafts, as far as those fit. It rolls the matchers back itself."""
        bounds = [0, *itertools.accumulate(1 + len(drafts) for drafts in drafted.values())]
        masks = _new_masks(vocabulary, bounds[-1])
        masks[:, 0] = _UNWRITTEN
        work = [(own._matcher, start, drafts) for (own, drafts), start in zip(drafted.items(), bounds, strict=False)]
        require("llguidance.numpy").fill_next_token_bitmask_par_with_draft_tokens(vocabulary.executor, work, masks)
        rows, first_words, later = _rows_of(masks), masks[:, 0].tolist(), {}
        for own, (start, end) in zip(drafted, itertools.pairwise(bounds), strict=True):
            own._has_taken_drafts = True
            num_written = [*first_words[start:end], _UNWRITTEN].index(_UNWRITTEN, 1)
            later[own] = rows[start + 1 : start + num_written]
        return later

    def _result(
        self, first: memoryview, later: Sequence[memoryview], drafts: Sequence[int]
    ) -> list[memoryview] | ValueError | None:
        """A batch's answer from llguidance's masks. Starting over takes too long for a batch, so that gives no mask."""
        if self._matcher.is_error():
            return [] if self._has_taken_drafts else self._error()
        if (mask := self._with_stop_tokens(first)) is None:
            return None
        masks = [mask]
        for each in later:
            if (mask := self._with_stop_tokens(each, drafts[: len(masks)])) is None:
                break
            masks.append(mask)
        return masks

    def _usable(self, drafts: Sequence[int]) -> list[int]:
        """The drafts before the first that is a stop token, or no token at all."""
        usable = []
        for draft in drafts if self._takes_drafts else ():
            if draft in self._stop_tokens or not 0 <= draft < self._vocabulary.size:
                break
            usable.append(draft)
        return usable

    def _consume(self, tokens: Sequence[int]) -> None:
        """A token may take as long as its mask did, and llguidance lets go of the GIL only for two or more matchers."""
        self._matcher = self._matcher or self._grammar.new_matcher()
        for token in tokens:
            if self._mask_seconds > _QUICK_SECONDS:
                library = require("llguidance")
                idle = library.LLMatcher(self._vocabulary.tokenizer, "", log_level=0)
                library.LLExecutor(1).consume_token_par([(self._matcher, token), (idle, token)])
            else:
                self._matcher.consume_token(token)

    def _compute_mask(self) -> memoryview:
        start = time.thread_time()
        mask = memoryview(bytearray(self._matcher.compute_bitmask()))  # which lets go of the GIL
        self._mask_seconds = time.thread_time() - start
        return mask

    def _start_over(self) -> memoryview:
        """Gives the mask after the reply. The earlier ones are made too, so limits are met as if no draft had been."""
        self._matcher, self._takes_drafts, self._has_taken_drafts = self._grammar.new_matcher(), False, False
        for token in self._reply:
            self._compute_mask()
            self._consume([token])
        return self._compute_mask()

    def _with_stop_tokens(self, mask: memoryview, drafts: Sequence[int] = ()) -> memoryview | None:
        """Puts the request's stop tokens in the place of llguidance's end. None if nothing else may follow.

        The mask is for the token after `drafts`, which the matcher has not taken.
        """
        may_end = _take_bit(mask, self._vocabulary.end) and self._may_end_after(drafts)
        if may_end and mask.tobytes() == bytes(len(mask)):
            return None
        for token, byte, bit in self._stop_bits:
            if may_end:
                mask[byte] |= bit
            elif mask[byte] & bit and not self._is_named_last(token, drafts):
                mask[byte] ^= bit
        return mask[: self._vocabulary.mask_bytes]

    def _may_end_after(self, tokens: Sequence[int]) -> bool:
        if not tokens:
            return bool(self._matcher.is_accepting())
        return bool(self._matcher.validate_tokens([*tokens, self._vocabulary.end]) > len(tokens))

    def _is_named_last(self, token: int, drafts: Sequence[int]) -> bool:
        """Whether the grammar itself names the token as its last. A text's token would be missing from the reply."""
        return self._vocabulary.tokenizer.is_special_token(token) and self._may_end_after([*drafts, token])

    def _error(self) -> ValueError:
        return ValueError(f"the grammar cannot go on: {reason_of(self._matcher.get_error())}")


_Work = Sequence[tuple[GrammarConstraint, Sequence[int], Sequence[int]]]
"""Constraints, each with its new tokens and its drafts."""


def reason_of(error: str) -> str:
    """An error of llguidance, without its advice on options that we do not offer."""
    error = error.removesuffix("\n<non-verbose/>").replace("Unimplemented keys", "these keywords cannot be enforced")
    if "coerce_one_of" in error:
        return "oneOf can be enforced only where its choices plainly exclude each other; use anyOf"
    if error == "NoExtensionBias":
        return "no token of the model fits"
    return error[:_MAX_ERROR_CHARACTERS]


def _new_masks(vocabulary: Vocabulary, count: int) -> npt.NDArray[np.int32]:
    return np.empty((count, ceil_div(vocabulary.end + 1, 32)), np.int32)


def _rows_of(masks: npt.NDArray[np.int32]) -> list[memoryview]:
    data, size = masks.data.cast("B"), masks[0].nbytes
    return [data[start : start + size] for start in range(0, len(data), size)]


def _take_bit(mask: memoryview, token: int) -> bool:
    """Clears the token's bit, and says whether it was set."""
    if bit := mask[token // 8] & 1 << token % 8:
        mask[token // 8] ^= bit
    return bit != 0
