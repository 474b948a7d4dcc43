"""Files from llama.cpp's converter against transformers' logits, and their other spellings."""

import re
from unittest import mock

import numpy as np
import pytest

import qdequant
from qdequant.files.gguf_file import model_of
from qdequant.models import placement
from qdequant.models.building import build_decoder, read_config
from tests.kvcache.variants import HOPPER
from tests.models.converted import FOLDER, NAMES, rewritten, tensors_of, transformers_logits
from tests.models.samples import TOKENS
from tests.models.test_architectures import RAGGED_STEPS, TOLERANCE, assert_steps_match
from tests.support import ON_GPU, pretending, relative_error, to_host


def error_of(name, path, length=None):
    logits = qdequant.Model(path, k_bits=16, v_bits=16).logits(TOKENS[:length])
    return relative_error(to_host(logits), transformers_logits(name)[:length])


@pytest.mark.parametrize("name", NAMES)
def test_a_prompt_has_the_logits_of_transformers(name):
    assert error_of(name, FOLDER / f"{name}.gguf") < TOLERANCE


@pytest.mark.parametrize("name", NAMES)
def test_decoding_and_ragged_batches_have_them_too(name, backend):
    assert_steps_match(backend, FOLDER / f"{name}.gguf", transformers_logits(name), RAGGED_STEPS)


@pytest.mark.skipif(ON_GPU, reason="only the emulator sees an access ahead of the wait")
@pytest.mark.parametrize("name", ["qwen4exp", "gemma4-sparse", "gemma4-small", "deepseek-v3"])
def test_dependent_launches_wait_their_turn(name):
    with pretending(**HOPPER):
        assert error_of(name, FOLDER / f"{name}.gguf", 2) < TOLERANCE


@pytest.mark.parametrize("name", ["mistral3", "qwen3next", "qwen4exp", "gemma4-sparse", "deepseek-v3"])
def test_each_matrix_may_have_a_scale_beside_it(name, tmp_path):
    """As in NVFP4 and FP8 checkpoints. Powers of two leave the float16 weights exact."""
    own, random, tensors = tensors_of(name), np.random.default_rng(0), {}
    for key, values in own.items():
        if values.ndim > 1 and not re.search("conv1d|^token_embd|gate_inp|attn_[kv]_b", key):
            scale, base = np.float32(2.0) ** -random.integers(1, 7, values.shape[:-2] or 1), key.removesuffix("weight")
            tensors[key] = values / scale.reshape(-1, 1, 1).astype(values.dtype) if values.ndim == 3 else values / scale
            tensors |= {f"{base}scale": scale * own.get(f"{base}scale", 1), f"{base}input_scale": 3 * scale}
    path = rewritten(name, tmp_path / "model.gguf", tensors=tensors)
    assert error_of(name, path, 1) < TOLERANCE
    assert error_of(name, path, None if ON_GPU else 20) < TOLERANCE


def test_a_gate_of_another_type_has_its_scale_too(tmp_path):
    gate = tensors_of("mistral3")["blk.0.ffn_gate.weight"].astype(np.float32)
    tensors = {"blk.0.ffn_gate.weight": 3 * gate, "blk.0.ffn_gate.scale": np.float32([1 / 3])}
    assert error_of("mistral3", rewritten("mistral3", tmp_path / "model.gguf", tensors=tensors), 3) < TOLERANCE


def test_fused_experts_may_be_apart_and_may_share_a_scale(tmp_path):
    fused = tensors_of(name := "gemma4-sparse")[key := "blk.0.ffn_gate_up_exps.weight"]
    apart = dict(zip(["blk.0.ffn_gate_exps.weight", "blk.0.ffn_up_exps.weight"], np.split(fused, 2, 1), strict=True))
    scaled = {key: 4 * fused, "blk.0.ffn_gate_up_exps.scale": np.full(len(fused), 0.25, np.float32)}
    for number, tensors in enumerate([apart | {key: None}, scaled]):
        assert error_of(name, rewritten(name, tmp_path / f"{number}.gguf", tensors=tensors), 3) < TOLERANCE


def test_gemma4s_shared_layers_store_nothing_even_if_the_file_has_their_keys(tmp_path, backend):
    own, parts = tensors_of("gemma4-small"), ["attn_k", "attn_v", "attn_k_norm"]
    tensors = {f"blk.{n + 2}.{part}.weight": own[f"blk.{n}.{part}.weight"] for n in (0, 1) for part in parts}
    for block in "blk.0", "blk.3":
        names = [f"{block}.attn_{side}.weight" for side in "qkv"]
        tensors |= {f"{block}.attn_qkv.weight": np.concatenate([(own | tensors)[name] for name in names])}
        tensors |= dict.fromkeys(names)
    path = rewritten("gemma4-small", tmp_path / "model.gguf", tensors=tensors)
    assert error_of("gemma4-small", path, 4) < TOLERANCE
    assert len(build_decoder(backend, *read_config(model_of(path)))[1].states.attention) == 2


@pytest.mark.parametrize(("scale", "has_both_forms"), [(1, False), (0.25, False), (0.25, True)])
def test_an_older_deepseek_has_one_projection_for_keys_and_values(scale, has_both_forms, tmp_path):
    own, tensors = tensors_of("deepseek-v2"), {}
    for block in "blk.0", "blk.1":
        k, v = (own[f"{block}.attn_{side}_b.weight"] for side in "kv")
        fused = np.concatenate([k.swapaxes(1, 2), v], axis=1).reshape(-1, 64)
        tensors[f"{block}.attn_kv_b.weight"] = fused[::-1].copy() if has_both_forms else fused / scale
        tensors[f"{block}.attn_kv_b.scale"] = None if scale == 1 else np.float32([scale])
        tensors |= {} if has_both_forms else dict.fromkeys([f"{block}.attn_k_b.weight", f"{block}.attn_v_b.weight"])
    keys = {"key_length": 40, "value_length": 32, "head_count_kv": 4, "key_length_mla": None, "value_length_mla": None}
    keys = {f"attention.{key}": value for key, value in keys.items()}
    assert error_of("deepseek-v2", rewritten("deepseek-v2", tmp_path / "model.gguf", keys, tensors), 12) < TOLERANCE


def test_glms_dense_layers_may_go_uncounted(tmp_path):
    path = rewritten("glm4-moe-lite", tmp_path / "model.gguf", {"leading_dense_block_count": 0})
    assert error_of("glm4-moe-lite", path, 2) < TOLERANCE


def test_no_shared_expert_is_one_that_adds_nothing(tmp_path):
    own = {name: values for name, values in tensors_of("deepseek-v3").items() if "_shexp" in name}
    empty = {name: values[:, :0] if "down" in name else values[:0] for name, values in own.items()}
    paths = (
        rewritten("deepseek-v3", tmp_path / "none.gguf", {"expert_shared_count": 0}, empty),
        rewritten("deepseek-v3", tmp_path / "zero.gguf", tensors={name: 0 * values for name, values in own.items()}),
    )
    assert relative_error(*(to_host(qdequant.Model(path).logits(TOKENS[:2])) for path in paths)) < 1e-5


def test_gemma4s_table_may_be_longer_than_the_vocabulary(tmp_path):
    table = tensors_of("gemma4-small")[name := "per_layer_token_embd.weight"]
    path = rewritten("gemma4-small", tmp_path / "model.gguf", tensors={name: np.concatenate([table, -table])})
    assert error_of("gemma4-small", path, 2) < TOLERANCE


def test_qwen4exp_may_have_its_projections_apart_and_its_norms_by_stream(tmp_path):
    own = tensors_of("qwen4exp")
    tensors = {name: own[name].reshape(3, -1) for name in ("blk.0.hc_ffn_norm.weight", "blk.0.ple_norm_key.weight")}
    down, inject = np.split(own[fused := "blk.0.hc_attn_down_inject.weight"], [24])
    tensors |= {fused: None, "blk.0.hc_attn_down.weight": down, "blk.0.hc_attn_inject.weight": inject.astype("f4")}
    assert error_of("qwen4exp", rewritten("qwen4exp", tmp_path / "model.gguf", tensors=tensors), 4) < TOLERANCE


def test_qwen4exp_without_compress_ratios_is_dense_and_says_so(tmp_path):
    """Up to 19 positions, the indexer would pick all."""
    path = rewritten("qwen4exp", tmp_path / "model.gguf", {"attention.compress_ratios": [0, 0]})
    with pytest.warns(UserWarning, match="compress_ratios is 0, so attention is dense"):
        assert error_of("qwen4exp", path, 19) < TOLERANCE < error_of("qwen4exp", path, 24)


@pytest.mark.parametrize("name", ["qwen4exp", "gemma4-small"])
def test_tables_stay_on_the_host_where_the_gpu_lacks_room(name, backend, monkeypatch):
    pin_all = mock.Mock(wraps=backend.memory.pin_all)
    monkeypatch.setattr(backend.memory, "pin_all", pin_all)
    qdequant.Model(FOLDER / f"{name}.gguf").close()
    pin_all.assert_not_called()
    monkeypatch.setattr(placement, "_ROOMY_SHARE", 0)
    assert error_of(name, FOLDER / f"{name}.gguf", 9) < TOLERANCE
    [[[[pinned]], _]] = [call.args for call in pin_all.call_args_list]
    assert pinned.size == tensors_of(name)["per_layer_token_embd.weight"].nbytes


def test_ollamas_mistral3(tmp_path):
    keys = dict.fromkeys(["attention.temperature_scale", "rope.scaling.yarn_log_multiplier"])
    keys |= dict.fromkeys(["rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"])
    keys |= {"rope.scaling.beta_fast": 2.0, "rope.scaling.beta_slow": 0.2, "rope.scaling_beta": 0.3}
    keys |= {"rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": 0.7}
    vision = {"v.blk.0.attn_q.weight": np.ones((2, 3), np.float32)}
    assert error_of("mistral3", rewritten("mistral3", tmp_path / "model.gguf", keys, vision), 32) < TOLERANCE


def test_an_older_qwen3next_has_one_projection_for_q_k_v_and_z(tmp_path):
    own = tensors_of("qwen3next")
    names = "blk.0.attn_qkv.weight", "blk.0.attn_gate.weight"
    by_key_head = [part.reshape(2, -1, 64) for part in (*np.split(own[names[0]], [64, 128]), own[names[1]])]
    tensors = dict.fromkeys(names) | {"blk.0.ssm_in.weight": np.concatenate(by_key_head, axis=1).reshape(-1, 64)}
    assert error_of("qwen3next", rewritten("qwen3next", tmp_path / "model.gguf", tensors=tensors), 4) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "error", "message"),
    [
        ("mistral3", {"rope.scaling.mscale": 0.5}, {}, NotImplementedError, "mscale"),
        ("qwen3next", {"ssm.v_head_reordered": True}, {}, NotImplementedError, "v_head_reordered"),
        ("mistral3", {}, {"blk.0.attn_q.scale": np.ones(2, "f4")}, qdequant.FormatError, "attn_q.scale must have"),
        ("qwen3next", {"expert_gating_func": 2}, {}, NotImplementedError, "expert_gating_func .* found 2"),
        ("qwen4exp", {"ple.head_offsets": [0, 0, 0, 250]}, {}, qdequant.FormatError, "256 rows.* reach 317"),
        ("qwen4exp", {"ple.layer_multipliers": [1, 2]}, {}, qdequant.FormatError, "multipliers must list 3"),
        ("qwen4exp", {"ple.layers": [0, 1]}, {}, qdequant.FormatError, "at most one layer"),
        ("qwen4exp", {"attention.compress_ratios": [0]}, {}, qdequant.FormatError, "for each of 2 layers"),
        ("gemma4-small", {"attention.shared_kv_layers": 3}, {}, qdequant.FormatError, "leave layer 1 an earlier"),
        ("gemma4-small", {}, {"rope_freqs.weight": None}, qdequant.FormatError, "lacks the tensor rope_freqs"),
        ("gemma4-small", {}, {"rope_freqs.weight": np.zeros(32, "f4")}, qdequant.FormatError, "positive, found 0"),
        ("gemma4-small", {}, {"blk.0.attn_v.weight": None}, qdequant.FormatError, "lacks the tensor blk.0.attn_v"),
        ("gemma4-small", {}, {"per_layer_token_embd.weight": np.ones((9, 64), "f4")}, qdequant.FormatError, "found 9"),
        ("deepseek-v3", {"expert_group_count": 8, "expert_group_used_count": 4}, {}, qdequant.FormatError, "least 2"),
        ("deepseek-v3", {"expert_group_count": 3}, {}, qdequant.FormatError, "equal groups.* found 3 groups"),
        ("deepseek-v3", {"expert_group_used_count": 1}, {}, qdequant.FormatError, "3 or more.* 1 for a token"),
        ("deepseek-v3", {"attention.kv_lora_rank": 1024}, {}, NotImplementedError, "kv_lora_rank must be at most 512"),
        ("deepseek-v3", {"expert_gating_func": 1}, {}, NotImplementedError, "exp_probs_b.bias has no part"),
        ("qwen3next", {}, {"blk.0.ssm_ba.weight": np.ones((6, 64), "f4")}, qdequant.FormatError, r"ssm_ba.*\(8, 64\)"),
    ],
)
def test_what_cannot_be_followed_is_named(name, keys, tensors, error, message, tmp_path):
    with pytest.raises(error, match=message):
        qdequant.Model(rewritten(name, tmp_path / "model.gguf", keys, tensors))
