"""Each architecture against llama.cpp's logits, and what is refused."""

import gguf
import numpy as np
import pytest

import qdequant
from qdequant.files.gguf_file import model_of
from qdequant.models.building import build_decoder, read_config
from qdequant.models.engine.batch import batch_of
from qdequant.models.engine.history import History
from qdequant.models.engine.request import Call, EngineRequest, SamplingParams, ScheduledRequest, token_array
from qdequant.models.engine.runner import Runner
from qdequant.models.engine.sampler import Sampler
from qdequant.models.engine.shapes import Shapes
from qdequant.models.engine.state import StateStore
from tests.models import samples
from tests.models.poison import poisoned_scratch
from tests.models.samples import SAMPLES, TOKENS, VOCABULARY, recorded_logits
from tests.support import ON_GPU, poisoned, pretending, relative_error, to_host

TOLERANCE = 5e-3
RAGGED_STEPS = [(19, 1, 35), (1, 14, 1), (1, 1, 1), (0, 0, 1), *ON_GPU * [(1, 1, 1), (1, 0, 0)] * 25]


@pytest.mark.parametrize("name", SAMPLES)
def test_a_prompt_has_the_logits_of_llama_cpp(name, open_sample):
    found = to_host(open_sample(name).logits(TOKENS))
    assert found.dtype == np.float32
    assert relative_error(found, recorded_logits(name)) < TOLERANCE


@poisoned_scratch()
def assert_steps_match(backend, path, expected, steps):
    """Each step gives the rows of three sequences of the same tokens. Padding holds NaN, where nothing writes it."""
    decoder, loader = build_decoder(backend, *read_config(model_of(path)))
    loader.weights.upload(backend, progress=False)
    state = StateStore(backend, loader.states, capacity=384, num_slots=3, num_snapshots=0, k_bits=16, v_bits=16)
    state.recurrent[...] = np.nan
    sampler = Sampler(loader.kernels, VOCABULARY, History(loader.kernels, VOCABULARY, 3))
    runner = Runner(backend, decoder, sampler, state, Shapes(3, max(map(sum, steps))))
    requests = [EngineRequest(token_array(TOKENS), SamplingParams(), 0, len(TOKENS), Call(), slot=n) for n in range(3)]
    for request in requests:
        state.start(request.slot)
    for counts in steps:
        parts = [ScheduledRequest(r, r.num_computed_tokens, n, 0) for r, n in zip(requests, counts, strict=True) if n]
        parts.sort(key=lambda part: part.num_rows > 1)
        runner.write_logits(runner.forward(batch_of(parts)), 0, logits := poisoned((sum(counts), VOCABULARY), "f4"))
        rest = to_host(logits)
        for request, start, rows, *_ in parts:
            request.num_computed_tokens += rows
            own, rest = np.split(rest, [rows])
            assert relative_error(own, expected[start : start + rows]) < TOLERANCE, (counts, start)


@pytest.mark.parametrize("name", SAMPLES if ON_GPU else ["llama", "qwen35moe", "gemma3", "gpt-oss"])
def test_decoding_and_ragged_batches_have_them_too(name, backend, tmp_path):
    assert_steps_match(backend, samples.write(name, tmp_path / "model.gguf"), recorded_logits(name), RAGGED_STEPS)


@pytest.mark.skipif(ON_GPU, reason="only the emulator sees an access ahead of the wait")
@pytest.mark.parametrize("name", ["qwen35moe", "gemma3"])
def test_dependent_launches_wait_their_turn(name, open_sample):
    with pretending(compute_capability=90, shared_bytes_per_block=232448):
        tokens = list(open_sample(name).generate([TOKENS[:1]], max_tokens=1))
    assert tokens == [(0, recorded_logits(name)[0].argmax())]


def test_quantized_weights_of_mixed_types_act_as_their_values(open_sample):
    """q and k are stacked, and v is not. The gate's type is not that of the matrix beside it."""
    types = dict.fromkeys(["attn_q", "attn_k", "ffn_up", "token_embd"], gguf.GGMLQuantizationType.Q4_0)
    types |= dict.fromkeys(["attn_v", "ffn_gate", "ffn_down"], gguf.GGMLQuantizationType.Q8_0)
    packed, values = {}, {}
    for name, tensor in SAMPLES["qwen2"].tensors().items():
        if name.endswith(".weight") and (type := types.get(name.split(".")[-2])):
            packed[name] = gguf.quants.quantize(tensor, type), type
            values[name] = gguf.quants.dequantize(*packed[name])
    found, expected = (
        to_host(open_sample("qwen2", tensors=tensors).logits(TOKENS[:9])) for tensors in (packed, values)
    )
    assert relative_error(found, expected) < TOLERANCE < relative_error(found, recorded_logits("qwen2")[:9])


def with_fused(tensors, fused, parts):
    names = [f"blk.0.{part}.weight" for part in parts]
    return tensors | dict.fromkeys(names) | {f"blk.0.{fused}.weight": np.concatenate([tensors[name] for name in names])}


def delta_logits(open_sample, tensors, metadata=None):
    return to_host(open_sample("qwen35", metadata=metadata, tensors=tensors).logits(TOKENS[:3]))


@pytest.mark.parametrize(
    ("fused", "parts"), [("attn_qkv_gate", ["attn_qkv", "attn_gate"]), ("ssm_beta_alpha", ["ssm_beta", "ssm_alpha"])]
)
def test_a_file_may_have_stacked_either_pair_of_the_delta_rules_projections(fused, parts, open_sample):
    tensors = with_fused(SAMPLES["qwen35"].tensors(), fused, parts)
    assert relative_error(delta_logits(open_sample, tensors), recorded_logits("qwen35")[:3]) < TOLERANCE


def test_the_delta_rules_heads_need_not_be_whole_vectors(open_sample):
    """One head of 128, whose rows are read in vectors. A fused tensor keeps the small projections apart in any case."""
    own, rows = SAMPLES["qwen35"].tensors(), {"attn_qkv.weight": 384, "ssm_conv1d.weight": 384, "ssm_norm.weight": 128}
    rows |= dict.fromkeys(["ssm_beta.weight", "ssm_alpha.weight", "ssm_a", "ssm_dt.bias"], 1)
    tensors = {f"blk.0.{name}": own[f"blk.0.{name}"].take(range(n), 0, mode="wrap") for name, n in rows.items()}
    metadata = {"qwen35.ssm.group_count": 1, "qwen35.ssm.time_step_rank": 1, "qwen35.ssm.state_size": 128}
    found = delta_logits(open_sample, tensors, metadata)
    tensors = with_fused(tensors, "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"])
    assert relative_error(found, delta_logits(open_sample, tensors, metadata)) < TOLERANCE


@pytest.mark.parametrize(("name", "suffix"), [("llama", ""), *ON_GPU * [("llama-experts", "_exps")]])
def test_a_feed_forward_width_need_not_be_whole_vectors(name, suffix, open_sample):
    """Three neurons become two each, with half the weight."""
    own, tensors, neurons = SAMPLES[name].tensors(), {}, [*range(96), 0, 1, 2]
    for gate, up, down in ([f"blk.{n}.ffn_{part}{suffix}.weight" for part in ("gate", "up", "down")] for n in (0, 1)):
        own[down][..., :3] /= 2
        tensors |= {gate: own[gate].take(neurons, -2), up: own[up].take(neurons, -2), down: own[down].take(neurons, -1)}
    model, count = open_sample(name, metadata={"llama.feed_forward_length": 99}, tensors=tensors), 75 if ON_GPU else 3
    assert relative_error(to_host(model.logits(TOKENS[:count])), recorded_logits(name)[:count]) < TOLERANCE


def test_layers_that_only_draft_tokens_are_left_out(open_sample):
    metadata = {"qwen3.block_count": 3, "qwen3.nextn_predict_layers": 1}
    model = open_sample("qwen3", metadata=metadata, tensors={"blk.2.nextn.enorm.weight": np.ones(64, np.float32)})
    assert relative_error(to_host(model.logits(TOKENS[:2])), recorded_logits("qwen3")[:2]) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "metadata", "error", "message"),
    [
        ("llama", {"general.architecture": "mamba"}, NotImplementedError, "llama, qwen2.*found 'mamba'"),
        ("llama", {"general.architecture": None}, NotImplementedError, "found None"),
        ("llama", {"llama.rope.scaling.type": "longrope"}, NotImplementedError, "scaling.type .* found 'longrope'"),
        ("llama", {"llama.attention.causal": False}, NotImplementedError, "attention.causal"),
        ("llama", {"llama.attention.head_count_kv": [2, 4]}, NotImplementedError, "the same in all layers"),
        ("llama", {"llama.attention.value_length": 16}, NotImplementedError, "value_length"),
        ("qwen3", {"prism.hadamard.version": 1}, NotImplementedError, "prism.hadamard"),
        ("qwen35", {"qwen35.rope.dimension_sections": [1, 1, 1, 5]}, NotImplementedError, "dimension_sections"),
        ("qwen3moe", {"qwen3moe.expert_used_count": 9}, NotImplementedError, "expert_used_count must be at most 8"),
        ("llama", {"llama.block_count": 2**31}, NotImplementedError, "block_count must be at most"),
        ("llama", {"llama.block_count": 1}, NotImplementedError, "blk.1.attn_norm.weight has no part"),
        ("llama", {"llama.block_count": 3}, qdequant.FormatError, "lacks the tensor blk.2"),
        ("llama", {"llama.context_length": None}, qdequant.FormatError, "lacks llama.context_length"),
        ("llama", {"llama.embedding_length": "64"}, qdequant.FormatError, "embedding_length must be an integer"),
        ("llama", {"llama.attention.head_count_kv": 3}, qdequant.FormatError, "must divide the 4 query heads"),
        ("llama", {"llama.attention.head_count_kv": 4}, qdequant.FormatError, r"attn_k.weight .* 128 x 64, found"),
        ("llama", {"llama.rope.freq_base": float("nan")}, qdequant.FormatError, "freq_base must be a finite"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_named(name, metadata, error, message, open_sample):
    with pytest.raises(error, match=message):
        open_sample(name, metadata=metadata)


def test_a_tensor_that_would_be_ignored_is_named(open_sample):
    with pytest.raises(NotImplementedError, match=r"blk\.0\.attn_q_norm\.weight has no part in llama"):
        open_sample("llama", tensors={"blk.0.attn_q_norm.weight": np.ones(32, np.float32)})
