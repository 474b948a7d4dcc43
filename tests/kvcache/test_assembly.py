"""Hopper's prefill assembles well under CUDA 12 too, and every variant has a shape on GPUs that are not here."""

import dataclasses
import itertools
import re

import pytest

from qdequant.device import AMPERE
from qdequant.device.compiler import compile_to_ptx
from qdequant.kvcache import shapes
from qdequant.kvcache.sources import attend_source
from qdequant.kvcache.variant import Side, Variant
from tests.kvcache.variants import GEFORCE, HOPPER
from tests.ptxas import assemble, assert_no_spills

USUAL = Variant(Side.of(128, 8, True, None), Side.of(128, 4, True, None))


@pytest.mark.emulator
@pytest.mark.parametrize("variant", [USUAL, Variant(*[Side.of(256, 8, True, None)] * 2)], ids=["128", "256"])
def test_hoppers_products_overlap(variant, backend, tmp_path):
    gpu = dataclasses.replace(backend.driver.properties(), **HOPPER)
    text = compile_to_ptx(attend_source(variant, shapes.prefill_shape(gpu, variant, fresh=True), True), AMPERE)
    # In a version that ptxas itself takes, since nvJitLink ignores `setmaxnreg`.
    text = re.sub(r"\.version \S+\s+\.target sm_80", ".version 8.8\n.target sm_90a", text)
    report = assemble(text, "sm_90a", tmp_path)
    assert "serialized" not in report
    if variant == USUAL:  # CUDA 12's ptxas spills a few words of the widest
        assert_no_spills(report)


@pytest.mark.parametrize("properties", [GEFORCE, HOPPER], ids=["geforce", "hopper"])
def test_every_width_fits_in_shared_memory(properties, backend):
    gpu = dataclasses.replace(backend.driver.properties(), **properties)
    widths = (32, 128, 160, 256, 288, 512)
    for k, v, bits, fresh in itertools.product((*widths, 544, 576), widths, (2, 4, 8, 16), (False, True)):
        variant = Variant(Side.of(k, bits, True, True), Side.of(v, bits, True, True))
        for shape in shapes.prefill_shape(gpu, variant, fresh), shapes.decode_shape(gpu, variant, 2, fresh):
            assert shape.shared_bytes(variant) + shapes.STATIC_SHARED_BYTES <= gpu.shared_bytes_per_block
