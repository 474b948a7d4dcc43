"""Takes one option from each row of a table, for the least total loss within a total size."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

Sizes = npt.NDArray[np.int64]
Losses = npt.NDArray[np.float64]
Choices = npt.NDArray[np.intp]

_PRICES = 2.0**-200, 2.0**200
_HALVINGS, _TRADED_OPTIONS = 64, 1024
_MOST_GIVEN_UP = 0.1
"""Of the loss."""


def choose(sizes: Sizes, losses: Losses, budget: int, slack: float) -> Choices:
    """An option with an infinite loss is never taken. The smallest of the others must fit the budget together.

    At the right price for a byte, each row's cheapest option nearly fills the budget. Trades then use up the rest,
    and a last one may give up a little to leave no more than the `slack`.
    """
    rows, (low, high) = np.arange(len(sizes)), _PRICES
    extra_sizes = sizes - np.where(np.isfinite(losses), sizes, sizes.max()).min(axis=1, keepdims=True)
    for _ in range(_HALVINGS):
        price = (low * high) ** 0.5
        fits = sizes[rows, (losses + price * extra_sizes).argmin(axis=1)].sum() <= budget
        low, high = (low, price) if fits else (price, high)
    costs = losses + high * extra_sizes
    choices: Choices = costs.argmin(axis=1)
    regrets = (costs - costs[rows, choices][:, None]).ravel()
    traded = np.argsort(regrets, kind="stable")[: min(len(rows) + _TRADED_OPTIONS, np.isfinite(regrets).sum())]
    pairs = _Pairs(sizes, losses, choices, *np.divmod(traded, sizes.shape[1]))
    while pairs.take_best(0, budget, least_gain=0):
        pass
    if sizes[rows, choices].sum() < budget - slack:
        pairs.take_best(budget - slack, budget, least_gain=-_MOST_GIVEN_UP * losses[rows, choices].sum())
    return choices


class _Pairs(NamedTuple):
    """Changes to `choices` in one row or two, among the options that `rows` and `options` list."""

    sizes: Sizes
    losses: Losses
    choices: Choices
    rows: Choices
    options: Choices

    def take_best(self, least_size: float, most_size: int, least_gain: float) -> bool:
        sizes, losses, choices, rows, options = self
        totals = sizes[np.arange(len(sizes)), choices].sum() + _sums(sizes[rows, options] - sizes[rows, choices[rows]])
        is_allowed = (least_size <= totals) & (totals <= most_size)
        is_allowed &= (rows[:, None] != rows) | np.eye(len(rows), dtype=bool)
        gains = np.where(is_allowed, _sums(losses[rows, choices[rows]] - losses[rows, options]), -np.inf)
        if gains.max() <= least_gain:
            return False
        pair = list(np.unravel_index(gains.argmax(), gains.shape))
        choices[rows[pair]] = options[pair]
        return True


def _sums(values: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """Of every two values, with each value alone on the diagonal."""
    sums: npt.NDArray[Any] = values[:, None] + values - np.diag(values)
    return sums
