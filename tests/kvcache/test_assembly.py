"""The cache's kernels assemble for the GPUs that the tests do not run on."""

import pytest

from qdequant.device import AMPERE
from qdequant.device.compiler import compile_to_ptx
from qdequant.kvcache import shapes
from qdequant.kvcache.layout import Variant
from qdequant.kvcache.sources import attend_source, store_source
from tests.ptxas import assemble, assert_no_spills

pytestmark = pytest.mark.emulator


@pytest.mark.parametrize("architecture", ["sm_80", "sm_89", "sm_100", "sm_120"])
@pytest.mark.parametrize("kernel", ["store", "decode", "prompt"])
def test_no_spills(kernel, architecture, backend, tmp_path):
    gpu, variant = backend.driver.properties(), Variant(head_dim=128, k_bits=8, v_bits=4, rotate=True, paged=True)
    if kernel == "store":
        text = store_source(variant)
    else:
        shape = shapes.prompt_shape(gpu, variant) if kernel == "prompt" else shapes.decode_shape(gpu, variant, 1)
        text = attend_source(variant, shape)
    assert_no_spills(assemble(compile_to_ptx(text, AMPERE), architecture, tmp_path))
