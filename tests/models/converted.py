"""Small random models that llama.cpp's converter wrote, and transformers' logits for them. See record_converted.py."""

from pathlib import Path

import gguf
import numpy as np

import qdequant
from tests.models.recipes import RECIPES

FOLDER = Path(__file__).resolve().parents[1] / "data" / "converted"
NAMES = tuple(RECIPES)
MTP_NAMES = "qwen3next", "qwen4exp", "glm4-moe-lite"
MTP_RECORD = FOLDER / "mtp-logits.npz"


def transformers_logits(name):
    """After each of `samples.TOKENS`."""
    return np.load(FOLDER / f"{name}.npy")


def rewritten(name, path, keys=None, tensors=None):
    """A copy, in which these keys under the architecture's name and these tensors are replaced, or dropped for None."""
    with qdequant.open(FOLDER / f"{name}.gguf") as file:
        changed = {f"{file.metadata['general.architecture']}.{key}": value for key, value in (keys or {}).items()}
        entries = dict(file) | (tensors or {}), dict(file.metadata) | changed
        qdequant.save(path, *({key: value for key, value in own.items() if value is not None} for own in entries))
    return path


def tensors_of(name):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(FOLDER / f"{name}.gguf").tensors}


def with_mtp(name, path):
    """A copy with a block for multi-token prediction, which transformers lacks. Its layer is the last one, reversed."""
    own, random = tensors_of(name), np.random.default_rng(1)
    tensors = {key.replace("blk.1.", "blk.2."): values[::-1].copy() for key, values in own.items() if "blk.1." in key}
    vocabulary, size = own["token_embd.weight"].shape
    keys = {"block_count": 3, "nextn_predict_layers": 1, "vocab_size": vocabulary}
    new = {"eh_proj": random.normal(0, 0.1, (size, 2 * size)), "enorm": random.uniform(0.5, 1.5, size)}
    if name == "qwen4exp":
        new |= {f"hc_head_{part}": own[f"output_hc_{part}.weight"][::-1] for part in ("norm", "down", "up")}
        new["hnorm"], keys["attention.compress_ratios"] = random.uniform(0.5, 1.5, len(new["hc_head_norm"])), [0, 4, 4]
        keys["rope.dimension_sections"] = [3, 3, 2, 0]  # llama.cpp wants them to fit the indexer's heads
    else:
        new |= {"hnorm": random.uniform(0.5, 1.5, size), "shared_head_norm": random.uniform(0.5, 1.5, size)}
    if name == "glm4-moe-lite":
        keys["expert_gating_func"] = 2  # llama.cpp knows GLM's only by the real model's sizes
        keys["attention.layer_norm_rms_epsilon"] = 1e-6  # which llama.cpp also gives the latent norms
    else:
        keys["attention.recurrent_layers"] = [True, False, False]
    tensors |= {f"blk.2.nextn.{key}.weight": values.astype(np.float32) for key, values in new.items()}
    return rewritten(name, path, keys, tensors)
