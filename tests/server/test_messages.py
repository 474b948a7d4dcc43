"""/v1/messages, through the anthropic package."""

import re

import anthropic
import pytest

from tests.server import weather
from tests.server.running import CONTEXT, user
from tests.server.scripted import FOREVER, say

TOOLS = [{"name": "weather", "description": weather.FUNCTION["description"], "input_schema": weather.PARAMETERS}]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def create(server, stream, messages, **options):
    options = {"model": "any name", "max_tokens": 1000, "messages": messages} | options
    if not stream:
        return server.anthropic.messages.create(**options)
    with server.anthropic.messages.stream(**options) as events:
        return events.get_final_message()


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


@either_way
def test_a_tool_calling_loop(server, stream):
    messages, options = user(weather.QUESTION), {"system": weather.SYSTEM, "tools": TOOLS}
    first = create(server, stream, messages, **options)
    thinking, remark, *calls = first.content
    assert (first.stop_reason, thinking.thinking, remark.text) == ("tool_use", weather.REASONING, weather.REMARK)
    assert thinking.signature
    assert [(call.name, call.input) for call in calls] == [("weather", each) for each in weather.ARGUMENTS]

    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": result}
        for call, result in zip(calls, weather.RESULTS, strict=True)
    ]
    messages += [{"role": "assistant", "content": first.content}, *user(results)]
    last = create(server, stream, messages, **options)
    assert server.last_prompt == weather.LAST_PROMPT
    assert ([block.text for block in last.content], last.stop_reason) == ([weather.ANSWER], "end_turn")
    counted = server.anthropic.messages.count_tokens(model="any", messages=messages, **options)
    assert counted.input_tokens == prompt_tokens(last) > last.usage.cache_read_input_tokens >= prompt_tokens(first)


@either_way
def test_how_a_reply_ends(server, stream):
    stopped = create(server, stream, user(say("one;two")), stop_sequences=["!", ";"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("one", "stop_sequence", ";")
    cut = create(server, stream, user(FOREVER), max_tokens=3)
    assert (cut.content[0].text, cut.stop_reason, cut.usage.output_tokens) == ("xxx", "max_tokens", 3)
    full = create(server, stream, user("Q" * (CONTEXT - 2 - prompt_tokens(cut)) + FOREVER))
    assert (full.content[0].text, full.stop_reason) == ("xx", "model_context_window_exceeded")
    assert create(server, stream, user(say(""))).content == []


def test_events_come_in_the_order_of_the_api(server):
    reply = "<think>\nHm\n</think>\n\nA" + weather.call_text("weather", {}) + "B"
    events = server.events("/v1/messages", {"max_tokens": 200, "messages": user(say(reply)), "tools": TOOLS})
    steps = [(event["type"], event.get("index"), event.get("delta", {}).get("type")) for event in events]
    expected = [("message_start", None, None)]
    for index, kinds in enumerate([["thinking", "signature"], ["text"], ["input_json"], ["text"]]):
        deltas = [("content_block_delta", index, f"{kind}_delta") for kind in kinds]
        expected += [("content_block_start", index, None), *deltas, ("content_block_stop", index, None)]
    expected += [("message_delta", None, None), ("message_stop", None, None)]
    assert [step for step in dict.fromkeys(steps) if step[0] != "ping"] == expected


def test_a_last_message_of_the_assistant_is_continued(server):
    create(server, False, [*user("Hi"), {"role": "assistant", "content": "The answer is ("}])
    assert server.last_prompt.endswith("Hi<|im_end|>\n<|im_start|>assistant\nThe answer is (")


@pytest.mark.parametrize(("kind", "is_closed"), [("disabled", True), ("adaptive", False)])
def test_the_switch_for_thinking(server, kind, is_closed):
    create(server, False, user("Hi"), thinking={"type": kind}, output_config={"effort": "high"})
    assert server.last_prompt.endswith("</think>\n\n") == is_closed


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": user([IMAGE])}, "'image'"),
        ({"messages": user([{"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}])}, "'image'"),
        ({"messages": user([{"type": "tool_use", "id": "a", "name": "b", "input": {}}])}, "tool_use"),
        ({"messages": []}, "messages"),
        ({"max_tokens": None}, "max_tokens"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers"),
        ({"messages": user("Q" * CONTEXT)}, rf"prompt is too long: \d+ tokens > {CONTEXT - 1} maximum"),
    ],
)
def test_refusals_name_their_cause(server, fields, named):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        create(server, True, user("Hi"), extra_body=fields)
    error = anthropic.types.ErrorResponse.model_validate(refusal.value.body).error
    assert error.type == "invalid_request_error"
    assert re.search(named, error.message)
