"""Records small random models of transformers' own classes, as llama.cpp's converter writes them, with their logits.

Run `python -m tests.models.record_converted FOLDER`, where FOLDER has llama.cpp's source. It fails unless each tensor
and each of a model's `changes` moves the logits well past the tests' tolerance, and no router is near a tie.
"""

import copy
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers

from tests.models.converted import FOLDER
from tests.models.samples import TOKENS, VOCABULARY
from tests.support import relative_error

LEAST_EFFECT, LEAST_MARGIN = 2e-2, 1e-2

_WITHOUT_VOCABULARY = """
import runpy, sys
sys.path[:0] = ".", "gguf-py"
import conversion
conversion.get_model_class(sys.argv.pop())
classes = [conversion.base.TextModel]
for own in classes:
    own.set_vocab = own._set_vocab_none
    classes += own.__subclasses__()
runpy.run_path("convert_hf_to_gguf.py", run_name="__main__")
"""


class Recipe(NamedTuple):
    config_class: str
    settings: dict
    changes: list  # of settings, or of those under `rope_parameters`, each of which must matter
    gains: dict  # on the tensors whose names end so
    flags: tuple = ()  # for the converter


_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 384,
    "rms_norm_eps": 0.06,
    "pad_token_id": None,
}
_YARN = {
    "rope_type": "yarn",
    "factor": 16.0,
    "original_max_position_embeddings": 24,
    "beta_fast": 2.0,
    "beta_slow": 0.2,
}

RECIPES = {
    "mistral3": Recipe(
        "Ministral3Config",
        {
            "intermediate_size": 96,
            "rope_parameters": _YARN
            | {"rope_theta": 500.0, "mscale": 1.0, "mscale_all_dim": 0.7, "llama_4_scaling_beta": 0.3},
        },
        [{"llama_4_scaling_beta": 0.0}, {"mscale_all_dim": 1.0}, {"beta_fast": 32.0}, {"beta_slow": 1.0}],
        {},
    ),
    "qwen3next": Recipe(
        "Qwen3NextConfig",
        {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 32,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 32,
            "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
        },
        [{"partial_rotary_factor": 1.0}, {"num_experts_per_tok": 3}, {"norm_topk_prob": False}],
        {"o_proj.weight": 3.0},
        ("--no-mtp",),  # transformers has no such block
    ),
}


def build(recipe, change):
    settings = copy.deepcopy(_COMMON | recipe.settings)
    for key, value in change.items():
        (settings["rope_parameters"] if key in settings["rope_parameters"] else settings)[key] = value
    return transformers.AutoModelForCausalLM.from_config(getattr(transformers, recipe.config_class)(**settings)).eval()


def draw(model, recipe, seed):
    """In float16's values, so that the file can be small and exact."""
    random = np.random.default_rng(seed)
    for name, tensor in model.named_parameters():
        if name.endswith("A_log"):
            values = np.log(np.geomspace(0.005, 0.9, len(tensor)))
        elif name.endswith("dt_bias"):
            values = np.linspace(2, -2, len(tensor))
        elif tensor.ndim == 1:
            values = random.uniform(-0.5, 0.5, len(tensor)) + tensor.round().clamp(0, 1).numpy()  # around its default
        else:
            values = random.normal(0, 1 if "embed" in name else 1.2 / np.sqrt(tensor.shape[-1]), tensor.shape)
        gain = next((gain for ending, gain in recipe.gains.items() if name.endswith(ending)), 1)
        tensor.copy_(torch.from_numpy(gain * values).half())


def logits_of(model):
    return model(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()


def least_margin(model):
    """Of the routers' last choice over the next, as a share of their logits' spread."""
    if not (used := getattr(model.config, "num_experts_per_tok", 0)):
        return np.inf
    logits = torch.stack(model(torch.tensor([TOKENS]), use_cache=False, output_router_logits=True).router_logits)
    ranked = logits.sort(descending=True).values
    return float((ranked[..., used - 1] - ranked[..., used]).min() / logits.std())


def check_that_all_matters(model, recipe):
    logits, effects = logits_of(model), {}
    for name, tensor in model.named_parameters():
        kept = tensor.clone()
        tensor.fill_(kept.mean())
        effects[name] = relative_error(logits_of(model), logits)
        tensor.copy_(kept)
    for change in [{"rms_norm_eps": 1e-6}, {"rope_theta": 1e4}, *recipe.changes]:
        (changed := build(recipe, change)).load_state_dict(model.state_dict())
        effects[str(change)] = relative_error(logits_of(changed), logits)
    assert min(effects.values()) > LEAST_EFFECT, {what: effect for what, effect in effects.items() if effect < 0.1}


@torch.no_grad()
def record(name, llama_cpp):
    for seed in itertools.count():
        draw(model := build(RECIPES[name], {}), RECIPES[name], seed)
        if least_margin(model) > LEAST_MARGIN:
            break
    check_that_all_matters(model, RECIPES[name])
    np.save(FOLDER / f"{name}.npy", logits_of(model))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        options = ["--outfile", FOLDER / f"{name}.gguf", "--outtype", "f16", "--model-name", name, *RECIPES[name].flags]
        command = [sys.executable, "-c", _WITHOUT_VOCABULARY, folder, *options, type(model).__name__]
        subprocess.run(command, cwd=llama_cpp, check=True)


if __name__ == "__main__":
    for name in RECIPES:
        record(name, Path(sys.argv[1]))
