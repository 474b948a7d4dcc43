"""What goes where, for a model of qwen3-30b-a3b's sizes on GPUs of many sizes."""

import contextlib
import functools
import math

import pytest

import qdequant
from qdequant.byte_counts import parse_size
from qdequant.models import placement
from qdequant.models.layers.context import StateShapes
from qdequant.models.layers.experts.plan import LayerSize, plan_cache
from qdequant.models.placement import Demand, place
from qdequant.models.sizing import KERNEL_BYTES, Costs, Limits, step_bytes
from tests.models import converted, samples
from tests.support import assert_same_bits, to_host

GB = 10**9
LAYERS = [LayerSize(128, 8, 2_654_208), LayerSize(128, 8, 3_059_712)] * 24
EXPERT_BYTES, EMBEDDING_BYTES = sum(layer.nbytes for layer in LAYERS), 175_000_000
COSTS = Costs(weights=EXPERT_BYTES + GB, page=128 * 52_224, slot=900_000)
STEP = functools.partial(step_bytes, 2048, 151_936, StateShapes(), True)
DEMAND = Demand(COSTS, {"token_embd.weight": EMBEDDING_BYTES}, LAYERS, STEP, 32_768, 262_144)
DEFAULT, SERVER = Limits(32_768, None, True), Limits("auto", "auto", True)


@pytest.mark.parametrize("limits", [DEFAULT, SERVER])
@pytest.mark.parametrize("free", [5 * GB, 8 * GB, 12 * GB, 16 * GB, 20 * GB])
def test_the_experts_get_what_a_useful_context_leaves(free, limits):
    sizes, tables, plan, rows = place(DEMAND, limits, None, free)
    assert tables == {"token_embd.weight"}
    assert sizes.capacity == 32_768 if limits == DEFAULT or free >= 12 * GB else 8192 <= sizes.capacity <= 32_768
    on_gpu = COSTS.weights - EMBEDDING_BYTES - plan.host_bytes + math.prod(plan.pool)
    used = on_gpu + sizes.nbytes(COSTS) + STEP(rows) + KERNEL_BYTES
    assert free - 1.1 * GB < used <= free
    assert rows == {5 * GB: 4096, 8 * GB: 8192}.get(free, 16_384)


@pytest.mark.parametrize("limits", [DEFAULT, SERVER])
def test_a_model_that_fits_stays_whole(limits):
    assert place(DEMAND, limits, None, 24 * GB)[1:] == (set(), None, 4096)
    assert place(DEMAND, limits, EXPERT_BYTES, 24 * GB).experts is None


def test_a_given_cache_is_kept_and_the_pages_get_the_rest():
    sizes, tables, plan, _ = place(DEMAND, SERVER, 4 * GB, 24 * GB)
    assert (plan.pool.slots, tables) == (4 * GB // 3_059_712, set())
    assert sizes.capacity > 200_000


@pytest.mark.parametrize(
    ("expert_cache", "free", "message"),
    [
        (None, 3 * GB, "even with the experts on the host, 3,9.* 3,000,000,000 are free: 825,000,000 for the other"),
        (10 * GB, 12 * GB, "expert_cache can be at most 8,0.* found 10,000,000,000: of the GPU's 12,000,000,000"),
    ],
)
def test_too_little_gpu_memory_is_told_with_the_sizes(expert_cache, free, message):
    with pytest.raises(MemoryError, match=message):
        place(DEMAND, DEFAULT, expert_cache, free)


RECURRENT = DEMAND._replace(costs=COSTS._replace(page=128 * 10_880, slot=66_000_000))


@pytest.mark.parametrize("demand", [DEMAND, RECURRENT])
@pytest.mark.parametrize("limits", [DEFAULT, SERVER])
def test_a_given_cache_is_refused_or_leaves_room_for_a_step(limits, demand):
    placed = []
    for expert_cache in range(3 * GB, 7 * GB, GB // 10):
        with contextlib.suppress(MemoryError):
            placed.append(place(demand, limits, expert_cache, 8 * GB))
    assert 5 < len(placed) < 35
    for sizes, tables, plan, rows in placed:
        weights = GB - EMBEDDING_BYTES * len(tables) + EXPERT_BYTES - plan.host_bytes + plan.pool.nbytes
        assert weights + sizes.nbytes(demand.costs) + STEP(rows) + KERNEL_BYTES <= 8 * GB


def test_a_server_takes_fewer_sequences_before_it_moves_the_experts_or_gives_up():
    assert place(RECURRENT, SERVER, None, COSTS.weights + 1_600_000_000).experts is None
    assert place(RECURRENT, SERVER, None, 3 * GB).sizes.num_slots < 4


def test_one_layer_of_large_experts_stays_on_the_gpu_and_keeps_the_slots_small():
    plan = plan_cache([*LAYERS, large := LayerSize(128, 8, 5_013_504)], 6 * GB)
    assert (plan.caches(large), plan.host_bytes) == (False, EXPERT_BYTES)
    assert plan.pool == ((6 * GB - large.nbytes) // 3_059_712, 3_059_712)


def test_with_no_flag_a_model_that_does_not_fit_runs(backend, tmp_path, monkeypatch, caplog):
    path, tokens = samples.write("qwen3moe", tmp_path / "model.gguf"), samples.TOKENS[:2]
    expected = to_host(qdequant.Model(path).logits(tokens))

    def with_too_little(demand, limits, expert_cache, free_bytes):
        whole = demand.costs.weights + demand.step_bytes(4096) + KERNEL_BYTES
        cache = placement.for_capacity(limits, demand.costs, 0).nbytes(demand.costs)
        return place(demand, limits, expert_cache, whole + cache - demand.expert_bytes // 3)

    monkeypatch.setattr("qdequant.models.loader.place", with_too_little)
    assert_same_bits(to_host(qdequant.Model(path).logits(tokens)), expected)
    assert "GB of experts and 0.00 GB of tables" in caplog.text


def test_a_block_that_nobody_asked_for_does_not_move_the_experts(tmp_path, monkeypatch, caplog):
    path, sizes = converted.with_mtp("qwen3next", tmp_path / "model.gguf"), []

    def with_room_for_all_but_the_block(demand, limits, expert_cache, free_bytes):
        sizes.append(len(demand.experts))
        return place(demand, limits, demand.expert_bytes // 2 if len(demand.experts) == 3 else None, free_bytes)

    monkeypatch.setattr("qdequant.models.loader.place", with_room_for_all_but_the_block)
    with pytest.warns(UserWarning, match="without its MTP block.* experts would have to stay on the host"):
        qdequant.Model(path).close()
    assert (sizes[-1], caplog.text) == (2, "")
    qdequant.Model(path, speculate="mtp").close()
    assert "The GPU caches" in caplog.text


@pytest.mark.parametrize(
    ("text", "nbytes"), [("4096", 4096), ("4.2GB", 4_200_000_000), ("11 gib", 11 << 30), ("9KB", 9000)]
)
def test_a_size_has_a_unit(text, nbytes):
    assert parse_size(text) == nbytes


@pytest.mark.parametrize("text", ["", "4G", "-1GB", "1e9", "GB", "4iB"])
def test_another_size_is_refused(text):
    with pytest.raises(ValueError, match="a size must be"):
        parse_size(text)
