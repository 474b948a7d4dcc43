import errno
import functools
import os
import signal
import sys
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Kind
from safetensors.numpy import load_file

from qdequant.files import export
from tests.files.builders import (
    expected_values,
    random_tensor,
    small_model,
    with_unknown_type,
    write,
)
from tests.support import ALL_TYPES, assert_recorded_hashes, assert_same_bits, needs_all_types

DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.safetensors"


@pytest.mark.parametrize("dtype", [None, *DTYPES])
def test_names_shapes_and_bits(run, tmp_path, target, monkeypatch, dtype):
    monkeypatch.setattr("qdequant.files.model.SLICE_VALUES", 1024)
    tensors = {**small_model(), 'é "\\\n': random_tensor(Type.BF16, (3,)), "empty": random_tensor(Type.F32, (0, 2))}
    metadata = [("comfy.gguf.orig_shape.Q4_K.weight", [96, 16], Kind.ARRAY)]
    paths = write(tmp_path / "m.gguf", tensors, metadata, split_max_tensors=3)
    status, out, err = run("convert", paths[1], target, *(["--dtype", dtype] if dtype else []))
    assert (status, err) == (0, "")
    assert "7 tensors" in out

    expected = {name: expected_values(*tensor) for name, tensor in tensors.items()}
    expected["Q4_K.weight"] = expected["Q4_K.weight"].reshape(96, 16)
    found = load_file(target)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        with np.errstate(all="ignore"):
            assert_same_bits(found[name], values.astype(DTYPES[dtype or "float32"]), any_nan=True)
    assert target.stat().st_mode == paths[0].stat().st_mode


@pytest.mark.parametrize(("flags", "double_type"), [((), np.float64), (("--dtype", "float16"), np.float16)])
def test_integers_lose_nothing_and_doubles_only_on_request(run, tmp_path, target, flags, double_type):
    arrays = {f"I{bits}": np.array([2 ** (bits - 1) - 1, -3, 0], f"i{bits // 8}") for bits in (8, 16, 32, 64)}
    arrays["F64"] = np.array([0.1, 1 + 2**-40])
    (path,) = write(tmp_path / "m.gguf", {name: (values, Type[name]) for name, values in arrays.items()})
    assert run("convert", path, target, *flags).status == 0
    arrays["F64"] = arrays["F64"].astype(double_type)
    found, content = load_file(target), target.read_bytes()
    for name, values in arrays.items():
        assert_same_bits(found[name], values, any_nan=True)
        assert content.index(values.tobytes()) % values.itemsize == 0


@needs_all_types
def test_real_weights_give_the_recorded_hashes(run, target):
    assert run("convert", ALL_TYPES, target).status == 0
    assert_recorded_hashes(ALL_TYPES, load_file(target))


def test_memory_does_not_grow_with_the_model(run, tmp_path, target, monkeypatch):
    monkeypatch.setattr("qdequant.files.model.SLICE_VALUES", 2**14)
    peaks = []
    for rows in (32, 512):
        (path,) = write(tmp_path / f"{rows}.gguf", {"w": random_tensor(Type.Q8_0, (rows, 1024))})
        run("convert", path, target)  # loads the kernel
        tracemalloc.start()
        run("convert", path, target)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < target.stat().st_size / 4


def test_a_terminal_gets_a_progress_bar(run, model, target, monkeypatch):
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda self: True)
    assert "100%" in run("convert", model, target).err


def test_no_input_is_ever_replaced(run, tmp_path):
    paths = write(tmp_path / "m.gguf", small_model(), split_max_tensors=3)
    contents = [path.read_bytes() for path in paths]
    (tmp_path / "soft").symlink_to(paths[0])
    (tmp_path / "hard").hardlink_to(paths[0])
    for target in (*paths, tmp_path / "soft", tmp_path / "hard", tmp_path / "absent" / ".." / paths[0].name):
        run("convert", paths[0], target).assert_failed("would replace the input")
    assert [path.read_bytes() for path in paths] == contents


def test_an_existing_output_keeps_its_permissions(run, model, target):
    target.write_bytes(b"old")
    target.chmod(0o400)
    run("convert", model, target).assert_failed("read-only")
    assert target.read_bytes() == b"old"
    target.chmod(0o600)
    assert run("convert", model, target).status == 0
    assert target.stat().st_mode & 0o777 == 0o600


def test_a_link_leads_to_the_new_file(run, model, target, tmp_path):
    (tmp_path / "real").write_bytes(b"old")
    target.symlink_to("real")
    assert run("convert", model, target).status == 0
    assert len(load_file(tmp_path / "real")) == 5


def test_a_target_that_cannot_be_a_file(run, model, target):
    run("convert", model, target / "deeper").assert_failed(f"{target / 'deeper'}: not written: No such file")
    run("convert", model, target.parent).assert_failed("must be a regular file")
    os.mkfifo(target)
    run("convert", model, target).assert_failed("must be a regular file")


def test_tensors_that_cannot_be_written(run, tmp_path, target):
    (path,) = write(tmp_path / "m.gguf", {"__metadata__": random_tensor(Type.F32, (2,))})
    run("convert", path, target).assert_failed("reserves the name")
    path.write_bytes(with_unknown_type())
    run("convert", path, target).assert_failed("unknown ggml type id 99")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("new/", "name of a folder"), ("new/.", "name of a folder"), ("new.gguf", ".gguf"), ("NEW.GGUF", ".gguf")],
)
def test_a_name_that_promises_something_else(run, model, name, cause):
    run("convert", model, f"{model.parent}/{name}").assert_failed(cause)
    assert list(model.parent.iterdir()) == [model]


@pytest.fixture
def on_hangup():
    """Sets what SIGHUP does. It starts as the default, even if the tests run under `nohup`."""
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield functools.partial(signal.signal, signal.SIGHUP)
    signal.signal(signal.SIGHUP, previous)


def hang_up_before(monkeypatch, owner, name):
    def hang_up_and_call(*arguments, **options):
        signal.raise_signal(signal.SIGHUP)
        return function(*arguments, **options)

    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, hang_up_and_call)


def test_a_second_hangup_does_not_stop_the_cleaning(run, model, target, monkeypatch, on_hangup):
    def survive(number, frame):
        pass

    on_hangup(survive)
    hang_up_before(monkeypatch, export, "dequantize")
    hang_up_before(monkeypatch, Path, "unlink")
    assert run("convert", model, target).status == 129
    assert list(model.parent.iterdir()) == [model]
    assert signal.getsignal(signal.SIGHUP) is survive


def test_nohup_holds(run, model, target, monkeypatch, on_hangup):
    on_hangup(signal.SIG_IGN)
    hang_up_before(monkeypatch, export, "dequantize")
    assert run("convert", model, target).status == 0


def fill_the_disk(model):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("mishap", "status", "message"),
    [
        (fill_the_disk, 1, "out.safetensors: not written: No space left"),
        (lambda model: os.truncate(model, 100), 1, "truncated since it was opened"),
        (lambda model: signal.default_int_handler(signal.SIGINT, None), 130, ""),
        (lambda model: signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None), 143, ""),
        (lambda model: signal.getsignal(signal.SIGHUP)(signal.SIGHUP, None), 129, ""),
    ],
    ids=["full disk", "input truncated", "interrupted", "terminated", "hung up"],
)
def test_a_failure_midway_leaves_the_old_output_and_nothing_else(
    run, model, target, monkeypatch, on_hangup, mishap, status, message
):
    def dequantize_with_mishap(*arguments, **options):
        mishap(model)
        return dequantize(*arguments, **options)

    dequantize = export.dequantize
    monkeypatch.setattr(export, "dequantize", dequantize_with_mishap)
    target.write_bytes(b"old")
    result = run("convert", model, target)
    assert result.status == status
    assert message in result.err
    assert target.read_bytes() == b"old"
    assert set(target.parent.iterdir()) == {model, target}
