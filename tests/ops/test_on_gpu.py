"""Streams, graphs, other libraries' arrays and sizes that only a real GPU has."""

from types import SimpleNamespace

import numpy as np
import pytest

import qdequant
from qdequant.dtypes import FLOAT_NAMES
from qdequant.formats import find_format
from tests.oracle import assert_exact, at_offset, random_weights, tame_weights
from tests.support import poisoned, relative_error, stall

pytestmark = pytest.mark.gpu
cupy = pytest.importorskip("cupy")

DATA, VALUES = tame_weights(find_format("Q4_K"), (40, 512))
DATA, VALUES = DATA.reshape(40, -1), VALUES.astype(np.float32)


class ArrayInterfaceOnly:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


@pytest.mark.parametrize("offset", [0, 1], ids=["vector", "general"])
def test_more_values_than_32_bits_count(offset):
    data, values = random_weights(find_format("Q2_K"), (256 * 1009,))
    repeats = 2**32 // values.size + 2
    source = cupy.empty(offset + repeats * data.size, np.uint8)[offset:]
    source.reshape(repeats, -1)[...] = cupy.asarray(data)
    out = cupy.full(repeats * values.size, -1, np.int16)
    qdequant.dequantize(source, "Q2_K", out=out.view(np.float16))
    periods = out.reshape(repeats, -1)
    assert_exact(periods[-1].get().view(np.float16), values)
    assert all(bool((periods[at : at + 1000] == periods[-1]).all()) for at in range(0, repeats, 1000))


def test_linear_over_four_gibibytes():
    data, values = tame_weights(find_format("Q8_0"), (1009, 4096))
    repeats = 2**32 // data.size + 2
    weight = qdequant.Tensor(cupy.tile(cupy.asarray(data), repeats), "Q8_0", (repeats * 1009, 4096))
    for rows in 2, 150:
        x = np.random.default_rng(0).standard_normal((rows, 4096)).astype(np.float16) / 64
        found = qdequant.linear(cupy.asarray(x), weight)
        assert relative_error(found[:, -1009:].get(), x @ values.T) < 2e-3


def test_no_memory_beyond_input_and_output():
    tensor, rows = qdequant.Tensor(DATA, "Q4_K").to_device(), cupy.arange(40)
    out, pool = cupy.empty((40, 512), np.float16), cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        qdequant.dequantize(tensor, out=out)
        qdequant.dequantize(tensor, rows=rows, out=out)
    assert pool.total_bytes() == 0


@pytest.mark.parametrize("spell", [lambda stream: stream, lambda stream: stream.ptr], ids=["stream", "handle"])
def test_work_goes_on_the_given_stream_without_waiting(spell):
    data, source = cupy.asarray(DATA), cupy.zeros(DATA.shape, np.uint8)
    weight, x = qdequant.Tensor(source, "Q4_K"), cupy.asarray(VALUES[:2])
    stream = cupy.cuda.Stream(non_blocking=True)

    def work():
        return qdequant.dequantize(weight, rows=[3, 1], stream=spell(stream)), qdequant.linear(
            x, weight, stream=spell(stream)
        )

    work()
    cupy.cuda.Device().synchronize()
    with stream:
        stall()
        source.data.copy_from_device_async(data.data, data.nbytes, stream)
    values, product = work()
    assert not stream.done
    stream.synchronize()
    assert_exact(values.get(), VALUES[[3, 1]])
    assert relative_error(product.get(), VALUES[:2].astype(np.float64) @ VALUES.T) < 2e-3


@pytest.mark.parametrize("rows", [2, 150])
def test_graph_replays_on_new_inputs_and_keeps_its_scratch(rows):
    weight, rng = qdequant.Tensor(DATA, "Q4_K").to_device(), np.random.default_rng(0)
    wide = cupy.zeros((rows, 2), np.int16)
    tokens, embedded, product = wide[:, 0], poisoned((rows, 512), np.float32), poisoned((rows, 40), np.float32)

    def step():
        qdequant.linear(qdequant.dequantize(weight, rows=tokens, out=embedded), weight, out=product)

    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        step()
        stream.begin_capture()
        step()
        graph = stream.end_capture()
        bystanders = [cupy.full(rows, -7, np.int64) for _ in range(8)]
        for _ in range(2):
            chosen = rng.integers(0, 40, (rows, 2)).astype(np.int16)
            wide.set(chosen)
            graph.launch(stream)
            assert relative_error(product.get(), VALUES[chosen[:, 0]].astype(np.float64) @ VALUES.T) < 2e-3
        assert all((array.get() == -7).all() for array in bystanders)


def test_cuda_array_interface():
    out = ArrayInterfaceOnly(poisoned(VALUES.shape, np.float16))
    assert qdequant.dequantize(ArrayInterfaceOnly(cupy.asarray(DATA)), "Q4_K", out=out) is out
    assert_exact(out.array.get(), VALUES)


@pytest.mark.parametrize("name", FLOAT_NAMES)
def test_torch(name):
    torch = pytest.importorskip("torch")
    dtype, stream = getattr(torch, name), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        weight = qdequant.Tensor(torch.from_numpy(DATA).cuda(), "Q4_K")
        out = torch.full((2, 512), torch.nan, dtype=dtype, device="cuda")
        assert qdequant.dequantize(weight, dtype=dtype, rows=torch.tensor([5, 0]).cuda(), out=out, stream=stream) is out
        assert torch.equal(out.cpu(), torch.from_numpy(VALUES[[5, 0]]).to(dtype))
        x = (out / 1024).requires_grad_()
        found = qdequant.linear(x, weight, out=torch.empty((2, 40), dtype=dtype, device="cuda"), stream=stream)
        assert relative_error(found.double().cpu(), x.detach().double().cpu().numpy() @ VALUES.T) < 4e-3


def test_host_arrays_are_refused():
    weight = qdequant.Tensor(DATA, "Q4_K")
    with pytest.raises(TypeError, match="out must be an array on the GPU"):
        qdequant.dequantize(weight, out=VALUES.copy())
    with pytest.raises(TypeError, match="x must be an array on the GPU"):
        qdequant.linear(VALUES, weight)


def test_callers_current_stream_survives():
    own = cupy.cuda.Stream(non_blocking=True).use()
    try:
        qdequant.dequantize(DATA, "Q4_K", stream=cupy.cuda.Stream())
        assert cupy.cuda.get_current_stream() is own
    finally:
        cupy.cuda.Stream.null.use()


def test_capture_by_torch_with_scratch_and_a_first_use_of_the_fused_kernel():
    torch = pytest.importorskip("torch")
    data, values = tame_weights(find_format("Q5_0"), (24, 32 * 7))
    weight = qdequant.Tensor(at_offset(data, 6), "Q5_0", values.shape)
    x, graph = torch.randn(150, 2 * 32 * 7, device="cuda"), torch.cuda.CUDAGraph()

    def step():
        stream = torch.cuda.current_stream()
        return qdequant.linear(x[:, ::2], weight, stream=stream), qdequant.dequantize(weight, rows=[3], stream=stream)

    step()
    with torch.cuda.graph(graph):
        product, row = step()
    x.normal_()
    graph.replay()
    torch.cuda.synchronize()
    assert relative_error(product.get(), x[:, ::2].cpu().numpy() @ values.T) < 2e-3
    assert_exact(row.get(), values[[3]].astype(np.float32))


def test_a_graph_replays_twice_under_the_stream_ordered_pool():
    weight, x = qdequant.Tensor(DATA, "Q4_K").to_device(), cupy.zeros((2, 1024), np.float32)
    no_columns, ids = qdequant.Tensor(b"", "Q4_K", (2, 3, 0)), cupy.asarray([1, 2])

    def step():
        return qdequant.linear(x[:, ::2], weight), qdequant.linear(x[:, :0], no_columns, experts=ids)

    step()
    cupy.cuda.Device().synchronize()
    with cupy.cuda.using_allocator(cupy.cuda.MemoryAsyncPool().malloc), cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        product, empty = step()
        graph = stream.end_capture()
        for seed in range(3):
            x.set(rows := np.random.default_rng(seed).standard_normal(x.shape, np.float32))
            graph.launch(stream)
            assert relative_error(product.get(), rows[:, ::2] @ VALUES.T) < 2e-3
            np.testing.assert_array_equal(empty.get(), [[0] * 3, [np.nan] * 3])


def test_the_driver_knows_the_gpu_of_a_handle():
    from qdequant.device.cuda.bindings import device_of_stream

    stream = cupy.cuda.Stream()
    assert device_of_stream(stream.ptr) == stream.device_id == cupy.cuda.runtime.getDevice()


def test_a_stream_of_another_gpu_is_refused(monkeypatch):
    """There may be only one, so the driver's answers are made up."""
    weight, stream = qdequant.Tensor(DATA, "Q4_K").to_device(), cupy.cuda.Stream()
    runtime = SimpleNamespace(getDeviceCount=lambda: 8)
    monkeypatch.setattr("qdequant.device.cuda.streams.runtime", runtime)
    monkeypatch.setattr("qdequant.device.cuda.bindings.device_of_stream", {stream.ptr: 7}.get)
    for foreign in stream.ptr, SimpleNamespace(cuda_stream=stream.ptr, device_index=7):
        with pytest.raises(ValueError, match=r"stream must be on GPU \d, found one on GPU 7"):
            qdequant.dequantize(weight, stream=foreign)
