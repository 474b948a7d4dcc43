import os
import resource
import shutil
import struct

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Kind

import qdequant
from tests.files.builders import assert_values, entry, key, packed_bytes, random_tensor, raw, small_model, string, write


def split_keys(number, count, tensors):
    values = {"split.no": number, "split.count": count, "split.tensors.count": tensors}
    return [key(name, Kind.INT32, struct.pack("<i", value)) for name, value in values.items()]


def write_by_hand(folder, *contents):
    paths = [folder / f"m-{i + 1:05}-of-{len(contents):05}.gguf" for i in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    return paths


@pytest.fixture
def shards(tmp_path):
    return write(tmp_path / "model.gguf", small_model(), split_max_tensors=2)


@pytest.mark.parametrize("alignment", [None, 8, 256])
@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_shard_opens_the_whole_model(tmp_path, small_first_shard, alignment):
    options = {"split_max_tensors": 2, "small_first_shard": small_first_shard, "alignment": alignment}
    paths = write(tmp_path / "a [b]-00001-of-00009.gguf", small_model(), **options)
    assert len(paths) == 3 + small_first_shard
    for path in paths:
        file = qdequant.open(path)
        assert file.metadata["general.architecture"] == "test"
        found = [(name, packed_bytes(tensor)) for name, tensor in file.items()]
        assert found == [(name, data.tobytes()) for name, (data, _) in small_model().items()]


def test_later_shards_may_have_the_default_alignment(tmp_path):
    first = raw([*split_keys(0, 2, 1), key("general.alignment", Kind.UINT32, struct.pack("<I", 4096))])
    paths = write_by_hand(tmp_path, first, raw(split_keys(1, 2, 1), [entry("t")], bytes(range(32))))
    assert packed_bytes(qdequant.open(paths[0])["t"]) == bytes(range(32))


@pytest.mark.parametrize("alignment", [1, 8, 16, 64, 256])
@pytest.mark.parametrize("leading_zeros", [0, 64])
def test_gguf_pys_shards_of_any_alignment_and_size(tmp_path, alignment, leading_zeros):
    """The names move the headers' ends through every remainder."""
    rng = np.random.default_rng(alignment)
    names = ["t" * (i % 32) + f"{i:03}" for i in range(192)]
    tensors = {name: random_tensor(Type.F16, (rng.integers(1, 99),), i) for i, name in enumerate(names)}
    for data, _ in tensors.values():
        data[:leading_zeros] = 0
    for per_shard in (1, 3):
        paths = write(tmp_path / f"{per_shard}.gguf", tensors, alignment=alignment, split_max_tensors=per_shard)
        found = {name: packed_bytes(tensor) for name, tensor in qdequant.open(paths[0]).items()}
        assert found == {name: data.tobytes() for name, (data, _) in tensors.items()}


@pytest.mark.parametrize("alignment", [64, 256, 1024])
def test_a_later_shard_cut_by_any_multiple_of_32(tmp_path, alignment):
    tensors = {name: random_tensor(Type.F32, (alignment // 4,)) for name in ("first", "x" * 20)}
    first, second = write(tmp_path / "m.gguf", tensors, alignment=alignment, split_max_tensors=1)
    for size in range(second.stat().st_size - 32, 0, -32):
        os.truncate(second, size)
        with pytest.raises(qdequant.FormatError, match=f"{second.name}: truncated"):
            qdequant.open(first)


@pytest.mark.parametrize("alignment", [8, 64])
@pytest.mark.parametrize("name", ["a", "a" * 9, "a" * 17, "a" * 25, "a" * 33])
def test_later_shards_padded_as_llama_cpp_does(tmp_path, alignment, name):
    first = raw([*split_keys(0, 2, 1), key("general.alignment", Kind.UINT32, struct.pack("<I", alignment))])
    data, qtype = random_tensor(Type.F32, (64,))
    paths = write_by_hand(tmp_path, first, raw(split_keys(1, 2, 1), [entry(name, (64,))], data.tobytes()))
    assert_values(qdequant.open(paths[0])[name], data, qtype)


@pytest.mark.parametrize(("alignment", "type_id"), [(8, Type.F16), (64, 99)])
def test_only_its_offsets_tell_how_a_later_shard_is_padded(tmp_path, alignment, type_id):
    first = raw([*split_keys(0, 2, 2), key("general.alignment", Kind.UINT32, struct.pack("<I", alignment))])
    data, qtype = random_tensor(Type.F16, (8,))
    entries = [entry("a" * 12, (8,), type_id), entry("b", (8,), qtype, offset=32)]
    second = raw(split_keys(1, 2, 2), entries, bytes(32) + data.tobytes())
    assert second.index(entries[1]) + len(entries[1]) in range(185, 193)  # data starts at 192 either way
    file = qdequant.open(write_by_hand(tmp_path, first, second)[0])
    assert file["a" * 12].qtype.name == ("F16" if type_id == Type.F16 else "unknown(99)")
    assert_values(file["b"], data, qtype)


def test_more_shards_than_descriptors(tmp_path):
    rows = np.random.default_rng(0).integers(0, 256, (1148, 32), np.uint8)
    contents = [raw(split_keys(i, 1148, 1148), [entry(f"t{i}")], row.tobytes()) for i, row in enumerate(rows)]
    paths = write_by_hand(tmp_path, *contents)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, limits[0]), limits[1]))
    try:
        tensors, loaded = list(qdequant.open(paths[0]).values()), qdequant.load(paths[0])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert b"".join(map(packed_bytes, tensors)) == b"".join(map(packed_bytes, loaded.values())) == rows.tobytes()


def test_shards_are_found_beside_a_link_not_beside_its_target(shards):
    for number, path in enumerate(shards):
        path.symlink_to(path.rename(path.with_name(f"blob{number}")))
    assert len(qdequant.open(shards[1])) == 5


def test_a_merged_model_is_whole(tmp_path):
    (path,) = write_by_hand(tmp_path, raw(split_keys(0, 0, 1), [entry("t")], bytes(32)))
    assert list(qdequant.open(path.rename(tmp_path / "merged.gguf"))) == ["t"]


@pytest.mark.parametrize("name", ["merged.gguf", "m-00001-of-00003.gguf"])
def test_a_merged_model_that_kept_its_split_keys(tmp_path, name):
    path = tmp_path / name
    path.write_bytes(raw(split_keys(0, 3, 2), [entry("a"), entry("b", offset=32)], bytes(range(64))))
    assert packed_bytes(qdequant.open(path)["b"]) == bytes(range(32, 64))


def test_a_merged_model_that_kept_its_last_shards_keys(tmp_path):
    path, tensors = tmp_path / "merged.gguf", ([entry("a"), entry("b", offset=32)], bytes(range(64)))
    path.write_bytes(raw(split_keys(2, 3, 2), *tensors))
    with pytest.raises(qdequant.FormatError, match="its name must end in"):
        qdequant.open(path)
    path.write_bytes(raw([*split_keys(2, 3, 2), key("general.architecture", Kind.STRING, string("test"))], *tensors))
    assert packed_bytes(qdequant.open(path)["b"]) == bytes(range(32, 64))


def test_a_second_shard_with_every_tensor_still_needs_the_first(tmp_path):
    paths = write(tmp_path / "m.gguf", small_model(), small_first_shard=True)
    assert qdequant.open(paths[1]).metadata["general.architecture"] == "test"


@pytest.mark.parametrize("missing", [0, 2])
def test_a_missing_shard(shards, missing):
    shards[missing].unlink()
    with pytest.raises(qdequant.FormatError, match=f"shard {missing + 1} of 3 is missing.*{shards[missing].name}"):
        qdequant.open(shards[1])


def test_a_truncated_shard(shards):
    shards[2].write_bytes(shards[2].read_bytes()[:-10])
    with pytest.raises(qdequant.FormatError, match=f"{shards[2].name}: truncated"):
        qdequant.open(shards[0])


def test_a_renamed_shard(shards):
    with pytest.raises(qdequant.FormatError, match=r"shard 2 of 3.*must end in -00002-of-00003\.gguf"):
        qdequant.open(shards[1].rename(shards[1].with_name("model.gguf")))


def test_a_shard_in_the_place_of_another(shards):
    shutil.copy(shards[1], shards[2])
    with pytest.raises(qdequant.FormatError, match=f"{shards[2].name}: mismatched shard.*found shard 2 of 3"):
        qdequant.open(shards[0])


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (raw([], [entry("b")], bytes(32)), "found a whole model"),
        (raw(split_keys(1, 3, 2), [entry("b")], bytes(32)), "found shard 2 of 3"),
        (raw(split_keys(1, 2, 7), [entry("b")], bytes(32)), r"\(2 tensors\).*\(7 tensors\)"),
        (raw(split_keys(1, 2, 2)), "expected 2 tensors in all, found 1"),
        (raw(split_keys(1, 2, 2), [entry("a")], bytes(32)), "'a' has a duplicate name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_shard_of_another_model(tmp_path, second, cause):
    paths = write_by_hand(tmp_path, raw(split_keys(0, 2, 2), [entry("a")], bytes(32)), second)
    with pytest.raises(qdequant.FormatError, match=cause):
        qdequant.open(paths[0])


def test_a_shard_past_the_last(shards):
    extra = shards[0].with_name("model-00004-of-00003.gguf")
    extra.write_bytes(raw(split_keys(3, 3, 5)))
    with pytest.raises(qdequant.FormatError, match="cannot be a shard 4 of 3"):
        qdequant.open(extra)
