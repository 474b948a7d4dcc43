"""`load_state_dict`, `pack` and `unpack`, against gguf-py."""

import copy

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

import qdequant
from qdequant.torch import Packed, compute, load_state_dict, pack, unpack
from tests.files import builders
from tests.pytorch.twins import DEVICE, error, packed_names
from tests.support import RARE_TYPES, assert_recorded_hashes

each_device = pytest.mark.parametrize("device", sorted({"cpu", DEVICE}))
LAYOUT = {
    "matrix": (Type.Q4_0, (6, 64), Packed),
    "experts": (Type.Q5_1, (2, 3, 32), Packed),
    "flat": (Type.Q8_0, (3, 256), Packed),
    "vector": (Type.Q8_0, (64,), torch.Tensor),
    "norm": (Type.F32, (5,), torch.Tensor),
    "halves": (Type.F16, (3, 5), torch.Tensor),
    "brains": (Type.BF16, (3, 5), torch.Tensor),
    "table": (Type.F32, (1, 6, 32), torch.Tensor),
}
FILES_OWN_DTYPES = {"norm": torch.float32, "table": torch.float32}


@pytest.fixture
def file(tmp_path):
    rng = np.random.default_rng(0)
    tensors = {
        name: (gguf.quants.quantize(rng.normal(size=shape).astype(np.float32), qtype), qtype)
        for name, (qtype, shape, _) in LAYOUT.items()
    }
    values = {name: torch.tensor(gguf.quants.dequantize(*stored)) for name, stored in tensors.items()}
    values["flat"], values["ids"] = values["flat"].view(16, 12, 2, 2), torch.tensor([2**30 + 1, -7], dtype=torch.int32)
    original_shape = "comfy.gguf.orig_shape.flat", [16, 12, 2, 2], gguf.GGUFValueType.ARRAY
    builders.write(tmp_path / "a.gguf", tensors | {"ids": (values["ids"].numpy(), Type.I32)}, [original_shape])
    return tmp_path / "a.gguf", values


@each_device
@pytest.mark.parametrize("options", [{}, {"dtype": torch.float32}, {"dtype": torch.bfloat16}], ids=str)
def test_a_file_as_a_state_dict(file, options, device):
    path, values = file
    state = load_state_dict(path, device=device, **options)
    path.write_bytes(b"")
    assert {name: type(state[name]) for name in LAYOUT} == {name: kind for name, (*_, kind) in LAYOUT.items()}
    assert list(state) == list(values)
    for name, expected in values.items():
        dtype = options.get("dtype", FILES_OWN_DTYPES.get(name, torch.bfloat16)) if name != "ids" else torch.int32
        assert (state[name].dtype, state[name].device.type) == (dtype, device)
        assert torch.equal(state[name].to(DEVICE), expected.to(DEVICE, dtype))


def test_no_plain_float_is_rounded_by_default(tmp_path):
    wide, narrow = torch.randn(3, 5, dtype=torch.float64), torch.randn(3, 5).to(torch.float8_e4m3fn)
    qdequant.save(tmp_path / "a.gguf", {"wide": wide, "narrow": narrow}, {"general.architecture": "test"})
    expected = {"wide": wide, "narrow": narrow.bfloat16()}
    torch.testing.assert_close(load_state_dict(tmp_path / "a.gguf"), expected, rtol=0, atol=0)


def test_real_weights_of_rare_types():
    with qdequant.open(RARE_TYPES) as opened:
        state = load_state_dict(opened, dtype=torch.float32, device=DEVICE)
    assert_recorded_hashes(RARE_TYPES, {name: w.float().numpy(force=True) for name, w in state.items()})


@pytest.mark.filterwarnings("error", "ignore::DeprecationWarning")  # torch has some as the fixture first resets it
def test_loading_needs_no_device(file, monkeypatch):
    monkeypatch.setenv("QDEQUANT_DEVICE", "cuda")
    compute._say_cpu_is_slow.cache_clear()
    path, values = file
    assert torch.equal(load_state_dict(path)["vector"], values["vector"].bfloat16())
    assert all(tensor.is_meta for tensor in load_state_dict(path, device="meta").values())


def test_bad_loads(file, tmp_path):
    with pytest.raises(TypeError, match=r"dtype must be .* found 'float16'"):
        load_state_dict(file[0], dtype="float16")
    (tmp_path / "new.gguf").write_bytes(builders.raw(entries=[builders.entry("odd", qtype=200)], data=bytes(32)))
    with pytest.raises(qdequant.UnsupportedTypeError, match="odd"):
        load_state_dict(tmp_path / "new.gguf")


def tied_model(device=DEVICE):
    layers = torch.nn.Embedding(10, 64), torch.nn.Linear(64, 64), torch.nn.LayerNorm(64), torch.nn.Linear(64, 10)
    layers[3].weight = layers[0].weight
    return torch.nn.Sequential(*layers).to(device)


@each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_pack_and_unpack(dtype, device):
    model, ids = tied_model(device).to(dtype), torch.tensor([3, 9], device=device)
    dense = copy.deepcopy(model)
    assert pack(model, "Q4_0") is model
    assert packed_names(model) == {"0.weight", "1.weight"}
    for found, original in zip(model[:2], dense, strict=False):
        data = gguf.quants.quantize(original.weight.float().numpy(force=True), Type.Q4_0)
        assert found.weight.packed_bytes.numpy(force=True).tobytes() == data.tobytes()
        assert (found.weight.dtype, found.weight.device.type, found.weight.requires_grad) == (dtype, device, False)
        original.weight.data.copy_(torch.tensor(gguf.quants.dequantize(data, Type.Q4_0)))
    assert model[3].weight is model[0].weight
    assert model[1].bias.requires_grad
    assert error(model(ids), dense(ids)) < 2e-2

    model.register_buffer("columns", model[1].weight[:, :3])
    assert unpack(model) is model
    assert {type(tensor) for tensor in (*model.parameters(), model.columns)} == {torch.nn.Parameter, torch.Tensor}
    assert model[3].weight is model[0].weight
    assert torch.equal(model(ids), dense(ids))


def test_packing_again():
    layer = pack(torch.nn.Linear(64, 4, device=DEVICE), "Q8_0")
    before = layer.weight
    assert pack(layer, "q8_0").weight is before
    expected = gguf.quants.quantize(before.numpy(force=True), Type.Q4_1)
    assert pack(layer, Type.Q4_1).weight.packed_bytes.numpy(force=True).tobytes() == expected.tobytes()


def test_layers_that_do_not_fit_are_named():
    model = torch.nn.Sequential(*(torch.nn.Linear(width, 4) for width in (32, 5, 6, 7, 8, 9)))
    with pytest.warns(UserWarning, match="32 values.*'1', '2', '3' and 2 more"):
        pack(model, "Q8_0")
    assert packed_names(model) == {"0.weight"}


@pytest.mark.parametrize(
    ("spoil", "kind", "message"),
    [
        (lambda layer: layer.weight.data[3, 40].fill_(torch.nan), ValueError, "weight of '1'.*NaN"),
        (lambda layer: layer.to("meta"), ValueError, "weight of '1'.*meta"),
        (lambda layer: layer.double(), TypeError, "weight of '1'.*float64"),
        (torch.nn.utils.parametrizations.weight_norm, ValueError, "computed one in '1'"),
    ],
)
def test_a_failure_changes_nothing(spoil, kind, message):
    spoil((model := tied_model())[1])
    with pytest.raises(kind, match=message):
        pack(model, "Q8_0")
    with pytest.raises(qdequant.UnsupportedTypeError):
        pack(model, "IQ1_S")
    assert not packed_names(model)
