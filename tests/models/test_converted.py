"""Files from llama.cpp's converter against transformers' logits, and their other spellings."""

import gguf
import numpy as np
import pytest

import qdequant
from tests.models.converted import FOLDER, NAMES, rewritten, transformers_logits
from tests.models.samples import TOKENS
from tests.models.test_architectures import RAGGED_STEPS, TOLERANCE, assert_steps_match
from tests.support import relative_error, to_host


def error_of(name, path, length=None):
    logits = qdequant.Model(path, k_bits=16, v_bits=16).logits(TOKENS[:length])
    return relative_error(to_host(logits), transformers_logits(name)[:length])


@pytest.mark.parametrize("name", NAMES)
def test_a_prompt_has_the_logits_of_transformers(name):
    assert error_of(name, FOLDER / f"{name}.gguf") < TOLERANCE


@pytest.mark.parametrize("name", NAMES)
def test_decoding_and_ragged_batches_have_them_too(name, backend):
    assert_steps_match(backend, FOLDER / f"{name}.gguf", transformers_logits(name), RAGGED_STEPS)


def test_ollamas_mistral3(tmp_path):
    keys = dict.fromkeys(["attention.temperature_scale", "rope.scaling.yarn_log_multiplier"])
    keys |= dict.fromkeys(["rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"])
    keys |= {"rope.scaling.beta_fast": 2.0, "rope.scaling.beta_slow": 0.2, "rope.scaling_beta": 0.3}
    keys |= {"rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": 0.7}
    vision = {"v.blk.0.attn_q.weight": np.ones((2, 3), np.float32)}
    assert error_of("mistral3", rewritten("mistral3", tmp_path / "model.gguf", keys, vision), 32) < TOLERANCE


def test_an_older_qwen3next_has_one_projection_for_q_k_v_and_z(tmp_path):
    own = {tensor.name: tensor.data for tensor in gguf.GGUFReader(FOLDER / "qwen3next.gguf").tensors}
    names = "blk.0.attn_qkv.weight", "blk.0.attn_gate.weight"
    by_key_head = [part.reshape(2, -1, 64) for part in (*np.split(own[names[0]], [64, 128]), own[names[1]])]
    tensors = dict.fromkeys(names) | {"blk.0.ssm_in.weight": np.concatenate(by_key_head, axis=1).reshape(-1, 64)}
    assert error_of("qwen3next", rewritten("qwen3next", tmp_path / "model.gguf", tensors=tensors), 4) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "error", "message"),
    [
        ("mistral3", {"rope.scaling.mscale": 0.5}, {}, NotImplementedError, "mscale"),
        ("qwen3next", {"ssm.v_head_reordered": True}, {}, NotImplementedError, "v_head_reordered"),
        ("qwen3next", {}, {"blk.0.ssm_ba.weight": np.ones((6, 64), "f4")}, qdequant.FormatError, r"ssm_ba.*\(8, 64\)"),
    ],
)
def test_what_cannot_be_followed_is_named(name, keys, tensors, error, message, tmp_path):
    with pytest.raises(error, match=message):
        qdequant.Model(rewritten(name, tmp_path / "model.gguf", keys, tensors))
