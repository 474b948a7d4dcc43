"""What only hardware shows: graphs, streams, a huge pool and a full constant bank."""

import numpy as np
import pytest

from qdequant import KVCache
from tests.kvcache.codes import stored
from tests.kvcache.model import Mirror, attention
from tests.kvcache.variants import MIXED, UNPAGED, USUAL, cases
from tests.support import assert_same_bits, poisoned, relative_error, stall, to_device, to_host

pytestmark = pytest.mark.gpu


@pytest.fixture
def stream(backend):
    with backend.xp.cuda.Stream(non_blocking=True) as stream:
        yield stream


class CapturedStep:
    """`append` and `attend` of the current step, as a graph over fixed buffers."""

    def __init__(self, mirror, stream, group_size=4, fresh=False):
        self.mirror, self.stream, self.group_size, self.fresh = mirror, stream, group_size, fresh
        q = mirror.queries(group_size)
        self.q, self.out = to_device(q), poisoned(q.shape, q.dtype)
        self.rows = to_device(np.zeros((len(q), *mirror.row_shape), np.float32))
        own_rows = {"k": self.rows[:, 0, 0], "v": self.rows[:, 0, 1]}
        mirror.attend(q, fresh=fresh)
        stream.begin_capture()
        mirror.cache.append(0, **own_rows)
        mirror.cache.attend(0, self.q, out=self.out, **(own_rows if fresh else {}))
        self.graph = stream.end_capture()

    def replay_and_check(self, counts, pad_to=None):
        self.rows[...] = to_device(self.mirror.plan(counts, pad_to=pad_to))
        q = self.mirror.queries(self.group_size)
        self.q[...] = to_device(q)
        self.out.fill(np.nan)
        self.graph.launch(self.stream)
        self.mirror.check_output(q, to_host(self.out), fresh=self.fresh)


@pytest.mark.parametrize("options", cases([USUAL, MIXED, UNPAGED]))
def test_a_decode_graph_follows_growth_forks_and_smaller_batches(options, stream):
    mirror = Mirror(**options, recent=24, page_size=64, capacity=16384, max_sequences=4)
    short, long = mirror.new(), mirror.new(10)
    mirror.step({short: 1, long: 1}, pad_to=3)
    captured = CapturedStep(mirror, stream)
    for _ in range(70):
        captured.replay_and_check({short: 1, long: 1}, pad_to=3)
    mirror.step({long: 3000})
    child = mirror.fork(long, 2000)
    for counts in [{child: 1, long: 1, short: 1}, {long: 1}, {}, {short: 1, child: 1}]:
        captured.replay_and_check(counts, pad_to=3)
    for seq in (short, long, child):
        mirror.check_read(seq)


def test_a_graph_of_a_ragged_step_serves_other_sequences(stream):
    mirror = Mirror(**USUAL, capacity=8192)
    mirror.step({mirror.new(): 40, mirror.new(): 3, mirror.new(): 1})
    captured = CapturedStep(mirror, stream)
    captured.replay_and_check({mirror.new(2500): 40, mirror.new(900): 3}, pad_to=44)


def test_a_graph_follows_tables_that_begin_to_spill(stream):
    mirror = Mirror(1, 1, **USUAL, page_size=64, capacity=1 << 18, max_sequences=2600)
    seq = mirror.new(20)
    mirror.step({seq: 1}, pad_to=2600)
    captured = CapturedStep(mirror, stream, group_size=1)
    captured.replay_and_check(dict.fromkeys([seq, *(mirror.fork(seq) for _ in range(2599))], 1))


def test_a_graph_with_its_own_rows_follows_a_window_through_the_overflow_pages(stream):
    mirror = Mirror(1, 1, **USUAL, window=100, page_size=64, capacity=8192, max_sequences=1)
    seq = mirror.new(1000)
    captured, first_overflow = CapturedStep(mirror, stream, group_size=1, fresh=True), mirror.cache._storage.overflow[0]
    mirror.step({seq: 1})
    first_overflow.fill(0xFF)
    for _ in range(2):
        captured.replay_and_check({seq: 1000})
        assert 0 != mirror.cache._storage.overflow[0].data.ptr != first_overflow.data.ptr
    mirror.check_read(seq)


def test_overflow_pages_outlive_the_work_that_another_stream_has_queued_on_them(backend):
    cupy, mirror = backend.xp, Mirror(1, 1, **USUAL, window=100, page_size=64, capacity=8192, max_sequences=1)
    seq = mirror.new(3000)
    overflow_bytes = mirror.cache._storage.overflow[0].nbytes
    cupy.full(overflow_bytes, 0xFF, np.uint8)  # loads the kernel, which would wait for the GPU
    cupy.cuda.Device().synchronize()
    cupy.get_default_memory_pool().free_all_blocks()
    with cupy.cuda.Stream(non_blocking=True) as busy:
        stall()
        mirror.plan({})
    others = [cupy.full(overflow_bytes, 0xFF, np.uint8) for _ in range(4)]
    busy.synchronize()
    mirror.check_read(seq)
    assert all((other == 0xFF).all() for other in others)


def test_more_sequences_than_a_grid_has_planes():
    cache = KVCache(1, 1, 32, capacity=1 << 22, page_size=64, max_sequences=1 << 16, k_bits=16, v_bits=16)
    cache.plan({cache.new_sequence(): 1 for _ in range(1 << 16)})
    rows = np.random.default_rng(0).standard_normal((1 << 16, 1, 32)).astype(np.float16)
    on_device = to_device(rows)
    cache.append(0, on_device, on_device)
    assert relative_error(to_host(cache.attend(0, on_device, out=poisoned(rows.shape, rows.dtype))), rows) < 1e-3


def test_capture_refuses_what_a_replay_could_not_repeat(stream):
    mirror = Mirror(**USUAL)
    seq = mirror.new(1)
    q = to_device(mirror.queries(1))
    stream.begin_capture()
    try:
        with pytest.raises(RuntimeError, match="plan cannot be captured"):
            mirror.cache.plan({seq: 1})
        with pytest.raises(RuntimeError, match="fork cannot be captured"):
            mirror.cache.fork(seq)
        with pytest.raises(RuntimeError, match="read cannot be captured"):
            mirror.cache.read(seq, 0)
        with pytest.raises(RuntimeError, match="export cannot be captured"):
            mirror.cache.export(seq)
        with pytest.raises(RuntimeError, match="once before capturing"):
            mirror.cache.attend(0, q)
    finally:
        stream.end_capture()
    mirror.check_read(seq)


def test_two_caches_queue_many_steps_behind_busy_streams(backend):
    cupy, steps = backend.xp, 150
    random = np.random.default_rng(0)
    rows = random.standard_normal((2, steps, 3, 2, 64), np.float32)  # cache, step, q k v, head, dim
    on_device, out = to_device(rows), poisoned((2, steps, 2, 64), np.float32)
    caches = [KVCache(1, 2, **USUAL, capacity=512, recent=0, page_size=64) for _ in range(2)]
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in caches]
    caches[1].plan({caches[1].new_sequence(): 70})  # so that the two use different pages
    sequences = [cache.new_sequence() for cache in caches]
    cupy.cuda.Device().synchronize()

    for step in range(steps):
        for i, (cache, seq, stream) in enumerate(zip(caches, sequences, streams, strict=True)):
            q, k, v = on_device[i, step, :, None]
            cache.plan({seq: 1}, stream=stream)
            cache.append(0, k, v, stream=stream.ptr)
            cache.attend(0, q, out=out[i, step, None], stream=stream)
        if step == 0:  # by now the kernels are loaded, which may wait for the GPU
            for stream in streams:
                with stream:
                    stall()
        if step == 10:
            assert not any(stream.done for stream in streams)
    cupy.cuda.Device().synchronize()

    for found, (q, k, v) in zip(to_host(out), rows.swapaxes(1, 2), strict=True):
        assert relative_error(found, attention(q, stored(k, 4, steps, True), stored(v, 4, steps, True))) < 3e-3


@pytest.mark.parametrize("paged", [True, False])
def test_a_pool_over_4_gib(paged):
    mirror = Mirror(4, 8, 128, capacity=1 << 20, k_bits=4, v_bits=8, max_sequences=8, paged=paged)
    assert mirror.cache.nbytes * 7 // 8 > 1 << 32
    mirror.cache.plan({mirror.cache.new_sequence(): 1 << 17 for _ in range(7)})
    seq = mirror.new(300)
    mirror.step({seq: 1})
    mirror.check_read(seq)
    mirror.check_attend(mirror.queries(4), layer=3)


def test_seven_million_positions_in_one_step():
    mirror = Mirror(1, 1, 32, capacity=7_200_000, max_sequences=256, k_bits=5, v_bits=4, rotate=False)
    others = [mirror.cache.new_sequence() for _ in range(255)]
    mirror.cache.plan(dict.fromkeys(others, 27_500))
    seq = mirror.new(1000)
    mirror.cache.plan({**dict.fromkeys(others, 1), seq: 1})
    q, k, v = mirror.random.standard_normal((3, 256, 1, 32), np.float32)
    mirror.cache.append(0, to_device(k), to_device(v))
    expected = attention(q[-1:], *map(to_host, mirror.cache.read(seq, 0)))
    assert relative_error(mirror.attend(q)[-1:], expected) < 3e-3


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("counts", [{32767: 1}, {3000: 1, 100: 1, 9000: 4}, {0: 1500}, {8000: 40}], ids=str)
def test_the_shapes_of_a_real_model(counts, bits):
    mirror = Mirror(1, 4, 128, capacity=32768, k_bits=bits, v_bits=bits)
    mirror.step({mirror.new(past): rows for past, rows in counts.items()})
    for fresh in False, True:
        mirror.check_attend(mirror.queries(4, np.float16), fresh=fresh)


def test_torch_tensors_on_a_torch_stream():
    torch = pytest.importorskip("torch")
    cache = KVCache(1, 2, **USUAL, capacity=256)
    seq, stream = cache.new_sequence(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        q, k, v = torch.randn(5, 8, 64, device="cuda", dtype=torch.bfloat16).split([4, 2, 2], dim=1)
        out = torch.full(q.shape, torch.nan, device="cuda", dtype=torch.bfloat16)
        cache.plan({seq: 5}, stream=stream)
        cache.append(0, k, v, stream=stream)
        assert cache.attend(0, q, out=out, stream=stream) is out
        assert len(cache.read(cache.fork(seq, stream=stream), 0, stream=stream)[0]) == 5
        found, q, k = (tensor.float().cpu().numpy() for tensor in (out, q, k))
    keys, values = map(to_host, cache.read(seq, 0, torch.float32))
    assert_same_bits(keys, stored(k, 4, 0, True))
    assert relative_error(found, attention(q, keys, values)) < 5e-3


def test_a_kernel_fetched_after_clear_memo_reads_the_caches_tables(backend):
    mirror = Mirror(**USUAL)
    seq = mirror.new(3)
    backend.xp.clear_memo()
    mirror.step({seq: 200})  # another kernel of the module that is loaded
    mirror.check_read(seq)
    mirror.check_attend(mirror.queries(2))
