"""The parser, on replies as each family writes them."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qdequant.models.text.reply_parser import ReplyParser
from tests.models.families import SYNTAXES, format_of, named_arguments, parse, tool, wide

OSLO, TABLE = ("tide", {"port": "Oslo"}), ("tide_table", {})
ANALYSIS, FINAL, NEXT = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>", "<|end|><|start|>assistant"


def in_json(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def in_xml(name, arguments):
    elements = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{elements}</function>\n</tool_call>"


def in_glm(name, arguments):
    elements = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in arguments.items())
    return f"<tool_call>{name}{elements}</tool_call>"


def in_gemma(name, members):
    """A backtick stands for the token that quotes a string."""
    return f"<|tool_call>call:{name}{{{members}}}<tool_call|>".replace("`", '<|"|>')


def in_section(family, *calls):
    call, separator = {
        "kimi": ("<|tool_call_begin|>functions.{}:12<|tool_call_argument_begin|>{}<|tool_call_end|>", ""),
        "r1": (wide("<|tool~call~begin|>function<|tool~sep|>{}\n```json\n{}\n```<|tool~call~end|>"), "\n"),
        "v3.1": (wide("<|tool~call~begin|>{}<|tool~sep|>{}<|tool~call~end|>"), ""),
    }[family]
    written = separator.join(call.format(name, json.dumps(arguments)) for name, arguments in calls)
    return SYNTAXES[family].opening + written + SYNTAXES[family].closing


SECTIONS = ("kimi", "r1", "v3.1")
THOUGHT = "<|channel>thought\nHm\n<channel|>"
ONE_CALL = {
    "json": in_json(*OSLO),
    "xml": in_xml(*OSLO),
    "llama": '{"name": "tide", "parameters": {"port": "Oslo"}}',
    "mistral": '[TOOL_CALLS]tide[ARGS]{"port": "Oslo"}',
    "gpt-oss": '<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"port": "Oslo"}',
    "gemma": in_gemma("tide", "port:`Oslo`"),
    "glm": in_glm(*OSLO),
    **{family: in_section(family, OSLO) for family in SECTIONS},
}

REPLIES = [
    *((family, reply, "", "", [OSLO]) for family, reply in ONE_CALL.items()),
    ("json", "  Yes, 1 < 2 [sic]\n", "", "  Yes, 1 < 2 [sic]\n", []),
    ("json", "<think>\nHm <a> </b\n</think>\n\n    code\n", "Hm <a> </b", "    code\n", []),
    ("json", "\n<think>\n\n</think>\n\nYes", "", "Yes", []),
    ("json", "<think>\nCut sh</thi", "Cut sh</thi", "", []),
    ("json", "Write <think> and </think>", "", "Write <think> and </think>", []),
    ("json", f"<think>{in_json(*TABLE)}</think>{in_json(*OSLO)}", in_json(*TABLE), "", [OSLO]),
    ("json", f"I look.\n{in_json(*OSLO)}\n{in_json(*TABLE)}\n", "", "I look.", [OSLO, TABLE]),
    ("json", f"Before.\n{in_json(*OSLO)}\nAfter.", "", "Before.\nAfter.", [OSLO]),
    ("json", '<tool_call>{"arguments":"{\\"port\\":\\"Oslo\\"}","name":"tide"}</tool_call>', "", "", [OSLO]),
    ("json", '<tool_call>{"name": "tide_table"}</tool_call>', "", "", [TABLE]),
    ("json", in_json("tide", {"port": '}</tool_call>\\"'}), "", "", [("tide", {"port": '}</tool_call>\\"'})]),
    ("json", f'<tool_call>{{"a": 1</tool_call>\n{in_json(*OSLO)}', "", '<tool_call>{"a": 1</tool_call>', [OSLO]),
    ("xml", f"<think>Hm</think>Look.\n\n{in_xml(*OSLO)}\n{in_xml(*TABLE)}", "Hm", "Look.", [OSLO, TABLE]),
    ("xml", f"<think>Hm\n{in_xml(*OSLO)}\n{in_xml(*TABLE)}\n", "Hm", "", [OSLO, TABLE]),
    ("xml", f"<think>{in_xml(*TABLE)} No.\n{in_xml(*OSLO)}", f"{in_xml(*TABLE)} No.", "", [OSLO]),
    ("xml", f"<think>{in_xml(*TABLE)}\n<", f"{in_xml(*TABLE)}\n<", "", []),
    ("xml", f"<think>{in_xml(*OSLO)[:-40]}</think>{in_xml(*OSLO)}", in_xml(*OSLO)[:-40], "", [OSLO]),
    ("xml", in_xml(*OSLO).removeprefix("<tool_call>\n"), "", "", [OSLO]),
    ("xml", "<tool_call><function=tide><parameter=port>Oslo</parameter></function></tool_call>", "", "", [OSLO]),
    ("llama", f"<|python_tag|>{ONE_CALL['llama']}", "", "", [OSLO]),
    ("llama", f'{ONE_CALL["llama"]}; {{"type": "function", "name": "tide_table"}}', "", "", [OSLO, TABLE]),
    (
        "mistral",
        "[THINK]Hm[/THINK]Look.[TOOL_CALLS]tide_table[ARGS]{}" + ONE_CALL["mistral"],
        "Hm",
        "Look.",
        [TABLE, OSLO],
    ),
    ("mistral", '[TOOL_CALLS]tide[CALL_ID]abc123XYZ[ARGS]{"port": "Oslo"}', "", "", [OSLO]),
    (
        "mistral",
        '[TOOL_CALLS] [{"name": "tide", "arguments": {"port": "Oslo"}}, {"name": "tide_table"}]',
        "",
        "",
        [OSLO, TABLE],
    ),
    ("gpt-oss", f"{ANALYSIS}Hm{NEXT}{FINAL}Yes <b>", "Hm", "Yes <b>", []),
    ("gpt-oss", f"{ANALYSIS}A{NEXT}{ANALYSIS}B{NEXT}<|channel|>final <|constrain|>json<|message|>1", "A\n\nB", "1", []),
    (
        "gpt-oss",
        f"{ANALYSIS}Hm{NEXT}<|channel|>commentary<|message|>Look.{NEXT}{ONE_CALL['gpt-oss']}",
        "Hm",
        "Look.",
        [OSLO],
    ),
    ("gpt-oss", f"<|channel|>commentary<|message|>First.{NEXT}{FINAL}Then.", "", "First.\n\nThen.", []),
    (
        "gpt-oss",
        f"{ANALYSIS}Hm{NEXT} to=functions.tide_table<|channel|>commentary json<|message|>{{}}",
        "Hm",
        "",
        [TABLE],
    ),
    (
        "gpt-oss",
        f"<|channel|>commentary{ANALYSIS}Hm{NEXT}<|channel|>commentary to=assistant{FINAL}Yes",
        "Hm",
        "Yes",
        [],
    ),
    ("gpt-oss", "<|channel|>analysis to=functions.tide_table code<|message|>{}<|call|>", "", "", [TABLE]),
    ("gpt-oss", "<|channel|>commentary to=functions.tide_table<|message|>{}", "", "", [TABLE]),
    ("gemma", f"{THOUGHT}Look.{ONE_CALL['gemma']}{in_gemma('tide_table', '')}", "Hm", "Look.", [OSLO, TABLE]),
    ("gemma", f"<|channel>thought\nHm{ONE_CALL['gemma']}", "Hm", "", [OSLO]),
    ("gemma", f"{THOUGHT}Yes{THOUGHT}<channel|>", "Hm\nHm", "Yes", []),
    ("gemma", "<|tool_call> call: tide { port : Q }\n<tool_call|>".replace("Q", '"Oslo"'), "", "", [OSLO]),
    ("glm", f"<think>Hm</think>Look.{in_glm(*OSLO)}{in_glm(*TABLE)}", "Hm", "Look.", [OSLO, TABLE]),
    ("glm", in_glm(*OSLO).replace("<arg", "\n<arg").replace("</tool", "\n</tool"), "", "", [OSLO]),
    (
        "glm",
        in_glm("tide", {"port": "\n7</arg_value>\n", "days": 7}),
        "",
        "",
        [("tide", {"port": "\n7</arg_value>\n", "days": 7})],
    ),
    *(
        (own, f"<think>Hm</think>Look.{in_section(own, OSLO, TABLE, OSLO)}", "Hm", "Look.", [OSLO, TABLE, OSLO])
        for own in SECTIONS
    ),
    *((own, ONE_CALL[own].removesuffix(SYNTAXES[own].closing), "", "", [OSLO]) for own in SECTIONS),
    ("kimi", f"<think>Hm{in_section('kimi', OSLO, TABLE)}", "Hm", "", [OSLO, TABLE]),
    ("kimi", ONE_CALL["kimi"].replace("|>", "|> ").replace("functions.", ""), "", "", [OSLO]),
]

NO_CALLS = [
    ("json", in_json("unknown", {})),
    ("json", in_json("tide", [1])),
    ("json", in_json(["tide"], {})),
    ("json", in_json("tide", {"days": float("nan")})),
    ("json", "<tool_call>{'name': 'tide'}</tool_call> and more"),
    ("json", '<tool_call>{"name": "tide", "arguments": {}, "why": "kept"}</tool_call>'),
    ("json", '<tool_call>{"name": "tide", "arguments": {"days": 1}, "arguments": {}}</tool_call>'),
    ("json", '<tool_call>{"name": "tide", "arguments": "{\\"port\\": \\"\\ud800\\"}"}</tool_call>'),
    ("json", '<tool_call>{"name": "tide", "arguments": {"a": ' + "[" * 20_000 + "]" * 20_000 + "}}</tool_call>"),
    ("xml", in_xml("tides", {})),
    ("xml", in_xml("tide", {"port": "a\n</parameter>\n<parameter=port>\nb"})),
    ("xml", "<tool_call>\n<function=tide>\n<parameter=port>\nQuoted: " + in_xml(*TABLE)),
    ("llama", '{"name": "Ada", "parameters": {}}'),
    ("llama", f"For example: {ONE_CALL['llama']}"),
    ("llama", '<|python_tag|>brave_search.call(query="tide")'),
    ("mistral", "[TOOL_CALLS][]"),
    ("mistral", '[TOOL_CALLS][{"name": "tide", "arguments": {}}, {"name": "unknown"}]'),
    ("mistral", "[TOOL_CALLS]tide[ARGS]{port: 1}"),
    ("gpt-oss", "<|channel|>commentary to=functions.tides <|constrain|>json<|message|>{}"),
    ("gpt-oss", "<|channel|>commentary to=functions.tides<|message|>{}"),
    ("gpt-oss", "<|channel|>analysis to=python code<|message|>print(1)"),
    *(
        ("gemma", in_gemma("tide", members))
        for members in ("a:b", "a:[1 2]", "a:[1}", "a", ":1", "a:1,", "a:NaN", "a:`b")
    ),
    ("gemma", in_gemma("tide", "a:" + "[" * 3000 + "]" * 2999)),
    ("gemma", in_gemma("tides", "")),
    ("glm", in_glm("tides", {})),
    ("glm", "<tool_call>tide<arg_key>port</arg_key>Oslo</arg_value></tool_call>"),
    *((family, in_section(family, ("unknown", {}))) for family in SECTIONS),
]


def parsed(reply_format, reply):
    """What a reply gives, which must be the same whole and a character at a time."""
    reasoning, text, calls = whole = parse(reply_format, [reply])
    assert parse(reply_format, reply) == whole
    return reasoning, text, named_arguments(calls)


@pytest.mark.parametrize(("family", "reply", "reasoning", "text", "calls"), REPLIES)
def test_a_reply_is_sorted(family, reply, reasoning, text, calls):
    assert parsed(format_of(family), reply) == (reasoning, text, calls)


@pytest.mark.parametrize(("family", "reply"), NO_CALLS, ids=range(len(NO_CALLS)))
def test_what_does_not_parse_is_text(family, reply):
    assert parsed(format_of(family), reply) == ("", reply, [])


@pytest.mark.parametrize("family", SYNTAXES)
def test_a_call_is_text_if_it_is_cut_off_anywhere_or_there_are_no_tools(family):
    for end in range(len(reply := ONE_CALL[family].removesuffix(SYNTAXES[family].closing))):
        assert parsed(format_of(family), reply[:end]) == ("", reply[:end], [])
    assert parsed(format_of(family, tools=None), reply) == ("", reply, [])


@pytest.mark.parametrize(
    ("place", "reply", "expected"),
    [
        ("is_in_reasoning", "Hm\n</think>\n\nYes", ("Hm", "Yes")),
        ("is_in_reasoning", "<think>Hm</think>Yes", ("Hm", "Yes")),
        ("is_in_reasoning", "Cut", ("Cut", "")),
        ("is_after_reasoning", "\n\nYes", ("", "Yes")),
        ("is_in_answer", " <think>", ("", " <think>")),
    ],
)
def test_a_reply_goes_on_where_the_prompt_left_it(place, reply, expected):
    assert parsed(format_of("json", **{place: True}), reply) == (*expected, [])


@pytest.mark.parametrize(
    ("family", "before", "reasoning"),
    [("json", "", ""), ("json", "<think>Hm</think>\n\n", "Hm"), ("gpt-oss", f"{ANALYSIS}Hm{NEXT}{FINAL}", "Hm")],
)
def test_an_answer_that_a_grammar_rules_is_given_exactly(family, before, reasoning):
    answer = f'\n "<|end|>{ONE_CALL[family]}" \n'
    assert parsed(format_of(family, has_fixed_answer=True), before + answer) == (reasoning, answer, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        *(({"type": "string"}, text, text) for text in ("007", "12", "true", '"a"', "{}", "", " a\n\n", "\n  b")),
        ({"type": "string"}, "a </parameter> b </function></tool_call>", "a </parameter> b </function></tool_call>"),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "1.5", 1.5),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "false", False),
        ({"type": "array"}, '["a", 1]', ["a", 1]),
        ({"type": "array"}, "['a b', {'c': True}, None]", ["a b", {"c": True}, None]),
        *(({"type": "object"}, text, text) for text in ("{1: 2}", "{'a': 1, 'a': 2}", "{'a'}", "{'a': b}", "[" * 999)),
        ({"type": ["string", "array"]}, "['a']", "['a']"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "12", 12),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"anyOf": [{"enum": ["None", "Some"]}, {"type": "null"}]}, "None", "None"),
        ({"const": 1}, "1", 1),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"$ref": "#/$defs/circle"}, "12", "12"),
        ({"$ref": "#/$defs/circle/anyOf/1"}, "12", "12"),
        ({"$ref": "#/%24defs/code"}, "12", "12"),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, "Oslo", "Oslo"),
    ],
)
def test_an_element_is_typed_by_its_schema(schema, text, value):
    definitions = {"code": {"type": "string"}, "circle": {"anyOf": [{"$ref": "#/$defs/circle"}, {"type": "string"}]}}
    tools = [tool("f", {"x": schema}, **{"$defs": definitions})]
    _, _, ((_, arguments),) = parsed(format_of("xml", tools), in_xml("f", {"x": text}))
    assert json.dumps(arguments) == json.dumps({"x": value})


@pytest.mark.parametrize("value", ["1e999", "0.10000000000000000001", "9" * 5000, r'["\ud800"]'], ids=range(4))
@pytest.mark.parametrize("family", ["json", "xml", "mistral", "gemma", "glm"])
def test_a_value_is_given_as_it_was_written(family, value):
    reply = (
        ONE_CALL[family].replace("port", "days").replace('<|"|>', "").replace('"Oslo"', "Oslo").replace("Oslo", value)
    )
    (call,) = parse(format_of(family), [reply])[2]
    assert call["function"]["arguments"] == f'{{"days": {value}}}'


@pytest.mark.parametrize(
    ("members", "arguments"),
    [
        ('a:`{"b":\\n,\n<tool_call|>`,c:``', {"a": '{"b":\\n,\n<tool_call|>', "c": ""}),
        (
            "a:[1,-2.5e3,true,None,null,[],{b:[`c`]}],d e:{}",
            {"a": [1, -2500, True, None, None, [], {"b": ["c"]}], "d e": {}},
        ),
        ("`a:b`:1,\"c,\":2,'d':3,true:4", {"a:b": 1, "c,": 2, "d": 3, "true": 4}),
    ],
)
def test_gemmas_arguments_become_json(members, arguments):
    assert parsed(format_of("gemma"), in_gemma("tide", members)) == ("", "", [("tide", arguments)])


def test_text_is_given_as_soon_as_it_cannot_be_a_marker():
    parser, pieces = (
        ReplyParser(format_of("json")),
        ["<thi", "nk>A", " b</", "think>C", " <tool", "box", in_json(*OSLO)],
    )
    given = [(reasoning, text, len(calls)) for reasoning, text, calls in map(parser.add, pieces)]
    assert given == [
        ("", "", 0),
        ("A", "", 0),
        (" b", "", 0),
        ("", "C", 0),
        ("", "", 0),
        ("", " <toolbox", 0),
        ("", "", 1),
    ]


def test_ids_differ_and_are_the_models_own_where_those_are_new():
    reply = "".join(f"[TOOL_CALLS]tide[CALL_ID]{own}[ARGS]{{}}" for own in ("abc123XYZ", "abc123XYZ", "earlier00", "1"))
    ids = [call["id"] for call in parse(format_of("mistral", used_ids={"earlier00"}), [reply])[2]]
    assert ids[0] == "abc123XYZ"
    assert len({*ids, "earlier00"}) == 5
    assert all(re.fullmatch("[A-Za-z0-9]{9}", own) for own in ids)


@st.composite
def jumbled_replies(draw):
    """Pieces of one family's replies in any order, and the text cut anew anywhere."""
    family = draw(st.sampled_from(sorted(SYNTAXES)))
    replies = [reply for own, reply, *_ in REPLIES if own == family]
    pieces = sorted({piece for reply in replies for piece in re.split(r"(?=[<\[{\s])|(?<=[>\]}])", reply)})
    reply = "".join(draw(st.lists(st.sampled_from(pieces) | st.sampled_from(replies) | st.just("§"), max_size=8)))
    cuts = sorted(draw(st.lists(st.integers(0, len(reply)), max_size=20)))
    fields = {name: draw(st.booleans()) for name in ("is_in_reasoning", "has_fixed_answer")}
    return format_of(family, **fields), [reply[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]


@settings(max_examples=400)
@given(jumbled_replies())
def test_streamed_equals_whole_and_no_text_is_lost(drawn):
    reply_format, pieces = drawn
    reasoning, text, calls = whole = parse(reply_format, [reply := "".join(pieces)])
    assert parse(reply_format, pieces) == whole
    assert (reasoning + text + str(named_arguments(calls))).count("§") == reply.count("§")
