"""The figures of an evaluation, gathered from its tokens' scores in a fixed amount of memory."""

import math
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

_DROPPED_BITS = 13
"""Of a float32's 23 bits of fraction. The ten that stay put a value within 0.05% of its bin's."""


class Scores(NamedTuple):
    """Each error is the standard error of a mean over the tokens. Without a base, those from `kl` on are None."""

    tokens: int
    perplexity: float
    perplexity_error: float
    kl: float | None = None
    kl_error: float | None = None
    kl_median: float | None = None
    kl_p99: float | None = None
    same_top: float | None = None
    same_top_error: float | None = None
    base_perplexity: float | None = None
    base_perplexity_error: float | None = None


class Mean:
    def __init__(self) -> None:
        self.count, self._sum, self._squares = 0, 0.0, 0.0

    def add(self, values: npt.NDArray[Any]) -> None:
        values = values.astype(np.float64)
        self.count += values.size
        self._sum += float(values.sum())
        self._squares += float(np.square(values).sum())

    def with_error(self) -> tuple[float, float]:
        mean = self._sum / self.count
        return mean, math.sqrt(max(self._squares / self.count - mean**2, 0) / (self.count - 1))


class Histogram:
    """Counts float32 values that are not negative. A value's leading bits are its bin, so no range need be chosen."""

    def __init__(self) -> None:
        self._counts = np.zeros(2**31 >> _DROPPED_BITS, np.int64)

    def add(self, values: npt.NDArray[np.float32]) -> None:
        np.add.at(self._counts, (values.view(np.uint32) + (1 << _DROPPED_BITS - 1)) >> _DROPPED_BITS, 1)

    def quantile(self, share: float) -> float:
        """It interpolates between the two nearest values, as NumPy and llama-perplexity do."""
        ends = np.cumsum(self._counts)
        rank = share * (int(ends[-1]) - 1)
        bins = np.searchsorted(ends, [math.floor(rank), math.ceil(rank)], side="right")
        below, above = (bins.astype(np.uint32) << _DROPPED_BITS).view(np.float32).tolist()
        return float(below + (above - below) * (rank % 1))


class Statistics:
    def __init__(self, has_base: bool) -> None:
        self._means = {name: Mean() for name in (("nll", "base_nll", "kl", "same_top") if has_base else ("nll",))}
        self._kl_histogram = Histogram() if has_base else None

    def add(self, scores: npt.NDArray[np.void]) -> None:
        """Takes a `TOKEN_SCORE` for each token."""
        for name, mean in self._means.items():
            mean.add(scores[name])
        if self._kl_histogram:
            self._kl_histogram.add(scores["kl"])

    def scores(self) -> Scores:
        means, histogram = self._means, self._kl_histogram
        own = means["nll"].count, *_perplexity(means["nll"])
        if not histogram:
            return Scores(*own)
        kl = *means["kl"].with_error(), histogram.quantile(0.5), histogram.quantile(0.99)
        return Scores(*own, *kl, *means["same_top"].with_error(), *_perplexity(means["base_nll"]))


def _perplexity(nll: Mean) -> tuple[float, float]:
    mean, error = nll.with_error()
    with np.errstate(over="ignore"):  # a broken model's may be infinite
        perplexity = float(np.exp(mean))
    return perplexity, perplexity * error
