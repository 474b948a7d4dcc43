"""Runs the manual's page on PyTorch, and compares what it builds with dense models."""

import re

import gguf
import numpy as np
import pytest
import torch

from qdequant.formats import find_format
from tests.files.builders import write
from tests.oracle import tame_weights
from tests.pytorch.twins import DEVICE, error, packed_names, quantized
from tests.test_docs import TORCH_PAGE, examples

pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")
small_models = pytest.importorskip("tests.pytorch.small_models")

pytestmark = pytest.mark.filterwarnings("error:a packed weight stays frozen")

LLAMA_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    r"self_attn.(\w)_proj": r"attn_\1",
    r"mlp.(\w+)_proj": r"ffn_\1",
}


def store(model, name, rename=str, reorder=lambda name, rows: rows):
    """Writes the config and the GGUF, and gives the model the values that the file has."""
    stored, values = quantized(dict(model.named_parameters()))
    model.load_state_dict(values, strict=False)
    model.save_pretrained(name)
    rows = {key: reorder(key, tensor.data.reshape(*tensor.shape[:-1], -1)) for key, tensor in stored.items()}
    write(f"{name}.gguf", {rename(key): (np.ascontiguousarray(rows[key]), stored[key].qtype) for key in stored})
    return model.eval().to(DEVICE)


def llama_name(name):
    for pattern, replacement in LLAMA_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def interleaved(name, rows):
    """Row i of a head's first half goes before row i of its second."""
    if not re.search("[qk]_proj", name):
        return rows
    return rows[[head + half + i for head in range(0, len(rows), 16) for i in range(8) for half in (0, 8)]]


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("page"))
        patch.setattr(torch.cuda, "is_available", lambda: DEVICE == "cuda")
        dense = {"flux": store(small_models.flux(), "flux")}
        dense["llama"] = store(small_models.llama(), "llama", llama_name, interleaved)
        namespace = {"__name__": "__main__", "dense": dense, "folder": folder}
        for example in examples(TORCH_PAGE):
            exec(compile(example.tree, TORCH_PAGE, "exec"), namespace)
    return namespace


@pytest.mark.parametrize("name", ["flux", "llama"])
def test_loaded_and_offloaded_models(name, page):
    model, dense, (_, run) = page[name], page["dense"][name], small_models.MODELS[name]
    assert packed_names(model) >= {key for key, p in dense.named_parameters() if p.ndim == 2 and not p.shape[1] % 32}
    assert not any(model.get_parameter(key).requires_grad for key in packed_names(model))
    with torch.no_grad():
        assert error(run(model), run(dense)) < 4e-2


def test_the_adapter_has_learned_and_is_saved(page):
    saved = peft.load_peft_weights(str(page["folder"] / "adapter"))
    assert [bool(weight.any()) for name, weight in saved.items() if "lora_B" in name] == [True] * 7


def test_comfyuis_table(page):
    class TheirTensor(torch.Tensor):
        """It claims the values' shape."""

        shape = torch.Size([1, 1])

    page["use_qdequant"](table := {})
    assert {"Q4_K", "IQ2_XXS", "IQ3_S"} <= {qtype.name for qtype in table}
    for qtype, decode in table.items():
        data, values = tame_weights(find_format(qtype), (3, gguf.GGML_QUANT_SIZES[qtype][0]))
        blocks = torch.tensor(data, device=DEVICE).view(3, -1).as_subclass(TheirTensor)
        found = decode(blocks, *gguf.GGML_QUANT_SIZES[qtype], torch.float32)
        np.testing.assert_array_equal(found.cpu(), values)
