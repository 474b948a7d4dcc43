"""Experts on the host. Every result is held to that of the same model whole on the GPU, bit for bit."""

import functools
from unittest import mock

import gguf
import numpy as np
import pytest

import qdequant
from qdequant.device import host_memory
from qdequant.files.gguf_file import model_of
from qdequant.models import loader
from qdequant.models.building import build_decoder, read_config
from qdequant.models.engine import runner
from qdequant.models.layers.delta_rule import Entries
from qdequant.models.layers.experts import cache, fetcher, streaming
from qdequant.models.layers.experts.plan import plan_cache
from qdequant.models.layers.moe import TopExperts
from tests.kvcache.variants import HOPPER
from tests.models import converted, samples
from tests.models.samples import SAMPLES, TOKENS
from tests.support import ON_GPU, assert_same_bits, pretending, to_host

EXPERTS, PER_TOKEN, LAYERS = 8, 3, 2
OPTIONS = {"speculate": None, "prefix_cache": False, "max_sequences": 4}
SAMPLED = {"temperature": 2.0, "seed": 3, "logprobs": 3, "stop": ()}


def expert_bytes(path):
    """Those of one expert in each layer."""
    tensors = [each for each in gguf.GGUFReader(path).tensors if each.name.endswith("_exps.weight")]
    layers = sorted({each.name.split(".")[1] for each in tensors})
    return [sum(int(each.n_bytes // each.shape[-1]) for each in tensors if f"blk.{n}." in each.name) for n in layers]


def with_slots(path, slots, **options):
    return qdequant.Model(path, expert_cache=slots * max(expert_bytes(path)), **OPTIONS | options)


def replies(model, prompts, max_tokens):
    return [(own.tokens, own.top_logprobs) for own in model.complete(prompts, max_tokens=max_tokens, **SAMPLED)]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Its layers' experts differ in size, and one gate in type from the matrix beside it."""
    own, types = SAMPLES["qwen3moe"].tensors(), {"0.ffn_gate": "Q8_0", "0.ffn_up": "Q4_0", "0.ffn_down": "Q5_0"}
    types |= {"1.ffn_gate": "Q4_1", "1.ffn_up": "Q4_1", "1.ffn_down": "Q4_0"}
    qtypes = {f"blk.{part}_exps.weight": gguf.GGMLQuantizationType[name] for part, name in types.items()}
    tensors = {name: (gguf.quants.quantize(own[name], qtype), qtype) for name, qtype in qtypes.items()}
    path = tmp_path_factory.mktemp("mixed") / "model.gguf"
    return samples.write("qwen3moe", path, tensors=tensors, metadata={"qwen3moe.expert_used_count": PER_TOKEN})


@pytest.fixture(scope="module")
def resident(mixed):
    with qdequant.Model(mixed, **OPTIONS) as model:
        yield model


@pytest.fixture
def guesses(backend, monkeypatch):
    """Has even a small cache guess, so slowly that a look-up comes in between. It gives the mock that counts them."""
    for name, value in {"_MAX_GUESSES": 1, "_LANE_VECTORS": 1, "_FETCH_BLOCKS": 8 if ON_GPU else 128}.items():
        monkeypatch.setattr(fetcher, name, value)
    monkeypatch.setattr(cache, "_FEWEST_GUESSED_MISSES", 0)
    monkeypatch.setattr(backend.driver, "aside", aside := mock.Mock(wraps=backend.driver.aside))
    return aside


@pytest.mark.parametrize("slots", range(PER_TOKEN, LAYERS * EXPERTS - 1) if ON_GPU else [PER_TOKEN, EXPERTS + 1])
def test_any_size_of_cache_gives_the_same_bits(slots, mixed, resident, guesses):
    """With the smallest, a batch and a prompt pick more experts than it holds."""
    prompts, max_tokens = [TOKENS[:5], TOKENS[5:6], TOKENS[9:12]], 60 if ON_GPU else 3
    with with_slots(mixed, slots) as model:
        assert replies(model, prompts, max_tokens) == replies(resident, prompts, max_tokens)
        assert model.stats.expert_misses > 0
        for length in (1, 2, 17, 80) if ON_GPU else (1,):
            assert_same_bits(to_host(model.logits(TOKENS[:length])), to_host(resident.logits(TOKENS[:length])))
    assert resident.stats[-2:] == (0, 0)
    assert guesses.called == (slots >= PER_TOKEN + 2)


@pytest.mark.parametrize("name", ["gpt-oss", "gemma4-sparse", *ON_GPU * ["qwen35moe", "qwen4exp", "deepseek-v3"]])
def test_every_family_takes_it(name, tmp_path, guesses):
    """Biases and scales go by the expert, and not by its slot."""
    path = samples.write(name, tmp_path / "model.gguf") if name in SAMPLES else converted.FOLDER / f"{name}.gguf"
    prompts, max_tokens = [TOKENS[:4], *ON_GPU * [TOKENS]], 30 if ON_GPU else 2
    expected = replies(qdequant.Model(path, **OPTIONS), prompts, max_tokens)
    assert replies(with_slots(path, 6), prompts, max_tokens) == expected
    assert guesses.called or name == "deepseek-v3", "which has one sparse layer"


def test_an_mtp_block_shares_the_cache(tmp_path, guesses):
    path, max_tokens = converted.with_mtp("qwen3next", tmp_path / "model.gguf"), 40 if ON_GPU else 3
    expected = replies(qdequant.Model(path, **OPTIONS | {"speculate": "mtp"}), [TOKENS[:3]], max_tokens)
    assert replies(with_slots(path, 6, speculate="mtp"), [TOKENS[:3]], max_tokens) == expected
    assert guesses.called


@pytest.mark.skipif(ON_GPU, reason="only the emulator sees an access ahead of the wait")
def test_dependent_launches_wait_their_turn(mixed, guesses):
    with pretending(**HOPPER):
        found, expected = (
            model.logits(TOKENS[:2]) for model in (with_slots(mixed, 8), qdequant.Model(mixed, **OPTIONS))
        )
    assert guesses.called
    assert_same_bits(found, expected)


@pytest.fixture
def deep(tmp_path):
    """Six layers, which repeat the sample's two."""
    own = SAMPLES["qwen3moe"].tensors()
    tensors = {
        name.replace(f"blk.{n % 2}.", f"blk.{n}."): np.roll(values, n, axis=0)
        for n in range(2, 6)
        for name, values in own.items()
        if name.startswith(f"blk.{n % 2}.")
    }
    metadata = {"qwen3moe.block_count": 6, "qwen3moe.context_length": 2**15, "qwen3moe.expert_used_count": PER_TOKEN}
    return samples.write("qwen3moe", tmp_path / "deep.gguf", tensors=tensors, metadata=metadata)


@pytest.fixture
def long_prompt(monkeypatch):
    """One whose step streams."""
    if not ON_GPU:
        monkeypatch.setattr(runner, "MAX_GRAPH_ROWS", 4)
        monkeypatch.setattr(cache, "_FEWEST_STREAMED_PICKS", 1)
    return np.resize(TOKENS, 3000 if ON_GPU else 6).tolist()


@pytest.mark.parametrize("slots", [2 * EXPERTS, *ON_GPU * [3 * EXPERTS, 5 * EXPERTS + 1]])
def test_a_long_step_streams_the_missing_experts(slots, deep, long_prompt, backend, monkeypatch):
    tokens, copied = long_prompt, []
    model, resident, copy_aside = with_slots(deep, slots), qdequant.Model(deep, **OPTIONS), backend.memory.copy_aside
    monkeypatch.setattr(backend.memory, "copy_aside", lambda copies: copied.extend(copies) or copy_aside(copies))
    assert_same_bits(to_host(model.logits(tokens)), to_host(resident.logits(tokens)))
    assert 6 * EXPERTS - slots <= len(copied) <= 8 * EXPERTS - slots
    assert replies(model, [TOKENS[:1]], 1) == replies(resident, [TOKENS[:1]], 1)


@pytest.mark.parametrize("is_long", [False, True])
def test_a_prompt_leaves_the_experts_that_decoding_needs(is_long, deep, request):
    """A first token alone picks the same experts each time. A long prompt's banks must borrow some of their slots."""
    model = with_slots(deep, 6 * PER_TOKEN + EXPERTS)

    def a_step():
        before = model.stats.expert_misses
        return replies(model, [TOKENS[:1]], 1), model.stats.expert_misses - before

    reply, misses = a_step()
    assert misses > 0
    before = model.stats[-2:]
    model.logits(request.getfixturevalue("long_prompt") if is_long else TOKENS[:12])
    assert model.stats[-2:] == before
    assert a_step() == (reply, 0)


def test_banks_take_the_coldest_slots_and_outlast_an_error(deep, backend):
    model = with_slots(deep, 4 * EXPERTS)
    experts, memory = model._worker._engine._runner._experts, backend.memory
    own, layer = experts._pool, experts._pool.layers[0]
    entries = Entries(memory.upload(np.int32([[0, 1, 0, 0, 0, 0]])), num_decodes=1)
    experts._fetcher.bring(layer, memory.upload(np.int32([[5, 6, 7]])), entries, range(EXPERTS), is_counted=True)
    stream = streaming.Stream(memory, own, own.layers)
    assert {5, 6, 7} <= set(own.occupancy().owners.tolist())
    stream.slots_for(layer)
    waits = stream._arrivals = {number: mock.Mock(wraps=wait) for number, wait in stream._arrivals.items()}
    stream.close()
    assert [wait.call_count for wait in waits.values()] == [1]


@pytest.mark.parametrize("done", [0, 0.7, 1.4, 2.6, 4])
def test_a_prefetch_may_stop_anywhere(done, deep, backend, monkeypatch):
    """It has fetched `done` experts' worth. What it has not is poisoned, and what it has must not be fetched again."""
    monkeypatch.setattr(fetcher, "_LANE_VECTORS", 1)
    model = with_slots(deep, 2 * EXPERTS)
    experts, memory = model._worker._engine._runner._experts, backend.memory
    pool, (first, second), bring = experts._pool, experts._pool.layers[:2], experts._fetcher.bring
    entries = Entries(memory.upload(np.int32([[0, 2, 0, 0, 0, 0]])), num_decodes=2)
    own, guessed, picked = (
        memory.upload(np.int32(ids).reshape(2, 3)) for ids in ([0, 1, 0] * 2, [7, 0, 5, 7, 3, 5], [5, 4, 7, 1, 7, 5])
    )
    before = pool.occupancy().owners
    assert {0, 1, EXPERTS, EXPERTS + 1} <= set(before)
    prefetch = bring(first, own, entries, range(EXPERTS), is_counted=True, guess=fetcher.Guess(second, guessed))
    guesses, size = to_host(prefetch.queue.fetches)[:3], second.size.expert_bytes
    assert guesses[:, 0].tolist() == [7, 3, 5]

    chunks, host = fetcher._chunks_of(second), to_host(second.host.array).reshape(EXPERTS, size).copy()
    claimed, data = int(done * chunks), to_host(pool.data).reshape(-1, pool.shape.slot_bytes).copy()
    for place, (expert, slot, _) in enumerate(guesses):
        assert_same_bits(data[slot, :size], host[expert])
        end = max(claimed - place * chunks, 0) * 512
        host[expert, :end] = ~host[expert, :end]
        data[slot, :size] = np.where(np.arange(size) < end, host[expert], 0xEE)
    memory.write(pool.data, data.reshape(-1))
    memory.write(prefetch.queue.header, np.int32([3, claimed]))

    bring(second, picked, entries, range(EXPERTS), is_counted=True, prefetch=prefetch)
    slots, data = to_host(pool.slots)[second.numbers], to_host(pool.data).reshape(data.shape)
    assert_same_bits(data[slots[[1, 4, 5, 7]], :size], host[[1, 4, 5, 7]])
    assert slots[[7, 3, 5]].tolist() == [guesses[0, 1], -1, guesses[2, 1]]
    assert pool.occupancy().owners[guesses[1, 1]] == -1, "a wrong guess may still be arriving"
    assert to_host(prefetch.queue.header).view(np.uint32)[1] > 3 * chunks


@pytest.mark.parametrize("is_late", [False, True])
def test_guesses_change_no_bit(is_late, deep, backend, monkeypatch):
    """A late prefetch starts only when the products must wait for it."""
    aside = mock.Mock(wraps=(lambda work: work) if is_late else backend.driver.aside)
    monkeypatch.setattr(backend.driver, "aside", aside)
    prompts, max_tokens = [TOKENS[:1]], 50 if ON_GPU else 1
    expected = replies(qdequant.Model(deep, **OPTIONS), prompts, max_tokens)
    assert not aside.called
    assert replies(with_slots(deep, 2 * EXPERTS), prompts, max_tokens) == expected
    assert aside.call_count >= 5


def test_steps_are_long(deep, monkeypatch):
    monkeypatch.setattr(loader, "Scheduler", scheduler := mock.Mock(wraps=loader.Scheduler))
    with_slots(deep, 4).close()
    sizes = scheduler.call_args.kwargs
    assert (sizes["max_rows"], sizes["max_rows_beside_decodes"]) == (16384, None)


def test_hits_and_misses_follow_the_policy(mixed, monkeypatch):
    """The picks are read from the routers, and replayed on scores that halve."""
    monkeypatch.setattr(fetcher, "HALF_LIFE_STEPS", 2)
    monkeypatch.setattr(cache, "_MOST_GUESSING_ROWS", 0)
    monkeypatch.setattr(runner, "MAX_GRAPH_ROWS", 0)
    monkeypatch.setattr(runner.Runner, "record_ahead", lambda self: False)
    picks, route = [], TopExperts.__call__

    def note_picks(self, logits):
        picks.append(to_host((routing := route(self, logits)).experts)[0])
        return routing

    monkeypatch.setattr(TopExperts, "__call__", note_picks)
    model = with_slots(mixed, 10)
    replies(model, [TOKENS[:1]], 100 if ON_GPU else 14)
    scores, cached, misses = np.full(LAYERS * EXPERTS, 1e-20), [*range(5), *range(EXPERTS, EXPERTS + 5)], 0
    for number, ids in enumerate(picks):
        scores *= 1 if number % LAYERS else 2**-0.5
        scores[wanted := (number % LAYERS * EXPERTS + ids).tolist()] += 1
        worths = scores * np.roll(0.5 ** np.linspace(0, 1, len(scores), endpoint=False), (number + 1) * EXPERTS)
        for expert in sorted(set(wanted) - set(cached)):
            cached[cached.index(min((each for each in cached if each not in wanted), key=worths.__getitem__))] = expert
            misses += 1
    assert model.stats.expert_hits + model.stats.expert_misses == len(picks) * PER_TOKEN
    assert model.stats.expert_misses == misses
    assert sorted(model._worker._engine._runner._experts._pool.occupancy().owners) == sorted(cached)


def test_cached_experts_keep_float16(mixed, backend):
    built = functools.partial(build_decoder, backend, *read_config(model_of(mixed)), 0, "int8")
    _, whole = built()
    _, cached = built(plan_cache(whole.experts.sizes, 4 * max(expert_bytes(mixed))))
    allowed = ({spec.allows_int8 for spec in own.kernels.products if spec.experts_per_token} for own in (whole, cached))
    assert list(allowed) == [{True}, {False}]


def test_loading_says_where_the_bytes_go(mixed, caplog):
    with_slots(mixed, 4).close()
    assert "The GPU caches 25% of those experts" in caplog.text
    caplog.clear()
    with_slots(mixed, LAYERS * EXPERTS).close()
    assert not caplog.text


def test_a_cache_too_small_for_one_token_is_refused(mixed):
    least = PER_TOKEN * max(expert_bytes(mixed))
    with pytest.raises(ValueError, match=f"expert_cache must be at least {least:,} bytes.* found {least - 1:,}"):
        qdequant.Model(mixed, expert_cache=least - 1)
    with pytest.raises(TypeError, match="expert_cache"):
        qdequant.Model(mixed, expert_cache="4GB")


@pytest.mark.parametrize(
    "files",
    [
        {"meminfo": "MemAvailable:    2 kB\n"},
        {"memory.max": "9002048\n", "memory.stat": "anon 5000000\nfile 777\nshmem 4000000\nanon_thp 5\n"},
    ],
)
def test_too_little_host_memory_is_named(files, mixed, tmp_path, monkeypatch, caplog):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host_memory, "_MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(host_memory, "_CONTAINER", tmp_path)
    needed = EXPERTS * sum(expert_bytes(mixed))
    with pytest.raises(MemoryError, match=f"out of host memory: {needed:,} bytes are needed, and 2,048 are available$"):
        with_slots(mixed, 4, speculate="auto")
    assert not caplog.text


@pytest.mark.gpu
@pytest.mark.slow
def test_no_slot_changes_while_it_is_read_in_100_000_steps(deep, guesses):
    model, resident = with_slots(deep, EXPERTS + 2), qdequant.Model(deep, **OPTIONS)
    for first in range(25):
        prompts = [[token] for token in TOKENS[first : first + 1 + first % 4]]
        assert replies(model, prompts, 4000) == replies(resident, prompts, 4000)
    assert model.stats.expert_misses > model.stats.expert_hits
    assert guesses.called
