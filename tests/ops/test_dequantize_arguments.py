"""The forms that `dequantize` accepts, and what it says about the rest."""

import pickle

import gguf
import numpy as np
import pytest

import qdequant
from qdequant.formats import find_format
from tests.files.builders import write
from tests.oracle import assert_exact, random_weights
from tests.support import Foreign, poisoned, to_device, to_host

DATA, VALUES = random_weights(find_format("Q4_0"), (4, 3, 64))
DATA = DATA.reshape(4, 3, -1)
TENSOR = qdequant.Tensor(DATA, "Q4_0", name="w")


def write_file(path, data, qtype, endianess=gguf.GGUFEndian.LITTLE):
    write(path, {"w": (data, qtype)}, endianess=endianess)
    return gguf.GGUFReader(path).tensors[0]


@pytest.mark.parametrize("qtype", [gguf.GGMLQuantizationType.Q4_0, 2, np.int32(2), "Q4_0", "q4_0"])
def test_spellings_of_qtype(qtype):
    assert_exact(to_host(qdequant.dequantize(DATA, qtype)), VALUES)


@pytest.mark.parametrize(
    "wrap", [bytes, bytearray, memoryview, lambda a: a.view(np.uint16), lambda a: Foreign(to_device(a))]
)
def test_containers_of_bytes(wrap):
    assert_exact(to_host(qdequant.dequantize(wrap(DATA.reshape(-1)), "Q4_0")), VALUES.reshape(-1))


def test_foreign_out_is_returned_itself():
    out = Foreign(poisoned(VALUES.shape, np.float16))
    assert qdequant.dequantize(TENSOR, out=out) is out
    assert_exact(to_host(out.array), VALUES)


def test_reader_tensor(tmp_path):
    tensor = write_file(tmp_path / "m.gguf", DATA, gguf.GGMLQuantizationType.Q4_0)
    assert_exact(to_host(qdequant.dequantize(tensor, rows=slice(1, 3))), VALUES[1:3])


def test_reader_tensor_of_q8_1_whose_size_gguf_gets_wrong(tmp_path):
    data, values = random_weights(find_format("Q8_1"), (2, 64))
    mapped = np.resize(data, (2, 2 * gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType.Q8_1][1]))
    tensor = write_file(tmp_path / "m.gguf", mapped, gguf.GGMLQuantizationType.Q8_1)
    assert_exact(to_host(qdequant.dequantize(tensor)), values)


def test_big_endian_is_refused(tmp_path):
    tensor = write_file(tmp_path / "m.gguf", DATA.copy(), gguf.GGMLQuantizationType.Q4_0, gguf.GGUFEndian.BIG)
    with pytest.raises(qdequant.FormatError, match="big-endian"):
        qdequant.dequantize(tensor)
    with pytest.raises(qdequant.FormatError, match="big-endian"):
        qdequant.dequantize(np.ones(4, ">f4"), "F32")


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((DATA[..., :-1], "Q4_0"), {}, qdequant.FormatError, "multiple of 18 bytes, found 35"),
        ((DATA, "Q4_0"), {"shape": (5, 64)}, qdequant.FormatError, "take 180 bytes, found 432"),
        ((DATA, "Q4_0"), {"shape": (-1, 64)}, ValueError, "negative"),
        ((DATA, "Q4_0"), {"shape": (12.0, 64)}, TypeError, "integers"),
        ((DATA, "Q4_2"), {}, qdequant.UnsupportedTypeError, "Q4_2"),
        ((DATA, 4), {}, qdequant.UnsupportedTypeError, "type 4"),
        ((DATA, 2.0), {}, TypeError, "qtype"),
        ((DATA,), {}, TypeError, "qtype"),
        (([1, 2], "I8"), {}, TypeError, "array or bytes, found list"),
        ((TENSOR, "Q8_0"), {}, ValueError, "Q4_0, found Q8_0"),
        ((TENSOR,), {"dtype": np.float64}, TypeError, "found .*float64"),
        ((TENSOR,), {"dtype": "f16"}, TypeError, "found 'f16'"),
        ((TENSOR,), {"shape": {12, 64}}, TypeError, "must have an order"),
        ((TENSOR,), {"rows": [[0], [1, 2]]}, ValueError, "rows must be .* found ragged"),
        ((TENSOR,), {"dtype": "half-ish"}, TypeError, "half-ish"),
        ((TENSOR,), {"rows": [0, 4]}, IndexError, "row 4 is out of range for a first axis of 4"),
        ((TENSOR,), {"rows": [-5]}, IndexError, "row -5"),
        ((TENSOR,), {"rows": 2**70}, IndexError, "out of range"),
        ((TENSOR,), {"stream": "default"}, TypeError, "stream must be"),
        ((qdequant.Tensor(DATA, "Q4_0", (12, 40)),), {"shape": (24, 32)}, ValueError, "padded rows"),
        ((TENSOR,), {"rows": [0.0]}, TypeError, "found float64"),
        ((TENSOR,), {"rows": [True]}, TypeError, "found bool"),
        ((TENSOR,), {"rows": [0], "shape": (48, 16)}, ValueError, "whole Q4_0 blocks"),
        ((TENSOR,), {"rows": slice(2), "shape": 768}, ValueError, "whole Q4_0 blocks"),
    ],
)
def test_bad_arguments(arguments, options, error, message):
    with pytest.raises(error, match=message):
        qdequant.dequantize(*arguments, **options)


@pytest.mark.parametrize(
    ("make", "dtype", "error", "message"),
    [
        (lambda: poisoned((4, 3, 63), np.float32), None, ValueError, r"\(4, 3, 64\), found \(4, 3, 63\)"),
        (lambda: poisoned((4, 3, 64), np.float32), "float16", TypeError, "float16, found float32"),
        (lambda: poisoned((4, 3, 64), np.float64), None, TypeError, "found float64"),
        (lambda: poisoned((4, 3, 128), np.float32)[..., ::2], None, ValueError, "C-contiguous"),
    ],
)
def test_bad_out_is_left_alone(make, dtype, error, message):
    out = make()
    with pytest.raises(error, match=message):
        qdequant.dequantize(TENSOR, dtype=dtype, out=out)
    assert np.isnan(to_host(out)).all()


def test_out_over_the_input_is_refused():
    out = poisoned(64, np.float32)
    with pytest.raises(ValueError, match="overlap"):
        qdequant.dequantize(out.view(np.uint8)[128:164], "Q4_0", out=out)


@pytest.mark.parametrize("key", [0, -1, np.int64(2), slice(1, 3), slice(-1, None), slice(3, 1), slice(None, 99)])
def test_views(key):
    for tensor in TENSOR, TENSOR.to_device():
        view = tensor[key]
        assert (view.name, view.qtype, view.nbytes) == ("w", gguf.GGMLQuantizationType.Q4_0, DATA[key].nbytes)
        assert_exact(to_host(qdequant.dequantize(view)), VALUES[key])


@pytest.mark.parametrize(
    ("key", "error"),
    [(4, IndexError), (-5, IndexError), (slice(0, 4, 2), ValueError), ((0, 1), TypeError), (np.arange(2), TypeError)],
)
def test_bad_views(key, error):
    with pytest.raises(error):
        TENSOR[key]


def test_a_tensor_iterates_over_its_first_axis():
    for view, expected in zip(TENSOR, VALUES, strict=True):
        assert_exact(to_host(qdequant.dequantize(view)), expected)


def test_a_tensor_is_neither_renamed_nor_taken_for_values():
    with pytest.raises(AttributeError):
        TENSOR.name = "other"
    with pytest.raises(TypeError, match="name must be a string, found 5"):
        qdequant.Tensor(DATA, "Q4_0", name=5)
    with pytest.raises(TypeError, match="dequantize gives its values"):
        np.asarray(TENSOR)


def test_results_belong_to_the_array_module():
    assert isinstance(qdequant.dequantize(TENSOR), qdequant.array_module().ndarray)


def test_host_tensor_pickles():
    copy = pickle.loads(pickle.dumps(TENSOR[1:]))
    assert copy.name == "w"
    assert_exact(to_host(qdequant.dequantize(copy)), VALUES[1:])
