"""The grammars of replies: whatever they let through parses and fits, and they let a family's own replies through."""

import functools
import json
import random

import jsonschema
import numpy as np
import pytest

from qdequant.models.text import Text
from qdequant.models.text.reply_grammar import reply_grammar
from tests.models.families import SYNTAXES, family_vocabulary, format_of, named_arguments, parse, tool
from tests.models.test_reply_parser import (
    ANALYSIS,
    FINAL,
    NEXT,
    ONE_CALL,
    OSLO,
    SECTIONS,
    in_gemma,
    in_glm,
    in_json,
    in_section,
    in_xml,
)

END = 1
SHORT = {"type": "string", "maxLength": 4}
TOOLS = [
    tool(
        "tide",
        {
            "port": SHORT | {"pattern": "^[A-Z/]"},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
            "unit": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
            "level": {"type": ["string", "boolean"], "pattern": "^x{2}$"},
            "near": {"type": "array", "items": {"$ref": "#/properties/unit"}, "maxItems": 2},
        },
        ["port"],
        additionalProperties=False,
        **{"$defs": {"unit": {"enum": ["m", "<|im_end|>", "7"]}}},
    ),
    {"type": "function", "function": {"name": "tide_table"}},
]
STRICT = [{"function": TOOLS[0]["function"] | {"strict": True}}, TOOLS[1]]
ANSWER = {"type": "object", "properties": {"a": SHORT}, "required": ["a"], "additionalProperties": False}
REPEATED = {
    "properties": {str(key): {"$ref": "#/$defs/many"} for key in range(5000)},
    "$defs": {"many": {"enum": list(map(str, range(5000)))}},
}
REASONING = {
    "json": "<think>\nHm {\n</think>\n\n",
    "mistral": "[THINK]Hm {[/THINK]",
    "gpt-oss": f"{ANALYSIS}Hm {{{NEXT}",
}
REASONING |= {
    "xml": REASONING["json"],
    "llama": "",
    "r1": REASONING["json"],
    "gemma": "<|channel>thought\nHm {<channel|>",
}
REASONING |= dict.fromkeys(["glm", "kimi", "v3.1"], "<think>Hm {</think>")


@functools.cache
def text_and_grammars(family):
    text = Text(metadata := family_vocabulary(family))
    return text, text.grammars(len(metadata["tokenizer.ggml.tokens"]))


def compiled(family, reply_format, schema=None, grammar=None):
    return reply_grammar(text_and_grammars(family)[1], reply_format, schema, grammar)


def allowed(mask):
    return [END] if mask is None else np.flatnonzero(np.unpackbits(np.array(mask), bitorder="little")).tolist()


def accepts(family, grammar, reply):
    constraint, last = grammar.constraint({END}), []
    for token in [*(text_and_grammars(family)[0].encode(reply) if isinstance(reply, str) else reply), END]:
        if token not in allowed(constraint.mask_after(last)):
            return False
        last = [token]
    return True


def random_replies(family, grammar, start, count=12):
    """Replies that go on from `start` by any token that is allowed."""
    text, rng = text_and_grammars(family)[0], random.Random(0)
    for _ in range(count):
        constraint, tokens = grammar.constraint({END}), text.encode(start)
        mask = constraint.mask_after(tokens)
        while (token := rng.choice(allowed(mask))) != END:
            tokens.append(token)
            assert len(tokens) < 2000, "the grammar does not bound the reply"
            mask = constraint.mask_after([token])
        yield text.decode(tokens)


def check_calls(calls):
    for name, arguments in named_arguments(calls):
        jsonschema.validate(arguments, TOOLS[0]["function"]["parameters"] if name == "tide" else {"const": {}})


@pytest.mark.parametrize("family", SYNTAXES)
def test_any_reply_with_a_required_call_parses_and_fits(family):
    reply_format, names = format_of(family, TOOLS, needs_call=True), set()
    for reply in random_replies(family, compiled(family, reply_format), REASONING[family], count=30):
        reasoning, text, calls = parse(reply_format, [reply])
        assert (reasoning, text, bool(calls)) == ("Hm {" * (family != "llama"), "", True), reply
        check_calls(calls)
        names |= {name for name, _ in named_arguments(calls)}
    assert names == {"tide", "tide_table"}


@pytest.mark.parametrize("family", SYNTAXES)
def test_a_schema_beside_tools_gives_calls_or_an_answer_that_fits(family):
    reply_format = format_of(family, STRICT[:1], has_fixed_answer=True, has_one_call=True)
    grammar, header = compiled(family, reply_format, ANSWER), FINAL * (family == "gpt-oss")
    assert accepts(family, grammar, ONE_CALL[family])
    assert accepts(family, grammar, header + '{"a": "b"}')
    assert accepts(family, grammar, header + '{\n  "a": "b"\n}')
    for reply in random_replies(family, grammar, REASONING[family]):
        _, text, calls = parse(reply_format, [reply])
        assert bool(text) != bool(calls), reply
        check_calls(calls)
        if text:
            jsonschema.validate(json.loads(text), ANSWER)


@pytest.mark.parametrize("family", SYNTAXES)
def test_a_required_call_comes_with_reasoning_or_without_and_never_as_text(family):
    grammar, call = compiled(family, format_of(family, TOOLS, needs_call=True)), ONE_CALL[family]
    assert accepts(family, grammar, call)
    assert accepts(family, grammar, REASONING[family] + call)
    for wrong in (
        "",
        "Yes",
        REASONING[family],
        call + "Yes",
        call.replace("Oslo", "oslo"),
        call.replace("Oslo", "Oslos"),
    ):
        assert not accepts(family, grammar, wrong), wrong


@pytest.mark.parametrize("family", ["json", "xml", "mistral", "gemma", "glm", *SECTIONS])
@pytest.mark.parametrize("has_one_call", [False, True])
def test_several_calls(family, has_one_call):
    grammar = compiled(family, format_of(family, TOOLS, needs_call=True, has_one_call=has_one_call))
    separator = "\n" * (family in ("json", "xml"))
    calls = in_section(family, OSLO, OSLO) if family in SECTIONS else separator.join([ONE_CALL[family]] * 2)
    assert accepts(family, grammar, calls) != has_one_call


@pytest.mark.parametrize("family", SYNTAXES)
def test_a_strict_tool_rules_its_calls_and_leaves_the_answer_free(family):
    grammar, call = compiled(family, format_of(family, STRICT)), ONE_CALL[family]
    assert accepts(family, grammar, REASONING[family] + FINAL * (family == "gpt-oss") + "Yes, {a} < [b]")
    assert accepts(family, grammar, REASONING[family] + "Look.\n" * (family not in ("llama", "gpt-oss")) + call)
    assert not accepts(family, grammar, call.replace("Oslo", "oslo"))
    assert accepts(family, grammar, call.replace("tide", "tide_table"))  # which is not strict
    assert compiled(family, format_of(family, TOOLS)) is None


@pytest.mark.parametrize("family", SECTIONS)
def test_a_strict_tool_rules_a_call_that_is_spelled_out_without_its_opening(family):
    grammar, text = compiled(family, format_of(family, STRICT)), text_and_grammars(family)[0]
    for port in "Oslo", "oslo":
        reply = in_section(family, ("tide", {"port": port})).removeprefix(SYNTAXES[family].opening)
        marker, bracket, rest = reply.removesuffix(SYNTAXES[family].closing).partition(">")
        tokens = text.encode(marker + bracket, parse_special=False) + text.encode(rest)
        assert accepts(family, grammar, tokens) == (port == "Oslo")


def test_a_form_that_the_grammar_takes_for_text_is_no_call_of_a_strict_tool():
    reply_format, slip = format_of("xml", STRICT), in_xml("tide", {"port": "oslo"}).removeprefix("<tool_call>\n")
    assert parse(reply_format, [slip]) == ("", slip, [])


@pytest.mark.parametrize("known", ["", "{# <think> #}"])
def test_a_schema_allows_reasoning_only_if_the_template_knows_of_it(known):
    chat = Text(family_vocabulary("json"), "{{ messages[0].content }}" + known).chat
    _, reply_format = chat.turn([{"role": "user", "content": "q"}], {"schema": True}, lambda parts: None)
    assert accepts("json", compiled("json", reply_format, True), REASONING["json"] + "1") == bool(known)


@pytest.mark.parametrize(
    ("place", "right", "wrong"),
    [("is_in_reasoning", "Hm</think>\n\nyes", "yes"), ("is_after_reasoning", "yes", "<think>Hm</think>\n\nyes")],
)
def test_a_grammar_goes_on_where_the_prompt_left_the_reply(place, right, wrong):
    grammar = compiled("json", format_of("json", None, **{place: True}), grammar='root ::= "yes" | "no"')
    assert accepts("json", grammar, right)
    assert not accepts("json", grammar, wrong)


@pytest.mark.parametrize(("family", "written"), [("json", in_json), ("xml", in_xml), ("glm", in_glm)])
def test_a_free_string_may_hold_anything(family, written):
    tools = [tool("write", {"text": {"type": ["string", "null"]}, "count": {"type": "integer"}}, ["text", "more"])]
    grammar = compiled(family, format_of(family, tools, needs_call=True))
    arguments = {"text": '\n<i>"a"</parameter>\\\n', "count": 3, "more": "a"}
    assert accepts(family, grammar, written("write", arguments))
    assert not accepts(family, grammar, written("write", arguments | {"count": "three"}))
    assert not accepts(family, grammar, written("write", {"text": "a"}))


def with_one_element(schema, family="xml"):
    reply_format = format_of(family, [tool("f", {"x": schema}, ["x"])], needs_call=True, has_one_call=True)
    return reply_format, compiled(family, reply_format)


DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
TREE = {"type": "object", "properties": {"next": {"$ref": "#/properties/x"}}}


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({}, ['`a"\n`', "-1.5", "null", "[true,{a b:[`c`],d:{}}]"], ["a", "[1,]", "{:1}"]),
        (SHORT | {"minLength": 1}, ["`a`", "`abcd`"], ["``", "`abcde`", '"a"']),
        ({"type": "string", "enum": ["a", "ab", 1, '<|"|>']}, ["`a`", "`ab`"], ["1", "`b`"]),
        ({"enum": [1, 10, None, [2]]}, ["1", "10", "null", "[2]"], ["2"]),
        ({"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 3}, ["[1,2]", "[1,2,3]"], ["[1]", "[1,2,3,4]"]),
        ({"type": "array", "items": SHORT, "maxItems": 1}, ["[]", "[`a`]"], ["[`a`,`b`]", "[1]"]),
        (
            {"type": "object", "properties": {"C": DIGIT, "b": DIGIT, "a": DIGIT, "d": False}, "required": ["b"]},
            ["{b:1}", "{a:1,b:2}", "{b:1,C:2}"],
            ["{}", "{a:1}", "{a:1,C:1}", "{,b:1}", "{b:1,}", "{b:1,d:1}", "{b:10}"],
        ),
        ({"type": "object", "properties": {"a:b": DIGIT, "c": DIGIT}}, ["{}", "{`a:b`:1,c:2}", "{c:2}"], ["{a:b:1}"]),
        ({"type": "object", "additionalProperties": DIGIT}, ["{}", "{a:1,b:2}"], ["{a:`b`}"]),
        (TREE, ["{next:{next:{}}}"], ["{next:1}"]),
        ({"anyOf": [SHORT, DIGIT, {"type": "null"}]}, ["`a`", "1", "null"], ["true", "10"]),
        ({"anyOf": [DIGIT, {"type": "number", "minimum": 20}]}, ["1", "20.5"], ["10"]),
        ({"type": "string", "format": "date"}, ['"2024-02-29"'], ['"today"', "`today`"]),
        ({"allOf": [SHORT, {"minLength": 2}]}, ['"ab"'], ['"a"', "`a`"]),
    ],
)
def test_gemmas_values_fit_their_schema_in_its_notation_or_else_as_json(schema, right, wrong):
    reply_format, grammar = with_one_element(schema, "gemma")
    assert [value for value in right + wrong if accepts("gemma", grammar, in_gemma("f", f"x:{value}"))] == right
    for value in right:
        ((_, arguments),) = named_arguments(parse(reply_format, in_gemma("f", f"x:{value}"))[2])
        jsonschema.validate(arguments, reply_format.tools["f"]["function"]["parameters"])


@pytest.mark.parametrize("text", ["", "a</parameter>\n<parameter=y>\nb", "a\n</parameter></function>"])
def test_the_parser_reads_an_element_as_its_grammar_did(text):
    (reply_format, grammar), reply = with_one_element({"type": "string"}), in_xml("f", {"x": text})
    assert accepts("xml", grammar, reply)
    assert named_arguments(parse(reply_format, reply)[2]) == [("f", {"x": text})]


@pytest.mark.parametrize("most", [300, 100_000])
def test_an_element_may_have_a_large_greatest_length(most):
    _, grammar = with_one_element({"type": "string", "maxLength": most})
    assert accepts("xml", grammar, in_xml("f", {"x": "a <i>\nc"}))
    assert accepts("xml", grammar, in_xml("f", {"x": "a" * 301})) == (most > 300)


@pytest.mark.parametrize(
    ("family", "parameters", "cause"),
    [
        ("json", {"properties": {"a": {"not": {}}}}, "the parameters of the tool 'f' cannot be used"),
        ("xml", {"properties": {"a": {"type": "array", "uniqueItems": True}}}, "the tool 'f' .*uniqueItems"),
        ("xml", {"properties": {"a": {"type": "string", "not": {"const": "a"}}}}, "the tool 'f' .*keyword not"),
        ("xml", {"properties": {"a": {"allOf": [{"type": "string"}, {"maxLength": 1}]}}}, "the tool 'f' .*allOf"),
        ("xml", {"dependentRequired": {"a": ["b"]}}, "the tool 'f' .*dependentRequired"),
        ("xml", REPEATED, "the tool 'f' must have at most 1,048,576 characters written out"),
        ("xml", {"anyOf": [{"required": ["a"]}]}, "the tool 'f' must be one object"),
        ("gemma", {"properties": {"a": {"type": "array", "uniqueItems": True}}}, "the tool 'f' .*uniqueItems"),
        ("gemma", {"properties": {"a": {"$ref": "#/nowhere"}}}, "the tool 'f' cannot be used"),
        ("gemma", {"properties": {"a": {"enum": "b"}}}, "the tool 'f' cannot be used"),
        ("gemma", {"properties": {"a": {"type": "text"}}}, "the tool 'f' cannot be used"),
        ("gemma", {"properties": {"a": False}, "required": ["a"]}, "the tool 'f' cannot be used"),
        ("xml", {"properties": {"a": {"pattern": "\\"}}}, "a pattern in the parameters of the tool 'f'"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_its_tools_name(family, parameters, cause):
    with pytest.raises(ValueError, match=cause):
        compiled(family, format_of(family, [{"function": {"name": "f", "parameters": parameters}}], needs_call=True))
