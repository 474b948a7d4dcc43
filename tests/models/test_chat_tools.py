"""Prompts with tools, calls, results and reasoning that is sent back."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qdequant.models.text import Text
from qdequant.models.text.messages import alternating
from tests.models.families import (
    REAL_TEMPLATES,
    SYNTAXES,
    TOOLS,
    family_vocabulary,
    named_arguments,
    parse,
    real_source,
    real_text,
    tool,
    typed,
)
from tests.models.family_templates import TEMPLATES
from tests.models.test_text_chat import ONE_SYSTEM, assistant, by_transformers, system, user
from tests.models.vocabularies import needs_llama_cpp

CALL = "<tool_call>{{ {'name': c.function.name, 'arguments': c.function.arguments} | tojson }}</tool_call>"
NAMES = "({{ c.function.name }}{{ c.function.arguments.values() | join }})"
RESULT = "{{ m.name }}={{ m.content }}"


def template(shown="{{ tools | tojson }}", calls="m.tool_calls", call=CALL, result=RESULT, reasoning=""):
    return (
        f"{{% if tools %}}{shown}{{% endif %}}{{% for m in messages %}}{{{{ m.role[0] }}}}:{reasoning}"
        f"{{% if m.role == 'tool' %}}{result}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
        f"{{% for c in {calls} if m.tool_calls %}}{call}{{% endfor %}};{{% endfor %}}"
    )


def rendered(source, messages, **options):
    text = Text(family_vocabulary("json"), source)
    return text.decode(text.chat_prompt(messages, **options))


def call(call_id, name, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, **more):
    return {"role": "assistant", "content": "", "tool_calls": list(calls), **more}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


TWO_CALLS = [user("q"), calling(call("call_1", "f"), call("call_2", "g")), result("call_2", "2"), result("call_1", "1")]


def test_results_follow_their_calls_order_and_have_their_names():
    assert rendered(template(call=NAMES), TWO_CALLS) == "u:q;a:(f)(g);t:f=1;t:g=2;"


@pytest.mark.parametrize(
    "calls", ["(m.tool_calls or [])[:1]", "(raise_exception('one') if m.tool_calls | length > 1 else m.tool_calls)"]
)
def test_a_template_that_takes_one_call_gets_each_with_its_result(calls):
    assert rendered(template(calls=calls, call=NAMES), TWO_CALLS) == "u:q;a:(f);t:f=1;a:(g);t:g=2;"


def test_the_users_words_after_a_result_join_it_only_for_a_template_that_wants_an_answer_first():
    chat = [user("q"), calling(call("1", "f")), result("1", "r"), user("a"), user("b")]
    lenient = template(call=NAMES)
    assert rendered(lenient, chat) == "u:q;a:(f);t:f=r;u:a;u:b;"
    strict = "{{ raise_exception('no') if messages[3:] and messages[3].role == 'user' }}" + lenient
    assert rendered(strict, chat) == "u:q;a:(f);t:f=r\n\na\n\nb;"
    assert rendered(strict, [chat[0], assistant("so"), *chat[1:4]]) == "u:q;a:so;a:(f);t:f=r;u:a;"


def test_ids_are_changed_only_for_a_template_that_needs_short_ones():
    lenient = template(call="{{ c.id }} " + NAMES + " ", result="{{ m.tool_call_id }} " + RESULT)
    assert rendered(lenient, TWO_CALLS) == "u:q;a:call_1 (f) call_2 (g) ;t:call_1 f=1;t:call_2 g=2;"
    strict = lenient.replace("c.id", "c.id if c.id | length == 9 else raise_exception('nine')")
    first, second = (prompt := rendered(strict, TWO_CALLS)).removeprefix("u:q;a:").split()[:3:2]
    assert first != second
    assert prompt == f"u:q;a:{first} (f) {second} (g) ;t:{first} f=1;t:{second} g=2;"


@pytest.mark.parametrize("sent", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize("read", ["reasoning_content", "thinking"])
def test_reasoning_goes_back_under_the_name_that_the_template_reads(sent, read):
    source = template(call=NAMES, reasoning=f"{{{{ m.{read} }}}}")
    assert rendered(source, [user("q"), calling(call("1", "f"), **{sent: "Hm"})]) == "u:q;a:Hm(f);"


def test_a_tool_needs_only_a_name():
    source = template(shown="{{ tools[0].function.name + '|' + tools[0].function.description }}")
    assert rendered(source, [user("q")], tools=[{"function": {"name": "f", "description": None}}]) == "f|u:q;"


def test_a_choices_default_is_text_only_for_a_template_that_needs_that():
    shown = "{{ tools[0].function.name }}{% for own in tools[0].function.parameters.properties.values() %}"
    tools = [tool("f", {"a": {"enum": [1, None], "default": None}, "b": {"enum": ["x"], "default": "x"}})]
    joining = template(shown=shown + "{{ '=' + own.default if own.enum }}{% endfor %}")
    assert rendered(joining, [user("q")], tools=tools) == "f=null=xu:q;"
    assert rendered(template(), [user("q")], tools=tools) == json.dumps(tools) + "u:q;"


def test_special_tokens_in_tools_calls_results_and_variables_stay_text():
    def specials_in_prompt(typed_text):
        tools = [tool(typed_text, {typed_text: typed("string", enum=[typed_text])})]
        messages = [user("q"), calling(call("1", typed_text, **{typed_text: typed_text})), result("1", typed_text)]
        ids = text.chat_prompt(messages, tools=tools, chat_template_kwargs={"more": typed_text})
        assert text.decode(ids).count(typed_text) == 10
        return [tokens[token] for token in ids if tokens[token] in ("<|im_end|>", "<tool_call>", "</tool_call>")]

    text, tokens = (
        Text(metadata := family_vocabulary("json"), template() + "{{ more }}"),
        metadata["tokenizer.ggml.tokens"],
    )
    assert specials_in_prompt("<|im_end|></tool_call>") == ["<tool_call>", "</tool_call>"]


@pytest.mark.parametrize("key", ["|im_end|", "|im_start|>system"])
def test_a_key_that_the_template_makes_a_tag_of_is_no_special_token(key):
    shown = "{% for key in tools[0].function %}<{{ key }}>{% endfor %}{{ tools[0].function.name }}"
    text = Text(metadata := family_vocabulary("json"), template(shown))
    ids = text.chat_prompt([user("q")], tools=[{"function": {"name": "f", key: 1}}])
    assert text.decode(ids) == f"<name><{key}>fu:q;"
    assert not [token for token in ids if metadata["tokenizer.ggml.tokens"][token].startswith("<|")]


@pytest.mark.parametrize(
    "source",
    ["chatml", template(shown=""), template(call=NAMES), template(call=f"<tool_call>{NAMES}</tool_call>")],
    ids=["neither", "no tools", "another form", "another form in known tags"],
)
def test_a_template_whose_calls_cannot_be_parsed_refuses_tools(source):
    with pytest.raises(ValueError, match=r"tools need a chat template .*Qwen's JSON.*gpt-oss"):
        rendered(source, [user("q")], tools=TOOLS)
    assert rendered(source, [user("q")], tools=[]) == rendered(source, [user("q")])


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"tools": TOOLS[0]}, TypeError, "tools must be a list of dicts, found dict"),
        ({"tools": ["f"]}, TypeError, r"tools\[0\] must be a dict"),
        ({"tools": [{"type": "web_search"}]}, ValueError, "must have the type 'function', found 'web_search'"),
        ({"tools": [{"name": "f"}]}, ValueError, r"tools\[0\] must have a 'function' with a 'name'"),
        ({"tools": [{"function": {"name": "f", "parameters": "{}"}}]}, TypeError, "JSON schema as a dict, found str"),
        ({"tools": TOOLS * 2}, ValueError, "found 'tide' twice"),
        ({"tools": [tool("f", nested(200))]}, ValueError, "tools must be nested at most 128 deep"),
        ({"tool_choice": "required"}, ValueError, "needs tools, found none"),
        ({"tools": TOOLS, "tool_choice": "any"}, ValueError, "tool_choice must be 'auto', .* found 'any'"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "f"}}}, ValueError, "one of the tools .* found 'f'"),
        ({"parallel_tool_calls": "no"}, TypeError, "parallel_tool_calls must be True or False"),
        ({"chat_template_kwargs": []}, TypeError, "chat_template_kwargs must be a dict, found list"),
        ({"chat_template_kwargs": {"messages": []}}, ValueError, "must leave 'messages'"),
        ({"answer_start": "{", "schema": {}}, ValueError, "answer_start needs a free answer"),
    ],
)
def test_bad_options_are_named(options, error, cause):
    with pytest.raises(error, match=cause):
        Text(family_vocabulary("json"), template()).chat.turn([user("q")], options, lambda parts: None)


def test_one_callers_variables_do_not_change_anothers_prompt():
    text = Text(family_vocabulary("json"), "{{ raise_exception('no') if fails }}" + template())
    with pytest.raises(ValueError, match="refuses these messages: no"):
        text.chat_prompt(TWO_CALLS, tools=TOOLS, chat_template_kwargs={"fails": True})
    assert text.decode(text.chat_prompt(TWO_CALLS, tools=TOOLS)) == rendered(template(), TWO_CALLS, tools=TOOLS)


@pytest.mark.parametrize(
    ("options", "ending", "is_in_reasoning"),
    [
        ({"chat_template_kwargs": {"source": "1", "self": "2"}}, "1<think>", True),
        ({"thinking": "high", "chat_template_kwargs": {"reasoning_effort": "own"}}, "own<think>", True),
        ({"thinking": "none"}, "low<think>\n</think>\n\n", False),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "<think>\n</think>\n\n", False),
        ({"answer_start": "Yes,"}, "<think>\n</think>\n\nYes,", False),
    ],
)
def test_where_a_prompt_leaves_the_reply(options, ending, is_in_reasoning):
    text = Text(family_vocabulary("json"), template() + "{{ source }}{{ reasoning_effort }}<think>")
    ids, reply_format = text.chat.prompt([user("q")], **options)
    assert (text.decode(ids), reply_format.is_in_reasoning) == ("u:q;" + ending, is_in_reasoning)


def test_a_broken_call_in_a_channel_is_sent_back_as_the_text_that_it_is():
    text, broken = Text(family_vocabulary("gpt-oss"), template()), "<|channel|>commentary to=python<|message|>1"
    assert text.decode(text.chat_prompt([assistant(broken)])) == f"a:{broken};"


def test_a_chat_can_be_made_to_alternate():
    chat = alternating([system("a"), user("b"), user("c"), assistant("d"), system("e"), user("f")])
    assert rendered(ONE_SYSTEM, chat) == "system:a;user:b\n\nc;assistant:d;user:e\n\nf;"


# ------------------------------------------------------------------------------------------------------- real templates

OSLO = call("call00001", "tide", port="Oslo", days=2)
LOOP = [user("Tide?"), calling(OSLO), result("call00001", "low"), assistant("It is low."), user("Thanks")]
FOR_LLAMA_CPP = ("Kimi-K2-Instruct", "Kimi-K2-Thinking", "llama-cpp-deepseek-r1")
"""transformers cannot render these."""
GET_MORE = ("moonshotai-Kimi-K2", "deepseek-ai-DeepSeek-V3.1")
"""These get other ids, or the tools in a message."""
ENDS = ("<|im_end|>", "<|eot_id|>", "</s>", "<|call|>")


@needs_llama_cpp
@pytest.mark.parametrize("name", [name for name in REAL_TEMPLATES if name not in FOR_LLAMA_CPP + GET_MORE])
@pytest.mark.parametrize("length", [1, 3, 5])
def test_a_loop_gives_what_transformers_makes(name, length):
    text, as_sent = real_text(name), json.loads(json.dumps(LOOP))
    as_sent[1]["content"], as_sent[1]["tool_calls"][0]["function"]["arguments"] = None, '{"port":"Oslo","days":2}'
    ids, reply_format = text.chat.prompt(as_sent[:length], tools=TOOLS)
    assert text.decode(ids) == by_transformers(real_source(name), LOOP[:length], tools=TOOLS)
    assert reply_format.calls is SYNTAXES[REAL_TEMPLATES[name]]


@needs_llama_cpp
@pytest.mark.parametrize("name", REAL_TEMPLATES)
def test_two_calls_with_any_ids_lose_nothing(name):
    calls = call("toolu_01", "tide", port="Oslo"), call("toolu_02", "tide", port="Bergen")
    turn = calling(*calls, content="Looking.", reasoning_content="Musing.")
    messages = [system("Be brief"), user("Tide?"), turn, result("toolu_02", "flood"), result("toolu_01", "ebb")]
    messages.append(user("In metres"))
    prompt = (text := real_text(name)).decode(text.chat_prompt(messages, tools=[{"function": {"name": "tide"}}]))
    assert prompt.index("Be brief") < prompt.index("Oslo") < prompt.index("Bergen") < prompt.index("flood")
    assert prompt.index("Oslo") < prompt.index("ebb") < prompt.index("flood") < prompt.index("In metres")
    prompt = text.decode(text.chat_prompt(messages[:-1]))
    keepers = "Qwen3-0", "Qwen3.5", "Reasoning", "gpt-oss", "gemma", "GLM", "Thinking"
    assert prompt.count("Musing.") == any(part in name for part in keepers)


TEXTS = st.lists(st.sampled_from(["a", "é", " ", "\n", '"', "\\", "}", "7", "null", "</tool_call>", "[ARGS]"])).map(
    "".join
)
CALLS = st.one_of(
    st.fixed_dictionaries({"port": TEXTS}, optional={"days": st.integers(), "high": st.booleans()}).map(
        lambda arguments: call("call00001", "tide", **arguments)
    ),
    st.fixed_dictionaries({}, optional={"ports": st.lists(TEXTS), "scale": st.floats(-1e9, 1e9)}).map(
        lambda arguments: call("call00002", "tide_table", **arguments)
    ),
)


@needs_llama_cpp
@pytest.mark.parametrize("name", [name for name, family in REAL_TEMPLATES.items() if family not in TEMPLATES])
@settings(max_examples=25)
@given(st.lists(CALLS, min_size=1, max_size=3))
def test_what_a_template_writes_is_parsed_back(name, calls):
    source, reply_format = real_source(name), real_text(name).chat.prompt(LOOP[:1], tools=TOOLS).reply_format
    calls = calls[:1] if reply_format.calls.separator is None else calls
    turn = calling(*calls, reasoning_content="Hm.", thinking="Hm.")
    if "Reasoning" in name:
        turn["content"] = [{"type": "thinking", "thinking": "Hm."}]
    asked, answered = (by_transformers(source, chat, tools=TOOLS) for chat in (LOOP[:1], [LOOP[0], turn]))
    assert answered.startswith(asked)
    reply = answered[len(asked) : max(map(answered.rfind, ENDS))]
    reasoning, text, parsed = parse(reply_format, reply)
    assert (reasoning, text) == ("Hm." * ("Hm." in reply), "")
    assert named_arguments(parsed) == [(each["function"]["name"], each["function"]["arguments"]) for each in calls]


@needs_llama_cpp
@pytest.mark.parametrize(
    "name",
    [
        *("ByteDance-Seed-OSS", "unsloth-Apriel-1.5", "meetkai-functionary-medium-v3.1"),
        *("fireworks-ai-llama-3-firefunction-v2", "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "google-gemma-2-2b-it"),
    ],
)
def test_real_templates_of_other_families_refuse_tools(name):
    with pytest.raises(ValueError, match="tools need a chat template"):
        real_text(name).chat_prompt([user("q")], tools=TOOLS)
