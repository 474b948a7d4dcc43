"""GBNF against Python's regular expressions and JSON parser."""

import itertools
import json
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.models.grammars import speaker
from tests.models.vocabularies import LLAMA_CPP_MODELS, needs_llama_cpp

# Each is a pair of a GBNF expression and the same in Python's syntax.
ATOMS = st.sampled_from(
    [
        *[('"a"', "a"), ('"a-"', "a-"), ('""', ""), (r'"\u00e9"', "é"), (r'"\n"', "\n"), (r'"\x2d"', "-"), (".", ".")],
        *[("[a-é]", "[a-é]"), ("[a-]", "[a-]"), (r"[^\n]", "[^\n]"), (r"[a&&\-\]]", r"[a&\-\]]"), ("any-a", "a+")],
    ]
)
REPEATS = st.sampled_from(["*", "+", "?", "{2}", "{1,}", "{0, 2}"])
EXPRESSIONS = st.recursive(
    ATOMS,
    lambda inner: st.one_of(
        st.builds(lambda a, b: (f"{a[0]} {b[0]}", a[1] + b[1]), inner, inner),
        st.builds(lambda a, b: (f"( # a remark\n{a[0]} |\n{b[0]})", f"(?:{a[1]}|{b[1]})"), inner, inner),
        st.builds(lambda a, times: (f"({a[0]}){times}", f"(?:{a[1]}){times.replace(' ', '')}"), inner, REPEATS),
    ),
    max_leaves=5,
)
TEXTS = ["".join(text) for size in range(4) for text in itertools.product("aé-\n", repeat=size)]


@settings(max_examples=40)
@given(EXPRESSIONS)
@example(('any-a "a"', "a+a"))
def test_a_grammar_without_recursion_takes_exactly_its_texts(pair):
    grammar = speaker().grammar(f'# start: x\nroot ::= {pair[0]}\nany-a ::= "a"+\nany_a ::= "b"')
    expected = [text for text in TEXTS if re.fullmatch(pair[1], text, re.DOTALL)]
    assert texts_of(grammar) == expected


def texts_of(grammar):
    """Those among TEXTS. One matcher does for all, since compiling takes most of the time."""
    matcher, ids = grammar.new_matcher(), [[*speaker().ids(text), grammar.vocabulary.end] for text in TEXTS]
    return [text for text, own in zip(TEXTS, ids, strict=True) if matcher.validate_tokens(own) == len(own)]


@settings(max_examples=60)
@given(EXPRESSIONS, EXPRESSIONS, EXPRESSIONS, EXPRESSIONS)
@example(('"é"', "é"), ('"é"', "é"), ('("a" | "aa-")', "a|aa-"), ('""', ""))
def test_a_grammar_with_recursion_takes_exactly_its_texts(first, other, repeated, last):
    """Its recursion takes no character of TEXTS, but cuts it into lexemes."""
    rules = f"root ::= head ({repeated[0]} cut)* tail\nhead ::= {first[0]} cut | {other[0]}\ntail ::= cut {last[0]}"
    grammar = speaker().grammar(f'{rules}\ncut ::= ("(" cut ")")?\nany-a ::= "a"+')
    regex = f"(?:{first[1]}|{other[1]})(?:{repeated[1]})*{last[1]}"
    assert texts_of(grammar) == [text for text in TEXTS if re.fullmatch(regex, text, re.DOTALL)]


@pytest.mark.parametrize(("follower", "has_long_lexemes"), [('"1"', True), ('"s"', False)])
def test_characters_are_lexemes_only_where_longer_ones_would_overrun(follower, has_long_lexemes):
    grammar = speaker().grammar(f'root ::= [a-z]+ ("(" root ")")? {follower}')
    assert ("RULE" in grammar._source) == has_long_lexemes
    assert speaker().fits(grammar, f"cat(dog{follower[1]}){follower[1]}")


def test_recursion():
    grammar = speaker().grammar('root ::= ("(" root ")" | word "s")*\nword ::= [a-z]+')
    texts = ["", "()", "(cats)(())ss", "(()", "(cat)", "())"]
    assert [speaker().fits(grammar, text) for text in texts] == [True] * 3 + [False] * 3


def test_tokens_by_name_by_id_and_negated():
    grammar = speaker().grammar(f"root ::= <think> !</think>* <[{speaker().texts.index('</think>')}]> [0-9]")
    assert speaker().fits(grammar, ["<think>"], "a </think> b", ["[INST]"], ["</think>"], "1")
    assert not speaker().fits(grammar, ["<think>"], ["</think>"], ["</think>"], "1")
    assert not speaker().fits(grammar, "<think>", ["</think>"], "1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('start ::= "a"', "must define the rule 'root'"),
        ("root ::= other", "must define the rule 'other'"),
        ('root ::= "a"\nb ::= ("b"', r"line 2 .* must have '\)', found 'its end'"),
        ('root ::= "a")', "must have a rule"),
        ('root ::= "a', "must have a text"),
        (r'root ::= "\q"', r"known escape in place of \\q"),
        ("root ::= <absent>", "a special token of the model"),
        ("root ::= [z-a]", "grammar cannot be used"),
        ("root ::= " + "(" * 10_000, "at most 24 levels"),
    ],
    ids=lambda text: text[:30],
)
def test_errors_say_what_is_wrong(text, message):
    with pytest.raises(ValueError, match=message):
        speaker().grammar(text)


def test_the_deepest_nesting_that_we_take_compiles():
    assert speaker().fits(speaker().grammar("root ::= " + '("a" ' * 24 + "root?" + ")" * 24), "a" * 48)


@needs_llama_cpp
def test_the_grammars_of_llama_cpp_have_no_dead_ends():
    paths = sorted((LLAMA_CPP_MODELS.parent / "grammars").glob("*.gbnf"))
    grammars = {path.stem: speaker().grammar(path.read_text(encoding="utf-8")) for path in paths}
    texts = {name: [speaker().walk(grammar, seed) for seed in range(20)] for name, grammar in grammars.items()}
    assert {type(json.loads(text)) for text in texts["json"] if text} == {dict}
    assert "RULE" in grammars["json"]._source
    assert speaker().fits(grammars["json"], json.dumps({"a": [1.5e-7, "é\n", {}, None], "b": True}, indent=2))
    assert speaker().fits(grammars["arithmetic"], "(a1 +22) *b= 3\nx=y\n")
    assert speaker().fits(grammars["c"], "int f(int x){int y = x+1;while(y<3){y = f(y);}return y;}")
