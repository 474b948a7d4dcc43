"""The layouts of `wgmma`, on Hopper and on the emulator alike.

To record Hopper's results, run this file's tests on one with QDEQUANT_RECORD=1, in one process.
"""

import hashlib
import json
import os

import numpy as np
import pytest

from qdequant.device import Geometry
from qdequant.device.driver import HOPPER
from qdequant.structs import Struct, pointer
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
from tests.support import ON_GPU, ROOT, poisoned, to_device, to_host

RECORDED = ROOT / "tests" / "data" / "wgmma.json"
PARAMETERS = Struct("Product", out=pointer(), a=pointer(), b=pointer(), start=np.uint64)
ROWS = 128  # two warpgroups
SPARE_ROWS = 8  # of B, so that it can start a pattern later


def kernel(width):
    """Twice the product: the first wgmma ignores what the accumulators hold, and the second adds to them."""
    size = 128 * (width + SPARE_ROWS)
    return f"""{HEADER} .extern .shared .align 1024 .b8 tile[];
    .visible .entry product(.param .u64 out_, .param .u64 a_, .param .u64 b_, .param .u64 start_) {{
        .reg .pred %p<4>; .reg .f32 %d<{width // 2}>; .reg .b32 %a<4>, tid, base, start;
        .reg .b64 out, a, b, descriptor;
        ld.param.u64 out, [out_]; ld.param.u64 a, [a_]; ld.param.u64 b, [b_]; ld.param.u32 start, [start_];
        mov.u32 tid, %tid.x; mov.u32 base, tile; setp.eq.u32 %p0, tid, 0; setp.gt.u32 %p1, tid, 1024;
        @%p0 mbarrier.init.shared.b64 [base+{size}], 1;
        fence.mbarrier_init.release.cluster; fence.proxy.async; bar.sync 0;
        @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [base+{size}], {size};
        @%p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [base], [b], {size}, [base+{size}];
        mad.wide.u32 a, tid, 16, a; ld.global.v4.b32 {vector("a", 4)}, [a];
        {"".join(f"mov.f32 %d{i}, 7.0;" for i in range(width // 2))}
        add.u32 start, start, base; shr.u32 start, start, 4;
        cvt.u64.u32 descriptor, start; or.b64 descriptor, descriptor, {SWIZZLED};
        {spin(f"base+{size}", 0)}
        bar.warp.sync -1; wgmma.fence.sync.aligned;
        {wgmma(width, accumulates="%p1")} {wgmma(width)}
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
        {store_accumulators(width, "tid")}
        ret;
    }}"""


@pytest.mark.emulator
def test_the_kernel_assembles(tmp_path):
    assemble(kernel(24), "sm_90a", tmp_path)


def test_products_are_numpys_and_hoppers(backend):
    properties = backend.driver.properties()
    if ON_GPU and properties.compute_capability != HOPPER:
        pytest.skip("needs Hopper")
    hashes = {}
    for width in (8, 24, 128, 256):
        a, b = small_integers(width, ROWS, 16), small_integers(width + 1, width + SPARE_ROWS, 64)
        product = backend.driver.load_ptx(kernel(width)).entry("product", PARAMETERS)
        for start in (0, 32, 64, 96, 1024 + 32):
            out = poisoned((2 * ROWS, width // 2), np.float32)
            arguments = {"out": out, "a": to_device(to_fragments(a)), "b": to_device(swizzle(b)), "start": start}
            product.launch(Geometry((1, 1, 1), (2 * ROWS, 1, 1), b.nbytes + 8), arguments)
            found, (row, column) = to_host(out), divmod(start // 2, 64)
            factor = b[row : row + width, column : column + 16].astype(np.float64)
            np.testing.assert_array_equal(found, to_fragments(2 * a @ factor.T))
            hashes[f"N {width}, start {start}"] = hashlib.sha256(found.astype(np.int32)).hexdigest()
    if ON_GPU and os.environ.get("QDEQUANT_RECORD"):
        RECORDED.write_text(json.dumps({"device": properties.name, "sha256": hashes}, indent=1) + "\n")
    assert hashes == json.loads(RECORDED.read_text())["sha256"]
