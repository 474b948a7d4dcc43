"""How far a prompt in int8 moves the tokens that follow it, by simulation on the CPU.

A policy is a list of settings, such as "bits=5 except=down@0:2,all@-1: last_rows=32":

  bits=N               int8 only for block types of at most N bits a code
  except=ROLE[@A:B],.. keep these exact: qkv, output, gate_up, down or all, in the layers of a Python slice
  first_rows=N         keep the prompt's first N rows exact; likewise last_rows=N
  clip=F, rotation=N   scale a weight row by F times its largest magnitude; rotate by N columns
  outliers=N           make N channels of each product's input 20 to 60 times larger, in an equivalent model

"all" is every block type. Finished passes are kept in the cache folder, so the same command resumes a run.
"""

import argparse
import dataclasses
import datetime
import hashlib
import importlib.metadata
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import qdequant
from benchmarks.int8_simulation import ROLES, Arithmetic, Batch, Checkpoint, Floats, compare, forward
from benchmarks.record import Record
from benchmarks.report import Cell, Table
from qdequant.models.text.tokenizer import Tokenizer

MAX_KL, MAX_SHARE = 0.002, 0.1
"""The limits: on the mean KL, and on its ratio to the file's own."""

LENGTHS = {"short": (96, 128, 6), "long": (1024, 256, 1)}
"""The tokens of a prompt, the tokens scored after it, and the prompts from each text."""

_KEY = "file", "policy", "prompt"
_CAPTION = (
    "Mean KL of the tokens that follow an int8 prompt from those that follow an exact one, simulated in float32, and "
    "the file's own KL from its source on the same tokens. ± is the standard error over the prompts. Texts: {}."
)


@dataclass(frozen=True)
class Policy:
    name: str
    bits: int
    exceptions: tuple[tuple[str, slice], ...]
    arithmetic: Arithmetic

    def tensors(self, model: Checkpoint) -> frozenset[tuple[int, str]]:
        """The (layer, name) pairs that take int8."""
        layers = range(model.layers)
        return frozenset(
            (layer, name)
            for layer in layers
            for name, role in ROLES.items()
            if (model.code_bits(layer, name) or math.inf) <= self.bits
            and not any(excepted in (role, "all") and layer in layers[where] for excepted, where in self.exceptions)
        )


def policy(text: str) -> Policy:
    settings = dict(word.split("=") for word in text.split() if word != "all")
    bits, exceptions = int(settings.pop("bits", 8)), settings.pop("except", "")
    types = {key: type(default) for key, default in dataclasses.asdict(Arithmetic()).items()}
    if unknown := settings.keys() - types.keys():
        raise ValueError(f"unknown settings {sorted(unknown)}")
    arithmetic = Arithmetic(**{key: types[key](value) for key, value in settings.items()})
    if arithmetic.rotation.bit_count() != 1:
        raise ValueError(f"expected a power of two as the rotation, got {arithmetic.rotation}")
    return Policy(text, bits, tuple(map(_exception, filter(None, exceptions.split(",")))), arithmetic)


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


@dataclass(frozen=True)
class Scorer:
    """Scores one file on one batch, and keeps every pass and comparison in `cache`."""

    model: Checkpoint
    batch: Batch
    cache: Path

    def of_policy(self, policy: Policy) -> Floats:
        tensors = policy.tensors(self.model)

        def compute() -> Floats:
            exact, hidden = self._exact(), forward(self.model, self.batch, tensors, policy.arithmetic)
            head = self.model.head()
            return compare(exact, head, hidden, head)

        return self._cached((sorted(tensors), policy.arithmetic), compute)

    def of_file(self, source: Checkpoint) -> Floats:
        def compute() -> Floats:
            original = Scorer(source, self.batch, self.cache)._exact()
            return compare(original, source.head(), self._exact(), self.model.head())

        return self._cached(_identity(source), compute)

    def _exact(self) -> Floats:
        return self._cached("exact", lambda: forward(self.model, self.batch, frozenset(), Arithmetic()))

    def _cached(self, what: object, compute: Callable[[], Floats]) -> Floats:
        key = repr((_identity(self.model), self.batch.tokens.tolist(), self.batch.prompt_length, what))
        path = self.cache / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.npy"
        if not path.exists():
            np.save(partial := path.with_suffix(".partial.npy"), compute())
            partial.replace(path)
        return np.asarray(np.load(path))


def _identity(model: Checkpoint) -> tuple[str, int, int]:
    stat = model.path.stat()
    return model.path.name, stat.st_size, stat.st_mtime_ns


def _mean_and_error(kl: Floats) -> tuple[float, float | None]:
    """The tokens after one prompt share its errors, so each prompt is one sample."""
    means = kl.mean(axis=1, dtype=np.float64)
    return float(means.mean()), float(means.std(ddof=1) / math.sqrt(len(means))) if len(means) > 1 else None


def measure(scorer: Scorer, policy: Policy, source: Checkpoint | None) -> dict[str, Cell]:
    model, (kl, same_top) = scorer.model, scorer.of_policy(policy)
    total = sum(model.size(layer, name) for layer in range(model.layers) for name in ROLES)
    mean, error = _mean_and_error(kl)
    row: dict[str, Cell] = {"file": model.path.stem, "policy": policy.name, "prompt": scorer.batch.prompt_length}
    row |= {"prompts": len(kl), "scored tokens": kl.size}
    row |= {"% of weights": 100 * sum(model.size(*tensor) for tensor in policy.tensors(model)) / total}
    row |= {"KL": mean, "±": error, "first 16 tokens' KL": float(kl[:, :16].mean())}
    row |= {"same top token, %": 100 * float(same_top.mean())}
    if source:
        own, own_error = _mean_and_error(scorer.of_file(source)[0])
        row |= {"file's KL": own, "file's ±": own_error, "met": "yes" if mean <= min(MAX_KL, MAX_SHARE * own) else "no"}
    return row


def save(row: dict[str, Cell], caption: str, path: Path) -> None:
    """Adds the row to the record at `path`, in place of an earlier one of the same case."""
    earlier = Record.load(path).tables if path.exists() else [Table("accuracy", caption)]
    if earlier[0].caption != caption:
        raise ValueError(f"{path} holds results for other texts")
    rows = {tuple(found[key] for key in _KEY): found for found in (*earlier[0].rows, row)}
    versions = {"qdequant": qdequant.__version__}
    versions |= {package: importlib.metadata.version(package) for package in ("numpy", "gguf", "torch")}
    today = datetime.datetime.now(datetime.UTC).date().isoformat()
    Record(today, {"cpu": "a CPU"}, versions, [Table("accuracy", caption, list(rows.values()))]).save(path)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.prompt_accuracy", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", type=Path, required=True, help="a quantized GGUF of the llama architecture")
    parser.add_argument("--source", type=Path, help="the GGUF that it was quantized from, for the file's own KL")
    parser.add_argument("--texts", type=Path, nargs="+", required=True, help="files of prose and code")
    parser.add_argument("--policies", type=policy, nargs="+", default=[policy("all")])
    parser.add_argument("--lengths", choices=LENGTHS, nargs="+", default=list(LENGTHS))
    parser.add_argument("--cache", type=Path, required=True, help="a folder for finished passes")
    parser.add_argument("--json", type=Path, help="the record to add each row to")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    model, source = Checkpoint(args.model), args.source and Checkpoint(args.source)
    tokenizer = Tokenizer(model.metadata)
    texts = [tokenizer.encode_bare([path.read_text(encoding="utf-8")]) for path in args.texts]
    scorers = [Scorer(model, cut(texts, *LENGTHS[length]), args.cache) for length in args.lengths]
    table = Table("accuracy", _CAPTION.format(", ".join(path.name for path in args.texts)))
    args.cache.mkdir(parents=True, exist_ok=True)
    for chosen in args.policies:
        for scorer in scorers:
            table.rows.append(measure(scorer, chosen, source))
            if args.json:
                save(table.rows[-1], table.caption, args.json)
    print(table.markdown())


if __name__ == "__main__":
    main()
