"""`F.linear` and the two operators: values, gradients, autocast, the compiler and bad arguments."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.nn.functional import linear

import qdequant
from qdequant.formats import FORMATS
from qdequant.torch import compute
from tests.pytorch.twins import DEVICE, TOLERANCES, Calls, error, random, saved_for_backward, twins
from tests.support import ROOT, planning_anew, pretending, stall

ops = torch.ops.qdequant
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def facts(weight):
    return weight.packed_bytes, weight.qtype.name, weight.shape


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_dequantize_is_exact_on_both_sides(format):
    for dtype, shape in (torch.float32, (3, 256)), (torch.bfloat16, (2, 2, 300)):
        weight, dense = twins(shape, format.name, dtype)
        assert torch.equal(ops.dequantize(*facts(weight), dtype), dense)
        with mock.patch.object(compute, "_CPU_SLICE_VALUES", 512):
            assert torch.equal(compute.decode_on_cpu(weight.packed_bytes.cpu(), weight._layout, dtype), dense.cpu())


@each_dtype
@pytest.mark.parametrize(("qtype", "rows"), [("Q4_K", ()), ("IQ2_XS", (2, 3)), ("Q8_0", (70,))])
def test_linear_stays_packed(qtype, rows, dtype, decodings):
    (weight, _), (_, dense) = twins((24, 256), qtype, dtype), twins((24, 256), qtype)
    x, bias = random(*rows, 256, dtype=dtype), random(24, dtype=dtype) * 10
    assert error(found := linear(x, weight, bias), linear(x.float(), dense, bias.float())) < TOLERANCES[dtype]
    assert (type(found), found.dtype, decodings) == (torch.Tensor, dtype, [])


def test_linear_takes_any_strides_and_padded_rows():
    weight, dense = twins((24, 50))
    for x in random(50, 3).T, random(151)[1:].view(3, 50), torch._neg_view(random(3, 50)), random(50).expand(3, 50):
        bias = random(24, 2)[:, 0]
        assert error(linear(input=x, weight=weight, bias=bias), linear(x, dense, bias)) < 2e-3


def test_one_plan_serves_only_the_calls_that_it_fits():
    (weight, dense), (other, other_dense) = twins((24, 256), "Q4_0"), twins((24, 256), "IQ4_NL")
    data, x, bias = weight.packed_bytes, random(3, 256), random(24) * 10
    odd = torch.cat([data[:1], data])[1:]
    for found, expected in [
        (linear(x, weight), linear(x, dense)),
        (linear(x, other), linear(x, other_dense)),
        (ops.linear(x, odd, "Q4_0", (24, 256)), linear(x, dense)),
        (linear(torch.cat([x[0, :1], x.flatten()])[1:].view_as(x), weight), linear(x, dense)),
        (linear(x, weight, bias), linear(x, dense, bias)),
        (linear(x, weight, bias.half()), linear(x, dense, bias)),
        (linear(x[None], weight), linear(x[None], dense)),
        (ops.dequantize(data, "Q4_0", (24, 256), torch.float32), dense),
        (ops.dequantize(odd, "Q4_0", (24, 256), torch.float32), dense),
    ]:
        assert found.shape == expected.shape
        assert error(found, expected) < 2e-3


def test_a_product_in_parts():
    (weight, dense), x = twins((24, 256)), random(600, 256)
    with planning_anew(), mock.patch("qdequant.ops.linear.plan.SCRATCH_BYTES", 150_000):
        assert error(linear(x, weight), linear(x, dense)) < 2e-3


def test_a_tail_that_is_not_a_whole_vector():
    weight, dense = twins((301,))
    assert torch.equal(weight.dequantize(), dense)


@pytest.mark.parametrize(
    ("rows", "shape", "flat", "gpu"),
    [
        (compute.DENSE_ROWS, (8, 64), False, {}),
        (3, (16, 10), True, {}),
        (3, (8, 64), False, {"compute_capability": 75}),
    ],
    ids=["many rows", "flat", "Turing"],
)
def test_some_products_dequantize_first(rows, shape, flat, gpu, decodings):
    weight, dense = twins(shape, dtype=torch.bfloat16, flat=flat)
    x, bias = random(rows, shape[1], dtype=torch.bfloat16), random(shape[0])
    with pretending(**gpu):
        assert torch.equal(linear(x, weight, bias), linear(x, dense, bias.bfloat16()))
    assert decodings == [shape]


def test_the_other_forms_of_linear():
    (weight, dense), x = twins((8, 64)), random(3, 64)
    for call in (
        lambda w: linear(x, w[0]),
        lambda w: linear(x, w, x[:, :1]),
        lambda w: linear(w, x),
        lambda w: linear(w, w, w[0, :8]),
        lambda w: linear(x.double(), w.double()),
    ):
        assert error(call(weight), call(dense)) < 2e-3
    assert linear(x[:0], weight).shape == (0, 8)
    assert linear(x, weight[:0]).shape == (3, 0)


@each_dtype
@pytest.mark.parametrize("rows", [(), (2, 3)])
def test_gradients_need_only_the_bytes(rows, dtype):
    weight, dense = twins((24, 256), "Q4_K", dtype)
    x, bias = (random(*shape, dtype=dtype, requires_grad=True) for shape in ((*rows, 256), (24,)))
    upstream = random(*rows, 24, dtype=dtype)
    found, expected = (torch.autograd.grad(linear(x, w, bias), (x, bias), upstream) for w in (weight, dense))
    assert max(map(error, found, expected)) < TOLERANCES[dtype]
    (of_bias_alone,) = torch.autograd.grad(linear(x.detach(), weight, bias), bias, upstream)
    assert torch.equal(of_bias_alone, found[1])
    (saved,) = saved_for_backward(lambda: linear(x, weight, bias))
    assert saved.data_ptr() == weight.packed_bytes.data_ptr()


@pytest.mark.parametrize("rows", [2, compute.DENSE_ROWS])
def test_a_result_may_change_in_place(rows):
    weight, dense = twins((8, 64), dtype=torch.float16)
    x, bias = random(1, rows, 64, dtype=torch.float16, requires_grad=True), random(8, dtype=torch.float16)
    results = linear(x, dense, bias), linear(x, weight, bias), ops.linear(x, *facts(weight), bias)
    expected, *found = (torch.autograd.grad(y.mul_(2).sum(), x)[0] for y in results)
    assert max(error(each, expected) for each in found) < 3e-3


def test_second_and_forward_derivatives():
    (weight, dense), x, tangent = twins((8, 64)), random(3, 64), random(3, 64)

    def forward_mode(w):
        with torch.autograd.forward_ad.dual_level():
            return torch.autograd.forward_ad.unpack_dual(linear(torch.autograd.forward_ad.make_dual(x, tangent), w))[1]

    for derive in (
        forward_mode,
        lambda w: torch.autograd.functional.hvp(lambda x: linear(x, w).square().sum(), x, tangent)[1],
        lambda w: torch.vmap(torch.func.grad(lambda x: linear(x, w).square().sum()))(x),
    ):
        assert error(derive(weight), derive(dense)) < 2e-3


@pytest.mark.parametrize("wants_gradient", [False, True])
def test_autocast(wants_gradient):
    (weight, dense), x, bias = twins((8, 64)), random(3, 64, requires_grad=wants_gradient), random(8)
    with torch.autocast(DEVICE, torch.bfloat16):
        found, expected = linear(x, weight, bias), linear(x, dense, bias)
    assert found.dtype is expected.dtype is torch.bfloat16
    assert error(found, expected) < 2e-2
    if wants_gradient:
        assert error(*(torch.autograd.grad(y.sum(), x)[0] for y in (found, expected))) < 2e-2


def test_modes_and_the_profiler_see_the_operator():
    (weight, _), x = twins((8, 64)), random(3, 64)
    with Calls() as calls:
        linear(x, weight)
    assert calls.names == ["qdequant.linear.default"]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        linear(x, weight)
    assert "qdequant::linear" in {event.name for event in profile.events()}


def test_scratch_and_results_come_from_torch(backend):
    (weight, dense), x = twins((24, 256)), random(70, 256)
    with mock.patch.object(type(backend.memory), "_own_scratch", side_effect=AssertionError):
        assert error(linear(x, weight), linear(x, dense)) < 2e-3


def test_opcheck():
    weight, _ = twins((8, 64))
    x, bias = random(2, 3, 64, requires_grad=True), random(8, requires_grad=True)
    for operator, arguments in [
        (ops.linear, (x, *facts(weight), bias)),
        (ops.linear, (x.detach().half().transpose(0, 1), *facts(weight))),
        (ops.dequantize, (*facts(weight), torch.bfloat16)),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_forward_and_backward(dynamic, backend):
    (weight, dense), ids = twins((24, 64)), torch.tensor([[3, 1], [0, 9]], device=DEVICE)

    def function(x, w):
        hidden = linear(x, w, w[:, 0]).tanh() + linear(x, torch.cat([w[12:], w[:12:2], w[1:12:2]])) / 8
        return hidden.sum(0) + torch.nn.functional.embedding(ids, w).sum((0, 1))[:24]

    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend=backend)
    for rows in 3, 5:
        x = (random(rows, 64) / 16).requires_grad_()
        found, expected = compiled(x, weight), function(x, dense)
        assert error(found, expected) < 2e-3
        assert error(*(torch.autograd.grad(y.sum(), x)[0] for y in (found, expected))) < 5e-3
    with torch.inference_mode():
        assert error(compiled(x, weight), expected) < 2e-3


def test_a_compiled_product_saves_no_values_and_tells_types_apart():
    compiled, x = torch.compile(lambda x, w: linear(x, w), fullgraph=True), random(3, 64, requires_grad=True)
    for qtype in "Q4_0", "IQ4_NL":  # whose blocks have one size
        weight, dense = twins((24, 64), qtype)
        assert error(compiled(x, weight), linear(x, dense)) < 2e-3
        assert [saved.dtype for saved in saved_for_backward(lambda w=weight: compiled(x, w))] == [torch.uint8]


def test_views_cross_the_edges_of_a_graph():
    (weight, dense), x = twins((8, 64)), random(3, 64)

    def branching(w):
        transposed = w.T
        return x @ transposed if x.sum() > 0 else -x @ transposed

    assert error(torch.compile(branching, backend="aot_eager")(weight), branching(dense)) < 2e-3
    compiled = torch.compile(lambda w: linear(x, w), backend="aot_eager", fullgraph=True)
    assert error(compiled(weight[::2]), linear(x, dense[::2])) < 2e-3


def test_the_compilers_disk_cache_tells_types_apart():
    x = random(64, 3)
    for qtype in "Q4_0", "IQ4_NL":
        torch.compiler.reset()
        weight, dense = twins((24, 64), qtype)  # Inductor needs no C++ for a product
        assert error(torch.compile(lambda w: w @ x, fullgraph=True)(weight), dense @ x) < 1e-5


def test_bad_arguments():
    (weight, _), x = twins((8, 64)), random(3, 64)
    data, qtype, shape = facts(weight)
    for call, kind, message in [
        (lambda: linear(x[:, 1:], weight), ValueError, r"found \(3, 63\) and \(8, 64\)"),
        (lambda: linear(x, weight.to("meta")), RuntimeError, "found it on meta"),
        (lambda: linear(x, weight, random(8, device="meta")), RuntimeError, "bias must be on the device"),
        (lambda: ops.linear(x.long(), data, qtype, shape), TypeError, "x must be .* found torch.int64"),
        (lambda: ops.linear(x, data, qtype, shape, random(7)), ValueError, r"shape \(8,\), found \(7,\)"),
        (lambda: ops.linear(x, data[1:], qtype, shape), qdequant.FormatError, "take 544 bytes, found 543"),
        (lambda: ops.dequantize(data.char(), qtype, shape, torch.float32), TypeError, "uint8, found torch.int8"),
        (lambda: ops.dequantize(data, "Q9", shape, torch.float32), qdequant.UnsupportedTypeError, "Q9"),
        (lambda: ops.dequantize(data, qtype, shape, torch.float64), TypeError, "found torch.float64"),
    ]:
        with pytest.raises(kind, match=message):
            call()


def test_the_cpu_needs_no_device_and_says_so_once(monkeypatch):
    monkeypatch.setenv("QDEQUANT_DEVICE", "cuda")
    compute._say_cpu_is_slow.cache_clear()
    (weight, dense), x = twins((8, 64), device="cpu"), random(3, 64, device="cpu")
    with pytest.warns(UserWarning, match="on the CPU") as caught:
        found = [linear(x, weight), linear(x, weight[:4]), weight * 2]
    assert all(map(torch.equal, found, [linear(x, dense), linear(x, dense[:4]), dense * 2]))
    assert [warning.filename for warning in caught] == [__file__]


def test_the_core_does_not_import_torch():
    script = "import sys, qdequant; qdequant.dequantize(bytes(34), 'Q8_0'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=os.environ, check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 70, 2048])
def test_work_goes_on_torchs_stream_and_leaves_cupy_alone(rows, backend):
    weight, dense = twins((24, 256), "Q4_K", torch.float16)
    source, x = random(rows, 256, dtype=torch.float16), torch.zeros(rows, 256, dtype=torch.float16, device=DEVICE)
    linear(x, weight)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        with backend.driver.scope(side):
            stall()
        x.copy_(source)
        with backend.xp.cuda.using_allocator(mock.Mock(side_effect=AssertionError)):
            assert error(linear(x, weight), linear(source, dense)) < 3e-3
    assert backend.xp.cuda.get_current_stream().ptr == 0


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 70, 2048])
def test_reduce_overhead_replays_a_graph(rows):
    weight, dense = twins((256, 256), "Q4_K", torch.float16)
    layer = torch.nn.Linear(256, 256, bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight)
    compiled = torch.compile(torch.nn.Sequential(layer, torch.nn.ReLU()), fullgraph=True, mode="reduce-overhead")
    for _ in range(3):
        compiled(random(rows, 256, dtype=torch.float16))
    with mock.patch.object(compute, "_plan_linear", side_effect=AssertionError):  # no Python in a replay
        x = random(rows, 256, dtype=torch.float16)
        assert error(compiled(x), linear(x, dense).relu()) < 3e-3


@pytest.mark.gpu
def test_the_weights_gpu_is_made_current():
    (weight, dense), x = twins((24, 256)), random(3, 256)
    for call, expected in (lambda: linear(x, weight), linear(x, dense)), (weight.dequantize, dense):
        with (
            mock.patch.object(torch._C, "_cuda_getDevice", side_effect=[1, 0]),
            mock.patch.object(torch.cuda, "device") as switch,
        ):
            found = call()
        switch.assert_called_once_with(x.device)
        assert error(found, expected) < 2e-3
