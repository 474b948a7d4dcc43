"""What ollama's converters write otherwise than llama.cpp's."""

import math

import numpy as np

from qdequant.device.host_bytes import copy_of
from qdequant.errors import FormatError
from qdequant.models.checkpoint.rearranged import dealt_out
from qdequant.models.checkpoint.spellings.editing import EditedFile

VISION = "v.", "vision_tower.", "mm."
"""How the names begin in the vision encoder and its projector, which ollama keeps in the model's own file."""


def turn_whole_heads(file: EditedFile) -> None:
    """ollama has RoPE turn hidden_size / heads channels even where the heads have another size."""
    usual_head_dim = file.count("embedding_length") // file.count("attention.head_count")
    if file.get("rope.dimension_count", -1) == usual_head_dim:
        file.pop("rope.dimension_count")


def pair_bias_channels(file: EditedFile) -> None:
    """ollama makes neighbours of the rows that RoPE pairs, but not of their biases. Only it writes `head_dim`."""
    if file.has("attention.head_dim"):
        half = file.count("attention.head_dim", least=2) // 2
        for match in file.matches(r"blk\.\d+\.attn_[qk]\.bias"):
            stored = file.tensors[match[0]]
            if stored.entry.format.block_values == 1 and stored.entry.values % (2 * half) == 0:
                halves = copy_of(stored.data).reshape(-1, 2, half, stored.entry.format.bytes_of(1))
                file.add_tensor(match[0], stored, stored.entry.shape, np.ravel(halves.swapaxes(1, 2)))


def unswap_experts(file: EditedFile) -> None:
    """Since June 2025, ollama gives Mixtral's up and down matrices each other's names. Their shapes show it.

    Until November 2025, it also sorted the experts' numbers as text, which nothing shows.
    """
    for match in file.matches(r"(blk\.\d+\.ffn)_gate_exps\.weight"):
        names = f"{match[1]}_up_exps.weight", f"{match[1]}_down_exps.weight"
        gate, up, down = (file.tensors.get(name) for name in (match[0], *names))
        if not (gate and up and down):
            continue
        is_swapped = gate.entry.shape == down.entry.shape != up.entry.shape
        is_ambiguous = up.entry.shape == down.entry.shape or file.count("expert_count") > 10
        if is_ambiguous and (is_swapped or file.has("attention.head_dim")):
            raise NotImplementedError(
                f"ollama's versions order {names[0]} in different ways unless it has up to 10 experts "
                f"that are not square, found the shape {up.entry.shape}: convert the model with llama.cpp"
            )
        if is_swapped:
            file.tensors.update(zip(names, (down, up), strict=True))
            updates = file.pop_update(names[1], down), file.pop_update(names[0], up)
            for name, update in zip(names, updates, strict=True):
                if update:
                    file.add_update(name, update)


def complete_gemma3(file: EditedFile) -> None:
    """ollama leaves out what Gemma 3's configs leave to transformers' defaults, and the larger models' RoPE scaling."""
    marks = "rope.local.freq_base", "rope.global.freq_base", "mm.tokens_per_image", "vision.block_count"
    epsilon = "attention.layer_norm_rms_epsilon"
    has_vision = any(name.startswith(VISION) for name in file.tensors)
    if file.has(epsilon) and not has_vision and not any(map(file.has, marks)):
        return
    if file.has("rope.global.freq_base"):
        if file.get("final_logit_softcapping", 0) == 30:  # written wherever the config has no cap
            file.pop("final_logit_softcapping")
    else:
        file.put_defaults({"rope.freq_base": 1e6})
    file.put_defaults({epsilon: 1e-6})
    # These are the 4B, 12B and 27B, whose earliest files state a context of 8,192.
    if file.count("block_count") in (34, 48, 62) or file.count("context_length") >= 131072:
        file.put_defaults({"rope.scaling.factor": 8.0})
    for match in file.matches(r"(token_embd|output)\.weight"):  # their last rows pad, and stand for no token
        stored = file.tensors[match[0]]
        if file.vocabulary and len(shape := stored.entry.shape) == 2 and shape[0] > file.vocabulary:
            data = stored.data[: stored.entry.format.bytes_of(file.vocabulary * shape[1])]
            file.add_tensor(match[0], stored, (file.vocabulary, shape[1]), data)
            if update := file.pop_update(match[0], stored):
                file.add_update(match[0], update.of_rows(np.arange(file.vocabulary)))


def list_recurrent_layers(file: EditedFile) -> None:
    """ollama counts K/V heads layer by layer, with none for the delta rule."""
    counts = file.get(key := "attention.head_count_kv", 0)
    if isinstance(counts, list) and 0 in counts:
        file.put_defaults({"attention.recurrent_layers": [count == 0 for count in counts]})
        file.put(key, [count for count in counts if count != 0])


def refuse_grouped_value_heads(file: EditedFile) -> None:
    """ollama also calls Qwen3-Next qwen35moe, and leaves its value heads grouped by their key heads."""
    file.one_of("ssm.v_head_reordered", True)
    for match in file.matches(r"blk\.\d+\.ssm_ba\.weight"):
        raise NotImplementedError(f"Qwen3-Next is implemented only as the architecture qwen3next, found its {match[0]}")


def complete_mistral3(file: EditedFile) -> None:
    """ollama copies the config's RoPE fields, and may leave out `mscale_all_dim`, which is 1 in all of Mistral's."""
    file.one_of("rope.scaling.mscale", 1)
    if file.get("rope.scaling.type", "none") in ("", "default"):
        file.put("rope.scaling.type", "none")
    if file.has("rope.scaling_beta"):
        file.put_defaults({"rope.scaling.mscale_all_dim": 1.0})


def complete_gptoss_yarn(file: EditedFile) -> None:
    """ollama does not name the scaling, and writes 0 for an original context that it did not find."""
    file.put_defaults({"rope.scaling.type": "yarn"})
    if not file.get(key := "rope.scaling.original_context_length", 0):
        file.put(key, round(file.count("context_length") / max(file.number("rope.scaling.factor", 1), 1)))


def split_gate_and_up(file: EditedFile) -> None:
    """ollama's first gpt-oss files keep OpenAI's layout, in which the rows of the gate and of up alternate."""
    for match in file.matches(r"(blk\.\d+\.ffn)_gate_up_exps\.(weight|bias)"):
        stored = file.tensors.pop(match[0])
        shape, rank = stored.entry.shape, 3 if match[2] == "weight" else 2
        is_whole = len(shape) == rank and math.prod(shape[2:]) % stored.entry.format.block_values == 0
        if not is_whole or 0 in shape or shape[1] % 2:
            raise FormatError(f"{match[0]} must have {rank} axes and pairs of whole rows, found {shape}")
        row_bytes, half = stored.entry.format.bytes_of(math.prod(shape[2:])), (shape[0], shape[1] // 2, *shape[2:])
        for part, rows in zip(("gate", "up"), dealt_out(stored.data, [row_bytes] * 2), strict=True):
            file.add_tensor(f"{match[1]}_{part}_exps.{match[2]}", stored, half, rows)
        if update := file.pop_update(match[0], stored):
            for first, part in enumerate(("gate", "up")):
                file.add_update(f"{match[1]}_{part}_exps.{match[2]}", update.of_rows(np.arange(first, shape[1], 2)))
