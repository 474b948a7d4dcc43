"""Small models and a text, and what llama-perplexity makes of them.

After any change here, record again: `python -m tests.scoring.recorded path/to/llama-perplexity`.
"""

import functools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.models import samples, vocabularies

RECORD = Path(__file__).parents[1] / "data" / "perplexity.json"
CONTEXT, SCORED_CHUNKS = 69, 3
"""Only from 100 scored tokens on does llama-perplexity give quantiles."""
VOCABULARIES = "llama2", "gemma", "llama-bpe", "qwen2"
"""The last has no start token."""

_LINES = [text for text in vocabularies.TEXTS.values() if "\r" not in text]
TEXT = "\n".join([r"No \n escapes: <s> and <|im_end|> stay text, but <think> is a token.", *_LINES, ""])

_FIGURES = {
    ("perplexity", "perplexity_error"): r"Mean PPL\(Q\) +: +(\S+) ± +(\S+)",
    ("base_perplexity", "base_perplexity_error"): r"Mean PPL\(base\) +: +(\S+) ± +(\S+)",
    ("kl", "kl_error"): r"Mean +KLD: +(\S+) ± +(\S+)",
    ("kl_median",): r"Median +KLD: +(\S+)",
    ("kl_p99",): r"99\.0% +KLD: +(\S+)",
    ("same_top", "same_top_error"): r"Same top p: +(\S+) ± +(\S+)",
}


def write_model(path, vocabulary="llama2", noise=0.0, metadata=None, tensors=None):
    """It is in float32, which llama.cpp multiplies exactly. `noise` stands in for quantization."""
    keys, random = vocabularies.vocabulary(vocabulary), np.random.RandomState(0)
    count = len(keys["tokenizer.ggml.tokens"])
    own = samples.SAMPLES["llama"].tensors()
    own |= {name: random.normal(0, own[name].std(), (count, 64)) for name in ("token_embd.weight", "output.weight")}
    noisy = {name: (values * random.normal(1, noise, values.shape)).astype(np.float32) for name, values in own.items()}
    keys = keys | {"llama.vocab_size": count} | (metadata or {})
    return samples.write("llama", path, metadata=keys, tensors=noisy | (tensors or {}))


def write_pair(folder):
    """A model, its base and the text."""
    (text := folder / "text.txt").write_bytes(TEXT.encode())
    return write_model(folder / "model.gguf", noise=0.1), write_model(folder / "base.gguf"), text


@functools.cache
def recorded():
    return json.loads(RECORD.read_text())


def _run(program, model, text, *flags):
    command = [program, "-m", model, "-f", text, "-c", CONTEXT, "-b", CONTEXT, "-t", 1, *flags]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=True)
    return done.stdout + done.stderr


def _tokens(logits_file):
    """Its header has a mark of 8 bytes, the context, the vocabulary's size and the chunks, and then their tokens."""
    context, _, chunks = np.fromfile(logits_file, np.int32, 3, offset=8)
    return " ".join(map(str, np.fromfile(logits_file, np.int32, context * chunks, offset=20)))


def _record(program, folder):
    (model, base, text), logits, tokens, figures = write_pair(folder), folder / "logits", {}, {}
    for name in VOCABULARIES:
        _run(program, write_model(folder / "other.gguf", name), text, "--kl-divergence-base", logits)
        tokens[name] = _tokens(logits)
    _run(program, base, text, "--chunks", SCORED_CHUNKS, "--kl-divergence-base", logits)
    report = _run(program, model, text, "--kl-divergence-base", logits, "--kl-divergence")
    for names, pattern in _FIGURES.items():
        for name, number in zip(names, re.search(pattern, report).groups(), strict=True):
            figures[name] = round(float(number) / (100 if name.startswith("same_top") else 1), 6)
    alone = re.search(r"Final estimate: PPL = (\S+) \+/- (\S+)", _run(program, model, text, "--chunks", SCORED_CHUNKS))
    return {"alone": list(map(float, alone.groups())), "beside the base": figures, "tokens": tokens}


def main(program):
    with tempfile.TemporaryDirectory() as folder:
        RECORD.write_text(json.dumps(_record(program, Path(folder)), indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
