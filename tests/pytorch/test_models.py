"""Other libraries' models on packed weights, against the same models on the dequantized ones."""

import functools

import pytest
import torch

from qdequant.torch import Packed, unpack
from tests.pytorch.twins import DEVICE, error, packed_names, random, saved_for_backward, twin_models, twins
from tests.support import ON_GPU

accelerate, diffusers, peft = map(pytest.importorskip, ["accelerate", "diffusers", "peft"])
MODELS = pytest.importorskip("tests.pytorch.small_models").MODELS

TOLERANCE = 5e-3
pytestmark = pytest.mark.filterwarnings("error:a packed weight stays frozen")


def make(name):
    build, run = MODELS[name]
    packed, dense = twin_models(build())
    assert len(packed_names(packed)) > 6
    return packed, dense, run


@pytest.mark.parametrize("name", MODELS)
def test_forward(name):
    packed, dense, run = make(name)
    with torch.inference_mode():
        assert error(run(packed), run(dense)) < TOLERANCE


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"] if ON_GPU else ["default"])
@pytest.mark.parametrize(
    "name", [name if name == "llama" else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]
)
def test_compiled_whole(name, mode):
    packed, dense, run = make(name)
    # Inductor would take minutes on the CPU, to compile what is not ours.
    packed.compile(fullgraph=True, **({"mode": mode} if ON_GPU else {"backend": "aot_eager"}))
    with torch.no_grad():
        for _ in range(3 if ON_GPU else 1):
            assert error(run(packed), run(dense)) < TOLERANCE


@pytest.mark.parametrize("use_dora", [False, True], ids=["LoRA", "DoRA"])
@pytest.mark.parametrize(("name", "targets"), [("llama", "all-linear"), ("unet", ["to_q", "to_v", "conv1"])])
def test_adapter_gradients(name, targets, use_dora):
    *models, run = make(name)
    gradients = []
    for model in models:
        torch.manual_seed(1)
        config = peft.LoraConfig(r=4, target_modules=targets, use_dora=use_dora, init_lora_weights=False)
        peft.inject_adapter_in_model(config, model)
        run(model).square().mean().backward()
        gradients.append({name: p.grad for name, p in model.named_parameters() if p.requires_grad})
    found, expected = gradients
    assert found.keys() == expected.keys()
    assert max(error(found[name], expected[name]) for name in expected) < 4 * TOLERANCE


def test_a_lora_step_keeps_no_dense_weight_and_merges_once_unpacked():
    packed, _, run = make("llama")
    tuned = peft.get_peft_model(packed, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    shapes = {shape for p in tuned.parameters() if isinstance(p, Packed) for shape in (p.shape, p.shape[::-1])}
    assert not shapes & {saved.shape for saved in saved_for_backward(lambda: run(tuned))}
    expected = run(tuned)
    with pytest.raises(RuntimeError, match="unpack"):
        tuned.merge_adapter()
    assert error(run(unpack(tuned).merge_and_unload()), expected) < TOLERANCE


def test_a_layer_that_peft_trains_whole_must_be_unpacked():
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["down_proj"])
    with pytest.warns(UserWarning, match="stays frozen: .* qdequant.torch.unpack"):
        peft.get_peft_model(make("llama")[0], config)
    packed, _, run = make("llama")
    unpack(packed.model.layers[0].mlp.down_proj)
    run(peft.get_peft_model(packed, config)).sum().backward()
    assert packed.model.layers[0].mlp.down_proj.weight.grad.any()


@pytest.mark.parametrize("how", ["cpu_offload", "dispatch_model"])
def test_accelerates_offloading(how):
    packed, dense, run = make("llama")
    names, seen = packed_names(packed), []
    packed.model.layers[0].mlp.up_proj.register_forward_hook(lambda layer, *_: seen.append(type(layer.weight)))
    if how == "cpu_offload":
        accelerate.cpu_offload(packed.cpu(), torch.device(DEVICE))
    else:  # which finds tied weights by their addresses
        places = {"model.layers": "cpu"} | dict.fromkeys(
            ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], 0 if ON_GPU else "cpu"
        )
        accelerate.dispatch_model(packed.cpu(), places, force_hooks=True)
    for _ in range(2):
        assert error(run(packed), run(dense)) < TOLERANCE
    assert (seen, packed_names(packed) >= names) == ([Packed] * 2, True)


@pytest.mark.parametrize("use_stream", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
def test_diffusers_group_offloading(level, use_stream):
    packed, dense, run = make("flux")
    names, options = packed_names(packed), {"use_stream": use_stream, "record_stream": use_stream}
    packed.cpu().enable_group_offload(torch.device(DEVICE), offload_type=level, num_blocks_per_group=1, **options)
    for mode in torch.no_grad, torch.inference_mode, torch.no_grad:
        with mode():
            assert error(run(packed), run(dense)) < TOLERANCE
    assert packed_names(packed) == names
    assert all(packed.get_parameter(name).packed_bytes.is_cpu for name in names)


def test_offloading_moves_only_the_own_bytes_of_a_split_weight():
    (weight, dense), x = twins((96, 32)), random(3, 32)
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32, bias=False) for _ in range(3)))
    model.load_state_dict({f"{i}.weight": part for i, part in enumerate(weight.cpu().chunk(3))}, assign=True)
    diffusers.hooks.apply_group_offloading(model, torch.device(DEVICE), offload_type="leaf_level")
    assert error(model(x), functools.reduce(torch.nn.functional.linear, dense.chunk(3), x)) < TOLERANCE
    moved = [getattr(part, name) for part in model.parameters() for name in part.__tensor_flatten__()[0]]
    assert sum(tensor.nbytes for tensor in moved) == weight.nbytes
    assert torch.equal(torch.cat(list(unpack(model).parameters())), dense.cpu())


@pytest.mark.parametrize("part", ["transformer_blocks.0.ff", pytest.param(None, marks=pytest.mark.slow, id="blocks")])
def test_offloading_by_leaves_goes_with_the_compiler(part):
    """The graph breaks at each layer's hooks, and so each is compiled apart."""
    packed, dense, run = make("flux")
    packed.cpu().enable_group_offload(torch.device(DEVICE), offload_type="leaf_level")
    (packed.get_submodule(part).compile if part else packed.compile_repeated_blocks)(backend="aot_eager")
    with torch.no_grad():
        assert error(run(packed), run(dense)) < TOLERANCE


@pytest.mark.parametrize("name", ["llama", "flux"])
def test_save_pretrained_asks_for_unpacking(name, tmp_path):
    packed, dense, run = make(name)
    with pytest.raises(RuntimeError, match="unpack"):
        packed.save_pretrained(tmp_path)
    unpack(packed).save_pretrained(tmp_path)
    assert error(run(type(packed).from_pretrained(tmp_path).to(DEVICE)), run(dense)) < 1e-5
