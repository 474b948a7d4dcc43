import numpy as np
import pytest

from qdequant.emulator import EmulatorError, grid, watchdog
from qdequant.emulator.datatypes import U32
from tests.emulator.harness import cuda_module, poisoned, ptx_module, run_per_thread

pytestmark = pytest.mark.emulator


@pytest.fixture(autouse=True)
def low_limit(monkeypatch):
    """A test that would run on fails soon, and with another message than that of a proven endless loop."""
    monkeypatch.setattr(watchdog, "MAX_INSTRUCTIONS", 200_000)


@pytest.mark.parametrize("flag", ["&shared_flag", "global_flags + blockIdx.x"])
@pytest.mark.parametrize("stride", [32, 1], ids=["warps", "lanes"])
def test_threads_take_turns_at_a_flag(flag, stride):
    module = cuda_module(f"""
        KERNEL test(int* global_flags, unsigned* out) {{
            __shared__ int shared_flag;
            __shared__ unsigned digits;
            volatile int* turn = {flag};
            if (threadIdx.x == 0) *turn = digits = 0;
            __syncthreads();
            const int player = threadIdx.x / {stride};
            if (threadIdx.x % {stride} || player > 2) return;
            for (int round = 0; round < 3; ++round) {{
                while (*turn != 3 * round + 2 - player) {{}}
                __threadfence_block();
                out[blockIdx.x] = digits = 10 * digits + player + 1;
                __threadfence_block();
                *turn = 3 * round + 3 - player;
            }}
        }}""")
    out = poisoned(2, np.uint32)
    module.launch("test", (2,), (96,), (poisoned(2, np.int32), out))
    assert out.tolist() == [321321321] * 2


def test_a_lock_admits_every_thread_once():
    module = cuda_module("""
        KERNEL test(int* out) {
            __shared__ int lock, total;
            if (threadIdx.x == 0) lock = total = 0;
            __syncthreads();
            if (threadIdx.x % 16 == 0) {
                while (atomicCAS(&lock, 0, 1)) {}
                __threadfence_block();
                total += threadIdx.x;
                __threadfence_block();
                atomicExch(&lock, 0);
            }
            __syncthreads();
            *out = total;
        }""")
    out = poisoned(1, np.int32)
    module.launch("test", (1,), (96,), (out,))
    assert out[0] == sum(range(0, 96, 16))


WAIT_FOR_LAST_BLOCK = """
    KERNEL test(volatile int* flag, int* out) {
        if (threadIdx.x == 0) {
            if (blockIdx.x == gridDim.x - 1) *flag = 7;
            while (*flag == 0) {}
        }
        __syncthreads();
        if (threadIdx.x == 1) out[blockIdx.x] = *flag;
    }"""


@pytest.mark.parametrize("blocks", [2, 40], ids=["one batch", "three batches"])
def test_blocks_wait_for_a_later_one(blocks):
    out = poisoned(blocks, np.int32)
    cuda_module(WAIT_FOR_LAST_BLOCK).launch("test", (blocks,), (1024,), (np.zeros(1, np.int32), out))
    assert (out == 7).all()


def test_blocks_wait_in_vain_for_one_that_has_no_room_to_start(monkeypatch):
    monkeypatch.setattr(grid, "_MAX_RESIDENT_BATCHES", 2)
    with pytest.raises(EmulatorError, match="endless loop: it waits for memory"):
        cuda_module(WAIT_FOR_LAST_BLOCK).launch("test", (40,), (1024,), (np.zeros(1, np.int32), poisoned(40, np.int32)))


def test_a_spin_with_a_time_limit_outlasts_a_slow_writer():
    found = run_per_thread(
        """ .shared .b32 flag; mov.u32 %r1, 0; setp.lt.u32 %p0, tid, 32; @%p0 bra POLL;
        WORK: add.u32 %r1, %r1, 1; setp.lt.u32 %p0, %r1, 2000; @%p0 bra WORK;
            st.volatile.shared.u32 [flag], 5;
        POLL: ld.volatile.shared.u32 %r0, [flag]; add.u32 %r1, %r1, 1;
            setp.ne.u32 %p0, %r0, 5; setp.lt.and.u32 %p0, %r1, 10000, %p0; @%p0 bra POLL;""",
        64,
    )
    assert (found == 5).all()


def launch_loop(body, threads=64):
    out = np.zeros(2, np.uint32)
    ptx_module(f"mov.u32 %r0, 0; mov.u32 %r1, 0; LOOP: {body}").launch("test", (1,), (threads,), (out,))
    return out


@pytest.mark.parametrize(
    "body",
    [
        "bra LOOP;",
        "add.u32 %r0, %r0, 1; st.global.u32 [out], %r0; bar.sync 0; bra LOOP;",
        "add.u32 %r0, %r0, tid; setp.lt.u32 %p0, %r0, 500; @%p0 bra LOOP;",
        "add.u32 %r0, %r0, 1; rem.u32 %r0, %r0, 7; setp.ne.u32 %p0, %r0, 7; @%p0 bra LOOP;",
    ],
    ids=["empty", "no exit", "step of zero", "cycle"],
)
def test_an_endless_loop_is_an_error(body):
    with pytest.raises(EmulatorError, match=r"`LOOP:`, thread \(0, 0, 0\) .*endless loop: nothing that decides"):
        launch_loop(body)


@pytest.mark.parametrize(
    "body",
    [
        "ld.volatile.global.u32 %r0, [out]; add.u32 %r1, %r1, 1; setp.eq.u32 %p0, %r0, 0; @%p0 bra LOOP;",
        "atom.global.exch.b32 %r0, [out], 1; setp.ne.u32 %p0, %r0, 0; @%p0 bra LOOP;",
        """ld.acquire.gpu.u32 %r0, [out]; setp.eq.u32 %p0, %r0, 0; setp.lt.and.u32 %p0, tid, 32, %p0; @%p0 bra LOOP;
        bar.sync 0; st.release.gpu.u32 [out], 1;""",
    ],
    ids=["never set", "never unlocked", "set behind a barrier"],
)
def test_waiting_for_a_flag_that_never_comes_is_an_error(body):
    with pytest.raises(EmulatorError, match=r"`LOOP:`.*endless loop: it waits for memory"):
        launch_loop(body)


def test_a_loop_that_never_repeats_itself_meets_the_limit():
    with pytest.raises(EmulatorError, match=r"`LOOP:`.*endless loop, probably: still running after 200,000"):
        launch_loop("add.u32 %r0, %r0, 2; setp.ne.u32 %p0, %r0, 7; @%p0 bra LOOP;")


@pytest.mark.parametrize(
    "count",
    [
        "add.u32 %r0, %r0, 1;",
        "mov.u32 %r0, %r1; add.u32 %r1, %r1, 1;",
        "add.u32 %r1, %r1, 1; shr.u32 %r2, %r1, 12; mul.lo.u32 %r0, %r2, 5000;",
        "atom.global.add.u32 %r0, [out+4], 1;",
        ".shared .b32 word; ld.shared.u32 %r0, [word]; add.u32 %r0, %r0, 1; st.shared.u32 [word], %r0;"
        f"sub.u32 %r0, %r0, {U32.poison};",
        "add.u32 %r1, %r1, 1; div.u32 %r2, %r1, 5000; st.global.u32 [out+4], %r2; ld.global.u32 %r0, [out+4];"
        "mul.lo.u32 %r0, %r0, 5000;",
    ],
    ids=["register", "chain", "high bits", "global", "shared", "through memory"],
)
def test_a_long_loop_is_no_error(count):
    out = launch_loop(f"{count} setp.lt.u32 %p0, %r0, 5000; @%p0 bra LOOP; st.global.u32 [out], %r0;", threads=1)
    assert out[0] == 5000


def test_a_loop_whose_only_progress_is_in_memory_is_no_error():
    out = launch_loop("atom.global.add.u32 %r0, [out], 1; setp.lt.u32 %p0, %r0, 5000; @%p0 bra LOOP;", threads=1)
    assert out[0] == 5001


def test_a_batch_that_repeats_the_last_one_is_no_endless_loop():
    module = ptx_module("""
        mov.u32 %r0, 0; LOOP: add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 200; @%p0 bra LOOP;
        setp.eq.u32 %p0, tid, 0; @%p0 red.global.add.u32 [out], %r0;""")
    out = np.zeros(1, np.uint32)
    module.launch("test", (48,), (1024,), (out,))
    assert out[0] == 48 * 200


def test_threads_reconverge_after_a_long_loop():
    masks = run_per_thread("""
        mul.lo.u32 %r1, tid, 50;
        LOOP: sub.u32 %r1, %r1, 1; setp.gt.s32 %p0, %r1, 0; @%p0 bra LOOP;
        activemask.b32 %r0;""")
    assert (masks == 0xFFFFFFFF).all()
