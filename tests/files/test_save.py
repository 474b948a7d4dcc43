import errno
import os
import shutil
import tracemalloc
import weakref
from collections.abc import Mapping
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Kind

import qdequant
from qdequant.files import writer
from tests.files.builders import packed, packed_bytes, random_tensor, small_model, with_unknown_type, write
from tests.support import RARE_TYPES, to_device

VALUES = np.random.default_rng(0).normal(0, 50, (3, 4, 5))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.gguf"


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    monkeypatch.setattr(writer, "SLAB_BYTES", 100)


class Lazy(Mapping):
    def __init__(self, makers):
        self.makers = makers

    def __getitem__(self, name):
        return self.makers[name]()

    def __iter__(self):
        return iter(self.makers)

    def __len__(self):
        return len(self.makers)


def lazily(tensors):
    return Lazy({name: lambda name=name: tensors[name] for name in tensors})


def read_back(path):
    tensors = gguf.GGUFReader(path).tensors
    return {each.name: (each.tensor_type, tuple(each.shape[::-1]), each.data.tobytes()) for each in tensors}


@pytest.mark.parametrize("alignment", [None, 8, 256])
@pytest.mark.parametrize("form", [lambda file: file, dict, lazily, qdequant.load], ids=["file", "dict", "lazy", "load"])
def test_saving_what_was_opened_gives_the_same_file(tmp_path, path, form, alignment):
    (source,) = write(tmp_path / "m.gguf", small_model(), [("small", 7, Kind.UINT8)], alignment)
    file = qdequant.open(source)
    qdequant.save(path, form(file), file.metadata)
    assert path.read_bytes() == source.read_bytes()


def test_types_that_gguf_py_lacks(path, monkeypatch):
    monkeypatch.setattr(writer, "SLAB_BYTES", 2**16)
    file = qdequant.open(RARE_TYPES)
    qdequant.save(path, file, file.metadata)
    assert path.read_bytes() == RARE_TYPES.read_bytes()


def test_a_file_can_be_saved_over_itself(path):
    write(path, small_model())
    before, file = read_back(path), qdequant.open(path)
    qdequant.save(path, file, {**file.metadata, "general.name": "new"})
    assert read_back(path) == before
    assert qdequant.open(path).metadata["general.name"] == "new"


@pytest.fixture
def windows_rules(monkeypatch):
    """No rename lands on an existing file, as on Windows while that is mapped. Tests may add to the refusals."""

    def move(source, target):
        if os.path.lexists(target):
            raise PermissionError(errno.EACCES, "Access is denied", str(source))
        if error := refusals.get(Path(source).suffix):
            raise error
        rename(source, target)

    rename, refusals = os.rename, {}
    monkeypatch.setattr(os, "replace", move)
    monkeypatch.setattr(os, "rename", move)
    return refusals


@pytest.mark.usefixtures("windows_rules")
def test_a_mapped_file_that_cannot_be_overwritten_is_moved_away(path):
    write(path, small_model())
    before, file = read_back(path), qdequant.open(path)
    qdequant.save(path, dict(reversed(dict(file).items())), file.metadata)
    assert list(read_back(path).items()) == list(before.items())[::-1]
    assert {name: packed_bytes(tensor) for name, tensor in file.items()} == {name: before[name][2] for name in before}
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("suffix", [".gguf", ".partial"], ids=["moving away", "moving in"])
@pytest.mark.parametrize("error", [PermissionError(errno.EACCES, "used by another process"), KeyboardInterrupt()])
def test_a_failure_between_the_two_renames_leaves_the_old_file(path, windows_rules, suffix, error):
    path.write_bytes(b"old")
    windows_rules[suffix] = error
    with pytest.raises(type(error)):
        qdequant.save(path, {"w": VALUES})
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == {path: b"old"}


@pytest.mark.parametrize("place", [np.asarray, to_device])
def test_arrays_keep_their_types(path, place):
    dtypes = {"F32": "f4", "F16": "f2", "F64": "f8", "I8": "i1", "I16": "i2", "I32": "i4", "I64": "i8"}
    arrays = {name: VALUES.astype(dtype) for name, dtype in dtypes.items()}
    qdequant.save(path, {name: place(array) for name, array in arrays.items()})
    assert read_back(path) == {name: (Type[name], (3, 4, 5), array.tobytes()) for name, array in arrays.items()}


def test_arrays_of_any_layout(path):
    floats = VALUES.astype(np.float32)
    arrays = {"big-endian": floats.astype(">f4"), "empty": floats[:0], "scalar": floats[0, 0, 0], "view": floats.T[::2]}
    qdequant.save(path, arrays | {"device view": to_device(floats).T, "bf16": floats.astype(ml_dtypes.bfloat16)})
    file = qdequant.open(path)
    for name, array in (arrays | {"device view": floats.T}).items():
        assert (file[name].shape, file[name].data.tobytes()) == (array.shape, array.astype("<f4").tobytes())
    assert file["bf16"].qtype == Type.BF16
    assert file["bf16"].data.tobytes() == gguf.quants.quantize(floats, Type.BF16).tobytes()


def test_torch_tensors(path):
    torch = pytest.importorskip("torch")
    weight = torch.nn.Parameter(torch.tensor(VALUES).bfloat16())
    qdequant.save(path, {"w": weight.mT})
    expected = weight.detach().mT.contiguous().view(torch.int16).numpy().tobytes()
    assert read_back(path) == {"w": (Type.BF16, (3, 5, 4), expected)}


def test_packed_torch_weights_stay_packed(tmp_path, path):
    pytest.importorskip("torch")
    from qdequant.torch import load_state_dict

    (source,) = write(tmp_path / "m.gguf", {"w": random_tensor(Type.Q4_K, (3, 512))})
    qdequant.save(path, load_state_dict(source))
    assert read_back(path) == read_back(source)


def test_reader_tensors(tmp_path, path):
    (source,) = write(tmp_path / "m.gguf", small_model())
    qdequant.save(path, {tensor.name: tensor for tensor in gguf.GGUFReader(source).tensors})
    assert read_back(path) == read_back(source)


def test_each_tensor_is_made_once_and_dropped_before_the_next(path):
    made = []

    def make():
        assert all(earlier() is None for earlier in made)
        made.append(weakref.ref(array := np.full((2,) * len(made), len(made), np.int32)))
        return array

    qdequant.save(path, Lazy(dict.fromkeys("abcde", make)))
    assert len(made) == 5
    assert qdequant.open(path)["e"].data.tobytes() == np.full(16, 4, np.int32).tobytes()


def test_memory_does_not_grow_with_a_tensor(tmp_path, path, monkeypatch):
    monkeypatch.setattr(writer, "SLAB_BYTES", 2**16)
    (source,) = write(tmp_path / "m.gguf", {"w": random_tensor(Type.F32, (1024, 1024))})
    tensors = lazily(qdequant.open(source))
    tracemalloc.start()
    qdequant.save(path, tensors)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20
    assert read_back(path) == read_back(source)


@pytest.mark.parametrize("name", ["out.gguf", "out-00001-of-00002.gguf"])
def test_shards_become_one_file_that_asks_for_no_others(tmp_path, name):
    shards = write(tmp_path / "m.gguf", small_model(), split_max_tensors=3)
    file = qdequant.open(shards[0])
    qdequant.save(tmp_path / name, file, file.metadata)
    assert read_back(tmp_path / name) == read_back(shards[0]) | read_back(shards[1])
    assert list(qdequant.open(tmp_path / name).metadata) == ["general.architecture"]


def test_a_split_model_is_not_broken_by_saving_onto_a_shard(tmp_path):
    shards = write(tmp_path / "m.gguf", small_model(), split_max_tensors=3)
    file, before = qdequant.open(shards[0]), [shard.read_bytes() for shard in shards]
    for shard, tensors in (shards[0], dict(list(file.items())[1:])), (shards[1], file):
        with pytest.raises(ValueError, match=r"is named as a shard, but tensor .* too"):
            qdequant.save(shard, tensors, file.metadata)
    assert [shard.read_bytes() for shard in shards] == before
    qdequant.save(shards[0], {**file, "more": VALUES}, file.metadata)
    assert list(qdequant.open(shards[0])) == [*file, "more"]


def test_the_metadata_of_gguf_pys_reader_is_refused(tmp_path, path):
    fields = gguf.GGUFReader(write(tmp_path / "m.gguf", small_model())[0]).fields
    for metadata in fields, {key: field.contents() for key, field in fields.items()}:
        with pytest.raises(ValueError, match=r"pass qdequant\.open"):
            qdequant.save(path, {}, metadata)


def test_shards_can_be_written_one_by_one(tmp_path):
    for number, name in enumerate("ab"):
        keys = {"split.no": np.uint16(number), "split.count": np.uint16(2), "split.tensors.count": np.int32(2)}
        qdequant.save(tmp_path / f"m-0000{number + 1}-of-00002.gguf", {name: VALUES}, keys)
    assert list(qdequant.open(tmp_path / "m-00002-of-00002.gguf")) == ["a", "b"]


def test_a_diffusion_model_keeps_both_shapes(tmp_path, path):
    tensors = {"conv": random_tensor(Type.Q8_0, (3, 256)), "plain": random_tensor(Type.F16, (2, 256))}
    shapes = {"conv": [16, 16, 3], "plain": [8, 64]}
    keys = [(f"comfy.gguf.orig_shape.{name}", shape, Kind.ARRAY) for name, shape in shapes.items()]
    (source,) = write(tmp_path / "m.gguf", tensors, keys)
    file = qdequant.open(source)
    qdequant.save(path, file, file.metadata)
    assert path.read_bytes() == source.read_bytes()

    qdequant.save(path, lazily(file))
    assert read_back(path)["conv"] == read_back(source)["conv"]
    assert gguf.GGUFReader(path).fields["comfy.gguf.orig_shape.conv"].types == [Kind.ARRAY, Kind.INT32]
    assert [tensor.shape for tensor in qdequant.open(path).values()] == [(16, 16, 3), (8, 64)]

    with pytest.raises(ValueError, match=r"must be a shape of 256 values, found \[8, 64\]"):
        qdequant.save(path, {"plain": file["plain"][:4]}, file.metadata)
    with pytest.raises(ValueError, match=r"its tensor's shape \(3, 16, 16\), found \[16, 16, 3\]"):
        qdequant.save(path, {"conv": np.ones((3, 16, 16), np.float32)}, file.metadata)


def test_ollamas_type_keeps_its_id(tmp_path, path):
    (source := tmp_path / "m.gguf").write_bytes(packed({"w": ((4, 64), 4, range(136))}))
    qdequant.save(path, qdequant.open(source))
    assert path.read_bytes() == source.read_bytes()


@pytest.mark.parametrize(
    ("tensors", "error", "message"),
    [
        ([VALUES], TypeError, "tensors must be a mapping, found list"),
        ({3: VALUES}, TypeError, "name must be a string, found 3"),
        ({"\udcff": VALUES}, ValueError, "must be valid Unicode"),
        ({"w" * 2**16: VALUES}, ValueError, "found 65536, the limit is 65535"),
        ({"w": [1.0]}, TypeError, "'w' must be a Tensor or an array, found list"),
        ({"w": VALUES.astype(np.uint8)}, TypeError, "found uint8; give packed bytes as Tensor"),
        ({"w": VALUES > 0}, TypeError, "'w' must be one of float32, .* found bool"),
        ({"w": np.zeros((1,) * 9)}, ValueError, "too many dimensions: found 9"),
        ({"w": qdequant.Tensor(bytes(68), "Q8_0", (2, 20))}, ValueError, "whole Q8_0 blocks .* found padded rows"),
    ],
)
def test_tensors_that_cannot_be_stored(path, tensors, error, message):
    with pytest.raises(error, match=message):
        qdequant.save(path, tensors)
    assert not list(path.parent.iterdir())


def test_an_unknown_type_is_refused(tmp_path, path):
    (source := tmp_path / "m.gguf").write_bytes(with_unknown_type())
    with pytest.raises(qdequant.UnsupportedTypeError, match="'odd' has the unknown ggml type id 99"):
        qdequant.save(path, qdequant.open(source))


@pytest.mark.parametrize(
    ("tensors", "metadata", "cause"),
    [
        ({"é" * 32: VALUES}, {}, "more than 63 bytes"),
        ({"w": np.zeros((2,) * 5)}, {}, "more than 4 dimensions"),
        ({}, {"key": [[1]]}, "arrays inside an array"),
        ({}, {"": 1}, "key is empty"),
        ({}, {"general.alignment": np.uint64(32)}, "is uint64, not uint32"),
    ],
)
def test_what_llama_cpp_refuses_is_written_with_a_warning(path, tensors, metadata, cause):
    with pytest.warns(UserWarning, match=f"llama.cpp will not open .* {cause}"):
        qdequant.save(path, tensors, metadata)
    file = qdequant.open(path)
    assert (list(file), file.metadata) == (list(tensors), metadata)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (KeyboardInterrupt(), None),
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "not written: No space left.*out.gguf"),
        (FileNotFoundError(errno.ENOENT, "No such file", "weights.bin"), r"\] No such file: 'weights.bin'"),
    ],
)
def test_a_failure_midway_leaves_the_old_file_and_nothing_else(path, error, message):
    def fail():
        raise error

    path.write_bytes(b"old")
    with pytest.raises(type(error), match=message):
        qdequant.save(path, Lazy({"good": lambda: VALUES, "bad": fail}))
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_too_little_room_is_refused_at_once(path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: (10**9, 10**9, 575))
    with pytest.raises(OSError, match="576 bytes are needed, 575 are free"):
        qdequant.save(path, {"w": VALUES})
    assert not list(path.parent.iterdir())


def test_progress_and_no_device(path, capsys, monkeypatch):
    monkeypatch.setenv("QDEQUANT_DEVICE", "none at all")
    qdequant.save(path, {"w": VALUES})
    assert capsys.readouterr() == ("", "")
    qdequant.save(path, {"w": VALUES}, progress=True)
    assert "100%" in capsys.readouterr().err
