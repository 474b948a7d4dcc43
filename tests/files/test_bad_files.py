import gzip
import os
import pickle
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
import safetensors.numpy
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Kind

import qdequant
from tests.files.builders import array, entry, key, raw, small_model, string, write

HUGE = 2**64 - 1


def counts(tensors, keys):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def with_array(*arguments, name="k"):
    return raw([key(name, Kind.ARRAY, array(*arguments))], [entry("t")], bytes(32))


def with_alignment(value):
    return raw([key("general.alignment", Kind.UINT32, struct.pack("<I", value))])


def with_original_shape(*shape):
    payload = struct.pack(f"<{len(shape)}q", *shape)
    return with_array(Kind.INT64, len(shape), payload, name="comfy.gguf.orig_shape.t")


def with_tensors(*entries):
    return raw(entries=entries, data=bytes(128))


BAD_FILES = [
    (b"", "empty"),
    (b"GG", "truncated: at least 2 bytes are missing"),
    (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
    (b"\n<!DOCTYPE html>\n<html>", "HTML page"),
    (b'{"error": "Entry not found"}', "JSON"),
    (safetensors.numpy.save({"w": np.zeros(3)}), "safetensors"),
    (b"PK\x03\x04" + bytes(40), "PyTorch"),
    (pickle.dumps({"w": 1}, 2), "pickle"),
    (b"tjgg\x03\0\0\0", "GGML format"),
    (gzip.compress(raw()), "gzip"),
    (bytes(100), r"expected the magic b'GGUF', found b'\\x00"),
    (raw(version=1), "found version 1"),
    (raw(version=4), "found version 4"),
    (counts(HUGE, 0), "too many tensors"),
    (counts(0, HUGE), "too many metadata keys"),
    (counts(0, 1) + struct.pack("<Q", HUGE), "too many bytes in a name"),
    (raw([key("k", Kind.UINT8, b"a")] * 2), "key 'k' is a duplicate"),
    (raw([key(b"\xff", Kind.UINT8, b"a")]), "key at byte 24 has a name that is not UTF-8"),
    (raw([key("k", 13, b"a")]), "'k' has the unknown value type 13"),
    (raw([key("k", Kind.STRING, struct.pack("<Q", HUGE))]), "truncated.*inside metadata key 'k'"),
    (with_array(Kind.UINT64, HUGE), r"truncated: at least \d{21} bytes"),
    (with_array(Kind.STRING, HUGE), "too many strings"),
    (with_array(Kind.STRING, 2, struct.pack("<Q", HUGE) + string("")), r"truncated: at least \d{20} bytes"),
    (with_array(Kind.ARRAY, HUGE), "too many arrays"),
    (with_array(Kind.ARRAY, 1, array(Kind.ARRAY, 1) * 5000), "too many levels of nested arrays"),
    (with_alignment(0), "power of two, found 0"),
    (with_alignment(24), "power of two, found 24"),
    (with_array(Kind.UINT8, 1, b" ", name="general.alignment"), r"must be an integer, found uint8\[1\]"),
    (raw([key("split.count", Kind.STRING, string("2"))]), "must be an integer, found string"),
    (with_original_shape(3, 3), r"shape of 8 values, found \(3, 3\)"),
    (with_original_shape(-2, -4), r"found \(-2, -4\)"),
    (with_original_shape(8, *[1] * 8), "up to 8 integers"),
    (with_tensors(entry("t"), entry("t", offset=32)), "'t' has a duplicate name"),
    (with_tensors(entry("t", (1,) * 9)), "too many dimensions"),
    (with_tensors(entry("t", (2**32, 2**32))), "too many values"),
    (with_tensors(entry("t", (0, HUGE))), "too many values"),
    (with_tensors(entry("t", (2, 16), Type.Q8_0)), "not whole Q8_0 blocks"),
    (with_tensors(entry("t", offset=2**64 - 32)), "wraps around"),
    (with_tensors(entry("t", offset=4)), "not aligned to 32"),
    (with_tensors(entry("t", offset=128)), "32 bytes are missing.*'t' at offset 128 passes the end"),
    (with_tensors(entry("t", qtype=99, offset=160)), "'t' at offset 160 passes the end"),
    (with_tensors(entry("a", offset=32), entry("b", (9,))), "'b' and 'a' overlap"),
    (with_tensors(entry("a", qtype=99), entry("b")), "'a' and 'b' overlap"),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "bad.gguf"


def assert_refused(path, cause):
    tracemalloc.start()
    try:
        with pytest.raises(qdequant.FormatError) as caught:
            qdequant.open(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**20
    assert str(caught.value).startswith(f"{path}: ")
    caught.match(rf"bad\.gguf: .*{cause}")


@pytest.mark.parametrize(("content", "cause"), BAD_FILES, ids=[cause for _, cause in BAD_FILES])
def test_the_error_names_the_file_and_the_cause(path, content, cause):
    path.write_bytes(content)
    assert_refused(path, cause)


@pytest.mark.parametrize(
    ("kind", "count", "cause"),
    [(Kind.STRING, 2**28, "strings"), (Kind.ARRAY, 2**28, "arrays"), (Kind.UINT8, 2**31, "bytes of metadata")],
)
def test_limits_hold_where_the_file_is_as_large_as_it_claims(path, kind, count, cause):
    path.write_bytes(with_array(kind, count))
    os.truncate(path, 2**32)
    assert_refused(path, f"too many {cause}")


def test_long_names_count_together(path):
    path.write_bytes(raw([key(f"{i:060000}", Kind.UINT8, b"a") for i in range(300)]))
    with pytest.raises(qdequant.FormatError, match="too many bytes in all names"):
        qdequant.open(path)


def test_big_endian(path):
    write(path, small_model(), endianess=gguf.GGUFEndian.BIG)
    assert_refused(path, "big-endian")


def test_truncation_gives_the_bytes_missing(path):
    write(path, small_model())
    last = gguf.GGUFReader(path).tensors[-1]
    os.truncate(path, last.data_offset + last.n_bytes - 345)
    assert_refused(path, "truncated: 345 bytes are missing")
    with pytest.raises(qdequant.FormatError, match="345 bytes"):
        qdequant.load(path)
