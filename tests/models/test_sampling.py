"""The sampler against NumPy.

A sample depends only on the seed, the prompt's index, the position and the tokens that are kept. So a row with cuts or
penalties must give what a plain row gives, whose logits NumPy has cut and penalized. Plain rows are held to their
frequencies.
"""

import collections
import math
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qdequant.device import get_backend
from qdequant.models.engine.history import MAX_UNSEEN, History
from qdequant.models.engine.penalties import Penalties
from qdequant.models.engine.request import SamplingParams, token_array
from qdequant.models.engine.sampler import RowData, Sampler
from qdequant.models.engine.samples import MAX_LOGPROBS, NO_TOKEN_LEFT, NOT_FINITE, SAMPLE, sample_row
from qdequant.models.layers.kernels import Kernels
from tests.engine.constraints import mask_of
from tests.models.bigram import log_softmax
from tests.support import ON_GPU, poisoned, to_device, to_host

LLAMA_CPP_WINDOW = 64
LARGE = [50257, 151936, 262144] if ON_GPU else []
UNWRITTEN = -99


class Row(NamedTuple):
    logits: np.ndarray
    options: dict
    position: int = 0
    prompt_index: int = 0
    target: int = -1
    prompt: tuple = ()
    reply: tuple = ()
    num_unseen: int = 0
    """So many of the reply's last tokens only the device knows."""
    allowed: list | None = None


def new_sampler(vocab_size, num_slots):
    kernels = Kernels(get_backend())
    return Sampler(kernels, vocab_size, History(kernels, vocab_size, num_slots))


def launch(sampler, logits, records, adjustments=b"", masks=b""):
    rows, items, words = (to_device(np.frombuffer(d, np.int32)) for d in (b"".join(records), adjustments, masks))
    results = to_device(np.full((len(records), SAMPLE.itemsize // 4), UNWRITTEN, np.int32))
    data = RowData(items, poisoned(items.shape, np.float32), words)
    sampler.sample(to_device(np.array(logits, np.float32)), rows, data, results)
    return to_host(results).view(SAMPLE)[:, 0]


def sample(rows):
    """All the rows in one launch, each in a slot of its own. A row with tokens samples the one after them."""
    size, records, items, masks, first = len(rows[0].logits), [], [], [], 0
    sampler = new_sampler(size, len(rows))
    for slot, row in enumerate(rows):
        params, own, tokens = SamplingParams(**row.options), (), [*row.prompt, *row.reply]
        num_known = len(tokens) - row.num_unseen
        if params.adjusts_logits:
            sampler.history.write(slot, token_array(tokens))
            items.append(own := Penalties(len(row.prompt), params.logit_bias).adjustments(tokens[:num_known]))
        span, first = range(first, first + len(own)), first + len(own)
        mask = -1 if row.allowed is None else len(masks)
        masks += [] if row.allowed is None else [mask_of(row.allowed, size)]
        where = row.prompt_index, row.position or len(tokens), slot
        records.append(sample_row(params, *where, False, 0, row.target, span, num_known, span.start, mask))
    adjustments = b"".join(own.tobytes() for own in items)
    return launch(sampler, [row.logits for row in rows], records, adjustments, b"".join(masks))


def draw(logits, positions=None, **options):
    rows = zip(logits, positions or range(len(logits)), strict=True)
    return sample([Row(own, {"temperature": 1} | options, position) for own, position in rows])["token"]


def adjusted(logits, prompt, reply, options):
    """The repeat penalty sees llama.cpp's window, with the prompt. The other two see the reply, as OpenAI's do."""
    logits, factor = np.array(logits, np.float64), options.get("repeat_penalty", 1)
    for token, bias in options.get("logit_bias", {}).items():
        logits[int(token)] += bias
    recent = list({*[*prompt, *reply][-LLAMA_CPP_WINDOW:]})
    logits[recent] *= np.where(logits[recent] > 0, 1 / factor, factor)
    counts = np.bincount(np.array(reply, int), minlength=len(logits))
    return logits - counts * options.get("frequency_penalty", 0) - (counts > 0) * options.get("presence_penalty", 0)


def probabilities(logits, temperature, top_k=None, top_p=1, min_p=0):
    """After the temperature come top-k, top-p and min-p, as in transformers. Ties at a cut are kept."""
    odds = np.exp((np.float64(logits) - np.max(logits)) / temperature)
    descending = -np.sort(-odds)[:top_k]
    enough = np.searchsorted(np.cumsum(descending), top_p * descending.sum()) if top_p < 1 else -1
    odds[odds < max(descending[enough], min_p)] = 0
    return odds / odds.sum()


@pytest.mark.parametrize("size", [5, 96, 4099, *(LARGE or [8200])])
def test_at_temperature_zero_the_first_of_the_likeliest_is_taken(size):
    logits = np.random.default_rng(size).normal(-9, 3, (3, size)).astype(np.float32)
    logits[1, [size // 2, -1]] = logits[2, -1] = 20
    np.testing.assert_array_equal(draw(logits, temperature=0), logits.argmax(axis=1))


CUTS = [
    {"temperature": 1},
    {"temperature": 0.4},
    {"temperature": 3, "top_k": 5},
    {"temperature": 1, "top_p": 0.7},
    {"temperature": 2, "top_k": 6, "top_p": 0.6},
    {"temperature": 0.5, "min_p": 0.2},
]


def assert_frequencies(tokens, expected):
    counts, expected = np.bincount(tokens, minlength=len(expected)), len(tokens) * expected
    assert (abs(counts - expected) <= 4 * np.sqrt(expected) + (expected > 0)).all(), (counts, expected)


@pytest.mark.parametrize("options", CUTS, ids=str)
def test_samples_follow_the_probabilities(options):
    logits, count = np.random.default_rng(1).normal(4, 1, 12), 20_000 if ON_GPU else 500
    assert_frequencies(draw([logits] * count, **options), probabilities(logits, **options))


@pytest.mark.parametrize("size", LARGE or [96])
def test_a_long_tail_gets_its_share(size):
    """Tokens are counted in eight groups of about equal probability, from the likeliest to the rarest."""
    logits = np.float32(-1.1 * np.log(1 + np.random.default_rng(size).permutation(size)))
    expected, order = probabilities(logits, 1), np.argsort(-logits)
    groups = np.empty(size, int)
    groups[order] = 8 * (np.cumsum(expected[order]) - expected[order])
    sampler, count, found = new_sampler(size, 128), 128, []
    for seed in range(12 if ON_GPU else 2):
        records = [sample_row(SamplingParams(seed, temperature=1), 0, position, position) for position in range(count)]
        found += launch(sampler, np.broadcast_to(logits, (count, size)), records)["token"].tolist()
    assert_frequencies(groups[found], np.bincount(groups, expected))


def random_row(random, size):
    """A few tokens lead, often with ties, so that one more or less at a cut soon changes a sample."""

    def some(**choices):
        return {name: random.choice(values).item() for name, values in choices.items() if random.random() < 0.5}

    leaders = random.choice(size, min(size, 10), replace=False)
    logits = random.normal(-12 - 2 * math.log(size), 1, size)
    logits[leaders] = random.normal(0, 1, len(leaders)).round(random.choice([1, 4])) + 0  # and no -0
    options = {"temperature": random.choice([0, 0.5, 1, 2]).item(), "seed": int(random.integers(2**63))}
    options |= some(top_k=[1, 2, 3, 7, 300], top_p=[0, 0.31, 0.63, 0.87], min_p=[0.11, 0.33, 0.71, 1])
    options |= some(repeat_penalty=[0.5, 4], presence_penalty=[-0.5317, 1.0713], frequency_penalty=[-0.2391, 0.4373])
    if random.random() < 0.5:
        options["logit_bias"] = dict(zip(leaders[:3].tolist(), [-math.inf, 1.2937, -1.1311], strict=True))
    prompt, reply = (random.choice(leaders, count).tolist() for count in random.integers([1, 0], [4, 6]))
    prompt += leaders[-1:].tolist() * random.choice([0, LLAMA_CPP_WINDOW - len(reply) - 1])  # to the window's edge
    position, prompt_index = len(prompt) + len(reply), int(random.integers(2**20))
    num_unseen = int(random.integers(min(len(reply), MAX_UNSEEN) + 1))
    allowed = [leaders[-1], *np.flatnonzero(random.random(size) < 0.5)] if random.random() < 0.4 else None
    options |= some(logprobs=[0, 1, 5])
    return Row(np.float32(logits), options, position, prompt_index, -1, prompt, reply, num_unseen, allowed)


def plain_row(row):
    logits = np.float32(adjusted(row.logits, row.prompt, row.reply, row.options))
    if row.allowed is not None:
        logits[~np.isin(np.arange(len(logits)), row.allowed)] = -np.inf
    if temperature := row.options["temperature"]:
        cuts = {name: row.options[name] for name in row.options.keys() & {"top_k", "top_p", "min_p"}}
        logits[probabilities(logits, temperature, **cuts) == 0] = -np.inf
    return Row(logits, {"temperature": temperature, "seed": row.options["seed"]}, row.position, row.prompt_index)


def assert_logprobs(result, logits, count):
    expected, likeliest = log_softmax(logits), np.argsort(-logits, kind="stable")[:count]
    np.testing.assert_array_equal(result["top_tokens"], [*likeliest, *[UNWRITTEN] * (MAX_LOGPROBS - count)])
    found = [result["logprob"], *result["top_logprobs"][:count]]
    np.testing.assert_allclose(found, expected[[result["token"], *likeliest]], rtol=1e-6, atol=2e-5)


@pytest.mark.parametrize(
    ("size", "count"), [(12, 4000), *((size, 32) for size in LARGE)] if ON_GPU else [(12, 300), (8195, 6)]
)
def test_each_row_has_its_own_mask_cuts_penalties_and_logprobs(size, count):
    random = np.random.default_rng(size)
    rows = [random_row(random, size) for _ in range(count)]
    found = sample(rows)
    np.testing.assert_array_equal(found["token"], sample(list(map(plain_row, rows)))["token"])
    for row, result in zip(rows, found, strict=True):
        if "logprobs" in row.options:
            assert_logprobs(result, row.logits, row.options["logprobs"])


def test_the_cuts_are_exact_among_many_close_logits():
    logits = np.random.default_rng(2).permutation(3000) * 2.0**-20
    likeliest, rows = np.argsort(-logits), np.tile(logits, (24, 1))
    assert set(draw(rows, top_k=3)) == set(likeliest[:3])
    assert set(draw(rows, top_p=2.5 / 3000)) == set(likeliest[:3])
    assert set(draw(rows[:2], top_p=0)) == {likeliest[0]}


@pytest.mark.parametrize("count", [3, 4, 5, 8])
def test_top_k_keeps_tokens_that_all_lie_with_one_thread(count):
    """A thread of 1,024 has runs of four tokens, and keeps up to four in registers."""
    logits, likeliest = np.random.default_rng(3).normal(size=4100) - 20, [0, 1, 2, 3, 4096, 4097, 4098, 4099][:count]
    logits[likeliest] = 1e-3 * np.arange(count)
    assert set(draw([logits] * 5 * count, top_k=count, top_p=0.999)) == set(likeliest)


@pytest.mark.parametrize("options", [{"top_k": 3}, {"min_p": 0.5}], ids=str)
def test_a_cut_keeps_one_threads_tokens_in_several_parts_of_the_row(options):
    """At this odd size, a part has 4,096 tokens."""
    logits, likeliest = np.random.default_rng(4).normal(size=8195) - 20, [2, 4098, 8194]
    logits[likeliest] = 1e-3 * np.arange(3)
    assert set(draw([logits] * 12, **options)) == set(likeliest)


def test_a_bias_or_a_mask_reaches_the_last_part_of_a_row():
    """At this size, the last of two parts has one run of four tokens."""
    logits = np.zeros(16388)
    logits[[5, 16385, 16387]] = 2, 1, 3
    rows = [Row(logits, {}), Row(logits, {"logit_bias": {16385: 9}}), Row(logits, {}, allowed=[5, 16385])]
    assert sample(rows)["token"].tolist() == [16387, 16385, 5]


def test_a_row_that_would_have_too_many_parts_has_longer_ones():
    logits = np.zeros(32 * 4096 + 1)
    logits[-1] = 30
    assert draw([logits], min_p=0.5).tolist() == [len(logits) - 1]


def test_top_p_takes_its_share_of_what_top_k_keeps_but_comes_before_min_p():
    logits = np.log([0.4, 0.25, 0.15, 0.1, *[0.1 / 8] * 8])
    assert set(draw([logits] * 40, top_p=0.7, top_k=3)) == {0, 1}
    assert set(draw([logits] * 40, top_p=0.7, min_p=0.3)) == {0, 1, 2}


def test_ties_at_a_cut_are_kept():
    logits, cuts = np.float32([0, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, 1]), [{"top_k": 1}, {"top_p": 0.01}, {"min_p": 1}]
    found = sample([Row(logits, {"temperature": 1} | cut, position) for cut in cuts for position in range(20)])
    assert [set(tokens) for tokens in found["token"].reshape(3, -1)] == [{1, 4, 11}] * 3


def test_a_sample_depends_on_the_seed_and_the_position_but_not_on_its_row():
    rows = np.tile(np.random.default_rng(3).normal(size=96), (8, 1))
    first = draw(rows).tolist()
    assert draw(rows, positions=range(7, -1, -1)).tolist() == first[::-1]
    assert draw(rows, seed=2**63).tolist() != first


@pytest.mark.parametrize("size", [5, 96, *(LARGE or [4099])])
def test_a_target_gets_its_logprob_beside_the_likeliest_tokens(size):
    """The likeliest lie together, so that one thread has several. Many tie, and one token is impossible."""
    random, count = np.random.default_rng(size), min(size - 1, MAX_LOGPROBS)
    logits = random.normal(0, 3, (2, size)).round(0).astype(np.float32) + np.float32([[1000], [-50]])
    logits[0, :4] += 20
    logits[1, 2] = -np.inf
    rows = [Row(logits[0], {"logprobs": count}, target=size - 1), Row(logits[1], {"logprobs": 2}, target=2)]
    for row, result in zip(rows, sample(rows), strict=True):
        assert result["token"] == row.target
        assert_logprobs(result, row.logits, row.options["logprobs"])


@pytest.mark.parametrize("temperature", [0, 1e-30, 1, 1e30])
def test_bans_hold_at_any_temperature_and_cut(temperature):
    logits, bans = np.random.default_rng(4).normal(size=96), {token: -math.inf for token in range(96) if token != 41}
    cuts = [{}, {"top_k": 5}, {"top_p": 0.5}, {"min_p": 0.5}, {"repeat_penalty": 1e30}, {"repeat_penalty": 1e-30}]
    rows = [Row(logits, {"temperature": temperature, "logit_bias": bans} | cut, prompt=[40, 41]) for cut in cuts]
    assert sample(rows)["token"].tolist() == [41] * len(rows)


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_k": 3, "top_p": 0.5, "logprobs": 1}], ids=str)
def test_logits_that_are_not_finite_give_no_token(options):
    logits = np.full((5, 96), -np.inf)
    logits[:4, 40], logits[1:4, 7] = 1, [np.nan, -np.nan, np.inf]
    rows = [*(Row(own, options) for own in logits), Row(logits[1], options, target=40)]
    rows.append(Row(logits[0], options | {"logit_bias": {40: -math.inf}}))
    assert sample(rows)["token"].tolist() == [40, *[NOT_FINITE] * 6]


@pytest.mark.parametrize("size", [33, 100, *(LARGE or [4100])])
def test_each_bit_of_a_mask_is_its_own_tokens(size):
    logits = np.random.default_rng(size).normal(size=size).astype(np.float32)
    lists = [[0], [31], [32], [size - 1], list(range(1, size, 7))]
    found = sample([Row(logits, {"logprobs": 2}, allowed=allowed) for allowed in lists])
    assert found["token"].tolist() == [allowed[logits[allowed].argmax()] for allowed in lists]
    for result in found:
        assert_logprobs(result, logits, 2)


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_k": 3, "top_p": 0.5, "logprobs": 1}], ids=str)
def test_a_mask_that_leaves_nothing_is_told_from_logits_that_are_not_finite(options):
    logits = np.zeros((5, 96))
    logits[3:, 7] = np.nan, np.inf
    banning = options | {"logit_bias": {40: -math.inf, 7: 100}}
    rows = [Row(logits[0], options, allowed=[]), Row(logits[1], banning, allowed=[40])]
    rows += [Row(own, banning, allowed=[40, 41]) for own in logits[2:]]
    assert sample(rows)["token"].tolist() == [NO_TOKEN_LEFT, NO_TOKEN_LEFT, 41, NOT_FINITE, NOT_FINITE]


@given(st.integers(0, 2**32), st.sampled_from([1, 63, 64, 65, 200]), st.sampled_from([3, 1000]))
def test_counting_step_by_step_gives_the_counts_of_the_whole(seed, num_prompt_tokens, size):
    random = np.random.default_rng(seed)
    tokens = random.integers(size, size=num_prompt_tokens + 200).tolist()
    penalties = Penalties(num_prompt_tokens, {2: 0.5})
    for length in sorted(random.choice(range(num_prompt_tokens + 1, len(tokens)), 6, replace=False).tolist()):
        items = penalties.adjustments(known := tokens[:length])
        in_window = items["token"][items["window_end"] >= length]
        assert set(in_window.tolist()) == set(known[-LLAMA_CPP_WINDOW:])
        for field, expected in ("times_sampled", collections.Counter(known[num_prompt_tokens:])), ("bias", {2: 0.5}):
            assert {int(item["token"]): item[field] for item in items if item[field]} == expected
