"""What llama.cpp's own converter has written in more than one way, or in a way that the layers do not take."""

import math

import numpy as np

from qdequant.device.host_bytes import Bytes, copy_of
from qdequant.errors import FormatError
from qdequant.files.adapter import stack_updates
from qdequant.files.model import Stored
from qdequant.formats import find_format, reference
from qdequant.models.checkpoint.rearranged import computed, concatenated, dealt_out
from qdequant.models.checkpoint.spellings.editing import EditedFile

_DEEPSEEK_MULTIPLIER = 0.1


def drop_reference_attn_factor(file: EditedFile) -> None:
    """llama.cpp's converter gives two fields of a config one key.

    transformers' `attention_factor` is the magnitude itself. `attn_factor` is from YaRN's reference code, and
    transformers and llama.cpp both ignore it. It is known by its neutral value beside that code's
    `extrapolation_factor`, which is also how llama.cpp saves its defaults, or by DeepSeek-R1-0528-Qwen3's values.
    """
    if file.has(key := "rope.scaling.yarn_attn_factor"):
        value = file.number(key)
        scaling = file.get("rope.scaling.factor", 0), file.get("rope.scaling.original_context_length", 0)
        is_deepseeks = scaling == (4, 32768) and math.isclose(value, 1 / (1 + 0.1 * math.log(4)), rel_tol=1e-6)
        if is_deepseeks or (value == 1 and file.has("rope.scaling.yarn_ext_factor")):
            file.pop(key)


def untruncate_gpt_oss_yarn(file: EditedFile) -> None:
    """Most files of gpt-oss, which is known by its original context, are older than the key."""
    if file.get("rope.scaling.original_context_length", 0) == 4096:
        file.put_defaults({"rope.scaling.yarn_truncate": False})


def stack_experts(file: EditedFile) -> None:
    """Until 2024, both converters gave each of Mixtral's experts its own tensors."""
    for match in file.matches(r"(blk\.\d+\.ffn_(?:gate|up|down))\.0\.weight"):
        first, parts = file.tensors[match[0]], list[Bytes]()
        while stored := file.tensors.pop(name := f"{match[1]}.{len(parts)}.weight", None):
            expected, found = (f"{entry.type_name} {entry.shape}" for entry in (first.entry, stored.entry))
            if found != expected:
                raise NotImplementedError(f"{name} must be {expected} like {match[0]}, found {found}")
            parts.append(stored.data)
        file.add_tensor(f"{match[1]}_exps.weight", first, (len(parts), *first.entry.shape), concatenated(parts))
        if any(updates := [file.pop_update(f"{match[1]}.{expert}.weight", first) for expert in range(len(parts))]):
            file.add_update(f"{match[1]}_exps.weight", stack_updates(updates))


def split_by_key_head(file: EditedFile) -> None:
    """Qwen3-Next's fused projections have a run of each part's rows for each key head. Older files also fuse q to z."""
    file.one_of("ssm.v_head_reordered", False)
    key_heads, dim, hidden_size = map(file.count, ("ssm.group_count", "ssm.state_size", "embedding_length"))
    group = file.count("ssm.time_step_rank", least=key_heads) // key_heads
    runs = {
        "ssm_ba": {"ssm_beta": [group], "ssm_alpha": [group]},
        "ssm_in": {"attn_qkv": [dim, dim, group * dim], "attn_gate": [group * dim]},
    }
    for match in file.matches(r"(blk\.\d+)\.(ssm_ba|ssm_in)\.weight"):
        stored, rows = file.tensors.pop(match[0]), [count for own in runs[match[2]].values() for count in own]
        format, shape = stored.entry.format, (key_heads * sum(rows), hidden_size)
        if stored.entry.shape != shape or hidden_size % format.block_values:
            raise FormatError(f"{match[0]} must have the shape {shape} in whole blocks, found {stored.entry.shape}")
        parts = iter(dealt_out(stored.data, [format.bytes_of(count * hidden_size) for count in rows]))
        update = file.pop_update(match[0], stored)
        row_numbers = iter(np.split(np.arange(shape[0]).reshape(key_heads, -1), np.cumsum(rows), axis=1))
        for name, own in runs[match[2]].items():
            data = concatenated([next(parts) for _ in own])
            file.add_tensor(f"{match[1]}.{name}.weight", stored, (key_heads * sum(own), hidden_size), data)
            if update:
                numbers = np.concatenate([next(row_numbers).ravel() for _ in own])
                file.add_update(f"{match[1]}.{name}.weight", update.of_rows(numbers))
        _pass_on_scale(file, match[0], [f"{match[1]}.{name}" for name in runs[match[2]]])


def split_fused_experts(file: EditedFile) -> None:
    """Each expert may have its gate's rows and then those of up in one tensor. Apart, one product takes them both."""
    for match in file.matches(r"(blk\.\d+\.ffn)_gate_up_exps\.weight"):
        stored = file.tensors.pop(match[0])
        shape, parts = stored.entry.shape, [f"{match[1]}_{part}_exps" for part in ("gate", "up")]
        if len(shape) != 3 or 0 in shape or shape[1] % 2 or shape[2] % stored.entry.format.block_values:
            raise FormatError(f"{match[0]} must have 3 axes and pairs of whole rows, found {shape}")
        halves, update = np.split(stored.data, 2 * shape[0]), file.pop_update(match[0], stored)
        for first, name in enumerate(parts):
            file.add_tensor(
                f"{name}.weight", stored, (shape[0], shape[1] // 2, shape[2]), concatenated(halves[first::2])
            )
            if update:
                file.add_update(f"{name}.weight", update.of_rows(np.arange(shape[1]).reshape(2, -1)[first]))
        _pass_on_scale(file, match[0], parts)


def _pass_on_scale(file: EditedFile, fused: str, parts: list[str]) -> None:
    if scale := file.tensors.pop(fused.removesuffix("weight") + "scale", None):
        for name in parts:
            file.add_tensor(f"{name}.scale", scale, scale.entry.shape, scale.data)


def drop_unread_projections(file: EditedFile) -> None:
    """Gemma 4's checkpoints may have keys and values even for the layers that read another's."""
    first_shared = file.count("block_count") - file.count("attention.shared_kv_layers", 0, least=0)
    for match in file.matches(r"(blk\.(\d+)\.)attn_(k|v|k_norm|qkv)\.(weight|scale)"):
        if int(match[2]) < first_shared:
            continue
        stored = file.tensors.pop(match[0])
        if match[3] == "qkv" and match[4] == "weight" and (output := file.tensors.get(f"{match[1]}attn_output.weight")):
            shape = output.entry.shape[::-1]
            data = stored.data[: stored.entry.format.bytes_of(math.prod(shape))]
            file.add_tensor(f"{match[1]}attn_q.weight", stored, shape, data)
            if update := file.pop_update(match[0], stored):
                file.add_update(f"{match[1]}attn_q.weight", update.of_rows(np.arange(shape[0])))
        elif match[3] == "qkv":
            file.add_tensor(f"{match[1]}attn_q.{match[4]}", stored, stored.entry.shape, stored.data)


def drop_empty_shared_experts(file: EditedFile) -> None:
    """A model without a shared expert has its tensors all the same, with no values."""
    for match in file.matches(r".*_shexp\.weight"):
        if not file.tensors[match[0]].entry.values:
            del file.tensors[match[0]]


def unsqueeze_single_taps(file: EditedFile) -> None:
    """The converter drops the last axis of a convolution with one tap."""
    for match in file.matches(r".*\.ple_conv1d\.weight"):
        if len((stored := file.tensors[match[0]]).entry.shape) == 1:
            file.add_tensor(match[0], stored, (*stored.entry.shape, 1), stored.data)


def flatten_stream_norms(file: EditedFile) -> None:
    """A norm of several residual streams may have a row for each."""
    for match in file.matches(r".*(hc_\w*norm|hnorm|ple_norm_\w+)\.weight"):
        stored = file.tensors[match[0]]
        file.add_tensor(match[0], stored, (stored.entry.values,), stored.data)


def complete_deepseek_yarn(file: EditedFile) -> None:
    """The multiplier is a tenth of `mscale_all_dim`. Files leave out `mscale`, which equals that in all models."""
    if multiplier := file.number(key := "rope.scaling.yarn_log_multiplier", 0):
        file.put(key, multiplier / _DEEPSEEK_MULTIPLIER)
        file.put_defaults({"rope.scaling.yarn_attn_factor": 1.0})


def split_latent_projection(file: EditedFile) -> None:
    """Older files have one tensor, with each head's rows for keys and then for values, and no sizes in "_mla"."""
    file.put_defaults(
        {f"attention.{side}_length_mla": file.get(f"attention.{side}_length") for side in ("key", "value")}
    )
    heads, rank = file.count("attention.head_count"), file.count("attention.kv_lora_rank")
    turned, value_dim = file.count("rope.dimension_count"), file.count("attention.value_length_mla")
    key_dim = file.count("attention.key_length_mla", least=turned + 1) - turned
    for match in file.matches(r"(blk\.\d+\.attn)_kv_b\.weight"):
        stored, shape = file.tensors.pop(match[0]), (heads * (key_dim + value_dim), rank)
        scale = file.tensors.pop(f"{match[1]}_kv_b.scale", None)
        if stored.entry.shape == shape and (update := file.pop_update(match[0], stored)):
            key_rows, value_rows = np.split(np.arange(shape[0]).reshape(heads, -1), [key_dim], axis=1)
            file.add_update(f"{match[1]}_k_b.weight", update.of_rows(key_rows).transposed())
            file.add_update(f"{match[1]}_v_b.weight", update.of_rows(value_rows))
        if f"{match[1]}_k_b.weight" in file.tensors:  # some files have both forms
            continue
        if stored.entry.shape != shape or rank % stored.entry.format.block_values:
            raise FormatError(f"{match[0]} must have the shape {shape} in whole blocks, found {stored.entry.shape}")
        key_bytes, by_head = stored.entry.format.bytes_of(key_dim * rank), np.split(stored.data, heads)
        keys = concatenated([_transposed(stored, head[:key_bytes], key_dim) for head in by_head])
        file.add_tensor(f"{match[1]}_k_b.weight", stored, (heads, rank, key_dim), keys, find_format("F16"))
        values = concatenated([head[key_bytes:] for head in by_head])
        file.add_tensor(f"{match[1]}_v_b.weight", stored, (heads, value_dim, rank), values)
        if scale:
            for_each_head = (heads * scale.entry.values,), concatenated([scale.data] * heads)
            for side in "kv":
                file.add_tensor(f"{match[1]}_{side}_b.scale", scale, *for_each_head)


def _transposed(stored: Stored, rows: Bytes, count: int) -> Bytes:
    """So many rows of the tensor as columns. Blocks lie along rows, so the result is float16."""

    def compute() -> Bytes:
        values = reference.dequantize(copy_of(rows), stored.entry.format).reshape(count, -1)
        return np.ascontiguousarray(values.T, np.float16).reshape(-1).view(np.uint8)

    return computed(count * stored.entry.shape[-1] * np.float16().itemsize, compute)
