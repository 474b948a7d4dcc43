"""How decoding sequences are cut into parts."""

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
