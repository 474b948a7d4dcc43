"""The tests' assembler serves both the oldest GPUs and the installed NVRTC's PTX."""

import pytest

from qdequant.device import AMPERE
from qdequant.device.compiler import compile_to_ptx
from tests.ptxas import assemble, assert_no_spills

pytestmark = pytest.mark.emulator

FOR_PASCAL = ".version 6.0\n.target sm_60\n.address_size 64\n.visible .entry empty() { ret; }\n"
INDEXES_A_LOCAL_ARRAY = """
extern "C" __global__ void pick(int* data) {
    int local[1024];  // too many for registers
    for (int i = 0; i < 1024; ++i) local[i] = data[i];
    data[0] = local[data[1024]];
}"""


@pytest.mark.parametrize("architecture", ["sm_60", "sm_70"])
def test_gpus_that_cuda_13_dropped(architecture, tmp_path):
    assert f"'empty' for '{architecture}'" in assemble(FOR_PASCAL, architecture, tmp_path)


def test_a_stack_frame_in_nvrtcs_ptx_is_seen(tmp_path):
    report = assemble(compile_to_ptx(INDEXES_A_LOCAL_ARRAY, AMPERE), "sm_80", tmp_path)
    with pytest.raises(AssertionError, match="4096 bytes stack frame"):
        assert_no_spills(report)


def test_a_fault_in_nvrtcs_ptx_is_reported(tmp_path):
    with pytest.raises(AssertionError, match="nonsense"):
        assemble(compile_to_ptx(INDEXES_A_LOCAL_ARRAY, AMPERE).replace("ret;", "nonsense;"), "sm_80", tmp_path)


def test_ci_does_not_skip_an_unknown_architecture(monkeypatch, tmp_path):
    monkeypatch.setenv("CI", "true")
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="sm_10") as raised:
        assemble(FOR_PASCAL, "sm_10", tmp_path)
    assert raised.type is pytest.fail.Exception
