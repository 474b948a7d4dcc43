"""What every generated module must hold to."""

import re

import gguf
import numpy as np
import pytest
from qdequant.ops.linear.tiling import choose_tiling

import qdequant
from qdequant.device import get_backend
from qdequant.formats import FORMATS, find_format
from qdequant.ops.dequantize.kernel import PTX, write_dividing_module
from qdequant.ops.linear import kernel, range_kernel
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
    exact = {"cvt.f32.f16", "setp.nan.f32"}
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


@pytest.mark.emulator
@each_format
def test_linear_assembles_without_spills(format, tmp_path):
    assert_no_spills(
        assemble(
            kernel.write_module(choose_tiling(format, 4096, 16, format.block_values > 1), "float16", False),
            "sm_90",
            tmp_path,
        )
    )


@pytest.mark.emulator
@pytest.mark.parametrize("architecture", ["sm_80", "sm_120"])
def test_linear_with_experts_assembles(architecture, tmp_path):
    tiling = choose_tiling(find_format("IQ3_S"), 768, 1, True)
    assert "linear" in assemble(kernel.write_module(tiling, "bfloat16", True), architecture, tmp_path)


@pytest.mark.emulator
@pytest.mark.parametrize("name", ["Q4_K", "IQ1_M", "F32"])
def test_many_row_kernels_assemble_for_the_oldest_gpu(name, tmp_path):
    for text in write_dividing_module(find_format(name)), range_kernel.write_module(find_format(name), 2):
        assert_no_spills(assemble(text, "sm_60", tmp_path))
