"""/v1/chat/completions and /v1/models, through the openai package."""

import json

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.server import weather
from tests.server.running import CONTEXT, TOKENS, user
from tests.server.scripted import FOREVER, say

TOOLS = [{"type": "function", "function": weather.FUNCTION}]
CLOCK = {"type": "function", "function": {"name": "clock"}}
ONLY_CLOCK = {"mode": "auto", "tools": [CLOCK]}
either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def create(server, stream, messages, **options):
    create = server.openai.chat.completions.create
    if not stream:
        return create(model="any name", messages=messages, **options)
    state = ChatCompletionStreamState()
    for chunk in create(
        model="any name", messages=messages, stream=True, stream_options={"include_usage": True}, **options
    ):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@either_way
def test_a_tool_calling_loop(server, stream):
    messages = [{"role": "system", "content": weather.SYSTEM}, *user(weather.QUESTION)]
    first = create(server, stream, messages, tools=TOOLS)
    (choice,) = first.choices
    message = choice.message
    assert (first.model, choice.finish_reason, message.role) == ("any name", "tool_calls", "assistant")
    assert (message.reasoning_content, message.content) == (weather.REASONING, weather.REMARK)
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == weather.ARGUMENTS
    assert len({call.id for call in message.tool_calls}) == 2
    assert 0 < first.usage.completion_tokens_details.reasoning_tokens < first.usage.completion_tokens

    messages.append(message.model_dump())
    for call, result in zip(message.tool_calls, weather.RESULTS, strict=True):
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    last = create(server, stream, messages, tools=TOOLS)
    assert server.last_prompt == weather.LAST_PROMPT
    assert (last.choices[0].message.content, last.choices[0].finish_reason) == (weather.ANSWER, "stop")
    assert last.usage.prompt_tokens == server.call("/tokenize", {"content": weather.LAST_PROMPT}).json["count"]
    assert first.usage.prompt_tokens <= last.usage.prompt_tokens_details.cached_tokens < last.usage.prompt_tokens


@either_way
@pytest.mark.parametrize(
    ("reply", "options", "content", "finish_reason"),
    [
        ("", {}, "", "stop"),
        ("one;two", {"stop": ";t"}, "one", "stop"),
        ("one", {"stop": []}, "one", "stop"),
        ("QJZ", {"extra_body": {"stop_token_ids": [TOKENS.index("J")]}}, "Q", "stop"),
        ("QJZ", {"stop": [TOKENS.index("J")]}, "Q", "stop"),
        ("QJZ", {"extra_body": {"n_predict": 2}}, "QJ", "length"),
        ("QJ", {"extra_body": {"stop_token_ids": [TOKENS.index("Z")]}}, "QJ", "stop"),
        ("QJZ", {"max_tokens": 1, "max_completion_tokens": 2}, "QJ", "length"),
        ("Q", {"max_tokens": 3, "extra_body": {"ignore_eos": True}}, "Q<|im_end|>Q", "length"),
        (
            "Q",
            {"max_tokens": -1, "seed": -7, "extra_body": {"top_k": 0, "never_heard_of": 1, "typical_p": 1.0}},
            "Q",
            "stop",
        ),
        (weather.call_text("weather", {}), {"tools": TOOLS}, None, "tool_calls"),
        ("<tool_call>{", {"tools": TOOLS}, "<tool_call>{", "stop"),
    ],
)
def test_how_a_reply_ends(server, stream, reply, options, content, finish_reason):
    (choice,) = create(server, stream, user(say(reply)), **options).choices
    assert (choice.message.content, choice.finish_reason) == (content, finish_reason)


@either_way
def test_more_choices_than_slots_count_their_prompt_once(server, stream):
    one, six = (create(server, stream, user(FOREVER), max_tokens=5, n=n) for n in (1, 6))
    assert [(choice.index, choice.message.content) for choice in six.choices] == [(i, "xxxxx") for i in range(6)]
    assert (six.usage.prompt_tokens, six.usage.completion_tokens) == (one.usage.prompt_tokens, 30)
    assert six.usage.total_tokens == one.usage.prompt_tokens + 30


def test_the_packages_reader_gets_each_choices_logprobs_once(server):
    with server.openai.chat.completions.stream(model="any", messages=user(say("QJZ")), n=3, logprobs=True) as events:
        choices = events.get_final_completion().choices
    assert [[entry.token for entry in choice.logprobs.content] for choice in choices] == [["Q", "J", "Z"]] * 3


def test_a_stream_has_usage_only_if_asked_and_ends_with_done(server):
    *chunks, done = server.events("/v1/chat/completions", {"messages": user("Hi")})
    assert done == "[DONE]"
    assert not any("usage" in chunk for chunk in chunks)
    assert {(chunk["id"], chunk["model"]) for chunk in chunks} == {(chunks[0]["id"], "tiny")}
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"chat_template_kwargs": {"greeting": "Ahoy"}}, "assistant\nAhoy"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "</think>\n\n"),
        ({"reasoning_effort": "none"}, "</think>\n\n"),
        (
            {"messages": [*user("Hi"), {"role": "assistant", "content": "Well"}], "continue_final_message": True},
            "\nWell",
        ),
        (
            {"messages": [*user("Hi"), {"role": "system", "content": "Late"}]},
            "Hi\n\nLate<|im_end|>\n<|im_start|>assistant\n",
        ),
    ],
)
def test_fields_that_shape_the_prompt(server, fields, ending):
    assert server.call("/v1/chat/completions", {"messages": user("Hi")} | fields).status == 200
    assert server.last_prompt.endswith(ending)


def test_allowed_tools_are_the_only_ones_shown(server):
    choice = {"type": "allowed_tools", "allowed_tools": ONLY_CLOCK}
    create(server, False, user("Hi"), tools=[*TOOLS, CLOCK], tool_choice=choice)
    assert ("clock" in server.last_prompt, "weather" in server.last_prompt) == (True, False)


@either_way
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": user([{"type": "image_url", "image_url": {"url": "data:,"}}])}, "image_url"),
        ({"messages": []}, "messages"),
        ({"messages": [7]}, r"messages\[0\].*found 7"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"functions": [weather.FUNCTION]}, "functions"),
        ({"mirostat": 2}, "mirostat"),
        ({"grammar": 'root ::= "Q"', "grammar_lazy": True}, "grammar_lazy"),
        ({"thinking_budget_tokens": 100}, "thinking_budget_tokens"),
        ({"allowed_token_ids": [9]}, "allowed_token_ids"),
        ({"tools": [{"type": "custom", "custom": {"name": "patch"}}]}, "custom"),
        ({"tools": TOOLS, "tool_choice": CLOCK}, "clock"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": ONLY_CLOCK}}, "clock"),
        ({"response_format": {"type": "yaml"}}, "yaml"),
        ({"temperature": "hot"}, "temperature.*found 'hot'"),
        ({"top_p": 1.5}, "top_p.*found 1.5"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "logprobs.*found 21"),
        ({"n": 129}, "n: .* 128, found 129"),
    ],
)
def test_refusals_name_their_cause(server, stream, fields, named):
    with pytest.raises(openai.BadRequestError, match=named) as refusal:
        create(server, stream, user("Hi"), extra_body=fields)
    assert refusal.value.type == "invalid_request_error"


@either_way
def test_a_long_prompt_gets_the_error_that_clients_know(server, stream):
    with pytest.raises(openai.BadRequestError, match=f"maximum context length is {CONTEXT} tokens") as refusal:
        create(server, stream, user("Q" * CONTEXT))
    assert refusal.value.code == "context_length_exceeded"


def test_both_packages_list_the_model(server):
    assert [model.id for model in server.openai.models.list()] == ["tiny"]
    assert [(model.id, model.max_input_tokens) for model in server.anthropic.models.list()] == [("tiny", CONTEXT - 1)]
    assert server.openai.models.retrieve("owner/name").max_model_len == CONTEXT
