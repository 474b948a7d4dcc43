"""Any mix of calls, cancels and errors on a small engine: each request ends as it would alone, and nothing leaks."""

import itertools
import os

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from qdequant.models.engine.masks import MAX_WAITS
from qdequant.models.engine.request import Call, Status
from tests.engine.constraints import GrammarError, Rules
from tests.engine.fakes import (
    KINDS,
    VOCABULARY,
    Drafts,
    Rig,
    as_logprob,
    digests_alone,
    logits_request,
    random_tokens,
    sampling_request,
    scoring_request,
)
from tests.engine.faults import raising

EXAMPLES = int(os.environ.get("QDEQUANT_ENGINE_EXAMPLES", 8))
"""For each kind of layers."""
MAX_IDLE_STEPS = 2
"""One waits for the token that a preempted request has pending, and one for the followers of a preempted leader."""

PLACES = st.integers(0, 1000)
PIECES = st.builds(random_tokens, st.sampled_from([1, 2, 15, 31, 33, 64, 70, 127, 128, 200]), st.integers(0, 1))
PROMPTS = st.tuples(
    st.none() | PLACES,  # an earlier request to go on from
    st.sampled_from([0, 0, 1, 20, 64, 65, 150]),  # without so many of its tokens
    st.lists(PIECES, max_size=3),
)
STOPS = st.sampled_from([frozenset(), *(frozenset(range(VOCABULARY // share)) for share in (2, 20))])
DELAYS = [(0,), (0,), (1, 0, 0), (0, 3), (0, 0, 0, MAX_WAITS + 3), (MAX_WAITS + 3,)]
RULES = st.builds(
    Rules,
    st.sampled_from([0, 1, 2, 9, 1000]),
    st.sampled_from(["complete", "error", "nothing"]),
    st.sampled_from(DELAYS),
    st.booleans(),
)
DRAFTS = st.builds(Drafts, st.sampled_from([0, 1, 3, 8]), st.sampled_from(["ngram", "mtp", "draft"]), st.booleans())
ERRORS = st.sampled_from([MemoryError, KeyboardInterrupt])
FUNCTIONS = st.sampled_from(
    [
        "",
        "Engine.",
        "Masks.",
        "Scheduler.",
        "Prefix",
        "WaitingQueue.",
        "StateStore.",
        "KVCache.f",
        "Allocator.",
        "SharedPool.",
    ]
)


class Traffic(RuleBasedStateMachine):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.rig, self.requests, self.errors, self.cancelled = kind, None, [], [], set()

    @initialize(
        capacity=st.sampled_from([100, 256, 390, 640, 4000]),
        slots=st.sampled_from([1, 2, 3, 6]),
        snapshots=st.sampled_from([None, None, 0, 1, 2, 3]),
        rows=st.sampled_from([(4096, 512), (100, 50), (40, 3)]),
        drafts=st.none() | DRAFTS | DRAFTS,
    )
    def start(self, capacity, slots, snapshots, rows, drafts):
        sizes = {"max_rows": rows[0], "max_rows_beside_decodes": rows[1]}
        self.capacity, self.rig = capacity, Rig(self.kind, capacity, slots, snapshots, drafts=drafts, **sizes)
        self.max_rows = max(rows[0], slots + rows[1], 8 * slots if drafts else 0)

    def tokens_of(self, prompt):
        earlier, cut, pieces = prompt
        tokens = [] if earlier is None or not self.requests else self.pick(earlier).tokens.tolist()
        return [*tokens[: max(len(tokens) - cut, 0)], *itertools.chain(*pieces)][: self.capacity - 1] or [7]

    def pick(self, place):
        return self.requests[-1 - place % len(self.requests)]

    @rule(prompts=st.lists(PROMPTS, min_size=1, max_size=5), most=st.sampled_from([1, 2, 3, 10, 40, 140]), stop=STOPS)
    def generate(self, prompts, most, stop):
        self.submit(prompts, most, stop)

    @rule(
        prompts=st.lists(PROMPTS, min_size=1, max_size=3), most=st.sampled_from([1, 2, 10, 20]), stop=STOPS, rules=RULES
    )
    def constrain(self, prompts, most, stop, rules):
        self.submit(prompts, most, stop, rules)

    @rule(prompts=st.tuples(PROMPTS, PROMPTS), is_batched=st.booleans(), steps=st.integers(2, 4 + 2 * MAX_WAITS))
    def make_a_mask_late(self, prompts, is_batched, steps):
        """That takes two calls at the right time, which the other rules seldom bring about."""
        self.submit(prompts[:1], 20, ())
        self.submit(prompts[1:], 6, (), Rules(delays=(0, 0, MAX_WAITS + 3), is_batched=is_batched))
        self.rig.step(steps)

    def submit(self, prompts, most, stop, rules=None):
        call, seed = Call(), len(self.requests) % 2
        self.requests += self.rig.add(
            [
                sampling_request(tokens, min(most, self.capacity - len(tokens)), call, index % 3, stop, seed, rules)
                for index, tokens in enumerate(map(self.tokens_of, prompts))
            ]
        )

    @rule(prompts=st.lists(PROMPTS, min_size=1, max_size=3), scored=st.sampled_from([1, 2, 70]))
    def score(self, prompts, scored):
        call, texts = Call(), [[*self.tokens_of(prompt), 5] for prompt in prompts]
        cuts = [max(len(tokens) - scored, 1) for tokens in texts]
        self.requests += self.rig.add(
            [scoring_request(tokens[:cut], tokens[cut:], call) for tokens, cut in zip(texts, cuts, strict=True)]
        )

    @rule(prompt=PROMPTS)
    def logits(self, prompt):
        self.requests += self.rig.add([logits_request(self.tokens_of(prompt), Call())])

    @precondition(lambda self: self.rig.engine.has_work)
    @rule(count=st.sampled_from([1, 1, 2, 3, 8, 30]))
    def step(self, count):
        self.rig.step(count, may_end_half_way=True)

    @precondition(lambda self: self.requests)
    @rule(place=PLACES, is_awaited=st.booleans(), steps=st.integers(0, 2))
    def suspend_or_resume(self, place, is_awaited, steps):
        self.pick(place).call.is_awaited = is_awaited
        self.rig.step(steps)

    @precondition(lambda self: self.rig.engine.has_work)
    @rule(place=PLACES, steps=st.integers(0, 2))
    def cancel(self, place, steps):
        self.rig.step(steps, may_end_half_way=True)
        self.cancelled.add(request := self.pick(place))
        self.rig.engine.abort(request)
        assert request.status is Status.FINISHED
        assert request not in self.rig.engine._scheduler.running

    @precondition(lambda self: self.rig.engine.has_work)
    @rule(kind=ERRORS, function=FUNCTIONS, line=st.integers(0, 60) | PLACES, cancels=st.none() | PLACES)
    def fail(self, kind, function, line, cancels):
        """At that line among those of the functions whose names begin so, in a cancel or the next few steps."""
        self.errors.append(error := kind())
        lines = itertools.count()
        request = None if cancels is None else self.pick(cancels)
        with raising(error, lambda frame: frame.f_code.co_qualname.startswith(function) and next(lines) == line):
            if request:
                self.cancelled.add(request)
                self.rig.engine.abort(request)
            self.rig.step(4)

    @precondition(lambda self: self.rig.engine.has_work)
    @rule()
    def drain(self):
        """Even with a preemption in each step, the oldest request gains a row in every second one.

        No step is idle for long, unless a mask is being made.
        """
        rig, idle = self.rig, 0
        steps_per_row = 2 + (MAX_WAITS + 5 if rig.engine._masks.requests else 0)
        for _ in range(sum(steps_per_row * (request.end + 2) for request in rig.engine._requests) + 2):
            if not rig.engine.has_work:
                return
            before, was_busy = (len(rig.steps), len(rig.threads.sizes)), rig.threads.is_busy
            rig.step()
            has_moved = (len(rig.steps), len(rig.threads.sizes)) != before
            idle = 0 if has_moved or was_busy or rig.threads.is_busy else idle + 1
            assert idle <= MAX_IDLE_STEPS
        assert not rig.engine.has_work

    def teardown(self):
        if self.rig:
            self.drain()
            for request in self.requests:
                self.check(request)
            assert max(map(sum, self.rig.steps), default=0) <= self.max_rows
            self.rig.check_nothing_is_held()

    def check(self, request):
        outputs = self.rig.outputs[request]
        if len(outputs) > 1 and outputs[-2].is_last:  # an error just as it ended, which no listener hears of
            assert outputs.pop().error in self.errors
        assert [output.is_last for output in outputs] == [False] * (len(outputs) - 1) + [True]
        last = outputs[-1]
        found, alone = self.found_and_alone(request)
        rules, most = self.rig.rules[request], request.end - request.first_output_row
        ending = rules.ending if rules and len(alone) == rules.length < most else None
        if last.error and last.error not in self.errors:
            if type(last.error) is not {"error": GrammarError, "nothing": ValueError}.get(ending):
                raise last.error
            assert found == alone
        elif last.error or last.finish_reason == "cancelled":
            assert last.error or request in self.cancelled
            assert found == alone[: len(found)]
        else:
            assert found == alone
            assert ending in (None, "complete")
            assert last.finish_reason == ("length" if len(alone) == most else "stop")
        assert (request.num_cached_tokens or 0) <= (request.first_output_row if self.rig.state.num_snapshots else 0)

    def found_and_alone(self, request):
        if request.samples:
            return self.rig.reply(request), self.rig.reply_alone(request)
        digests = digests_alone(self.rig.layers, request.tokens, request.first_output_row)
        if request.logits is not None:
            return request.logits[: request.num_outputs].tolist(), digests
        found = [(output.token, output.logprob) for output in self.rig.outputs[request] if output.token is not None]
        return found, list(zip(request.targets, map(as_logprob, digests), strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_every_request_ends_as_it_would_alone(kind):
    examples = settings(max_examples=EXAMPLES, stateful_step_count=25)
    run_state_machine_as_test(lambda: Traffic(kind), settings=examples)
