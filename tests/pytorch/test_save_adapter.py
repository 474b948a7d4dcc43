"""`save_adapter`: the file, added to its base as llama.cpp adds it, must give PEFT's logits."""

import dataclasses
import http.server
import threading

import gguf
import numpy as np
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import qdequant.torch
from qdequant.files import saving
from tests.pytorch import small_files
from tests.pytorch.small_files import DENSE, FUSIONS, load, logits, values_of, with_tensors
from tests.pytorch.twins import DEVICE, error

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    return {name: small_files.write(name, folder / f"{name}.gguf") for name in DENSE}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "lora.gguf"


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)


def trained(model):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".lora_" in name:
                parameter.normal_(0, 0.1)
    return model.eval()


def tuned(base, **options):
    return trained(peft.get_peft_model(load(base), lora(**options)))


def assert_file_gives_the_logits(model, base, out):
    """By the arithmetic and the shapes of llama.cpp's llama-adapter.cpp and llama-graph.cpp."""
    qdequant.torch.save_adapter(model, out)
    weights, adapter = values_of(base), values_of(out)
    alpha = gguf.GGUFReader(out).fields["adapter.lora.alpha"].contents()
    for name in {name.rpartition(".")[0] for name in adapter}:
        a, b = adapter[f"{name}.lora_a"], adapter[f"{name}.lora_b"]
        product = a @ b.T if name.endswith("token_embd.weight") else b @ a
        assert product.shape == weights[name].shape
        weights[name] = weights[name] + alpha / b.shape[1] * product
    expected = logits(model)
    assert error(logits(load(with_tensors(base, out.with_suffix(".merged"), weights))), expected) < 1e-4
    assert error(logits(load(base)), expected) > 1e-2


@pytest.mark.filterwarnings("ignore:llama.cpp loads the LoRA")
@pytest.mark.parametrize("name", DENSE)
def test_every_matrix(name, bases, out):
    assert_file_gives_the_logits(tuned(bases[name]), bases[name], out)


def test_the_form_is_the_converters(bases, out):
    model = tuned(bases["llama"], target_modules=r".*\.1\..*[kv]_proj")
    qdequant.torch.save_adapter(model, out)
    fields = {key: field for key, field in gguf.GGUFReader(out).fields.items() if not key.startswith("GGUF.")}
    assert {key: field.contents() for key, field in fields.items()} == {
        "general.architecture": "llama",
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": 6,
    }
    assert fields["adapter.lora.alpha"].types == [gguf.GGUFValueType.FLOAT32]
    own = {name.partition("attn.")[2]: p.detach().cpu().numpy() for name, p in model.named_parameters()}
    paired = [head + half + channel for head in (0, 32) for channel in range(16) for half in (0, 16)]
    expected = {
        "blk.1.attn_k.weight.lora_a": own["k_proj.lora_A.default.weight"],
        "blk.1.attn_k.weight.lora_b": own["k_proj.lora_B.default.weight"][paired],
        "blk.1.attn_v.weight.lora_a": own["v_proj.lora_A.default.weight"],
        "blk.1.attn_v.weight.lora_b": own["v_proj.lora_B.default.weight"],
    }
    np.testing.assert_equal(values_of(out), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True},
        {"rank_pattern": {"q_proj": 7}, "alpha_pattern": {"k_proj": 19, "q_proj": 2}},
        {"lora_alpha": 0, "alpha_pattern": {"v_proj": 5}},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"init_lora_weights": "mica"},
        {"init_lora_weights": "orthogonal", "lora_dropout": 0.5},
        {"velora_config": {"num_groups": 4}},
    ],
    ids=str,
)
def test_options(options, bases, out):
    assert_file_gives_the_logits(tuned(bases["llama"], **options), bases["llama"], out)


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_a_fused_base_gets_fused_loras(name, bases, out):
    base = small_files.fused(bases[name], FUSIONS)
    targets = ["q_proj", "v_proj", "in_proj_z", "in_proj_a", "in_proj_b"]
    assert_file_gives_the_logits(tuned(base, target_modules=targets, rank_pattern={"v_proj": 3}), base, out)


def test_gemmas_embedding_if_it_is_not_tied(tmp_path, out):
    head = np.random.default_rng(0).normal(0, 0.1, (96, 64)).astype(np.float32)
    base = small_files.write("gemma3", tmp_path / "base.gguf", tensors={"output.weight": head})
    assert_file_gives_the_logits(tuned(base, target_modules=["embed_tokens"]), base, out)


def test_what_llama_cpp_ignores_gets_a_warning(bases, out):
    model = tuned(bases["gemma4-small"], target_modules=["embed_tokens_per_layer", "per_layer_model_projection"])
    with pytest.warns(UserWarning, match="per_layer_token_embd.weight and per_layer_model_proj.weight, but does not"):
        assert_file_gives_the_logits(model, bases["gemma4-small"], out)


def test_the_file_follows_what_the_model_now_applies(bases, out):
    model = tuned(base := bases["llama"], target_modules=["q_proj", "up_proj"])
    model.add_adapter("second", lora(r=3, lora_alpha=11, target_modules=["q_proj", "k_proj"]))
    model.add_adapter("unused", lora(use_dora=True, target_modules=["q_proj"]))
    trained(model).set_adapter("second")
    assert_file_gives_the_logits(model, base, out)
    model.base_model.set_adapter(["default", "second"])
    assert_file_gives_the_logits(model, base, out)
    with peft.helpers.rescale_adapter_scale(model, 0.4):
        assert_file_gives_the_logits(model, base, out)
    model.merge_adapter(["default"])
    assert_file_gives_the_logits(model, base, out)
    model.unmerge_adapter()
    with model.disable_adapter(), pytest.raises(ValueError, match="active and enabled, found none among"):
        qdequant.torch.save_adapter(model, out)


def test_packed_weights_in_bfloat16_give_the_same_file(bases, out):
    def saved(model):
        torch.manual_seed(0)
        qdequant.torch.save_adapter(trained(peft.get_peft_model(model, lora())), out)
        return out.read_bytes()

    packed, dense = small_files.quantized_and_dense(bases["qwen35"])
    assert saved(qdequant.torch.load_model(packed, device=DEVICE)) == saved(load(dense))


@pytest.mark.parametrize("wrap", [torch.compile, checkpoint_wrapper])
def test_wrapped_layers_give_the_same_file(wrap, bases, out):
    model = tuned(bases["llama"], target_modules=["q_proj", "up_proj", "lm_head"])
    qdequant.torch.save_adapter(model, out)
    expected, layers, inner = out.read_bytes(), model.get_decoder().layers, model.get_base_model()
    layers[0], layers[1].mlp.up_proj = wrap(checkpoint_wrapper(layers[0])), wrap(layers[1].mlp.up_proj)
    inner.lm_head = wrap(inner.lm_head)
    qdequant.torch.save_adapter(model, out)
    assert out.read_bytes() == expected


def ordinary_mistral(base):
    own, shared = load(base), {field.name for field in dataclasses.fields(transformers.MistralConfig)}
    config = transformers.MistralConfig(**{key: value for key, value in own.config.to_dict().items() if key in shared})
    (model := transformers.MistralForCausalLM(config)).load_state_dict(own.state_dict())
    return model.to(DEVICE)


def test_an_ordinary_model_with_transformers_own_adapters(bases, out):
    model = ordinary_mistral(bases["llama"])
    model.add_adapter(lora())
    assert_file_gives_the_logits(trained(model), bases["llama"], out)


def test_a_model_with_a_vision_tower(bases, out):
    text = load(bases["gemma3"])
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text.config.to_dict(), vision_config=vision)
    model = transformers.Gemma3ForConditionalGeneration(config).to(DEVICE)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model = peft.get_peft_model(model, lora(target_modules=["q_proj"]))
    trained(model.get_decoder())
    qdequant.torch.save_adapter(model, out)
    assert set(values_of(out)) == {f"blk.{layer}.attn_q.weight.lora_{side}" for layer in (0, 1) for side in "ab"}
    with pytest.raises(NotImplementedError, match=r"found a LoRA on model\.vision_tower"):
        qdequant.torch.save_adapter(trained(model), out)


def assert_refused(model, out, message, error=NotImplementedError):
    out.write_bytes(b"earlier")
    with pytest.raises(error, match=message):
        qdequant.torch.save_adapter(model, out)
    assert [path.read_bytes() for path in out.parent.iterdir()] == [b"earlier"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {"use_dora": True}, "DoRA, found use_dora=True"),
        ("llama-biases", {"bias": "all"}, "found bias='all'"),
        ("llama-biases", {"lora_bias": True}, "found lora_bias=True"),
        ("llama", {"modules_to_save": ["lm_head"]}, "found modules_to_save=.'lm_head'"),
        ("llama", {"trainable_token_indices": [3]}, "found trainable_token_indices"),
        ("llama", {"alora_invocation_tokens": [3], "task_type": "CAUSAL_LM"}, "aLoRA"),
        ("llama", {"layer_replication": [(0, 2), (1, 2)]}, "found layer_replication"),
        ("llama", {"target_modules": [], "target_parameters": ["up_proj.weight"]}, "found target_parameters"),
        ("llama", {"init_lora_weights": "pissa_niter_1"}, "found init_lora_weights='pissa_niter_1'"),
        ("llama", {"init_lora_weights": "olora"}, "found init_lora_weights='olora'"),
        ("llama", {"kasa_config": {}}, "KaSA"),
        ("llama", {"monteclora_config": {}}, "found monteclora_config"),
        ("gemma3", {"target_modules": ["lm_head"]}, "tied, found one on lm_head"),
        ("gemma3", {"target_modules": ["embed_tokens"]}, "tied, found one on model.embed_tokens"),
        ("qwen35", {"target_modules": ["conv1d"], "r": 384}, "a convolution in model.layers.0.linear_attn.conv1d"),
    ],
)
def test_what_the_form_cannot_hold_is_refused(name, options, message, bases, out):
    assert_refused(tuned(bases[name], **options), out, message)


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_a_base_with_an_earlier_lora_merged_in_is_refused(name, bases, out):
    packed, _ = small_files.quantized_and_dense(bases[name])
    base = qdequant.torch.unpack(qdequant.torch.load_model(packed, device=DEVICE))
    first = trained(peft.get_peft_model(base, lora()))
    for step in first.merge_adapter, first.unmerge_adapter:  # which only round, in bfloat16
        step()
        qdequant.torch.save_adapter(first, out)
    second = trained(peft.get_peft_model(first.merge_and_unload(), lora(target_modules=["up_proj"])))
    assert_refused(second, out, r"weights that load_model gave it, found others in model\.layers\.0", ValueError)
    second.merge_adapter()
    assert_refused(second, out, "weights that load_model gave it", ValueError)


def test_a_base_that_lost_a_layer_is_refused(bases, out):
    model, ordinary = tuned(bases["llama"]), peft.get_peft_model(ordinary_mistral(bases["llama"]), lora())
    del model.get_decoder().layers[1], ordinary.get_decoder().layers[0]
    assert_refused(ordinary, out, "the 2 layers of its config, found 1", ValueError)
    model.config.num_hidden_layers = 1
    assert_refused(model, out, r"weights that load_model gave it, found none in model\.layers\.1", ValueError)


def test_an_unused_adapter_that_changed_the_base_is_refused(bases, out):
    model = tuned(bases["llama"])
    model.add_adapter("other", lora(init_lora_weights="pissa", target_modules=["q_proj"]))
    assert_refused(model, out, "'pissa' in the adapter 'other'")


@pytest.mark.parametrize(
    "config",
    [
        peft.IA3Config(),
        peft.AdaLoraConfig(total_step=1),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_other_kinds_are_refused(config, bases, out):
    assert_refused(peft.get_peft_model(load(bases["llama"]), config), out, f"LORA, found {config.peft_type.value}")


def test_other_models_and_values_are_refused(bases, out):
    model = tuned(bases["llama"])
    with pytest.raises(ValueError, match="another file than the base"):
        qdequant.torch.save_adapter(model, bases["llama"])
    model.get_decoder().layers[1].mlp.up_proj.lora_B.default.weight.data[5, 1] = torch.nan
    assert_refused(model, out, "blk.1.ffn_up.weight must be finite", ValueError)
    model.get_decoder().norm.requires_grad_()
    assert_refused(model, out, "trainable parameter model.norm.weight")
    assert_refused(model.unload(), out, "with an adapter, found LlamaForCausalLM", TypeError)
    config = transformers.GraniteConfig(vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
    assert_refused(peft.get_peft_model(transformers.GraniteForCausalLM(config), lora()), out, "found 'granite'")


def test_a_failed_write_spares_the_earlier_file(bases, out, monkeypatch):
    def fail(*arguments):
        raise OSError("the disk is full")

    monkeypatch.setattr(saving.writer, "move", fail)
    assert_refused(tuned(bases["llama"]), out, "disk is full", OSError)


def test_pefts_own_saving_does_not_ask_the_hub_for_the_base(bases, tmp_path, monkeypatch):
    asked = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_error(404)

    monkeypatch.chdir(bases["llama"].parent)
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        api = pytest.importorskip("huggingface_hub").HfApi(f"http://127.0.0.1:{hub.server_port}", token=False)
        monkeypatch.setattr(peft.utils.other, "file_exists", api.file_exists)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        tuned("llama.gguf").save_pretrained(tmp_path)
        hub.shutdown()
    assert asked == []
