"""Scores a trained model under lm-evaluation-harness, through `qdequant serve` and llama-server, and compares them.

The harness's `local-completions` runs a task of generation on both. Its task of multiple choice needs `echo`, which
llama-server lacks, so that one's log-likelihoods are asked for here, a token at a time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import servers
from benchmarks.harness_tasks import CHOICE, GENERATION, write_tasks
from benchmarks.report import Options, Table
from benchmarks.servers import HOST, Server

_FORCING_BIAS = 1000.0
_MOST_DIFFERENCE = 0.35
"""In a choice's log-likelihood, on average. On SmolLM2-135M in Q4_K_M, ggml's CPU is 0.18 from transformers."""
_MOST_CHANGED_SHARE = 0.1
"""Of the answers. A near tie may go either way."""


class Outcome(NamedTuple):
    """What one server made of the tasks."""

    generations: list[str]
    exact_match: float
    likelihoods: list[list[float]]
    """Of each question's choices."""
    accuracy: float


def evaluate(server: Server, python: str, tasks: Path, name: str, *flags: str, **model: object) -> list[Any]:
    """Runs the harness on a task, and gives its logged samples in the questions' order."""
    model |= {"model": "any", "base_url": f"http://{HOST}:{server.port}/v1/completions", "timeout": 3600}
    with tempfile.TemporaryDirectory() as folder:
        command = [python, "-m", "lm_eval", "--model", "local-completions", "--tasks", name, "--log_samples"]
        command += ["--model_args", ",".join(f"{key}={value}" for key, value in model.items())]
        command += ["--include_path", str(tasks), "--output_path", folder, *flags]
        # Unless it is offline, the harness reports each data set that it loads, local ones too.
        subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": folder}, check=True)
        (log,) = Path(folder).rglob("samples_*.jsonl")
        return sorted(map(json.loads, log.read_bytes().splitlines()), key=lambda sample: sample["doc_id"])


def generated(server: Server, python: str, tasks: Path) -> tuple[list[str], float]:
    """The answers, and their score. Prompts go as text, since the harness cannot use llama-server's tokenizer."""
    samples = evaluate(server, python, tasks, GENERATION, tokenizer_backend="none")
    return [sample["resps"][0][0] for sample in samples], _mean(samples, "exact_match")


def likelihood_in_llama_server(server: Server, context: str, continuation: str) -> float:
    """A bias forces each token, whose reported probability is from the logits before any bias."""
    before, whole = (server.post("/tokenize", content=text)["tokens"] for text in (context, context + continuation))
    total = 0.0
    for end in range(len(before), len(whole)):
        options = {"n_predict": 1, "n_probs": 1, "temperature": 0, "logit_bias": [[whole[end], _FORCING_BIAS]]}
        (forced,) = server.post("/completion", prompt=whole[:end], **options)["completion_probabilities"]
        if forced["id"] != whole[end]:
            raise servers.ServerError(f"the bias must force token {whole[end]}, found {forced['id']}")
        total += forced["logprob"]
    return total


def run(model: Path, peer: Path, python: str, limit: int | None, flags: Sequence[str] = ()) -> tuple[Outcome, Outcome]:
    """Our outcome, and llama-server's."""
    with tempfile.TemporaryDirectory() as folder:
        tasks = write_tasks(Path(folder), limit)
        with servers.qdequant_serve(model, flags) as server:
            questions = evaluate(server, python, tasks, CHOICE, "--batch_size", "4")
            likelihoods = [[float(value) for value, _ in question["filtered_resps"]] for question in questions]
            ours = Outcome(*generated(server, python, tasks), likelihoods, _mean(questions, "acc"))
        with servers.llama_server(peer, model, ["--ctx-size", "1024"]) as server:
            likelihoods = [
                [likelihood_in_llama_server(server, *pair.values()) for pair in question["arguments"].values()]
                for question in questions
            ]
            is_right = np.argmax(likelihoods, axis=1) == [question["doc"]["answer"] for question in questions]
            return ours, Outcome(*generated(server, python, tasks), likelihoods, float(is_right.mean()))


def _mean(samples: list[Any], metric: str) -> float:
    return float(np.mean([sample[metric] for sample in samples]))


def compare(ours: Outcome, theirs: Outcome) -> Table:
    other_texts = np.not_equal(ours.generations, theirs.generations).mean()
    other_choices = (np.argmax(ours.likelihoods, axis=1) != np.argmax(theirs.likelihoods, axis=1)).mean()
    mean_gap = np.abs(np.subtract(ours.likelihoods, theirs.likelihoods)).mean()
    own_mean, peer_mean = (float(np.mean(outcome.likelihoods)) for outcome in (ours, theirs))
    table = Table("harness", f"Scores on {len(ours.generations)} questions, and how far the answers differ.")
    for figure, own, peer, difference, most in [
        ("exact match", ours.exact_match, theirs.exact_match, other_texts, _MOST_CHANGED_SHARE),
        ("accuracy", ours.accuracy, theirs.accuracy, other_choices, _MOST_CHANGED_SHARE),
        ("log-likelihood", own_mean, peer_mean, mean_gap, _MOST_DIFFERENCE),
    ]:
        scores = {"qdequant": own, "llama-server": peer, "difference by answer": float(difference)}
        table.rows.append({"figure": figure, **scores, "at most": most, "met": "yes" if difference <= most else "no"})
    return table


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.harness", description=__doc__)
    parser.add_argument("model", type=Path, help="a trained GGUF, such as SmolLM2")
    parser.add_argument("--ggml", type=Path, required=True, help="folder of ggml's libraries and llama-server")
    parser.add_argument("--python", default=sys.executable, help="a Python that has lm_eval[api]; default: this one")
    parser.add_argument("--limit", type=int, help="the number of questions; default: all")
    parser.add_argument("--out", type=Path, help="folder for the JSON; default: only print")
    arguments = parser.parse_args(argv)
    table = compare(*run(arguments.model, arguments.ggml, arguments.python, arguments.limit))
    print(f"\n{table.markdown()}")
    if arguments.out:
        from benchmarks import machine  # here, since it imports CuPy

        record = machine.new_record(Options(ggml=arguments.ggml))
        record.tables.append(table)
        record.save(arguments.out / "harness.json")
    return int(any(row["met"] == "no" for row in table.rows))


if __name__ == "__main__":
    sys.exit(main())
