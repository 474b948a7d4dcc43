"""What a fresh process does, with and without a GPU or a usable cache folder."""

import os
import subprocess
import sys

import pytest

from qdequant.device import DEVICE_VARIABLE, disk_cache, get_backend

DEQUANTIZE = "import qdequant; assert qdequant.dequantize(bytes([3, 255]), 'I8').tolist() == [3, -1]"


def start(code, **variables):
    command = [sys.executable, "-c", code]
    return subprocess.Popen(command, env={**os.environ, **variables}, stderr=subprocess.PIPE, text=True)


def test_import_touches_neither_cuda_nor_slow_packages():
    slow = {"cupy", "cuda.bindings", "ml_dtypes", "torch", "qdequant.kvcache"}
    process = start(f"import sys, qdequant; assert not {slow} & set(sys.modules)")
    assert process.communicate()[1] == ""
    assert process.returncode == 0


def test_no_gpu_is_an_error_that_says_what_to_do():
    message = start(DEQUANTIZE, CUDA_VISIBLE_DEVICES="", **{DEVICE_VARIABLE: ""}).communicate()[1]
    message = message[message.rindex("NoDeviceError") :]
    for part in "NoDeviceError", "pip install", "cuda12", f"{DEVICE_VARIABLE}=emulator":
        assert part in message


def test_an_early_start_without_a_gpu_leaves_the_error_to_the_first_use():
    code = "from qdequant.device import *\nwith starting_cuda(): pass\nget_backend()"
    message = start(code, CUDA_VISIBLE_DEVICES="", **{DEVICE_VARIABLE: ""}).communicate()[1]
    assert "NoDeviceError" in message.splitlines()[-1]


def test_unknown_device_name(monkeypatch):
    monkeypatch.setenv(DEVICE_VARIABLE, "cpu")
    with pytest.raises(ValueError, match="'cuda' or 'emulator', found 'cpu'"):
        get_backend()


@pytest.mark.parametrize("writable", [True, False])
def test_processes_starting_at_once(writable, tmp_path):
    (tmp_path / "file").touch()
    code = f"""{DEQUANTIZE}
from qdequant.device import disk_cache
for size in range(1, 40):
    assert disk_cache.remembered(str(size), lambda: b'x' * 9999 * size) == b'x' * 9999 * size
"""
    processes = [start(code, XDG_CACHE_HOME=str(tmp_path / ("cache" if writable else "file"))) for _ in range(3)]
    assert [(process.communicate()[1], process.returncode) for process in processes] == [("", 0)] * 3


def test_damaged_files_are_written_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert disk_cache.remembered("key", lambda: b"first") == disk_cache.remembered("key", lambda: b"second")
    for path in (tmp_path / "qdequant").iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert disk_cache.remembered("key", lambda: b"third") == b"third"


def test_folder_that_others_can_write_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "qdequant").mkdir()
    (tmp_path / "qdequant").chmod(0o777)
    assert [disk_cache.remembered("key", iter([text]).__next__) for text in (b"first", b"second")] == [
        b"first",
        b"second",
    ]
    assert not list((tmp_path / "qdequant").iterdir())


def test_a_cache_folder_with_a_name_that_is_not_ascii(tmp_path):
    code = f"""{DEQUANTIZE}
cache = qdequant.KVCache(1, 1, 16, capacity=64, k_bits=16, v_bits=16)
cache.plan({{(seq := cache.new_sequence()): 1}})
cache.append(0, *qdequant.array_module().full((2, 1, 1, 16), 3, "f4"))
assert cache.read(seq, 0)[0].sum() == 48
"""
    process = start(code, XDG_CACHE_HOME=str(tmp_path / "Zoë 缓存"))
    assert (process.communicate()[1], process.returncode) == ("", 0)
    assert list((tmp_path / "Zoë 缓存" / "qdequant").iterdir())
