"""What every generated module must hold to."""

import itertools
import os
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
from tests.ops.planning import MACHINES, layout, main_launch, parts_of
from tests.oracle import random_weights
from tests.ptxas import assemble, assert_no_spills
from tests.support import ROOT, planning_anew

ARCHITECTURES = ("sm_60", "sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")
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
    oldest, *between, newest = ARCHITECTURES
    for architecture in oldest, between[FORMATS.index(format) % len(between)], newest:  # all of them take too long
        assert_no_spills(assemble(PTX[format.name], architecture, tmp_path))


def assert_assembles_well(kernel, machine, folder):
    report = assemble(kernel.module_text(), kernel.target.name if kernel.target.has_wgmma else machine, folder)
    assert_no_spills(report)
    assert "Performance Loss" not in report  # as when ptxas makes each `wgmma` wait for the one before


@pytest.mark.emulator
@each_format
def test_linear_assembles_without_spills(format, tmp_path):
    """All cases take too long, so each type gets two, unless QDEQUANT_ALL_PLANS is set."""
    cases = list(itertools.product((1, 8, 16, 64, 128, 4096), MACHINES, ((4096, "float16"), (2816, "float32"))))
    if "QDEQUANT_ALL_PLANS" not in os.environ:
        cases = [cases[(FORMATS.index(format) + shift) % len(cases)] for shift in (0, len(FORMATS))]
    for rows, machine, (k, dtype) in cases:
        (part, *_) = parts_of(MACHINES[machine], layout(format.name, 14336, k), rows, dtype)
        assert_assembles_well(main_launch(part.product).kernel, machine, tmp_path)


@pytest.mark.emulator
@pytest.mark.parametrize("machine", ["sm_80", "sm_90", "sm_120"])
def test_linear_with_every_option_assembles(machine, tmp_path):
    stack, matrix = layout("IQ3_S", 8, 768, 2048), layout("Q4_0", 768, 2048)
    options = {"bias": "bfloat16", "activation": "gelu", "add": "float32"}
    (routed,) = parts_of(MACHINES[machine], stack, 100, "bfloat16", picks=2, gate=Stored(stack, 2), **options)
    (merged,) = parts_of(MACHINES[machine], matrix, 40, gate=Stored(layout("Q8_0", 768, 2048), 0), **options)
    for plan in routed.product, routed.combine, merged.product:
        for kernel, _ in plan.launches:
            assert_assembles_well(kernel, machine, tmp_path)


@pytest.mark.emulator
@pytest.mark.parametrize("name", ["Q4_K", "IQ1_M", "F32"])
def test_many_row_kernels_assemble_for_the_oldest_gpu(name, tmp_path):
    for text in write_dividing_module(find_format(name)), range_kernel.write_module(find_format(name), 2):
        assert_no_spills(assemble(text, "sm_60", tmp_path))
