"""How far a prompt in int8 moves the tokens that follow it, by simulation on the CPU.

A policy is a list of settings, such as "bits=5 except=down@0:2,all@-1: last_rows=32":

  bits=N               int8 only for block types of at most N bits a code; likewise fewest_bits=N
  except=ROLE[@A:B],.. keep these exact: qkv, output, gate_up, down or all, in the layers of a Python slice
  first_rows=N         keep the prompt's first N rows exact; likewise last_rows=N
  outliers=N           make N channels of each product's input 20 to 60 times larger, in an equivalent model

"all" is every block type. Finished passes are kept in the cache folder, so the same command resumes a run.
"""

import argparse
import hashlib
import importlib.metadata
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import qdequant
from benchmarks.int8_simulation import ROLES, Batch, Checkpoint, Floats, Rounding, compare, forward
from benchmarks.record import Record
from benchmarks.report import Cell, Table
from qdequant.models.text.tokenizer import Tokenizer

MAX_KL, MAX_SHARE = 0.002, 0.1
"""The limits: on the mean KL, and on its ratio to the file's own."""

LENGTHS = {"short": (128, 96, 6), "long": (1024, 192, 1)}
"""The tokens of a prompt, the tokens scored after it, and the prompts from each text."""

_KEY = "file", "policy"
_CAPTION = (
    "Mean KL of the tokens that follow an int8 prompt from those that follow an exact one, simulated in float32, and "
    "the file's own KL from its source on the same tokens. ± is the standard error over the prompts. Texts: {}."
)


@dataclass(frozen=True)
class Policy:
    name: str
    bits: range
    exceptions: tuple[tuple[str, slice], ...]
    settings: dict[str, int]

    def rounding(self, model: Checkpoint) -> Rounding:
        layers = range(model.layers)
        tensors = tuple(
            (layer, name)
            for layer in layers
            for name, role in ROLES.items()
            if model.code_bits(layer, name) in self.bits
            and not any(excepted in (role, "all") and layer in layers[where] for excepted, where in self.exceptions)
        )
        return Rounding(tensors, **self.settings)


def policy(text: str) -> Policy:
    words = dict(word.split("=") for word in text.split() if word != "all")
    exceptions = tuple(map(_exception, filter(None, words.pop("except", "").split(","))))
    if unknown := words.keys() - {"bits", "fewest_bits", "first_rows", "last_rows", "outliers"}:
        raise ValueError(f"unknown settings {sorted(unknown)}")
    settings = {key: int(value) for key, value in words.items()}
    if min(settings.values(), default=0) < 0:
        raise ValueError(f"expected no negative setting in {text!r}")
    bits = range(settings.pop("fewest_bits", 1), settings.pop("bits", 8) + 1)
    return Policy(text, bits, exceptions, settings)


def _exception(text: str) -> tuple[str, slice]:
    role, _, layers = text.partition("@")
    if role not in (*ROLES.values(), "all"):
        raise ValueError(f"unknown role {role!r}")
    start, stop = (int(bound) if bound else None for bound in (layers or ":").split(":"))
    return role, slice(start, stop)


def cut(texts: Sequence[Sequence[int]], prompt: int, scored: int, count: int) -> Batch:
    """`count` sequences from each text, from the middles of as many equal parts."""
    length, sequences = prompt + scored, []
    for ids in texts:
        if (part := len(ids) // count) < length:
            raise ValueError(f"expected a text of at least {count * length} tokens, got {len(ids)}")
        starts = (i * part + (part - length) // 2 for i in range(count))
        sequences += [ids[start : start + length] for start in starts]
    return Batch(np.array(sequences, np.int64), prompt)


def run(model: Checkpoint, passes: Sequence[tuple[Batch, Rounding]], cache: Path) -> list[Floats]:
    """As `forward`, but for the passes that `cache` holds."""
    stat = model.path.stat()
    keys = (
        repr((model.path.name, stat.st_size, stat.st_mtime_ns, batch.tokens.tolist(), batch.prompt_length, rounding))
        for batch, rounding in passes
    )
    paths = [cache / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.npy" for key in keys]
    if missing := {path: case for path, case in zip(paths, passes, strict=True) if not path.exists()}:
        for path, hidden in zip(missing, forward(model, list(missing.values())), strict=True):
            np.save(partial := path.with_suffix(".partial.npy"), hidden)
            partial.replace(path)
    return [np.load(path) for path in paths]


def _mean_and_error(kl: Floats) -> tuple[float, float | None]:
    """The tokens after one prompt share its errors, so each prompt is one sample."""
    means = kl.mean(axis=1, dtype=np.float64)
    return float(means.mean()), float(means.std(ddof=1) / math.sqrt(len(means))) if len(means) > 1 else None


def measure(
    model: Checkpoint, source: Checkpoint, batches: dict[str, Batch], policies: Sequence[Policy], cache: Path
) -> list[dict[str, Cell]]:
    """A row for each policy. It has met the limits if it has at each length of prompt."""
    roundings = [Rounding(), *(chosen.rounding(model) for chosen in policies)]
    originals = run(source, [(batch, Rounding()) for batch in batches.values()], cache)
    results = iter(run(model, [(batch, rounding) for batch in batches.values() for rounding in roundings], cache))
    total, head = sum(model.size(layer, name) for layer in range(model.layers) for name in ROLES), model.head()
    rows: list[dict[str, Cell]] = [
        {
            "file": model.path.stem,
            "policy": chosen.name,
            "% of weights": 100 * sum(model.size(*tensor) for tensor in rounding.tensors) / total,
            "prompt tokens": sum(len(batch.tokens) * batch.prompt_length for batch in batches.values()),
            "scored tokens": sum(batch.tokens[:, batch.prompt_length :].size for batch in batches.values()),
            "met": "yes",
        }
        for chosen, rounding in zip(policies, roundings[1:], strict=True)
    ]
    for length, original in zip(batches, originals, strict=True):
        exact = next(results)
        own, _ = _mean_and_error(compare(original, source.head(), exact, head)[0])
        for row in rows:
            kl, same_top = compare(exact, head, next(results), head)
            mean, error = _mean_and_error(kl)
            cells = {"KL": mean, "±": error, "first 16 tokens' KL": float(kl[:, :16].mean())}
            cells |= {"same top token, %": 100 * float(same_top.mean()), "file's KL": own}
            row.update({f"{length}: {column}": cell for column, cell in cells.items()})
            if not mean <= min(MAX_KL, MAX_SHARE * own):
                row["met"] = "no"
    return rows


def save(row: dict[str, Cell], caption: str, path: Path) -> None:
    """Adds the row to the record at `path`, in place of an earlier one of the same case."""
    earlier = Record.load(path).tables if path.exists() else [Table("accuracy", caption)]
    if earlier[0].caption != caption:
        raise ValueError(f"{path} holds results for other texts")
    rows = {tuple(found[key] for key in _KEY): found for found in (*earlier[0].rows, row)}
    versions = {"qdequant": qdequant.__version__}
    versions |= {package: importlib.metadata.version(package) for package in ("numpy", "gguf", "torch")}
    Record.of_today({"cpu": "a CPU"}, versions, Table("accuracy", caption, list(rows.values()))).save(path)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.prompt_accuracy", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", type=Path, required=True, help="a quantized GGUF of the llama architecture")
    parser.add_argument("--source", type=Path, required=True, help="the GGUF that it was quantized from")
    parser.add_argument("--texts", type=Path, nargs="+", required=True, help="files of prose and code")
    parser.add_argument("--policies", type=policy, nargs="+", default=[policy("all")])
    parser.add_argument("--cache", type=Path, required=True, help="a folder for finished passes")
    parser.add_argument("--json", type=Path, help="the record to add each row to")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    model, source = Checkpoint(args.model), Checkpoint(args.source)
    tokenizer = Tokenizer(model.metadata)
    texts = [tokenizer.encode_bare([path.read_text(encoding="utf-8")]) for path in args.texts]
    batches = {length: cut(texts, *shape) for length, shape in LENGTHS.items()}
    args.cache.mkdir(parents=True, exist_ok=True)
    rows = measure(model, source, batches, args.policies, args.cache)
    table = Table("accuracy", _CAPTION.format(", ".join(path.name for path in args.texts)), rows)
    if args.json:
        for row in rows:
            save(row, table.caption, args.json)
    print(table.markdown())


if __name__ == "__main__":
    main()
