"""One description of a struct, against NumPy's packing and the compiler's layout."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from qdequant.device import Geometry
from qdequant.structs import Enumeration, Struct, pointer
from tests.support import poisoned, to_device, to_host

KIND = Enumeration("Kind", ["first", "second"])
INNER = Struct("Inner", small=np.uint8, values=pointer("const float"), half=np.uint16)
OUTER = Struct(
    "Outer", byte=np.uint8, inner=INNER, real=np.float32, wide=np.int64, kind=KIND, out=pointer("float"), none=pointer()
)
KERNEL = """extern "C" __global__ void unpack(const Outer p) {
    p.out[0] = p.byte, p.out[1] = p.inner.small, p.out[2] = p.inner.values[1], p.out[3] = p.inner.half;
    p.out[4] = p.real, p.out[5] = p.wide, p.out[6] = p.kind == SECOND, p.out[7] = p.none ? 1 : 2;
}"""
ONE_THREAD = Geometry((1, 1, 1), (1, 1, 1))


def test_packing_is_numpys():
    fields = {"byte": 1, "inner": (2, 3 << 40, 4), "real": 0.5, "wide": -6, "kind": 1, "out": 7, "none": 8}
    packed = OUTER.pack(**fields, unused=9)
    assert np.frombuffer(packed, OUTER.dtype).tolist() == [tuple(fields.values())]
    assert Struct("Lone", only=np.uint16).pack(only=0x201) == b"\1\2"


def test_a_missing_field_is_named():
    with pytest.raises(KeyError, match="half"):
        INNER.pack(small=1, values=0)


@pytest.fixture
def unpack(backend):
    module = backend.driver.load_cuda("\n".join([KIND.declaration, INNER.declaration, OUTER.declaration, KERNEL]))
    kernel, values = module.entry("unpack", OUTER), to_device(np.float32([0, 3]))

    def launch(byte, out):
        fields = {"byte": byte, "inner": (2, values, 60000), "real": 0.5, "wide": -1 << 40, "kind": 1}
        kernel.launch(ONE_THREAD, {**fields, "out": out, "none": None})

    return launch


def test_a_kernel_sees_every_field(unpack):
    unpack(1, out := poisoned(8, np.float32))
    assert to_host(out).tolist() == [1, 2, 3, 60000, 0.5, -1 << 40, 1, 2]


@pytest.mark.gpu
def test_new_threads_launch_one_kernel_at_once(unpack):
    out = poisoned((4000, 8), np.float32)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(unpack, np.arange(len(out)) % 251, list(out)))
    assert np.array_equal(to_host(out)[:, 0], np.arange(len(out)) % 251)
