import numpy as np
import pytest

from qdequant import emulator
from tests.emulator.harness import cuda_module, poisoned

pytestmark = pytest.mark.emulator

STRUCTS = """
    struct Rows { const float* data; long long stride; short offsets[3]; bool is_negated; };
    struct Params {
        signed char small;
        Rows rows[2];
        float2 pair;
        int4 quad;
        double real;
        unsigned table[5];
        float scale;
        double* out;
    };"""
ROWS = np.dtype([("data", "u8"), ("stride", "i8"), ("offsets", "i2", 3), ("is_negated", "?")], align=True)
PARAMS = np.dtype(
    {
        "names": ["small", "rows", "pair", "quad", "real", "table", "scale", "out"],
        "formats": ["i1", (ROWS, 2), ("f4", 2), ("i4", 4), "f8", ("u4", 5), "f4", "u8"],
        "offsets": [0, 8, 56, 64, 80, 88, 108, 112],
        "itemsize": 128,
    }
)


@pytest.mark.parametrize("qualifier", ["const", "const __grid_constant__"])
@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        (
            """const float2 pair = p.pair; const int4 quad = p.quad;
            const double all[] = {double(p.small), pair.x * pair.y, double(quad.x + quad.y * quad.z - quad.w),
                                  p.real * p.scale, p.rows[1].data[p.rows[1].stride + p.rows[0].offsets[2]]};
            result = all[i];""",
            [-3, -3, -(2**20) + 2, 0.1 * 0.5, 107],
        ),
        (
            """const Rows& rows = p.rows[i % 2];
            result = rows.data[rows.stride + rows.offsets[i % 3]] * (rows.is_negated ? -1 : 1) + p.table[i];""",
            [1003, 2000 - 110, 3001, 4000 - 104, 5004],
        ),
        (
            """const unsigned* volatile escaped = p.table;
            result = escaped[4 - i];""",
            [5000, 4000, 3000, 2000, 1000],
        ),
    ],
    ids=["fields", "indexed", "generic address"],
)
def test_one_struct_by_value(qualifier, statements, expected):
    module = cuda_module(f"""{STRUCTS}
        KERNEL test({qualifier} Params p) {{
            const int i = threadIdx.x;
            double result;
            {statements}
            p.out[i] = result;
        }}""")
    arrays = {"first": np.arange(5, dtype="f4"), "second": np.arange(100, 112, dtype="f4"), "out": poisoned(5, "f8")}
    first, second, out = (array.ctypes.data for array in arrays.values())
    rows = [(first, 3, [0, 1, -2], False), (second, 9, [-5, 1, 2], True)]
    table = [1000, 2000, 3000, 4000, 5000]
    params = np.array((-3, rows, [1.5, -2], [7, -1024, 1024, 5], 0.1, table, 0.5, out), PARAMS)
    emulator.Module.launch(module, "test", (1,), (5,), params.tobytes(), arrays)
    assert arrays["out"].tolist() == expected
