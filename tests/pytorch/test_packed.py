"""A `Packed` reads as its dense twin does, stays packed where it can, and refuses writes."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch.nn import Parameter, functional

import qdequant
from qdequant.torch import Packed
from tests.pytorch.twins import DEVICE, assert_same, random, twins
from tests.support import ROOT

each_mode = pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
LAYOUTS = {"whole": {"shape": (8, 64)}, "padded": {"shape": (8, 50)}, "flat": {"shape": (8, 16, 2, 3), "flat": True}}

STAY_PACKED = [
    "w[2:5]",
    "w[-1]",
    "w[::3]",
    "w[None]",
    "w.narrow(0, 6, 2)",
    "w.chunk(3)[1]",
    "w.split([3, 5])[1]",
    "w.unbind()[7]",
    "w.unflatten(0, (2, 2, 2)).transpose(1, 2).flatten(0, 2)",
    "torch.cat([w[5:], w, w[:1]])",
    "torch.stack([w[:2], w[4:6]])",
    "w.bfloat16()",
    "w.clone().contiguous().detach().data",
    "copy.deepcopy(w)",
    "Parameter(w)",
]
DEQUANTIZE = [
    "w.transpose(0, 1)",
    "w[:, 1:5]",
    "w[:, 1:5].contiguous().add_(1)",
    "w.flatten()[3:9]",
    "w.flatten()[3:35]",
    "w.flatten().unfold(0, 64, 96)",
    "w.expand(2, *w.shape)",
    "w.view(torch.int32)",
    "torch._neg_view(w) + 0",
    "torch.view_as_complex(w.view(-1, 2)).conj()[1:] * 2",
    "w * 2 + w",
    "w.double()",
    "w.dequantize()",
    "w.flip(0)",
    "w[:, ids]",
    "w[ids, ids]",
    "w[torch.arange(8) > 3]",
    "torch.cat([w, w], 1)",
    "torch.stack([w, w], 1)",
    "torch.cat([w, w + 1])",
    "torch.cat([w, w.half()])",
    "torch.zeros_like(w).copy_(w)",
    "copy.deepcopy(w[:, 1:5])",
    "pickle.loads(pickle.dumps(w[:, 1:5]))",
]
WRITES = [
    "w.zero_()",
    "w += 1",
    "w[0] = 1",
    "w[ids] = 1",
    "w[2:4].mul_(2)",
    "w[:, :4].zero_()",
    "w.T[1:].detach().data.zero_()",
    "w.view(torch.int32).zero_()",
    "w.data.copy_(dense)",
    "w.data = dense",
    "w.t_()",
    "w.as_strided_((2, 2), (2, 1))",
    "w.set_(dense, 0, (2,), (1,))",
    "w.apply_(abs)",
    "torch.add(dense, 1, out=w)",
    "torch._foreach_add_([dense, w], 1)",
    "torch.nn.init.normal_(w)",
    "functional.embedding(ids, w, max_norm=0.1)",
]


def indices():
    return torch.tensor([7, 0, 7], device=DEVICE)


def results(expression, layout):
    pair = twins(**LAYOUTS[layout])
    return lambda: [eval(expression, globals(), {"w": w, "ids": indices()}) for w in pair]


@each_mode
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("expression", STAY_PACKED)
def test_what_stays_packed(expression, layout, mode, decodings):
    evaluate = results(expression, layout)
    with mode():
        found, expected = evaluate()
    assert (type(found), decodings) == (Packed, [])
    assert_same(found, expected.detach())


@each_mode
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("expression", DEQUANTIZE)
def test_what_dequantizes(expression, layout, mode):
    evaluate = results(expression, layout)
    with mode():
        found, expected = evaluate()
    assert not isinstance(found, Packed)
    assert_same(found, expected)


def test_joins_of_unlike_blocks_dequantize():
    padded, flat = twins((16, 6)), twins((16, 6), flat=True)
    for pairs in (twins((2, 64), "Q4_0"), twins((2, 64), "IQ4_NL")), (padded, flat), (twins((40,)), twins((40,))):
        assert_same(*(torch.cat(tensors) for tensors in zip(*pairs, strict=True)))


@each_mode
@pytest.mark.parametrize("statement", WRITES)
def test_a_write_raises(statement, mode):
    w, dense = twins((8, 64))
    with mode(), pytest.raises(RuntimeError, match=r"read-only.*unpack"):
        exec(statement, globals(), {"w": w, "dense": dense.clone(), "ids": indices()})
    assert_same(w, dense)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("expression", ["w[-ids]", "w[ids.view(1, 3).int()]", "w.index_select(0, ids)"])
def test_rows_are_looked_up_without_the_others(expression, layout, decodings):
    found, expected = results(expression, layout)()
    assert (type(found), decodings) == (torch.Tensor, [expected.shape])
    assert_same(found, expected)


def test_embeddings(decodings):
    (weight, dense), ids = twins((8, 256), "Q6_K"), indices().view(3, 1)
    assert_same(functional.embedding(ids, weight, padding_idx=0), functional.embedding(ids, dense))
    assert decodings == [(3, 1, 256)]
    assert_same(*(functional.embedding(ids, w) for w in twins((8, 12), flat=True)))
    for bad in -1, 8:  # on a GPU, torch's assertion would end the process
        with pytest.raises(IndexError):
            functional.embedding(torch.tensor([bad]), weight.cpu())


def test_it_describes_itself_and_stays_frozen():
    weight, dense = twins((8, 256), "Q4_K")
    assert (weight.qtype.name, weight.nbytes, weight.packed_bytes.shape) == ("Q4_K", 8 * 144, (8 * 144,))
    assert repr(weight).startswith("Packed(Q4_K, shape=(8, 256), dtype=torch.float32")
    assert (weight.tolist(), f"{weight[1, 2]:.5f}") == (dense.tolist(), f"{dense[1, 2]:.5f}")
    assert_same(weight.bfloat16().float(), dense)
    parameter = Parameter(weight)
    with pytest.warns(UserWarning, match="stays frozen"):
        parameter.requires_grad = True
    assert isinstance(parameter, Parameter)
    assert not parameter.requires_grad


def test_its_memory_is_never_taken_for_values():
    weight, dense = twins((8, 64))
    np.testing.assert_array_equal(array := weight.numpy(force=True), dense.cpu())
    assert not array.flags.writeable
    assert not hasattr(weight, "__cuda_array_interface__")
    with pytest.raises(BufferError, match="no values in memory"):
        qdequant.dequantize(weight.packed_bytes, "Q8_0", shape=(8, 64), out=weight)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        Parameter(dense).data = weight
    addresses = [w.data_ptr() for w in (weight, weight.detach(), weight.clone(), weight.packed_bytes)]
    assert (addresses[0], len(set(addresses))) == (addresses[1], 3)


@each_mode
def test_assigning_data_takes_the_bytes_along(mode):
    parameter, (other, dense) = Parameter(twins((8, 64))[0]), twins((4, 32), "Q4_0", torch.float16)
    with mode():
        parameter.data = other.clone()
        assert_same(parameter, dense)
    assert isinstance(parameter, Parameter)


def test_a_parameter_stays_one_when_it_is_swapped():
    parameter, (other, dense) = Parameter(twins((8, 64))[0]), twins((4, 32), "Q4_0")
    torch.utils.swap_tensors(parameter, other)
    assert isinstance(parameter, Parameter)
    assert_same(parameter, dense)


def test_a_module_converts_its_parameters():
    (weight, dense), layer = twins((8, 16, 2, 2), flat=True), torch.nn.Conv2d(16, 8, 2, bias=False)
    layer.load_state_dict({"weight": weight}, assign=True)
    assert type(layer.to(torch.float16, memory_format=torch.channels_last).weight) is Packed
    assert_same(layer.weight, dense.half())
    assert type(copy.deepcopy(layer).to("meta").weight) is Packed
    assert type(layer.double().weight) is Parameter
    assert_same(layer.weight, dense.half().double())


@pytest.mark.parametrize("make", [lambda w: w, Parameter, lambda w: w[2:4].half()], ids=["plain", "parameter", "view"])
def test_copies_and_files(make):
    weight, dense = map(make, twins((8, 50)))
    torch.save({"weight": weight}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["weight"]
    for other in loaded, pickle.loads(pickle.dumps(weight)), copy.deepcopy(weight):
        assert (type(other), isinstance(other, Parameter)) == (Packed, isinstance(dense, Parameter))
        assert other.data_ptr() != weight.data_ptr()
        assert_same(other, dense.detach())
    assert torch.load(io.BytesIO(file.getvalue()), map_location="meta")["weight"].is_meta


def test_a_file_of_version_1_opens():
    state = torch.load(ROOT / "tests" / "released" / "packed-v1.pt", weights_only=True)
    expected = torch.arange(64.0).view(2, 32) * torch.tensor([[0.5], [-2]])
    assert [(type(w), isinstance(w, Parameter)) for w in state.values()] == [(Packed, False), (Packed, True)]
    assert_same(state["tensor"].to(DEVICE), expected.to(DEVICE, torch.bfloat16))
    assert_same(state["parameter"].to(DEVICE), expected.to(DEVICE))


def test_reordered_columns_of_version_1_open_and_later_ones_are_refused():
    state = torch.load(ROOT / "tests" / "released" / "reordered-v1.pt", weights_only=True)
    order = [*range(8), *(8 + 4 * run + at for run in (0, 3, 1, 4, 2, 5) for at in range(4))]
    expected = (torch.arange(64.0).view(2, 32) * torch.tensor([[0.5], [-2]]))[:, order]
    assert [(w.nbytes, isinstance(w, Parameter)) for w in state.values()] == [(68, False), (68, True)]
    assert_same(state["tensor"].to(DEVICE), expected.to(DEVICE, torch.bfloat16))
    assert_same(state["parameter"].to(DEVICE), expected.to(DEVICE))
    restore, (version, *_) = state["tensor"].__reduce_ex__(2)
    with pytest.raises(qdequant.FormatError, match="version 1, found 2"):
        restore(version + 1, "anything")


def test_a_later_or_damaged_pickle_is_refused():
    restore, (version, data, *facts) = twins((8, 64))[0].__reduce_ex__(2)
    with pytest.raises(qdequant.FormatError, match="version 1, found 2"):
        restore(version + 1, "anything")
    with pytest.raises(qdequant.FormatError, match="take 544 bytes, found 543"):
        restore(version, data[1:], *facts)


def test_sources(backend):
    weight, dense = twins((8, 64))
    tensor = qdequant.Tensor(weight.packed_bytes, weight.qtype, weight.shape)
    assert_same(Packed(tensor.to_device(), device=DEVICE), dense.bfloat16())
    assert type(Packed(random(3), requires_grad=True)) is Parameter
    with pytest.raises(TypeError, match="found bytes"):
        Packed(b"bytes")
    with pytest.raises(TypeError, match=r"found torch\.int8"):
        Packed(tensor, dtype=torch.int8)


@pytest.mark.gpu
def test_pinning_and_moving():
    weight, dense = twins((8, 64), device="cpu")
    pinned = weight.pin_memory()
    assert (weight.is_pinned(), pinned.is_pinned(), type(pinned)) == (False, True, Packed)
    parameter = Parameter(pinned)
    parameter.data = pinned.to("cuda", non_blocking=True)
    parameter.data.record_stream(torch.cuda.Stream())
    assert_same(parameter, dense.cuda())
    assert parameter.cpu().packed_bytes.equal(weight.packed_bytes)
