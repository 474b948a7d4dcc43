"""`submit`, `complete`, `score` and `close`, on a model whose logits are a known table."""

import asyncio
import gc
import itertools
import math
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import qdequant
from qdequant.models.engine.shapes import MAX_HEAD_ROWS, MAX_STEP_ROWS
from qdequant.models.layers.decoder import Decoder
from tests.models import bigram
from tests.models.bigram import END, SIZE, START, TABLE, TURN_END, VOCABULARY, generated, ids, log_softmax, open_bigram
from tests.models.test_sampling import adjusted
from tests.support import ON_GPU, to_device, to_host

PATIENCE = 60
ENDLESS = "A"
HOT = {"temperature": 2, "stop": (), "max_tokens": 4}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with open_bigram(tmp_path_factory.mktemp("bigram") / "model.gguf", max_sequences=4) as model:
        yield model


@pytest.fixture
def other_model(tmp_path):
    paths = (tmp_path / f"{number}.gguf" for number in itertools.count())
    return lambda *arguments, **options: open_bigram(next(paths), *arguments, **{"max_sequences": 4} | options)


def reply(model, prompt, **options):
    return model.submit(prompt, **options).result(PATIENCE)


def test_a_model_tells_its_sizes_and_stop_tokens(model, other_model):
    assert (model.vocab_size, model.stop_tokens) == (SIZE, {END, TURN_END})
    small = other_model(capacity=200)
    assert (small.context_length, small.capacity) == (bigram.CONTEXT, 200)


def test_a_reply_comes_in_deltas_of_whole_characters(model):
    request = model.submit("c")
    deltas, result = list(request), request.result()
    assert [delta.text for delta in deltas] == ["d", "", "é", "f", "g"]
    assert [token for delta in deltas for token in delta.tokens] == result.tokens == model.encode("défg")[1:]
    assert (result.text, result.finish_reason, result.prompt_tokens, result.cached_tokens) == ("défg", "stop", 2, 0)
    assert result.logprobs is result.top_logprobs is deltas[0].logprobs is None
    assert result.drafted_tokens == result.accepted_tokens == 0


def test_a_file_without_a_vocabulary_gives_no_text(other_model):
    model = other_model({})
    request = model.submit(ids("z"), max_tokens=2)
    assert [(delta.tokens, delta.text) for delta in request] == [([TURN_END], None), (ids("A"), None)]
    assert request.result().text is None
    with pytest.raises(ValueError, match="no vocabulary"):
        model.submit([START], stop=["x"])


def test_a_reply_ends_at_max_tokens_or_when_it_fills_the_capacity(other_model):
    model = other_model(capacity=5)
    for most, text in (0, ""), (1, "B"), (None, "BCA"), (9, "BCA"):
        result = reply(model, ENDLESS, max_tokens=most)
        assert (result.text, result.finish_reason, result.prompt_tokens) == (text, "length", 2)


@pytest.mark.parametrize(
    ("prompt", "stop", "text", "reason"),
    [
        ("x", None, "yz", "stop"),
        ("x", (), "yz<|im_end|>A", "length"),
        ("x", [END], "yz<|im_end|>A", "length"),
        ("x", np.array(ids("z")), "y", "stop"),
        ("x", ["never"], "yz", "stop"),
        ("x", ["never", *ids("z")], "y", "stop"),
        ("x", ["never", *ids("q")], "yz", "stop"),
        ("x", ["zq"], "yz", "stop"),
        ("x", ["xy"], "yz", "stop"),  # the prompt is no part of the reply
        ("c", "éf", "d", "stop"),
        ("A", ["AB", "CAB"], "B", "stop"),
        ("A", ["BC"], "", "stop"),
    ],
)
def test_stop_ids_replace_those_of_the_file_unless_there_is_a_stop_text(model, prompt, stop, text, reason):
    result = reply(model, prompt, stop=stop, max_tokens=4)
    assert (result.text, model.decode(result.tokens), result.finish_reason) == (text, text, reason)


def test_generate_stops_at_the_files_ends_unless_stop_is_given(model):
    assert generated(model, ["f", "y"]) == [ids("g"), ids("z")]
    assert generated(model, ["f", "y"], max_tokens=2, stop=ids("z")) == [[*ids("g"), END], []]
    assert generated(model, ["z"], max_tokens=1, stop=()) == [[TURN_END]]


def test_a_stop_text_frees_the_slot_of_a_request_that_is_kept(other_model):
    model = other_model(max_sequences=1)
    stopped = model.submit(ENDLESS, stop="C")
    assert reply(model, "y").text == "z"
    assert stopped.result().text == "B"


def test_completions_keep_the_order_of_more_prompts_than_slots(model, capsys):
    prompts = iter(["c", ids("y"), "z", np.array(ids("Ax")), to_device(ids("f")), "B"])
    assert [result.text for result in model.complete(prompts, max_tokens=5)] == ["défg", "z", "", "yz", "g", "CABCA"]
    assert model.complete([]) == []
    assert capsys.readouterr().err == ""
    model.complete(["z"] * 3, progress=True)
    assert "100%" in capsys.readouterr().err


def test_request_i_samples_as_prompt_i_of_generate(model):
    options, prompts = HOT | {"seed": 5, "top_k": 40, "top_p": 0.9}, ["q"] * 3
    expected = generated(model, prompts, **options)
    assert len(set(map(tuple, expected))) == len(prompts)
    assert [result.tokens for result in model.complete(prompts, **options)] == expected
    same, other = model.submit("q", **options), model.submit("q", **options | {"seed": 6})
    assert same.result().tokens == expected[0] != other.result().tokens


def test_without_a_seed_each_call_samples_anew(model):
    requests = [model.submit("q", **HOT | {"max_tokens": 6}) for _ in range(2)]
    assert requests[0].result().tokens != requests[1].result().tokens


def test_a_sample_depends_on_its_position_however_the_sequence_got_there(other_model):
    model = other_model(table=0 * TABLE)
    tokens = reply(model, [START], **HOT, seed=1).tokens
    assert len(set(tokens)) > 2
    assert reply(model, [START] * 3, **HOT, seed=1).tokens[:2] == tokens[2:]


def test_what_a_request_leaves_open_follows_the_file_but_generate_does_not(model, other_model):
    advice = {"temp": 2.0, "top_k": 20, "top_p": 0.75, "min_p": 0.5}
    advised = other_model(VOCABULARY | {f"general.sampling.{key}": value for key, value in advice.items()})
    common, cuts = {"seed": 3, "stop": (), "max_tokens": 2}, {"top_k": 20, "top_p": 0.75, "min_p": 0.5}

    def replies(model, **options):
        return [result.tokens for result in model.complete(["A"] * 4, **common, **options)]

    assert replies(advised) == replies(model, temperature=2, **cuts) != replies(model, temperature=2)
    assert replies(advised, temperature=4, top_k=3) == replies(model, temperature=4, **cuts | {"top_k": 3})
    assert replies(advised, temperature=0) == generated(advised, ["A"] * 4, **common) == [ids("BC")] * 4
    assert generated(advised, ["A"] * 4, temperature=2, **common) == replies(model, temperature=2)


def test_requests_that_run_together_each_have_their_own_penalties_and_logprobs(model):
    """The first prompt's "B" leaves the window of the repeat penalty just before it would be sampled.

    The second reply would repeat a "Q" that only the device knows yet.
    """
    count = 300 if ON_GPU else 9
    cases = [
        (ids("B" + "q" * 61 + "z"), {"repeat_penalty": 2, "logprobs": 0}),
        (ids("QQP"), {"presence_penalty": 1.03, "logprobs": 20}),
        (ids("A"), {"frequency_penalty": 0.27, "repeat_penalty": 1.1, "logprobs": 1}),
        (ids("A"), {"logit_bias": {str(ids("B")[0]): -math.inf, ids("q")[0]: 3.01}, "logprobs": 3}),
    ]
    requests = [model.submit(prompt, stop=(), max_tokens=count, **options) for prompt, options in cases]
    for request, (prompt, options) in zip(requests, cases, strict=True):
        result = request.result(PATIENCE)
        assert len(result.tokens) == count
        for done, token in enumerate(result.tokens):
            logits = TABLE[(prompt + result.tokens[:done])[-1]]
            expected = adjusted(logits, prompt, result.tokens[:done], options)
            assert expected[token] > expected.max() - 1e-4
            likeliest = np.argsort(-logits)[: options["logprobs"]].tolist()
            assert list(result.top_logprobs[done]) == likeliest
            found = [result.logprobs[done], *result.top_logprobs[done].values()]
            np.testing.assert_allclose(found, log_softmax(logits)[[token, *likeliest]], atol=1e-4)


def test_cached_tokens_count_what_an_earlier_request_computed(model, other_model):
    prompt = ids("mnop" * 5 + "A")
    assert reply(model, prompt, max_tokens=3).cached_tokens == 0
    for later, cached in (prompt, 20), (prompt[:18] + ids("zz"), 18), (prompt + ids("BCqq"), 23):
        result = reply(model, later, max_tokens=1)
        assert (result.prompt_tokens, result.cached_tokens) == (len(later), cached)
    forgetful = other_model(prefix_cache=False)
    results = [*forgetful.complete([prompt * 2] * 2, max_tokens=1), reply(forgetful, prompt * 2, max_tokens=1)]
    assert [result.cached_tokens for result in results] == [0, 0, 0]


def test_a_cancelled_request_keeps_its_tokens_and_frees_its_slot(other_model):
    model = other_model(max_sequences=1)
    running, waiting, last = model.submit(ENDLESS), model.submit(ENDLESS), model.submit("y")
    first = next(running)
    waiting.cancel(), running.cancel()
    assert (waiting.result(PATIENCE).tokens, waiting.result().finish_reason) == ([], "cancelled")
    result = running.result(PATIENCE)
    assert result.finish_reason == "cancelled"
    assert first.text + "".join(delta.text for delta in running) == result.text
    assert ("BCA" * len(result.text)).startswith(result.text)
    assert last.result(PATIENCE).text == "z"
    last.cancel()
    assert last.result().finish_reason == "stop"


def test_readers_that_are_slow_gone_or_failing_harm_no_other(other_model):
    def fail():
        for _ in model.submit(ENDLESS):
            raise KeyError

    model = other_model(max_sequences=1)
    unread = model.submit("x")
    model.submit(ENDLESS)
    with pytest.raises(KeyError):
        fail()
    assert reply(model, "y").text == "z"
    assert [delta.text for delta in unread] == ["y", "z"]


def test_threads_and_event_loops_each_get_their_own_tokens(model):
    async def read(prompt):
        return "".join([delta.text async for delta in model.submit(prompt)])

    async def read_two():
        return await asyncio.gather(read("c"), read("x"))

    with ThreadPoolExecutor(4) as pool:
        calls = [
            pool.submit(asyncio.run, read_two()),
            pool.submit(lambda: [result.text for result in model.complete(["f", "y"])]),
            pool.submit(generated, model, ["A", "B"], max_tokens=3),
            pool.submit(lambda: np.rint(16 * to_host(model.logits(ids("kl")))).tolist()),
        ]
    expected = [["défg", "yz"], ["g", "z"], [ids("BCA"), ids("CAB")], (16 * TABLE[ids("kl")]).tolist()]
    assert [call.result() for call in calls] == expected


def test_logits_that_are_not_finite_fail_only_their_request(tmp_path):
    model = open_bigram(tmp_path / "model.gguf", spoiled=ids("y"), max_sequences=4)
    failing, other = model.submit("x"), model.submit("c")
    assert next(failing).text == "y"
    with pytest.raises(FloatingPointError, match="not finite"):
        failing.result(PATIENCE)
    with pytest.raises(FloatingPointError, match="prompt 1 are not finite"):
        model.complete(["g", "y", ENDLESS])
    with pytest.raises(FloatingPointError, match="prompt 0 are not finite"):
        model.score([("x", "yz")])
    assert other.result(PATIENCE).text == "défg"


def expected_scores(context, continuation):
    return log_softmax(TABLE)[[context[-1], *continuation][:-1], continuation]


def test_score_gives_each_continuations_logprobs(model):
    cases = [
        (("cd", "xéz"), [START, *ids("cd")], model.encode("xéz")[1:]),
        (("", "q"), [START], ids("q")),
        (("xa", "bc"), ids("x"), [bigram.TEXTS.index("ab"), *ids("c")]),
        ((ids("kl"), [END, *ids("m")]), ids("kl"), [END, *ids("m")]),
        (("kl", np.array(ids("mn"))), ids("kl"), ids("mn")),
        ((to_device(ids("kl")), "mn"), ids("kl"), ids("mn")),
        ((iter(ids("kl")), "mn"), ids("kl"), ids("mn")),
        (("kl", ""), ids("kl"), []),
    ]
    found = model.score(pair for pair, _, _ in cases)
    for scores, (_, context, continuation) in zip(found, cases, strict=True):
        assert (scores.dtype, scores.shape) == (np.float32, (len(continuation),))
        np.testing.assert_allclose(scores, expected_scores(context, continuation), atol=1e-4)
    assert model.score([]) == []


def test_score_takes_a_long_text_in_slices(model, monkeypatch):
    def logits(decoder, hidden, whole=Decoder.logits):
        sizes.append(len(hidden))
        return whole(decoder, hidden)

    sizes, length = [], 3 * MAX_STEP_ROWS + 77 if ON_GPU else MAX_HEAD_ROWS + 30
    tokens = np.random.default_rng(0).integers(SIZE, size=length).tolist()
    monkeypatch.setattr(Decoder, "logits", logits)
    for cut in 1, 20:  # of which the second finds its context cached
        (found,) = model.score([(tokens[:cut], tokens[cut:])])
        np.testing.assert_allclose(found, expected_scores(tokens[:cut], tokens[cut:]), atol=1e-4)
    assert max(sizes) == MAX_HEAD_ROWS


def test_close_ends_all_requests_and_leaves_only_the_calls_for_text(other_model):
    with other_model(max_sequences=1) as model:
        tokens, requests = model.generate([ENDLESS]), [model.submit(ENDLESS) for _ in range(2)]
        next(requests[0])
    assert [request.result(0).finish_reason for request in requests] == ["cancelled"] * 2
    with pytest.raises(ValueError, match="closed before"):
        next(tokens)
    calls = {model.submit: "x", model.complete: ["x"], model.generate: ["x"], model.score: [("x", "y")]}
    for call, argument in (calls | {model.logits: [START]}).items():
        with pytest.raises(ValueError, match="the model is closed"):
            call(argument)
    model.close()
    assert (model.decode(model.encode("xé")), model.vocab_size) == ("xé", SIZE)


def test_an_error_that_is_kept_does_not_keep_a_closed_models_weights(other_model, monkeypatch):
    def fail(decoder, hidden):
        decoders.add(decoder)
        raise MemoryError

    decoders, model = weakref.WeakSet(), other_model()
    monkeypatch.setattr(Decoder, "logits", fail)
    with pytest.raises(MemoryError) as kept:
        reply(model, "y")
    assert len(decoders) == 1
    model.close()
    gc.collect()
    assert (kept.value.__traceback__ is not None, len(decoders)) == (True, 0)


@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_closed_or_dropped_model_leaves_no_weights_and_no_thread(other_model, monkeypatch, is_dropped):
    def logits(decoder, hidden, whole=Decoder.logits):
        decoders.add(decoder)
        return whole(decoder, hidden)

    decoders, threads = weakref.WeakSet(), set(threading.enumerate())
    monkeypatch.setattr(Decoder, "logits", logits)
    gc.disable()  # the memory must not wait for the collector
    try:
        request = (model := other_model()).submit("y")
        if is_dropped:
            del model  # which its request keeps alive
        assert (request.result(PATIENCE).text, len(decoders)) == ("z", 1)
        if is_dropped:
            del request
        else:
            model.close()
        assert not decoders
    finally:
        gc.enable()
    assert not [thread for thread in set(threading.enumerate()) - threads if thread.name == "qdequant-engine"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"temprature": 1}, TypeError, "one of max_tokens, .* found 'temprature'"),
        ({"max_tokens": 1.0}, TypeError, "max_tokens"),
        ({"seed": -1}, ValueError, "seed"),
        ({"temperature": math.inf}, ValueError, "temperature"),
        ({"top_k": 0}, ValueError, "top_k"),
        ({"min_p": 1.5}, ValueError, "min_p must be from 0 to 1, found 1.5"),
        ({"repeat_penalty": 0}, ValueError, "repeat_penalty"),
        ({"presence_penalty": math.nan}, ValueError, "presence_penalty"),
        ({"frequency_penalty": "1"}, TypeError, "frequency_penalty"),
        ({"logit_bias": [1]}, TypeError, "logit_bias must map"),
        ({"logit_bias": {SIZE: 1}}, ValueError, "logit_bias .* 63, found 64"),
        ({"logit_bias": {"x": 1}}, TypeError, "logit_bias .* found 'x'"),
        ({"logit_bias": {1: math.inf}}, ValueError, r"logit_bias\[1\] .* found inf"),
        ({"logit_bias": {1: math.nan}}, ValueError, r"logit_bias\[1\] .* found nan"),
        ({"logit_bias": dict.fromkeys(range(SIZE), -math.inf)}, ValueError, "logit_bias .* all 64"),
        ({"logprobs": 21}, ValueError, "logprobs must be from 0 to 20, found 21"),
        ({"logprobs": True}, TypeError, "logprobs"),
        ({"stop": [""]}, ValueError, "length of a stop text"),
        ({"stop": ["\ud800"]}, ValueError, "a stop text must be valid Unicode"),
        ({"stop": b"x"}, TypeError, "stop .* found b'x'"),
        ({"stop": ["x", SIZE]}, ValueError, "stop .* found 64"),
        ({"stop": ["x"] * 257}, ValueError, "number of stop texts"),
    ],
)
def test_a_bad_option_is_named_at_the_call(model, options, error, message):
    with pytest.raises(error, match=message):
        model.submit("x", **options)
    with pytest.raises(error, match=message):
        model.complete(["x"], **options)


@pytest.mark.parametrize(
    ("call", "argument", "error", "message"),
    [
        ("submit", [], ValueError, "prompt must have a token"),
        ("submit", b"x", TypeError, "prompt must be a list of token ids, found bytes"),
        ("submit", ["x"], TypeError, "a token id of prompt .* found 'x'"),
        ("submit", [1] * bigram.CONTEXT, ValueError, "at most 131071 tokens .* found 131072"),
        ("complete", "x", TypeError, "prompts must be a list"),
        ("complete", ["x", [SIZE]], ValueError, "prompt 1 .* found 64"),
        ("score", "xy", TypeError, "pairs must be a list"),
        ("score", ("xy", "yz"), TypeError, "pair 0 must be a context and a continuation, found 'xy'"),
        ("score", [("x", "y", "z")], TypeError, "pair 0 must be"),
        ("score", [("x", "y"), ([], [1])], ValueError, "context of pair 1 must have a token"),
        ("score", [([], "y")], ValueError, "context of pair 0 must have a token"),
        ("score", [([1], [SIZE])], ValueError, "continuation of pair 0 .* found 64"),
        ("score", [([SIZE], "y")], ValueError, "context of pair 0 .* found 64"),
        ("score", [(None, "y")], TypeError, "context of pair 0 must be a list of token ids, found NoneType"),
        ("score", [(ids("a"), "b")], ValueError, "a token spans"),
        ("score", [([1], [1] * bigram.CONTEXT)], ValueError, "pair 0 must have at most 131072 tokens"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_prompt_is_named_at_the_call(model, call, argument, error, message):
    with pytest.raises(error, match=message):
        getattr(model, call)(argument)


def test_chat_prompt_hands_thinking_to_the_template(other_model):
    model = other_model(VOCABULARY | {"tokenizer.chat_template": "{{ messages[0].content }}{{ reasoning_effort }}"})
    assert model.chat_prompt([{"role": "user", "content": "Q"}], thinking="max") == [START, *ids("Qmax")]


def test_a_bad_flag_is_named(model, other_model):
    with pytest.raises(TypeError, match="prefix_cache must be True or False"):
        other_model(prefix_cache=None)
    with pytest.raises(TypeError, match="progress must be True or False"):
        model.complete(["x"], progress="yes")


def test_a_bad_sampling_key_is_named_only_where_it_counts(other_model):
    model = other_model(VOCABULARY | {"general.sampling.temp": "hot"})
    with pytest.raises(qdequant.FormatError, match=r"general\.sampling\.temp"):
        model.submit("y")
    assert reply(model, "y", temperature=0).tokens == generated(model, ["y"])[0] == ids("z")
