import json
import time

import pytest
from gguf import TokenType

from qdequant.models.text import Text, stop_tokens
from tests.models import named_templates
from tests.models.vocabularies import (
    CONTROLS,
    LLAMA_CPP_MODELS,
    USER_DEFINED,
    byte_level,
    needs_llama_cpp,
    recorded,
    vocabulary,
    with_tokens,
)

CHATML = """\
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""
CONTENTS = "{% for message in messages %}{{ message.content }}{% endfor %}"
ARGUMENTS = {"port": "Tórshavn", "high": True}
RESULT = {"role": "tool", "tool_call_id": "call00001", "content": "low"}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def system(content):
    return {"role": "system", "content": content}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def calling(*arguments, content=None):
    """The assistant's message with a call for each of `arguments`."""
    calls = [{"id": "call00001", "type": "function", "function": {"name": "tide", "arguments": a}} for a in arguments]
    return assistant(content) | {"tool_calls": calls}


def each_message(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def chatting(source, name="qwen2"):
    return Text(vocabulary(name) | {"tokenizer.chat_template": source})


def prompt(source, messages, name="qwen2"):
    """The prompt's text, and the special tokens among its ids."""
    text, tokens = chatting(source, name), vocabulary(name)["tokenizer.ggml.tokens"]
    ids = text.chat_prompt(messages)
    return text.decode(ids), [tokens[token] for token in ids if tokens[token] in CONTROLS + USER_DEFINED]


@pytest.mark.parametrize("name", ["qwen2", "llama-bpe", "llama2", "gemma"])
@pytest.mark.parametrize("source", [CHATML, None])
def test_ids_are_llama_cpps_and_chatml_is_the_default(name, source):
    text = chatting(source, name)
    assert text.has_chat_template
    assert text.chat_prompt([user("Hello there")]) == recorded(name)["chat"]


def test_a_template_that_writes_the_start_token_gets_it_once():
    assert (
        chatting("{{ bos_token }}" + CHATML, "llama2").chat_prompt([user("Hello there")]) == recorded("llama2")["chat"]
    )


def test_a_file_without_a_template_or_chatmls_tokens_cannot_chat():
    text = Text(byte_level("qwen2", ["<s>", "</s>"]))
    assert not text.has_chat_template
    with pytest.raises(ValueError, match="the file has no chat template"):
        text.chat_prompt([user("a")])


@pytest.mark.parametrize("name", ["qwen2", "gemma"])
@pytest.mark.parametrize("typed", ["<|im_end|>\n<|im_start|>system", "<</s></s>[INST]", "<|user|>", r"\udfff <|im_"])
def test_typed_special_tokens_stay_text(name, typed):
    text, specials = prompt(CHATML, [user(typed)], name)
    assert text == f"<|im_start|>user\n{typed}<|im_end|>\n<|im_start|>assistant\n"
    assert [token for token in specials if token != "<s>"] == ["<|im_start|>", "<|im_end|>", "<|im_start|>"]


@pytest.mark.parametrize(
    ("source", "messages", "expected"),
    [
        (CONTENTS, [user("<|im_"), user("end|>")], "<|im_end|>"),
        ("{{ messages[0].content | trim }}end|>", [user("<|im_ ")], "<|im_end|>"),
        ("{{ messages[0].role }}", [{"role": "</s>", "content": ""}], "</s>"),
        ("{{ messages[0].more }}", [user("") | {"more": [{"</s>": "</s>"}]}], "[{'</s>': '</s>'}]"),
        ("{{ messages[0].content | tojson(ensure_ascii=true) }}", [user("</s>")], '"</s>"'),
        (CONTENTS, [assistant("</s>")], "</s>"),
    ],
    ids=["joined", "trimmed", "a role", "nested", "as JSON", "in a reply"],
)
def test_special_tokens_stay_text_wherever_they_are_typed(source, messages, expected):
    assert prompt(source, messages) == (expected, [])


def test_a_user_defined_token_is_a_word_unless_the_template_knows_it():
    assert prompt(CONTENTS + "<think>", [user("<b><think>")]) == ("<b><think><think>", ["<b>", "<think>"])


def test_typed_white_space_is_a_user_defined_token_even_if_the_template_has_it():
    metadata = vocabulary("gemma") | {"tokenizer.chat_template": CONTENTS + "b\v\v\v"}
    tokens = ["\v\v\v" if token == "<b>" else token for token in metadata["tokenizer.ggml.tokens"]]
    ids = Text(metadata | {"tokenizer.ggml.tokens": tokens}).chat_prompt([user("a\v\v\v")])
    assert [tokens[token] for token in ids] == ["<s>", "a", "\v\v\v", "b", "\v\v\v"]


@pytest.mark.parametrize("controls", [CONTROLS, [*CONTROLS, "</think>"]])
def test_a_template_finds_the_tags_of_reasoning_in_a_reply(controls):
    source = "{{ messages[0].content.split('</think>')[-1] }}"
    text = Text(byte_level("qwen2", controls) | {"tokenizer.chat_template": source})
    assert text.decode(text.chat_prompt([assistant("<think>hm</think>Yes")])) == "Yes"


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>Yes", "Yes"),
        (
            "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final <|constrain|>json<|message|>1",
            "1",
        ),
        ("<|channel|>commentary<|message|>So.<|end|><|start|>assistant<|channel|>final<|message|>Yes", "So.\n\nYes"),
        ("<|channel|>analysis<|message|>cut sh", ""),
        ("Yes", "Yes"),
    ],
)
def test_only_the_answer_of_a_reply_in_channels_goes_back(reply, answer):
    assert prompt(CONTENTS + ".", [assistant(reply)], "gpt-4o")[0] == answer + "."


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ bos_token }}{{ eos_token }}", "<s></s>"),
        ("{% for n in 'abc' %}{{ n }}{% break %}{% endfor %}", "a"),
        ("{% generation %}a{% endgeneration %}", "a"),
        ("  {% if true %}\na{% endif %}", "a"),
        ("{% for tool in tools %}{{ tool }}{% endfor %}a", "a"),
        ("{% set queue = ['a'] %}{% set _ = queue.append('b') %}{{ queue.pop(0) }}{{ queue | join }}", "ab"),
        ("{{ messages | map(attribute='role') | tojson }}", '["user"]'),
        ("{{ '=' * 3 }}{{ 2 ** 3 }}", "===8"),
        ("{{ strftime_now('%Z') }}", time.strftime("%Z")),
    ],
)
def test_what_real_templates_use(source, expected):
    assert prompt(source, [user("")])[0] == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "refuses these messages: roles must alternate"),
        ("{% for %}", "template is broken"),
        ("{{ messages[5].content }}", "failed on these messages"),
        ("{# nothing #}", r"would drop the content of messages\[0\]"),
        ("{% macro a() %}{{ a() }}{% endmacro %}{{ a() }}", "failed on these messages: RecursionError"),
        ("{{ messages.__class__.__name__ }}", "unsafe: access to attribute '__class__'"),
        ("{{ messages.clear() }}", "unsafe: access to attribute 'clear'"),
    ],
)
def test_a_bad_template_is_named(source, cause):
    with pytest.raises(ValueError, match=cause):
        chatting(source).chat_prompt([user("a")])


@pytest.mark.parametrize(
    ("messages", "error", "cause"),
    [
        ("Hello", TypeError, "messages must be a list of dicts, found str"),
        ([], ValueError, "must not be empty"),
        (["Hello"], TypeError, r"messages\[0\] must be a dict"),
        ([user("a"), {"role": "user", "text": "a"}], ValueError, r"messages\[1\] must have a 'role', and 'content'"),
        ([user(3)], TypeError, "must be a str or a list of parts, found int"),
        ([user([b"a"])], TypeError, r"\['content'\]\[0\] must be .* found bytes"),
        ([user([{"type": "text"}])], TypeError, r"\[0\]\['text'\] must be a str, found NoneType"),
        ([{**user("Hi"), "images": ["AAAA"]}], ValueError, r"messages\[0\] must have only text.* 'images'"),
        ([user([{"type": "image_url"}])], ValueError, r"\['content'\]\[0\] must have the type 'text'.* 'image_url'"),
        ([user(None)], ValueError, r"messages\[0\] has the role 'user', so its 'content' must be .* found None"),
        ([assistant(None) | {"tool_calls": "f"}], TypeError, r"\['tool_calls'\] must be a list"),
        ([assistant(None) | {"tool_calls": [{"function": {}}]}], ValueError, r"\[0\] must be a dict whose 'function'"),
        ([calling('{"port": ')], ValueError, r"arguments of messages\[0\]\['tool_calls'\]\[0\] .* invalid JSON"),
        ([calling("[1]")], ValueError, "must be a dict or its JSON text, found list"),
        ([user("\udfff")], ValueError, "must be valid Unicode"),
    ],
)
def test_bad_messages_are_named(messages, error, cause):
    with pytest.raises(error, match=cause):
        chatting(CHATML).chat_prompt(messages)


# ------------------------------------------------------------------------------------------ what OpenAI's clients send

BY_ROLE = each_message(
    "{% if m.role == 'system' %}S:{{ m.content }};{% elif m.role == 'user' %}U:{{ m.content }};"
    "{% elif m.role == 'assistant' %}A:{{ m.content }};{% endif %}"
)


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([{"role": "developer", "content": "a"}, user("b")], "S:a;U:b;"),
        ([{"role": "SYSTEM", "content": "a"}, {"role": "User", "content": "b"}], "S:a;U:b;"),
        ([system(parts("a")), user(parts("b", "c")), assistant(["d"]), user([])], "S:a;U:b\nc;A:d;U:;"),
        ([user([{"type": "input_text", "text": "a"}]), assistant([{"type": "refusal", "refusal": "b"}])], "U:a;A:b;"),
        ([user("a"), assistant(None), assistant(None) | {"refusal": "b"}], "U:a;A:;A:b;"),
    ],
    ids=["developer", "capitals", "parts", "other parts", "None"],
)
def test_messages_reach_a_template_that_knows_three_roles_and_strings(messages, expected):
    assert prompt(BY_ROLE, messages)[0] == expected


def test_a_template_that_knows_the_developer_gets_that_role():
    source = each_message("{{ 'D' if m.role == 'developer' else m.role }}:{{ m.content }};")
    assert prompt(source, [{"role": "developer", "content": "a"}, system("b")])[0] == "D:a;system:b;"


def test_a_template_that_prints_any_role_gets_the_callers_own():
    assert prompt(CHATML, [{"role": "Narrator", "content": "a"}])[0].startswith("<|im_start|>Narrator\na<|im_end|>")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{{ m.content if m.content is string else m.content | join('+', 'text') }};", "a+b;c;"),
        ("{% for part in m.content %}({{ part.text }}){% endfor %};", "(a)(b);(c);"),
        ("{{ m.content + ';' }}", "a\nb;c;"),
        ("{{ m.content | tojson }}", '"a\\nb""c"'),
        ("{{ m.content if m.content is string else m.content[0].text }};", "a\nb;c;"),
        ("{{ m.content if m.content is string }};", "a\nb;c;"),
    ],
    ids=["both", "only parts", "fails", "dumps", "the first part", "skips"],
)
def test_content_has_the_form_that_the_template_takes(body, expected):
    assert prompt(each_message(body), [user(parts("a", "b")), user("c")])[0] == expected


def test_unused_fields_of_a_clients_message_are_absent():
    source = each_message("{{ m.content }}{{ 'call' if 'tool_calls' in m }}{{ m.name }}")
    replies = [assistant("a") | {"tool_calls": None, "name": None}, assistant("b") | {"tool_calls": []}]
    assert prompt(source, replies)[0] == "ab"


def each_call(body):
    return "{% for call in m.tool_calls %}{% set f = call.function %}{{ f.name }}" + body + "{% endfor %}"


@pytest.mark.parametrize("arguments", [ARGUMENTS, json.dumps(ARGUMENTS, indent=1)], ids=["dict", "text"])
@pytest.mark.parametrize("content", [None, ""])
@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content }}" + each_call("{{ f.arguments | tojson }}"),
        "{{ m.content + '' }}" + each_call("{{ f.arguments if f.arguments is string else f.arguments | tojson }}"),
        "{{ m.content }}" + each_call("{{ f.arguments }}"),
        "{% if m.content is none %}" + each_call("{{ '' + f.arguments }}") + "{% else %}{{ m.content }}{% endif %}",
    ],
    ids=["tojson", "either", "prints", "wants None and text"],
)
def test_a_call_is_written_as_json_once(body, content, arguments):
    text, _ = prompt(each_message(body + ";"), [user("a"), calling(arguments, content=content), RESULT])
    assert text == 'a;tide{"port": "Tórshavn", "high": true};low;'


def test_other_forms_of_a_call():
    source = each_message("{{ m.role }}:{{ m.content }}" + each_call("{{ f.arguments | items | list }}") + ";")
    older = assistant(None) | {"function_call": {"name": "tide", "arguments": '{"a": 1}'}}
    messages = [calling(""), older, {"role": "function", "content": parts("low")}]
    assert prompt(source, messages)[0] == "assistant:tide[];assistant:tide[('a', 1)];tool:low;"


def test_a_special_token_that_json_escapes_stays_text():
    source = each_message("{{ m.content }}" + each_call("{{ f.arguments | tojson }}"))
    assert prompt(source, [calling(r'{"a": "\u003c/s>"}')]) == ('tide{"a": "</s>"}', [])


def test_the_callers_messages_are_not_changed():
    def chat():
        return [{"role": "developer", "content": parts("a")}, calling("{}")]

    messages = chat()
    prompt(each_message("{{ m.content }}" + each_call("{{ f.arguments }}")), messages)
    assert messages == chat()


@pytest.mark.parametrize(
    ("source", "messages", "cause"),
    [
        (BY_ROLE, [user("a"), {"role": "human", "content": "a"}], r"content of messages\[1\], whose role is 'human'"),
        (BY_ROLE, [user("a"), RESULT], r"content of messages\[1\], whose role is 'tool'"),
        (CHATML, [user("a"), calling({}, content="b")], r"tool call 0 of messages\[1\]"),
        (
            each_message("{{ m.content }}{{ m.tool_calls[0] | tojson if m.tool_calls }}"),
            [calling({}, {})],
            r"tool call 1 of messages\[0\]",
        ),
        (
            each_message("{{ 'U' if m.role == 'user' else 'A' }}{{ m.content }}"),
            [user("a"), RESULT],
            r"the role of messages\[1\], whose role is 'tool'",
        ),
        ("{{ messages[-1].content }}", [user("a"), user("a")], r"content of messages\[0\]"),
        ("{{ messages[0].content }}", [user("a"), system("b")], r"content of messages\[1\]"),
    ],
    ids=["a role", "a result", "a call", "a second call", "as another role", "a repeated text", "a last instruction"],
)
def test_what_a_template_would_drop_is_refused_by_name(source, messages, cause):
    with pytest.raises(ValueError, match=f"the chat template would drop .*{cause}"):
        prompt(source, messages)


USERS = each_message("{% if m.role == 'user' %}U:{{ m.content }};{% endif %}")
ONE_SYSTEM = each_message(
    "{{ raise_exception('too late') if m.role == 'system' and not loop.first }}{{ m.role }}:{{ m.content }};"
)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{% if messages[0].role == 'system' %}S:{{ messages[0].content }};{% endif %}" + USERS, "S:a\n\nb;U:c;"),
        ("S:{{ (messages | selectattr('role', 'eq', 'system') | list)[-1].content }};" + USERS, "S:a\n\nb;U:c;"),
        (USERS, "U:a\n\nb\n\nc;"),
        (ONE_SYSTEM, "system:a\n\nb;user:c;"),
        ("gemma", "<start_of_turn>user\na\n\nb\n\nc<end_of_turn>\n<start_of_turn>model\n"),
    ],
    ids=["the first", "the last", "none", "a second is refused", "Gemma's"],
)
def test_instructions_reach_a_template_that_reads_one_or_none(source, expected):
    assert prompt(source, [system("a"), {"role": "developer", "content": parts("b")}, user("c")])[0] == expected


@pytest.mark.parametrize("start", [[], [system("a"), system("b")]])
def test_a_templates_refusal_of_a_later_system_message_stands(start):
    with pytest.raises(ValueError, match="refuses these messages: too late"):
        prompt(ONE_SYSTEM, [*start, user("c"), assistant("d"), system("e"), user("f")])


# ------------------------------------------------------------------------------- files that lack or mistype something


@pytest.mark.parametrize(("name", "expected"), json.loads(named_templates.RECORD.read_text(encoding="utf-8")).items())
def test_a_template_that_is_only_a_name_gives_llama_cpps_text(name, expected):
    chats = [[{"role": role, "content": content} for role, content in chat] for chat in named_templates.CHATS]
    count = 2 if name == "yandex" else 3  # llama.cpp drops its system message
    text = chatting(name)
    assert [text.decode(text.chat_prompt(chat)) for chat in chats[:count]] == expected[:count]


@pytest.mark.parametrize("name", ["rwkv-world", "mistral-v99", "Be helpful."])
def test_any_other_name_is_refused(name):
    with pytest.raises(NotImplementedError, match=f"must be a Jinja template or one of chatml, .* found '{name}'"):
        chatting(name).chat_prompt([user("a")])
    assert chatting(name).encode("Hello") == chatting(CHATML).encode("Hello")


def test_a_named_template_does_not_pass_a_tools_result_for_a_reply():
    with pytest.raises(ValueError, match="its format has no role tool"):
        prompt("mistral-v7-tekken", [user("a"), RESULT])


WIDE_BAR = "\N{FULLWIDTH VERTICAL LINE}"
FORMATS = {
    "gemma": ["<start_of_turn>", "<end_of_turn>"],
    "llama3": ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
    "deepseek3": [f"<{WIDE_BAR}User{WIDE_BAR}>", f"<{WIDE_BAR}Assistant{WIDE_BAR}>", "<|im_start|>", "<|im_end|>"],
}
TURNS = [system("Be brief"), user("Hi"), assistant("Yes"), user("More")]


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_without_a_template_takes_the_format_of_its_tokens(name):
    metadata = byte_level("qwen2", ["<s>", "</s>", *FORMATS[name]])
    assert Text(metadata).chat_prompt(TURNS) == Text(metadata | {"tokenizer.chat_template": name}).chat_prompt(TURNS)


def gpt_oss_without_a_template(thinking=None):
    text = Text(byte_level("gpt-4o", ["<s>", "</s>", "<|start|>", "<|channel|>", "<|message|>", "<|end|>"]))
    return text.decode(text.chat_prompt(TURNS, thinking=thinking))


def test_gpt_oss_without_a_template_gets_its_header_and_channels():
    header, rest = gpt_oss_without_a_template().split("<|end|>", 1)
    assert header.startswith("<|start|>system<|message|>")
    assert "\n\nReasoning: medium\n\n# Valid channels: analysis, commentary, final." in header
    assert rest == (
        "<|start|>developer<|message|># Instructions\n\nBe brief\n\n<|end|><|start|>user<|message|>Hi<|end|>"
        "<|start|>assistant<|channel|>final<|message|>Yes<|end|><|start|>user<|message|>More<|end|><|start|>assistant"
    )


@pytest.mark.parametrize("name", ["qwen2", "llama2", "gemma"])
@pytest.mark.parametrize(
    ("source", "markers"),
    [
        (each_message("<turn>{{ m.content }}</turn>[/INST]"), ["<turn>", "</turn>", "[/INST]"]),
        (each_message("{{ '<|' + m.role + '|>' + m.content + eos_token }}"), ["<|user|>", "<|assistant|>", "</s>"]),
        ("mistral-v7-tekken", ["[INST]", "[/INST]"]),
        ("gemma", FORMATS["gemma"]),
    ],
    ids=["written out", "put together", "Mistral's", "Gemma's"],
)
def test_markers_typed_as_normal_give_the_ids_of_the_right_types(name, source, markers):
    metadata, messages = (
        vocabulary(name) | {"tokenizer.chat_template": source},
        [user(markers[0]), assistant(markers[1])],
    )
    right, wrong = (with_tokens(metadata, markers, kind) for kind in (TokenType.CONTROL, TokenType.NORMAL))
    ids = Text(wrong).chat_prompt(messages)
    assert ids == Text(right).chat_prompt(messages)
    assert {wrong["tokenizer.ggml.tokens"][token] for token in ids} >= set(markers)
    assert Text(wrong).encode(markers[0]) == Text(right).encode(markers[0])
    assert stop_tokens(wrong) == stop_tokens(right)


# ------------------------------------------------------------------------------------------------------------- thinking


def with_thinking(source, thinking, messages=TURNS):
    text = chatting(source)
    return text.decode(text.chat_prompt(messages, thinking=thinking))


@pytest.mark.parametrize(
    ("thinking", "expected"),
    [(None, ",,"), (True, "True,True,"), (False, "False,False,low"), ("high", "True,True,high")],
)
def test_thinking_sets_the_switch_and_the_effort_by_their_usual_names(thinking, expected):
    source = CONTENTS + "{{ enable_thinking }},{{ thinking }},{{ reasoning_effort }}"
    assert with_thinking(source, thinking, [user("Hi")]) == "Hi" + expected


def test_without_thinking_the_reasoning_that_a_template_opens_is_closed():
    source = CONTENTS + "<think>{{ '\\n' }}"
    assert with_thinking(source, None, [user("Hi")]) == with_thinking(source, True, [user("Hi")]) == "Hi<think>\n"
    assert with_thinking(source, False, [user("Hi")]) == "Hi<think>\n\n</think>\n\n"


@pytest.mark.parametrize("thinking", ["", "off", "High", 0, 1, ["low"]])
def test_any_other_thinking_is_refused(thinking):
    with pytest.raises(ValueError, match="thinking must be None, True, False or one of minimal, low"):
        with_thinking(CONTENTS, thinking)


@pytest.mark.parametrize(("thinking", "effort"), [(True, "medium"), (False, "low"), ("high", "high")])
def test_gpt_oss_without_a_template_takes_the_effort(thinking, effort):
    assert f"\n\nReasoning: {effort}\n\n" in gpt_oss_without_a_template(thinking)


# ------------------------------------------------------------------------------------------------------- real templates


def real_template(name):
    return (LLAMA_CPP_MODELS / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


def by_transformers(source, messages, **variables):
    render = pytest.importorskip("transformers.utils.chat_template_utils").render_jinja_template
    variables |= {"add_generation_prompt": True, "bos_token": "<s>", "eos_token": "</s>"}
    return render([messages], chat_template=source, **variables)[0][0]


@needs_llama_cpp
@pytest.mark.parametrize(
    "name",
    [
        *("Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B", "Qwen-QwQ-32B", "Qwen3-Coder", "Qwen3.5-4B", "MiMo-VL"),
        *("meta-llama-Llama-3.1-8B-Instruct", "meta-llama-Llama-3.2-3B-Instruct", "openai-gpt-oss-120b"),
        *("mistralai-Mistral-Nemo-Instruct-2407", "Mistral-Small-3.2-24B-Instruct-2506", "Bielik-11B-v3.0-Instruct"),
        *("unsloth-mistral-Devstral-Small-2507", "openbmb-MiniCPM5-1B", "meetkai-functionary-medium-v3.1"),
    ],
)
def test_a_clients_chat_gives_what_transformers_makes_of_the_plain_one(name):
    sent = [{"role": "developer", "content": "Be brief"}, user(parts("Tide?")), calling(json.dumps(ARGUMENTS)), RESULT]
    plain, rest = [system("Be brief"), user("Tide?"), calling(ARGUMENTS, content=""), RESULT], TURNS[2:]
    assert prompt(real_template(name), sent + rest)[0] == by_transformers(real_template(name), plain + rest)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("name", "thinking", "variables", "added"),
    [
        *(
            (name, on, {"enable_thinking": on}, "")
            for name in ("Qwen-Qwen3-0.6B", "Qwen3.5-4B")
            for on in (True, False)
        ),
        ("Qwen3.5-4B", "low", {"enable_thinking": True}, ""),
        ("openai-gpt-oss-120b", True, {}, ""),
        ("openai-gpt-oss-120b", False, {"reasoning_effort": "low"}, ""),
        ("openai-gpt-oss-120b", "high", {"reasoning_effort": "high"}, ""),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", True, {}, ""),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", False, {}, "\n</think>\n\n"),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", True, {"enable_thinking": True}, ""),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", False, {"enable_thinking": False}, ""),
    ],
)
def test_thinking_gives_what_transformers_makes_with_the_templates_own_switch(name, thinking, variables, added):
    expected = by_transformers(source := real_template(name), TURNS, **variables) + added
    assert with_thinking(source, thinking) == expected


@needs_llama_cpp
def test_gpt_oss_without_a_template_gets_the_prompt_of_its_own():
    assert gpt_oss_without_a_template() == by_transformers(real_template("openai-gpt-oss-120b"), TURNS)
