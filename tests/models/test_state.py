"""What a model keeps of its sequences, through all its kernels: cached prefixes, and the cache's precision."""

import numpy as np
import pytest

from tests.models.bigram import log_softmax
from tests.models.samples import SAMPLES, TOKENS, VOCABULARY, recorded_logits
from tests.support import ON_GPU, to_host

KINDS = ["llama", "gemma3", "qwen35"]
"""Full attention, a window, and a recurrent state."""
ROUNDING = 0.04
"""Of a log-probability, where the cache has 8 bits or more. Under 8 bits, the latest 128 positions still have 8."""


def random_tokens(count, seed=0):
    return np.random.default_rng([count, seed]).integers(VOCABULARY, size=count).tolist()


def ask(model, prompt, max_tokens=1):
    return model.submit(prompt, max_tokens=max_tokens, logprobs=20).result()


def logprob_error(result, logits):
    """The largest error among a reply's log-probabilities, given the logits before each of its tokens."""
    rows = zip(result.top_logprobs, log_softmax(logits), strict=True)
    return max(abs(found - expected[token]) for top, expected in rows for token, found in top.items())


def cold_logits(model, prompt, result):
    return to_host(model.logits(prompt + result.tokens[:-1]))[len(prompt) - 1 :]


@pytest.mark.parametrize(
    ("name", "bits", "length", "cached"),
    [
        ("llama", 8, 24, 20),
        pytest.param("llama", 4, 24, 20, marks=pytest.mark.slow),
        ("gemma3", 16, 24, 20),
        ("qwen35", 16, 100, 32),
    ],
)
def test_a_prompt_that_leaves_a_cached_one_has_the_logprobs_of_llama_cpp(name, bits, length, cached, open_sample):
    """The recurrent state is one that the first prompt's only step kept on its way."""
    model = open_sample(name, k_bits=bits, v_bits=bits)
    ask(model, TOKENS[:cached] + random_tokens(length - cached))
    result = ask(model, TOKENS[: cached + 3])
    assert result.cached_tokens == cached
    assert logprob_error(result, recorded_logits(name)[[cached + 2]]) < ROUNDING


@pytest.mark.gpu
@pytest.mark.parametrize(("bits", "tolerance"), [(16, ROUNDING), (8, 2 * ROUNDING), (4, 0.4)])
@pytest.mark.parametrize("name", KINDS)
def test_the_turns_of_a_chat_have_the_logprobs_of_cold_runs(name, bits, tolerance, open_sample):
    model = open_sample(name, metadata={f"{name}.context_length": 2048}, k_bits=bits, v_bits=bits)
    first = random_tokens(450)
    history = first + ask(model, first, max_tokens=140).tokens
    turns = [(history, 30), (history[:-50], 30), (first[:-40], 50), (first, 0)]
    for shared, added in turns:
        result = ask(model, prompt := shared + random_tokens(added), max_tokens=3)
        assert len(shared) - 128 <= result.cached_tokens < len(prompt)
        assert logprob_error(result, cold_logits(model, prompt, result)) < tolerance

    prompts = [random_tokens(200) + random_tokens(added) for added in (70, 1, 9)]
    results = model.complete(prompts, max_tokens=3, logprobs=20)
    assert sum(result.cached_tokens for result in results) >= 2 * 200
    for prompt, result in zip(prompts, results, strict=True):
        assert logprob_error(result, cold_logits(model, prompt, result)) < tolerance


@pytest.mark.parametrize("name", [*KINDS, "qwen35moe"] if ON_GPU else ["llama"])
def test_without_the_prefix_cache_the_same_call_gives_the_same_bits(name, open_sample):
    model = open_sample(name, k_bits=8, v_bits=8, prefix_cache=False)
    prompts = [TOKENS[: 5 * n] + random_tokens(7 * n + 1) for n in range(24)] if ON_GPU else [TOKENS[:17]]
    options = {"max_tokens": 40 if ON_GPU else 1, "temperature": 1, "seed": 1, "stop": [7], "logprobs": 20}
    first = model.complete(prompts, **options)
    model.complete([random_tokens(n) for n in range(1, 60, 9) if ON_GPU], max_tokens=9)
    assert model.complete(prompts, **options) == first
    assert any(result.logprobs for result in first)


@pytest.mark.parametrize("widths", [{}, *ON_GPU * [{"k_bits": 4}]], ids=str)
def test_a_key_bias_costs_the_default_cache_no_precision(widths, open_sample):
    """As Qwen2.5's, it lies in the channels that RoPE turns slowest."""
    bias = SAMPLES["qwen2"].tensors()["blk.0.attn_k.bias"].reshape(2, -1)
    bias[:, [15, 31]] += [150, -100]
    changes = {"metadata": {"qwen2.rope.freq_base": 1e6}, "tensors": {"blk.0.attn_k.bias": bias.ravel()}}
    model, prompt = open_sample("qwen2", **changes, **{"k_bits": 8, "v_bits": 8} | widths), TOKENS[:15]
    result = ask(model, prompt, max_tokens=40 if ON_GPU else 2)
    assert logprob_error(result, cold_logits(model, prompt, result)) < 2 * ROUNDING


@pytest.mark.parametrize("name", KINDS[::2] if ON_GPU else ["llama"])
def test_the_nan_of_a_failed_request_reaches_no_later_one(name, open_sample):
    embedding, spoiled = SAMPLES[name].tensors()["token_embd.weight"], min(set(range(VOCABULARY)) - set(TOKENS))
    embedding[spoiled] = np.nan
    model = open_sample(name, tensors={"token_embd.weight": embedding}, k_bits=8, v_bits=8, max_sequences=1)
    with pytest.raises(FloatingPointError):
        ask(model, [TOKENS[0], *[spoiled] * 15])
    result = model.submit(TOKENS[:10], max_tokens=2, logit_bias={TOKENS[10]: 100}, logprobs=20).result()
    assert logprob_error(result, recorded_logits(name)[9:11]) < ROUNDING
