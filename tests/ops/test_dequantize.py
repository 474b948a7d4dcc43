"""The values of `dequantize`, bit for bit."""

import itertools

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qdequant
from qdequant.dtypes import FLOAT_NAMES, float_type
from qdequant.formats import FORMATS, QUAD, CodeBook, find_format, reference
from qdequant.ptx import Code, Index, Int, Memory
from tests.oracle import GRID_FORMATS, FencedOutput, assert_exact, at_offset, dtypes, random_weights, seeds
from tests.support import (
    ALL_TYPES,
    ON_GPU,
    Foreign,
    assert_recorded_hashes,
    each_real_file,
    needs_all_types,
    to_device,
    to_host,
)

EXAMPLES = 25 if ON_GPU else 12
offsets = st.sampled_from([0, 0, 0, 1, 2, 4, 8])


def check(format, data, dtype, expected=None, **options):
    expected = reference.dequantize(data, format) if expected is None else expected
    out = FencedOutput(expected.shape, float_type(dtype))
    assert qdequant.dequantize(to_device(data), format.name, out=out.array, **options) is out.array
    assert_exact(out.read(), expected)


@pytest.mark.parametrize("dtype", FLOAT_NAMES)
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_random_bytes(format, dtype):
    data, _ = random_weights(format, (256 * 37,))
    check(format, data, dtype)


@st.composite
def shapes(draw, format):
    leading = draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    whole = draw(st.integers(1, max(3, 700 // format.block_values))) * format.block_values
    return (*leading, draw(st.sampled_from([whole, whole, max(1, whole - 8), max(1, whole - 3)])))


@st.composite
def selections(draw, count):
    """The `rows` argument, and its equivalent for NumPy."""
    kind = draw(st.sampled_from(["all", "slice", "host", "device"]))
    if kind == "all":
        return None, ...
    if kind == "slice":
        return (chosen := draw(st.slices(count))), chosen
    indices = np.array(draw(st.lists(st.integers(-count, count - 1), max_size=6)), draw(st.sampled_from("bhiq")))
    indices = indices.reshape(2, -1) if len(indices) == 4 else indices
    return (Foreign(to_device(indices)) if kind == "device" else indices), indices


@pytest.mark.parametrize("format", FORMATS, ids=str)
@settings(max_examples=EXAMPLES)
@given(draw=st.data(), dtype=dtypes, source_offset=offsets, out_offset=offsets, on_host=st.booleans(), seed=seeds)
def test_any_shape_rows_and_address(format, draw, dtype, source_offset, out_offset, on_host, seed):
    shape = draw.draw(shapes(format))
    rows, selection = draw.draw(selections(shape[0]))
    data, values = random_weights(format, shape, seed)
    out = FencedOutput(values[selection].shape, dtype, out_offset)
    qdequant.dequantize(
        data if on_host else at_offset(data, source_offset), format.qtype, shape=shape, rows=rows, out=out.array
    )
    assert_exact(out.read(), values[selection])


def with_every_pattern(format, offsets, seed):
    """Random blocks in which the bytes at `offsets` run through all their values together."""
    count = 256 ** len(offsets)
    blocks = reference.random_blocks(format, count, np.random.default_rng(seed)).reshape(count, -1)
    blocks[:, offsets] = np.arange(count, dtype="<u4").view(np.uint8).reshape(count, 4)[:, : len(offsets)]
    return blocks


def scale_fields(format):
    if format.name in ("MXFP4", "NVFP4", "F8_E4M3", "I8"):
        return [[0]]
    if format.name in ("F16", "BF16", "I16"):
        return [[0, 1]]
    if format.name in ("Q8_K", "F32"):  # the upper half of a float32
        return [[2, 3]]
    offsets = getattr(format, "offsets", {})
    return [[offsets[name], offsets[name] + 1] for name in ("d", "m", "dmin") if name in offsets]


def check_every_block(format, blocks):
    """Reads the first values of each block, as padded rows: every scale, at a fraction of the cost."""
    values = reference.dequantize(blocks, format).reshape(len(blocks), -1)[:, :16]
    for dtype in FLOAT_NAMES if ON_GPU or format.block_values == 1 else [FLOAT_NAMES[format.id % 3]]:
        check(format, blocks, dtype, values, shape=values.shape)


@pytest.mark.parametrize(
    ("format", "offsets"), [(format, field) for format in FORMATS for field in scale_fields(format)], ids=str
)
def test_every_scale(format, offsets):
    check_every_block(format, with_every_pattern(format, offsets, format.id))


def test_every_scale_of_iq1_m():
    format = find_format("IQ1_M")
    blocks = reference.random_blocks(format, 2**16, np.random.default_rng(0)).reshape(2**16, -1)
    for nibble in range(4):
        byte = format.offsets["scales"] + 2 * nibble + 1
        blocks[:, byte] = blocks[:, byte] & 0x0F | (np.arange(2**16) >> 4 * nibble & 0x0F) << 4
    check_every_block(format, blocks)


@pytest.mark.parametrize("format", GRID_FORMATS, ids=str)
def test_every_code_book_entry(format):
    data, values = random_weights(format, (256 * 1500,))
    check(format, data, "float32")

    # The sample does hold every entry: up to scale and signs, each appears among gguf's values.
    grid = getattr(gguf.quants, format.name).grid.reshape(format.code_book.shape)
    if format.name.startswith("IQ1"):
        runs, grid = values.reshape(-1, 8), grid + 0.125
    else:
        runs = np.abs(values.reshape(-1, grid.shape[1]))

    def directions(rows):
        with np.errstate(all="ignore"):
            return set(map(bytes, (rows.astype(np.float64) / rows[:, :1]).round(6)))

    assert directions(grid) <= directions(runs)


@pytest.mark.parametrize("dtype", FLOAT_NAMES)
def test_rounding_of_ties_and_edges(dtype):
    upper = np.arange(2**16, dtype=np.uint32)[:, None] << 16
    lower = np.array([0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    check(find_format("F32"), (upper | lower).reshape(-1).view(np.uint8), dtype)


@each_real_file
@pytest.mark.parametrize("read", [qdequant.open, qdequant.load])
def test_hashes_of_real_weights(read, real_file):
    values = {name: to_host(qdequant.dequantize(tensor)) for name, tensor in read(real_file).items()}
    assert_recorded_hashes(real_file, values)


@needs_all_types
def test_real_weights_from_gguf_reader():
    for tensor in gguf.GGUFReader(ALL_TYPES).tensors:
        expected = reference.dequantize(tensor.data, find_format(tensor.tensor_type)).reshape(tensor.shape[::-1])
        assert_exact(to_host(qdequant.dequantize(tensor, dtype="float16")), expected)


@pytest.mark.parametrize("shape", [(8, 3, 2, 2), (3, 32), (96,), (1, 1, 96), (32, 3)])
def test_values_flat_across_rows(shape):
    format = find_format("Q4_0")
    data, values = random_weights(format, (96,))
    check(format, data, "float16", values.reshape(shape), shape=shape)


@pytest.mark.parametrize("shape", [(0,), (0, 256), (3, 0), (2, 0, 256), (0, 100)])
def test_empty_tensors(shape):
    assert qdequant.dequantize(b"", "Q4_K", shape=shape).shape == shape


def test_tensor_with_no_axes():
    assert_exact(to_host(qdequant.dequantize(np.array(1.5, np.float16), "F16")), np.array(1.5, np.float32))


@pytest.mark.parametrize("columns", [32, 29])
def test_more_rows_than_one_grid_axis_holds(columns):
    format, count = find_format("Q8_0"), 8 * 65536 + 5 if ON_GPU or columns == 32 else 70_000
    data, values = random_weights(format, (50, columns))
    rows = np.random.default_rng(0).integers(0, 50, count)
    check(format, data, "float16", values[rows], shape=values.shape, rows=rows)


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("columns", [512, 509])
@pytest.mark.parametrize("dtype", FLOAT_NAMES)
def test_device_index_out_of_range_gives_nan(dtype, columns, on_host):
    format = find_format("IQ2_S")
    data, values = random_weights(format, (4, 2, columns))
    rows = Foreign(to_device(np.array([3, 4, -4, -5, 2**40, -(2**63)])))
    found = qdequant.dequantize(
        data if on_host else to_device(data), "iq2_s", shape=values.shape, rows=rows, dtype=dtype
    )
    nan = np.full_like(values[0], np.nan)
    assert_exact(to_host(found), np.stack([values[3], nan, values[0], nan, nan, nan]))


def test_huge_unsigned_index_does_not_wrap():
    data, values = random_weights(find_format("Q4_0"), (4, 32))
    rows = Foreign(to_device(np.array([2**64 - 1, 1], np.uint64)))
    found = qdequant.dequantize(to_device(data), "Q4_0", shape=(4, 32), rows=rows)
    assert_exact(to_host(found), np.stack([np.full(32, np.nan, np.float32), values[1]]))


def test_device_index_into_no_rows():
    found = qdequant.dequantize(to_device(np.empty((0, 18), np.uint8)), "Q4_0", rows=Foreign(to_device([0, -1])))
    assert found.shape == (2, 32)
    assert np.isnan(to_host(found)).all()


def test_strided_inputs():
    data, values = random_weights(find_format("Q5_K"), (6, 512))
    rows = Foreign(to_device([2, 9, 0, 9, 1])[::2])
    found = qdequant.dequantize(to_device(data).reshape(6, -1)[::2], "Q5_K", rows=rows)
    assert_exact(to_host(found), values[::2][[2, 0, 1]])


def test_row_past_four_gibibytes(backend):
    format, count = find_format("Q8_0"), 2**32 // 34 // 8 + 9
    data, values = random_weights(format, (256,))
    table = backend.xp.empty((count, data.size), np.uint8)
    table[-1] = to_device(data)
    assert_exact(to_host(qdequant.dequantize(table, "Q8_0", rows=[count - 1]))[0], values)


@pytest.mark.parametrize("format", [format for format in FORMATS if format.block_values > 1], ids=str)
def test_a_format_declares_how_many_values_share_a_scale(format):
    """The builder gives equal expressions the same register."""
    memory = Memory("shared", Code().register(Int), 1)
    runs = [format.codes(memory, CodeBook(memory), Index(constant=at)) for at in range(0, format.block_values, QUAD)]
    scales = [(codes.scale.name, str(codes.offset)) for codes in runs]
    assert {QUAD * len(list(run)) for _, run in itertools.groupby(scales)} == {format.scale_values}
