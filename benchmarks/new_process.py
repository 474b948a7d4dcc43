"""What the user of a new process waits for: the first token, a long chat, and mixed traffic. Prints JSON."""

import itertools
import json
import sys
import time

import numpy as np

import qdequant

CHAT_TURNS, TRAFFIC_PROMPTS = 24, 128
_VOCABULARY = 100_000
_RANDOM = np.random.default_rng(0)


def main() -> None:
    """The first line that it prints says only that the first token has come."""
    with qdequant.Model(sys.argv[1], speculate=None) as model:
        next(model.generate([_fresh(30)], max_tokens=1, stop=()))
        print(flush=True)
        waits = chat_waits(model)
        figures = {"chat's waits": sum(waits), "worst wait": max(waits)}
        print(json.dumps(figures | {f"{run} traffic": traffic_speed(model) for run in ("first", "second")}))


def chat_waits(model: "qdequant.Model") -> list[float]:
    """The seconds to each turn's first token, in a chat that grows to about 18,000 tokens."""
    history, waits = [], []
    for _ in range(CHAT_TURNS):
        history += _fresh(int(_RANDOM.integers(10, 2000)))
        start, reply = time.perf_counter(), model.generate([history], max_tokens=16, stop=())
        first = next(reply)
        waits.append(time.perf_counter() - start)
        history += [token for _, token in itertools.chain([first], reply)]
    return waits


def traffic_speed(model: "qdequant.Model") -> float:
    """Tokens a second for prompts of mixed lengths, whose replies stop at random."""
    prompts = [_fresh(int(length)) for length in np.clip(_RANDOM.lognormal(5, 1.2, TRAFFIC_PROMPTS), 4, 4000)]
    start = time.perf_counter()
    tokens = model.generate(prompts, max_tokens=100, temperature=0.8, top_p=0.95, stop=range(0, _VOCABULARY, 80))
    return sum(1 for _ in tokens) / (time.perf_counter() - start)


def _fresh(length: int) -> list[int]:
    """As `shaped_models.fresh_prompt`, whose imports would count toward the start."""
    prompt: list[int] = _RANDOM.integers(_VOCABULARY, size=length).tolist()
    return prompt


if __name__ == "__main__":
    main()
