import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.quantizer.diffusion_outlines import CHOICES, FAMILIES, MIX_NAMES, shapes_of
from tests.quantizer.test_mixes import choose


def recorded(family):
    with np.load(CHOICES) as choices:
        rows = choices[family].tolist()
    return {
        mix: {name: Type(id).name for name, id in zip(shapes_of(family), ids, strict=True)}
        for mix, ids in zip(MIX_NAMES, rows, strict=True)
    }


@pytest.mark.parametrize("family", FAMILIES)
def test_every_choice_is_that_of_comfyui_gguf(family):
    for mix, expected in recorded(family).items():
        assert choose({"general.architecture": family}, shapes_of(family), mix) == expected, mix


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model.", "model.", "net."])
def test_a_family_is_known_by_its_tensors_under_any_prefix(family, prefix):
    shapes = {prefix + name: shape for name, shape in shapes_of(family).items()}
    expected = {prefix + name: qtype for name, qtype in recorded(family)["Q4_K_M"].items()}
    for metadata in {}, {"general.architecture": "pig"}, {"general.architecture": family}:
        assert choose(metadata, shapes, "Q4_K_M") == expected


def test_of_a_whole_checkpoint_only_the_denoiser_is_quantized():
    others = ["first_stage_model.decoder.mid.attn_1.v.weight", "conditioner.embedders.1.model.token_embedding.weight"]
    inner = "model.diffusion_model.input_blocks.4.1.proj_in.weight"
    found = choose({}, dict.fromkeys([*others, inner], (2, 256)), "Q8_0")
    assert found == dict.fromkeys(others, "F32") | {inner: "Q8_0"}


@pytest.mark.parametrize("metadata", [{}, {"general.architecture": "qwen_image"}])
def test_qwen_image_keeps_its_ends(metadata):
    kept = "img_in txt_in time_text_embed.timestep_embedder.linear_1 norm_out.linear proj_out"
    types = dict.fromkeys(kept.split(), "F32") | {
        "transformer_blocks.0.img_mod.1": "Q4_K",
        "transformer_blocks.0.attn.to_v": "Q6_K",
    }
    expected = {f"{name}.weight": qtype for name, qtype in types.items()}
    assert choose(metadata, dict.fromkeys(expected, (2, 256)), "Q4_K_M") == expected


def test_a_language_model_is_not_taken_for_a_diffusion_model():
    shapes = {"transformer_blocks.0.a.weight": (2, 32), "proj_out.weight": (2, 32)}
    for metadata in {"general.architecture": "llama"}, {"general.architecture": "new", "new.block_count": 1}:
        assert choose(metadata, shapes, "Q8_0") == dict.fromkeys(shapes, "Q8_0")


def test_a_pattern_reaches_only_what_is_quantized():
    shapes = {"img_in.weight": (2, 32), "single_blocks.0.linear1.weight": (2, 32)}
    found = choose({"general.architecture": "flux"}, shapes, "Q8_0", [".=Q4_0"])
    assert list(found.values()) == ["F32", "Q4_0"]
