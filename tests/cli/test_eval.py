"""`qdequant eval`, against what llama-perplexity printed for the same files."""

import json
import re
from unittest import mock

import numpy as np
import pytest

from qdequant.cli import evaluate
from qdequant.models.layerwise.settings import Settings
from tests.models import adapters, samples, vocabularies
from tests.scoring.recorded import CONTEXT, SCORED_CHUNKS, recorded, write_model, write_pair

BRIEFLY = "--context", 8, "--chunks", 1
TOKENS = vocabularies.vocabulary("llama2")["tokenizer.ggml.tokens"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp("eval"))


@pytest.fixture
def score(run, files):
    model, _, text = files
    return lambda *flags: run("eval", model, "--text", text, *flags)


def test_the_figures_are_llama_perplexitys(score, files):
    status, out, err = score("--base", files[1], "--context", CONTEXT, "--chunks", SCORED_CHUNKS, "--json")
    assert (status, err) == (0, "")
    expected = recorded()["beside the base"] | {"tokens": 102, "chunks": SCORED_CHUNKS, "context": CONTEXT}
    assert (found := json.loads(out)) == pytest.approx(expected, 3e-3)
    assert [found["perplexity"], found["perplexity_error"]] == pytest.approx(recorded()["alone"], 1e-3)


def test_without_a_base_there_is_only_a_perplexity(score):
    found = json.loads(score(*BRIEFLY, "--json").out)
    assert (found["kl"], found["same_top"]) == (None, None)
    line = f"perplexity  {found['perplexity']:.4f}  ± {found['perplexity_error']:.4f}"
    assert score(*BRIEFLY) == (0, f"{line}\n\n3 tokens scored, in 1 chunk of 8\n", "")


def test_by_default_a_file_is_as_exact_as_a_base(score, files):
    status, out, _ = score("--base", files[0], *BRIEFLY)
    assert status == 0
    assert re.findall(r"^(.*KL|same top token) +(\S+)", out, re.MULTILINE) == [
        *[(name, "0") for name in ("mean KL", "median KL", "99th percentile of KL")],
        ("same top token", "100.00%"),
    ]


def test_an_adapter_applies_to_the_model_and_not_to_the_base(run, files, tmp_path):
    _, original, text = files
    rest, adapter = adapters.split(original, tmp_path, scale=0.5)
    flags = "--text", text, *BRIEFLY, "--json", "--adapter"
    assert json.loads(run("eval", rest, "--base", original, *flags, f"{adapter}:0.5").out)["kl"] < 1e-4
    adapters.write(adapter, "llama", {"blk.0.attn_v.weight": (np.ones((64, 1)), np.ones((1, 64)))})
    run("eval", rest, *flags, f"{adapter}:1e6").assert_failed(f"with the adapter {adapter} must be finite")
    run("eval", rest, *flags, original).assert_failed("must be an adapter")


def test_the_flags_reach_the_model_but_not_the_base_and_a_warning_takes_one_line(score, files):
    with (
        mock.patch.object(evaluate, "LayerwiseModel", wraps=evaluate.LayerwiseModel) as models,
        mock.patch.object(evaluate, "Evaluation", side_effect=KeyboardInterrupt),
    ):
        status, _, err = score("--base", files[1], *BRIEFLY, "--k-bits", 4, "--v-bits", 8, "--prompt-precision", "int8")
    assert [call.args[3] for call in models.call_args_list] == [Settings(4, 8, "int8"), Settings(16, 16, "float16")]
    assert status == 130
    assert re.fullmatch("qdequant: warning: the cache reads .*\nqdequant: warning: prompt precision .*\n", err)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"metadata": {"tokenizer.ggml.tokens": [*TOKENS[:300], "odd", *TOKENS[301:]]}},
            "token 300 is '@', found 'odd'",
        ),
        ({"metadata": {"tokenizer.ggml.model": "none"}}, "found none in"),
        (
            {"tensors": {"token_embd.weight": np.ones((len(TOKENS) + 1, 64), np.float32), "output.weight": None}},
            f"which has {len(TOKENS)} tokens, found {len(TOKENS) + 1}",
        ),
    ],
    ids=["a token", "no vocabulary", "more logits"],
)
def test_a_base_with_another_vocabulary_is_refused(score, tmp_path, changes, cause):
    (result := score("--base", write_model(tmp_path / "other.gguf", **changes), *BRIEFLY)).assert_failed(cause)
    assert "other.gguf must have the vocabulary of" in result.err


def test_bad_input_gives_one_line(run, score, files, tmp_path):
    score().assert_failed("must have at least 1024 tokens for a context of 512, found")
    score("--context", 513).assert_failed("the context must be at most the 512 tokens of")
    score("--text", tmp_path / "absent.txt").assert_failed("absent.txt: No such file or directory")
    score("--text", files[0]).assert_failed("must be text, found a zero byte in line 1")
    run("eval", samples.write("llama", tmp_path / "ids.gguf"), "--text", files[2]).assert_failed("has no vocabulary")


@pytest.mark.parametrize("flags", ["--context 4", "--chunks 0", "--k-bits 9", "--prompt-precision fp8"])
def test_bad_usage(score, flags):
    assert score(*flags.split())[:2] == (2, "")
