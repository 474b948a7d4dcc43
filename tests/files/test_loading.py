import os

import pytest
from gguf import GGMLQuantizationType as Type

import qdequant
from qdequant.tensor import as_packed
from tests.files.builders import (
    entry,
    expected_values,
    random_tensor,
    raw,
    small_model,
    with_unknown_type,
    write,
)
from tests.support import assert_same_bits, to_host


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "model.gguf", small_model())[0]


@pytest.mark.parametrize("tensors_per_shard", [0, 2])
def test_weights_arrive_packed_and_no_longer_need_the_file(tmp_path, backend, tensors_per_shard):
    tensors = {**small_model(), "empty": random_tensor(Type.F32, (0, 4))}
    paths = write(tmp_path / "model.gguf", tensors, split_max_tensors=tensors_per_shard)
    loaded = qdequant.load(paths[-1])
    for path in paths:
        os.truncate(path, 0)
    assert list(loaded) == list(tensors)
    for name, (data, qtype) in tensors.items():
        tensor = loaded[name]
        assert (tensor.name, tensor.qtype, tensor.nbytes) == (name, qtype, data.nbytes)
        assert isinstance(as_packed(tensor).data, backend.xp.ndarray)
        assert_same_bits(to_host(qdequant.dequantize(tensor)), expected_values(data, qtype), any_nan=True)


def test_an_open_file_is_loaded_without_reading_its_path_again(path, backend):
    with qdequant.open(path) as file:
        path.unlink()
        (tensor,) = qdequant.load(file, ["Q4_K.weight"]).values()
    assert isinstance(as_packed(tensor).data, backend.xp.ndarray)
    expected = expected_values(*small_model()["Q4_K.weight"])
    assert_same_bits(to_host(qdequant.dequantize(tensor)), expected, any_nan=True)
    with pytest.raises(ValueError, match="has been closed"):
        qdequant.load(file)


def test_names_choose_tensors_and_their_order(path):
    assert list(qdequant.load(path, iter(["F16.weight", "Q4_K.weight", "F16.weight"]))) == ["F16.weight", "Q4_K.weight"]
    assert list(qdequant.load(path, "F32.weight")) == ["F32.weight"]
    assert qdequant.load(path, []) == {}
    with pytest.raises(KeyError, match=r"model\.gguf has no tensor named 'absent'"):
        qdequant.load(path, ["F32.weight", "absent"])


def test_an_unknown_type_fails_only_when_chosen(tmp_path):
    path = tmp_path / "odd.gguf"
    path.write_bytes(with_unknown_type())
    with pytest.raises(qdequant.UnsupportedTypeError, match=r"'odd'.* 99"):
        qdequant.load(path)
    assert to_host(qdequant.dequantize(qdequant.load(path, ["after"])["after"])).tolist() == list(range(8))


def test_progress_is_shown_only_on_request(path, capsys):
    qdequant.load(path)
    assert capsys.readouterr() == ("", "")
    qdequant.load(path, progress=True)
    out, err = capsys.readouterr()
    assert not out
    assert "100%" in err


def test_running_out_of_memory_says_how_much_was_needed(path, backend, monkeypatch):
    def refuse(*arguments):
        raise MemoryError

    needed = sum(data.nbytes for data, _ in small_model().values())
    monkeypatch.setattr(backend.xp, "empty", refuse)
    with pytest.raises(MemoryError, match=rf"model\.gguf: out of .*memory: {needed:,} bytes are needed"):
        qdequant.load(path)


def write_zeros(path, count, nbytes):
    """Sparse on the disk."""
    header = raw(entries=[entry(f"t{i}", (nbytes,), Type.I8, i * nbytes) for i in range(count)])
    path.write_bytes(header)
    os.truncate(path, len(header) + count * nbytes)
    return path


@pytest.fixture
def pool():
    import cupy

    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    yield pool
    pool.set_limit(0)


@pytest.mark.gpu
def test_running_out_of_gpu_memory_frees_what_was_taken(tmp_path, pool):
    path = write_zeros(tmp_path / "large.gguf", 64, 2**26)
    used, total = pool.used_bytes(), pool.total_bytes()
    pool.set_limit(total + 2**28)
    with pytest.raises(MemoryError, match=f"{2**32:,} bytes are needed") as caught:
        qdequant.load(path)
    assert "limited" in str(caught.value)
    assert pool.used_bytes() <= used
    assert pool.total_bytes() <= total


@pytest.mark.gpu
def test_tensors_take_their_own_size_and_are_freed_one_by_one(tmp_path, pool):
    nbytes = 2**21 + 32
    path = write_zeros(tmp_path / "many.gguf", 20, nbytes)
    total = pool.total_bytes()
    loaded = qdequant.load(path)
    assert pool.total_bytes() - total <= 1.02 * path.stat().st_size
    used = pool.used_bytes()
    del loaded["t3"]
    assert pool.used_bytes() <= used - nbytes
