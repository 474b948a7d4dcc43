"""What the dtype of an array of packed data may be."""

import ml_dtypes
import numpy as np
import pytest

import qdequant
from qdequant.formats import FORMATS, find_format
from tests.oracle import assert_exact, tame_weights
from tests.support import to_device, to_host

OWN_DTYPES = {
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F64": "float64",
    "F8_E4M3": "float8_e4m3fn",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
}
VALUES = np.arange(1, 17).reshape(2, 8)
each_place = pytest.mark.parametrize("place", [np.asarray, to_device], ids=["host", "device"])


def test_every_type_of_single_values_has_its_dtype():
    assert set(OWN_DTYPES) == {format.name for format in FORMATS if format.block_values == 1}


@pytest.mark.parametrize(("qtype", "dtype"), OWN_DTYPES.items())
def test_an_array_of_the_type_itself_or_of_raw_words(qtype, dtype):
    array = VALUES.astype(dtype)
    for view in array, array.view(np.uint8), array.view(np.int8), array.view(f"u{array.itemsize}"), array.view("V8"):
        assert np.array_equal(to_host(qdequant.dequantize(view, qtype)), VALUES)


@each_place
@pytest.mark.parametrize(
    ("qtype", "dtype"),
    [("F32", "f8"), ("F32", "f2"), ("F32", "i4"), ("F32", "?"), ("F16", "f4"), ("BF16", "f2"), ("I32", "i8")],
)
def test_numbers_of_another_type_are_refused(qtype, dtype, place):
    array = place(VALUES.astype(dtype))
    for call in qdequant.dequantize, qdequant.Tensor:
        with pytest.raises(TypeError, match=f"{qtype} data must be .* found {array.dtype}.* uint8"):
            call(array, qtype)


@pytest.mark.parametrize(
    ("qtype", "dtype"), [("F16", ml_dtypes.bfloat16), ("F8_E4M3", ml_dtypes.float8_e5m2), ("I32", np.float32)]
)
def test_a_shape_that_would_fit_the_numbers_too_settles_nothing(qtype, dtype):
    with pytest.raises(TypeError, match=f"{qtype} data must be"):
        qdequant.dequantize(VALUES.astype(dtype), qtype, shape=VALUES.shape)


def test_a_shape_that_fits_only_the_bytes_settles_it():
    stored = VALUES.astype(np.float32).view(np.float64)
    assert np.array_equal(to_host(qdequant.dequantize(stored, "F32", shape=VALUES.shape)), VALUES)


@pytest.mark.filterwarnings("error")
def test_blocks_may_lie_in_any_array_but_floats_get_a_warning():
    data, values = tame_weights(find_format("Q4_0"), (256,))
    values = values.astype(np.float32)
    assert_exact(to_host(qdequant.dequantize(data.view(np.int32), "Q4_0")), values)
    assert_exact(to_host(qdequant.dequantize(data.view(np.float32), "Q4_0", shape=256)), values)
    for call in qdequant.dequantize, qdequant.Tensor:
        with pytest.warns(UserWarning, match="float32 is read as packed Q4_0 blocks") as caught:
            call(data.view(np.float32), "Q4_0")
        assert caught[0].filename == __file__
