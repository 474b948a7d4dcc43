"""From the files of kernels to what a driver loads."""

import re

import pytest

from qdequant.device import AMPERE
from qdequant.device.compiler import assemble_for_gpu, compile_for_gpu, compile_to_ptx
from qdequant.device.sources import paste
from qdequant.ops.dequantize.kernel import PTX

SOURCE = 'extern "C" __global__ void one(int* out) { *out = 1; }'


def test_errors_name_the_file_and_line_that_they_are_in(tmp_path):
    files = {
        "common/both.cuh": "#pragma once\nint once;\n",
        "user/header.cuh": '#pragma once\n#include "../common/both.cuh"\n\nint a = missing_in_header;\n',
        "user/main.cu": '// main\n#include "header.cuh"\n#include "../common/both.cuh"\n\nint b = missing_in_main;\n',
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text.replace("int ", "__device__ int "))
    with pytest.raises(RuntimeError) as failure:
        compile_to_ptx("\n".join(["// generated", *paste(tmp_path, "user/main.cu", set())]), AMPERE)
    assert re.findall(r"(\S+)\((\d+)\): error", str(failure.value)) == [("user/header.cuh", "4"), ("user/main.cu", "5")]


def test_a_known_gpu_gets_machine_code_and_a_later_one_ptx():
    assert compile_for_gpu(SOURCE, 90).startswith(b"\x7fELF")
    assert b".entry one" in compile_for_gpu(SOURCE, 990)


def test_nvrtc_assembles_a_module_of_ptx_with_all_its_kernels():
    text = PTX["IQ4_NL"]
    cubin, kernels = assemble_for_gpu(text, 90), re.findall(r"\.entry (\w+)", text)
    assert kernels
    assert all(f".text.{name}\0".encode() in cubin for name in kernels)
    with pytest.raises(RuntimeError, match="ptxas"):
        assemble_for_gpu(text.replace("ret;", "leave;"), 90)
