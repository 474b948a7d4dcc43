"""Replays a trace of `benchmarks.routing_traces` through caches of experts, to compare their policies."""

import argparse
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import qdequant
from benchmarks.record import Record
from benchmarks.report import Cell, Table

Rankings = NDArray[np.integer[Any]]
"""Experts, the best first, by step, row, layer and rank."""
Counts = NDArray[np.int64]
"""How many rows pick an expert, by step, layer and expert."""
Mask = NDArray[np.bool_]
Worths = Iterator[NDArray[np.float64]]
"""A policy's worth of each layer's experts, as each layer of each step has picked. The least is evicted."""

SHARES = (0.1, 0.2, 0.5)
HALF_LIVES = (2, 4, 8, 16, 32, 64, 128, 256, 512)
_GUESSING_HALF_LIFE = 16
_WARMING_STEPS = 32


def count(picks: Rankings, experts: int) -> Counts:
    return np.asarray((picks[..., None] == np.arange(experts)).sum(axis=(1, 3)))


def lru(counts: Counts) -> Worths:
    last_use = np.zeros(counts.shape[1:])
    for time, (step, layer) in enumerate(np.ndindex(counts.shape[:2])):
        last_use[layer, counts[step, layer] > 0] = time
        yield last_use


def decayed(counts: Counts, half_life: float) -> Worths:
    """Every expert, cached or not, gains 1 for each row that picks it. With no decay, this is LFU."""
    scores = np.zeros(counts.shape[1:])
    for step in counts:
        scores *= 0.5 ** (1 / half_life)
        for layer, picks in enumerate(step):
            scores[layer] += picks
            yield scores


def two_half_lives(counts: Counts, short: float, long: float) -> Worths:
    """The sum of a recent rate of picks and a lasting one."""
    for recent, lasting in zip(decayed(counts, short), decayed(counts, long), strict=True):
        yield recent / short + lasting / long


def by_turn(counts: Counts, half_life: float) -> Worths:
    """The score, halved for a step's wait: a layer that has just run holds its slots that long before any hit."""
    layers = counts.shape[1]
    waits = [(np.arange(layers)[:, None] - layer - 1) % layers / layers for layer in range(layers)]
    for scores, wait in zip(decayed(counts, half_life), itertools.cycle(waits)):
        yield scores * 0.5**wait


def class_lru(counts: Counts) -> Worths:
    """As llama.cpp's cache: an expert's age, over the power of two of its decayed uses at the last one."""
    layers = counts.shape[1]
    ages, classes = np.zeros(counts.shape[1:]), np.ones(counts.shape[1:])
    for time, uses in enumerate(decayed(counts.clip(max=1), 128)):
        step, layer = divmod(time, layers)
        picked = counts[step, layer] > 0
        ages[layer] = np.where(picked, 0, ages[layer] + 1)
        classes[layer, picked] = 2 ** np.floor(np.log2(uses[layer, picked]))
        yield -ages / classes


def belady(counts: Counts) -> Worths:
    """The optimum, which knows the future: it evicts what is needed last."""
    steps, layers, _ = counts.shape
    uses = np.where(counts > 0, np.arange(steps * layers).reshape(steps, layers, 1), np.inf)
    next_uses = np.full(counts.shape, np.inf)
    next_uses[:-1] = np.minimum.accumulate(uses[:0:-1])[::-1]
    worths = np.zeros(counts.shape[1:])
    for step, layer in np.ndindex(steps, layers):
        worths[layer] = -next_uses[step, layer]
        yield worths


POLICIES: dict[str, Callable[[Counts], Worths]] = {
    "LRU": lru,
    "LFU": partial(decayed, half_life=math.inf),
    **{f"half-life {steps}": partial(decayed, half_life=steps) for steps in HALF_LIVES},
    "half-lives 4 and 128": partial(two_half_lives, short=4, long=128),
    **{f"half-life {steps}, by turn": partial(by_turn, half_life=steps) for steps in (8, 16)},
    "llama.cpp's": class_lru,
    "Belady": belady,
}


def replay(counts: Counts, worths: Worths, slots: int) -> Mask:
    """What one pool holds of each layer as its turn comes, by step, layer and expert.

    Every miss is admitted. What a layer has just picked is evicted only if it alone overflows the pool.
    """
    cached, found = np.zeros(counts.shape[1:], bool), np.zeros(counts.shape, bool)
    picked, flat = counts > 0, cached.reshape(-1)
    for (step, layer), worth in zip(np.ndindex(counts.shape[:2]), worths, strict=True):
        found[step, layer] = cached[layer]
        cached[layer] |= picked[step, layer]
        if (excess := np.count_nonzero(cached) - slots) > 0:
            cached[layer] ^= picked[step, layer]
            others = flat.nonzero()[0]
            flat[others[worth.take(others).argsort(kind="stable")[:excess]]] = False
            kept = picked[step, layer].nonzero()[0]
            if excess > len(others):
                kept = kept[worth[layer, kept].argsort(kind="stable")[excess - len(others) :]]
            cached[layer, kept] = True
    return found


def simulate(counts: Counts, policy: Callable[[Counts], Worths], share: float, pools: int = 1) -> Mask:
    """As `replay`, with this share of the experts cached, and the layers and slots dealt evenly among the pools."""
    slots = round(share * counts[0].size)
    parts = enumerate(np.split(counts, pools, axis=1))
    return np.concatenate([replay(part, policy(part), (slots + i) // pools) for i, part in parts], axis=1)


def hit_rate(counts: Counts, cached: Mask) -> float:
    """In percent. An expert that several rows of a step pick counts once, as it crosses the bus once."""
    return 100 * float(cached[_WARMING_STEPS:][counts[_WARMING_STEPS:] > 0].mean())


def most_picked(counts: Counts, share: float) -> Mask:
    """The best cache that never changes, chosen with hindsight. Its hits are those of skew alone."""
    ranks = np.argsort(-(counts > 0).sum(axis=0), axis=None).argsort().reshape(counts.shape[1:])
    return np.broadcast_to(ranks < round(share * ranks.size), counts.shape)


def locality(counts: Counts, share: float) -> dict[str, Cell]:
    """Shuffling the steps keeps the skew and removes the repetition."""
    shuffled = np.random.default_rng(0).permutation(counts)
    return {
        "LRU": hit_rate(counts, simulate(counts, lru, share)),
        "LRU, steps shuffled": hit_rate(shuffled, simulate(shuffled, lru, share)),
        "best fixed set": hit_rate(counts, most_picked(counts, share)),
        "picked in the step before": hit_rate(counts, np.roll(counts, 1, axis=0) > 0),
    }


def guessing(picked: Mask, guessed: Mask, cached: Mask) -> dict[str, Cell]:
    """Guesses are judged beside the cache, and do not enter it."""
    missed, fetched = picked & ~cached, guessed & ~cached
    return {
        "% of picks caught": 100 * float(guessed[picked].mean()),
        "% of misses caught": 100 * float(guessed[missed].mean()),
        "wasted fetches for each miss": float((fetched & ~picked).sum() / missed.sum()),
    }


def in_steps(rankings: Rankings, rows: int) -> Rankings:
    """A trace's sequences, one after another in one row, or side by side."""
    return rankings.reshape(rows, -1, *rankings.shape[2:]).swapaxes(0, 1)


def measure(trace: Mapping[str, Any], used_experts: Sequence[int]) -> list[Table]:
    sequences, tokens, layers, experts = trace["rankings"].shape
    hits = Table(
        "hits",
        f"Hits in % of the experts that a step needs, by the share cached. {trace['model']} (Apache-2.0), on "
        f"{sequences} sequences of {tokens} tokens: chats with its own replies, and {', '.join(trace['texts'])}. "
        "One row takes them in turn. Picks that overflow a layer's own pool pass through room that is not counted.",
    )
    skew = Table("locality", "Hits in %, with one pool. What LRU loses by shuffling, it owed to repetition.")
    guesses = Table(
        "guesses",
        "A router's best experts on the router input of the layer before, from the second layer on. The misses "
        f"are those of one pool, at a half-life of {_GUESSING_HALF_LIFE}.",
    )
    for used, rows in itertools.product(used_experts, (1, sequences)):
        case: dict[str, Cell] = {"picks": used, "rows": rows}
        counts = count(in_steps(trace["rankings"], rows)[..., :used], experts)
        for pools, (name, policy) in itertools.product((1, layers), POLICIES.items()):
            rates = {f"{share:.0%}": hit_rate(counts, simulate(counts, policy, share, pools)) for share in SHARES}
            hits.rows.append({**case, "pools": pools, "policy": name, **rates})
        for share in SHARES:
            case["cached"] = f"{share:.0%}"
            skew.rows.append(case | locality(counts, share))
            cached = simulate(counts, partial(decayed, half_life=_GUESSING_HALF_LIFE), share)
            for best in (used // 2, used, 2 * used):
                guessed = count(in_steps(trace["guesses"], rows)[..., :best], experts) > 0
                masks = (mask[_WARMING_STEPS:, 1:] for mask in (counts > 0, guessed, cached))
                guesses.rows.append({**case, "best": best, **guessing(*masks)})
    return [hits, skew, guesses]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.expert_policies", description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--picks", type=int, nargs="+", default=[8, 2], help="replay each token's best so many")
    parser.add_argument("--json", type=Path, help="where to save the record")
    args = parser.parse_args(argv)
    tables = measure(dict(np.load(args.trace)), args.picks)
    if args.json:
        versions = {"qdequant": qdequant.__version__, "numpy": np.__version__}
        Record.of_today({"cpu": "a CPU"}, versions, *tables).save(args.json)
    print("\n\n".join(table.markdown() for table in tables))


if __name__ == "__main__":
    main()
