import numpy as np
import pytest

from qdequant.emulator import EmulatorError
from tests.emulator.harness import cuda_module, poisoned, ptx_module, run_per_thread

pytestmark = pytest.mark.emulator


def copy_word(source, offset):
    out = poisoned(1, np.uint32)
    module = ptx_module(f"ld.global.nc.u32 %r0, [in+{offset}]; st.global.u32 [out], %r0;", ["out", "in"])
    module.launch("test", (1,), (1,), (out, source))
    return out[0]


def test_narrow_loads_extend_and_narrow_stores_chop():
    data = np.random.default_rng(0).integers(-128, 128, (32, 4), np.int8)
    out, tails = poisoned((32, 4), np.int32), poisoned(32, np.int8)
    module = ptx_module(
        """mad.wide.u32 in, tid, 4, in; mad.wide.u32 out, tid, 16, out; mad.wide.u32 tails, tid, 1, tails;
        ld.global.cs.v2.s8 {%r0, %r1}, [in]; ld.global.L2::128B.u8 %r2, [in+2]; ld.s16 %r3, [in+2];
        st.global.wt.v4.b32 [out], {%r0, %r1, %r2, %r3}; st.u8 [tails], %r3;""",
        ["in", "out", "tails"],
    )
    module.launch("test", (1,), (32,), (data, out, tails))
    np.testing.assert_array_equal(out.T, [data[:, 0], data[:, 1], data.view("u1")[:, 2], data.view("i2")[:, 1]])
    np.testing.assert_array_equal(tails, data[:, 2])


def test_one_generic_access_reaches_every_space():
    module = cuda_module("""
        __constant__ int constants[4] = {10, 11, 12, 13};
        __device__ int globals[4] = {20, 21, -22};
        KERNEL test(const int* first, const int* second, int* out) {
            __shared__ int shared[4];
            int local[4];
            for (int i = 0; i < 4; ++i) shared[i] = 30 + i + 100 * blockIdx.x, local[i] = 1000 * threadIdx.x + i;
            __syncthreads();
            const int* volatile pointers[] = {constants, globals, shared, local, first, second};
            out[blockIdx.x * 24 + threadIdx.x] = pointers[threadIdx.x / 4][threadIdx.x % 4];
        }""")
    out = poisoned((2, 6, 4), np.int32)
    four = np.arange(4, dtype=np.int32)
    module.launch("test", (2,), (24,), (four + 40, four + 50, out))
    for block in range(2):
        expected = [four + 10, [20, 21, -22, 0], four + 30 + 100 * block, 12000 + 1001 * four, four + 40, four + 50]
        np.testing.assert_array_equal(out[block], expected)


def test_dynamic_shared_memory_lies_behind_static():
    declarations = ".extern .shared .align 16 .b8 dynamic[]; .shared .b32 fixed[5]; .shared .b32 unused[99];"
    assert run_per_thread("st.shared.b32 [fixed+16], 1; mov.u32 %r0, dynamic;", 1, declarations)[0] == 32


def test_a_view_bounds_the_access_not_its_base():
    base = np.arange(16, dtype=np.uint32)
    assert copy_word(base[4:8], 12) == 7
    assert copy_word(base[10:3:-2], -24) == 4
    for view, offset in [(base[4:8], 16), (base[4:8], -4), (base[4:4], 0), (base.view(np.uint8)[:7], 4)]:
        with pytest.raises(EmulatorError, match="out of bounds"):
            copy_word(view, offset)


def test_alignment_is_that_of_the_real_address():
    odd = np.arange(16, dtype=np.uint8)[1:]
    assert copy_word(odd, 3) == 0x07060504
    with pytest.raises(EmulatorError, match="misaligned 4-byte"):
        copy_word(odd, 0)


def test_offsets_beyond_four_gibibytes(tmp_path):
    sparse = np.memmap(tmp_path / "sparse", np.uint32, "w+", shape=2**30 + 8)
    sparse[-1] = 77
    assert copy_word(sparse, sparse.nbytes - 4) == 77


def test_a_read_only_array_takes_no_stores_unless_another_argument_allows_them():
    writable = np.zeros(4, np.uint32)
    read_only = writable[:]
    read_only.flags.writeable = False
    module = ptx_module("st.global.u32 [out], 5;", ["out", "other"])
    with pytest.raises(EmulatorError, match="argument 0, which is read-only"):
        module.launch("test", (1,), (1,), (read_only, 0))
    module.launch("test", (1,), (1,), (read_only, writable))
    assert writable.tolist() == [5, 0, 0, 0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("mad.wide.u32 %rd0, tid, 8, out; st.global.u32 [%rd0], 0;", r"thread \(16,.*offset 128 of argument 0"),
        ("mad.wide.u32 %rd0, tid, 8, out; ld.v4.u32 {%r0,%r1,%r2,%r3}, [%rd0];", r"thread \(1,.*misaligned 16"),
        (".shared .b8 bytes[20]; ld.shared.u8 %r0, [tid];", r"thread \(20,.*shared access at 0x14"),
        (".shared .b8 bytes[20]; ld.shared.u8 %r0, [tid+-1];", r"thread \(0,.*out of bounds"),
        (".local .b32 words[2]; st.local.u32 [words+8], 0;", "local access at 0x8"),
        ("ld.const.u32 %r0, [first+8];", "offset 8 of first"),
        ("cvta.const.u64 %rd0, first; st.u32 [%rd0], 0;", "first, which is read-only"),
        ("mov.u64 %rd0, first; ld.global.u32 %r0, [%rd0];", "out of bounds"),
        ("ld.param.u32 %r0, [out_parameter+8];", "out of bounds"),
        ("ld.u8 %r0, [%rd3];", "generic access"),
    ],
)
def test_illegal_accesses(body, message):
    with pytest.raises(EmulatorError, match=message):
        run_per_thread(body, declarations=".const .b32 first[2]; .const .b32 second[2];")


def test_atomics_serialize():
    module = cuda_module("""
        KERNEL test(const int* keys, int* tickets, int* totals, float* sum) {
            __shared__ int count;
            count = 0;
            __syncthreads();
            const int i = blockIdx.x * blockDim.x + threadIdx.x, key = keys[i];
            tickets[i] = atomicAdd(&count, 1);
            atomicAdd(totals + (key & 3), key);
            atomicMin(totals + 4, key);
            atomicInc((unsigned*)totals + 5, 49);
            for (int seen = 0, old; (old = atomicCAS(totals + 6, seen, seen + 3)) != seen;) seen = old;
            atomicAdd(sum, key);
        }""")
    keys = np.random.default_rng(0).integers(-99, 99, (2, 32), np.int32)
    tickets, totals, total = poisoned(keys.shape, np.int32), np.zeros(7, np.int32), np.zeros(1, np.float32)
    module.launch("test", (2,), (32,), (keys, tickets, totals, total))
    assert (np.sort(tickets) == np.arange(32)).all()
    assert totals.tolist() == [*(keys[keys & 3 == bin_].sum() for bin_ in range(4)), keys.min(), 64 % 50, 64 * 3]
    assert total[0] == keys.sum()


def copy_asynchronously(body, source):
    """Each thread's 16 bytes of shared memory, at %r0, after the body. They start as zeros."""
    out = poisoned((32, 16), np.uint8)
    module = ptx_module(
        f""".shared .align 16 .b8 tile[512];
        mul.lo.u32 %r0, tid, 16; mad.wide.u32 in, tid, 16, in; mad.wide.u32 out, tid, 16, out;
        st.shared.v2.b64 [%r0], {{0, 0}}; {body}
        ld.shared.v2.b64 {{%rd0, %rd1}}, [%r0]; st.global.v2.b64 [out], {{%rd0, %rd1}};""",
        ["in", "out"],
    )
    module.launch("test", (1,), (32,), (source, out))
    return out


def test_asynchronous_copies_arrive_at_the_wait_that_covers_them():
    source = np.random.default_rng(0).random((32, 4), np.float32)
    found = copy_asynchronously(
        """cp.async.ca.shared.global [%r0], [in], 4; cp.async.commit_group;
        cp.async.ca.shared.global [%r0+4], [in+4], 4; cp.async.commit_group;
        setp.lt.u32 %p0, tid, 10; @%p0 cp.async.commit_group;
        cp.async.ca.shared.global [%r0+8], [in+8], 8;
        setp.lt.u32 %p0, tid, 20; @%p0 cp.async.wait_group 1;""",
        source,
    )
    expected = np.full_like(source, np.nan)
    expected[:20, 0], expected[:10, 1] = source[:20, 0], source[:10, 1]
    np.testing.assert_array_equal(found.view(np.float32), expected)


def test_asynchronous_copies_keep_only_their_source_size_and_fill_with_zeros():
    data = np.random.default_rng(0).integers(1, 256, (32, 16), np.uint8)
    body = """sub.s32 %r1, 20, tid; max.s32 %r1, %r1, 0; min.s32 %r1, %r1, 16;
        cp.async.cg.shared.global [%r0], [in], 16, %r1; cp.async.wait_all;"""
    found = copy_asynchronously(body, data[:20])
    np.testing.assert_array_equal(found, data * (np.arange(16) < 20 - np.arange(32)[:, None]))
    with pytest.raises(EmulatorError):
        copy_asynchronously(body, data.ravel()[: 19 * 16 + 1])
