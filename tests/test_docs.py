"""Runs the Python examples of the README and of every page of the manual."""

import ast
import os
import re
from typing import NamedTuple

import gguf
import numpy as np
import pytest

from tests.files.builders import write
from tests.models import samples, vocabularies
from tests.support import ON_GPU, ROOT

TORCH_PAGE, LORA_PAGE = ROOT / "docs" / "pytorch.md", ROOT / "docs" / "lora.md"  # which tests/pytorch runs
PAGES = [ROOT / "README.md", *sorted({*(ROOT / "docs").rglob("*.md")} - {TORCH_PAGE, LORA_PAGE})]
BLOCK = re.compile(r"^(?P<gpu><!-- gpu -->\n)?```python\n(?P<source>.*?)^```$", re.MULTILINE | re.DOTALL)
OPTIONAL_PACKAGES = ("torch", "jax")


class Example(NamedTuple):
    tree: ast.Module
    needs_gpu: bool


def examples(page):
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start("source"))  # so that tracebacks point into the page
        yield Example(ast.parse(lines_before + block["source"], page), bool(block["gpu"]))


def write_model(path):
    rng, qtypes = np.random.default_rng(0), gguf.GGMLQuantizationType
    layout = {
        "token_embd.weight": (qtypes.Q8_0, (256, 256)),
        "blk.0.ffn_norm.weight": (qtypes.F32, (256,)),
        "blk.0.ffn_up.weight": (qtypes.Q4_0, (512, 256)),
        "blk.0.ffn_down.weight": (qtypes.Q5_0, (256, 512)),
        "blk.0.ffn_up_exps.weight": (qtypes.Q4_0, (8, 64, 256)),
    }
    tensors = {
        name: (gguf.quants.quantize(rng.normal(0, 0.05, shape).astype(np.float32), qtype), qtype)
        for name, (qtype, shape) in layout.items()
    }
    write(path, tensors, [(gguf.Keys.Tokenizer.LIST, [f"t{i}" for i in range(256)], gguf.GGUFValueType.ARRAY)])


def write_llama(path):
    vocabulary = vocabularies.sentencepiece()
    ends = np.random.default_rng(0).normal(size=(2, len(vocabulary["tokenizer.ggml.tokens"]), 64)).astype(np.float32)
    tensors = {"token_embd.weight": ends[0], "output.weight": ends[1], "rope_freqs.weight": None}
    samples.write("llama", path, metadata=vocabulary, tensors=tensors)


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    write_model(tmp_path / "model.gguf")
    write_llama(tmp_path / "llama.gguf")
    monkeypatch.chdir(tmp_path)
    environment = dict(os.environ)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX takes most of the GPU from later tests
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    yield
    os.environ.clear()
    os.environ.update(environment)


@pytest.mark.usefixtures("sandbox")
@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.name)
def test_examples_run(page):
    runnable = [example.tree for example in examples(page) if ON_GPU or not example.needs_gpu]
    if not runnable:
        pytest.skip("needs a GPU")
    namespace = {"__name__": "__main__"}
    for tree in runnable:
        try:
            exec(compile(tree, page, "exec"), namespace)
        except ModuleNotFoundError as error:
            if not ON_GPU or error.name not in OPTIONAL_PACKAGES:
                raise
            pytest.skip(f"the rest of the page needs {error.name}")
