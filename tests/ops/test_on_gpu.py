"""Streams, graphs, other libraries' arrays and sizes that only a real GPU has."""

from types import SimpleNamespace

import numpy as np
import pytest

import qdequant
from qdequant.device import get_backend
from qdequant.dtypes import FLOAT_NAMES
from qdequant.formats import find_format
from tests.ops.products import activations, in_float64, weight_of
from tests.oracle import assert_exact, at_offset, random_weights, tame_weights
from tests.support import assert_same_bits, poisoned, relative_error, stall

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
    for rows in 1, 2, 150:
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


def captured(stream, work):
    stream.begin_capture()
    result = work()
    return stream.end_capture(), result


@pytest.mark.parametrize("rows", [1, 12, 40, 600, 2000])
def test_a_graph_gives_the_bits_of_a_direct_call(rows):
    options = {"precision": "int8" if rows > 1000 else "float16"}
    weight, x = weight_of("Q5_K", (700, 2048))[0], cupy.asarray(activations((rows, 2048), "float32"))
    direct = qdequant.linear(x, weight, **options).get()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        graph, replayed = captured(stream, lambda: qdequant.linear(x, weight, **options))
        graph.launch(stream)
        assert_same_bits(replayed.get(), direct)


def test_a_graphs_calls_share_their_scratch():
    weight, x = weight_of("Q4_0", (64, 4096))[0], cupy.asarray(activations((512, 4096)))
    out, pool = qdequant.linear(x, weight), cupy.cuda.MemoryPool()
    cupy.cuda.Device().synchronize()
    with cupy.cuda.using_allocator(pool.malloc), cupy.cuda.Stream(non_blocking=True) as stream:
        captured(stream, lambda: [qdequant.linear(x, weight, out=out) for _ in range(20)])
    assert x.nbytes <= pool.used_bytes() < 3 * x.nbytes


@pytest.mark.parametrize("tokens", [2, 300])
def test_a_graph_follows_new_picks(tokens):
    (weight, values), x = weight_of("Q4_K", (6, 40, 512)), activations((tokens, 1, 512))
    rows, ids, shares = cupy.asarray(x), cupy.zeros((tokens, 2), np.int32), cupy.ones((tokens, 2), np.float32)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        graph, found = captured(stream, lambda: qdequant.linear(rows, weight, experts=ids, expert_weights=shares))
        for experts in 6, 1, 3:
            ids.set(picks := np.random.default_rng(experts).integers(0, experts, ids.shape, np.int32))
            graph.launch(stream)
            assert relative_error(found.get(), in_float64(x, values, picks, expert_weights=shares.get())) < 2e-3


LATE_WRITER = """
extern "C" __global__ void write_late(unsigned* target, const unsigned* source, int words) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
    for (auto start = clock64(); clock64() - start < 200000;) {}
    for (int i = threadIdx.x; i < words; i += blockDim.x) target[i] = source[i];
}"""


@pytest.mark.parametrize("rows", [1, 8, 100])
@pytest.mark.parametrize("written", ["weight", "x"])
def test_it_sees_what_the_kernel_ahead_writes_after_letting_it_start(written, rows):
    write_late = cupy.RawKernel(LATE_WRITER, "write_late")
    (weight, values), x = weight_of("Q4_K", (256, 1024)), activations((rows, 1024))
    on_device, out = cupy.asarray(x), poisoned((rows, 256), x.dtype)
    target = weight.data if written == "weight" else on_device
    source = target.copy()
    for _ in range(5):
        target.view(np.uint8).fill(1)
        qdequant.linear(on_device, weight, out=out)  # which leaves the stale bytes in the caches
        write_late((1,), (256,), (target, source, np.int32(target.nbytes // 4)))
        qdequant.linear(on_device, weight, out=out)
        assert relative_error(out.get(), in_float64(x, values)) < 2e-3


@pytest.mark.parametrize("rows", [1, 16, 48])
def test_a_chain_in_a_graph_feeds_each_product_to_the_next(rows):
    weight, x = weight_of("Q4_0", (2048, 2048), smallest=2**-6, largest=2**-4)[0], activations((rows, 2048), scale=1)
    one_by_one, pair = cupy.asarray(x), [cupy.asarray(x), poisoned(x.shape, x.dtype)]
    for _ in range(12):
        one_by_one = qdequant.linear(one_by_one, weight)
        cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        graph, _ = captured(stream, lambda: [qdequant.linear(pair[i % 2], weight, out=pair[~i % 2]) for i in range(12)])
        graph.launch(stream)
        assert np.isfinite(one_by_one.get()).all()
        assert_same_bits(pair[0].get(), one_by_one.get())


def test_a_host_weight_uploads_only_the_experts_that_count(monkeypatch):
    data, values = tame_weights(find_format("Q4_0"), (9, 20, 96))
    x, memory, written = activations((2, 1, 96)), get_backend().memory, []
    ids, shares = np.array([[1, 2, 7], [5, 2, 0]]), np.array([[1, 2, 0], [3, 4, 0]], np.float32)
    write = memory.write
    monkeypatch.setattr(memory, "write", lambda array, host: written.append(host.nbytes) or write(array, host))
    weight, options = qdequant.Tensor(data, "Q4_0", values.shape), {"experts": ids, "expert_weights": shares}
    found = qdequant.linear(cupy.asarray(x), weight, **{name: cupy.asarray(array) for name, array in options.items()})
    assert sum(written) == 3 * data.nbytes // 9
    assert relative_error(found.get(), in_float64(x, values, **options)) < 2e-3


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


def test_capture_by_torch_with_scratch_and_strided_rows():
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
