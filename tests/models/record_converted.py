"""Records small random models of transformers' own classes, as llama.cpp's converter writes them, with their logits.

Run `python -m tests.models.record_converted FOLDER [NAME ...]`, where FOLDER has llama.cpp's source.
It fails unless each tensor and each of a model's `changes` moves the logits well past the tests' tolerance. It takes
the first seed at which no router or indexer is near a tie.
"""

import copy
import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.models.converted import FOLDER
from tests.models.recipes import COMMON, RECIPES
from tests.models.samples import TOKENS, VOCABULARY
from tests.support import relative_error

LEAST_EFFECT, LEAST_MARGIN = 2e-2, 5e-3

_STORED_BUFFERS = "e_score_correction_bias", "layer_scalar"

# transformers renames a layer type of the published configs, after which the converter would make it dense.
_WITHOUT_VOCABULARY = """
import json, runpy, sys
sys.path[:0] = ".", "gguf-py"
import conversion
conversion.get_model_class(sys.argv.pop())
load = conversion.base.ModelBase.load_hparams
renamed = lambda *args: json.loads(json.dumps(load(*args)).replace("indexed_attention", "full_attention"))
conversion.base.ModelBase.load_hparams = staticmethod(renamed)
classes = [conversion.base.TextModel]
for own in classes:
    own.set_vocab = own._set_vocab_none
    classes += own.__subclasses__()
runpy.run_path("convert_hf_to_gguf.py", run_name="__main__")
"""


def build(recipe, change):
    settings = copy.deepcopy(COMMON | recipe.settings)
    for key, value in change.items():
        rope = settings["rope_parameters"]
        for own in [own for own in (rope, *rope.values()) if isinstance(own, dict) and key in own] or [settings]:
            own[key] = value
    return transformers.AutoModelForCausalLM.from_config(getattr(transformers, recipe.config_class)(**settings)).eval()


def weights_of(model):
    """Without those that are tied to another."""
    buffers = {name: tensor for name, tensor in model.named_buffers() if name.endswith(_STORED_BUFFERS)}
    return dict(model.named_parameters()) | buffers


def draw(model, recipe, seed):
    """In float16's values, so that the file can be small and exact."""
    random = np.random.default_rng(seed)
    for name, tensor in weights_of(model).items():
        if name.endswith("A_log"):
            values = np.log(np.geomspace(0.005, 0.9, len(tensor)))
        elif name.endswith("dt_bias"):
            values = np.linspace(2, -2, len(tensor))
        elif tensor.ndim == 1:
            values = random.uniform(-0.5, 0.5, len(tensor)) + tensor.round().clamp(0, 1).numpy()  # around its default
        else:
            values = random.normal(
                0, 1 if "embed_" in name or "embedding.w" in name else 1.2 / np.sqrt(tensor.shape[-1]), tensor.shape
            )
        gain = next((gain for ending, gain in recipe.gains.items() if name.endswith(ending)), 1)
        tensor.copy_(torch.from_numpy(gain * values).half())


def logits_of(model):
    return model(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()


class Margins(torch.overrides.TorchFunctionMode):
    """Notes how far each `topk`'s last choice is ahead of the next, as a share of the values' spread."""

    least = np.inf

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.__name__ == "topk" and (count := result[0].shape[-1]) < args[0].shape[-1]:
            ranked = args[0].sort(descending=True).values
            gaps = (ranked[..., count - 1] - ranked[..., count]).nan_to_num(np.inf)
            self.least = min(self.least, float(gaps.min() / ranked[ranked.isfinite()].std()))
        return result


def least_margin(model):
    with Margins() as margins:
        logits_of(model)
    return margins.least


def check_that_all_matters(model, recipe):
    logits, effects = logits_of(model), {}
    for name, tensor in weights_of(model).items():
        kept = tensor.clone()
        tensor.fill_(kept.mean() if tensor.numel() > 1 else 1)
        effects[name] = relative_error(logits_of(model), logits)
        tensor.copy_(kept)
    for change in [{"rms_norm_eps": 1e-6}, {"rope_theta": 1e4}, *recipe.changes]:
        (changed := build(recipe, change)).load_state_dict(model.state_dict())
        effects[str(change)] = relative_error(logits_of(changed), logits)
    assert min(effects.values()) > LEAST_EFFECT, {what: effect for what, effect in effects.items() if effect < 0.1}


@torch.no_grad()
def record(name, llama_cpp):
    model = build(RECIPES[name], {})
    defaults = copy.deepcopy(model.state_dict())
    for seed in itertools.count():
        model.load_state_dict(defaults)
        draw(model, RECIPES[name], seed)
        if least_margin(model) > LEAST_MARGIN:
            break
    check_that_all_matters(model, RECIPES[name])
    np.save(FOLDER / f"{name}.npy", logits_of(model))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizer = {"model": {"vocab": [""] * VOCABULARY}, "added_tokens": []}  # Gemma's converter counts them
        Path(folder, "tokenizer.json").write_text(json.dumps(tokenizer))
        options = ["--outfile", FOLDER / f"{name}.gguf", "--outtype", "f16", "--model-name", name, *RECIPES[name].flags]
        command = [sys.executable, "-c", _WITHOUT_VOCABULARY, folder, *options, type(model).__name__]
        subprocess.run(command, cwd=llama_cpp, check=True)


if __name__ == "__main__":
    for name in sys.argv[2:] or RECIPES:
        record(name, Path(sys.argv[1]))
