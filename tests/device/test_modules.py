"""Loading, unloading and launching on a GPU."""

import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import qdequant
from qdequant.device import Geometry
from qdequant.device.driver import HOPPER
from qdequant.ops.dequantize.kernel import GENERAL_KERNEL, PTX
from qdequant.structs import Struct, pointer
from tests.support import poisoned, pretending, to_host

pytestmark = pytest.mark.gpu

OUT = Struct("Out", out=pointer("float"))
SOURCE = """__constant__ float bank[4];
extern "C" __global__ void read(float* out) { *out = bank[0]; }"""
ATTRIBUTES = """
extern "C" __global__ void rank_in_cluster(float* out) {
    unsigned rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    out[blockIdx.x] = rank;
}
extern "C" __global__ void await_next(volatile float* out) {
    asm volatile("griddepcontrol.launch_dependents;");
    for (auto start = clock64(); out[0] != 1 && clock64() - start < 400000000;) {}
    out[1] = out[0] == 1 ? 10 : 20;
}
extern "C" __global__ void signal_and_wait(volatile float* out) {
    out[0] = 1;
    asm volatile("griddepcontrol.wait;" ::: "memory");
    out[2] = out[1];
}"""
ONE_THREAD = Geometry((1, 1, 1), (1, 1, 1))


def never_compiled():
    return f"{SOURCE} // {uuid.uuid4()}"


def count_banks(modules):
    return len({module.address_of("bank") for module in modules})


def test_sources_that_give_the_same_code(backend):
    assert count_banks([backend.driver.load_cuda(never_compiled()) for _ in range(2)]) == 2


def test_threads_that_compile_the_same_source(backend):
    with ThreadPoolExecutor(4) as threads:
        assert count_banks(list(threads.map(backend.driver.load_cuda, [never_compiled()] * 4))) == 4


def test_modules_and_kernels_are_cupys_and_keep_their_bank_after_clear_memo(backend):
    cupy, dequantizer = backend.xp, backend.driver.load_ptx(PTX["Q4_K"])
    assert isinstance(dequantizer, cupy.RawModule)
    assert dequantizer.get_function(GENERAL_KERNEL).num_regs > 0
    module = backend.driver.load_cuda(SOURCE)
    backend.memory.write_constant([module], "bank", np.float32([7]))
    cupy.clear_memo()
    kernel, out = module.entry("read", OUT), poisoned(2, np.float32)
    assert isinstance(kernel, cupy.RawKernel)
    kernel.launch(ONE_THREAD, {"out": out})
    kernel((1,), (1,), (out[1:],))
    assert to_host(out).tolist() == [7, 7]


def test_a_module_lives_as_long_as_its_kernels(backend):
    module = backend.driver.load_cuda(SOURCE)
    kernel, alive = module.entry("read", OUT), weakref.ref(module)
    del module
    assert alive()
    del kernel
    assert not alive()


def test_dropped_modules_are_unloaded(backend):
    source = '__device__ char large[1 << 30]; extern "C" __global__ void touch(int at) { large[at] = 1; }'
    more_than_fit = backend.xp.cuda.Device().mem_info[1] // (1 << 30) + 2
    addresses = [backend.driver.load_cuda(source).address_of("large") for _ in range(more_than_fit)]
    assert len(set(addresses)) < more_than_fit
    backend.driver.load_cuda(SOURCE)


@pytest.fixture
def hopper_kernel(backend):
    if backend.driver.properties().compute_capability < HOPPER:
        pytest.skip("needs Hopper")
    module = backend.driver.load_cuda(ATTRIBUTES)
    return lambda name: module.entry(name, OUT)


def test_clusters(hopper_kernel):
    out = poisoned(8, np.float32)
    hopper_kernel("rank_in_cluster").launch(Geometry((8, 1, 1), (1, 1, 1), cluster=(4, 1, 1)), {"out": out})
    assert to_host(out).tolist() == [0, 1, 2, 3] * 2


@pytest.mark.parametrize(("dependent", "seen"), [(True, 10), (False, 20)])
def test_a_dependent_launch_starts_early_and_can_wait(hopper_kernel, backend, dependent, seen):
    first, second = hopper_kernel("await_next"), hopper_kernel("signal_and_wait")
    with backend.xp.cuda.Stream(non_blocking=True):
        second.launch(ONE_THREAD, {"out": poisoned(3, np.float32)})  # a first launch may wait for the GPU
        out = poisoned(3, np.float32)
        first.launch(ONE_THREAD, {"out": out})
        second.launch(ONE_THREAD._replace(dependent=dependent), {"out": out})
        assert to_host(out).tolist() == [1, seen, seen]


@pytest.mark.parametrize("cluster", [None, (1, 1, 1)])
def test_a_refused_launch_raises(hopper_kernel, backend, cluster):
    too_wide = Geometry((1, 1, 1), (2048, 1, 1), cluster=cluster)
    with pytest.raises(backend.xp.cuda.driver.CUDADriverError, match="INVALID"):
        hopper_kernel("rank_in_cluster").launch(too_wide, {"out": poisoned(1, np.float32)})


@pretending(name="GTX 980", compute_capability=52)
def test_a_gpu_before_pascal_is_refused():
    with pytest.raises(qdequant.NoDeviceError, match=r"6\.0 \(Pascal\) or later, found 5\.2 \(GTX 980\)"):
        qdequant.dequantize(bytes(4), "F32")
