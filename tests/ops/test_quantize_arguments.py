"""The forms of input that `quantize` takes, the slabs that it cuts them into, and its errors."""

import re
from unittest import mock

import gguf
import numpy as np
import pytest

import qdequant
from qdequant.dtypes import bfloat16
from qdequant.formats import FORMATS, find_format, reference
from qdequant.ops.quantize import WRITABLE_TYPES, inputs, start_quantize
from qdequant.ops.quantize.recipes import is_searched
from tests.ops.quantized import packed, round_trip, trained
from tests.oracle import at_offset, tame_weights
from tests.support import ON_GPU, Foreign, stall, to_device, to_host

X = np.random.default_rng(0).standard_normal((3, 5, 64)).astype(np.float32)
Q8_0 = gguf.GGMLQuantizationType.Q8_0


def as_q8_0(values):
    return gguf.quants.quantize(np.asarray(values, np.float32), Q8_0).reshape(-1)


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(inputs, "SLAB_VALUES", 512)


def test_the_result_is_a_tensor_on_the_device(backend):
    tensor = qdequant.quantize(qdequant.Tensor(X, "F32", name="w"), "q8_0")
    assert (tensor.name, tensor.qtype, tensor.shape) == ("w", Q8_0, X.shape)
    assert isinstance(tensor.data, backend.xp.ndarray)
    np.testing.assert_array_equal(to_host(tensor.data), as_q8_0(X))


@pytest.mark.parametrize(
    "form",
    [
        to_device,
        lambda x: Foreign(to_device(x)),
        Foreign,
        np.asfortranarray,
        lambda x: to_device(np.repeat(x, 2, axis=-1))[..., ::2],
        lambda x: at_offset(x.reshape(-1).view(np.uint8), 4).view(np.float32).reshape(x.shape),
        lambda x: qdequant.Tensor(at_offset(x.reshape(-1).view(np.uint8), 1), "F32", x.shape),
        lambda x: qdequant.Tensor(x.astype(np.float64), "F64"),
    ],
    ids=["device", "foreign", "foreign host", "fortran", "strided", "unaligned", "odd tensor", "F64"],
)
@pytest.mark.usefixtures("small_slabs")
def test_forms_of_x(form):
    np.testing.assert_array_equal(packed(form(X), Q8_0), as_q8_0(X))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_torch_tensors_on_either_side(dtype):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(X).to(getattr(torch, dtype))
    for form in [x, x.cuda()] if ON_GPU else [x]:
        np.testing.assert_array_equal(packed(form, Q8_0), as_q8_0(x.float().numpy()))


@pytest.mark.parametrize(
    ("name", "shape"), [("Q4_K", (3, 512)), ("Q6_K", (9, 160)), ("BF16", (2, 9, 64))], ids=["whole", "padded", "plain"]
)
@pytest.mark.usefixtures("small_slabs")
def test_a_tensor_of_any_type(name, shape):
    data, values = tame_weights(find_format(name), shape)
    np.testing.assert_array_equal(packed(qdequant.Tensor(data, name, shape), Q8_0), as_q8_0(values))


@pytest.mark.usefixtures("small_slabs")
def test_a_tensor_whose_blocks_cross_rows():
    data, values = tame_weights(find_format("Q4_K"), (768,))
    np.testing.assert_array_equal(packed(qdequant.Tensor(data, "Q4_K", (8, 96)), Q8_0), as_q8_0(values))


@pytest.mark.parametrize("shape", [(2048,), (32, 64), (2, 1024), (2, 16, 64)])
@pytest.mark.usefixtures("small_slabs")
def test_host_values_travel_in_slabs_and_as_they_are(shape, backend):
    x = trained().weights[0].reshape(shape).astype(bfloat16())
    with mock.patch.object(backend.memory, "scratch", wraps=backend.memory.scratch) as scratch:
        data = packed(x, Q8_0)
    np.testing.assert_array_equal(data, as_q8_0(x))
    large = [(np.prod(call.args[0]), call.args[1]) for call in scratch.mock_calls if np.prod(call.args[0]) > 16]
    assert large == [(512, bfloat16())] * 4


def test_each_expert_has_its_importance_across_slabs(monkeypatch):
    x = np.random.default_rng(0).standard_normal((2, 2, 160)).astype(np.float32)
    importance = trained().importance[:2, :160]
    alone = np.concatenate([packed(x[i], "Q4_0", importance=importance[i]) for i in range(2)])
    assert (alone != packed(x, "Q4_0", importance=importance[0])).any()
    monkeypatch.setattr(inputs, "SLAB_VALUES", 96)
    np.testing.assert_array_equal(packed(x, "Q4_0", importance=importance), alone)


def test_forms_of_importance():
    counts = np.random.default_rng(0).integers(0, 50, 64)
    expected = packed(X, "Q4_0", importance=counts.astype(np.float32))
    strided = to_device(np.repeat(counts.astype(np.float16), 2))[::2]
    for form in counts.tolist(), counts.astype(bfloat16()), to_device(counts * 2.0**-60), strided:
        np.testing.assert_array_equal(packed(X, "Q4_0", importance=form), expected)


@pytest.mark.parametrize("shape", [(0, 256), (3, 0)])
def test_nothing_to_quantize(shape):
    tensor = qdequant.quantize(np.empty(shape, np.float16), "Q4_K", importance=np.ones(shape[1]))
    assert (tensor.shape, tensor.nbytes) == (shape, 0)


def test_other_types_are_refused():
    others = [format for format in FORMATS if format.name not in WRITABLE_TYPES]
    assert {"IQ1_S", "Q8_K", "F32"} < {format.name for format in others}
    for format in others:
        with pytest.raises(qdequant.UnsupportedTypeError, match=f"Q4_K, .*found {format.name}$"):
            qdequant.quantize(X, format.qtype)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (X.astype(np.float64), {}, TypeError, "x must be float32, float16 or bfloat16, found float64"),
        (X.astype(">f4"), {}, TypeError, "found >f4"),
        (X.tolist(), {}, TypeError, "x must be a float array or a Tensor, found list"),
        (np.float32(1), {}, ValueError, "at least one axis, found shape ()"),
        (X[..., :48], {}, ValueError, "whole Q4_0 blocks of 32 values, found shape (3, 5, 48)"),
        (X, {"importance": X[0]}, ValueError, "shape (64,) or (3, 64) for x of shape (3, 5, 64), found (5, 64)"),
        (X[0], {"importance": X[0]}, ValueError, "shape (64,) for x of shape (5, 64), found (5, 64)"),
        (X, {"importance": np.ones(64, complex)}, TypeError, "importance must be real numbers, found complex128"),
        (X, {"importance": "imatrix.gguf"}, TypeError, "importance must be an array, found str"),
        (X, {"stream": "fast"}, TypeError, "stream must be"),
    ],
)
def test_bad_arguments(x, options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        qdequant.quantize(x, "Q4_0", **options)


@pytest.mark.parametrize("value", [-1, -1e-42, np.nan, np.inf, 1e300])
def test_bad_importance(value):
    importance = np.ones((3, 64))
    importance[0, 0], importance[2, 40] = -0.0, value
    with pytest.raises(ValueError, match=r"finite and not negative.*importance\[2, 32:64\]"):
        qdequant.quantize(X, "Q4_0", importance=importance)


@pytest.mark.parametrize(
    ("name", "place"),
    [("F16", "300"), ("BF16", "300"), ("MXFP4", "288:320"), ("Q4_K", "256:512"), ("IQ2_S", "256:512")],
)
def test_the_first_block_that_is_not_finite_is_named_and_all_are_spoiled(name, place):
    x = trained().weights[0].copy()
    x[1, 300], x[2, 0], x[3, 511] = np.nan, np.inf, -np.inf
    pending, format = start_quantize(x, name), find_format(name)
    with pytest.raises(ValueError, match=re.escape(f"x must be finite, found NaN or Inf in x[1, {place}]")):
        pending.check()
    found = reference.dequantize(to_host(pending.tensor.data), format).reshape(-1, format.block_values)
    np.testing.assert_array_equal(np.isfinite(found).any(axis=1), np.isfinite(x).reshape(found.shape).all(axis=1))


@pytest.mark.parametrize(
    ("name", "is_weighted", "reach"),
    [
        ("F16", False, 65504),
        ("Q8_0", False, 65504 * 127),
        ("Q4_0", False, 65504 * 8),
        ("Q4_0", True, 65504 * 8),
        ("Q5_1", False, 65504 * 31),
        ("Q5_1", False, -65504),
        ("Q5_1", True, -65504),
        ("Q4_K", False, 65504 * 63 * 15),
        ("Q4_K", False, -65504 * 63),
        ("IQ4_XS", False, 65504 * 32 * 127),
        ("IQ3_S", False, 65504 * 31 * 15),
    ],
)
def test_values_up_to_the_reach_of_the_scale(name, is_weighted, reach):
    x, format = np.zeros((2, 256), np.float32), find_format(name)
    x[:, 40] = reach, reach * 1.001
    pending = start_quantize(x, name, importance=np.ones(256) if is_weighted else None)
    with pytest.raises(ValueError, match=rf"range of {name}, found x\[1, .*\] too large"):
        pending.check()
    miss = 0.13 if is_searched(name, is_weighted) else 0.01  # a search may give up some of a lone peak for the rest
    assert reference.dequantize(to_host(pending.tensor.data), format)[40] == pytest.approx(reach, rel=miss)


def test_a_float32_that_rounds_to_an_infinite_bfloat16():
    with pytest.raises(ValueError, match=r"range of BF16, found x\[1\] too large: it would round to Inf"):
        round_trip(np.array([1, np.finfo(np.float32).max], np.float32), "BF16")


@pytest.mark.usefixtures("small_slabs")
def test_a_fault_in_a_later_slab_has_its_place_in_the_whole():
    x = X.copy()
    x[2, 3, 33] = np.nan
    with pytest.raises(ValueError, match=re.escape("x[2, 3, 32:64]")):
        qdequant.quantize(x, Q8_0)


@pytest.mark.gpu
def test_work_starts_on_the_given_stream_without_waiting(backend):
    source, x, stream = to_device(X), to_device(0 * X), backend.xp.cuda.Stream(non_blocking=True)
    qdequant.quantize(x, Q8_0, stream=stream)
    backend.xp.cuda.Device().synchronize()
    with stream:
        stall()
        x.data.copy_from_device_async(source.data, source.nbytes, stream)
    pending = start_quantize(x, Q8_0, stream=stream)
    assert not stream.done
    np.testing.assert_array_equal(to_host(pending.result().data), as_q8_0(X))


@pytest.mark.gpu
def test_a_graph_replays_on_new_values(backend):
    x, importance = to_device(0 * X), np.abs(X[0, 0])
    expected = packed(X, "Q4_0", importance=importance)
    backend.xp.cuda.Device().synchronize()
    with backend.xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        tensor = qdequant.quantize(x, "Q4_0", importance=importance)
        graph = stream.end_capture()
        x.set(X)
        graph.launch(stream)
        np.testing.assert_array_equal(to_host(tensor.data), expected)


@pytest.mark.gpu
def test_more_values_than_32_bits_count(backend):
    rows, importance = trained().weights.reshape(-1, 512).astype(np.float16), trained().importance[0]
    expected = to_device(packed(rows, "Q4_K", importance=importance))
    x = backend.xp.broadcast_to(to_device(rows), (2**32 // rows.size + 2, *rows.shape))
    periods = qdequant.quantize(x, "Q4_K", importance=importance).data.reshape(len(x), -1)
    assert all(bool((periods[at : at + 9999] == expected).all()) for at in range(0, len(x), 9999))
