"""Sizes that are left to the free memory."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qdequant.models import loader
from qdequant.models.engine.state import StateStore
from qdequant.models.layers.context import AttentionShape, StateShapes
from qdequant.models.sizing import Costs, Limits, fill_memory, step_bytes

GB, AUTO = 10**9, Limits("auto", "auto", True)
LLAMA_8B = Costs(weights=4_900_000_000, page=128 * 32 * 2 * 8 * 136, slot=2**20)
RECURRENT_27B = Costs(weights=17 * GB, page=128 * 16 * 2 * 4 * 272, slot=160 * 10**6)
STEP = step_bytes(4096, 128_256, StateShapes())
WORKING = STEP + 2**28


def cache_bytes(sizes, costs):
    pages = sizes.capacity // 128 + sizes.num_slots - 1
    return pages * costs.page + (sizes.num_slots + sizes.num_snapshots) * costs.slot


@given(st.sampled_from([LLAMA_8B, RECURRENT_27B]), st.integers(5 * GB, 60 * GB), st.sampled_from(["auto", None, 3]))
def test_the_cache_takes_what_the_steps_and_a_desktop_leave(costs, spare, max_sequences):
    free = costs.weights + spare
    sizes = fill_memory(AUTO._replace(max_sequences=max_sequences), costs, free, STEP, 2**20)
    left = spare - WORKING - cache_bytes(sizes, costs)
    assert 2**30 <= left <= max(2**30, free // 20) + 2 * costs.page
    assert max_sequences != 3 or sizes.num_slots == 3


@pytest.mark.parametrize(
    ("costs", "free", "slots", "least_capacity"),
    [(LLAMA_8B, 84 * GB, 128, 900_000), (LLAMA_8B, 7.5 * GB, 16, 8192), (RECURRENT_27B, 24 * GB, 4, 65_536)],
)
def test_usual_cards_get_usable_sizes(costs, free, slots, least_capacity):
    sizes = fill_memory(AUTO, costs, int(free), STEP, 131_072)
    assert sizes.num_slots == slots
    assert sizes.capacity >= least_capacity


def test_a_given_capacity_stays_and_leaves_less_for_slots():
    small, large = (fill_memory(Limits(n, "auto", True), RECURRENT_27B, 48 * GB, STEP, 2**18) for n in (999, 700_000))
    assert (small.capacity, large.capacity) == (999, 700_000)
    assert small.num_slots > large.num_slots


def test_a_given_capacity_that_takes_the_desktops_room_still_runs_many_sequences():
    free = 9 * GB
    sizes = fill_memory(Limits(24_000, "auto", True), LLAMA_8B, free, STEP, 2**17)
    assert sizes.num_slots == 8
    assert 0.6 * GB < free - LLAMA_8B.weights - WORKING - cache_bytes(sizes, LLAMA_8B) < 2**30


@pytest.mark.parametrize("name", ["llama", "qwen35", "gemma3"])
def test_a_model_takes_no_more_than_is_free_nor_than_it_can_use(name, open_sample, backend, monkeypatch):
    states = []
    monkeypatch.setattr(loader, "StateStore", lambda *a, **k: states.append(StateStore(*a, **k)) or states[-1])
    roomy = open_sample(name, capacity="auto", max_sequences=2)
    assert (roomy.capacity, roomy.max_sequences) == (2 * roomy.context_length, 2)
    monkeypatch.setattr(backend.memory, "free_bytes", lambda: 24 * 2**20)
    tight = open_sample(name, capacity="auto")
    assert 2**21 < states[-1].nbytes <= 2**23
    assert tight.max_sequences == states[-1].num_slots < 128


@pytest.mark.gpu
def test_longer_and_longer_steps_take_no_more_memory(open_sample, backend):
    model = open_sample("llama", metadata={"llama.context_length": 4097}, capacity="auto", max_sequences=2)
    pool = backend.xp.get_default_memory_pool()
    before = pool.total_bytes()
    for length in 40, 600, 1500, 4096:
        model.complete([[length % 90] * length], max_tokens=1)
    assert pool.total_bytes() <= before


def test_only_layers_without_a_window_limit_the_scores_of_a_mixed_step():
    full, windowed = (AttentionShape(32, 8, 128, window, None) for window in (None, 1024))
    assert loader._mixed_step_scores(StateShapes([full, windowed] * 32)) == 1024 * 32_768
    assert loader._mixed_step_scores(StateShapes([windowed] * 32)) > 2**40
