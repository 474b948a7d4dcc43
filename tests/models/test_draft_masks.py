"""The masks after drafts must be those of a matcher that has only ever been given the reply."""

import contextlib
import math
import random
from collections import Counter
from unittest import mock

import llguidance
import pytest

from qdequant.models.engine.mask_threads import MaskBatch, MaskJob
from qdequant.models.text.grammars import matching
from tests.engine.constraints import tokens_of
from tests.models.families import SYNTAXES, format_of
from tests.models.grammars import END, speaker
from tests.models.test_reply_grammar import ANSWER, ONE_CALL, REASONING, STRICT, compiled, text_and_grammars
from tests.models.test_schemas import INTEGER, closed

SHORT = {"type": "string", "maxLength": 3}
SCHEMAS = [
    closed(a=SHORT, b={"type": "array", "items": {"enum": [1, -2, None]}, "maxItems": 3}, c=INTEGER),
    {"anyOf": [closed(a=SHORT, x=INTEGER), closed(b=SHORT, y={"type": "boolean"})]},
    {"type": "array", "items": {"anyOf": [{"$ref": "#"}, {"enum": [1, 12]}]}, "maxItems": 2},
    {"type": "integer", "maximum": 5000},
]
TWINS = 'start: "a" X "1" | "b" X "2"\nX: /x+/'
"""After "ax" and after "bx" the lexer's state is the same, and so is the number of lexemes."""
GRAMMARS = [
    TWINS,
    'start: ("(" start ")" | /[a-c]+/)+\n%ignore " "',
    'start: "a"+ <think> /[xy]*/ </s>',
    'start: <[*]> "a" <[^5]> "b"?',
    'start: head "!"\nhead[suffix="b"]: /[ab]*/',
    'root ::= "[" (root | [0-9]+ ",")* "]"',
    'root ::= [a-c]+ "c" root?',
]
WITHOUT_ROLLBACK = ['start: head "!"+\nhead[stop="b"]: /[ab]*/', 'start: head "!"+\nhead[max_tokens=3]: /[ab]*/']


def alone(work):
    return [constraint.masks_after(tokens, drafts, math.inf) for constraint, tokens, drafts in work]


def together(work):
    jobs = [MaskJob(*each, math.inf) for each in work]
    MaskBatch(matching.GrammarConstraint._fill_in_parallel, jobs).run()
    for job in jobs:
        if isinstance(job.result, BaseException):
            raise job.result
    return [job.result for job in jobs]


each_way = pytest.mark.parametrize("make", [alone, together])


class Walk:
    """A reply with random drafts, of which it accepts some. It follows `script` for as long as that lasts."""

    def __init__(self, grammar, seed, script=()):
        self.grammar, self.random, self.script = grammar, random.Random(seed), list(script)
        self.constraint, self.reply, self.new_tokens = grammar.constraint({END}), [], []
        self.endings = Counter()

    def next_work(self):
        """Also finds the masks to expect, and why they end."""
        fresh, count = self.grammar.constraint({END}), self.random.randrange(8)
        mask, self.expected, self.drafts, ending = fresh.mask_after(self.reply), [], [], "complete"
        while mask is not None:
            self.expected.append(bytes(mask))
            if len(self.drafts) == count:
                ending = "all fit"
                break
            is_wild = self.random.random() < 0.1
            wild = self.random.choice([END, -1, self.grammar.vocabulary.size, self.random.randrange(300)])
            self.drafts.append(draft := wild if is_wild else self.pick(mask, self.reply + self.drafts, 0.8))
            if draft == END or draft not in tokens_of(mask):
                ending = "stop" if draft == END else "illegal"
                break
            mask = fresh.mask_after([draft])
        self.endings[ending] += bool(self.drafts)
        junk = self.random.choices(range(300), k=count - len(self.drafts))
        return self.constraint, self.new_tokens, self.drafts + junk

    def pick(self, mask, before, loyalty):
        if len(before) < len(self.script) and before == self.script[: len(before)] and self.random.random() < loyalty:
            return self.script[len(before)]
        allowed = tokens_of(mask)
        return self.random.choice(allowed[: self.random.choice([3, 20, len(allowed)])])  # punctuation comes early

    def go_on(self, masks):
        """Says whether the reply does."""
        num_accepted = self.random.randrange(len(masks))
        while self.script and not self.is_on_script(self.reply + self.drafts[:num_accepted]):
            num_accepted -= 1
        accepted = self.drafts[:num_accepted]
        self.new_tokens = [*accepted, self.pick(masks[num_accepted], self.reply + accepted, 1)]
        self.reply += self.new_tokens
        return self.reply[-1] != END and len(self.reply) < len(self.script) + 30

    def is_on_script(self, tokens):
        return tokens[: len(self.script)] == self.script[: len(tokens)]


def check_walks(make, walks, may_end_early=False):
    """Gives how often the masks ended for each reason."""
    running = walks
    while running:
        results = make([walk.next_work() for walk in running])
        for walk, masks in zip(running, results, strict=True):
            expected = walk.expected[: len(masks)] if masks and may_end_early else walk.expected
            assert masks == (expected or None), (walk.reply, walk.drafts)
        running = [walk for walk, masks in zip(running, results, strict=True) if masks and walk.go_on(masks)]
    return sum((walk.endings for walk in walks), Counter())


@each_way
def test_walks_through_schemas_and_grammars(make):
    grammars = [*map(speaker().schema, SCHEMAS), *map(speaker().grammar, GRAMMARS)]
    endings = check_walks(make, [Walk(grammar, seed) for seed, grammar in enumerate(grammars * 3)])
    assert set(endings) == {"all fit", "complete", "illegal", "stop"}


@each_way
@pytest.mark.parametrize("family", SYNTAXES)
def test_walks_through_reasoning_and_calls(family, make):
    script = text_and_grammars(family)[0].encode(REASONING[family] + ONE_CALL[family])
    free = compiled(family, format_of(family, STRICT))
    fixed = compiled(family, format_of(family, STRICT[:1], has_fixed_answer=True), ANSWER)
    endings = check_walks(make, [Walk(free, 0, script), Walk(fixed, 1, script), Walk(fixed, 2, script[:12])])
    assert endings["all fit"] > 10


@each_way
def test_walks_through_grammars_that_cannot_roll_back(make):
    grammars = list(map(speaker().grammar, WITHOUT_ROLLBACK))
    check_walks(make, [Walk(grammar, seed) for seed, grammar in enumerate(grammars * 4)], may_end_early=True)


def masks_of(make, constraint, text, drafts=""):
    """Only the tokens of one character are used, and shown."""
    (masks,) = make([(constraint, speaker().ids(*text), speaker().ids(*drafts))])
    texts = speaker().texts
    return [{texts[token] for token in tokens_of(mask) if len(texts[token]) == 1} for mask in masks]


@each_way
def test_the_mask_after_a_draft_is_not_given_again_for_a_place_like_it(make):
    constraint = speaker().grammar(TWINS).constraint({END})
    assert masks_of(make, constraint, "", "ax")[2] == {"x", "1"}
    assert masks_of(make, constraint, "bx") == [{"x", "2"}]


@each_way
@pytest.mark.parametrize("text", WITHOUT_ROLLBACK)
def test_a_grammar_that_cannot_roll_back_is_compiled_again_only_once(text, make):
    constraint = (grammar := speaker().grammar(text)).constraint({END})
    with mock.patch.object(grammar, "new_matcher", wraps=grammar.new_matcher) as new_matcher:
        counts = [len(masks_of(make, constraint, tokens, "a")) for tokens in ("", "a", "a")]
    assert (counts[1:], new_matcher.call_count) == ([1, 1], 2)


@each_way
def test_a_draft_that_leads_nowhere_ends_nothing(make):
    constraint = speaker().grammar('start: "1" ("2" | "3" NEVER) "4"\nNEVER: /\\x{10FFFF}/ & "b"').constraint({END})
    assert masks_of(make, constraint, "1", "34") == [{"2", "3"}]
    assert masks_of(make, constraint, "2") == [{"4"}]


@each_way
def test_a_draft_past_the_parsers_limit_ends_nothing_until_it_is_in_the_reply(make, monkeypatch):
    monkeypatch.setitem(matching.PARSER_LIMITS, "max_items_in_row", 12)
    grammar = speaker().grammar('start: "0" (a | "2"+)\na: a a | "1"')
    constraint, other = grammar.constraint({END}), grammar.constraint({END})
    for each in constraint, other:
        assert len(masks_of(make, each, "0", "1" * 7)) < 8
    assert masks_of(make, constraint, "2") == [{"2"}]
    with pytest.raises(ValueError, match="the grammar cannot go on"):
        masks_of(make, other, "1" * 7)


@each_way
def test_lexer_states_that_drafts_use_up_do_not_shorten_a_reply(make, monkeypatch):
    monkeypatch.setitem(matching.PARSER_LIMITS, "max_lexer_states", 150)
    grammar = speaker().grammar("start: /(1|00){0,400}(2[3-9]{0,400})?/")

    def length(drafts):
        constraint, count = grammar.constraint({END}), 0
        with contextlib.suppress(ValueError):
            while masks_of(make, constraint, "1", drafts):
                count += 1
        return count

    assert 20 < length("") == length("2333333") < 150


def test_slow_masks_stop_after_the_first(monkeypatch):
    ticks = iter(range(1000))
    monkeypatch.setattr(matching.time, "thread_time", lambda: next(ticks))
    grammar, drafts = speaker().grammar(TWINS), speaker().ids(*"axxxxxx")
    counts = [len(grammar.constraint({END}).masks_after([], drafts, seconds)) for seconds in (0.5, 2.5, math.inf)]
    assert counts == [1, 3, 8]


@pytest.mark.parametrize("drafts", ["", '"a":1'])
def test_a_batch_lets_go_of_the_gil_twice(drafts, monkeypatch):
    grammar = speaker().schema(closed(a=INTEGER))
    executor = mock.Mock(wraps=llguidance.LLExecutor(1))
    monkeypatch.setattr(grammar.vocabulary, "executor", executor)
    results = together([(grammar.constraint({END}), speaker().ids("{"), speaker().ids(*drafts[:n])) for n in range(6)])
    assert [len(masks) for masks in results] == [1 + len(drafts[:n]) for n in range(6)]
    assert len(executor.method_calls) == 2
