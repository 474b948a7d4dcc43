"""Wraps a few lines of PTX or CUDA C++ in a kernel."""

import numpy as np
from cuda.pathfinder import find_nvidia_header_directory

from qdequant import emulator
from qdequant.device import AMPERE
from qdequant.device.compiler import compile_to_ptx
from tests.support import POISON

HEADER = ".version 7.5\n.target sm_80\n.address_size 64\n"
UNIFORM_SAMPLES = 6


class Module(emulator.Module):
    def launch(self, name, grid, block, args, shared_bytes=0):
        """An array goes by its address, a NumPy scalar as it is, and a Python number as 64 bits."""
        arrays = {f"argument {i}": argument for i, argument in enumerate(args) if isinstance(argument, np.ndarray)}
        parameters = b""
        for argument in args:
            scalar = np.asarray(argument.ctypes.data if isinstance(argument, np.ndarray) else argument)
            parameters += bytes(-len(parameters) % scalar.dtype.alignment) + scalar.tobytes()
        super().launch(name, grid, block, parameters, arrays, shared_bytes)


def poisoned(shape, dtype):
    array = np.empty(shape, dtype)
    array.view(np.uint8).fill(POISON)
    return array


def cuda_module(source):
    headers = f"-I{find_nvidia_header_directory('cudart')}"
    return Module(compile_to_ptx('#define KERNEL extern "C" __global__ void\n' + source, AMPERE, headers))


def ptx_module(body, pointers=("out",), declarations="", directives=""):
    """Kernel `test`, with each pointer in the register of its name and the thread's x index in `tid`."""
    parameters = ", ".join(f".param .u64 {name}_parameter" for name in pointers)
    loads = "".join(f".reg .b64 {name}; ld.param.u64 {name}, [{name}_parameter];\n" for name in pointers)
    return Module(f"""{HEADER}{declarations}
        .visible .entry test({parameters}) {directives} {{
            .reg .pred %p<4>; .reg .b16 %h<4>; .reg .b32 %r<16>, tid; .reg .b64 %rd<4>;
            mov.u32 tid, %tid.x;
            {loads}{body}
        }}""")


def by(warps, statements):
    """Statements that only some warps execute, named by their digits. `own_bit` must hold 1 << %warpid."""
    mask = sum(1 << int(warp) for warp in str(warps))
    end = "" if statements.rstrip().endswith((";", "}")) else ";"
    return f"{{ and.b32 %r9, own_bit, {mask}; setp.eq.u32 %p3, %r9, 0; @%p3 bra SKIP; {statements}{end} SKIP: }}"


def run_per_thread(body, threads=32, declarations=""):
    """What each thread of one block leaves in %r0."""
    out = poisoned(threads, np.uint32)
    module = ptx_module(f"{body} mad.wide.u32 out, tid, 4, out; st.global.u32 [out], %r0;", declarations=declarations)
    module.launch("test", (1,), (threads,), (out,))
    return out


def evaluate(statements, result_dtype, *inputs):
    """The register `d` after `statements`, with `a`, `b`, `c` and `e` from the inputs, element by element.

    Launches of one thread, in which every register is uniform, must give the same bits.
    """
    names = "abce"[: len(inputs)]
    out = poisoned(len(inputs[0]), result_dtype)
    body = f".reg .b{8 * out.itemsize} d; mov.u32 %r0, %ctaid.x;"
    for name, array in zip(names, inputs, strict=True):
        body += f"""
            .reg .b{8 * array.itemsize} {name}; mad.wide.u32 %rd0, %r0, {array.itemsize}, {name}_pointer;
            ld.global.b{8 * array.itemsize} {name}, [%rd0];"""
    body += f"mad.wide.u32 out, %r0, {out.itemsize}, out; {statements}; st.global.b{8 * out.itemsize} [out], d;"
    module = ptx_module(body, ["out", *(f"{name}_pointer" for name in names)])
    inputs = [np.ascontiguousarray(array) for array in inputs]
    module.launch("test", (len(out),), (1,), (out, *inputs))

    for index in np.linspace(0, len(out) - 1, UNIFORM_SAMPLES, dtype=int):
        alone = poisoned(1, result_dtype)
        module.launch("test", (1,), (1,), (alone, *(array[index:] for array in inputs)))
        assert alone.tobytes() == out[index].tobytes()
    return out


def random_integers(dtype, seed, count=400):
    """Of all magnitudes and both signs, and one in four from the edges of the range."""
    rng = np.random.default_rng(seed)
    limits = np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, count, dtype, endpoint=True)
    values >>= (rng.integers(0, limits.bits, count) * rng.integers(0, 2, count)).astype(dtype)
    edges = np.array([0, 1, limits.min, limits.max, limits.max // 2 + 1, -1 if limits.min else 2], dtype)
    return np.where(rng.random(count) < 0.25, rng.choice(edges, count), values)


def assert_exact(statements, result_dtype, oracle, *inputs):
    """The oracle works on Python's integers, and its result is wrapped to the register's width."""
    size = np.dtype(result_dtype).itemsize
    expected = [int(oracle(*row)) % 256**size for row in zip(*(array.tolist() for array in inputs), strict=True)]
    assert evaluate(statements, f"u{size}", *inputs).tolist() == expected
