"""The real command on real kernels. The library, on the same file, tells what it should answer."""

import json

import jsonschema
import numpy as np
import pytest

import qdequant
from qdequant.server.fields import sampling_defaults
from tests.models import adapters, samples
from tests.models.bigram import log_softmax
from tests.server import running
from tests.server.running import TOKENS, Server, user, write_model
from tests.support import to_host

FLAGS = "--top-k", "7", "--no-prefix-cache", "--no-thinking", "--capacity", "512", "--max-sequences", "2", "-n", "3"
DEFAULTS = {"temperature": 3, "top_k": 7, "top_p": 0.95, "min_p": 0.05, "max_tokens": 3}
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
TERSE = {str(token): -50 for token, text in enumerate(TOKENS) if set(text) & set("ĠĊĉč")}
"""Against white space, each token of which would cost the emulator a step."""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    sampling = {"general.sampling.temp": 3.0, "general.sampling.top_k": 1}
    return write_model(tmp_path_factory.mktemp("real") / "tiny.gguf", **sampling)


@pytest.fixture(scope="module")
def server(path):
    with Server(path, *FLAGS, scripted=False) as server:
        yield server


@pytest.fixture(scope="module")
def model(path):
    with qdequant.Model(path, capacity=512, max_sequences=2, prefix_cache=False) as model:
        yield model


def test_defaults_follow_the_flags_then_the_file_then_llama_server():
    usual = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
    assert sampling_defaults({"top_k": None}, {}) == usual
    file = {"general.sampling.temp": 0, "general.sampling.top_k": 5, "general.sampling.min_p": 0.5}
    assert sampling_defaults({"min_p": 0}, file) == usual | {"temperature": 0, "top_k": 5, "min_p": 0}


def test_it_prints_what_it_chose(server):
    assert server.greeting.splitlines() == [
        "model: tiny, with a context of 512 of the model's 131,072 tokens",
        "cache: 512 tokens, for up to 2 sequences at once",
        "sampling: temperature 3, top-k 7, top-p 0.95, min-p 0.05",
        f"listening without a key on http://127.0.0.1:{server.port}",
    ]


def test_it_prints_its_adapter(path, tmp_path):
    base, adapter = adapters.split(path, tmp_path)
    with Server(base, *FLAGS, "--adapter", f"{adapter}:0.5", scripted=False) as server:
        assert server.greeting.splitlines()[1] == f"adapter: {adapter}, at a scale of 0.5"


@pytest.mark.slow
def test_a_chat_draws_as_the_library_does_with_the_same_logprobs(server, model):
    expected = [
        each.result()
        for each in model.submit_chat_choices(user("Hi"), 2, **DEFAULTS, seed=1, logprobs=2, thinking=False)
    ]
    assert expected[0].tokens != expected[1].tokens
    found = server.openai.chat.completions.create(
        model="any", messages=user("Hi"), n=2, seed=1, logprobs=True, top_logprobs=2
    )
    for choice, completion in zip(found.choices, expected, strict=True):
        entries = choice.logprobs.content
        assert choice.message.content == completion.text
        assert [bytes(entry.bytes) for entry in entries] == [model.token_bytes(token) for token in completion.tokens]
        assert [entry.logprob for entry in entries] == completion.logprobs
        assert [[top.logprob for top in entry.top_logprobs] for entry in entries] == [
            list(top.values()) for top in completion.top_logprobs
        ]


@pytest.mark.slow
def test_a_requests_own_options_come_first(server, model):
    options = {"temperature": 1.5, "top_k": 30, "min_p": 0.0, "repeat_penalty": 9.0, "logit_bias": {"40": 4}, "seed": 2}
    (expected,) = model.complete(["Hello"], **DEFAULTS | options | {"max_tokens": 4})
    chunks = server.events("/v1/completions", {"prompt": "Hello", "max_tokens": 4} | options)[:-1]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected.text


@pytest.mark.parametrize("stream", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["whole", "streamed"])
def test_echo_scores_a_prompt_by_the_models_logits(server, model, stream):
    text, body = "Hello ÿ there", {"temperature": 0, "max_tokens": 1, "logprobs": 1, "echo": True}
    ids = model.encode(text)
    logprobs = log_softmax(to_host(model.logits(ids)))
    if stream:
        choice = server.events("/v1/completions", body | {"prompt": text})[0]["choices"][0]
    else:
        choice = server.call("/v1/completions", body | {"prompt": [ids[:2], ids]}).json["choices"][1]
    table, next_token = choice["logprobs"], int(logprobs[-1].argmax())
    assert choice["text"] == model.decode([*ids, next_token])
    assert table["token_logprobs"][0] is table["top_logprobs"][0] is None
    np.testing.assert_allclose(
        table["token_logprobs"][1:], logprobs[range(len(ids)), [*ids[1:], next_token]], atol=0.05
    )
    np.testing.assert_allclose([max(top.values()) for top in table["top_logprobs"][1:]], logprobs.max(1), atol=0.05)
    assert r"bytes:\xbf" in table["tokens"]
    for token, offset in zip(table["tokens"], table["text_offset"], strict=True):
        assert token.startswith("bytes:") or choice["text"].startswith(token, offset)


@pytest.mark.slow
def test_each_api_holds_the_reply_to_a_schema(server):
    options = {"model": "any", "extra_body": {"temperature": 0, "logit_bias": TERSE, "max_tokens": 60}}
    form = {"name": "a", "schema": SCHEMA}
    texts = [
        server.openai.chat.completions.create(
            messages=user("Hi"), response_format={"type": "json_schema", "json_schema": form}, **options
        )
        .choices[0]
        .message.content,
        server.openai.responses.create(
            input="Hi", text={"format": {"type": "json_schema", **form}}, **options
        ).output_text,
        server.anthropic.messages.create(
            messages=user("Hi"),
            max_tokens=60,
            output_config={"format": {"type": "json_schema", "schema": SCHEMA}},
            **options,
        )
        .content[0]
        .text,
    ]
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)
    assert (
        server.call("/v1/completions", {"prompt": "Hi", "grammar": 'root ::= "QJ"'}).json["choices"][0]["text"] == "QJ"
    )


@pytest.mark.slow
def test_each_api_can_force_a_call(server):
    options = {"model": "any", "extra_body": {"temperature": 0, "logit_bias": TERSE, "max_tokens": 90}}
    function = {"name": "f", "parameters": SCHEMA}
    chat = server.openai.chat.completions.create(
        messages=user("Hi"),
        tools=[{"type": "function", "function": function}],
        tool_choice="required",
        parallel_tool_calls=False,
        **options,
    )
    response = server.openai.responses.create(
        input="Hi", tools=[{"type": "function", **function}], tool_choice={"type": "function", "name": "f"}, **options
    )
    message = server.anthropic.messages.create(
        messages=user("Hi"),
        max_tokens=90,
        tools=[{"name": "f", "input_schema": SCHEMA}],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        **options,
    )
    (call,), (item,), (block,) = chat.choices[0].message.tool_calls, response.output, message.content
    for arguments in json.loads(call.function.arguments), json.loads(item.arguments), block.input:
        jsonschema.validate(arguments, SCHEMA)


def test_metrics_count_the_drafts(path):
    with Server(path, "--capacity", "64", "--max-sequences", "1", "--speculate", "ngram", scripted=False) as server:
        body = {"prompt": [40] * 3, "max_tokens": 4, "logit_bias": {"40": 100}}
        assert server.call("/v1/completions", body).json["usage"]["completion_tokens"] == 4
        assert [server.metric(f"qdequant_{kind}_tokens_total") for kind in ("drafted", "accepted")] == [2, 2]


def test_metrics_count_the_experts(tmp_path):
    ends = {
        name: np.random.default_rng(0).normal(size=(len(TOKENS), 64)).astype("f4") for name in ("token_embd", "output")
    }
    tensors = {f"{name}.weight": values for name, values in ends.items()}
    path = samples.write("qwen3moe", tmp_path / "model.gguf", metadata=running.VOCABULARY, tensors=tensors)
    flags = "--capacity", "64", "--max-sequences", "1", "--speculate", "none", "--expert-cache", "200KB"
    with Server(path, *flags, scripted=False) as server:
        server.call("/v1/completions", {"prompt": [40], "max_tokens": 3, "logit_bias": {"41": 100}})
        hits, misses = (server.metric(f"qdequant_expert_{kind}_total") for kind in ("hits", "misses"))
        assert "The GPU caches" in server.log
    with qdequant.Model(path, expert_cache=200_000, speculate=None) as model:
        model.complete([[40]], max_tokens=3, logit_bias={41: 100})
        assert (hits, misses) == model.stats[-2:]
    assert misses > 0
