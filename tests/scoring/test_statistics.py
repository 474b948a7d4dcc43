import math
import pickle

import numpy as np
import pytest

from qdequant.models.scoring.statistics import Histogram, Statistics
from qdequant.models.scoring.token_scorer import TOKEN_SCORE


def random_scores(count):
    random, scores = np.random.default_rng(count), np.empty(count, TOKEN_SCORE.dtype)
    scores["nll"], scores["base_nll"] = random.exponential(2, (2, count))
    scores["kl"], scores["same_top"] = random.lognormal(-8, 4, count), random.random(count) < 0.8
    return scores


def mean_and_error(values):
    return values.mean(dtype=np.float64), values.std(ddof=1, dtype=np.float64) / math.sqrt(len(values))


@pytest.mark.parametrize("count", [2, 7, 100_000])
def test_the_figures_are_numpys_and_take_no_more_memory_for_more_tokens(count):
    scores, statistics = random_scores(count), Statistics(has_base=True)
    size = len(pickle.dumps(statistics))
    for part in np.array_split(scores, 2):
        statistics.add(part)
    found = statistics.scores()._asdict()
    assert found["tokens"] == count
    for name, field in ("perplexity", "nll"), ("base_perplexity", "base_nll"):
        mean, error = mean_and_error(scores[field])
        assert (found[name], found[f"{name}_error"]) == pytest.approx((math.exp(mean), math.exp(mean) * error))
    for name in "kl", "same_top":
        assert (found[name], found[f"{name}_error"]) == pytest.approx(mean_and_error(scores[name]))
    np.testing.assert_allclose([found["kl_median"], found["kl_p99"]], np.quantile(scores["kl"], [0.5, 0.99]), 2**-11)
    assert len(pickle.dumps(statistics)) < size + 100


def test_the_histogram_holds_zero_and_huge_values():
    (histogram := Histogram()).add(np.float32([0, 0, 0, 1e-30, 1e30]))
    np.testing.assert_allclose([histogram.quantile(share) for share in (0.5, 0.75, 1)], [0, 1e-30, 1e30], 2**-11)


def test_a_perplexity_beyond_float64_is_infinite():
    scores, statistics = random_scores(7), Statistics(has_base=False)
    scores["nll"] += 1000
    statistics.add(scores)
    assert statistics.scores().perplexity == math.inf
