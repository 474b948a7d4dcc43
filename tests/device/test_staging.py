import functools
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

import qdequant
from qdequant.device import staging
from qdequant.device.staging import BUFFER_BYTES, SMALLEST_PIECE, Staging, Transfer
from qdequant.tensor import as_packed
from tests.files.builders import expected_values, random_tensor, write
from tests.support import assert_same_bits, stall, to_host


class SlowestBus:
    """A stream that makes each copy as late as CUDA may: only when someone waits for it."""

    def __init__(self, nbytes):
        self.memory = np.zeros(nbytes, np.uint8)
        self.queue = []
        self.done = 0
        self.buffers = []
        self.attached = set()
        self.lock = threading.Lock()

    def attach(self):
        self.attached.add(threading.current_thread())

    def pin(self, nbytes):
        assert threading.current_thread() in self.attached
        buffer = np.empty(nbytes, np.uint8)
        self.buffers.append(buffer)
        return buffer

    def send(self, pinned, address):
        assert threading.current_thread() in self.attached
        with self.lock:
            self.queue.append((pinned, address))
            return SimpleNamespace(synchronize=functools.partial(self.run, len(self.queue)))

    def run(self, until=None):
        with self.lock:
            for pinned, address in self.queue[self.done : until]:
                self.memory[address : address + pinned.size] = pinned
                self.done += 1


def random_bytes(count, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(count), np.uint8)


def ignore(nbytes):
    pass


@pytest.fixture
def small_buffers(monkeypatch):
    monkeypatch.setattr(staging, "BUFFER_BYTES", 1000)
    monkeypatch.setattr(staging, "SMALLEST_PIECE", 100)


@pytest.mark.usefixtures("small_buffers")
@pytest.mark.parametrize("cores", [1, 2, 64])
def test_a_few_buffers_carry_every_byte(monkeypatch, cores):
    monkeypatch.setattr(staging, "usable_cores", lambda: cores)
    edges = np.cumsum([0, 0, 1, 999, 1000, 1001, 0, 123_456, 7])
    data = random_bytes(edges[-1])
    bus, reported = SlowestBus(data.size), []
    transfers = [Transfer(data[start:stop], start) for start, stop in itertools.pairwise(edges)]
    Staging().upload(transfers, bus, reported.append)
    bus.run()
    assert np.array_equal(bus.memory, data)
    assert sum(reported) == data.size
    assert len(bus.buffers) * BUFFER_BYTES < 512e6


@pytest.mark.usefixtures("small_buffers")
def test_uploads_from_several_threads_keep_apart():
    data = random_bytes(200_000)
    bus = SlowestBus(data.size)
    shared = Staging()
    with ThreadPoolExecutor(4) as pool:
        parts = [[Transfer(data[start : start + 10_000], start)] for start in range(0, data.size, 10_000)]
        list(pool.map(lambda transfers: shared.upload(transfers, bus, ignore), parts))
    bus.run()
    assert np.array_equal(bus.memory, data)


@pytest.mark.usefixtures("small_buffers")
def test_a_file_written_during_an_upload_is_noticed(tmp_path):
    write(path := tmp_path / "model.gguf", {"t": random_tensor(gguf.GGMLQuantizationType.F32, (5000,))})
    source = as_packed(qdequant.open(path)["t"]).data
    with path.open("r+b", buffering=0) as file, pytest.raises(qdequant.FormatError, match="modified since"):
        Staging().upload([Transfer(source, 0)], SlowestBus(source.size), lambda nbytes: file.write(b"G"))


@pytest.mark.usefixtures("small_buffers")
def test_an_interrupted_upload_does_not_spoil_the_next():
    def interrupt(nbytes):
        raise KeyboardInterrupt

    data = random_bytes(50_000)
    bus = SlowestBus(data.size)
    shared = Staging()
    with pytest.raises(KeyboardInterrupt):
        shared.upload([Transfer(~data, 0)], bus, interrupt)
    shared.upload([Transfer(data, 0)], bus, ignore)
    bus.run()
    assert np.array_equal(bus.memory, data)


@pytest.mark.parametrize("nbytes", [2 * SMALLEST_PIECE - 1, 2 * SMALLEST_PIECE, 3 * BUFFER_BYTES + 5])
def test_the_source_may_change_as_soon_as_upload_returns(backend, nbytes):
    host = random_bytes(nbytes).copy()
    array = backend.memory.upload(host)
    host[:] = 0
    assert np.array_equal(to_host(array), random_bytes(nbytes))


def test_a_large_strided_array_keeps_its_shape_and_dtype(backend):
    host = random_bytes(BUFFER_BYTES).view(np.int32).reshape(1024, -1).T[::-2]
    array = backend.memory.upload(host)
    assert array.dtype == np.int32
    assert np.array_equal(to_host(array), host)


@pytest.mark.gpu
def test_buffers_wait_for_a_busy_stream(backend):
    import cupy

    host = random_bytes(40 * BUFFER_BYTES + 3)
    with cupy.cuda.Stream(non_blocking=True):
        stall()
        assert np.array_equal(to_host(backend.memory.upload(host)), host)


@pytest.mark.gpu
def test_a_captured_upload_replays_after_other_uploads(backend):
    import cupy

    host = random_bytes(BUFFER_BYTES)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        array = backend.memory.upload(host)
        graph = stream.end_capture()
        backend.memory.upload(np.zeros(40 * BUFFER_BYTES, np.uint8))
        graph.launch(stream)
        assert np.array_equal(to_host(array), host)


@pytest.mark.gpu
def test_large_host_tensors_are_staged(tmp_path, monkeypatch):
    data, qtype = random_tensor(gguf.GGMLQuantizationType.Q8_0, (1024, 4096))
    (path,) = write(tmp_path / "large.gguf", {"weight": (data, qtype)})
    staged, upload = [], Staging.upload
    monkeypatch.setattr(Staging, "upload", lambda *arguments: staged.append(upload(*arguments)))
    host, expected = qdequant.open(path)["weight"], expected_values(data, qtype)
    for tensor in (host, host.to_device(), qdequant.load(path)["weight"], gguf.GGUFReader(path).tensors[0]):
        assert_same_bits(to_host(qdequant.dequantize(tensor)), expected, any_nan=True)
    assert len(staged) == 4

    os.truncate(path, data.size // 2)
    with pytest.raises(qdequant.FormatError, match="truncated since it was opened"):
        host.to_device()
