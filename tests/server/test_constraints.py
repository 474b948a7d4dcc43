"""Each API's words for a schema or a required call reach the model, where a scripted reply then fits or fails."""

import pytest

from tests.server import weather
from tests.server.running import user
from tests.server.scripted import say

SCHEMA, FUNCTION = weather.PARAMETERS, weather.FUNCTION
OBJECT, OTHER_OBJECT = '{"city":"Oslo"}', '{"city":1}'
CALL = weather.call_text("weather", {"city": "Oslo"}).lstrip()
FORM = {"type": "json_schema", "schema": SCHEMA}
CHAT_TOOLS = {"tools": [{"type": "function", "function": FUNCTION}]}
RESPONSES_TOOLS = {"tools": [{"type": "function", **FUNCTION}]}
MESSAGES_TOOLS = {"tools": [{"name": "weather", "input_schema": SCHEMA}]}
CASES = {
    "/v1/chat/completions": [
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
            OBJECT,
            OTHER_OBJECT,
        ),
        ({"response_format": {"type": "json_object"}}, OTHER_OBJECT, "[]"),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, OBJECT, OTHER_OBJECT),
        ({"response_format": FORM}, OBJECT, OTHER_OBJECT),
        ({"json_schema": SCHEMA}, OBJECT, OTHER_OBJECT),
        ({"json_schema": SCHEMA, "response_format": {"type": "json_object"}}, OBJECT, OTHER_OBJECT),
        (CHAT_TOOLS | {"tool_choice": "required"}, CALL, "No"),
    ],
    "/v1/completions": [({"grammar": 'root ::= "Yes"'}, "Yes", "No"), ({"json_schema": SCHEMA}, OBJECT, OTHER_OBJECT)],
    "/v1/responses": [
        ({"text": {"format": FORM | {"name": "a"}}}, OBJECT, OTHER_OBJECT),
        ({"text": {"format": {"type": "json_object"}}}, OTHER_OBJECT, "[]"),
        (RESPONSES_TOOLS | {"tool_choice": "required"}, CALL, "No"),
        (RESPONSES_TOOLS | {"tool_choice": {"type": "function", "name": "weather"}}, CALL, "No"),
    ],
    "/v1/messages": [
        ({"output_config": {"format": FORM}}, OBJECT, OTHER_OBJECT),
        (MESSAGES_TOOLS | {"tool_choice": {"type": "any"}}, CALL, "No"),
        (MESSAGES_TOOLS | {"tool_choice": {"type": "tool", "name": "weather"}}, CALL, "No"),
    ],
}


def answer(server, path, reply, fields):
    prompts = {"/v1/completions": {"prompt": say(reply)}, "/v1/responses": {"input": say(reply)}}
    return server.call(path, prompts.get(path, {"messages": user(say(reply))}) | {"max_tokens": 200} | fields)


@pytest.mark.parametrize(("path", "number"), [(path, number) for path in CASES for number in range(len(CASES[path]))])
def test_a_constraint_reaches_the_model(server, path, number):
    fields, fitting, other = CASES[path][number]
    assert answer(server, path, fitting, fields).status == 200
    assert "the grammar cannot go on" in answer(server, path, other, fields).text


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        ("/v1/chat/completions", {"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, "a 'schema'"),
        ("/v1/responses", {"text": {"format": {"type": "json_schema", "name": "a"}}}, "a 'schema'"),
        ("/v1/responses", {"response_format": FORM}, "response_format"),
        ("/v1/completions", {"response_format": FORM, "json_schema": {"type": "array"}}, "one schema"),
        ("/v1/messages", {"output_config": {"format": FORM}, "json_schema": {"type": "array"}}, "one schema"),
    ],
)
def test_a_schema_that_would_not_hold_is_refused(server, path, fields, named):
    response = answer(server, path, OBJECT, fields)
    assert (response.status, named in response.text) == (400, True)


@pytest.mark.parametrize(
    ("path", "tools", "only_one"),
    [
        ("/v1/chat/completions", CHAT_TOOLS, {"parallel_tool_calls": False}),
        ("/v1/responses", RESPONSES_TOOLS, {"parallel_tool_calls": False}),
        ("/v1/messages", MESSAGES_TOOLS, {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}),
    ],
)
def test_a_reply_can_be_held_to_one_call(server, path, tools, only_one):
    counts = [answer(server, path, f"{CALL}\n{CALL}", tools | more).text.count("Oslo") for more in ({}, only_one)]
    assert counts == [2, 1]
