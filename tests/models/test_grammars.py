"""Vocabularies and stop tokens under a grammar, composed grammars, the limits, and constrained replies of a model."""

import json
import math
import os
import subprocess
import sys
import threading
from unittest import mock

import jsonschema
import llguidance
import numpy as np
import pytest
from gguf import TokenType

import qdequant
from qdequant.models.text.grammars import matching, trial
from tests.models import bigram
from tests.models.grammars import END, Speaker, speaker
from tests.models.test_schemas import INTEGER, closed
from tests.models.vocabularies import LLAMA_CPP_MODELS, needs_llama_cpp, vocabulary, with_tokens
from tests.support import ROOT

ANY_TEXT = "start: /(?s:.+)/"


def begins_a_text(data):
    return any(_is_utf8(data + tail) for first in (b"\x80", b"\xa0") for tail in (b"", first, first * 2, first * 3))


def _is_utf8(data):
    return data.decode(errors="ignore").encode() == data


def check_free_text(own, specials):
    """Text may begin with exactly the tokens that spell the beginning of some UTF-8."""
    spelled = enumerate(own.tokenizer.spell(range(len(own.texts)), may_be_whole=False))
    expected = [token for token, data in spelled if data and begins_a_text(data) and own.texts[token] not in specials]
    assert own.allowed_after(own.grammar(ANY_TEXT), [], stop=()) == expected


@pytest.mark.parametrize(("name", "padding"), [("qwen2", 0), ("qwen2", 77), ("gemma", 1)])
def test_text_has_no_special_unused_or_padding_token(name, padding):
    own = Speaker(vocabulary(name), padding)
    check_free_text(own, {*own.tokenizer.specials.ids} - {"<b>>"})


def test_a_vocabulary_of_html_tags_keeps_them_as_text():
    metadata = with_tokens(vocabulary("gemma"), ["<table>"], TokenType.USER_DEFINED)
    own = Speaker(metadata | {"tokenizer.chat_template": "{{ '<think>' }}"})
    check_free_text(own, {*own.tokenizer.specials.controls, "<think>"})


@pytest.mark.parametrize("size", [63, 64, 65])
def test_a_mask_has_whole_words_for_the_models_logits(size):
    own = Speaker(vocabulary("qwen2"), size - len(vocabulary("qwen2")["tokenizer.ggml.tokens"]))
    assert len(own.grammar(ANY_TEXT).constraint({END, 1000}).mask_after([])) == 4 * math.ceil(size / 32)


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama-bpe", "llama-spm", "qwen2"])
def test_real_vocabularies(name):
    own = Speaker(qdequant.open(LLAMA_CPP_MODELS / f"ggml-vocab-{name}.gguf").metadata, padding=100)
    check_free_text(own, own.tokenizer.specials.ids)


def test_stop_tokens_come_exactly_where_the_grammar_may_end():
    own = speaker()
    grammar, (a, b), other_end = own.grammar('start: "a" "b"?'), own.ids("a", "b"), own.texts.index("<|im_end|>")
    assert END not in own.allowed_after(grammar, [])
    assert own.allowed_after(grammar, [a], stop={END, other_end}) == [END, other_end, b]
    assert own.allowed_after(grammar, [a], stop=()) == [b]
    assert own.allowed_after(grammar, [a, b], stop=()) is None
    assert own.allowed_after(own.grammar('start: "a"'), [], stop={a}) == []  # the reply would lack it


def test_a_grammar_may_name_a_stop_token_only_as_its_last():
    own = speaker()
    assert own.allowed_after(own.grammar('start: "a" </s>'), own.ids("a")) == [END]
    assert END not in own.allowed_after(own.grammar('start: <[*]> "a"'), [])


def test_reasoning_is_free_up_to_its_marker_however_that_is_spelled():
    own, builder = speaker(), speaker().grammars.builder()
    answer = builder.rule(f"{builder.schema(INTEGER)} | {builder.grammar('root ::= [xy]')}")
    grammar = builder.compile(f"{builder.until('</think>')} /\\n{{1,4}}/? {answer}")
    for marker in "</think>", ["</think>"]:
        assert own.fits(grammar, "a </thin {\n", marker, "\n\n12")
        assert own.fits(grammar, marker, "x")
        assert not own.fits(grammar, marker, "a", marker, "12")
        assert not own.fits(grammar, marker, "\n" * 5, "12")
    assert not own.fits(grammar, "12")


def test_a_marker_has_special_tokens_and_a_text_has_none():
    own, builder, text = speaker(), speaker().grammars.builder(), '"\\\x7f\n<think>é'
    grammar = builder.compile(f"{builder.marker(text)} {builder.text(text)}")
    special = text[:4], ["<think>"], "é"
    assert [own.fits(grammar, *parts) for parts in [(*special, text), (text, text), special * 2]] == [
        True,
        False,
        False,
    ]


def test_an_error_names_the_part_that_has_it():
    builder = speaker().grammars.builder()
    parts = [builder.schema(schema, f"tool {i}") for i, schema in enumerate([{}, {"not": {}}, {}])]
    with pytest.raises(ValueError, match=r"^tool 1 cannot be used.*not"):
        builder.compile(" | ".join(parts))


def test_a_grammar_that_grows_too_complex_raises_without_quoting_the_reply(monkeypatch):
    monkeypatch.setitem(matching.PARSER_LIMITS, "max_items_in_row", 30)
    with pytest.raises(ValueError, match="the grammar cannot go on") as caught:
        speaker().fits(speaker().grammar('start: "secret" a\na: a a | "1"'), "secret" + "1" * 100)
    assert "secret" not in str(caught.value)


def test_the_token_after_a_slow_mask_is_taken_by_the_call_that_lets_go_of_the_gil(monkeypatch):
    monkeypatch.setattr(matching, "_QUICK_SECONDS", -1)
    grammar = speaker().schema(closed(a=INTEGER))
    with mock.patch.object(llguidance, "LLExecutor", wraps=llguidance.LLExecutor) as executor:
        assert speaker().fits(grammar, '{"a": 1}')
    assert executor.call_count == len(speaker().ids('{"a": 1}'))


def test_masks_that_are_made_together_are_those_that_are_made_alone():
    own = speaker()
    grammar, replies = own.schema(closed(a=INTEGER)), [own.ids(text) for text in ("{", '{"a":1', '{"a":1}', "[")]
    constraints = [grammar.constraint({END}) for _ in replies]
    *masks, error = constraints[0].parallel_fill(list(zip(constraints, replies, [()] * 4, strict=True)))
    assert masks == [grammar.constraint({END}).masks_after(reply, (), 0) for reply in replies[:3]]
    assert isinstance(error, ValueError)
    assert own.grammar(ANY_TEXT).constraint({END}).parallel_fill is None


def test_threads_share_one_vocabulary():
    grammars, found = Speaker(vocabulary("qwen2")).grammars, []
    threads = [threading.Thread(target=lambda: found.append(grammars.prepare())) for _ in range(4)]
    for act in threading.Thread.start, threading.Thread.join:
        list(map(act, threads))
    assert found == found[:1] * 4


def nested(levels, copies):
    schema = {}
    for _ in range(levels):
        schema = {"anyOf": [schema] * copies}
    return schema


def test_input_past_a_limit_is_refused_before_any_compiling(monkeypatch):
    monkeypatch.setattr(trial, "ask_a_worker", None)
    cycle, builder = {}, speaker().grammars.builder()
    cycle["items"] = cycle
    for schema, limit in [(nested(10_000, 1), "64 levels"), (cycle, "64 levels"), (nested(30, 2), "1,048,576 char")]:
        with pytest.raises(ValueError, match=f"at most {limit}"):
            builder.schema(schema)
    with pytest.raises(ValueError, match="at most 1,048,576 characters, found 1,048,577"):
        builder.grammar(" " * (2**20 + 1))
    builder.schema({"title": "a" * 600_000})
    with pytest.raises(ValueError, match="schemas and grammars must have at most 1,048,576"):
        builder.schema({"title": "a" * 600_000})


def test_the_deepest_schema_that_we_take_compiles():
    assert speaker().fits(speaker().schema(nested(31, 1)), "1")


def doubling(levels):
    """A short schema that llguidance unfolds to twice the size with each level."""
    below = [{"type": "object", "$ref": f"#/$defs/{level + 1}"} for level in range(levels)]
    definitions = {str(level): {"properties": {"a": each, "b": each}} for level, each in enumerate(below)}
    return {"$defs": definitions | {str(levels): {}}, "$ref": "#/$defs/0"}


def test_time_is_bounded(monkeypatch):
    monkeypatch.setattr(trial, "MOST_SECONDS", 0.001)
    with pytest.raises(ValueError, match=r"schema is too complex: it takes more than 0\.001 s"):
        speaker().schema(doubling(40))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux bounds a process's memory")
def test_what_would_end_the_process_is_refused_under_a_cap_on_memory():
    script = f"""
import resource
from qdequant.models.text.grammars import trial
from tests.models.grammars import speaker
trial.MOST_SECONDS = 60
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
chain = "start: r0\\n" + "".join(f'r{{i}}: "a" r{{i + 1}}\\n' for i in range(30_000)) + 'r30000: "b"'
for compile, given in (speaker().schema, {doubling(40)}), (speaker().grammar, chain):
    try:
        compile(given)
    except ValueError as error:
        print(str(error).split(":")[0])
print(speaker().fits(speaker().schema({{}}), "1"), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss < 2**19)
"""
    one_thread = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}  # or many cores would pass the cap
    environment = os.environ | one_thread
    found = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment, text=True)
    assert found.splitlines() == ["schema is too complex", "grammar is too complex", "True True"]


JSON_TEXTS = [*bigram.TEXTS[:-14], *'{}[]:,"-', '":', '","', '"}', "0", "1", "2"]
SCHEMA = closed(a={"type": "string", "maxLength": 2}, b={"type": "array", "items": {"enum": [1, -2]}, "maxItems": 2})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    metadata = bigram.VOCABULARY | {"tokenizer.ggml.tokens": JSON_TEXTS}
    with bigram.open_bigram(tmp_path_factory.mktemp("grammars") / "model.gguf", metadata, capacity=1024) as model:
        yield model


def test_a_random_models_replies_fit_and_have_its_own_logprobs(model):
    options = {"temperature": 1, "seed": 0, "repeat_penalty": 1.5, "logprobs": 1, "max_tokens": 60}
    free = model.submit("A", max_tokens=6)
    replies = model.complete(list("abcdef"), schema=SCHEMA, stop=(), **options)
    assert free.result().text == "BCABCA"
    assert len({reply.text for reply in replies}) > 3
    for prompt, reply in zip(bigram.ids("abcdef"), replies, strict=True):
        assert reply.finish_reason == "stop"
        jsonschema.validate(json.loads(reply.text), SCHEMA)
        expected = bigram.log_softmax(bigram.TABLE[[prompt, *reply.tokens[:-1]]])
        np.testing.assert_allclose(reply.logprobs, expected[range(len(expected)), reply.tokens], atol=2e-3)
        assert [next(iter(top)) for top in reply.top_logprobs] == expected.argmax(axis=1).tolist()


def test_a_grammar_that_allows_the_same_tokens_as_bans_gives_the_same_draws(model):
    bans = {token: -math.inf for token in range(bigram.SIZE) if token not in bigram.ids("cdefg")}
    options = {"temperature": 1.5, "top_k": 3, "seed": 5, "max_tokens": 6, "stop": ()}
    requests = model.submit("a", grammar="root ::= [c-g]+", **options), model.submit("a", logit_bias=bans, **options)
    assert requests[0].result().tokens == requests[1].result().tokens


def test_bans_that_leave_no_token_end_only_their_request(model):
    banned = model.submit("a", grammar='root ::= "xy"', logit_bias={bigram.ids("y")[0]: -math.inf})
    complete = model.submit("a", grammar='root ::= "xy"', logit_bias=dict.fromkeys(model.stop_tokens, -math.inf))
    with pytest.raises(ValueError, match="no token is left for place 1 of the reply"):
        banned.result()
    assert (complete.result().text, complete.result().finish_reason) == ("xy", "stop")
