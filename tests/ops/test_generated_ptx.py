"""What every generated module must hold to."""

import itertools
import re

import gguf
import numpy as np
import pytest

import qdequant
from qdequant.device import get_backend
from qdequant.formats import FORMATS, find_format
from qdequant.ops.dequantize.kernel import PTX, write_dividing_module
from qdequant.ops.linear import range_kernel
from qdequant.ops.linear.call import Stored
from qdequant.ops.linear.plan import plan_with_norm
from tests.ops.planning import MACHINES, layout, main_launch, parts_of
from tests.oracle import random_weights
from tests.ptxas import ALL_PLANS, assemble, assert_no_spills, local_bytes
from tests.support import ROOT, planning_anew

BEFORE_AMPERE = ("sm_60", "sm_70", "sm_75")
KNOWN_SPILLS = {("Q5_K", "sm_80", 128): 8, ("Q5_K", "sm_86", 128): 8}
"""A thread's local bytes, by type, GPU and rows. One word waits there while the loop has all 168 registers."""
each_format = pytest.mark.parametrize("format", FORMATS, ids=str)


def test_the_manual_lists_every_type():
    cells = re.findall(r"^\| ([\w, ]+) \| ([\d, ]+) \|", (ROOT / "docs" / "types.md").read_text("utf-8"), re.MULTILINE)
    listed = {pair for names, ids in cells for pair in zip(names.split(", "), map(int, ids.split(", ")), strict=True)}
    assert listed == {(format.name, format.id) for format in FORMATS}


@each_format
def test_ascii_only(format):
    assert PTX[format.name].isascii()


@each_format
def test_no_backward_branch(format):
    for entry in PTX[format.name].split(".entry")[1:]:
        branches = list(re.finditer(r"\bbra\S* (\S+);", entry))
        assert branches
        assert all(entry.index(f"\n{branch[1]}:") > branch.start() for branch in branches)


@each_format
def test_floats_round_explicitly_and_keep_subnormals(format):
    opcodes = set(re.findall(r"^ +(?:@\S+ )?(\w\S*\.f(?:16|32|64)\S*) ", PTX[format.name], re.MULTILINE))
    exact = {"cvt.f32.f16", "neg.f32", "setp.nan.f32"}
    assert opcodes - exact
    assert all(".rn." in opcode and "ftz" not in opcode for opcode in opcodes - exact), opcodes


@each_format
def test_stores_are_guarded(format):
    stores = re.findall(r"^ +(@\S+ )?st\.", PTX[format.name], re.MULTILINE)
    assert stores
    assert all(stores)


@each_format
@planning_anew()
def test_no_shape_is_baked_in(format, monkeypatch):
    backend, loaded = get_backend(), set()
    load = backend.driver.load_ptx
    monkeypatch.setattr(backend.driver, "load_ptx", lambda text: loaded.add(text) or load(text))
    for shape in (11, 256), (2, 13, 512), (17, 250):
        qdequant.dequantize(random_weights(format, shape)[0], format.name, shape=shape)
    assert loaded == {PTX[format.name]}


@pytest.mark.parametrize(
    "format", [f for f in FORMATS if f.code_book is not None and hasattr(gguf.quants, f.name)], ids=str
)
def test_code_book_is_ggufs(format):
    words = re.findall(r"0x\w{8}", PTX[format.name].split(".entry")[0])
    table = np.array([int(word, 16) for word in words], "<u4").view(np.uint8).astype(float)
    quant = getattr(gguf.quants, format.name)
    quant.init_grid()
    codes = getattr(gguf.quants, format.name.replace("4_XS", "4_NL")).kvalues if quant.grid is None else quant.grid
    factor = 8 if format.name.startswith("IQ1") else 1
    assert len(set(table - factor * np.reshape(codes, -1))) == 1


@pytest.mark.emulator
@each_format
def test_dequantize_assembles_without_spills(format, tmp_path):
    architectures = [*BEFORE_AMPERE, *MACHINES]
    if not ALL_PLANS:
        others = [other for other in architectures if other not in ("sm_60", "sm_120")]
        architectures = "sm_60", others[FORMATS.index(format) % len(others)], "sm_120"
    for architecture in architectures:
        assert_no_spills(assemble(PTX[format.name], architecture, tmp_path))


def assert_assembles_well(kernel, machine, folder, known_bytes=0):
    report = assemble(kernel.module_text(), kernel.target.name if kernel.target.has_wgmma else machine, folder)
    assert local_bytes(report) <= known_bytes, report
    assert "Performance Loss" not in report  # as when ptxas makes each `wgmma` wait for the one before


@pytest.mark.emulator
@each_format
def test_linear_assembles_without_spills(format, tmp_path):
    """In the sample, each case goes to one type."""
    cases = list(itertools.product((1, 4, 8, 16, 64, 128, 4096), MACHINES, ((4096, "float16"), (2816, "float32"))))
    for rows, machine, (k, dtype) in cases if ALL_PLANS else cases[FORMATS.index(format) :: len(FORMATS)]:
        (part, *_) = parts_of(MACHINES[machine], layout(format.name, 14336, k), rows, dtype)
        known_bytes = KNOWN_SPILLS.get((format.name, machine, rows), 0)
        assert_assembles_well(main_launch(part.product).kernel, machine, tmp_path, known_bytes)


def kernels_with_every_option(machine):
    stack, matrix = layout("IQ3_S", 8, 768, 2048), layout("Q4_0", 768, 2048)
    gpu, options = MACHINES[machine], {"bias": "bfloat16", "activation": "gelu", "add": "float32"}
    parts = [
        *parts_of(gpu, stack, 1, "bfloat16", picks=2, gate=Stored(stack, 2), **options),
        *parts_of(gpu, stack, 300, "float32", picks=2),
        *plan_with_norm(parts_of(gpu, matrix, 64), epsilon=1e-6),
        *parts_of(gpu, stack, 100, "bfloat16", picks=2, gate=Stored(stack, 2), **options),
        *parts_of(gpu, matrix, 40, gate=Stored(layout("Q8_0", 768, 2048), 0), **options),
        *parts_of(gpu, stack, 8192, "bfloat16", picks=2, gate=Stored(stack, 2), allows_int8=True, **options),
        *plan_with_norm(parts_of(gpu, matrix, 4096, allows_int8=True, add="float32", out="float32"), epsilon=1e-6),
    ]
    return {kernel for part in parts for plan in (part.product, part.combine) if plan for kernel in plan.kernels}


@pytest.mark.emulator
@pytest.mark.parametrize("machine", MACHINES if ALL_PLANS else ["sm_80", "sm_90", "sm_120"])
def test_linear_with_every_option_assembles(machine, tmp_path):
    for kernel in kernels_with_every_option(machine):
        assert_assembles_well(kernel, machine, tmp_path)


@pytest.mark.parametrize("machine", MACHINES)
def test_the_options_take_every_kind_of_kernel(machine):
    sources = [path.read_text("utf-8") for path in (ROOT / "qdequant" / "ops" / "linear").rglob("*.py")]
    kinds = {name for source in sources for name in re.findall(r"^class (\w+Kernel)\(", source, re.MULTILINE)}
    assert {type(kernel).__name__ for kernel in kernels_with_every_option(machine)} == kinds


@pytest.mark.emulator
def test_a_bulk_copy_to_the_clusters_memory_is_caught(tmp_path):
    (part,) = parts_of(MACHINES["sm_120"], layout("Q4_0", 4096, 4096), 1)
    text = main_launch(part.product).kernel.module_text().replace("bulk.shared::cta", "bulk.shared::cluster")
    with pytest.raises(AssertionError, match="__cuda_syscall_cp_async_bulk"):
        assemble(text, "sm_120", tmp_path)


@pytest.mark.emulator
@pytest.mark.parametrize("format", FORMATS if ALL_PLANS else [*map(find_format, ["Q4_K", "IQ1_M", "F32"])], ids=str)
def test_many_row_kernels_assemble_before_ampere(format, tmp_path):
    for text in write_dividing_module(format), range_kernel.write_module(format, 2):
        for architecture in BEFORE_AMPERE if ALL_PLANS else BEFORE_AMPERE[:1]:
            assert_no_spills(assemble(text, architecture, tmp_path))
