import functools

import numpy as np
import pytest

from qdequant.quantizer import knapsack

BITS = np.array([2.06, 2.56, 3.44, 4.5, 6.56, 16])


def problem(rows, seed):
    random = np.random.default_rng(seed)
    sizes = (random.choice([1, 4, 14], (rows, 1)) * 1000 * BITS).astype(np.int64)
    losses = random.lognormal(0, 2, (rows, 1)) * 4.0**-BITS * random.uniform(0.8, 1.25, sizes.shape)
    losses[0, :2] = losses[1, -1] = np.inf
    return sizes, losses, int(sizes[:, 2].sum() * random.uniform(0.9, 2))


@pytest.mark.parametrize("seed", range(20))
def test_it_is_near_the_best_of_all_combinations(seed):
    sizes, losses, budget = problem(7, seed)
    choices, rows = knapsack.choose(sizes, losses, budget, slack=budget), np.arange(7)
    all_sizes, all_losses = (functools.reduce(np.add.outer, table) for table in (sizes, losses))
    assert sizes[rows, choices].sum() <= budget
    assert losses[rows, choices].sum() <= 1.05 * all_losses[all_sizes <= budget].min()


@pytest.mark.parametrize("rows", [30, 2000])
def test_it_fills_the_budget(rows):
    sizes, losses, budget = problem(rows, seed=1)
    assert (
        0.995 * budget <= sizes[np.arange(rows), knapsack.choose(sizes, losses, budget, slack=budget)].sum() <= budget
    )


def test_one_row_takes_the_best_that_fits():
    """That option lies above the line between its neighbours, so no price would choose it."""
    assert knapsack.choose(np.array([[10, 20, 30]]), np.array([[9.0, 8, 0]]), 25, slack=25).tolist() == [1]


@pytest.mark.parametrize(("worse", "expected"), [(1.05, 1), (1.2, 0)])
def test_only_a_little_is_given_up_to_fill_the_budget(worse, expected):
    assert knapsack.choose(np.array([[90, 99]]), np.array([[1, worse]]), 100, slack=1).tolist() == [expected]
