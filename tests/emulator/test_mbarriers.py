"""`mbarrier`, the copies that it delivers, and proxy fences."""

import numpy as np
import pytest

from qdequant.emulator import EmulatorError
from tests.emulator.harness import by, poisoned, ptx_module, random_integers
from tests.emulator.hopper import SWIZZLED, spin, wgmma

pytestmark = pytest.mark.emulator

SOURCE = random_integers(np.uint32, seed=1, count=8192)
POISON = 0x7FF77FF7
FIRST, SECOND = "barriers", "barriers+8"
READ = "ld.shared.u32 %r0, [tile+16];"
WRITE = "st.shared.u32 [tile+16], 0;"
COPY = "@%p0 cp.async.cg.shared.global [tile+16], [source+16], 16;"
PROXY_FENCE = "fence.proxy.async;"
MULTIPLY = f"""mov.u64 %rd0, {SWIZZLED}; wgmma.fence.sync.aligned; {wgmma(8, descriptor="%rd0")}
    wgmma.commit_group.sync.aligned;"""
FINISH = "wgmma.wait_group.sync.aligned 0;"


def arrive(barrier=FIRST):
    return f"bar.warp.sync -1; @%p0 mbarrier.arrive.shared.b64 %rd3, [{barrier}];"


def expect(size, barrier=FIRST):
    return f"@%p0 mbarrier.arrive.expect_tx.shared.b64 _, [{barrier}], {size};"


def bulk(size=64, barrier=FIRST, to="tile", source="source"):
    operands = f"[{to}], [{source}], {size}, [{barrier}]"
    return f"@%p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes {operands};"


def arrive_after_copies(barrier=FIRST):
    return f"@%p0 cp.async.mbarrier.arrive.noinc.shared.b64 [{barrier}];"


def run(*parts, count=1):
    """Each thread's %r0, by warp. %p0 picks a warp's first lane."""
    out = poisoned((4, 32), np.uint32)
    module = ptx_module(
        f""".shared .align 1024 .b8 tile[32768]; .shared .b64 barriers[3]; .reg .b32 own_bit, %a<4>, %d<4>;
        mov.u32 %r9, %warpid; shl.b32 own_bit, 1, %r9; mov.u32 %r0, 0; setp.eq.u32 %p0, tid, 0;
        @%p0 mbarrier.init.shared.b64 [{FIRST}], {count}; @%p0 mbarrier.init.shared.b64 [{SECOND}], {count};
        bar.sync 0; mov.u32 %r9, %laneid; setp.eq.u32 %p0, %r9, 0;
        {" ".join(parts)} mad.wide.u32 out, tid, 4, out; st.global.u32 [out], %r0;""",
        pointers=("out", "source"),
    )
    module.launch("test", (2,), (128,), (out, SOURCE))
    return out


def assert_fails(message, *parts, **options):
    with pytest.raises(EmulatorError, match=message):
        run(*parts, **options)


@pytest.mark.parametrize("action", ["try_wait", "test_wait"])
def test_a_fresh_barrier_has_ended_the_odd_phase_only(action):
    run(spin(FIRST, 1, action))
    assert_fails(f"{action}.*deadlock", spin(FIRST, 0, action))


def test_a_phase_ends_with_its_last_arrival():
    wait = by(0, spin(FIRST, 0))
    run(wait, by(123, arrive()), count=3)
    assert_fails("deadlock", wait, by(12, arrive()), count=3)
    assert_fails("more arrivals than the 2", wait, by(123, arrive()), count=2)
    assert_fails("more arrivals than the 1", arrive(), count=1)
    assert_fails("more arrivals than the 1", by(1, arrive()), by(2, arrive()))
    assert_fails("more arrivals than the 1", by(1, expect(16)), by(2, arrive()))


def test_warps_at_one_wait_go_on_apart_only_if_they_must():
    wait = "and.b32 %r1, tid, 32; shr.u32 %r1, %r1, 2; mov.u32 %r2, barriers; add.u32 %r1, %r1, %r2;" + spin("%r1", 0)
    run(by(3, arrive()), by("01", wait), by(0, arrive(SECOND)))
    # In lockstep, the first warp reads what the second has just stored.
    exchange = wait + "st.volatile.shared.u32 [tile], tid; ld.volatile.shared.u32 %r0, [tile]"
    assert (run(by(2, arrive()), by("01", exchange), by(3, arrive(SECOND)))[:2] == 63).all()


def test_a_wait_outlasts_a_spin_on_a_flag():
    poll = "POLL: ld.volatile.shared.u32 %r1, [tile]; setp.ne.u32 %p1, %r1, 1; @%p1 bra POLL;"
    waiters = by(0, spin(FIRST, 0)), by(1, poll + arrive())
    run(*waiters, by(2, "st.volatile.shared.u32 [tile], 1"))
    assert_fails("endless loop: it waits for memory", *waiters)


def test_arrivals_release_and_waits_acquire():
    read = by(0, spin(FIRST, 0) + READ)
    run(read, by(1, WRITE + arrive()))
    assert_fails("race", read, by(1, arrive() + WRITE))
    assert_fails("race", by(1, WRITE + arrive()), by(0, spin(SECOND, 1) + READ))
    assert_fails("race", by(1, WRITE + arrive()), by(0, spin(FIRST, 1) + READ), count=2)


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        (spin("barriers+16", 1), "the mbarrier at 0x8010 is not initialized"),
        (arrive("barriers+16"), "not initialized"),
        (bulk(barrier="barriers+16"), "not initialized"),
        (arrive("barriers+4"), "misaligned"),
        (spin(FIRST, 2), "expected a parity of 0 or 1"),
        ("mbarrier.try_wait.parity.shared.b64 %p1, [barriers], 1", "expected a branch back to the wait"),
        ("mbarrier.init.shared.b64 [barriers+16], 0", "expected a count of 1 to 1048575, found 0"),
        (expect(1 << 20), "counts at most 1048575 bytes"),
        (bulk(1 << 20), "counts at most 1048575 bytes"),
        (bulk(24), "expected a positive multiple of 16 bytes, found 24"),
        (bulk(to="tile+8"), "misaligned 16-byte access at 0x8"),
        (bulk(source="source+8"), "misaligned"),
        (bulk(to="tile+32736"), "shared access at .* is out of bounds"),
        (bulk(source="source+32736"), "global access at .* is out of bounds"),
        ("cp.async.bulk.prefetch.L2.global [source], 8", "positive multiple of 16"),
        ("cp.async.bulk.prefetch.L2.global [source+4], 16", "misaligned"),
        ("cp.async.bulk.prefetch.L2.global [source+16], 32768", "out of bounds"),
    ],
)
def test_bad_operands(statements, message):
    assert_fails(message, by(0, statements))


def test_a_bulk_copy_of_32_kilobytes():
    read = "mul.lo.u32 %r1, tid, 256; ld.shared.u32 %r0, [%r1+252];"
    found = run(by(3, bulk(32768) + expect(32768)), spin(FIRST, 0), read)
    np.testing.assert_array_equal(found.ravel(), SOURCE[63::64])


def test_each_lane_copies_its_own_bytes():
    copies = f"""mov.u32 %r1, %laneid; mul.lo.u32 %r2, %r1, 512; mad.lo.u32 %r3, %r1, 16, 16; setp.lt.u32 %p0, %r1, 32;
        mad.wide.u32 source, %r1, 1024, source; {expect("%r3")} {bulk("%r3", to="%r2")}"""
    found = run(by(0, copies), spin(FIRST, 0), "mul.lo.u32 %r1, tid, 128; ld.shared.u32 %r0, [%r1];", count=32)
    lane, part = np.divmod(np.arange(128), 4)
    np.testing.assert_array_equal(found.ravel(), np.where(8 * part <= lane, SOURCE[256 * lane + 32 * part], POISON))


@pytest.mark.parametrize(
    "copy",
    [lambda barrier: expect(64, barrier) + bulk(64, barrier), lambda barrier: COPY + arrive_after_copies(barrier)],
    ids=["bulk", "cp.async"],
)
def test_a_copy_is_ordered_by_its_own_barrier_alone(copy):
    fill = by(3, copy(FIRST) + arrive(SECOND))
    assert (run(fill, spin(FIRST, 0), READ) == SOURCE[4]).all()
    assert (run(fill, by(1, spin(FIRST, 0)), "bar.sync 0;", READ) == SOURCE[4]).all()
    message = "no wait at its mbarrier orders this read by warp . and a copy, `@%p0 cp.async"
    assert_fails(message, fill, by(3, READ))
    assert_fails(message, fill, "bar.sync 0;", READ)
    assert_fails(message, fill, by(1, spin(FIRST, 0)), by(2, spin(SECOND, 0) + READ))


def test_a_copy_beyond_the_expected_bytes_belongs_to_the_next_phase():
    fill = by(3, expect(16) + bulk(16) + bulk(16, to="tile+16"))
    assert_fails("no wait at its mbarrier orders this read", fill, spin(FIRST, 0), READ)


def test_a_narrow_copy_holds_poison_until_its_phase_is_seen():
    fill = "@%p0 cp.async.ca.shared.global [tile+16], [source+16], 4;" + arrive_after_copies()
    assert (run(by(0, WRITE + fill + READ))[0] == POISON).all()
    assert (run(by(0, fill), spin(FIRST, 0), READ) == SOURCE[4]).all()


def test_a_bulk_copy_and_a_wgmma_must_follow_a_bulk_copy():
    fill = by(3, expect(64) + bulk())
    for what, later in (("bulk copy", bulk(barrier=SECOND)), ("wgmma", MULTIPLY)):
        run(fill, by(0, spin(FIRST, 0) + later))
        assert_fails(f"no wait at its mbarrier orders this {what}", fill, "bar.sync 0;", by(0, later))


@pytest.mark.parametrize(
    ("ordinary", "asynchronous"),
    [(READ, bulk()), (WRITE, bulk()), (WRITE, MULTIPLY), (COPY + "cp.async.wait_all;", MULTIPLY)],
    ids=["read, copy", "write, copy", "write, wgmma", "cp.async, wgmma"],
)
def test_a_proxy_fence_must_lie_between(ordinary, asynchronous):
    first, then, barrier = by(0, ordinary), by(1, asynchronous), "bar.sync 0;"
    run(first, by(0, PROXY_FENCE), barrier, then)
    run(first, barrier, by(1, "fence.proxy.async.shared::cta"), then)
    unfenced = "no fence.proxy.async orders this .* by warp 1 and a .* by warp 0, `(ld|st|@%p0 cp)"
    assert_fails(unfenced, first, barrier, then)
    assert_fails(unfenced, PROXY_FENCE, first, barrier, then)
    assert_fails(unfenced, first, by(1, PROXY_FENCE), barrier, then)
    assert_fails(unfenced, first, by(0, "fence.proxy.async.global"), barrier, then)
    assert_fails("no barrier orders", first, PROXY_FENCE, then)
    assert_fails("no fence.proxy.async", by(1, ordinary), then)


def test_a_proxy_fence_does_not_cover_a_copy_in_flight():
    assert_fails("race", by(0, COPY + PROXY_FENCE), "bar.sync 0;", by(0, "cp.async.wait_all"), by(1, MULTIPLY))


def test_a_wgmma_reads_until_its_wait():
    run(READ, MULTIPLY, READ)
    for write in (WRITE, bulk()):
        run(by(0, MULTIPLY + FINISH), "bar.sync 0;", by(1, write))
        message = "no wgmma.wait_group .* and a wgmma by warp 0"
        assert_fails(message, by(0, MULTIPLY), "bar.sync 0;", by(0, FINISH), by(1, write))
        assert_fails(message, by(0, MULTIPLY + MULTIPLY + FINISH.replace("0", "1") + write))
