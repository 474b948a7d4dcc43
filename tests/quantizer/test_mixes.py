import re

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from qdequant import FormatError
from qdequant.files.header import Entry
from qdequant.formats import find_format
from qdequant.quantizer.choices import Override, choose_types
from qdequant.quantizer.mixes import MIXES
from tests.quantizer.outlines import CHOICES, MIX_NAMES, OUTLINES


def choose(metadata, shapes, mix, overrides=(), has_imatrix=False, stored=Type.F32):
    entries = [Entry(name, stored, shape, 0, 0) for name, shape in shapes.items()]
    pairs = (override.split("=") for override in overrides)
    overrides = [Override(re.compile(pattern, re.IGNORECASE), find_format(qtype)) for pattern, qtype in pairs]
    choices = choose_types(metadata, entries, MIXES[mix], overrides, has_imatrix)
    return {name: choices[name].format.name if name in choices else stored.name for name in shapes}


@pytest.mark.parametrize("name", OUTLINES)
def test_every_choice_is_that_of_llama_quantize(name):
    outline = OUTLINES[name]
    metadata, shapes = outline.metadata(), outline.shapes()
    with np.load(CHOICES) as choices:
        recorded = choices[name].tolist()
    for mix, both in zip(MIX_NAMES, recorded, strict=True):
        if outline.overrides and mix in ("F32", "F16", "BF16"):  # where llama-quantize drops them without a word
            continue
        for has_imatrix, ids in enumerate(both):
            expected = {tensor: Type(id).name for tensor, id in zip(shapes, ids, strict=True)}
            assert choose(metadata, shapes, mix, outline.overrides, has_imatrix) == expected, (mix, has_imatrix)


@pytest.mark.parametrize("name", sorted(MIXES.keys() - set(MIX_NAMES)))
def test_any_other_name_is_one_type_throughout(name):
    outline = OUTLINES["grouped"]
    assert set(choose(outline.metadata(), outline.shapes(), name).values()) == {name, "F32"}


@pytest.mark.parametrize("mix", ["Q8_0", "Q4_K_M", "IQ4_NL", "MXFP4"])
def test_rows_that_no_block_fits_become_float16(mix):
    assert choose({}, {"output.weight": (2, 48), "w.weight": (2, 48)}, mix) == {
        "output.weight": "F16",
        "w.weight": "F16",
    }


def test_overrides_hold_in_a_file_of_floats():
    shapes = {"a.weight": (2, 32), "b.weight": (2, 32)}
    assert choose({}, shapes, "F16", ["^a=Q8_0"]) == {"a.weight": "Q8_0", "b.weight": "F16"}


@pytest.mark.parametrize(
    ("architecture", "part"),
    [
        ("glm5-next", "ssm_f_a"),
        ("inkling2", "attn_rel_bias"),
        ("kimi-k31", "indexer.attn_q_b"),
        ("limite", "attn_ve_gate"),
        ("metis16", "attn_pass_lora_a"),
        ("xing4_0", "hc_attn_fn"),
        ("zaya1", "ffn_router_down"),
    ],
)
def test_some_tensors_are_left_alone_in_one_architecture_only(architecture, part):
    shapes = {f"blk.0.{part}.weight": (2, 32)}
    found = [choose({"general.architecture": name}, shapes, "Q8_0").popitem()[1] for name in (architecture, "llama")]
    assert found == ["F32", "Q8_0"]


@pytest.mark.parametrize(
    ("architecture", "part"),
    [
        ("glm5-next", "attn_q_a"),
        ("glm5-next", "nextn.eh_proj"),
        ("muse-spark", "ffn_latent_up"),
        ("muse-spark", "attn_gate"),
    ],
)
def test_some_tensors_keep_eight_bits_in_one_architecture_only(architecture, part):
    shapes = {f"blk.0.{part}.weight": (2, 256)}
    found = [choose({"general.architecture": name}, shapes, "Q4_K_M").popitem()[1] for name in (architecture, "llama")]
    assert found == ["Q8_0", "Q4_K"]


def test_a_norm_of_several_rows_is_left_alone():
    """llama-quantize cuts this one, and llama.cpp then aborts."""
    shapes = {"blk.0.ple_norm_key.weight": (4, 32)}
    assert choose({"general.architecture": "qwen4exp"}, shapes, "Q8_0") == dict.fromkeys(shapes, "F32")


def test_integers_are_left_alone():
    assert choose({}, {"table.weight": (2, 32)}, "Q8_0", stored=Type.I32) == {"table.weight": "I32"}


def test_a_file_without_settings_has_as_many_layers_as_it_names():
    outline = OUTLINES["dense"]
    assert choose({}, outline.shapes(), "Q4_K_M") == choose(outline.metadata(), outline.shapes(), "Q4_K_M")


def test_a_setting_that_is_no_count():
    with pytest.raises(FormatError, match=r"'x\.block_count' must be a count, found 'many'"):
        choose({"general.architecture": "x", "x.block_count": "many"}, {}, "Q4_K_M")
