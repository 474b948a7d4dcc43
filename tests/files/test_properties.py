"""Random files: the writer's read back as `GGUFReader` sees them, and damaged ones raise only `FormatError`."""

import contextlib
import struct

import gguf
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Kind
from hypothesis import given, settings
from hypothesis import strategies as st

import qdequant
from tests.files.builders import packed_bytes, random_tensor, small_model, write

SCALARS = {
    **{Kind[f"UINT{bits}"]: st.integers(0, 2**bits - 1) for bits in (8, 16, 32, 64)},
    **{Kind[f"INT{bits}"]: st.integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    Kind.FLOAT32: st.floats(width=32),
    Kind.FLOAT64: st.floats(),
    Kind.BOOL: st.booleans(),
    Kind.STRING: st.text(),
}
TYPES = [qtype for qtype in Type if qtype != Type.Q8_1]  # gguf has the wrong size for Q8_1
EXTREMES = [struct.pack("<Q", value) for value in (0, 1, 9, 2**31, 2**32 - 1, 2**63 - 1, 2**63, 2**64 - 32, 2**64 - 1)]


@st.composite
def values(draw):
    kind = draw(st.sampled_from(list(SCALARS)))
    if draw(st.booleans()):
        return draw(SCALARS[kind]), kind
    return draw(st.lists(SCALARS[kind], min_size=1, max_size=5)), Kind.ARRAY, kind


@st.composite
def tensors(draw):
    qtype = draw(st.sampled_from(TYPES))
    *leading, blocks = draw(st.lists(st.integers(0, 3), min_size=1, max_size=4))
    return random_tensor(qtype, (*leading, blocks * gguf.GGML_QUANT_SIZES[qtype][0]), draw(st.integers(0, 99)))


models = st.fixed_dictionaries(
    {
        "tensors": st.dictionaries(st.text(max_size=8), tensors(), max_size=4),
        "metadata": st.dictionaries(st.text(max_size=8), values(), max_size=5).map(
            lambda fields: [(key, *value) for key, value in fields.items()]
        ),
        "alignment": st.sampled_from([None, 1, 8, 64, 4096]),
    }
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "random.gguf"


def use_all_of(path, content):
    """Returns whether the file opened."""
    path.unlink(missing_ok=True)  # an earlier one may still be mapped
    path.write_bytes(content)
    try:
        file = qdequant.open(path)
    except qdequant.FormatError as error:
        assert str(path) in str(error)  # noqa: PT017 (opening is allowed too)
        return False
    dict(file.metadata)
    for tensor in file.values():
        with contextlib.suppress(qdequant.UnsupportedTypeError, qdequant.FormatError):
            assert len(packed_bytes(tensor)) == tensor.nbytes
    return True


@given(models)
def test_what_the_writer_writes_reads_back_as_the_reader_sees_it(path, model):
    path.unlink(missing_ok=True)
    write(path, **model)
    reader, file = gguf.GGUFReader(path), qdequant.open(path)
    expected = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    assert repr(dict(file.metadata)) == repr(expected)  # which also compares types, order, NaN and -0.0
    assert [(t.name, t.qtype, t.shape, t.nbytes, packed_bytes(t)) for t in file.values()] == [
        (t.name, t.tensor_type, tuple(t.shape[::-1]), t.n_bytes, t.data.tobytes()) for t in reader.tensors
    ]


@settings(max_examples=200)
@given(models, st.data())
def test_no_mutation_raises_anything_else(path, model, data):
    path.unlink(missing_ok=True)
    write(path, **model)
    content = bytearray(path.read_bytes())
    positions = st.integers(0, min(len(content), 400))
    edit = st.tuples(positions, st.integers(0, 8), st.binary(max_size=8) | st.sampled_from(EXTREMES))
    for start, removed, inserted in data.draw(st.lists(edit, min_size=1, max_size=3)):
        content[start : start + removed] = inserted
    use_all_of(path, content[: data.draw(st.none() | positions)])


@pytest.fixture
def rich_file(path):
    metadata = [
        ("tokens", ["a", "", "bc"], Kind.ARRAY),
        ("nested", [[1, 2], [3]], Kind.ARRAY),
        ("comfy.gguf.orig_shape.Q4_K.weight", [96, 16], Kind.ARRAY),
        ("split.count", 1, Kind.UINT16),
    ]
    write(path, small_model(), metadata, alignment=16)
    return path.read_bytes(), gguf.GGUFReader(path).tensors


def test_every_truncation_is_refused(path, rich_file):
    content, tensors = rich_file
    start, end = tensors[0].data_offset, tensors[-1].data_offset + tensors[-1].n_bytes
    for size in (*range(start), *range(end - 1, start, -97)):
        assert not use_all_of(path, content[:size])
    assert use_all_of(path, content[:end])


def test_every_byte_of_a_header_may_be_wrong(path, rich_file):
    content, tensors = rich_file
    opened = {
        use_all_of(path, content[:at] + bytes([wrong]) + content[at + 1 :])
        for at in range(tensors[0].data_offset)
        for wrong in (0xFF, content[at] ^ 1, 9)
    }
    assert opened == {True, False}
