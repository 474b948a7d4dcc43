"""Speculation through the kernels. Each reply is held to the same model's without it."""

import shutil
from unittest import mock

import numpy as np
import pytest

import qdequant
from qdequant.device import get_backend
from qdequant.models.engine.drafters import MAX_MATCH, MtpDrafter, NgramDrafter
from qdequant.models.engine.history import History
from qdequant.models.engine.request import SamplingParams, token_array
from qdequant.models.engine.samples import SAMPLE, sample_row
from qdequant.models.layers.kernels import Kernels
from tests.models import bigram, bigram_mtp, samples
from tests.models.bigram import ids, open_bigram
from tests.models.poison import poisoned_scratch
from tests.support import ON_GPU, relative_error, to_device, to_host

SAMPLED = {"temperature": 1.0, "top_k": 20, "seed": 5}
PENALIZED = {"presence_penalty": 0.4, "frequency_penalty": 0.3, "repeat_penalty": 1.2, "logprobs": 2}
EXACT = {"k_bits": 16, "v_bits": 16}


def assert_same_replies(found, expected, tolerance=1e-5):
    assert [(c.tokens, c.finish_reason) for c in found] == [(c.tokens, c.finish_reason) for c in expected]
    for own, other in zip(found, expected, strict=True):
        assert (other.drafted_tokens, other.accepted_tokens) == (0, 0)
        np.testing.assert_allclose(own.logprobs or [], other.logprobs or [], atol=tolerance)


def counts_of(completions):
    return sum(c.drafted_tokens for c in completions), sum(c.accepted_tokens for c in completions)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with open_bigram(tmp_path_factory.mktemp("plain") / "model.gguf", speculate=None) as model:
        yield model


@pytest.mark.parametrize(
    "options",
    [{}, SAMPLED | PENALIZED | {"temperature": 0.1, "repeat_penalty": 1.02, "frequency_penalty": 0.05}],
    ids=["greedy", "sampled"],
)
def test_ngrams_change_no_token(options, plain, tmp_path):
    prompts, options = [ids("ABCABCAB"), ids("PQ"), ids("xyzqqx")], {"max_tokens": 14, **options}
    with open_bigram(tmp_path / "model.gguf", speculate="ngram") as model:
        found = model.complete(prompts, **options)
    assert_same_replies(found, plain.complete(prompts, **options))
    drafted, accepted = counts_of(found)
    assert 0 < accepted < drafted


def test_by_default_a_reply_that_copies_is_drafted_and_another_is_not(tmp_path):
    with open_bigram(tmp_path / "model.gguf") as model:
        copy, other = (model.submit(ids(text), max_tokens=24).result() for text in ("ABC" * 6, "c"))
    assert (copy.text, copy.accepted_tokens > 15) == ("ABC" * 8, True)
    assert (other.text, other.drafted_tokens) == ("défg", 0)


def test_a_stop_text_cuts_accepted_drafts_off(tmp_path):
    with open_bigram(tmp_path / "model.gguf", speculate="ngram") as model:
        found = model.submit(ids("ABC" * 6), stop=["CABCAB"]).result()
    assert (found.text, found.finish_reason) == ("AB", "stop")


@pytest.mark.parametrize(
    ("options", "is_always_right"), [(SAMPLED | PENALIZED, True), ({"grammar": "start: /[ABCQx-z]{11}/"}, False)]
)
def test_a_draft_model_shares_the_noise_and_the_penalties_but_not_the_grammar(
    options, is_always_right, plain, tmp_path
):
    prompts, options = [ids("A"), ids("x")], {"max_tokens": 12, "stop": (), **options}
    with open_bigram(path := tmp_path / "model.gguf", speculate="draft", draft=path) as model:
        found = model.complete(prompts, **options)
    assert_same_replies(found, plain.complete(prompts, **options))
    drafted, accepted = counts_of(found)
    assert (accepted > 6, accepted == drafted) == (True, is_always_right)


def test_a_draft_whose_row_is_not_finite_ends_no_request(plain, tmp_path):
    table = bigram.TABLE.copy()
    table[:, ids("k")] = 9
    open_bigram(draft := tmp_path / "draft.gguf", table=table, speculate=None).close()
    with open_bigram(tmp_path / "model.gguf", spoiled=ids("k"), draft=draft) as model:
        assert model.submit(ids("A"), max_tokens=5).result().text == "BCABC"


@pytest.mark.parametrize("wrong_after", ["", "C"])
def test_the_mtp_block_gets_each_rows_token_and_the_state_before_it(wrong_after, tmp_path):
    path = bigram_mtp.write(tmp_path / "model.gguf", wrong_after=ids(wrong_after))
    with bigram_mtp.without_layers(), qdequant.Model(path, capacity=256, max_sequences=2, **EXACT) as model:
        found = model.complete([ids("xyzQQAAAAB"), ids("A")], max_tokens=11)
    assert [c.text for c in found] == ["CABCABCABCA", "BCABCABCABC"]
    drafted, accepted = counts_of(found)
    assert (accepted > 5, accepted == drafted) == (True, not wrong_after)


def test_each_row_gets_the_state_before_it_across_steps():
    """The second step starts after 2 of 3 drafts in slot 1, and after a prefill in slot 0. Entry 1 is padding."""
    kernels, states = Kernels(get_backend()), np.random.default_rng(0).normal(size=(2, 16, 40)).astype(np.float16)
    block = mock.Mock(vocab_size=9, hidden_size=40, hidden_dtype="float16")
    drafter, zero = MtpDrafter(kernels, History(kernels, 9, 2), block), np.zeros(40)
    for slot in range(2):
        drafter.start(slot, token_array([1]))
    for hidden, entries, firsts in [
        (states[0], [(0, 4, 1, 0), (16, 0, 0, 0), (4, 12, 0, 0)], {0: zero, 4: zero}),
        (states[1], [(0, 8, 0, 12), (16, 0, 0, 0), (8, 8, 1, 3)], {0: states[0, 15], 8: states[0, 2]}),
    ]:
        table = to_device(np.pad(np.int32(entries), ((0, 0), (0, 2))))
        with poisoned_scratch():
            drafter.observe(range(16), to_device(hidden), mock.Mock(entries=mock.Mock(table=table)))
        expected = [firsts.get(row, hidden[row - 1]) for row in range(16)]
        np.testing.assert_array_equal(to_host(block.append.call_args.args[1]), expected)


GPU_CASES = [
    (name, drafter, bits)
    for name in ("llama", "gemma3", "gpt-oss", "qwen35moe_mtp")
    for drafter in ("itself", "qwen3", "qwen35", "ngram", *(["mtp", "mtp file"] if "mtp" in name else []))
    for bits in (16, 8, 4)
]


@pytest.mark.parametrize(("name", "drafter", "bits"), GPU_CASES if ON_GPU else [("qwen35", "itself", 4)])
def test_every_kind_of_state_goes_back(name, drafter, bits, tmp_path):
    """On a GPU the replies pass the windows, the ring and a page's end, and a second turn starts from the first."""
    path, draft = samples.write(name, tmp_path / "model.gguf"), tmp_path / "draft.gguf"
    if drafter in ("ngram", "mtp"):
        asked = {"speculate": drafter}
    else:
        write = samples.write_mtp if drafter == "mtp file" else samples.write
        asked = {"speculate": "draft", "draft": write(drafter if drafter in samples.SAMPLES else name, draft)}
    prompts = [samples.TOKENS[:70], samples.TOKENS[5:6], samples.TOKENS[9:45] * 4] if ON_GPU else [samples.TOKENS[:2]]
    options = {"logprobs": 0} | (SAMPLED | {"max_tokens": 150} if ON_GPU else {"max_tokens": 7})
    with (
        qdequant.Model(path, capacity=2048, k_bits=bits, v_bits=bits, speculate=None) as plain,
        qdequant.Model(path, capacity=2048, k_bits=bits, v_bits=bits, **asked) as model,
    ):
        for _ in range(2 if ON_GPU else 1):
            found, expected = (each.complete(prompts, **options) for each in (model, plain))
            agreeing = [agreeing_length(*pair) for pair in zip(found, expected, strict=True)]
            assert sum(agreeing) >= 0.4 * len(prompts) * options["max_tokens"]
            drafted, accepted = counts_of(found)
            assert drafted > 0
            assert accepted > 0.9 * drafted or drafter != "itself"
            prompts = [prompt + c.tokens for prompt, c in zip(prompts, found, strict=True)]
            options["max_tokens"] //= 2
        if drafter == "itself" and name.startswith("qwen35"):  # several passes must leave what one does
            own, drafters = np.split(to_host(model._worker._engine._state.recurrent[0, :, :1024]), 2)
            assert relative_error(drafters, own) < 1e-3


def agreeing_length(found, expected):
    """Up to the first near tie. Steps of other sizes round otherwise, which a cache's codes magnify."""
    length = next((i for i, (a, b) in enumerate(zip(found.tokens, expected.tokens, strict=True)) if a != b), None)
    assert np.abs(np.subtract(found.logprobs, expected.logprobs)[:length]).mean() < 0.02
    return len(found.tokens[:length])


def longest_match(tokens, first):
    """The end of the best earlier place, and its length."""

    def length_at(end):
        pairs = list(zip(tokens[first : end + 1][::-1], tokens[::-1][:MAX_MATCH], strict=False))
        return next((i for i, (a, b) in enumerate(pairs) if a != b), len(pairs))

    return max(((length_at(end), end) for end in range(first, len(tokens) - 1)), default=(0, len(tokens) - 2))[::-1]


@pytest.mark.parametrize("size", [64, 512, *([2**16] if ON_GPU else [])])
def test_ngrams_copy_what_followed_the_longest_and_latest_match(size):
    random, kernels = np.random.default_rng(size), Kernels(get_backend())
    texts = [random.integers(vocabulary, size=n).tolist() for vocabulary in (2, 9) for n in (size // 2, size + 37)]
    texts += [[3, 4], [5] * 70, [1, 2, 3] * 30, texts[2] + texts[2][3:12]]
    drafter = NgramDrafter(kernels, history := History(kernels, 9, len(texts), size))
    rings, positions, _ = history.fields
    for slot, text in enumerate(texts):
        drafter.start(slot, token_array(text))
    positions[...] = to_device(np.int32([len(text) - 1 for text in texts]))
    records = b"".join(sample_row(SamplingParams(), 0, 0, slot) for slot in range(len(texts)))
    results = to_device(np.full((len(texts), SAMPLE.itemsize // 4), -99, np.int32))
    drafter.look_ahead(to_device(np.frombuffer(records, np.int32).reshape(len(texts), -1)), results)
    for text, ring, (result,) in zip(texts, to_host(rings), to_host(results).view(SAMPLE), strict=True):
        end, length = longest_match(text, first=max(len(text) + 7 - size, 0))
        assert result["match_length"] == length
        assert ring[np.arange(len(text), len(text) + 7) % size].tolist() == (text[end + 1 :] * 7)[:7]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculate": True}, "speculate must be one of 'auto', 'draft', 'mtp', 'ngram' or None, found True"),
        ({"speculate": "draft"}, "needs a draft"),
        ({"speculate": "ngram", "draft": "draft.gguf"}, "found 'ngram'"),
        ({"speculate": "mtp"}, r"needs an MTP block that we can run, found none in .*model\.gguf"),
        ({"speculate": "mtp", "draft": "draft.gguf"}, r"found none in draft\.gguf"),
        ({"draft": "draft.gguf", "k_bits": [8] * 4}, "k_bits must be one integer or 2 of them, found 4"),
    ],
)
def test_what_cannot_be_had_is_named(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(path := samples.write("llama", tmp_path / "model.gguf"), "draft.gguf")
    with pytest.raises(ValueError, match=message):
        qdequant.Model(path, **options)


def test_a_broken_mtp_block_stops_only_those_who_ask_for_it(open_sample):
    broken = {f"{samples.MTP_BLOCK}.nextn.enorm.weight": None}
    with pytest.raises(qdequant.FormatError, match="enorm"):
        open_sample("qwen35_mtp", tensors=broken, speculate="mtp")
    with pytest.warns(UserWarning, match="runs without its MTP block.*enorm"):
        model = open_sample("qwen35_mtp", tensors=broken, k_bits=[16])
    (reply,) = model.complete([[9] * 24], max_tokens=8, temperature=0, logit_bias={9: 100}, stop=())
    assert reply.tokens == [9] * 8
    assert reply.accepted_tokens > 0


@pytest.mark.parametrize("name", ["llama", "qwen35_mtp"])
def test_a_model_with_no_room_for_a_drafter_runs_without(name, open_sample, monkeypatch):
    def drafter(plan, *arguments):
        if plan.lengths:
            raise MemoryError("no room")

    monkeypatch.setattr("qdequant.models.speculation.DrafterPlan.drafter", drafter)
    with pytest.warns(UserWarning, match="runs without speculation.*no room"):
        model = open_sample(name)
    (reply,) = model.complete([[9] * 24], max_tokens=8, temperature=0, logit_bias={9: 100}, stop=())
    assert (reply.tokens, reply.drafted_tokens) == ([9] * 8, 0)
