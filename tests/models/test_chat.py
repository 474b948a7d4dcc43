"""`Model.chat` and its relatives, on a model whose replies are scripted."""

import itertools
import json
import pickle
import threading

import numpy as np
import pytest
from gguf import TokenType

from qdequant.errors import PromptTooLongError
from tests.models import bigram
from tests.models.families import TOOLS, named_arguments, tool
from tests.models.test_chat_tools import template
from tests.models.test_text_chat import user

# Each script is a chain of tokens that occur only once, and follows the prompt's last letter.
SCRIPTS = {
    "P": [
        "<think>",
        "Hm",
        "</th",
        "ink>\n\nLook.\n<tool",
        '_call>{"name": "tide", "arguments": {"port": "Oslo"}}</tool_call>',
        '\n<tool_call>{"name": "tide_',
        'table"}</tool_call>',
    ],
    "Q": ["Low", "▁tide"],
    "R": ["<think>Oh", '<tool_call>{"name": "tide_table"}</tool_call>', "\n\n"],
}
CHARACTERS = [*'PQRabcdefghijklmnopqrstuvwxyz:;=<>/_{}",', "▁", "\n", "1", "2"]
TEXTS = ["<s>", "</s>", *itertools.chain(*SCRIPTS.values()), *CHARACTERS]
TEXTS = [text.replace(" ", "▁") for text in TEXTS] + [f"<|unused{i}|>" for i in range(bigram.SIZE - len(TEXTS))]
TEMPLATE = (
    template(shown="{{ tools | join(',', 'function.name') }}", call="").replace(
        "{% for c in m.tool_calls if m.tool_calls %}",
        '{% for c in m.tool_calls if m.tool_calls %}<tool_call>{"name": "{{ c.function.name }}", "arguments": '
        "{{ c.function.arguments | tojson | lower }}}</tool_call>",
    )
    + "{# <think> #}{{ 'Q' if messages[-1].role == 'tool' else last | default('P') }}"
)
ASK = [user("tide")]
OSLO, TABLE = ("tide", {"port": "Oslo"}), ("tide_table", {})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    table = np.tile(-np.arange(bigram.SIZE) / 16, (bigram.SIZE, 1))
    for start, script in SCRIPTS.items():
        chain = [TEXTS.index(text.replace(" ", "▁")) for text in [start, *script, "</s>"]]
        table[chain[:-1], chain[1:]] = 8
    kinds = [TokenType.CONTROL] * 2 + [TokenType.USER_DEFINED] + [TokenType.NORMAL] * (bigram.SIZE - 3)
    keys = {"tokenizer.ggml.tokens": TEXTS, "tokenizer.ggml.token_type": list(map(int, kinds))}
    metadata = bigram.VOCABULARY | keys | {"tokenizer.chat_template": "{% broken %}"}
    path = tmp_path_factory.mktemp("chat") / "m.gguf"
    with bigram.open_bigram(path, metadata, table, capacity=1024, chat_template=TEMPLATE) as model:
        yield model


def test_a_whole_loop_streamed_and_whole(model):
    request = model.submit_chat(ASK, tools=TOOLS, seed=1, logprobs=0)
    deltas, reply = list(request), model.chat(ASK, tools=TOOLS, seed=1, logprobs=0)
    assert (reply.reasoning, reply.text, named_arguments(reply.tool_calls)) == ("Hm", "Look.", [OSLO, TABLE])
    assert (reply.finish_reason, len(reply.tokens), reply.reasoning_tokens) == ("tool_calls", 7, 4)
    assert reply.prompt_tokens == request.prompt_tokens == len(model.chat_prompt(ASK, tools=TOOLS))
    for name in "reasoning", "text", "tool_calls", "tokens":
        assert [item for delta in deltas for item in getattr(delta, name)] == list(getattr(reply, name))

    turn = {"role": "assistant", "content": None, "tool_calls": reply.tool_calls}
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "ebb"} for call in reply.tool_calls]
    answer = model.chat([*ASK, turn, *results], tools=TOOLS)
    assert (answer.reasoning, answer.text, answer.tool_calls, answer.finish_reason) == (None, "Low tide", [], "stop")


@pytest.mark.parametrize(
    ("options", "text", "calls", "reason"),
    [
        ({"max_tokens": 6}, 'Look.\n<tool_call>{"name": "tide_', [OSLO], "length"),
        ({"parallel_tool_calls": False}, "Look.", [OSLO], "tool_calls"),
        ({"stop": "Oslo"}, 'Look.\n<tool_call>{"name": "tide", "arguments": {"port": "', [], "stop"),
        ({"tool_choice": "none"}, "".join(SCRIPTS["P"]).partition("\n\n")[2], [], "stop"),
    ],
    ids=["cut off", "one call", "a stop text", "no call"],
)
def test_how_a_reply_ends(model, options, text, calls, reason):
    reply = model.chat(ASK, tools=TOOLS, **options)
    assert (reply.text, named_arguments(reply.tool_calls), reply.finish_reason) == (text, calls, reason)
    assert reply.stop_text == options.get("stop")
    assert (len(reply.tokens) == len(SCRIPTS["P"])) == ("tool_choice" in options)


@pytest.mark.parametrize(("options", "calls"), [({}, [TABLE]), ({"max_tokens": 2}, [])], ids=["stops", "is cut off"])
def test_a_call_in_open_reasoning_is_made_only_if_the_model_stops_there(model, options, calls):
    reply = model.chat(ASK, tools=TOOLS, chat_template_kwargs={"last": "R"}, **options)
    assert (named_arguments(reply.tool_calls), reply.text) == (calls, "")
    assert reply.reasoning == "".join(SCRIPTS["R"][: 1 if calls else 2]).removeprefix("<think>")


def test_choices_draw_as_the_prompts_of_one_call_and_have_their_own_ids(model):
    options = {"seed": 3, "temperature": 9, "max_tokens": 3, "stop": ()}
    drawn = [request.result().tokens for request in model.submit_chat_choices(ASK, 2, **options)]
    assert drawn == [each.tokens for each in model.complete([model.chat_prompt(ASK)] * 2, **options)]
    assert drawn[0] != drawn[1]
    requests = model.submit_chat_choices(ASK, 2, tools=TOOLS, seed=3)
    assert len({call["id"] for request in requests for call in request.result().tool_calls}) == 4


def test_a_schema_rules_the_answer_and_not_the_reasoning(model):
    reply = model.chat(ASK, schema={"enum": [12]}, logit_bias={TEXTS.index("<think>"): -100})
    assert (reply.text, reply.reasoning, reply.finish_reason) == ("12", None, "stop")
    assert model.chat(ASK, schema={"enum": [12]}, max_tokens=2).reasoning == "Hm"


def test_a_grammar_rules_each_plain_completion(model):
    assert [each.text for each in model.complete(["Q", "P"], grammar='root ::= "Low" | "ab"')] == ["Low", "Low"]
    assert json.loads(model.submit("Q", schema={"const": "a"}).result().text) == "a"
    with pytest.raises(ValueError, match="either a schema or a grammar"):
        model.submit("Q", schema={}, grammar='root ::= "a"')


def test_a_named_tool_is_called_by_a_model_that_would_answer(model):
    tools, choice = [*TOOLS, tool("f", {}, additionalProperties=False)], {"type": "function", "function": {"name": "f"}}
    options = {"chat_template_kwargs": {"last": "Q"}, "logit_bias": {TEXTS.index("<think>"): -100}}
    reply = model.chat(ASK, tools=tools, tool_choice=choice, **options)
    assert (reply.text, named_arguments(reply.tool_calls), reply.finish_reason) == ("", [("f", {})], "tool_calls")


def test_an_answer_goes_on_from_its_start(model):
    assert model.chat(ASK, answer_start="aQ").text == "Low tide"


def test_scoring_as_a_request_gives_the_likeliest_tokens_too(model):
    ids = [TEXTS.index(text) for text in ("Q", "a", "Q", "Low")]
    scored = model.submit_score(ids[:1], ids[1:], logprobs=1).result()
    assert (scored.tokens, scored.logprobs) == (ids[1:], model.score([(ids[:1], ids[1:])])[0].tolist())
    assert [list(top) for top in scored.top_logprobs] == [[ids[3]], [0], [ids[3]]]


def test_a_request_can_be_read_without_waiting(model):
    request, news, done = model.submit("Q"), threading.Event(), threading.Event()
    request.on_news(news.set)
    request.on_done(done.set)
    assert news.wait(60)
    assert done.wait(60)
    assert request.is_done
    assert "".join(delta.text for delta in request.take_deltas()) == "Low tide"
    assert request.take_deltas() == []


@pytest.mark.parametrize(("length", "found"), [(1024, "found 1025"), (10**7, "found about 10000000")])
def test_a_prompt_that_is_too_long_has_an_error_with_the_counts(model, length, found):
    with pytest.raises(PromptTooLongError, match=found) as raised:
        model.submit("a" * length)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.length, error.limit, error.context) == (int(found.split()[-1]), 1023, 1024)


def test_a_chat_that_is_far_too_long_is_not_encoded_whole(model):
    with pytest.raises(PromptTooLongError, match="found about"):
        model.chat([user("a" * 10**6)])


def test_encoding_without_special_tokens_and_a_tokens_bytes(model):
    assert model.encode("</s>") == [0, *model.encode("</s>", add_special=False)] == [0, 1]
    assert model.encode("</s>", add_special=False, parse_special=False) == list(map(TEXTS.index, "</s>"))
    assert model.token_bytes(TEXTS.index("▁tide")) == b" tide"


@pytest.mark.parametrize(("call", "option"), [("submit", "tools"), ("chat", "tool"), ("chat_prompt", "seed")])
def test_an_option_of_another_call_is_refused(model, call, option):
    with pytest.raises(TypeError, match=f"an option must be one of .* found '{option}'"):
        getattr(model, call)("a" if call == "submit" else ASK, **{option: None})


@pytest.mark.parametrize(
    ("source", "error", "cause"),
    [
        ("{% for %}", ValueError, "template is broken"),
        ("", ValueError, "an empty text"),
        (b"a", TypeError, "found bytes"),
    ],
)
def test_a_bad_template_is_refused_at_the_load(tmp_path, source, error, cause):
    with pytest.raises(error, match=cause):
        bigram.open_bigram(tmp_path / "m.gguf", chat_template=source)
