import numpy as np
import pytest

from qdequant.emulator import EmulatorError
from tests.emulator.harness import cuda_module, poisoned, ptx_module, run_per_thread

pytestmark = pytest.mark.emulator

TID = np.arange(64)


def test_nested_loops_with_breaks_and_returns():
    module = cuda_module("""
        KERNEL test(const unsigned* in, unsigned* out) {
            const int i = blockIdx.x * blockDim.x + threadIdx.x;
            unsigned x = in[i], total = 0;
            while (x > 1) {
                if (x % 2 == 0) { x /= 2; continue; }
                for (unsigned j = 0; j < x % 7; ++j) {
                    total = total * 31 + j;
                    if (total % 5 == 0) break;
                    if (total % 97 == 1) { out[i] = x; return; }
                }
                x = 3 * x + 1;
            }
            out[i] = total;
        }""")

    def oracle(x):
        total = 0
        while x > 1:
            for j in range(x % 7 if x % 2 else 0):
                total = (total * 31 + j) % 2**32
                if total % 5 == 0:
                    break
                if total % 97 == 1:
                    return x
            x = 3 * x + 1 if x % 2 else x // 2
        return total

    inputs = np.random.default_rng(0).integers(0, 200, 150, np.uint32)
    out = poisoned(150, np.uint32)
    module.launch("test", (3,), (50,), (inputs, out))
    assert out.tolist() == [oracle(x) for x in inputs.tolist()]


def test_barriers_and_shuffles_in_loops_whose_lengths_differ_by_block_and_by_warp():
    module = cuda_module("""
        KERNEL test(unsigned* data) {
            extern __shared__ unsigned exchange[];
            if (blockIdx.x == 1 || threadIdx.x >= 96) return;
            unsigned x = data[blockIdx.x * 96 + threadIdx.x];
            for (int round = 0; round <= blockIdx.x; ++round) {
                for (int step = 0; step < threadIdx.x / 32 + round; ++step) {
                    if (x & 1) x = x / 3 + 1;
                    x += 5 * __shfl_xor_sync(~0u, x, 1);
                }
                exchange[threadIdx.x] = x;
                __syncthreads();
                x ^= exchange[95 - threadIdx.x] >> 1;
                __syncthreads();
            }
            data[blockIdx.x * 96 + threadIdx.x] = x;
        }""")
    data = np.random.default_rng(0).integers(0, 2**32, (5, 96), np.uint32)
    expected = data.copy()
    for block in (0, 2, 3, 4):
        for round_ in range(block + 1):
            for warp, x in enumerate(expected[block].reshape(3, 32)):
                for _ in range(warp + round_):
                    x[:] = np.where(x & 1, x // 3 + 1, x)
                    x += 5 * x[np.arange(32) ^ 1]
            expected[block] ^= expected[block, ::-1] >> 1
    module.launch("test", (5,), (128,), (data,), shared_bytes=96 * 4)
    np.testing.assert_array_equal(data, expected)


def test_threads_reconverge_whatever_the_order_of_the_text():
    masks = run_per_thread("""
            mov.u32 %r1, tid; bra LOOP;
        AFTER: activemask.b32 %r0; bra END;
        ODD: sub.u32 %r1, %r1, 2;
        LATCH: sub.u32 %r1, %r1, 1;
        LOOP: setp.gt.s32 %p0, %r1, 0; @!%p0 bra AFTER;
            and.b32 %r2, %r1, 1; setp.eq.u32 %p1, %r2, 1; @%p1 bra ODD; bra LATCH;
        END:""")
    assert (masks == 0xFFFFFFFF).all()


def test_a_shuffle_waits_for_lanes_that_come_late_into_an_irreducible_loop():
    found = run_per_thread("""
            mov.u32 %r0, tid; setp.lt.u32 %p0, tid, 16; setp.ne.u32 %p1, tid, tid; @%p0 bra FIRST;
        SECOND: add.u32 %r0, %r0, 100; @!%p0 bra FIRST; bra END;
        FIRST: @%p1 bra END; shfl.sync.bfly.b32 %r0, %r0, 16, 31, -1; @%p0 bra SECOND;
        END:""")
    np.testing.assert_array_equal(found, np.where(TID[:32] < 16, TID[:32] + 216, TID[:32] - 16))


@pytest.mark.parametrize(
    ("barrier", "threads"), [("barrier.sync 0", 64), ("bar.sync 3, 64", 64), ("bar.warp.sync -1", 32)]
)
def test_threads_meet_at_different_barrier_instructions(barrier, threads):
    half = threads // 2
    exchange = f"st.shared.u32 [%r1], tid; {barrier}; ld.shared.u32 %r0, [%r2];"
    found = run_per_thread(
        f""".shared .align 4 .b8 words[256];
            mov.u32 %r3, words; mad.lo.u32 %r1, tid, 4, %r3; xor.b32 %r2, %r1, {4 * half};
            setp.lt.u32 %p0, tid, {half}; @%p0 bra LOW;
            {exchange} bra END;
        LOW: {exchange}
        END:""",
        threads,
    )
    np.testing.assert_array_equal(found, TID[:threads] ^ half)


@pytest.mark.parametrize(
    "body",
    [
        "setp.lt.u32 %p0, tid, 32; @%p0 bar.sync 0; @!%p0 bar.sync 1; bar.sync 2;",
        "setp.lt.u32 %p0, tid, 7; @%p0 shfl.sync.idx.b32 %r0, tid, 0, 31, -1; bar.sync 0;",
        "bar.sync 1, 96;",
    ],
)
def test_a_deadlock_is_an_error(body):
    with pytest.raises(EmulatorError, match="deadlock"):
        run_per_thread(body, 64)


def test_barriers_that_reduce():
    module = cuda_module("""
        KERNEL test(int3* out) {
            const bool holds = threadIdx.x < 20 * blockIdx.x;
            out[blockIdx.x] = {__syncthreads_count(holds), __syncthreads_and(holds), __syncthreads_or(holds)};
        }""")
    out = poisoned((3, 3), np.int32)
    module.launch("test", (3,), (40,), (out,))
    assert out.tolist() == [[0, 0, 0], [20, 0, 1], [40, 1, 1]]


def test_predicated_instructions_leave_other_threads_alone():
    found = run_per_thread("""
        mov.u32 %r0, 7; mov.u32 %r1, %r0; setp.lt.u32 %p0, tid, 10;
        @%p0 add.u32 %r0, %r0, tid; @%p0 setp.lt.u32 %p0, tid, 5; @!%p0 add.u32 %r0, %r0, %r1;""")
    assert found.tolist() == [7 + (tid if tid < 10 else 0) + (7 if tid >= 5 else 0) for tid in range(32)]


def test_scopes_hide_registers_and_labels():
    skip = "{ .reg .b32 tid; mov.u32 tid, 10; bra OVER; trap; OVER: add.u32 %r0, %r0, tid; }"
    np.testing.assert_array_equal(run_per_thread(f"mov.u32 %r0, tid; {skip} {{ {skip} }}"), TID[:32] + 20)


def test_registers_and_shared_memory_start_as_nan():
    assert np.isnan(run_per_thread("").view(np.float32)).all()
    assert np.isnan(run_per_thread(".shared .b32 word; ld.shared.b32 %r0, [word];").view(np.float16)).all()


def test_an_error_names_the_kernel_the_instruction_and_the_thread():
    module = ptx_module("""
        mov.u32 %r0, %ctaid.y; setp.ne.u32 %p0, %r0, 299; @%p0 ret;
        mov.u32 %r0, %tid.y; setp.eq.u32 %p0, %r0, 2; setp.eq.and.u32 %p0, tid, 5, %p0; @%p0 trap;""")
    with pytest.raises(EmulatorError, match=r"kernel test: `@%p0 trap`, thread \(5, 2, 0\) of block \(0, 299, 0\)"):
        module.launch("test", (2, 300), (10, 3), (0,))
