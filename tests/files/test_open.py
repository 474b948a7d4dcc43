import gc
import os
import pickle
import struct
import tracemalloc
from collections.abc import Mapping
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Kind

import qdequant
from tests.files.builders import (
    array,
    entry,
    expected_values,
    key,
    packed_bytes,
    random_tensor,
    raw,
    small_model,
    string,
    with_unknown_type,
    write,
)
from tests.support import assert_same_bits, to_host

TOKENS = [f"token {i}" for i in range(20_000)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def test_a_file_is_a_read_only_mapping(path):
    write(path, small_model())
    with qdequant.open(str(path)) as file:
        assert isinstance(file, qdequant.GGUFFile)
        assert isinstance(file, Mapping)
        assert list(file) == list(small_model())
        assert len(file) == 5
        assert "F32.weight" in file
        assert file.get("absent") is None
        assert file["F32.weight"] in file.values()
        assert repr(file) == f"GGUFFile({str(path)!r}, 5 tensors)"
        for mapping in (file, file.metadata):
            with pytest.raises(TypeError):
                mapping["new"] = 1
            with pytest.raises(KeyError, match="absent"):
                mapping["absent"]


def test_opening_needs_no_device(path, monkeypatch):
    write(path, small_model())
    monkeypatch.setenv("QDEQUANT_DEVICE", "none at all")
    assert qdequant.open(path)["Q4_K.weight"][1:].shape == (2, 512)


@pytest.mark.parametrize("version", [2, 3])
def test_versions_2_and_3(path, version):
    path.write_bytes(raw(entries=[entry("scalar", ())], data=struct.pack("<f", 1.5), version=version))
    assert to_host(qdequant.dequantize(qdequant.open(path)["scalar"])).tolist() == 1.5


@pytest.mark.parametrize("name", ["no suffix", "模型 [1]*.bin", "two\nlines", "\udcff", "a-00002-of-00003.gguf"])
def test_any_file_name(tmp_path, name):
    (tmp_path / name).write_bytes(raw(entries=[entry("t")], data=bytes(32)))
    assert list(qdequant.open(tmp_path / name)) == ["t"]


def test_a_file_without_tensors_needs_no_padding(path):
    path.write_bytes(raw()[:24])
    file = qdequant.open(path)
    assert not file
    assert file.metadata == {}


def test_values_that_the_writer_cannot_make(path):
    nested = array(Kind.ARRAY, 2, array(Kind.INT8, 2, b"\x01\xff") + array(Kind.STRING, 1, string("x")))
    keys = [
        key("empty", Kind.ARRAY, array(Kind.STRING, 0)),
        key("nested", Kind.ARRAY, nested),
        key("piece", Kind.STRING, string(b"\xe2\x96")),
    ]
    path.write_bytes(raw(keys))
    metadata = qdequant.open(path).metadata
    assert metadata["empty"] == []
    assert metadata["nested"] == [[1, -1], ["x"]]
    assert metadata["piece"].encode(errors="surrogateescape") == b"\xe2\x96"


def test_arrays_are_decoded_on_demand_and_once(path):
    write(path, {}, [("tokens", TOKENS, Kind.ARRAY)])
    tracemalloc.start()
    try:
        metadata = qdequant.open(path).metadata
        assert "tokens" in metadata
        assert "string[20000]" in repr(metadata)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 4
    assert metadata["tokens"] == TOKENS
    assert metadata["tokens"] is metadata["tokens"]


def test_closing_a_file_that_has_shrunk(path):
    write(path, small_model(), [("tokens", TOKENS[:9], Kind.ARRAY)])
    with qdequant.open(path) as file:
        path.write_bytes(b"")
    with pytest.raises(qdequant.FormatError, match="truncated"):
        file.metadata["tokens"]


def test_tensors_and_metadata_outlive_close(path):
    write(path, small_model(), [("tokens", TOKENS[:9], Kind.ARRAY)])
    with qdequant.open(path) as file:
        tensor = file["Q4_K.weight"]
    file.close()
    path.unlink()
    assert file.metadata["tokens"] == TOKENS[:9]
    with pytest.raises(ValueError, match="closed"):
        file["Q4_K.weight"]
    del file
    gc.collect()
    assert_same_bits(to_host(qdequant.dequantize(tensor)), expected_values(*small_model()["Q4_K.weight"]), any_nan=True)
    assert packed_bytes(pickle.loads(pickle.dumps(tensor))) == packed_bytes(tensor)


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="needs /proc")
def test_the_last_tensor_of_a_closed_file_releases_it(path):
    def descriptors():
        return [link for link in Path("/proc/self/fd").iterdir() if link.resolve() == path.resolve()]

    write(path, small_model())
    with qdequant.open(path) as file:
        tensor = file["F32.weight"]
    assert descriptors()
    del tensor
    assert not descriptors()


def test_an_unknown_type_fails_only_when_used(path):
    path.write_bytes(with_unknown_type())
    before, odd, after = qdequant.open(path).values()
    assert isinstance(odd, qdequant.Tensor)
    assert (odd.name, odd.shape, odd.qtype) == ("odd", (2, 5), 99)
    assert "unknown(99)" in repr(odd)
    for use in (qdequant.dequantize, qdequant.Tensor.to_device, lambda t: t[0], lambda t: t.nbytes, pickle.dumps):
        with pytest.raises(qdequant.UnsupportedTypeError, match=r"'odd'.* 99"):
            use(odd)
    for tensor in (before, after):
        assert to_host(qdequant.dequantize(tensor)).tolist() == list(range(8))


@pytest.mark.parametrize("tensors_per_shard", [0, 1])
def test_a_diffusion_tensor_gets_its_shape_back(path, tensors_per_shard):
    tensors = {"other": random_tensor(Type.F32, (4,)), "conv": random_tensor(Type.Q4_K, (9, 256))}
    shape = [16, 16, 3, 3]
    paths = write(
        path, tensors, [("comfy.gguf.orig_shape.conv", shape, Kind.ARRAY)], split_max_tensors=tensors_per_shard
    )
    for model in (qdequant.open(paths[0]), qdequant.load(paths[0])):
        assert_same_bits(
            to_host(qdequant.dequantize(model["conv"])), expected_values(*tensors["conv"]).reshape(shape), any_nan=True
        )


def test_tensors_may_lie_in_any_order_and_past_4_gib(path):
    far = 2**32 + 64
    header = raw(entries=[entry("far", offset=far), entry("near")])
    with path.open("wb") as file:
        file.write(header + bytes(32))
        file.seek(len(header) + far)
        file.write(np.arange(8, dtype="<f4").tobytes())
    assert packed_bytes(qdequant.open(path)["far"]) == gguf.GGUFReader(path).tensors[0].data.tobytes()
    assert to_host(qdequant.dequantize(qdequant.load(path)["far"])).tolist() == list(range(8))


def test_the_system_reports_a_missing_file_or_a_folder(path):
    with pytest.raises(FileNotFoundError):
        qdequant.open(path)
    with pytest.raises(IsADirectoryError):
        qdequant.open(path.parent)
    with pytest.raises(TypeError):
        qdequant.open(0)


def test_a_pipe_is_refused_without_waiting(path):
    os.mkfifo(path)
    with pytest.raises(qdequant.FormatError, match="not a regular file"):
        qdequant.open(path)


def test_metadata_shows_only_what_a_mapping_has(tmp_path):
    metadata = qdequant.open(write(tmp_path / "model.gguf", small_model())[0]).metadata
    assert {name for name in dir(metadata) if not name.startswith("_")} == {"get", "items", "keys", "values"}
