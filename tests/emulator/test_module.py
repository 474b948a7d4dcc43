import re

import numpy as np
import pytest

from qdequant.emulator import EmulatorError
from tests.emulator.harness import HEADER, Module, cuda_module, poisoned, ptx_module, run_per_thread

pytestmark = pytest.mark.emulator


def test_every_thread_of_a_grid_of_several_batches_runs_once():
    module = cuda_module("""
        KERNEL test(unsigned* out) {
            const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
            const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
            const int index = block * blockDim.x * blockDim.y * blockDim.z + thread;
            out[index] += index + 1;
        }""")
    out = np.zeros(7 * 9 * 11 * 5 * 3 * 4, np.uint32)
    module.launch("test", (7, 9, 11), (5, 3, 4), (out,))
    np.testing.assert_array_equal(out, np.arange(out.size) + 1)


def test_arguments_of_every_kind():
    module = cuda_module("""
        struct Record { short small; float values[3]; };
        KERNEL test(double* out, long long integer, double real, float single, signed char byte, Record record) {
            out[0] = integer, out[1] = real, out[2] = single, out[3] = byte, out[4] = record.small;
            out[5 + threadIdx.x] = record.values[threadIdx.x];
        }""")
    record = np.array((-6, [7, 8, 9]), np.dtype([("small", "i2"), ("values", "f4", 3)], align=True))[()]
    out = poisoned(8, np.float64)
    module.launch("test", (1,), (3,), (out, -(2**40), 0.1, np.float32(2.5), np.int8(-4), record))
    assert out.tolist() == [-(2**40), 0.1, 2.5, -4, -6, 7, 8, 9]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"args": ()}, "expected 8 bytes of parameters, found 0"),
        ({"args": (np.int32(1),)}, "expected 8 bytes of parameters, found 4"),
        ({"grid": (0,)}, "expected a grid"),
        ({"grid": (1, 65536)}, "expected a grid"),
        ({"grid": (1, 1, 1, 1)}, "expected a grid"),
        ({"block": (1, 1, 65)}, "expected a block"),
        ({"block": (33, 32)}, "at most 1024 threads"),
        ({"shared_bytes": 2**18}, "dynamic shared memory"),
        ({"name": "other"}, "kernel other: no such kernel; the module has test"),
    ],
)
def test_illegal_launches(change, message):
    with pytest.raises(EmulatorError, match=message):
        ptx_module("ret;").launch(**{"name": "test", "grid": (1,), "block": (1,), "args": (0,)} | change)


@pytest.mark.parametrize("directives", [".maxntid 64, 1, 1 .minnctapersm 2", ".reqntid 64"])
def test_launch_bounds(directives):
    module = ptx_module("ret;", directives=directives)
    module.launch("test", (1,), (64,), (0,))
    with pytest.raises(EmulatorError, match="64"):
        module.launch("test", (1,), (65,), (0,))


@pytest.mark.parametrize("space", ["const", "global"])
def test_each_copy_of_a_module_owns_its_variables(space):
    def load():
        body = f"mov.u64 %rd0, table; ld.{space}.v2.b64 {{%rd0, %rd1}}, [%rd0]; st.v2.b64 [out], {{%rd0, %rd1}};"
        return ptx_module(body, declarations=f".{space} .align 16 .b32 table[4] = {{1, 0x20, -3}};")

    def read(module):
        out = poisoned(4, np.int32)
        module.launch("test", (1,), (1,), (out,))
        return out.tolist()

    first, second = load(), load()
    first.write_symbol("table", np.array([8, 0, 9], np.int32)[::2])
    assert read(first) == [8, 9, -3, 0]
    assert read(second) == read(load()) == [1, 32, -3, 0]
    with pytest.raises(EmulatorError, match="do not fit the 16 bytes of table"):
        first.write_symbol("table", np.ones(17, np.uint8))
    with pytest.raises(EmulatorError, match="no variable chair"):
        first.write_symbol("chair", np.zeros(1, np.int32))


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("frobnicate.b32 %r0, tid", "unknown instruction"),
        ("add.sideways.u32 %r0, tid, 1", "unknown modifier .sideways"),
        ("prmt.b32.f4e %r0, tid, tid, 1", "unknown modifier .f4e"),
        ("mul.u32 %r0, tid, 3", "expected one of .lo, .hi, .wide"),
        ("add.u32 %r0, tid", "expected 3 operands, found 2"),
        ("add.u32 %r0, %r16, 1", "%r16 is not declared"),
        ("add.u64 %rd0, tid, 1", "tid has the wrong size for .u64"),
        ("add.f32 %r0, tid, 1", "expected a floating-point literal"),
        ("ld.global.v2.u32 {%r0}, [out]", "expected 2 elements"),
        ("bra NOWHERE", "there is no label NOWHERE"),
    ],
)
def test_malformed_instructions_are_errors_even_if_never_reached(statement, message):
    with pytest.raises(EmulatorError, match=re.escape(f"kernel test: `{statement}`: {message}")):
        run_per_thread(f"ret; {statement};")


def test_comments_and_pragmas_change_nothing():
    assert run_per_thread('mov.u32 %r0, 010; /* { */ .pragma "nounroll"; // ;\n', 1)[0] == 8


def test_an_entry_is_parsed_only_when_it_is_launched():
    module = Module(HEADER + ".entry good() { ret; } .entry bad() { 1 + 1; }")
    module.launch("good", (1,), (1,), ())
    with pytest.raises(EmulatorError, match="cannot parse '1 \\+ 1'"):
        module.launch("bad", (1,), (1,), ())


def test_memory_limits_of_a_module():
    with pytest.raises(EmulatorError, match="constant bank"):
        Module(HEADER + ".const .b8 most[65536]; .const .b8 more[1];")
    with pytest.raises(EmulatorError, match="static shared memory"):
        run_per_thread(".shared .b8 tile[49153];")
