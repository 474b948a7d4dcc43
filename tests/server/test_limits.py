"""Requests past a limit are refused, and harm nothing."""

import contextlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qdequant.server import body as body_module
from qdequant.server.body import MAX_BODY_BYTES, parse_body
from qdequant.server.errors import ApiError
from tests.server import weather
from tests.server.running import Server, user
from tests.server.scripted import FOREVER

CHAT = "/v1/chat/completions"
TRICKY_TEXT = st.text('[]{}",\\:é\ud800', max_size=6)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.sampled_from([-2, 0, 3, 2**70, 0.5, "auto", "text", "user"]) | TRICKY_TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TRICKY_TEXT | st.just("type"), inner, max_size=3),
    max_leaves=8,
)


def depth_of(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth_of, inner), default=0) if isinstance(value, dict | list) else 0


@given(JSON_VALUES, st.integers(0, 1))
def test_nesting_is_counted_outside_strings_alone(value, excess):
    for _ in range(body_module._MAX_DEPTH - 1 - depth_of(value) + excess):
        value = [value]
    with pytest.raises(ApiError, match="found 65") if excess else contextlib.nullcontext():
        assert parse_body(bytearray(json.dumps({"a": value}).encode())) == {"a": value}


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b"", "JSON"),
        (b'{"messages": ', "JSON"),
        (b"[]", "object, found list"),
        (b'{"a": "\xff"}', "UTF-8"),
        (b'{"temperature": NaN}', "finite"),
        (b'{"temperature": 1e999}', "finite"),
        (b'{"seed": ' + b"9" * 5000 + b"}", "digits"),
        (rb'{"messages": [{"role": "user", "content": "\ud800"}]}', "surrogate"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_body_that_is_no_sound_json_is_refused(server, body, named):
    response = server.call(CHAT, body)
    assert response.status == 400
    assert named in response.json["error"]["message"]


def test_an_unknown_path_method_or_encoding_gets_an_error_in_the_apis_form(server):
    assert server.call("/v1/embeddings", {}).json["error"]["type"] == "not_found_error"
    assert (server.call(CHAT).status, server.call(CHAT).getheader("allow")) == (405, "POST")
    assert server.call("/v1/messages", {}, {"content-encoding": "gzip"}).json["type"] == "error"


def paths_in(value, path=()):
    inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [path] * bool(path) + [found for key, each in inner for found in paths_in(each, (*path, key))]


CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
SOUND_BODIES = {
    CHAT: {
        "messages": [*user("Hi"), {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "rain"}],
        "tools": [{"type": "function", "function": weather.FUNCTION}],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CALL]}},
        **{"stop": ["!"], "n": 1, "seed": 1, "top_k": 1, "logit_bias": {"9": 1}, "chat_template_kwargs": {"a": 1}},
    },
    "/v1/completions": {"prompt": [[20, 21], "Hi"], "echo": True, "logprobs": 1, "max_tokens": 1, "stream": True},
    "/v1/responses": {
        "input": [*user("Hi"), {"type": "function_call", "call_id": "a", **CALL["function"]}],
        **{"tools": [{"type": "function", **weather.FUNCTION}], "tool_choice": "auto", "reasoning": {"effort": "low"}},
    },
    "/v1/messages": {
        "messages": [*user([{"type": "text", "text": "Hi"}]), {"role": "assistant", "content": "A"}],
        **{"system": "Be brief.", "max_tokens": 9, "tools": [{"name": "weather", "input_schema": weather.PARAMETERS}]},
    },
}


@pytest.mark.parametrize("path", SOUND_BODIES)
def test_no_value_in_any_field_is_the_servers_fault(server, path):
    assert server.call(path, SOUND_BODIES[path]).status == 200

    @settings(max_examples=30)
    @given(st.sampled_from(paths_in(SOUND_BODIES[path])), JSON_VALUES)
    def check(steps, value):
        inner = body = json.loads(json.dumps(SOUND_BODIES[path]))
        for step in steps[:-1]:
            inner = inner[step]
        inner[steps[-1]] = value
        assert server.call(path, body).status in (200, 400)

    check()


def test_a_full_queue_gives_429_until_a_client_leaves(server):
    short = {"messages": user("Hi")}
    with server.sent(CHAT, {"messages": user(FOREVER), "n": 7}):
        server.wait_for(running=4, waiting=3)
        assert server.call(CHAT, short | {"n": 2}).status == 429
        with server.sent(CHAT, short):
            server.wait_for(waiting=4)
            refused = server.call("/v1/messages", short | {"max_tokens": 1})
            assert (refused.status, refused.getheader("retry-after")) == (429, "1")
            assert refused.json["error"]["type"] == "rate_limit_error"
            assert server.call("/health").status == 200
    server.wait_for(admitted=0)
    assert server.call(CHAT, short | {"n": 8}).status == 200
    assert "at most 8 running and waiting sequences, found 9" in server.call(CHAT, short | {"n": 9}).text


def filled(start, item, end):
    """A body of nearly the largest size."""
    return start + item * ((MAX_BODY_BYTES - 100) // len(item)) + end


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_the_largest_bodies_are_refused_under_a_cap_on_memory(model_path):
    import resource

    cases = [
        (CHAT, b" " * (MAX_BODY_BYTES + 1), 413, "at most 16,777,216 bytes"),
        (CHAT, iter([b" " * 2**20] * 40), 413, "at most 16,777,216 bytes"),
        ("/tokenize", filled(b'{"content": "', b"a", b'"}'), 413, "at most 4,194,304 bytes"),
        (CHAT, b"[" * 2**19, 400, "nesting"),
        (CHAT, filled(b'{"messages": [', b"[],", b"[]]}"), 400, "JSON values"),
        (CHAT, {"messages": [0] * 10**6}, 400, "messages[0]"),
        (CHAT, filled(b'{"messages": [{"role": "user", "content": "', b"Q ", b'"}]}'), 400, "context_length_exceeded"),
        ("/v1/completions", filled(b'{"prompt": "', b"Q", b'"}'), 400, "context_length_exceeded"),
        ("/v1/completions", {"prompt": [""] * 10**6, "n": 128}, 400, "sequences"),
        (CHAT, {"messages": user("Hi"), "json_schema": {"enum": list(range(500_000))}}, 400, "schema"),
    ]
    with Server(model_path, "--max-sequences", "2") as server, ThreadPoolExecutor(len(cases)) as clients:
        assert server.call(CHAT, {"messages": user("Hi")}).status == 200
        peak = server.metric("process_virtual_memory_bytes") + 2**31  # threads reserve far more than they use
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, (int(peak), int(peak)))
        responses = clients.map(lambda case: server.call(*case[:2], {"connection": "close"}), cases)
        for (*_, status, named), response in zip(cases, responses, strict=True):
            assert (response.status, named in response.text) == (status, True), response.text
        assert server.call(CHAT, {"messages": user("Hi")}).status == 200
        assert server.log == ""
