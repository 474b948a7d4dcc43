"""The kernel that reduces rows of logits."""

import numpy as np
import pytest

from qdequant.device import get_backend
from qdequant.models.layers.kernels import Kernels
from qdequant.models.scoring.token_scorer import TOKEN_SCORE, TokenScorer
from tests.kvcache.variants import HOPPER
from tests.scoring import oracle
from tests.support import ON_GPU, poisoned, pretending, to_device, to_host

ROWS = 256 if ON_GPU else 6
VOCABULARY_SIZES = [5, 1031, *([49152, 128256, 262147] if ON_GPU else [4999])]


def score(logits, base_logits, targets):
    """One more row of scores must stay as it is."""
    scores = poisoned((len(targets) + 1, 4), np.float32)
    arrays = to_device(logits), None if base_logits is None else to_device(base_logits)
    TokenScorer(Kernels(get_backend()), logits.shape[1])(to_device(np.asarray(targets, np.int32)), scores, *arrays)
    found = to_host(scores)
    assert np.isnan(found[-1]).all()
    return found[:-1].view(TOKEN_SCORE.dtype)[:, 0]


def random_rows(size):
    """Each row has its own offset, and its own distance from the base: from a KL of 1e-8 to one of tens."""
    random = np.random.default_rng(size)
    base = random.normal(0, 3, (ROWS, size)) + random.uniform(-100, 100, (ROWS, 1))
    logits = base + np.geomspace(2e-4, 10, ROWS)[:, None] * random.normal(size=base.shape) + 7
    return logits.astype(np.float32), base.astype(np.float32), [size - 1, *random.integers(size, size=ROWS - 1)]


@pytest.mark.parametrize("size", VOCABULARY_SIZES)
def test_scores_are_those_of_float64(size):
    logits, base, targets = random_rows(size)
    found, kl = score(logits, base, targets), oracle.kl(logits, base)
    np.testing.assert_allclose(found["nll"], oracle.nll(logits, targets), 1e-6, 1e-5)
    np.testing.assert_allclose(found["base_nll"], oracle.nll(base, targets), 1e-6, 1e-5)
    np.testing.assert_array_less(abs(found["kl"] - kl), 3e-5 * kl + 1e-6 * np.sqrt(kl) + 1e-11)
    np.testing.assert_array_equal(found["same_top"], logits.argmax(1) == base.argmax(1))
    assert 0 < found["same_top"].sum() < ROWS
    np.testing.assert_array_equal(score(logits, None, targets)["nll"], found["nll"])


def test_equal_rows_have_no_divergence_at_all():
    logits, _, targets = random_rows(1031)
    found = score(logits, logits, targets)
    assert found["kl"].tobytes() == bytes(4 * ROWS)
    assert found["same_top"].all()


def test_the_first_of_equal_logits_is_the_top_one():
    logits, base, targets = random_rows(1031)
    logits[:, [400, 400 + 288, 900]], base[:, 400] = 200, 200  # two of them in one thread
    assert score(logits, base, targets)["same_top"].all()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_logit_that_is_not_finite_marks_its_row(bad):
    logits, base, targets = random_rows(1031)
    logits[1, 1029] = base[2, 3] = logits[4] = bad
    found = score(logits, base, targets)
    assert np.flatnonzero(~np.isfinite(found["nll"])).tolist() == [1, 4]
    assert np.flatnonzero(~np.isfinite(found["base_nll"])).tolist() == [2]


@pytest.mark.skipif(ON_GPU, reason="only the emulator sees an access ahead of the wait")
def test_a_dependent_launch_waits_its_turn():
    with pretending(**HOPPER):
        test_scores_are_those_of_float64(5)
