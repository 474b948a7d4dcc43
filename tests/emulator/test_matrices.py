"""The fragment layouts are spelled out element by element, as the PTX manual gives them."""

import numpy as np
import pytest

from qdequant.emulator import EmulatorError
from tests.emulator.exact import DTYPES
from tests.emulator.harness import poisoned, ptx_module, run_per_thread

pytestmark = pytest.mark.emulator

WARPS = 3
ELEMENTS = DTYPES | {"tf32": np.float32, "s8": np.int8, "u8": np.uint8, "s32": np.int32}
GROUP, THREAD = np.divmod(np.arange(32), 4)

# By element size: the (row, column) of element i of each lane's fragment.
A_LAYOUTS = {
    4: lambda i: (GROUP + 8 * (i in (1, 3)), THREAD + 4 * (i >= 2)),
    2: lambda i: (GROUP + 8 * (i in (2, 3, 6, 7)), 2 * THREAD + (i & 1) + 8 * (i >= 4)),
    1: lambda i: (GROUP + 8 * (4 <= i < 8 or i >= 12), 4 * THREAD + (i & 3) + 16 * (i >= 8)),
}
B_LAYOUTS = {
    4: lambda i: (THREAD + 4 * i, GROUP),
    2: lambda i: (2 * THREAD + (i & 1) + 8 * (i >= 2), GROUP),
    1: lambda i: (4 * THREAD + (i & 3) + 16 * (i >= 4), GROUP),
}


def c_layout(i):
    return GROUP + 8 * (i >= 2), 2 * THREAD + (i & 1)


def fragments(matrices, layout):
    """(threads, registers)"""
    elements = [matrices[:, *layout(i)].ravel() for i in range(matrices[0].size // 32)]
    return np.stack(elements, axis=1).view(np.uint32)


def run_on_fragments(statement, result_words, *inputs, declarations=""):
    """The statement's {0} is the result, and {1} onwards are the inputs."""
    arrays = [poisoned((len(inputs[0]), result_words), np.uint32), *inputs]
    names = "dabc"[: len(arrays)]
    setup, vectors, accesses = "", [], []
    for name, array in zip(names, arrays, strict=True):
        words = array.shape[1]
        setup += f".reg .b32 {name}_<{words}>; mad.wide.u32 {name}, tid, {4 * words}, {name};"
        vectors.append("{" + ", ".join(f"{name}_{i}" for i in range(words)) + "}")
        accesses.append("global.b32" if words == 1 else f"global.v{words}.b32")
    loads = "".join(f"ld.{accesses[i]} {vectors[i]}, [{names[i]}];" for i in range(1, len(arrays)))
    body = f"{setup} {loads} {statement.format(*vectors)}; st.{accesses[0]} [d], {vectors[0]};"
    ptx_module(body, names, declarations).launch("test", (1,), (len(inputs[0]),), arrays)
    return arrays[0]


def multiply(types, a, b, c):
    inputs = fragments(a, A_LAYOUTS[a.itemsize]), fragments(b, B_LAYOUTS[b.itemsize]), fragments(c, c_layout)
    statement = f"mma.sync.aligned.m16n8k{a.shape[2]}.row.col.{types} {{0}}, {{1}}, {{2}}, {{3}}"
    return run_on_fragments(statement, c.itemsize, *inputs)


@pytest.mark.parametrize(
    ("depth", "types"),
    [
        *((depth, types) for depth in (8, 16) for types in ("f32.f16.f16.f32", "f16.f16.f16.f16", "f32.bf16.bf16.f32")),
        *((depth, "f32.tf32.tf32.f32") for depth in (4, 8)),
        *((depth, types) for depth in (16, 32) for types in ("s32.s8.s8.s32", "s32.u8.s8.s32", "s32.s8.u8.s32")),
    ],
)
def test_mma(depth, types):
    rng = np.random.default_rng(0)
    a, b, c = (
        rng.integers(-9, 10, (WARPS, *shape)).astype(ELEMENTS[name])
        for shape, name in zip([(16, depth), (depth, 8), (16, 8)], types.split(".")[1:], strict=True)
    )
    expected = (a.astype(np.int64) @ b.astype(np.int64) + c).astype(c.dtype)
    np.testing.assert_array_equal(multiply(types, a, b, c), fragments(expected, c_layout))


def test_tf32_ignores_the_low_13_bits():
    a, b = (np.full((1, rows, 8), 1 + 2**-10 - 2**-23, np.float32) for rows in (16, 8))
    assert (multiply("f32.tf32.tf32.f32", a, b, np.zeros_like(a)).view(np.float32) == 8).all()


def test_mma_needs_the_whole_warp():
    with pytest.raises(EmulatorError, match=r"thread \(32, 0, 0\).*all 32 lanes"):
        run_per_thread("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%r0,%r1}, {tid,tid}, {tid}, {tid,tid};", 48)


@pytest.mark.parametrize("transpose", ["", ".trans"])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_ldmatrix(count, transpose):
    rng = np.random.default_rng(0)
    rows = rng.integers(0, 2**16, (32 * WARPS, 8), np.uint16)
    chosen = rng.permutation(len(rows)).astype(np.uint32).reshape(WARPS, 32)
    chosen[:, 8 * count :] = 10**6  # These lanes name no row.
    statement = f"""
        mov.u32 %r0, tile; mad.lo.u32 %r1, tid, 16, %r0; st.shared.v4.b32 [%r1], {{1}}; bar.sync 0;
        mad.lo.u32 %r1, b_0, 16, %r0; ldmatrix.sync.aligned.m8n8.x{count}{transpose}.shared.b16 {{0}}, [%r1]"""
    declarations = f".shared .align 16 .b8 tile[{rows.nbytes}];"
    found = run_on_fragments(statement, count, rows.view(np.uint32), chosen.reshape(-1, 1), declarations=declarations)
    for index in range(count):
        matrices = rows[chosen[:, 8 * index : 8 * index + 8]]
        np.testing.assert_array_equal(found[:, [index]], fragments(matrices.mT if transpose else matrices, c_layout))


def test_movmatrix():
    matrices = np.random.default_rng(0).integers(0, 2**16, (WARPS, 8, 8), np.uint16)
    found = run_on_fragments("movmatrix.sync.aligned.m8n8.trans.b16 d_0, a_0", 1, fragments(matrices, c_layout))
    np.testing.assert_array_equal(found, fragments(matrices.mT, c_layout))
