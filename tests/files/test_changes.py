"""Files that change while they are open, or between pickling and unpickling."""

import multiprocessing
import operator
import os
import pickle

import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Kind

import qdequant
from tests.files.builders import assert_values, packed_bytes, random_tensor, write

OLD, NEW = random_tensor(Type.Q8_0, (64, 256), 1), random_tensor(Type.Q8_0, (64, 256), 2)
METADATA = [("tokens", ["a", "bc"], Kind.ARRAY)]


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "model.gguf", {"w": OLD}, METADATA)[0]


@pytest.fixture(params=["with a descriptor", "by name"])
def file(request, path, monkeypatch):
    monkeypatch.setattr("qdequant.files.mapped_file._can_spare", lambda descriptor: request.param != "by name")
    monkeypatch.chdir(path.parent)
    file = qdequant.open(path.name)
    monkeypatch.chdir("/")
    return file


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda path: write(path, {"w": NEW}, METADATA), "modified"),
        (lambda path: write(path, {"new": NEW, "w": OLD}), "modified"),
        (lambda path: os.truncate(path, 0), "truncated"),
    ],
    ids=["same size", "larger", "emptied"],
)
def test_nothing_comes_out_of_a_file_changed_in_place(path, file, change, cause):
    tensor = file["w"]
    change(path)
    for use in (
        lambda: qdequant.load(file),
        lambda: qdequant.dequantize(tensor),
        lambda: qdequant.dequantize(tensor.to_device()),
        lambda: pickle.dumps(tensor),
        lambda: qdequant.dequantize(tensor, rows=[3, 1]),
        lambda: file.metadata["tokens"],
        lambda: pickle.dumps(file.metadata),
        lambda: file.close() or file.metadata["tokens"],
    ):
        with pytest.raises(qdequant.FormatError, match=rf"model\.gguf: {cause} since it was opened"):
            use()


@pytest.mark.parametrize(
    "change",
    [
        lambda path: path.unlink(),
        lambda path: path.rename(path.with_name("moved")),
        lambda path: path.chmod(0o400),
        lambda path: write(path.with_name("new"), {"w": NEW}, METADATA)[0].replace(path),
    ],
    ids=["deleted", "renamed", "made read-only", "replaced"],
)
def test_changes_that_leave_the_bytes_alone(path, file, change):
    change(path)
    assert_values(file["w"], *OLD)
    assert_values(qdequant.load(file)["w"], *OLD)
    assert file.metadata["tokens"] == ["a", "bc"]


def test_a_file_pickles_as_its_path(file):
    file["w"]
    pickled = pickle.dumps(file)
    assert len(pickled) < 1000
    copy = pickle.loads(pickled)
    assert_values(copy["w"], *OLD)
    assert copy.metadata["tokens"] == ["a", "bc"]


def test_a_spawned_process_reads_a_pickled_file(path):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert packed_bytes(pool.apply(operator.getitem, (qdequant.open(path), "w"))) == OLD[0].tobytes()


def test_unpickling_refuses_a_shard_that_has_changed(tmp_path):
    paths = write(tmp_path / "m.gguf", {"a": OLD, "b": OLD}, split_max_tensors=1)
    pickled = pickle.dumps(qdequant.open(paths[0]))
    write(tmp_path / "new.gguf", {"a": OLD, "b": NEW}, split_max_tensors=1)[1].replace(paths[1])
    with pytest.raises(qdequant.FormatError, match="modified or replaced"):
        pickle.loads(pickled)


def test_pickled_metadata_and_a_closed_file_need_no_file(path):
    with qdequant.open(path) as file:
        metadata = pickle.dumps(file.metadata)
    closed = pickle.dumps(file)
    path.unlink()
    assert max(len(metadata), len(closed)) < 1000
    expected = {"general.architecture": "test", "tokens": ["a", "bc"]}
    assert pickle.loads(metadata) == pickle.loads(closed).metadata == expected
    with pytest.raises(ValueError, match="has been closed"):
        pickle.loads(closed)["w"]
