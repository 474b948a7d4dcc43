"""Whole loops in Gemma 4, GLM, Kimi and DeepSeek, on their real templates and on small ones with the same quirks."""

import functools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qdequant.models.text import Text
from tests.models.families import (
    REAL_TEMPLATES,
    REASONING,
    SYNTAXES,
    TOOLS,
    family_vocabulary,
    named_arguments,
    parse,
    real_source,
    real_text,
    tool,
    typed,
    wide,
)
from tests.models.family_templates import TEMPLATES
from tests.models.test_chat_tools import CALLS, call, calling, result
from tests.models.test_reply_grammar import accepts, compiled
from tests.models.test_reply_parser import ONE_CALL, THOUGHT
from tests.models.test_text_chat import CONTENTS, TURNS, assistant, by_transformers, system, user, with_thinking
from tests.models.vocabularies import needs_llama_cpp

FAMILIES = {family: family for family in TEMPLATES} | REAL_TEMPLATES
ASK = [user("Tide?")]
REPLY_END = re.compile(r"<\|(tool_response|observation\||im_end\|)>|" + wide("<|end~of~sentence|>"))


def names(*families):
    return [
        pytest.param(name, marks=[] if name in TEMPLATES else needs_llama_cpp)
        for name, family in FAMILIES.items()
        if family in (families or TEMPLATES)
    ]


@functools.cache
def text_of(name):
    return Text(family_vocabulary(name), TEMPLATES[name]) if name in TEMPLATES else real_text(name)


def prompt(name, messages, **options):
    return text_of(name).decode(text_of(name).chat_prompt(messages, **options))


def reply_in(name, turn):
    """What the model would have written, as the next prompt has it."""
    results = [result(each["id"], "ebb") for each in turn["tool_calls"]]
    answered = prompt(name, [*ASK, turn, *results], tools=TOOLS, thinking=True).partition("Tide?")[2]
    header = re.search(r"model\n|<\|assistant\|>|assistant<\|im_middle\|>|" + wide("<|Assistant|>"), answered)
    return REPLY_END.split(answered[header.end() :])[0]


@pytest.mark.parametrize("name", names())
@settings(max_examples=15)
@given(st.lists(CALLS, min_size=1, max_size=3))
def test_a_reply_parses_and_is_written_again_as_it_was(name, calls):
    reply_format = text_of(name).chat.prompt(ASK, tools=TOOLS, thinking=True).reply_format
    assert reply_format.calls is SYNTAXES[FAMILIES[name]]
    reasoning, text, parsed = parse(reply_format, reply := reply_in(name, calling(*calls, reasoning_content="Hm.")))
    assert (reasoning, text) == ("Hm." * ("Hm." in reply), "")
    assert named_arguments(parsed) == [(each["function"]["name"], each["function"]["arguments"]) for each in calls]
    assert reply_in(name, calling(*parsed, reasoning_content=reasoning)) == reply


@pytest.mark.parametrize("name", names())
def test_a_required_call_may_be_what_the_template_writes(name):
    calls = call("a", "tide", port="Oslo", days=2, high=True), call("b", "tide_table", ports=["a", "b"], scale=0.5)
    options = {"tools": TOOLS, "tool_choice": "required", "thinking": True}
    family, reply_format = FAMILIES[name], text_of(name).chat.turn(ASK, options, lambda parts: None).reply_format
    reply = reply_in(name, calling(*calls, reasoning_content="Hm."))
    if reply_format.is_in_reasoning:
        reply = "Hm.</think>" + REASONING[family].before_answer + reply.rpartition("</think>")[2]
    assert accepts(family, compiled(family, reply_format), reply)


@pytest.mark.parametrize("name", names())
def test_a_remark_neither_loses_its_calls_nor_follows_their_results(name):
    written = prompt(name, [*ASK, calling(call("a", "tide", port="Oslo"), content="Looking."), result("a", "ebb")])
    assert written.find("Looking.") < written.index("Oslo") < written.index("ebb")
    assert "Looking." in written or FAMILIES[name] in ("r1", "v3.1")


@pytest.mark.parametrize("name", names())
def test_special_tokens_stay_text_in_every_part_of_a_loop(name):
    def specials(text):
        turn = calling(call("a", "tide", **{text: text}), content=text)
        tools = [tool("tide", {text: typed("string", description=text)})]
        ids = text_of(name).chat_prompt([system(text), user(text), turn, result("a", text)], tools=tools)
        return [tokens[token] for token in ids if tokens[token] in controls]

    tokens = (metadata := family_vocabulary(FAMILIES[name]))["tokenizer.ggml.tokens"]
    controls = [each for each, kind in zip(tokens, metadata["tokenizer.ggml.token_type"], strict=True) if kind != 1]
    controls = [each for each in controls if re.search(wide("[|]") + r"|\|", each) and each != "<|think|>"]
    assert specials("".join(controls)) == specials("a")


@pytest.mark.parametrize(
    ("name", "endings"),
    [
        ("gemma", ["thought\n<channel|>", "model\n", "thought\n<channel|>"]),
        ("glm", ["|><think>", "|><think>", "|></think>"]),
        ("kimi", ["<|im_middle|>", "<|im_middle|>", "<|im_middle|><think></think>"]),
        ("r1", ["><think>", "><think>", "><think>\n</think>\n\n"]),
        ("v3.1", [wide("|></think>"), "><think>", wide("|></think>")]),
        *(
            pytest.param(name, endings, marks=needs_llama_cpp)
            for name, endings in {
                "google-gemma-4-31B-it": ["thought\n<channel|>", "model\n", "thought\n<channel|>"],
                "GLM-4.7-Flash": ["|><think>", "|><think>", "|></think>"],
                "Kimi-K2-Instruct": ["<|im_middle|>"] * 3,
                "Kimi-K2-Thinking": ["<|im_middle|>", "<|im_middle|>", "<|im_middle|><think></think>"],
                "deepseek-ai-DeepSeek-V3.1": [wide("|><think></think>"), "><think>", wide("|><think></think>")],
            }.items()
        ),
    ],
)
def test_thinking_by_default_on_and_off(name, endings):
    for thinking, ending in zip([None, True, False], endings, strict=True):
        ids, reply_format = text_of(name).chat.prompt(TURNS, thinking=thinking)
        assert text_of(name).decode(ids).endswith(ending)
        assert reply_format.is_in_reasoning == ending.endswith("<think>")
        assert reply_format.is_after_reasoning == ending.rstrip().endswith(("</think>", "<channel|>"))
        assert reply_format.reasoning is REASONING[FAMILIES[name]] or name == "Kimi-K2-Instruct"


@pytest.mark.parametrize(
    ("thinking", "effort"), [("minimal", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")]
)
def test_an_effort_that_a_template_refuses_becomes_the_nearest_that_it_takes(thinking, effort):
    checked = "{{ raise_exception('no') if reasoning_effort and reasoning_effort not in ('low', 'medium', 'xhigh') }}"
    assert with_thinking(checked + CONTENTS + "{{ reasoning_effort }}", thinking, ASK) == "Tide?" + effort


@pytest.mark.parametrize("name", names("gemma"))
def test_gemmas_results_have_their_own_names_where_calls_have_no_ids(name):
    turn = calling({"function": {"name": "first"}}, {"function": {"name": "second"}})
    written = prompt(name, [*ASK, turn, *({"role": "tool", "content": text} for text in ("ebb", "flood"))])
    assert re.findall("first|second|ebb|flood", written) == ["first", "second", "first", "ebb", "second", "flood"]


@pytest.mark.parametrize("name", names("gemma"))
def test_gemma_sees_a_parameter_that_is_named_like_a_keyword(name):
    def shown(key):
        return prompt(
            name, ASK, tools=[tool("f", {key: {"type": "array", "items": {"properties": {key: typed("null")}}}})]
        )

    assert shown("description") == shown("depiction").replace("depiction", "description")


@pytest.mark.parametrize("name", names("gemma"))
def test_only_the_answer_of_a_reply_with_a_thought_goes_back(name):
    assert prompt(name, [*ASK, assistant(THOUGHT + "Low"), *ASK]) == prompt(name, [*ASK, assistant("Low"), *ASK])


@pytest.mark.parametrize("thinking", [True, False])
def test_gemma_4_without_a_template(thinking):
    text = Text(family_vocabulary("gemma"))
    start, end = ("<|turn>system\n<|think|>\n<turn|>\n", "") if thinking else ("", "<|channel>thought\n<channel|>")
    assert (
        text.decode(text.chat_prompt(ASK, thinking=thinking))
        == f"{start}<|turn>user\nTide?<turn|>\n<|turn>model\n{end}"
    )


@needs_llama_cpp
@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("chat", [TURNS, TURNS[1:]])
def test_gemma_4_without_a_template_gets_the_prompt_of_its_own(chat, thinking):
    text, source = Text(family_vocabulary("gemma")), real_source("google-gemma-4-31B-it")
    expected = by_transformers(source, chat, enable_thinking=thinking)
    assert "<s>" + text.decode(text.chat_prompt(chat, thinking=thinking)) == expected


TWO_ROUNDS = [*ASK, calling(call("x", "f"), call("y", "g")), result("y", "2"), result("x", "1")]
TWO_ROUNDS += [calling(call("x", "h")), result("x", "3")]


@pytest.mark.parametrize("name", names("kimi"))
def test_kimis_calls_and_results_have_ids_with_the_name_and_a_number(name):
    last = "h:0" if name == "moonshotai-Kimi-K2" else "h:2"
    assert re.findall(r"functions\.(\w:\d)", prompt(name, TWO_ROUNDS)) == ["f:0", "g:1", "f:0", "g:1", last, last]


def test_results_are_numbered_as_a_template_numbers_its_calls():
    text = Text(
        family_vocabulary("kimi"),
        TEMPLATES["kimi"].replace("c.id", "'functions.' ~ c.function.name ~ ':' ~ loop.index0"),
    )
    assert re.findall(r"h:\d", text.decode(text.chat_prompt(TWO_ROUNDS))) == ["h:0", "h:0"]


@pytest.mark.parametrize("name", ["r1", *names("v3.1")])
@pytest.mark.parametrize("start", ["", "Be brief"])
def test_deepseeks_tools_are_listed_in_the_system_message(name, start):
    written = prompt(name, [system(start)] * bool(start) + ASK, tools=TOOLS).removeprefix("<s>")
    listing, _, question = written.partition(wide("<|User|>"))
    assert listing.startswith(f"{start}\n\n## Tools\n")
    assert '### tide_table\nDescription: Does tide_table.\n\nParameters: {"type": "object", ' in listing
    example = (
        ONE_CALL[FAMILIES[name]].replace("tide", "tool_call_name").replace('{"port": "Oslo"}', "tool_call_arguments")
    )
    assert example in listing.replace("{additional_tool_calls}", "")
    assert question.startswith("Tide?")


def test_a_distilled_model_without_the_tokens_of_calls_refuses_tools():
    with pytest.raises(ValueError, match="tools need a chat template"):
        Text(family_vocabulary("json"), TEMPLATES["r1"]).chat_prompt(ASK, tools=TOOLS)
