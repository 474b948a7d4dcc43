"""What the emulated back end allows once it pretends to be Hopper."""

import numpy as np
import pytest

from qdequant.device import Geometry
from qdequant.emulator import EmulatorError
from qdequant.errors import NoDeviceError
from qdequant.structs import Struct, pointer
from tests.emulator.harness import run_per_thread
from tests.emulator.hopper import HEADER
from tests.ptxas import assemble
from tests.support import ON_GPU, pretending

pytestmark = [pytest.mark.emulator, pytest.mark.skipif(ON_GPU, reason="needs the emulated back end")]

DEPENDENT = Geometry((2, 1, 1), (128, 1, 1), dependent=True)
WAIT = "griddepcontrol.wait;"


def hopper():
    return pretending(compute_capability=90, shared_bytes_per_block=227 * 1024)


def kernel(body):
    return f"""{HEADER} .global .b32 table[4]; .extern .shared .align 1024 .b8 tile[];
    .visible .entry test(.param .u64 data_) .maxnreg 128 {{
        .reg .pred %p0; .reg .b32 %r0, tid; .reg .b64 data; ld.param.u64 data, [data_]; mov.u32 tid, %tid.x; {body}
    }}"""


def launch(backend, body, geometry=DEPENDENT):
    entry = backend.driver.load_ptx(kernel(body)).entry("test", Struct("Data", data=pointer()), geometry.shared_bytes)
    entry.launch(geometry, {"data": np.zeros(4, np.uint32)})


def test_the_limits_are_those_of_the_present_properties(backend):
    large = Geometry((1, 1, 1), (1, 1, 1), 227 * 1024)
    with hopper():
        launch(backend, "ret;", large)
        launch(backend, "ret;")
        with pytest.raises(EmulatorError, match="no clusters"):
            launch(backend, "ret;", DEPENDENT._replace(cluster=(2, 1, 1)))
    with pytest.raises(EmulatorError, match="may use 101376 bytes"):
        launch(backend, "ret;", large)
    with pytest.raises(NoDeviceError, match="Hopper"):
        launch(backend, "ret;")


@pytest.mark.parametrize(
    "access",
    [
        "ld.global.cg.u32 %r0, [data];",
        "ld.u32 %r0, [data];",
        "st.global.cg.u32 [data], tid;",
        "atom.acq_rel.gpu.global.add.u32 %r0, [data], 1;",
        "shl.b32 %r0, tid, 4; cp.async.cg.shared.global [%r0], [data], 16;",
        """setp.eq.u32 %p0, tid, 100; @%p0 mbarrier.init.shared.b64 [tile+16], 1;
        @%p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [data], 16, [tile+16];""",
    ],
    ids=["ld", "generic ld", "st", "atom", "cp.async", "bulk"],
)
def test_each_thread_waits_before_it_touches_an_array(backend, access):
    geometry = DEPENDENT._replace(shared_bytes=2048)
    launch(backend, access, geometry._replace(dependent=False))
    with hopper():
        launch(backend, WAIT + access, geometry)
        with pytest.raises(EmulatorError, match=r"thread \(100, 0, 0\).* before griddepcontrol.wait"):
            launch(backend, f"setp.ne.u32 %p0, tid, 100; @%p0 {WAIT} bar.sync 0; {access}", geometry)


def test_what_needs_no_wait(backend, tmp_path):
    body = """griddepcontrol.launch_dependents; ld.global.u32 %r0, [table];
        prefetch.global.L2 [data+4096]; cp.async.bulk.prefetch.L2.global [data], 16;
        setmaxnreg.dec.sync.aligned.u32 24; setmaxnreg.inc.sync.aligned.u32 128;
        fence.proxy.async.global; fence.proxy.async.shared::cta; redux.sync.max.u32 %r0, %r0, -1;"""
    assemble(kernel(body), "sm_90a", tmp_path)
    with hopper():
        launch(backend, body)


@pytest.mark.parametrize("count", [16, 100, 264])
def test_a_register_limit_is_checked(count):
    with pytest.raises(EmulatorError, match=f"multiple of 8 from 24 to 256, found {count}"):
        run_per_thread(f"setmaxnreg.inc.sync.aligned.u32 {count};")
