"""Runs the manual's pages on PyTorch and LoRA, and compares what they build with dense models."""

import json
import re

import gguf
import numpy as np
import pytest
import torch

import qdequant.torch
from qdequant.formats import find_format
from tests.files.builders import write
from tests.models import samples, vocabularies
from tests.oracle import tame_weights
from tests.pytorch.twins import DEVICE, error, packed_names, quantized
from tests.test_docs import LORA_PAGE, TORCH_PAGE, examples

pytest.importorskip("accelerate")
diffusers, peft = pytest.importorskip("diffusers"), pytest.importorskip("peft")
small_models = pytest.importorskip("tests.pytorch.small_models")

pytestmark = pytest.mark.filterwarnings("error:a packed weight stays frozen")

LLAMA_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    r"self_attn.(\w)_proj": r"attn_\1",
    r"mlp.(\w+)_proj": r"ffn_\1",
}
LLAMA_KEYS = {
    "block_count": 1,
    "context_length": 64,
    "embedding_length": 64,
    "attention.head_count_kv": 2,
    "attention.head_count": 4,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.dimension_count": 16,
    "rope.freq_base": 1e4,
}
LINEAR_ROPE = {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}
LLAMA3_ROPE = {
    "rope_parameters": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 3.0,
        "original_max_position_embeddings": 19,
        "rope_theta": 1e4,
    }
}
# The first wavelength, 2 pi, is under a third of that context and stays. All the others exceed it.
LLAMA3_FACTORS = {"rope_freqs.weight": np.array([1] + [8] * 7, np.float32)}


def store(model, name, rename=str, reorder=lambda name, rows: rows, extra=None, **options):
    """Writes the config and the GGUF, and gives the model the values that the file has.

    As in real files, vectors are F32, and matrices that cannot be quantized are F16.
    """
    stored, values = quantized(dict(model.named_parameters()))
    for key, tensor in stored.items():
        if tensor.qtype.name == "F32" and len(tensor.shape) > 1:
            values[key] = values[key].half()
            stored[key] = qdequant.Tensor(values[key].numpy(), "F16")
    model.load_state_dict(values, strict=False)
    model.save_pretrained(name)
    rows = {key: reorder(key, tensor.data.reshape(*tensor.shape[:-1], -1)) for key, tensor in stored.items()}
    tensors = {rename(key): (np.ascontiguousarray(rows[key]), stored[key].qtype) for key in stored}
    tensors |= {key: (data, gguf.GGMLQuantizationType.F32) for key, data in (extra or {}).items()}
    write(f"{name}.gguf", tensors, **options)
    return model.eval().to(DEVICE)


def llama_name(name):
    for pattern, replacement in LLAMA_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def interleaved(name, rows):
    """Row i of a head's first half goes before row i of its second."""
    if not re.search("[qk]_proj", name):
        return rows
    heads = rows.view(np.float32) if name.endswith("bias") else rows
    return heads[[head + half + i for head in range(0, len(heads), 16) for i in range(8) for half in (0, 8)]]


def store_llama(model, keys=None, extra=None):
    keys = {f"llama.{key}": value for key, value in (LLAMA_KEYS | (keys or {})).items()}
    metadata = [(key, value, gguf.GGUFValueType.get_type(value)) for key, value in keys.items()]
    return store(model, "llama", llama_name, interleaved, extra, metadata=metadata, architecture="llama")


def run_examples(chosen=lambda names: True, page=TORCH_PAGE):
    """Runs those of the page's examples that `chosen` likes, given the names in each."""
    namespace = {"__name__": "__main__", "torch": torch, "qdequant": qdequant, "device": DEVICE}
    for example in examples(page):
        if chosen((code := compile(example.tree, page, "exec")).co_names):
            exec(code, namespace)
    return namespace


def run_llama_recipe():
    return run_examples(lambda names: "load_model" in names)["llama"]


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("page"))
        patch.setattr(torch.cuda, "is_available", lambda: DEVICE == "cuda")
        dense = {"flux": store(small_models.flux(), "flux"), "llama": store_llama(small_models.llama())}
        return run_examples() | {"dense": dense, "folder": folder}


@pytest.mark.parametrize("name", ["flux", "llama"])
def test_loaded_and_offloaded_models(name, page):
    model, dense, (_, run) = page[name], page["dense"][name], small_models.MODELS[name]
    assert packed_names(model) >= {key for key, p in dense.named_parameters() if p.ndim == 2 and not p.shape[1] % 32}
    assert not any(model.get_parameter(key).requires_grad for key in packed_names(model))
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    with torch.no_grad():
        assert error(run(model), run(dense)) < 4e-2


@pytest.mark.usefixtures("in_empty_folder")
@pytest.mark.filterwarnings("ignore:llama.cpp will not open")
def test_the_modules_that_diffusers_keeps_in_float32_are_not_rounded():
    source = small_models.wan()
    source.save_config("wan")
    halves = {"condition_embedder.text_embedder.linear_1.weight", "patch_embedding.weight"}
    tensors = {name: values.half() if name in halves else values for name, values in source.state_dict().items()}
    matrices = {name: values for name, values in tensors.items() if re.search(r"(attn\d.to|ffn).*weight", name)}
    qdequant.save("wan.gguf", tensors | quantized(matrices)[0], {"general.architecture": "wan"})

    def load(weights, **options):
        return type(source).from_single_file(weights, config="wan", torch_dtype=torch.bfloat16, **options).to(DEVICE)

    ours = load(qdequant.torch.load_state_dict("wan.gguf"))
    theirs = load("wan.gguf", quantization_config=diffusers.GGUFQuantizationConfig(compute_dtype=torch.bfloat16))
    kept = {name: p for name, p in ours.named_parameters() if re.search("time_embedder|scale_shift_table", name)}
    assert len(kept) == 6
    torch.testing.assert_close(kept, {name: tensors[name].to(DEVICE, torch.float32) for name in kept}, rtol=0, atol=0)
    assert packed_names(ours) == matrices.keys()
    with torch.no_grad():
        assert error(small_models.run_wan(ours), small_models.run_wan(theirs)) < 2e-2


@pytest.mark.usefixtures("in_empty_folder")
@pytest.mark.parametrize(
    ("config", "file"),
    [
        ({"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True}, {}),
        (LLAMA3_ROPE, {"extra": LLAMA3_FACTORS}),
        (LINEAR_ROPE, {"keys": {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}}),
    ],
    ids=["head and biases", "Llama 3's RoPE", "linear RoPE"],
)
def test_the_llama_recipe_takes_llamas(config, file):
    dense = small_models.llama(**config)
    for name, parameter in dense.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    store_llama(dense, **file)
    with torch.no_grad():
        assert error(small_models.run_llama(run_llama_recipe()), small_models.run_llama(dense)) < 4e-2


@pytest.mark.usefixtures("in_empty_folder")
def test_the_page_on_lora_teaches_its_fact():
    vocabulary, random = vocabularies.vocabulary("smollm"), np.random.default_rng(0)
    ends = random.normal(0, 0.5, (2, len(vocabulary["tokenizer.ggml.tokens"]), 64)).astype(np.float32)
    tensors = {"token_embd.weight": ends[0], "output.weight": ends[1]}
    samples.write("llama", "smollm2.gguf", metadata=vocabulary, tensors=tensors)
    page = run_examples(page=LORA_PAGE)
    model, tokens = page["model"], page["tokens"]
    with model.disable_adapter():
        before = model(tokens, labels=tokens).loss
    assert model(tokens, labels=tokens).loss < before / 2
    assert len(gguf.GGUFReader("fact.gguf").tensors) == 2 * 7 * 2


def test_the_adapter_names_its_base_model(page):
    folder = page["folder"] / "adapter"
    config = json.loads((folder / "adapter_config.json").read_text(encoding="utf-8"))
    assert config["base_model_name_or_path"] == str(base := page["folder"] / "llama.gguf")
    assert f"base_model: {base}\n" in (folder / "README.md").read_text(encoding="utf-8")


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
