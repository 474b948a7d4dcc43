import itertools
import re

import numpy as np
import pytest

from qdequant.emulator import EmulatorError
from tests.emulator.harness import by, ptx_module

pytestmark = pytest.mark.emulator

COPY = "cp.async.ca.shared.global [tile+16], [out], 16"
WAIT = "cp.async.wait_all"
READ = "ld.shared.u32 %r0, [tile+16]"
WRITE = "st.shared.u32 [tile+16], tid"

# Each touches the word at 0x10: the statements, whether they write, and whether they are volatile or atomic.
ACCESSES = {
    "ld": (READ, False, False),
    "generic ld": ("ld.u32 %r0, [tile+16]", False, False),
    "ldmatrix": ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [tile+16]", False, False),
    "volatile ld": ("ld.volatile.shared.u32 %r0, [tile+16]", False, True),
    "st": (WRITE, True, False),
    "generic st": ("st.u32 [tile+16], tid", True, False),
    "cp.async": (f"{COPY}; {WAIT}", True, False),
    "relaxed st": ("st.relaxed.cta.shared.u32 [tile+16], tid", True, True),
    "generic atom": ("atom.add.u32 %r0, [tile+16], 1", True, True),
    "red": ("red.shared.max.u32 [tile+16], tid", True, True),
}


def run(*parts, warps=4, blocks=2):
    module = ptx_module(
        f""".shared .align 16 .b8 tile[4096]; .reg .b32 own_bit; mov.u32 %r9, %warpid; shl.b32 own_bit, 1, %r9;
        {" ".join(parts)}"""
    )
    module.launch("test", (blocks,), (32 * warps,), (np.zeros(4, np.uint32),))


def races(*parts, **shape):
    try:
        run(*parts, **shape)
    except EmulatorError as error:
        if "race at shared address" not in str(error):
            raise
        return True
    return False


@pytest.mark.parametrize(("first", "second"), list(itertools.product(ACCESSES, repeat=2)))
def test_every_pair_of_accesses(first, second):
    (first, first_writes, first_is_strong), (second, second_writes, second_is_strong) = (
        ACCESSES[first],
        ACCESSES[second],
    )
    conflict = (first_writes or second_writes) and not (first_is_strong and second_is_strong)
    assert races(by(2, first), by(1, second)) == conflict
    assert not races(by(2, first), "bar.sync 0;", by(1, second))
    assert not races(by(2, first), by(2, second))


def test_the_error_names_both_instructions_the_address_and_both_warps():
    in_last_block = "mov.u32 %r1, %ctaid.x; setp.ne.u32 %p0, %r1, 2; @%p0 ret;"
    writes = by(3, "st.shared.u8 [tile+39], 0; st.shared.u8 [tile+43], 1; st.shared.u8 [tile+48], 2")
    with pytest.raises(EmulatorError) as caught:
        run(in_last_block, writes, by(1, "ld.shared.u64 %rd0, [tile+40]"), blocks=3)
    assert str(caught.value) == (
        "kernel test: `ld.shared.u64 %rd0, [tile+40]`, thread (32, 0, 0) of block (2, 0, 0): "
        "race at shared address 0x2b: no barrier orders this read by warp 1 and a write by warp 3, "
        "`st.shared.u8 [tile+43], 1`"
    )


def test_the_error_names_a_copy_that_was_issued_before_a_barrier():
    with pytest.raises(EmulatorError, match=f"a write by warp 0, `{re.escape(COPY)}`"):
        run(by(0, COPY), "mov.u32 %r0, 0; bar.sync 0;", by(1, READ))


@pytest.mark.parametrize("warps", [2, 32])
def test_warps_collide_within_one_instruction(warps):
    store = "and.b32 %r1, tid, {}; shl.b32 %r1, %r1, 2; st.shared.u32 [%r1], tid;"
    assert races(store.format(16 * warps - 1), warps=warps)
    assert not races(store.format(32 * warps - 1), warps=warps)


@pytest.mark.parametrize(("read_size", "write_size"), list(itertools.product([1, 2, 8], repeat=2)))
def test_only_accesses_that_share_a_byte_conflict(read_size, write_size):
    read = by(0, f"ld.shared.u{8 * read_size} %rd0, [tile+8]")
    for at in range(0, 24, write_size):
        write = by(1, f"st.shared.u{8 * write_size} [tile+{at}], 0")
        assert races(read, write) == races(write, read) == (8 - write_size < at < 8 + read_size)


def test_a_write_must_follow_every_reader():
    readers = by(0, READ), by(1, READ), by(2, READ)
    assert races(*readers, by(123, "bar.sync 1, 96"), by(3, WRITE))
    assert not races(*readers, by("0123", "bar.sync 1, 128"), by(3, WRITE))


def test_an_access_is_remembered_behind_many_others():
    many = (
        "mov.u32 %r1, 0; AGAIN: st.shared.u32 [tile], 0; add.u32 %r1, %r1, 1; setp.lt.u32 %p0, %r1, 600; @%p0 bra AGAIN"
    )
    assert races(by(0, WRITE), by(1, many), by(2, READ))


def test_named_barriers_order_only_their_participants():
    pairs = "shr.u32 %r1, tid, 6; bar.sync %r1, 64;"
    assert not races(by(0, WRITE), pairs, by(1, READ))
    assert races(by(0, WRITE), pairs, by(2, READ))
    assert races(by(0, WRITE), by(12, "bar.sync 1, 64"), by(1, READ))
    assert races(by(0, WRITE), "bar.warp.sync -1;", by(1, READ))


def test_order_is_transitive_but_only_forwards():
    first, second = by("01", "bar.sync 1, 64"), by(12, "bar.sync 2, 64")
    assert not races(by(0, WRITE), first, second, by(2, READ))
    assert races(by(0, WRITE), second, first, by(2, READ))
    assert races(first, by(0, WRITE), second, by(2, READ))


def test_a_barrier_orders_only_its_own_block():
    barrier = "mov.u32 %r1, %ctaid.x; setp.eq.u32 %p0, %r1, 0; @%p0 bar.sync 0;"
    with pytest.raises(EmulatorError, match=r"block \(1, 0, 0\): race"):
        run(by(0, WRITE), barrier, by(1, READ))


def test_a_reducing_barrier_orders():
    assert not races(by(0, WRITE), "bar.red.popc.u32 %r1, 0, %p0;", by(1, READ))


def test_a_warp_that_has_ended_takes_no_part_in_a_barrier():
    assert races(by(0, f"{WRITE}; ret"), "bar.sync 0;", by(1, READ))
    assert not races(by(0, "ret"), by(2, WRITE), "bar.sync 0;", by(1, READ))


@pytest.mark.parametrize("barrier", ["bar.sync 0;", by("01", "bar.sync 1, 64")], ids=["block", "named"])
def test_a_copy_writes_at_any_time_from_its_issue_to_its_wait(barrier):
    copy, wait, read = by(0, COPY), by(0, WAIT), by(1, READ)
    assert not races(read, barrier, copy, barrier, wait, barrier, read)
    assert races(read, copy, barrier, wait)
    assert races(copy, barrier, read, barrier, wait)
    assert races(copy, barrier, wait, read)
    assert races(copy, "cp.async.commit_group; cp.async.wait_group 1;", barrier, read)


def await_flag(load):
    return f"POLL: {load}; setp.eq.u32 %p0, %r1, 0; @%p0 bra POLL"


@pytest.mark.parametrize(("space", "flag"), [("shared", "[tile]"), ("global", "[out]")])
@pytest.mark.parametrize(
    ("signal", "releases"),
    [
        ("st.release.cta.{}.u32 {}, 1", True),
        ("membar.cta; st.volatile.{}.u32 {}, 1", True),
        ("fence.acq_rel.gpu; red.{}.add.u32 {}, 1", True),
        ("st.volatile.{}.u32 {}, 1; membar.cta", False),
        ("atom.acquire.cta.{}.exch.b32 %r2, {}, 1", False),
    ],
)
@pytest.mark.parametrize(
    ("wait", "acquires"),
    [
        (await_flag("ld.acquire.cta.u32 %r1, {1}"), True),
        (await_flag("atom.acq_rel.gpu.{}.or.b32 %r1, {}, 0"), True),
        (await_flag("ld.volatile.{}.u32 %r1, {}") + "; membar.gl", True),
        ("membar.gl;" + await_flag("ld.relaxed.cta.{}.u32 %r1, {}"), False),
    ],
    ids=["acquire", "atomic", "fence after", "fence before"],
)
def test_a_flag_orders_data_if_it_is_released_and_acquired(space, flag, signal, releases, wait, acquires):
    start = by(0, "st.shared.u32 [tile], 0") + "bar.sync 0;"
    signal, wait = by(2, signal.format(space, flag)), by(1, wait.format(space, flag))
    assert not races(start, wait, signal, blocks=1)
    assert races(start, wait, by(1, READ), by(2, WRITE), signal, blocks=1) != (releases and acquires)
    assert races(start, signal, by(2, WRITE), wait, by(1, READ), blocks=1)


def test_a_flag_passes_on_only_what_came_before_its_own_release():
    release, acquire = by(0, "st.release.cta.u32 [tile], 1"), by(1, "ld.acquire.cta.u32 %r1, [tile]")
    assert not races(by(0, WRITE), release, acquire, by(1, READ))
    assert races(by(0, WRITE), release, by(1, "ld.acquire.cta.u32 %r1, [tile+4]"), by(1, READ))
    assert races(by(0, WRITE), release, by(1, "red.add.u32 [tile], 1; membar.cta"), by(1, READ))
    assert races(by(0, f"membar.cta; {WRITE}; st.volatile.u32 [tile], 1"), acquire, by(1, READ))
    assert races(by(0, COPY), release, by(0, WAIT), acquire, by(1, READ))


def test_a_barrier_does_not_stand_in_for_the_fence_before_a_flag():
    before = by(0, f"{WRITE}; membar.cta"), by("01", "bar.sync 1, 64")
    after = by(1, "st.volatile.u32 [tile], 1"), by(2, f"ld.acquire.cta.u32 %r1, [tile]; {READ}")
    assert races(*before, *after)
    assert not races(*before, by(1, "membar.cta"), *after)


def test_a_counter_passes_on_what_every_warp_released():
    count = "red.release.cta.add.u32 [tile], 1"
    assert not races(by(0, f"{WRITE}; {count}"), by(1, count), by(2, f"ld.acquire.cta.u32 %r1, [tile]; {READ}"))


def test_a_ticket_orders_a_warp_after_those_that_drew_earlier():
    draw = "atom.acq_rel.cta.shared.add.u32 %r1, [tile], 1;"
    assert not races(by(1, WRITE), draw, by(3, READ))
    assert races(by(1, WRITE), draw, by(0, READ))


def test_a_flag_in_global_memory_carries_no_order_from_one_block_s_warps_to_another_s():
    only_in = "mov.u32 %r1, %ctaid.x; setp.eq.u32 %p0, %r1, {}; @%p0 {}"
    release = by(0, only_in.format(0, "st.release.gpu.u32 [out], 1"))
    with pytest.raises(EmulatorError, match=r"block \(1, 0, 0\): race"):
        run(by(0, WRITE), release, by(1, f"ld.acquire.gpu.u32 %r2, [out]; {READ}"))
