"""Continues a prompt with a Llama-architecture GGUF, and prints the text as it comes."""

import argparse
import itertools
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tokenizers
from gguf import TokenType

import qdequant

GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
SPLITS = {"gpt-2": [GPT2_WORDS], "smollm": [r"\p{N}", GPT2_WORDS], "llama-bpe": [LLAMA3_WORDS]}
"""A GGUF only names its pre-tokenizer. These are the patterns that each name cuts the text by, in turn."""
UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    """Byte-level BPE, from a GGUF's metadata."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        kind, pre = metadata.get("tokenizer.ggml.model"), metadata.get("tokenizer.ggml.pre")
        if kind != "gpt2":
            raise NotImplementedError(f"the tokenizer must be 'gpt2' (byte-level BPE), found {kind!r}")
        if pre not in SPLITS:
            raise NotImplementedError(f"the pre-tokenizer must be one of {', '.join(SPLITS)}, found {pre!r}")
        bpe: Any = tokenizers.Tokenizer.from_str(json.dumps(describe_bpe(metadata, pre)))
        self.bpe = bpe.compile() if hasattr(bpe, "compile") else bpe  # a step of its own since tokenizers 1.0
        adds_start = metadata.get("tokenizer.ggml.add_bos_token", pre == "llama-bpe")
        self.start: list[int] = [metadata["tokenizer.ggml.bos_token_id"]] if adds_start else []
        self.stops = {metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom")}

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self.bpe.encode(text).ids
        if self.bpe.decode(ids, skip_special_tokens=False) != text:  # BPE drops the bytes that have no token
            raise ValueError("the prompt has a character that the model's vocabulary cannot spell")
        return self.start + ids

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text up to the first stop token. A token may end inside a character, and then waits for the next."""
        waiting: list[int] = []
        for token in itertools.takewhile(lambda token: token not in self.stops, tokens):
            waiting.append(token)
            if not (text := self.bpe.decode(waiting)).endswith(UNFINISHED):
                yield text
                waiting.clear()
        if text := self.bpe.decode(waiting).rstrip(UNFINISHED):
            yield text


def describe_bpe(metadata: Mapping[str, Any], pre: str) -> dict[str, Any]:
    """The tokenizer in the format of a tokenizer.json."""
    tokens, types = metadata["tokenizer.ggml.tokens"], metadata.get("tokenizer.ggml.token_type", [])
    verbatim = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    splits = [{"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in SPLITS[pre]]
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": tokens[i], "special": kind == TokenType.CONTROL, **verbatim}
            for i, kind in enumerate(types)
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, byte_level]},
        "model": {
            "type": "BPE",
            "vocab": {token: i for i, token in enumerate(tokens)},
            "merges": metadata["tokenizer.ggml.merges"],
            "ignore_merges": pre == "llama-bpe",
        },
        "decoder": byte_level,
    }


def continue_prompt(path: Path, prompt: str, max_tokens: int, **cache_options: Any) -> Iterator[str]:
    from llama import Graph, Llama, check_architecture, generate  # needs a GPU, unlike --help

    with qdequant.open(path) as file:
        check_architecture(file)  # both checks come before the weights are uploaded
        tokenizer = Tokenizer(file.metadata)
        model = Llama(file)
    ids = tokenizer.encode(prompt)
    if not 0 < len(ids) < model.context_length:
        raise ValueError(f"the prompt must have 1 to {model.context_length - 1} tokens, found {len(ids)}")
    count = min(max_tokens, model.context_length - len(ids))
    cache = model.new_cache(capacity=len(ids) + count, max_sequences=1, **cache_options)
    return tokenizer.stream(itertools.islice(generate(Graph(model, cache), ids), count))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, metavar="MODEL", help="a GGUF file")
    parser.add_argument("prompt", metavar="PROMPT", help="plain text, or a chat with its control tokens written out")
    parser.add_argument("-n", "--max-tokens", type=int, default=128, help="the most tokens to generate; default: 128")
    parser.add_argument("--k-bits", type=int, default=8, help="of a cached key's values: 2 to 8, or 16; default: 8")
    parser.add_argument("--v-bits", type=int, default=8, help="the same for values")
    parser.add_argument("--recent", type=int, default=128, help="newest positions also kept at 8 bits; default: 128")
    parser.add_argument("--no-rotate", dest="rotate", action="store_false", help="do not spread outliers")
    arguments = parser.parse_args(argv)
    if arguments.max_tokens < 1:
        parser.error(f"--max-tokens must be at least 1, found {arguments.max_tokens}")
    try:
        for text in continue_prompt(**vars(arguments)):
            print(text, end="", flush=True)
    except KeyError as key:
        sys.exit(f"{parser.prog}: the model's metadata lacks {key}")
    except (qdequant.Error, NotImplementedError, OSError, ValueError) as error:
        sys.exit(f"{parser.prog}: {error}")
    print()


if __name__ == "__main__":
    main()
