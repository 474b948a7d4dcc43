"""/v1/responses, through the openai package."""

import json

import openai
import pytest

from tests.server import weather
from tests.server.running import CONTEXT, user
from tests.server.scripted import FOREVER, say

TOOLS = [{"type": "function", **weather.FUNCTION}]
either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def create(server, stream, given, **options):
    """A stream's events must also add up to its last one."""
    result = server.openai.responses.create(model="any name", input=given, stream=stream, **options)
    if not stream:
        return result
    events = list(result)
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    for index, item in enumerate(response.output):
        added, *between, done = (event for event in events if getattr(event, "output_index", None) == index)
        assert (added.type, added.item.id, done.item) == ("response.output_item.added", item.id, item)
        assert {event.item_id for event in between} == {item.id}
        text = item.content[0].text if hasattr(item, "content") else getattr(item, "arguments", None) or item.input
        assert "".join(event.delta for event in between if event.type.endswith(".delta")) == text
    return response


@either_way
def test_a_tool_calling_loop(server, stream):
    items, options = user(weather.QUESTION), {"instructions": weather.SYSTEM, "tools": TOOLS}
    first = create(server, stream, items, **options)
    reasoning, _, *calls = first.output
    assert (first.status, reasoning.content[0].text, first.output_text) == (
        "completed",
        weather.REASONING,
        weather.REMARK,
    )
    assert [json.loads(call.arguments) for call in calls] == weather.ARGUMENTS
    assert first.usage.output_tokens_details.reasoning_tokens > 0

    items += first.output
    for call, result in zip(calls, weather.RESULTS, strict=True):
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    last = create(server, stream, items, **options)
    assert server.last_prompt == weather.LAST_PROMPT
    assert last.output_text == weather.ANSWER
    assert first.usage.input_tokens <= last.usage.input_tokens_details.cached_tokens < last.usage.input_tokens


def test_the_packages_own_reader_follows_the_stream(server):
    with server.openai.responses.stream(model="any", input=weather.QUESTION, tools=TOOLS) as events:
        snapshots = [event.snapshot for event in events if event.type == "response.output_text.delta"]
        assert snapshots[-1] == events.get_final_response().output_text == weather.REMARK


@either_way
def test_a_reply_that_is_cut_off_is_incomplete(server, stream):
    response = create(server, stream, FOREVER, max_output_tokens=3)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output_text, response.output[0].status, response.usage.output_tokens) == ("xxx", "incomplete", 3)


@either_way
def test_custom_tools_and_namespaces_come_back_as_the_client_knows_them(server, stream):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "regex", "definition": "[+-].*"},
    }
    tools = [patch, {"type": "namespace", "name": "sky", "description": "Above.", "tools": TOOLS}]
    reply = weather.call_text("patch", {"input": '+"a"\n'}) + weather.call_text("sky__weather", {"city": "Oslo"})
    custom, nested = create(server, stream, say(reply), tools=tools).output
    assert "[+-].*" in server.last_prompt
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", '+"a"\n')
    assert (nested.type, nested.namespace, nested.name) == ("function_call", "sky", "weather")
    outputs = [
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "done"},
        {"type": "function_call_output", "call_id": nested.call_id, "output": [{"type": "input_text", "text": "rain"}]},
    ]
    create(server, stream, [*user("Hi"), custom, nested, *outputs], tools=tools)
    assert f"{reply}<|im_end|>\n<|im_start|>tool\ndone<|im_end|>\n<|im_start|>tool\nrain" in server.last_prompt


def test_allowed_tools_are_the_only_ones_shown_and_must_be_offered(server):
    clock = {"type": "function", "name": "clock"}
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [clock]}
    create(server, False, "Hi", tools=[*TOOLS, clock], tool_choice=choice)
    assert ("clock" in server.last_prompt, "weather" in server.last_prompt) == (True, False)
    with pytest.raises(openai.BadRequestError, match="clock"):
        create(server, False, "Hi", tools=TOOLS, tool_choice=choice)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"input": user([{"type": "input_image", "image_url": "data:,"}])}, "input_image"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ({"input": []}, "input"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [*TOOLS, {"type": "file_search", "vector_store_ids": []}]}, "file_search"),
        ({"tools": [*TOOLS, {"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "web_search"),
        ({"input": "Q" * CONTEXT, "truncation": "auto"}, "maximum context length"),
    ],
)
def test_refusals_name_their_cause(server, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        create(server, True, "Hi", extra_body=fields)
