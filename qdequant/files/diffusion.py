"""The families of diffusion models that ComfyUI-GGUF loads: how to recognize each, and which layers stay precise."""

import re
from collections.abc import Collection
from typing import NamedTuple

from qdequant.formats import Format, find_format


class Family(NamedTuple):
    marker: str
    """A pattern for the start of a tensor's name. It identifies the family in a file that does not name its own."""
    kept: str
    """A pattern for the input, embedding and output layers, whose quantization breaks the images."""


_FLUX_ENDS = r"((txt|img|time|vector|guidance)_in|final_layer)\."
_UNET = Family(
    r"input_blocks\.|label_emb\.0\.0\.|down_blocks\.0\.downsamplers\.",
    r"((class|time|add)_embedding|time_embed|label_emb|conv_in|conv_out)\.|^(input_blocks\.0\.0|out\.2)\.weight$",
)
FAMILIES = {
    "flux": Family(r"double_blocks\.\d+\.img_attn\.", _FLUX_ENDS),
    "hyvid": Family(r"double_blocks\.\d+\.img_attn_", _FLUX_ENDS),
    "sd3": Family(r"joint_blocks\.", r"(final_layer|time_text_embed|[txy]_embedder)\."),
    "aura": Family(
        r"double_layers\.", r"(t_embedder|init_x_linear)\.|^(modF\.1|cond_seq_linear|final_linear)\.weight$"
    ),
    "hidream": Family(
        r"double_stream_blocks\.\d+\.block\.ff_i\.",
        r"([ptx]_embedder|final_layer|caption_projection)\.|\.ff_i\.gate\.weight",
    ),
    "cosmos": Family(
        r"blocks\.\d+\.adaln_modulation_cross_attn\.", r"(([ptx]|pos)_embedder|t_embedding_norm|final_layer)\."
    ),
    "ltxv": Family(
        r"adaln_single\.emb\.", r"(adaln_single|caption_projection|patchify_proj|proj_out)\.|scale_shift_table"
    ),
    "wan": Family(r"head\.modulation", r"(modulation|(patch|text|time)_embedding|time_projection|img_emb|head)\."),
    "sdxl": _UNET,
    "sd1": _UNET,
    "lumina2": Family(r"context_refiner\.", r"(([tx]|cap)_embedder|final_layer|(context|noise)_refiner)\."),
    "qwen_image": Family(r"transformer_blocks\.\d+\.img_mod\.", r"^(img|txt)_in\."),
}
"""The families by `general.architecture`. ComfyUI-GGUF's quantizer lacks Qwen-Image, so that follows Flux."""

_DIFFUSERS = Family(
    r"(joint_)?transformer_blocks\.|condition_embedder\.",
    r"^((x|context|condition)_embedder|(pos|patch|time|time_text|time_guidance|time_caption)_embed|patch_embedding"
    r"|time_step_proj|caption_projection|proj_in|norm_out|proj_out)\.",
)
"""Any transformer under diffusers' names, which are much the same in all families."""

_PREFIXES = ("model.diffusion_model.", "model.", "net.")
"""Where a checkpoint has its denoiser. It may hold a VAE and text encoders beside that."""


class DiffusionModel(NamedTuple):
    family: Family
    prefix: str

    def keeps(self, name: str) -> bool:
        """Whether a tensor must stay unquantized: it is outside the denoiser, or in a layer at either end of that."""
        pattern = f"{self.family.kept}|{_DIFFUSERS.kept}"
        return not name.startswith(self.prefix) or bool(re.search(pattern, name.removeprefix(self.prefix)))

    def runnable_format(self, name: str, shape: tuple[int, ...], format: Format) -> Format:
        """`format`, or F32 where ComfyUI would take a tensor's bytes for its values.

        It decodes types other than F32 and F16 only in layers that it replaces, such as `Linear` and `Conv2d`, and
        vectors of BF16 anywhere.
        """
        if self.family is _DIFFUSERS or not name.startswith(self.prefix) or format.name == "F16":
            return format
        if len(shape) <= 1:
            is_decoded = format.name == "BF16"
        else:
            is_bare_parameter = not name.endswith(".weight") or name.endswith(".ff_i.gate.weight")
            is_decoded = not is_bare_parameter and len(shape) <= 4
        return format if is_decoded else find_format("F32")


def find_diffusion_model(architecture: str, names: Collection[str]) -> DiffusionModel | None:
    """A file's family, by its architecture or else its tensors' names: stable-diffusion.cpp states no architecture."""
    prefix = next((prefix for prefix in _PREFIXES if any(name.startswith(prefix) for name in names)), "")
    if architecture in FAMILIES:
        return DiffusionModel(FAMILIES[architecture], prefix)
    for family in (*FAMILIES.values(), _DIFFUSERS):
        if any(map(re.compile(f"{re.escape(prefix)}(?:{family.marker})").match, names)):
            return DiffusionModel(family, prefix)
    return None
