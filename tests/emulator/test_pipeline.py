"""A ring of stages, which one warp fills and the others multiply, and the ways to get it wrong."""

import numpy as np
import pytest

from qdequant.emulator import EmulatorError, scheduler
from tests.emulator.harness import Module, poisoned
from tests.emulator.hopper import (
    HEADER,
    SWIZZLED,
    small_integers,
    spin,
    store_accumulators,
    swizzle,
    to_fragments,
    vector,
    wgmma,
)
from tests.ptxas import assemble

pytestmark = pytest.mark.emulator

STAGES = 3
FULL, EMPTY = "barrier", "barrier+8"
NEXT_STAGE = f"""
    add.u32 stage, stage, 1; setp.eq.u32 %p1, stage, {STAGES}; @%p1 mov.u32 stage, 0; @%p1 xor.b32 parity, parity, 1;
    add.u32 step, step, 1; setp.lt.u32 %p1, step, steps;"""


def stage_bytes(width, warps):
    return 128 * width + 1024 * warps


def ring(width, warps):
    """Each step has a tile of B by bulk copy, of which it uses half, and two fragments of A by `cp.async`.

    Block `i` takes `steps[i]` steps, an even number. A group stays in flight, so A has two sets of registers.
    """
    tile, size = 128 * width, stage_bytes(width, warps)
    locate = f"mad.lo.u32 at, stage, {size}, base; mad.lo.u32 barrier, stage, 16, barriers;"
    copies = "".join(
        f"cp.async.cg.shared.global.L2::256B [%r0+{tile + at}], [a+{at}], 16;" for at in range(0, 1024 * warps, 512)
    )

    def consume(first_a):
        return f"""{locate} {spin(FULL, "parity")}
        mad.lo.u32 %r0, tid, 32, at;
        ld.shared.v4.b32 {vector("a", 4, first_a)}, [%r0+{tile}];
        ld.shared.v4.b32 {vector("a", 4, first_a + 4)}, [%r0+{tile + 16}];
        shr.u32 %r0, at, 4; cvt.u64.u32 descriptor, %r0; or.b64 descriptor, descriptor, {SWIZZLED};
        add.u64 second, descriptor, 2; setp.ne.u32 %p2, step, 0;
        wgmma.fence.sync.aligned;
        {wgmma(width, first_a, accumulates="%p2")} {wgmma(width, first_a + 4, "second")}
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;
        bar.warp.sync -1; and.pred %p2, %p2, %p0; @%p2 mbarrier.arrive.shared.b64 _, [previous+8];
        mov.u32 previous, barrier; {NEXT_STAGE}"""

    return f"""{HEADER} .extern .shared .align 1024 .b8 ring[];
    .visible .entry test(.param .u64 out_, .param .u64 a_, .param .u64 b_, .param .u64 steps_) .maxnreg 200 {{
        .reg .pred %p<4>; .reg .f32 %d<{width // 2}>; .reg .b64 out, a, b, %rd0, descriptor, second;
        .reg .b32 %r0, %a<16>, tid, block, lane, base, barriers, barrier, previous, at, stage, parity, step, steps;
        ld.param.u64 out, [out_]; ld.param.u64 a, [a_]; ld.param.u64 b, [b_]; ld.param.u64 %rd0, [steps_];
        mov.u32 tid, %tid.x; mov.u32 block, %ctaid.x; mov.u32 lane, %laneid; setp.eq.u32 %p0, lane, 0;
        mov.u32 base, ring; add.u32 barriers, base, {STAGES * size};
        mov.u32 stage, 0; mov.u32 step, 0; mov.u32 parity, 0;
        setp.lt.u32 %p1, tid, {STAGES}; mad.lo.u32 barrier, tid, 16, barriers;
        @%p1 mbarrier.init.shared.b64 [{FULL}], 33; @%p1 mbarrier.init.shared.b64 [{EMPTY}], {warps};
        fence.mbarrier_init.release.cluster; bar.sync 0;
        griddepcontrol.launch_dependents; prefetch.global.L2 [a]; griddepcontrol.wait;
        mad.wide.u32 %rd0, block, 4, %rd0; ld.global.u32 steps, [%rd0];
        setp.lt.u32 %p1, tid, {32 * warps}; @%p1 bra CONSUME;
        mov.u32 parity, 1; mad.wide.u32 a, lane, 16, a;
    PRODUCE:
        {locate} {spin(EMPTY, "parity")}
        @%p0 cp.async.bulk.prefetch.L2.global [b], {tile};
        @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [{FULL}], {tile};
        @%p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [at], [b], {tile}, [{FULL}];
        mad.lo.u32 %r0, lane, 16, at; {copies}
        cp.async.mbarrier.arrive.noinc.shared.b64 [{FULL}];
        add.u64 a, a, {1024 * warps}; add.u64 b, b, {tile}; {NEXT_STAGE} @%p1 bra PRODUCE;
        cp.async.wait_all; ret;
    CONSUME:
        {consume(0)} {consume(8)} /* between steps */ @%p1 bra CONSUME;
        wgmma.wait_group.sync.aligned 0;
        mad.lo.u32 %r0, block, {32 * warps}, tid; {store_accumulators(width, "%r0")}
    }}"""


def run(text, width=16, warps=8, steps=(8, 8)):
    """The accumulators, and each step's product in their order."""
    a, b = small_integers(1, max(steps), 16 * warps, 32), small_integers(2, max(steps), width, 64)
    out = poisoned((len(steps), 32 * warps, width // 2), np.float32)
    arguments = out, to_fragments(a), swizzle(b), np.uint32(steps)
    shared_bytes = STAGES * (stage_bytes(width, warps) + 16)
    Module(text).launch("test", (len(steps),), (32 * warps + 32,), arguments, shared_bytes)
    return out, to_fragments(a.astype(np.float64) @ b[..., :32].astype(np.float64).mT)


def test_the_ring_assembles(tmp_path):
    assemble(ring(16, 8), "sm_90a", tmp_path)


@pytest.mark.parametrize(("width", "warps", "steps"), [(8, 4, (2, 270)), (40, 8, (10, 4, 8)), (256, 16, (8, 6))])
def test_the_ring_multiplies(width, warps, steps):
    out, products = run(ring(width, warps), width, warps, steps)
    np.testing.assert_array_equal(out, [products[:count].sum(axis=0) for count in steps])


def test_consumers_stay_in_lockstep(monkeypatch):
    sizes, execute = [], scheduler.ThreadScheduler._execute

    def record(self, block, threads):
        sizes.extend(len(threads) for operation in block.operations if "mma_async" in operation.text)
        execute(self, block, threads)

    monkeypatch.setattr(scheduler.ThreadScheduler, "_execute", record)
    run(ring(16, 8))
    assert sizes == [2 * 256] * 16


def test_one_warp_may_wait_early_and_rescale():
    halve = "".join(f"mul.rn.f32 %d{i}, %d{i}, 0.5;" for i in range(8))
    rescale = f"""shr.u32 %r0, tid, 5; setp.ne.u32 %p2, %r0, 5; setp.ne.or.u32 %p2, step, 4, %p2; @%p2 bra KEEP;
        wgmma.wait_group.sync.aligned 0; {halve} KEEP:"""
    out, products = run(ring(16, 8).replace("/* between steps */", rescale))
    products[:4, 5 * 32 : 6 * 32] /= 2
    np.testing.assert_array_equal(out, [products.sum(axis=0)] * 2)


MISTAKES = {
    "stage freed with its wgmma in flight": (
        "and.pred %p2, %p2, %p0;",
        "mov.pred %p2, %p0; mov.u32 previous, barrier;",
        "bulk copy by warp 8 and a wgmma by warp 0",
    ),
    "stage refilled without a wait": (spin(EMPTY, "parity"), "", "more arrivals than the 33"),
    "stage read without a wait": (spin(FULL, "parity"), "", "race at shared address"),
    "bytes not expected": ("expect_tx.shared.b64 _, [barrier], 2048", "shared.b64 _, [barrier]", "deadlock"),
    "an arrival short": (f"[{EMPTY}], 8", f"[{EMPTY}], 9", "deadlock"),
    "every lane arrives": ("and.pred %p2, %p2, %p0;", "", "more arrivals than the 8"),
    "no barrier after init": ("bar.sync 0;", "", "race at shared address .*mbarrier.init"),
    "A overwritten": ("wait_group.sync.aligned 1", "wait_group.sync.aligned 2", "ld.shared.*writes a register of a"),
    "no commit": ("wgmma.commit_group.sync.aligned;", "", "writes a register of a wgmma"),
    "accumulator overwritten": ("/* between steps */", "mov.f32 %d3, 0.0;", "mov.f32.*writes a register of a wgmma"),
    "result read early": ("wgmma.wait_group.sync.aligned 0;", "", "st.global.*reads the result of a wgmma"),
    "result multiplied early": ("{%a4, %a5, %a6, %a7}, second", "{%d0, %a5, %a6, %a7}, second", "reads the result"),
    "no fence": ("wgmma.fence.sync.aligned;", "", "no wgmma.fence"),
    "write after the fence": ("fence.sync.aligned;", "fence.sync.aligned; @%p0 mov.b32 %a0, 0;", "no wgmma.fence"),
    "store under a wgmma": (
        "bar.warp.sync -1;",
        "add.u32 %r0, at, tid; st.shared.u8 [%r0], 0;",
        "this write by warp 0 and a wgmma",
    ),
    "64-byte swizzle": (str(SWIZZLED), str(SWIZZLED ^ 3 << 62), "expected no swizzle, or K-major with the 128"),
    "other stride": (str(SWIZZLED), str(SWIZZLED + (64 << 32)), "a stride offset of 1024"),
    "start in the second row": ("descriptor, 2;", "descriptor, 8;", "expected B to start .* found 0x80"),
    "start inside a step": ("descriptor, 2;", "descriptor, 1;", "expected B to start .* found 0x10"),
    "start out of bounds": ("descriptor, 2;", "descriptor, 8192;", "out of bounds"),
    "descriptor by lane": ("shr.u32 %r0, at, 4;", "shr.u32 %r0, %r0, 4;", "different descriptors"),
    "transposed": ("1, 1, 0;", "1, 1, 1;", "expected no swizzle, or K-major"),
    "negated": ("1, 1, 0;", "-1, 1, 0;", "neither factor negated"),
    "bfloat16": ("f16.f16", "bf16.bf16", r"expected \.m64nNk16\.f32\.f16\.f16"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistakes_are_errors(mistake):
    right, wrong, message = MISTAKES[mistake]
    assert right in ring(16, 8)
    with pytest.raises(EmulatorError, match=message):
        run(ring(16, 8).replace(right, wrong))


def test_a_warpgroup_must_be_whole():
    with pytest.raises(EmulatorError, match=r"thread \(128, 0, 0\).*the block ends before this warpgroup"):
        run(ring(16, 5), warps=5)
