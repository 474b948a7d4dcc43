"""Small vocabularies of every kind, and what llama.cpp makes of them.

Their tokens are all short runs of `TEXTS`, also across words, so a wrong cut or a wrong order of merges changes the
ids. After any change here, record again: `python -m tests.models.vocabularies path/to/llama-tokenize`.
"""

import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import pytest
from gguf import TokenType
from gguf.vocab import bytes_to_unicode

from tests.models import samples

RECORD = Path(__file__).parents[1] / "data" / "token-ids.json"

LLAMA_CPP_MODELS = Path(os.environ.get("QDEQUANT_LLAMA_CPP", ""), "models")
needs_llama_cpp = pytest.mark.skipif(
    "QDEQUANT_LLAMA_CPP" not in os.environ, reason="QDEQUANT_LLAMA_CPP does not name a folder of llama.cpp's source"
)

TEXTS = {
    "empty": "",
    "prose": "Hello there, world! An unmerged word... (and/or\n/two)?!\n\n/end",
    "suffixes": "I'm sure it's THEY'RE we'LL 'tis o'clock'd",
    "cases": "HTTPServer getURL iPhone ÉCOLEÉté ПриВет aÉ bÜc dÑ",
    "numbers": "1 22 333 4444 1234567 3.14 x2 x² ٣٤٥٦",
    "spaces": "  a   b\t\tc \n d\r\n\r\n  \n\u00a0e\u3000\u3000f\n g \nh\n  i    ",
    "symbols": "a=`b`+$1; (x|y).z ,中\u3002カナ\uff01 \u0561b\u0562c\u0563d\u0564 ბa c;\n\nd\t!",
    "repeats": "aaaaaaa ababab =====",
    "scripts": "中文、日本語 한국어 🦙👩‍🚀 \x1b[0m",
    "marks": "e\u0301a किताब",
    "specials": "a<|im_end|> b <think></think><|im_start|><|im_end c</s>d<b><b>>",
    "chat": "<|im_start|>user\nHello there<|im_end|>\n<|im_start|>assistant\n",
}
CONTROLS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|end|>", "<|file_sep|>", "[INST]"]
HARMONY = ["<|channel|>", "<|message|>", "<|return|>", "<|call|>"]
USER_DEFINED = ["<think>", "</think>", "<b>", "<b>>", "<|user|>"]

SPELLING = bytes_to_unicode()


def byte_level(pre, controls=CONTROLS, normal=()):
    runs = ["".join(SPELLING[byte] for byte in run) for run in _runs(text.encode() for text in TEXTS.values())]
    merges = [f"{run[:cut]} {run[cut:]}" for run in runs for cut in range(1, len(run))]
    normal = [*normal, *SPELLING.values(), *runs, f"{SPELLING[ord(' ')]}unmerged"]
    return _metadata("gpt2", controls, {TokenType.NORMAL: normal}, pre=pre, merges=merges)


def sentencepiece(controls=CONTROLS, **keys):
    """A vocabulary with many equal scores, and with only bytes for the characters beyond ASCII."""
    runs = _runs(part.replace(" ", "▁") for text in TEXTS.values() for part in re.split("[^\0-\x7f]", text))
    # As in real vocabularies, few tokens reach across a space.
    runs = [run for run in runs if "▁" not in run.lstrip("▁") or run.startswith(",")]
    normal = ["▁", *map(chr, range(0x21, 0x7F)), *runs]
    kinds = {TokenType.BYTE: [f"<0x{byte:02X}>" for byte in range(256)], TokenType.NORMAL: normal}
    metadata = _metadata("llama", controls, kinds, **keys)
    scores = [-float(zlib.crc32(token.encode()) % 3) for token in metadata["tokenizer.ggml.tokens"]]
    return metadata | {"tokenizer.ggml.scores": scores}


def changed(name, **keys):
    """A vocabulary with other `tokenizer.ggml` keys. None drops a key."""
    metadata = vocabulary(name) | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return {key: value for key, value in metadata.items() if value is not None}


def with_tokens(metadata, tokens, kind):
    """A vocabulary that has these tokens with this type. New ones go to its end."""
    types = dict(zip(metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"], strict=True))
    types |= dict.fromkeys(tokens, int(kind))
    scores = [*metadata.get("tokenizer.ggml.scores", []), *[0.0] * len(types)]
    keys = {"tokens": list(types), "token_type": list(types.values()), "scores": scores[: len(types)]}
    return metadata | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _runs(texts):
    runs = {text[start : start + size] for text in texts for size in (2, 3, 4) for start in range(len(text) - size + 1)}
    return sorted(runs, key=lambda run: (zlib.crc32(ascii(run).encode()), run))


def _metadata(model, controls, kinds, **keys):
    types = {}
    for kind, tokens in {TokenType.CONTROL: controls, TokenType.USER_DEFINED: USER_DEFINED, **kinds}.items():
        types |= {token: int(kind) for token in tokens if token not in types}
    types["[PAD9]"] = int(TokenType.UNUSED)
    keys = {"model": model, "tokens": list(types), "token_type": list(types.values())} | keys
    return {f"tokenizer.ggml.{key}": value for key, value in ({"bos_token_id": 0, "eos_token_id": 1} | keys).items()}


# One name for each way to cut a text that llama.cpp b9222 knows, of which the recording is.
_PRE_TOKENIZERS = (
    *("default", "falcon", "gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "qwen35", "tekken", "deepseek-coder"),
    *("deepseek-llm", "deepseek-v3", "seed-coder", "bloom", "viking"),
)
VOCABULARIES = {pre: functools.partial(byte_level, pre) for pre in _PRE_TOKENIZERS} | {
    "gpt-4o": lambda: byte_level("gpt-4o", CONTROLS + HARMONY),
    "untyped ends": lambda: byte_level("qwen2", CONTROLS[:2], normal=CONTROLS[3:5]),
    "llama2": sentencepiece,
    "gemma": lambda: sentencepiece(add_space_prefix=False),
    "phi-3": lambda: sentencepiece([*CONTROLS, "<unk>", "<|endoftext|>"]) | {"general.name": "Phi-3-mini"},
    "stated": lambda: sentencepiece(add_eos_token=True, eot_token_id=40, fim_sep_token_id=41),
}


@functools.cache
def vocabulary(name):
    return VOCABULARIES[name]()


@functools.cache
def recorded(name):
    """llama.cpp's ids for each of TEXTS, and under "stops" those that end a reply."""
    lines = json.loads(RECORD.read_text())[name]
    return {key: [int(token) for token in line.split()] for key, line in lines.items()}


def _record(program, path):
    command, lines = [program, "--model", path, "--stdin", "--no-escape", "--ids"], {}
    for key, text in TEXTS.items():
        result = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
        lines[key] = " ".join(map(str, json.loads(result.stdout)))
    return lines | {"stops": b" ".join(re.findall(rb"EOG token += (\d+)", result.stderr)).decode()}


def main(program):
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: samples.write("llama", Path(folder, name), metadata=vocabulary(name)) for name in VOCABULARIES}
        record = {name: _record(program, path) for name, path in paths.items()}
    RECORD.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
