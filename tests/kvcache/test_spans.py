"""How decoding sequences are cut into parts."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qdequant.kvcache.spans import MAX_PARTS, Splitter


@given(st.lists(st.integers(1, 10**6), max_size=40), st.integers(1, 160), st.integers(1, 64))
def test_every_part_is_listed_once_and_split_ones_stay_within_the_budget(lengths, multiprocessors, kv_heads):
    splitter = Splitter(multiprocessors, kv_heads)
    spans = splitter.split(dict(enumerate(lengths)))
    parts_by_key = {key: parts for key, _, parts in spans}
    assert sorted(parts_by_key) == list(range(len(lengths)))
    assert spans == [(key, part, parts) for key, parts in parts_by_key.items() for part in range(parts)]
    assert all(parts <= MAX_PARTS for parts in parts_by_key.values())
    assert all(parts == 1 for _, _, parts in spans[splitter.budget(len(lengths)) :])


def test_an_even_batch_that_fills_the_gpu_is_not_split():
    assert len(Splitter(132, 8).split(dict.fromkeys(range(16), 8192))) == 16


def test_one_long_sequence_among_short_ones_is_spread_over_the_gpu():
    spans = Splitter(132, 8).split({0: 100_000, **dict.fromkeys(range(1, 64), 100)})
    assert sum(key == 0 for key, _, _ in spans) >= 16


@pytest.mark.parametrize("sequences", [4, 8])
def test_lengths_that_differ_by_a_few_positions_share_one_wave_equally(sequences):
    spans = Splitter(132, 8).split({key: 5000 + key for key in range(sequences)})
    assert [parts for _, _, parts in spans] == [16 // sequences] * 16


@given(st.lists(st.integers(1, 400), min_size=1, max_size=5))
def test_short_sequences_take_one_wave_whose_longest_span_is_the_least_possible(lengths):
    spans = Splitter(7, 1).split(dict(enumerate(lengths)))
    ways = (parts for parts in itertools.product(range(1, 8), repeat=len(lengths)) if sum(parts) == 7)
    assert len(spans) == 7
    assert max(lengths[key] / parts for key, _, parts in spans) == min(max(np.divide(lengths, way)) for way in ways)


def test_long_sequences_that_would_leave_a_wave_uneven_are_cut_finer():
    assert len(Splitter(132, 8).split(dict.fromkeys(range(10), 8192))) == 30
