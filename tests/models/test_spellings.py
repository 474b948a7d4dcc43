"""Samples as ollama's converters would have written them, against llama.cpp's logits for its own spelling."""

import gguf
import numpy as np
import pytest

import qdequant
from qdequant.cli import main
from qdequant.device.host_bytes import copy_of
from qdequant.files.gguf_file import model_of
from qdequant.formats.description import ForkType
from qdequant.models.arch.gemma3 import unscaled_rope
from qdequant.models.building import read_config
from qdequant.models.checkpoint.rearranged import concatenated, dealt_out
from qdequant.models.checkpoint.spellings import respell
from tests.models import samples
from tests.models.samples import HEAD_SIZE, KV_HEADS, SAMPLES, TOKENS, VOCABULARY, recorded_logits
from tests.models.test_architectures import TOLERANCE
from tests.support import relative_error, to_host

PROMPT = TOKENS[:15]  # longer than the windows
ANY = np.ones((2, 3), np.float32)
VISION = dict.fromkeys(["v.blk.0.attn_q.weight", "vision_tower.blk.0.attn_q.weight", "mm.0.weight"], ANY)


@pytest.fixture
def error_of(open_sample):
    def error_of(name, **changes):
        return relative_error(
            to_host(open_sample(name, **changes).logits(PROMPT)), recorded_logits(name)[: len(PROMPT)]
        )

    return error_of


@pytest.fixture
def config_of(tmp_path):
    def config_of(name, metadata, tensors=None):
        path = samples.write(name, tmp_path / "config.gguf", metadata=metadata, tensors=tensors)
        return read_config(model_of(path))[0]

    return config_of


def renamed(name, endings):
    """The changes that give a sample's tensors other endings."""
    tensors = SAMPLES[name].tensors()
    names = {own: own.replace(old, new) for own in tensors for old, new in endings.items() if own.endswith(old)}
    return dict.fromkeys(names) | {new: tensors[own] for own, new in names.items()}


def gemma3(keys):
    return {f"gemma3.{key}": value for key, value in keys.items()}


def test_gemma3_with_vision_padding_and_its_own_keys(error_of):
    embedding = SAMPLES["gemma3"].tensors()["token_embd.weight"]
    keys = {"rope.freq_base": None, "rope.global.freq_base": 500.0, "rope.local.freq_base": 1e4}
    keys |= {"rope.scaling.type": None, "rope.scaling.factor": None, "context_length": 131072}
    keys |= {"attention.sliding_window_pattern": [True, False]}
    metadata = gemma3(keys) | {"tokenizer.ggml.tokens": [str(token) for token in range(VOCABULARY)]}
    tensors = VISION | {"token_embd.weight": np.vstack([embedding, embedding[:7]])}
    assert error_of("gemma3", metadata=metadata, tensors=tensors, capacity=64) < TOLERANCE


BARE_GEMMA3 = dict.fromkeys(["rope.freq_base", "rope.scaling.type", "rope.scaling.factor", "final_logit_softcapping"])
GEMMA3_1B = {"rope.global.freq_base": 1e6, "rope.local.freq_base": 1e4, "final_logit_softcapping": 30.0}
GEMMA3_4B = {"mm.tokens_per_image": 256, "attention.layer_norm_rms_epsilon": None}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (GEMMA3_1B | {"block_count": 26, "context_length": 32768}, (1e6, 1e4, 1, 0)),
        (GEMMA3_1B | {"rope.global.freq_base": 700.0, "rope.local.freq_base": 90.0}, (700, 90, 1, 0)),
        ({"rope.freq_base": 700.0, "rope.local.freq_base": 90.0, "final_logit_softcapping": 30.0}, (700, 90, 1, 30)),
        *((GEMMA3_4B | {"block_count": layers, "context_length": 8192}, (1e6, 1e4, 8, 0)) for layers in (34, 48, 62)),
        (GEMMA3_4B | {"block_count": 34, "rope.scaling.factor": 2.0}, (1e6, 1e4, 2, 0)),
        ({"rope.freq_base": 700.0, "block_count": 34, "context_length": 131072}, (700, 1e4, 1, 0)),  # llama.cpp's
    ],
)
def test_gemma3_has_the_bases_scaling_and_cap_of_its_config(keys, expected, config_of):
    config = config_of("gemma3", gemma3(BARE_GEMMA3 | keys))
    assert (config.rope.base, unscaled_rope(config).base, config.rope.factor, config.logit_cap) == expected
    assert config.epsilon == pytest.approx(1e-6 if "mm.tokens_per_image" in keys else 0.06)


def test_gemma3_with_yarn(config_of):
    keys = {"rope.scaling.type": "yarn", "rope.scaling.beta_fast": 64.0, "rope.scaling.beta_slow": 2.0}
    yarn = config_of("gemma3", gemma3(keys)).rope.yarn
    assert (yarn.beta_fast, yarn.beta_slow) == (64, 2)


def gptoss_metadata(keys=()):
    own = SAMPLES["gpt-oss"].metadata()
    metadata = dict.fromkeys(own) | {key.replace("gpt-oss.", "gptoss."): value for key, value in own.items()}
    keys = {"rope.scaling.type": None, "expert_feed_forward_length": None} | dict(keys)
    return metadata | {"general.architecture": "gptoss"} | {f"gptoss.{key}": value for key, value in keys.items()}


def gptoss_tensors():
    endings = {"attn_output.weight": "attn_out.weight", "attn_output.bias": "attn_out.bias"}
    return renamed("gpt-oss", endings | {"sinks.weight": "sinks", "post_attention_norm.weight": "ffn_norm.weight"})


def interleaved(gate, up):
    return np.stack([gate, up], axis=2).reshape(len(gate), -1, *gate.shape[2:])


@pytest.mark.parametrize("is_fused", [False, True])
def test_gptoss(is_fused, error_of):
    own, tensors = SAMPLES["gpt-oss"].tensors(), gptoss_tensors()
    for form in is_fused * [f"blk.{layer}.{{}}.{kind}" for layer in (0, 1) for kind in ("weight", "bias")]:
        qkv = [form.format(f"attn_{part}") for part in "qkv"]
        gate_up = [form.format(f"ffn_{part}_exps") for part in ("gate", "up")]
        tensors |= dict.fromkeys(qkv + gate_up)
        tensors[form.format("attn_qkv")] = np.concatenate([own[name] for name in qkv])
        tensors[form.format("ffn_gate_up_exps")] = interleaved(*(own[name] for name in gate_up))
    assert error_of("gpt-oss", metadata=gptoss_metadata(), tensors=tensors) < TOLERANCE


def test_gptoss_with_its_first_mxfp4(open_sample, monkeypatch):
    monkeypatch.setitem(gguf.GGML_QUANT_SIZES, ForkType.MXFP4_OLLAMA, (32, 17))
    own, mxfp4 = SAMPLES["gpt-oss"].tensors(), gguf.GGMLQuantizationType.MXFP4
    packed = {
        name: gguf.quants.quantize(own[name], mxfp4)
        for name in ("blk.0.ffn_gate_exps.weight", "blk.0.ffn_up_exps.weight")
    }
    fused = interleaved(*packed.values())
    blocks = fused.reshape(-1, 17)
    codes = np.hstack([blocks[:, 1:] & 15, blocks[:, 1:] >> 4])
    blocks[:, 1:] = codes[:, 0::2] | codes[:, 1::2] << 4
    tensors = gptoss_tensors() | dict.fromkeys(packed)
    tensors["blk.0.ffn_gate_up_exps.weight"] = fused, ForkType.MXFP4_OLLAMA
    found = open_sample("gpt-oss", metadata=gptoss_metadata(), tensors=tensors)
    expected = open_sample("gpt-oss", tensors={name: (data, mxfp4) for name, data in packed.items()})
    assert relative_error(to_host(found.logits(TOKENS[:2])), to_host(expected.logits(TOKENS[:2]))) < 1e-3


@pytest.mark.parametrize("stated", [0, 4096])
def test_gptoss_has_the_yarn_of_its_config(stated, config_of):
    keys = {"context_length": 131072, "rope.scaling.original_context_length": stated}
    yarn = config_of("gpt-oss", gptoss_metadata(keys)).rope.yarn
    assert (yarn.original_context, yarn.truncate) == (4096, False)


def test_the_command_takes_the_name_gptoss(tmp_path, capsys):
    path = samples.write("gpt-oss", tmp_path / "model.gguf", metadata=gptoss_metadata(), tensors=gptoss_tensors())
    assert qdequant.open(path).metadata["general.architecture"] == "gptoss"
    assert main(["run", str(path), "-p", "Hi"]) != 0
    assert "no vocabulary" in capsys.readouterr().err  # which is checked after the architecture


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe"])
def test_qwen35(name, error_of):
    keys = {"attention.head_count_kv": [0, KV_HEADS], "full_attention_interval": None, "ssm.v_head_reordered": True}
    keys |= {"rope.dimension_sections": [3, 3, 2], "norm_top_k_prob": True, "feed_forward_length": 0}
    tensors = renamed(name, {"ssm_dt.bias": "ssm_dt"}) | VISION | {"mtp.layers.0.attn_q.weight": ANY}
    assert error_of(name, metadata={f"{name}.{k}": v for k, v in keys.items()}, tensors=tensors) < TOLERANCE


def test_llama_with_biases_and_heads_of_their_own_size(error_of):
    tensors = {}
    for name, fused in SAMPLES["llama-biases"].tensors().items():
        if "attn_qkv" in name:
            tensors[name] = None
            for part, values in zip("qkv", np.split(fused, [4 * HEAD_SIZE, 6 * HEAD_SIZE]), strict=True):
                if name.endswith("bias") and part != "v":
                    values = values.reshape(-1, HEAD_SIZE // 2, 2).swapaxes(1, 2).ravel()
                tensors[name.replace("qkv", part)] = values
    metadata = {"llama.rope.dimension_count": 16, "llama.attention.head_dim": HEAD_SIZE}
    assert error_of("llama-biases", metadata=metadata, tensors=tensors) < TOLERANCE


def separate_experts():
    stacks = {name: values for name, values in SAMPLES["llama-experts"].tensors().items() if "_exps" in name}
    parts = {name.replace("_exps", f".{n}"): part for name, stack in stacks.items() for n, part in enumerate(stack)}
    return dict.fromkeys(stacks) | parts


def swapped_experts():
    return renamed("llama-experts", {"up_exps.weight": "down_exps.weight", "down_exps.weight": "up_exps.weight"})


@pytest.mark.parametrize("tensors", [separate_experts, swapped_experts])
def test_mixtral(tensors, error_of):
    assert error_of("llama-experts", tensors=tensors()) < TOLERANCE


SQUARE = {f"blk.0.ffn_{part}_exps.weight": np.ones((4, 64, 64), np.float32) for part in ("gate", "up", "down")}
HALF_EXPERT = {"blk.0.ffn_up.2.weight": np.ones((96, 64), np.float16)}


@pytest.mark.parametrize(
    ("name", "metadata", "tensors", "error", "message"),
    [
        ("llama-experts", {"llama.expert_count": 11}, swapped_experts(), NotImplementedError, "up to 10 experts"),
        ("llama-experts", {"llama.attention.head_dim": 32}, SQUARE, NotImplementedError, "not square"),
        ("llama-experts", {}, separate_experts() | HALF_EXPERT, NotImplementedError, r"up\.2.* F32 .* found F16"),
        ("qwen3moe", {"qwen3moe.norm_top_k_prob": False}, {}, NotImplementedError, "expert_weights_norm"),
        ("qwen35", {"qwen35.ssm.v_head_reordered": False}, {}, NotImplementedError, "v_head_reordered"),
        ("qwen35moe", {}, {"blk.0.ssm_ba.weight": ANY}, NotImplementedError, "Qwen3-Next"),
        ("qwen35", {}, {"blk.0.ssm_dt": ANY}, qdequant.FormatError, "ssm_dt.bias in one spelling"),
        ("gemma3", {}, {"dense.0.weight": ANY}, NotImplementedError, "dense.0.weight has no part"),
        (
            "gemma3",
            gemma3({"rope.scaling.type": "yarn", "rope.scaling.extrapolation_factor": 0.5}),
            {},
            NotImplementedError,
            "ext_factor",
        ),
        ("gpt-oss", gptoss_metadata(), {"blk.0.ffn_gate_up_exps.bias": ANY}, qdequant.FormatError, "pairs of whole"),
    ],
)
def test_what_cannot_be_run_or_told_apart_is_named(name, metadata, tensors, error, message, open_sample):
    with pytest.raises(error, match=message):
        open_sample(name, metadata=metadata, tensors=tensors)


def test_any_piece_of_rearranged_bytes_can_be_read():
    """Uploads cut tensors without regard to rows."""
    rows = np.random.default_rng(0).integers(1, 256, (6, 5), np.uint8)
    cases = zip(dealt_out(rows.ravel(), [2, 3]), (rows[:, :2], rows[:, 2:]), strict=True)
    parts = [rows[4], rows[0, :2], rows[3]]
    for found, expected in [*cases, (concatenated(parts), np.concatenate(parts))]:
        for start in range(found.size):
            for stop in range(start, found.size + 1):
                assert copy_of(found[start:stop]).tolist() == expected.ravel()[start:stop].tolist()


def test_rearranged_bytes_notice_that_their_file_has_changed(tmp_path):
    path = samples.write("llama-experts", tmp_path / "model.gguf", tensors=separate_experts())
    _, model = respell(model_of(path))
    with path.open("ab") as file:
        file.write(bytes(32))
    with pytest.raises(qdequant.FormatError, match="modified since it was opened"):
        copy_of(model.tensors["blk.0.ffn_up_exps.weight"].data)
