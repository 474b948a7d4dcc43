"""What the suite asks of a model, and how its figures meet their targets. Nothing is timed."""

import numpy as np
import pytest

import qdequant
from benchmarks import shaped_models, targets, waits
from tests.models import samples


def test_no_two_prompts_share_a_prefix():
    assert len({tuple(shaped_models.fresh_prompt(4)) for _ in range(1000)}) == 1000


def test_a_turn_keeps_the_last_reply_or_leaves_the_last_prompt_before_its_end(monkeypatch):
    prompts = []
    monkeypatch.setattr(
        waits, "_reply", lambda model, prompt, count: (prompts.append(prompt) or len(prompts), [7] * count)
    )
    assert waits.turn_ms(None) == {"appended": 6, "rewritten": 7}
    first, appended, rewritten = prompts[:3]
    assert appended[: -waits.TURN] == first + [7] * waits.REPLY
    assert rewritten[: -waits.TURN] == appended[: -waits.REWRITTEN]


@pytest.mark.gpu
def test_the_gap_is_measured_while_the_prefill_runs(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    monkeypatch.setattr(waits, "fresh_prompt", lambda length: random.integers(96, size=length).tolist())
    with qdequant.Model(samples.write("llama", tmp_path / "m.gguf", metadata={"llama.context_length": 32768})) as model:
        assert all(0 < figure < np.inf for figure in waits.decoding_beside_a_prefill(model).values())


def test_each_wait_has_its_own_target():
    own = {"model": "llama-8b"}
    start = own | {"first token": 5.0, "chat's waits": 1.0, "first traffic": 2000.0, "second traffic": 3000.0}
    rows = targets.of_waits(
        [start | {"caches": "empty"}, start | {"caches": "full"}],
        [{"model": model, "appended": 40.0, "rewritten": 50.0} for model in ("llama-8b", "gemma3-12b", "llama-1b")],
        [own | {"tokens": tokens, "x llama.cpp": times} for tokens, times in ((8, 2.0), (9, 1.4))],
        [own | {"longest gap, ms": 50.0, "% of the prefill's speed alone": 80.0}],
        [own | {"sequences": 1, "x greedy": 0.95}],
    ).rows
    met = "yes yes no yes  no yes no yes  no yes  no  yes no  yes"
    assert [row["must met"] for row in rows] == met.split()
