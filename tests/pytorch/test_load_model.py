"""`load_model` against the logits of llama.cpp, of transformers' own models and of `Model`."""

import copy
import io
import math
import subprocess
import sys
import tracemalloc

import gguf
import numpy as np
import pytest
import torch

import qdequant.torch
from qdequant.files import model as stored_models
from qdequant.models.building import read_config
from qdequant.torch import Packed, compute
from qdequant.torch.read_only import ReadOnly
from tests.models import converted, recipes, samples, vocabularies
from tests.models.samples import TOKENS
from tests.pytorch import small_files
from tests.pytorch.small_files import DENSE, FUSIONS, PROMPT, load, logits, quantized_and_dense, values_of
from tests.pytorch.twins import DEVICE, error, saved_for_backward
from tests.support import planning_anew, to_host

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("error:a packed weight stays frozen", "ignore:packed weights on the CPU")

RANDOM = np.random.default_rng(0)
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 128}


def noise(*shape):
    return RANDOM.normal(0, 0.3, shape).astype(np.float32)


@pytest.fixture
def write(tmp_path):
    return lambda name, **changes: small_files.write(name, tmp_path / f"{len([*tmp_path.iterdir()])}.gguf", **changes)


@pytest.fixture
def without_emulator(monkeypatch):
    """The CPU's decoder is far quicker than emulated kernels. A GPU still runs its own."""
    monkeypatch.setattr(compute, "is_emulated", lambda: False)
    with planning_anew():
        yield


@pytest.mark.parametrize("name", ["llama", "llama-biases", "qwen2", "qwen3", "gemma3"])
def test_logits_are_llama_cpps(name, write):
    assert error(logits(load(write(name)), TOKENS), torch.tensor(samples.recorded_logits(name))) < 1e-3


@pytest.mark.parametrize("name", ["mistral3", "gemma4-small"])
def test_a_converted_model_comes_back(name):
    model = load(converted.FOLDER / f"{name}.gguf")
    assert error(logits(model, TOKENS), torch.tensor(converted.transformers_logits(name))) < 1e-4


def test_logits_are_those_of_model(write):
    path = write("qwen35_mtp")
    with qdequant.Model(path, k_bits=16, v_bits=16, speculate=None) as ours:
        assert error(logits(load(path), PROMPT[:6]), torch.tensor(to_host(ours.logits(PROMPT[:6])))) < 5e-3


def test_gemma4_whose_values_are_its_keys(write):
    """The sparse model without its experts, against transformers' class with that model's recipe."""
    sparse = [name for name in converted.tensors_of("gemma4-sparse") if "_exps" in name or "gate_inp" in name]
    sparse += [f"blk.{n}.{x}.weight" for n in (0, 1) for x in ("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")]
    model = load(write("gemma4-sparse", keys={"expert_count": None}, tensors=dict.fromkeys(sparse)))
    settings = copy.deepcopy(recipes.RECIPES["gemma4-sparse"].settings) | {"enable_moe_block": False}
    theirs = transformers.Gemma4ForCausalLM(transformers.Gemma4TextConfig(**recipes.COMMON | settings))
    theirs.load_state_dict(model.state_dict())
    assert error(logits(model), logits(theirs.to(DEVICE).eval())) < 1e-5


@pytest.mark.parametrize(
    ("name", "keys", "divisors", "rope_type"),
    [
        ("qwen2", {"rope.scaling.factor": 4.0}, None, "linear"),
        ("qwen2", YARN | {"rope.scaling.yarn_beta_fast": 8.0, "rope.scaling.attn_factor": 0.8}, None, "yarn"),
        ("qwen2", YARN | {"rope.scaling.yarn_truncate": False}, None, "longrope"),
        ("qwen2", {"rope.scaling.attn_factor": 0.8}, None, "longrope"),
        ("qwen2", {"rope.scaling.factor": 4.0}, np.linspace(1, 3, 16, dtype=np.float32), "longrope"),
        ("qwen2", YARN, np.linspace(1, 3, 16, dtype=np.float32), "longrope"),
        ("qwen35", YARN, None, "yarn"),
        ("qwen35", {}, np.linspace(1, 3, 8, dtype=np.float32), "longrope"),
        ("mistral3", {"rope.scaling.type": None, "rope.scaling.factor": None}, None, "yarn"),
    ],
)
def test_rope_turns_as_in_model(name, keys, divisors, rope_type, write):
    path = write(name, keys=keys, tensors={"rope_freqs.weight": divisors})
    model, rope = load(path), read_config(stored_models.read_model(path))[0].rope
    assert model.config.rope_parameters["rope_type"] == rope_type
    logits(model, TOKENS * 7)  # past the context, where LongRoPE takes its other list
    expected = rope.frequencies(divisors) * (math.tau / 2**32)
    np.testing.assert_allclose(model.model.rotary_emb.inv_freq.cpu(), expected, rtol=1e-5)
    assert model.model.rotary_emb.attention_scaling == pytest.approx(rope.magnitude)


def test_llama_3_gets_its_own_rope_back(write):
    published = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "original_max_position_embeddings": 8192}
    published |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = transformers.LlamaConfig(head_dim=32, rope_parameters=dict(published), max_position_embeddings=2**17)
    scaled, _ = transformers.ROPE_INIT_FUNCTIONS["llama3"](config)
    divisors = (5e5 ** -(torch.arange(16) / 16) / scaled).numpy()
    path = write(
        "llama", keys={"rope.freq_base": 5e5, "context_length": 2**17}, tensors={"rope_freqs.weight": divisors}
    )
    assert load(path).config.rope_parameters == pytest.approx(published)


def test_gemma_3_27b_has_its_own_scale_and_windows_are_optional(write):
    layer = {name: values for name, values in samples.SAMPLES["gemma3"].tensors().items() if "blk.1." in name}
    layers = {name.replace("blk.1.", f"blk.{n}."): values for n in range(62) for name, values in layer.items()}
    model = load(write("gemma3", keys={"block_count": 62, "attention.sliding_window": None}, tensors=layers))
    assert (model.config.query_pre_attn_scalar, set(model.config.layer_types)) == (64 // 4, {"full_attention"})
    assert logits(model, PROMPT[:2]).isfinite().all()


@pytest.mark.usefixtures("without_emulator")
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")  # older versions have no other
@pytest.mark.parametrize("name", DENSE)
def test_quantized_weights_stay_packed_through_generating_and_training(name, write):
    packed_path, dense_path = quantized_and_dense(write(name))
    model, dense = load(packed_path), load(dense_path)
    matrices = [p for p in model.parameters() if p.ndim == 2 and not p.shape[1] % 32]
    assert all(isinstance(p, ReadOnly) and not p.requires_grad for p in matrices)
    assert sum(p.nbytes for p in matrices) < 0.3 * sum(4 * p.numel() for p in matrices)
    assert not any(tensor.is_meta for tensor in [*model.parameters(), *model.buffers()])
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == name.startswith("gemma")
    assert not model.training

    tokens = torch.tensor([PROMPT], device=DEVICE)
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    generated = model.generate(tokens, **options)
    assert error(torch.cat(generated.logits), logits(dense, generated.sequences[0].tolist())[-3:-1]) < 5e-3

    def gradients(model, checkpoints):
        torch.manual_seed(0)
        tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
        if checkpoints:
            tuned.gradient_checkpointing_enable()
        tuned.train()(tokens, labels=tokens).loss.backward()
        return torch.cat([p.grad.flatten() for p in tuned.parameters() if p.requires_grad])

    assert error(gradients(model, checkpoints=True), gradients(dense, checkpoints=False)) < 2e-2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_kernels_in_16_bits(dtype, write):
    packed, dense = quantized_and_dense(write("llama-biases"))
    model = qdequant.torch.load_model(packed, dtype=dtype).to(DEVICE)
    assert {p.dtype for p in model.parameters()} == {model.config.dtype} == {dtype}
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert error(logits(model, PROMPT[:3]), logits(load(dense), PROMPT[:3])) < 4e-2


@pytest.mark.usefixtures("without_emulator")
def test_columns_reordered_within_blocks_act_as_any_packed_weight(write):
    packed, dense = quantized_and_dense(write("qwen35"))
    layer, expected = (load(path).model.layers[0].linear_attn.out_proj for path in (packed, dense))
    x = torch.randn(3, 256, device=DEVICE, requires_grad=True)
    assert [tensor.dtype for tensor in saved_for_backward(lambda: layer(x))] == [torch.uint8]

    torch.save(layer.state_dict(), stream := io.BytesIO())
    (restored := copy.deepcopy(expected)).load_state_dict(torch.load(io.BytesIO(stream.getvalue())), assign=True)
    offloaded = pytest.importorskip("accelerate").cpu_offload(copy.deepcopy(layer).cpu(), execution_device=DEVICE)
    assert error(offloaded(x), expected(x)) < 2e-3
    for twin in restored, copy.deepcopy(layer).half().cpu().to(DEVICE, torch.float32):
        assert twin.weight.nbytes == 64 * 144
        assert error(twin(x), expected(x)) < 2e-3
    assert error(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), expected(x)) < 2e-3
    torch.compiler.reset()
    assert copy.deepcopy(layer).to("meta").weight.is_meta
    assert torch.equal(copy.deepcopy(layer).double().weight, expected.weight.double())
    assert torch.equal(qdequant.torch.unpack(layer).weight, expected.weight)


@pytest.mark.usefixtures("without_emulator")
def test_columns_reordered_by_whole_blocks_are_packed(write):
    qtype = gguf.GGMLQuantizationType.Q8_0
    data = gguf.quants.quantize(noise(64, 256), qtype)
    paths = (
        write("qwen35", tensors={"blk.0.ssm_out.weight": own}) for own in ((data, qtype), gguf.dequantize(data, qtype))
    )
    packed, dense = (load(path).model.layers[0].linear_attn.out_proj.weight for path in paths)
    assert isinstance(packed, Packed)
    assert torch.equal(packed.dequantize(), dense)


@pytest.mark.parametrize("name", ["llama", "qwen35", "gemma4-small"])
def test_fused_matrices(name, write):
    path = write(name)
    assert error(logits(load(small_files.fused(path, FUSIONS))), logits(load(path))) < 1e-6


def test_biases_that_the_file_lacks_are_zero_and_those_that_the_config_lacks_are_added(write):
    biases = {"blk.0.attn_k.bias": noise(64), "blk.1.ffn_up.bias": noise(96)}
    model = load(write("qwen3", tensors=biases))
    found = {name: p.detach().cpu().numpy() for name, p in model.named_parameters() if "bias" in name and p.any()}
    np.testing.assert_equal(list(found.values()), list(biases.values()))
    assert list(found) == ["model.layers.0.self_attn.k_proj.bias", "model.layers.1.mlp.up_proj.bias"]


def test_ollamas_spellings(write):
    embedding = samples.SAMPLES["gemma3"].tensors()["token_embd.weight"]
    keys = {"rope.freq_base": None, "rope.global.freq_base": 500.0, "rope.local.freq_base": 1e4}
    tensors = {"v.blk.0.attn_q.weight": noise(2, 3), "token_embd.weight": np.vstack([embedding, embedding[:7]])}
    metadata = {"tokenizer.ggml.tokens": [str(token) for token in range(samples.VOCABULARY)]}
    model = load(write("gemma3", keys=keys, tensors=tensors, metadata=metadata))
    assert error(logits(model, TOKENS), torch.tensor(samples.recorded_logits("gemma3"))) < 1e-3


def test_shards_open_files_and_hub_names(write, tmp_path, monkeypatch):
    writer = gguf.GGUFWriter(tmp_path / "split.gguf", "qwen3", split_max_tensors=9)
    for key, value in samples.SAMPLES["qwen3"].metadata().items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in values_of(whole := write("qwen3")).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    with qdequant.open(whole) as file:
        from_open_file = load(file)
    monkeypatch.setattr(stored_models, "local_path", {"hf.co/a/b": str(tmp_path / "split-00002-of-00003.gguf")}.get)
    assert torch.equal(logits(load("hf.co/a/b")), logits(from_open_file))


def test_special_tokens_are_the_files(write):
    metadata = vocabularies.changed("llama2", padding_token_id=6, suppress_tokens=[7, 9])
    ends = {f"{name}.weight": noise(len(metadata["tokenizer.ggml.tokens"]), 64) for name in ("token_embd", "output")}
    model = load(write("llama", metadata=metadata, tensors=ends))
    assert (model.config.bos_token_id, model.config.eos_token_id, model.config.pad_token_id) == (0, 1, 6)
    assert model.generation_config.eos_token_id == sorted(vocabularies.recorded("llama2")["stops"])
    assert model.generation_config.suppress_tokens == [7, 9]
    bare = load(write("llama")).generation_config
    assert (bare.bos_token_id, bare.eos_token_id, bare.pad_token_id) == (None, None, None)


def test_the_host_never_holds_the_dense_weights(write):
    qtype, rows = gguf.GGMLQuantizationType.Q4_0, 2**16
    table = np.tile(gguf.quants.quantize(noise(64, 64), qtype), (rows // 64, 1)), qtype
    path = write("llama", tensors={"token_embd.weight": table, "output.weight": table})
    load(write("llama"))  # for its imports
    tracemalloc.start()  # which sees NumPy's arrays
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        qdequant.torch.load_model(path)
    _, numpy_peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert max(numpy_peak, *(event.cpu_memory_usage for event in profile.events())) < rows * 64


NARROW_MLP = {"blk.1.ffn_gate.weight": noise(32, 64), "blk.1.ffn_up.weight": noise(32, 64)}
NARROW_MLP |= {"blk.1.ffn_down.weight": noise(64, 32)}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gpt-oss", {}, "architectures llama, .*found 'gpt-oss'"),
        ("qwen3moe", {}, "found 'qwen3moe'"),
        ("llama", {"metadata": {"general.architecture": "granite"}}, "found 'granite'"),
        ("llama-experts", {}, "dense models, found llama.expert_count = 4"),
        ("gemma4-sparse", {}, "gemma4.expert_count"),
        ("llama", {"keys": {"final_logit_softcapping": 30.0}}, "final_logit_softcapping .* found 30"),
        ("qwen2", {"keys": {"rope.dimension_count": 16}}, "rope.dimension_count .* 32, found 16"),
        ("llama", {"keys": {"attention.head_count": 6}}, "head_count to divide the 64 channels, found 6"),
        ("llama", {"tensors": NARROW_MLP}, r"ffn_down .* found \[96, 32\]"),
        ("llama", {"tensors": {"blk.0.ffn_up.scale": noise(1)}}, "blk.0.ffn_up.scale has no part"),
        ("gemma3", {"tensors": {"output.bias": noise(96)}}, "output.bias has no part"),
        ("qwen35", {"keys": {"attention.layer_norm_rms_epsilon": 0.06}}, "1e-6, found .*epsilon = 0.06"),
        ("qwen35", {"tensors": {"blk.0.ssm_a": np.full(8, 0.5, np.float32)}}, "ssm_a to be negative, found 0.5"),
        ("gemma4-small", {"keys": {"attention.sliding_window_pattern": [False, True] * 2}}, "last layer"),
        ("gemma4-small", {"keys": {"rope.dimension_count_swa": 16}}, "dimension_count_swa .* found 16"),
    ],
)
def test_what_transformers_lacks_is_refused(name, changes, message, write):
    with pytest.raises(NotImplementedError, match=message):
        load(write(name, **changes))


@pytest.mark.parametrize(
    ("name", "tensors", "message"),
    [
        ("llama", {"blk.1.ffn_norm.weight": None}, "lacks the tensor blk.1.ffn_norm.weight"),
        ("llama", {"blk.1.attn_v.weight": noise(32, 64)}, r"attn_v.weight must have the shape 64 x 64, found \(32"),
        ("llama", {"rope_freqs.weight": -np.ones(16, np.float32)}, "must be positive"),
        ("qwen35", {"blk.0.ssm_dt.bias": None}, "lacks the tensor blk.0.ssm_dt.bias"),
        ("gemma4-small", {"rope_freqs.weight": None}, "lacks the tensor rope_freqs"),
    ],
)
def test_a_bad_file_is_refused(name, tensors, message, write):
    with pytest.raises(qdequant.FormatError, match=message):
        load(write(name, tensors=tensors))


def test_a_bad_dtype_is_refused(write):
    with pytest.raises(TypeError, match="dtype"):
        qdequant.torch.load_model(write("llama"), dtype=torch.int8)


def test_transformers_and_peft_are_optional():
    program = """
import sys
sys.modules.update(transformers=None, peft=None)
import qdequant.torch
assert not [name for name in sys.modules if name.startswith(("qdequant.models", "qdequant.torch.hf"))]
for call in lambda: qdequant.torch.load_model("absent"), lambda: qdequant.torch.save_adapter(None, "absent"):
    try:
        call()
    except ImportError as error:
        print(error)
"""
    lines = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert lines.splitlines() == [
        "load_model needs transformers: pip install 'qdequant[transformers]'",
        "save_adapter needs peft: pip install 'qdequant[transformers]'",
    ]
