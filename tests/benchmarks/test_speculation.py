"""What the suite counts as a cycle, which replies it refuses, and its targets. Nothing is timed."""

import dataclasses
from pathlib import Path

import gguf
import numpy as np
import pytest

from benchmarks import shaped_models, speculation_peer, speculation_rewrite, speculation_targets
from benchmarks.speculation_rewrite import COPIED, EXPECTED, SAME
from benchmarks.speculation_work import MTP_WORK, NGRAM_WORK, Timing, named_drafts
from qdequant import Completion
from tests.benchmarks.test_shaped_models import narrow
from tests.files.builders import write
from tests.files.llama_cpp import FOLDER, needs_llama_cpp

VOCAB_SIZE = 32768  # so large that a draft is hardly ever right by chance
Q8_0 = gguf.GGMLQuantizationType.Q8_0


def short(work, reply_tokens):
    sizes = {"prompt_tokens": 4, "first_reply_tokens": 2, "reply_tokens": reply_tokens, "runs": 1}
    return dataclasses.replace(work, sampling=work.sampling | {"seed": 0}, **sizes)


@pytest.fixture
def write_toy(tmp_path, monkeypatch):
    """Writes a shape with a few narrow layers."""
    values = np.random.default_rng(0).normal(0, 0.5, (512, 256)).astype(np.float32)
    (vectors,) = write(tmp_path / "vectors.gguf", {"values": (gguf.quants.quantize(values, Q8_0), Q8_0)})
    monkeypatch.setattr(shaped_models, "_SMALLEST_VOCABULARY", VOCAB_SIZE)
    monkeypatch.setattr(shaped_models, "_PROMPT_TOKENS", np.random.default_rng(0))

    def write_shape(name, layers):
        shape = narrow(name)._replace(mix="Q8_0", vocabulary=VOCAB_SIZE, context=1024)
        monkeypatch.setitem(shaped_models.SHAPES, "toy", shape)
        return shaped_models.write("toy", tmp_path / "toy.gguf", vectors, layers, has_vocabulary=True)

    return write_shape


def median_of(timings, drafts):
    runs = iter([Timing(99.0, 1, 1, 1), *timings])  # the first is neither checked nor counted
    return MTP_WORK.median(lambda length: next(runs), drafts)


def test_a_figure_is_of_the_median_run_and_an_accepted_draft_is_no_cycle():
    found = median_of([Timing(3.0, 100, 300, 0), Timing(1.0, 100, 294, 0), Timing(2.0, 102, 300, 2)], drafts=3)
    assert (found.cycle_ms, found.speed) == (20, 51)


@pytest.mark.parametrize(
    ("drafts", "drafted", "accepted", "message"),
    [
        (3, 0, 0, "100 cycles of 3 drafts must have 300 ± 18 in all, found 0"),
        (3, 281, 0, "found 281"),
        (3, 319, 0, "found 319"),
        (0, 1, 0, "must have 0 ± 0 in all, found 1"),
        (3, 291, 3, "at most 2 of 100 tokens may be accepted drafts, found 3"),
        (None, 9, 3, "at most 2 of 100"),
    ],
)
def test_one_run_with_other_drafts_gives_no_figure(drafts, drafted, accepted, message):
    good = Timing(1.0, 100, 100 * (drafts or 0), 0)
    with pytest.raises(RuntimeError, match=message):
        median_of([good, good, Timing(9.0, 100, drafted, accepted)], drafts)


@needs_llama_cpp
@pytest.mark.parametrize("name", ["qwen3.5-27b", "qwen3.5-35b-a3b"])
def test_llama_cpp_drafts_three_tokens_a_cycle_with_a_shaped_mtp_block(name, write_toy):
    work = short(MTP_WORK, reply_tokens=21)
    timing, _ = speculation_peer.time_cycles(Path(FOLDER), write_toy(name, layers=4), work)
    assert (timing.cycles, timing.drafted) == (20, 17 * 3 + 2 + 1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "work", "speculate", "drafts"),
    [
        ("llama-8b", NGRAM_WORK, None, 0),
        ("llama-8b", NGRAM_WORK, "ngram", 1),
        ("llama-8b", NGRAM_WORK, "ngram", 7),
        ("qwen3.5-27b", MTP_WORK, "mtp", 3),
        ("qwen3.5-35b-a3b", MTP_WORK, "mtp", 3),
    ],
)
def test_the_engine_makes_the_drafts_that_a_figure_claims(name, work, speculate, drafts, write_toy):
    work = short(work, reply_tokens=129)
    with work.load(write_toy(name, layers=4), speculate) as model, named_drafts(drafts):
        timing = work.time_cycles(model, drafts)
    assert timing.tokens == 128
    assert timing.drafted / timing.cycles == pytest.approx(drafts, rel=0.05)


def reply(text):
    return Completion(list(text.encode()), text, "stop", 0, 0, None, None)


@pytest.mark.parametrize(
    ("plain", "auto", "times"),
    [
        (EXPECTED, EXPECTED, 2.0),
        (EXPECTED, EXPECTED.replace("red", "blue"), None),
        (EXPECTED[:200] * 3, EXPECTED[:200] * 3, None),
    ],
    ids=["copy", "differs", "loops"],
)
def test_a_rewrite_counts_only_if_both_replies_are_the_same_copy(plain, auto, times):
    assert speculation_rewrite.compare(0.5, reply(plain), 0.25, reply(auto))["x None"] == times


def test_each_figure_has_its_own_target():
    def step(rows, of, over, model="llama-8b"):
        return {"model": model, "rows": rows, "of": of, "over one row": over, "x llama.cpp": 1.65}

    def cycle(model, times):
        return {"model": model, "over a plain step": 1.4, "x llama.cpp": times}

    one, several = "one sequence", "several sequences"
    rows = speculation_targets.of_speculation(
        [{"type": "IQ3_S", "% of floor": 55.0}],
        [{"x None": 1.9, SAME: 99.0, COPIED: 95.0}],
        [step(2, one, 1.0), step(4, one, 1.12), step(8, several, 1.12), step(8, several, 1.0, "llama-1b")],
        [cycle("qwen3.5-27b-iq3", None), cycle("qwen3.5-35b-a3b", 1.7)],
        [{"model": "llama-8b", "sequences": 64, "x None": 0.98}],
    ).rows
    met = "yes None  None yes  no yes no  no  yes no yes  yes"
    assert [str(row["must met"]) for row in rows] == met.split()
