"""Whatever a schema's masks let through must pass jsonschema, and what cannot be enforced is refused by name."""

import copy
import json
import pathlib
import socket

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.models.grammars import speaker

INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def count_valid_walks(schema, name, count):
    grammar = speaker(name).schema(schema)
    texts = [text for seed in range(count) if (text := speaker(name).walk(grammar, seed)) is not None]
    for text in texts:
        jsonschema.Draft202012Validator(schema).validate(json.loads(text))
    return len(texts)


TAGGED = {"$defs": {kind: closed(kind={"const": kind}, n=INTEGER) for kind in ("cat", "dog")}}
USUAL = {
    "anything": True,
    "object": {"type": "object"},
    "nested": closed(name=STRING, tags={"type": "array", "items": {"enum": ["é", None, 1.5, [{}]]}, "maxItems": 3}),
    "optional": {"type": "object", "properties": {"a": INTEGER, "": {"type": ["null", "boolean"]}}},
    "tree": closed(below={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    "tagged union": TAGGED | {"oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}]},
    "keywords as names": closed(**{"$ref": INTEGER, "$schema": {"const": {"$ref": "x", "uniqueItems": False}}}),
    "map": {"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER, "minProperties": 1},
    "int64": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    "old draft": {"$schema": "http://json-schema.org/draft-04/schema#", "const": 7},
    "tuple": {"type": "array", "prefixItems": [INTEGER, STRING], "items": False, "minItems": 2, "uniqueItems": False},
    "control character": {"const": "\x1b\x7f"},
}


@pytest.mark.parametrize("name", ["qwen2", "gemma"])
@pytest.mark.parametrize("schema", USUAL.values(), ids=USUAL)
def test_usual_schemas_give_valid_json(schema, name):
    before = copy.deepcopy(schema)
    assert count_valid_walks(schema, name, 8) >= 2
    assert schema == before


def _object(properties, count, others):
    required = {"required": list(properties)[:count]}
    return {"type": "object", "properties": properties, "additionalProperties": others} | required


def _some(kind, **keywords):
    return st.fixed_dictionaries({"type": st.just(kind)}, optional=keywords)


LOW, HIGH = st.integers(-120, 0), st.integers(7, 1300)
LEAVES = st.one_of(
    _some("integer", minimum=LOW, exclusiveMaximum=HIGH, multipleOf=st.integers(1, 5)),
    _some("number", minimum=LOW.map(lambda low: low / 8), maximum=HIGH.map(lambda high: high / 8)),
    _some(
        "string", minLength=st.integers(0, 2), maxLength=st.integers(3, 6), pattern=st.sampled_from(["^[a-c]+$", "é"])
    ),
    st.builds(dict, enum=st.lists(st.none() | st.integers(-9, 99) | st.text('a"\\\né/', max_size=3), min_size=1)),
)
SCHEMAS = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        _some("array", items=inner, minItems=st.integers(0, 2), maxItems=st.integers(2, 3)),
        st.builds(
            _object, st.dictionaries(st.text('ab"é', max_size=2), inner), st.integers(0, 2), st.booleans() | inner
        ),
        st.builds(dict, anyOf=st.lists(inner, min_size=1, max_size=3)),
    ),
    max_leaves=4,
)


def test_random_schemas_give_valid_json():
    counts = []

    @settings(max_examples=60)
    @given(SCHEMAS)
    def check(schema):
        counts.append(count_valid_walks(schema, "qwen2", 3))

    check()
    assert sum(counts) > len(counts)


@pytest.mark.parametrize("layout", [{}, {"separators": (",", ":")}, {"indent": 4}, {"indent": "\t"}], ids=str)
def test_the_usual_layouts_fit(layout):
    text = json.dumps({"name": 'é "a"\n', "tags": [[{}], 1.5]}, ensure_ascii=False, **layout)
    assert speaker().fits(speaker().schema(USUAL["nested"]), text)


@pytest.mark.parametrize("text", ["[  1]", "[\n\n1]", "[1,\n" + " " * 21 + "2]", "[ \n1]", " [1]", "[1]\n"], ids=repr)
def test_whitespace_is_bounded(text):
    grammar = speaker().schema({"type": "array"})
    assert speaker().fits(grammar, "".join(text.split()))
    assert not speaker().fits(grammar, text)


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"a": INTEGER}},
        {"patternProperties": {"^a": INTEGER}},
        {"$ref": "#/components/a~1b/0", "components": {"a/b": [{"properties": {"a": INTEGER}}]}},
    ],
    ids=str,
)
def test_an_escape_does_not_hide_a_key_from_its_schema(schema):
    grammar = speaker().schema(schema)
    assert speaker().fits(grammar, '{"a": 1, "b": "x"}')
    assert not speaker().fits(grammar, r'{"a": 1, "\u0061": "x"}')


@pytest.mark.parametrize("kind", [bytes, pydantic.SecretStr, pathlib.Path, pydantic.FilePath, pydantic.DirectoryPath])
def test_a_format_that_says_nothing_of_the_text_takes_any(kind):
    assert speaker().fits(speaker().schema(pydantic.TypeAdapter(kind).json_schema()), '"a b"')


@pytest.mark.parametrize("special", ["<|im_end|>", "<think>"])
def test_a_special_token_in_a_schema_stays_text(special):
    for grammar in speaker().schema({"const": special}), speaker().schema(STRING):
        assert speaker().fits(grammar, f'"{special}"')
        assert not speaker().fits(grammar, '"', [special], '"')


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        *(({key: {"minimum": 1}}, key) for key in ("not", "if", "contains", "propertyNames", "unevaluatedProperties")),
        ({"uniqueItems": True}, "uniqueItems"),
        (
            {"$schema": "http://json-schema.org/draft-07/schema#", "dependentRequired": {"a": ["b"]}},
            "dependentRequired",
        ),
        ({"oneOf": [INTEGER, {"minimum": 1}]}, "oneOf"),
        (STRING | {"format": "colour"}, "format: colour"),
        (STRING | {"pattern": "(?=a)"}, "look-around"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"enum": [[2**53 + 1]]}, "enum"),
        (INTEGER | {"minimum": 2**53 + 1}, "minimum"),
        ({"x-guidance": {"lenient": True}}, "x-guidance"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"type": "text"}, "text"),
        ({"const": float("nan")}, "finite"),
        ({"const": "\ud800"}, "surrogate"),
        (INTEGER | {"minimum": 2, "maximum": 1}, "Unsatisfiable"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_by_name(schema, named):
    for whole in schema, closed(inner=schema):
        with pytest.raises(ValueError, match=named):
            speaker().schema(whole)


@pytest.mark.parametrize("schema", [False, {"$ref": "#"}], ids=str)
def test_a_schema_that_nothing_fits_is_refused_at_the_call(schema):
    with pytest.raises(ValueError, match="schema cannot be used"):
        speaker().schema(schema)


@pytest.mark.parametrize("schema", ['{"type": "object"}', {"enum": {1, 2}}, {"properties": {1: {}}}], ids=str)
def test_what_is_not_json_data_is_refused(schema):
    with pytest.raises(TypeError, match="schema must"):
        speaker().schema(schema)


def test_no_ref_is_fetched(tmp_path):
    (path := tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for address in f"http://127.0.0.1:{server.getsockname()[1]}/schema.json", path.as_uri():
            with pytest.raises(ValueError, match="nothing is fetched"):
                speaker().schema(closed(a={"$ref": address}))
            with pytest.raises(ValueError, match="grammar cannot be used"):
                speaker().grammar(f"start: %json {json.dumps({'$ref': address})}")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
