"""Branches of a graph."""

import numpy as np
import pytest

from qdequant.device import HOPPER, Geometry
from qdequant.structs import Struct, pointer
from tests.support import to_host

pytestmark = pytest.mark.gpu

PARAMETERS = Struct("Parameters", source=pointer("volatile int"), target=pointer("volatile int"), delay=np.int32)
SOURCE = """
extern "C" __global__ void add_one(const Parameters given) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
    for (const long long start = clock64(); clock64() - start < given.delay;) {}
    *given.target = *given.source + 1;
}
"""


@pytest.mark.parametrize("may_be_dependent", [False, True])
def test_a_branch_follows_what_is_ahead_and_runs_beside_the_rest_until_it_is_joined(may_be_dependent, backend):
    driver, cells = backend.driver, backend.memory.upload(np.int32([10, 20, 30, 40, 50]))
    kernel = driver.load_cuda(PARAMETERS.declaration + SOURCE).entry("add_one", PARAMETERS)
    is_dependent = may_be_dependent and driver.properties().compute_capability >= HOPPER

    def add_one(source, target, delay=0):
        geometry = Geometry((1, 1, 1), (1, 1, 1), dependent=is_dependent)
        kernel.launch(geometry, {"source": cells[source:], "target": cells[target:], "delay": delay})

    def work():
        add_one(0, 1, delay=10**7)
        join = driver.aside(lambda: (add_one(1, 0), add_one(0, 2, delay=10**8)))
        add_one(2, 3)
        join()
        add_one(2, 4)

    driver.recorder().record(work)()
    assert to_host(cells).tolist() == [12, 11, 13, 31, 14]
