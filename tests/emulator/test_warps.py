import numpy as np
import pytest

from qdequant.emulator import EmulatorError
from tests.emulator.harness import cuda_module, poisoned, random_integers, run_per_thread

pytestmark = pytest.mark.emulator

LANE = np.arange(32)


def test_one_lane_of_each_warp_is_elected():
    found = run_per_thread("elect.sync %r1|%p0, -1; selp.b32 %r0, %r1, 99, %p0;", threads=64).reshape(2, 32)
    assert (found == LANE).sum(axis=1).tolist() == [1, 1]
    assert (found == 99).sum(axis=1).tolist() == [31, 31]


@pytest.mark.parametrize("width", [32, 8])
def test_shuffles(width):
    module = cuda_module("""
        KERNEL test(const int* in, int4* out, int width) {
            const int x = in[threadIdx.x];
            out[threadIdx.x] = {__shfl_sync(~0u, x, x, width), __shfl_up_sync(~0u, x, 3, width),
                                __shfl_down_sync(~0u, x, 3, width), __shfl_xor_sync(~0u, x, 5, width)};
        }""")
    values = np.random.default_rng(0).integers(0, 2**31, (64 // width, width), np.int32)
    out = poisoned((*values.shape, 4), np.int32)
    module.launch("test", (1,), (64,), (values, out, np.int32(width)))
    lane = np.arange(width)
    expected = [
        np.take_along_axis(values, values % width, axis=1),
        values[:, np.where(lane >= 3, lane - 3, lane)],
        values[:, np.where(lane + 3 < width, lane + 3, lane)],
        values[:, lane ^ 5],
    ]
    np.testing.assert_array_equal(out, np.stack(expected, axis=-1))


def test_a_shuffle_says_whether_its_source_was_in_range():
    found = run_per_thread("shfl.sync.down.b32 %r1|%p0, tid, 4, 31, -1; selp.b32 %r0, %r1, 99, %p0;")
    np.testing.assert_array_equal(found, np.where(LANE < 28, LANE + 4, 99))


def test_a_shuffle_from_an_absent_lane_gives_poison():
    found = run_per_thread("shfl.sync.down.b32 %r0, tid, 1, 31, -1;", threads=20)
    assert found[:19].tolist() == list(range(1, 20))
    assert np.isnan(found.view(np.float32)[19])


def test_a_thread_must_be_in_its_own_mask():
    with pytest.raises(EmulatorError, match=r"thread \(16, 0, 0\).*member mask"):
        run_per_thread("shfl.sync.idx.b32 %r0, tid, 0, 31, 0xffff;")


def test_votes_in_teams_of_four_while_others_are_elsewhere():
    module = cuda_module("""
        KERNEL test(const int* in, int (*out)[5]) {
            const int x = in[threadIdx.x];
            const unsigned team = 15u << (threadIdx.x & 28);
            if (threadIdx.x / 4 % 3) {
                const int results[] = {
                    int(__ballot_sync(team, x > 0) >> (threadIdx.x & 28)), __all_sync(team, x > 0),
                    __any_sync(team, x > 0), __uni_sync(team, x > 0), __shfl_sync(team, x, 2, 4)};
                for (int i = 0; i < 5; ++i) out[threadIdx.x / 4][i] = results[i];
            }
            __syncthreads();
            if (threadIdx.x == 0) out[0][0] = __activemask();
        }""")
    values = np.random.default_rng(0).integers(-999, 999, (64, 4), np.int32)
    out = poisoned((64, 5), np.int32)
    module.launch("test", (1,), (256,), (values, out))
    assert out[0, 0] == 1
    for index, team in enumerate(values.tolist()):
        votes = [x > 0 for x in team]
        ballot = sum(vote << lane for lane, vote in enumerate(votes))
        if index % 3:
            assert out[index].tolist() == [ballot, all(votes), any(votes), len(set(votes)) == 1, team[2]]


def test_lane_registers():
    np.testing.assert_array_equal(run_per_thread("mov.u32 %r0, %laneid;", 40), np.arange(40) % 32)
    np.testing.assert_array_equal(run_per_thread("mov.u32 %r0, %lanemask_lt;"), 2**LANE - 1)
    np.testing.assert_array_equal(run_per_thread("mov.u32 %r0, %lanemask_ge;"), 2**32 - 2**LANE)


@pytest.mark.parametrize("lanes", [32, 8])
def test_the_largest_value_among_the_members(lanes):
    values = random_integers(np.uint32, seed=lanes, count=96)
    found = run_per_thread(
        f"""mov.u64 %rd0, table; mad.wide.u32 %rd0, tid, 4, %rd0; ld.global.u32 %r1, [%rd0];
        and.b32 %r2, tid, {32 - lanes}; shl.b32 %r2, {2**lanes - 1}, %r2;
        redux.sync.max.u32 %r0, %r1, {"-1" if lanes == 32 else "%r2"};""",
        96,
        f".global .u32 table[] = {{{', '.join(map(str, values))}}};",
    )
    np.testing.assert_array_equal(found, values.reshape(-1, lanes).max(axis=1).repeat(lanes))
