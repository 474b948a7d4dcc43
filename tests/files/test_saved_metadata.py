import copy
import json
import pickle

import gguf
import numpy as np
import pytest
import yaml
from gguf import GGUFValueType as Kind

import qdequant
from tests.files.builders import array, key, raw, string, write
from tests.support import to_device, to_host

INTEGER_KINDS = [kind for kind in Kind if "INT" in kind.name]
STORED = [
    *((kind.name, 5, kind) for kind in INTEGER_KINDS),
    *((f"{kind.name}s", [1, 2, 3], Kind.ARRAY, kind) for kind in INTEGER_KINDS),
    ("negative", -5, Kind.INT64),
    ("single", 0.25, Kind.FLOAT32),
    ("double", 0.1, Kind.FLOAT64),
    ("doubles", [0.1, 2.0], Kind.ARRAY, Kind.FLOAT64),
    ("flag", True, Kind.BOOL),
    ("flags", [True, False], Kind.ARRAY, Kind.BOOL),
    ("texts", ["é", ""], Kind.ARRAY, Kind.STRING),
]
PLAIN = {"general.architecture": "test"} | {name: value for name, value, *_ in STORED}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.gguf"


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "m.gguf", {}, STORED)[0]


def saved(path, value):
    """Its types and contents, according to gguf-py."""
    qdequant.save(path, {}, {"key": value})
    field = gguf.GGUFReader(path).fields["key"]
    return field.types, field.contents()


@pytest.mark.parametrize("form", [lambda view: view, dict, lambda view: copy.deepcopy(dict(view)), copy.deepcopy])
def test_values_from_a_file_keep_their_types(source, path, form):
    with qdequant.open(source) as file:
        metadata = file.metadata
    qdequant.save(path, {}, form(metadata))
    assert path.read_bytes() == source.read_bytes()


@pytest.mark.filterwarnings("ignore:llama.cpp will not open")
@pytest.mark.parametrize("form", [lambda view: view, dict])
def test_empty_and_nested_arrays_and_broken_text(tmp_path, path, form):
    keys = [key(f"no {kind.name}", Kind.ARRAY, array(kind, 0)) for kind in Kind]
    inner = array(Kind.INT8, 1, b"\5") + array(Kind.STRING, 1, string(b"\xe2\x82")) + array(Kind.FLOAT64, 0)
    (source := tmp_path / "m.gguf").write_bytes(raw([*keys, key("nested", Kind.ARRAY, array(Kind.ARRAY, 3, inner))]))
    qdequant.save(path, {}, form(qdequant.open(source).metadata))
    assert path.read_bytes() == source.read_bytes()


def test_edited_lists_keep_their_types(source, path):
    metadata = qdequant.open(source).metadata
    assert saved(path, [*metadata["INT32s"][1:], 9]) == ([Kind.ARRAY, Kind.INT32], [2, 3, 9])
    assert saved(path, metadata["INT16s"][0]) == ([Kind.INT16], 1)
    with pytest.raises(ValueError, match="'key' must fit uint8, found 256"):
        saved(path, [*metadata["UINT8s"], 256])
    metadata["texts"].append("new")
    qdequant.save(path, {}, metadata)
    assert qdequant.open(path).metadata["texts"] == ["é", "", "new"]


@pytest.mark.parametrize("show", [repr, json.dumps, yaml.safe_dump, yaml.dump])
def test_values_still_pass_for_plain_ones(source, show):
    assert show(dict(qdequant.open(source).metadata)) == show(PLAIN)


def test_numbers_act_on_arrays_as_plain_ones(source):
    metadata, x = qdequant.open(source).metadata, to_device(np.ones(2, np.float32))
    for number in metadata["INT64"], metadata["double"], metadata["INT32s"][1]:
        for product in x * number, number * x, x[0] * number:
            assert product.dtype == np.float32
        assert to_host(x * number)[0] == np.float32(number)


def test_values_pickle_without_the_library(source):
    pickled = pickle.dumps(dict(qdequant.open(source).metadata))
    assert b"qdequant" not in pickled
    assert repr(pickle.loads(pickled)) == repr(PLAIN)


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        *((number, Kind.UINT32) for number in (0, 2**32 - 1)),
        *((number, Kind.INT32) for number in (-1, -(2**31))),
        *((number, Kind.UINT64) for number in (2**32, 2**64 - 1)),
        *((number, Kind.INT64) for number in (-(2**31) - 1, -(2**63))),
        (0.5, Kind.FLOAT32),
        (True, Kind.BOOL),
        ("é\0", Kind.STRING),
        (np.str_("a"), Kind.STRING),
        (np.bool_(False), Kind.BOOL),
        (np.float64(0.1), Kind.FLOAT64),
        *((np.dtype(kind.name.lower()).type(3), kind) for kind in INTEGER_KINDS),
    ],
)
def test_the_type_of_a_new_value(path, value, kind):
    assert saved(path, value) == ([kind], value)
    assert saved(path, [value, value]) == ([Kind.ARRAY, kind], [value, value])


@pytest.mark.parametrize(
    ("items", "kind"),
    [
        ((1, -1), Kind.INT32),
        ([-1, 2**31], Kind.INT64),
        ([1, 0.5], Kind.FLOAT32),
        (np.arange(6, dtype=">i2")[::2], Kind.INT16),
        (np.array([0.1]), Kind.FLOAT64),
        (np.array([True]), Kind.BOOL),
        (np.array(["a", "bc"]), Kind.STRING),
        (np.array(["a", "bc"], object), Kind.STRING),
    ],
)
def test_the_type_of_a_new_array(path, items, kind):
    assert saved(path, items) == ([Kind.ARRAY, kind], list(items))


def test_bytes_are_strings(path):
    assert saved(path, ["a", "é".encode()]) == ([Kind.ARRAY, Kind.STRING], ["a", "é"])


@pytest.mark.parametrize(
    ("metadata", "error", "message"),
    [
        ({"key": None}, TypeError, "'key' must be a number, .* found NoneType"),
        ({"key": {"a": 1}}, TypeError, "found dict"),
        ({"key": [1, "a"]}, TypeError, "items of one type, found int and string"),
        ({"key": [1, True]}, TypeError, "items of one type, found bool and int"),
        ({"key": np.float16(1)}, TypeError, "found float16"),
        ({"key": 2**64}, ValueError, "must fit 64 bits"),
        ({"key": [-1, 2**63]}, ValueError, "must fit 64 bits, found -1 to"),
        ({"key": 1e39}, ValueError, "must fit float32, found 1e"),
        ({"key": [np.int8(1), 0.5]}, ValueError, "must fit int8, found 0.5"),
        ({"key": "\ud800"}, ValueError, "must be valid Unicode"),
        ({"key": np.zeros((1,) * 9)}, ValueError, "levels of nested arrays"),
        ({1: 1}, TypeError, "key must be a string, found 1"),
        ({"general.alignment": 48}, ValueError, "must be a power of two .* found 48"),
        ([("key", 1)], TypeError, "metadata must be a mapping, found list"),
    ],
)
def test_values_that_cannot_be_stored(path, metadata, error, message):
    with pytest.raises(error, match=message):
        qdequant.save(path, {}, metadata)
    assert not path.exists()
