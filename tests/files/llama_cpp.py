"""Runs files in llama.cpp, if `QDEQUANT_LLAMA_CPP_BIN` names the folder of its programs."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.models import samples, vocabularies

FOLDER = os.environ.get("QDEQUANT_LLAMA_CPP_BIN")
needs_llama_cpp = pytest.mark.skipif(not FOLDER, reason="QDEQUANT_LLAMA_CPP_BIN is not set")


def write_sample(name, path):
    """A sample with a vocabulary, which llama.cpp's programs need."""
    sample, vocabulary = samples.SAMPLES[name], vocabularies.sentencepiece()
    count, rng = len(vocabulary["tokenizer.ggml.tokens"]), np.random.default_rng(0)
    ends = {
        key: rng.normal(0, values.std(), (count, *values.shape[1:])).astype(np.float32)
        for key, values in sample.tensors().items()
        if key.startswith(("token_embd.", "output."))
    }
    return samples.write(name, path, metadata=vocabulary | {f"{sample.architecture}.vocab_size": count}, tensors=ends)


def logits(path):
    """The logits after a short prompt."""
    options = "-p", "the cat", "-c", "64", "-t", "1", "--save-logits", "--logits-output-dir", path.parent
    done = subprocess.run(
        [Path(FOLDER, "llama-debug"), "-m", path, *options], capture_output=True, text=True, errors="replace"
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return np.fromfile(path.with_name(f"llamacpp-{path.stem}.bin"), np.float32)
