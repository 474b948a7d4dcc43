"""The kinds of tensor and stream that torch has, on the GPU or with its CPU build on the emulator."""

import numpy as np
import pytest

import qdequant
from qdequant.formats import find_format
from tests.kvcache.model import Mirror
from tests.kvcache.variants import USUAL
from tests.oracle import assert_exact, tame_weights
from tests.support import ON_GPU, relative_error, stall, to_device, to_host

torch = pytest.importorskip("torch")

DEVICE = "cuda" if ON_GPU else "cpu"
DATA, VALUES = tame_weights(find_format("Q4_K"), (40, 512))
DATA, VALUES = DATA.reshape(40, -1), VALUES.astype(np.float32)
each_device = pytest.mark.parametrize("device", sorted({"cpu", DEVICE}))


def random(*shape, device=DEVICE):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)


def lazily_negated(values):
    """A view of the same values, whose memory holds their negatives."""
    view = torch.complex(values, -values).conj().imag
    assert view.is_neg()
    return view


@each_device
@pytest.mark.parametrize(("qtype", "dtype"), [("BF16", "bfloat16"), ("F8_E4M3", "float8_e4m3fn"), ("F16", "float16")])
@torch.no_grad()
def test_floats_as_packed_data(qtype, dtype, device):
    weight = torch.nn.Parameter(random(6, 32, device=device).to(getattr(torch, dtype)))
    for data in weight, weight.T:
        expected = data.detach().float().cpu().numpy()
        assert_exact(to_host(qdequant.dequantize(data, qtype)), expected)
        assert_exact(to_host(qdequant.dequantize(qdequant.Tensor(data, qtype))), expected)
    with pytest.raises(TypeError, match=f"F32 data must be float32 or bytes, found torch.{dtype}"):
        qdequant.dequantize(weight, "F32")


@each_device
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_blocks_kept_in_floats(dtype, device):
    data = torch.from_numpy(DATA).to(device).view(getattr(torch, dtype))
    assert_exact(to_host(qdequant.dequantize(data, "Q4_K")), VALUES)


@each_device
def test_packed_data_with_its_negative_bit_set(device):
    values = random(3, 8, device=device)
    assert_exact(to_host(qdequant.dequantize(lazily_negated(values), "F32")), values.cpu().numpy())


def test_inputs_with_their_negative_bit_set():
    x, weight = random(2, 512), qdequant.Tensor(DATA, "Q4_K")
    assert relative_error(to_host(qdequant.linear(lazily_negated(x), weight)), x.cpu().numpy() @ VALUES.T) < 2e-3
    mirror = Mirror(**USUAL)
    mirror.new(3)
    q = mirror.queries(2)
    mirror.check_output(q, to_host(mirror.cache.attend(0, lazily_negated(torch.from_numpy(q).to(DEVICE)))))
    with pytest.raises(ValueError, match=r"out must be writable.* negative bit"):
        qdequant.linear(x, weight, out=torch._neg_view(random(2, 40)))


def test_a_stream_that_is_not_on_a_gpu_is_refused():
    with pytest.raises(TypeError, match="stream must be"):
        qdequant.dequantize(DATA, "Q4_K", stream=torch.Stream(device="cpu"))


@pytest.mark.gpu
def test_a_stream_of_any_accelerator(backend):
    stream, weight = torch.Stream(device="cuda"), qdequant.Tensor(to_device(DATA), "Q4_K")
    with backend.driver.scope(stream):
        assert backend.xp.cuda.get_current_stream().ptr == stream.native_handle != 0
    torch.cuda.synchronize()
    values = qdequant.dequantize(weight, stream=stream)
    stream.synchronize()
    assert_exact(to_host(values), VALUES)


@pytest.mark.gpu
def test_the_per_thread_stream_waits_for_torch(backend):
    data, source, side = (
        torch.from_numpy(DATA).cuda(),
        torch.zeros(DATA.shape, dtype=torch.uint8).cuda(),
        torch.cuda.Stream(),
    )
    with backend.xp.cuda.Stream.ptds, torch.cuda.stream(side):
        qdequant.dequantize(source, "Q4_K")
        torch.cuda.synchronize()
        with backend.driver.scope(side):
            stall()
        source.copy_(data)
        assert_exact(to_host(qdequant.dequantize(source, "Q4_K")), VALUES)


@pytest.mark.gpu
@pytest.mark.parametrize("as_cupy", [False, True], ids=["tensors", "cupy views"])
def test_calls_without_a_stream_join_a_torch_graph(as_cupy, backend):
    mirror = Mirror(**USUAL)
    mirror.new(3)
    data, x, q = torch.zeros(DATA.shape, dtype=torch.uint8, device="cuda"), random(2, 512), random(3, 4, 64)
    given_data, given_x, given_q = (backend.xp.from_dlpack(item) if as_cupy else item for item in (data, x, q))

    def step():
        weight = qdequant.Tensor(given_data, "Q4_K")
        uploaded = qdequant.Tensor(DATA, "Q4_K").to_device()
        products = qdequant.linear(given_x, weight), qdequant.linear(given_x, uploaded)
        return qdequant.dequantize(weight), products, mirror.cache.attend(0, given_q)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        values, products, attended = step()
        with pytest.raises(RuntimeError, match="plan cannot be captured"):
            mirror.cache.plan({})
    data.copy_(torch.from_numpy(DATA))
    for _ in range(2):
        x.normal_()
        q.normal_()
        graph.replay()
        assert_exact(to_host(values), VALUES)
        assert max(relative_error(to_host(product), x.cpu().numpy() @ VALUES.T) for product in products) < 2e-3
        mirror.check_output(q.cpu().numpy(), to_host(attended))
