"""YaRN against transformers, from the keys that llama.cpp's converter writes for each field of a config."""

import math
import re

import numpy as np
import pytest

from qdequant.files.gguf_file import model_of
from qdequant.models.arch.gemma3 import unscaled_rope
from qdequant.models.building import read_config
from qdequant.models.checkpoint.rope import local_rope
from tests.models import samples
from tests.models.samples import HEAD_SIZE, HEADS, KV_HEADS, SAMPLES, TOKENS, VOCABULARY
from tests.models.test_architectures import TOLERANCE
from tests.support import relative_error, to_host

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

KEYS = {
    "rope_type": "scaling.type",
    "rope_theta": "freq_base",
    "factor": "scaling.factor",
    "original_max_position_embeddings": "scaling.original_context_length",
    "attention_factor": "scaling.yarn_attn_factor",
    "attn_factor": "scaling.yarn_attn_factor",
    "extrapolation_factor": "scaling.yarn_ext_factor",
    "beta_fast": "scaling.yarn_beta_fast",
    "beta_slow": "scaling.yarn_beta_slow",
    "truncate": "scaling.yarn_truncate",
    "mscale_all_dim": "scaling.yarn_log_multiplier",
}
SMALL = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
QWEN = SMALL | {"rope_theta": 1e6, "original_max_position_embeddings": 32768}
GPT_OSS = SMALL | {"rope_theta": 1.5e5, "factor": 32.0, "original_max_position_embeddings": 4096}


def metadata_of(name, fields):
    keys = {"scaling.attn_factor": None} | {KEYS[field]: value for field, value in fields.items() if field in KEYS}
    return {f"{name}.rope.{key}": value for key, value in keys.items()}


def transformers_config(fields):
    return transformers.Qwen3Config(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        head_dim=HEAD_SIZE,
        rms_norm_eps=0.06,
        rope_parameters=dict(fields),
    )


@pytest.fixture
def config_of(tmp_path):
    def config_of(name, fields):
        path = samples.write(name, tmp_path / "model.gguf", metadata=metadata_of(name, fields))
        return read_config(model_of(path))[0]

    return config_of


def assert_rope_matches(rope, fields):
    expected = transformers.models.qwen3.modeling_qwen3.Qwen3RotaryEmbedding(transformers_config(fields))
    unit = math.tau / 2**32
    np.testing.assert_allclose(rope.frequencies(None) * unit, expected.inv_freq.numpy(), rtol=1e-5, atol=unit)
    assert rope.magnitude == pytest.approx(expected.attention_scaling)


@pytest.mark.parametrize(
    "fields",
    [
        QWEN,
        QWEN | {"attn_factor": 0.8782488562869419},  # DeepSeek-R1-0528-Qwen3
        QWEN | {"attention_factor": 0.9},
        SMALL | {"attention_factor": 0.8782488562869419},
        SMALL | {"attention_factor": 1.0},
        SMALL | {"attn_factor": 1.0, "extrapolation_factor": 1.0, "beta_fast": 64.0},
        SMALL | {"attention_factor": 1.3, "extrapolation_factor": 1.0},
        SMALL | {"beta_fast": 8.0, "beta_slow": 2.0},
        SMALL | {"beta_fast": 0.0, "beta_slow": 0.0},
        SMALL | {"beta_fast": 4.0, "beta_slow": 4.0, "truncate": False},
        SMALL | {"beta_slow": 1e-6},
        SMALL | {"truncate": False},
        SMALL | {"mscale": 1.0, "mscale_all_dim": 1.0},
        SMALL | {"mscale": 1.0, "mscale_all_dim": 0.5},
        SMALL | {"mscale": 1.0, "mscale_all_dim": 0.5, "attention_factor": 1.3},
        SMALL | {"factor": 1.0, "attention_factor": 1.3},
        SMALL | {"rope_type": "linear", "attention_factor": 1.3},
        GPT_OSS,
    ],
    ids=lambda fields: ",".join(f"{field}={value}" for field, value in fields.items() if SMALL.get(field) != value),
)
def test_frequencies_and_magnitude(fields, config_of):
    assert_rope_matches(config_of("qwen3", fields).rope, fields)


@pytest.mark.parametrize("stated", [{}, {"truncate": False}, {"truncate": True}])
def test_gpt_oss_does_not_truncate_unless_its_file_says_so(stated, config_of):
    config = config_of("gpt-oss", GPT_OSS | stated)
    for rope in config.rope, local_rope(config.keys, config.rope):
        assert_rope_matches(rope, GPT_OSS | {"truncate": False} | stated)


def test_gemma3_scales_only_its_global_layers(config_of):
    config = config_of("gemma3", fields := SMALL | {"attention_factor": 1.3})
    assert_rope_matches(config.rope, fields)
    assert_rope_matches(unscaled_rope(config), {"rope_type": "default", "rope_theta": 1e4})


def test_logits(open_sample):
    names = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "^output": "lm_head"}
    names |= {"blk": "model.layers", "attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    names |= {"attn_output": "attn_o", r"attn_(.)\.": r"self_attn.\1_proj.", "attn_(._norm)": r"self_attn.\1"}
    names |= {r"ffn_(\w+)": r"mlp.\1_proj"}
    state = {name: torch.from_numpy(values) for name, values in SAMPLES["qwen3"].tensors().items()}
    for pattern, replacement in names.items():
        state = {re.sub(pattern, replacement, name): values for name, values in state.items()}
    fields = SMALL | {"attention_factor": 0.9, "beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}
    model = transformers.Qwen3ForCausalLM(transformers_config(fields))
    model.load_state_dict(state)
    expected = model(torch.tensor([TOKENS[:32]])).logits[0].detach().numpy()
    found = to_host(open_sample("qwen3", metadata=metadata_of("qwen3", fields)).logits(TOKENS[:32]))
    assert relative_error(found, expected) < TOLERANCE
