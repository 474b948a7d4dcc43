"""Which steps may take 8 bits, and who may reuse the state that they leave."""

import pytest

from qdequant.models.engine.request import Call
from qdequant.models.engine.shapes import Int8Steps
from tests.engine.fakes import MAIN_KINDS, Rig, random_tokens, scoring_request

AUTO, NAMED = Int8Steps(200, include_scores=False), Int8Steps(200, include_scores=True)
PROMPT = random_tokens(300, 0)
main_kinds = pytest.mark.parametrize("kind", MAIN_KINDS)


def score(rig, tokens):
    (request,) = rig.add([scoring_request(tokens[:-1], tokens[-1:], Call())])
    rig.run()
    return request


@pytest.mark.parametrize(("lengths", "is_rounded"), [([199], False), ([200], True), ([120, 80], True)])
def test_a_steps_prefills_count_together(lengths, is_rounded):
    rig = Rig("full", int8=AUTO)
    rig.complete([random_tokens(length, length) for length in lengths], 3)
    assert rig.runner.int8_steps == [0] * is_rounded


@pytest.mark.parametrize(("steps", "is_rounded"), [(AUTO, False), (NAMED, True)])
def test_a_score_keeps_its_whole_step_exact_unless_int8_is_named(steps, is_rounded):
    rig = Rig("full", int8=steps)
    rig.submit([random_tokens(300, 1)])
    score(rig, PROMPT)
    assert rig.runner.int8_steps == [0] * is_rounded


@main_kinds
@pytest.mark.parametrize("steps", [AUTO, NAMED])
def test_a_score_takes_rounded_state_only_if_int8_is_named(kind, steps):
    rig = Rig(kind, int8=steps)
    rig.complete([PROMPT])
    rig.complete([longer := PROMPT + random_tokens(150, 1)])  # whose own step is exact
    assert (score(rig, [*longer, 1, 2]).num_cached_tokens > 0) == steps.include_scores


@main_kinds
@pytest.mark.parametrize("added", [0, 20])
def test_exact_state_is_kept_beside_rounded_state_or_in_its_place(kind, added):
    rig = Rig(kind, int8=AUTO)
    rig.complete([PROMPT + random_tokens(added, 1)])
    score(rig, [*PROMPT, 1])
    assert score(rig, [*PROMPT, 2, 3]).num_cached_tokens >= len(PROMPT) - 1
    (longer,) = rig.complete([PROMPT + random_tokens(250, 2)])
    assert longer.num_cached_tokens >= len(PROMPT) - 1
    assert score(rig, [*PROMPT, 4, 5]).num_cached_tokens >= len(PROMPT) - 1
    rig.check_nothing_is_held()


@main_kinds
def test_scores_share_their_prefix_beside_a_reply_to_it(kind):
    rig, prompt = Rig(kind, int8=AUTO), random_tokens(600, 0)
    rig.submit([prompt], 30)
    scores = rig.add([scoring_request([*prompt, last], [5], Call()) for last in (1, 2, 3)])
    rig.run()
    assert [request.num_cached_tokens for request in scores] == [0, 600, 600]
