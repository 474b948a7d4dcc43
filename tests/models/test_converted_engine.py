"""What the engine does for any model, on the families with layers or state of their own."""

import gguf
import numpy as np
import pytest

import qdequant
from tests.models.bigram import log_softmax
from tests.models.converted import FOLDER, MTP_NAMES, MTP_RECORD, rewritten, tensors_of, transformers_logits, with_mtp
from tests.models.poison import poisoned_scratch
from tests.models.samples import CHAIN, TOKENS
from tests.models.test_architectures import TOLERANCE
from tests.models.test_drafts import Pair, shifted
from tests.models.test_prompt_precision import few_rows_are_many  # noqa: F401
from tests.models.test_speculation import EXACT, counts_of
from tests.models.test_state import ROUNDING, ask, logprob_error, random_tokens
from tests.support import ON_GPU, relative_error, to_host

FAMILIES = ["qwen4exp", "gemma4-small", "deepseek-v3", *ON_GPU * ["gemma4-sparse", "glm4-moe-lite", "qwen3next"]]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_prompt_that_leaves_a_cached_one_has_the_logprobs_of_transformers(name):
    """A recurrent state is one that the first prompt's only step kept on its way."""
    model, shared = qdequant.Model(FOLDER / f"{name}.gguf", **EXACT), 32 if name.startswith("qwen") else 30
    ask(model, TOKENS[:shared] + random_tokens(68 if name.startswith("qwen") else 4))
    result = ask(model, TOKENS[: shared + 2])
    assert result.cached_tokens == shared
    assert logprob_error(result, transformers_logits(name)[[shared + 1]]) < ROUNDING


@pytest.mark.parametrize("bits", [4, *ON_GPU * [8, 2]])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_low_bit_cache_stays_close(name, bits):
    """The latest positions have 8 bits. Rounding may change a few rows' picks, so the median is judged."""
    model, count = qdequant.Model(FOLDER / f"{name}.gguf", k_bits=bits, v_bits=bits), len(TOKENS) if ON_GPU else 24
    expected = transformers_logits(name)[:count]
    assert np.median(list(map(relative_error, to_host(model.logits(TOKENS[:count])), expected))) < 0.03
    ask(model, TOKENS[: count - 1])
    result = ask(model, TOKENS[:count])
    assert result.cached_tokens >= count - 2
    assert logprob_error(result, expected[-1:]) < 0.5


@pytest.mark.parametrize("name", ["gemma4-small", "deepseek-v3"])
def test_a_prompt_sees_its_own_rows_before_they_are_rounded(name):
    models = (qdequant.Model(FOLDER / f"{name}.gguf", k_bits=bits, v_bits=bits) for bits in (16, 8))
    exact, rounded = (ask(model, TOKENS[:20]).top_logprobs for model in models)
    assert exact == rounded


def test_a_draft_with_sparse_attention_follows_past_its_own_context(tmp_path):
    draft, path = rewritten("qwen4exp", tmp_path / "draft.gguf", {"context_length": 16}), FOLDER / "mistral3.gguf"
    options = {"max_tokens": 3, "temperature": 0}
    with qdequant.Model(path, speculate="draft", draft=draft, **EXACT) as model:
        result = model.submit(TOKENS[:30], **options).result()
    assert counts_of([result])[0] > 0
    assert result.tokens == qdequant.Model(path, speculate=None, **EXACT).submit(TOKENS[:30], **options).result().tokens


@pytest.mark.parametrize("name", MTP_NAMES)
@poisoned_scratch()
def test_a_block_drafts_as_llama_cpps_does(name, tmp_path):
    """From our own model's hidden states. The chain follows positions that were only appended."""
    record, path, known = np.load(MTP_RECORD), with_mtp(name, tmp_path / "model.gguf"), TOKENS[: CHAIN.start]
    pair = Pair(path).start()
    pair.step(len(known))
    hidden, _ = pair.forward(pair.target, known)
    assert relative_error(pair.forward(pair.drafter, known, shifted(hidden))[1], record[f"{name}.first"]) < TOLERANCE

    pair = Pair(path).start()
    pair.step(len(known))
    pair.append(known, shifted(hidden))
    pair.step(len(CHAIN))
    states = np.tile(hidden[-1], (len(CHAIN), 1))
    for row, expected in enumerate(record[f"{name}.chain"][: None if ON_GPU else 2]):
        hidden, logits = pair.forward(pair.drafter, TOKENS[CHAIN.start : CHAIN.stop], states)
        assert relative_error(logits[row], expected) < TOLERANCE
        states[1:] = hidden[:-1]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("qwen4exp", "mtp"),
        ("gemma4-small", "ngram"),
        *ON_GPU * [("qwen4exp", "draft"), ("glm4-moe-lite", "mtp"), ("qwen3next", "mtp"), ("deepseek-v3", "draft")],
    ],
)
def test_drafts_change_no_token(name, kind, tmp_path):
    """A bias leaves two tokens, so that any drafter is often right and often wrong."""
    path = with_mtp(name, tmp_path / "model.gguf") if kind == "mtp" else FOLDER / f"{name}.gguf"
    options = {"max_tokens": 40 if ON_GPU else 7, "logit_bias": {3: 50, 7: 50}, "logprobs": 1, "stop": ()}
    options |= {"temperature": 1.0, "seed": 1}
    prompts = [[*TOKENS[:11], 3, 7, 7, 3, 3, 7, 3, 3, 7, 7], *ON_GPU * [TOKENS[:2], TOKENS]]
    with qdequant.Model(path, speculate=kind, draft=path if kind == "draft" else None, **EXACT) as model:
        found = model.complete(prompts, **options)
    expected = qdequant.Model(path, speculate=None, **EXACT).complete(prompts, **options)
    for own, other in zip(found, expected, strict=True):
        assert own.tokens == other.tokens
        assert np.quantile(np.abs(np.subtract(own.logprobs, other.logprobs)), 0.9) < 0.02  # a router may be at a tie
    drafted, accepted = counts_of(found)
    assert 0 < accepted <= drafted - (kind != "draft")


@pytest.mark.parametrize("name", FAMILIES)
def test_packed_weights_with_scales_in_float16_and_in_8_bits(name, tmp_path):
    """They are held to their values in float32."""
    packed, values, qtype = {}, {}, gguf.GGMLQuantizationType.Q8_0
    for key, own in tensors_of(name).items():
        if own.dtype == np.float16 and own.shape[-1] % 32 == 0 and "token_embd" not in key and "attn_q_b" not in key:
            blocks = gguf.quants.quantize(3 * own.astype(np.float32), qtype)
            values[key], packed[key] = (
                gguf.quants.dequantize(blocks, qtype) / 3,
                qdequant.Tensor(blocks.reshape(-1), qtype, own.shape),
            )
            scale = key.removesuffix("weight") + "scale"
            packed[scale] = tensors_of(name).get(scale, np.ones(own.shape[:-2] or 1, np.float32)) / 3

    def logprobs(tensors, precision):
        path = rewritten(name, tmp_path / f"{precision}-{len(tensors)}.gguf", tensors=tensors)
        return log_softmax(to_host(qdequant.Model(path, prompt_precision=precision, **EXACT).logits(TOKENS[:16])))

    expected = logprobs(values, "float16")
    exact, rounded = (
        np.median(list(map(relative_error, logprobs(packed, own), expected))) for own in ("float16", "int8")
    )
    assert exact < 1e-3
    assert 2 * exact < rounded < 0.03
