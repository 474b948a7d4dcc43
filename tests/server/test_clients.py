"""Bodies in the shapes that Codex CLI, Claude Code, Open WebUI and lm-evaluation-harness send. The texts are ours."""

import json
import re

from tests.server.running import CONTEXT, TOKENS, user
from tests.server.scripted import DEFAULT_REPLY, say
from tests.server.weather import call_text
from tests.support import ROOT

COMMAND = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {"command": {"type": "string"}, "timeout": {"type": "number"}},
    "required": ["command"],
    "additionalProperties": False,
}
CODEX_HEADERS = {"originator": "codex_cli_rs", "accept": "text/event-stream", "session_id": "0199"}


def codex_body(*items):
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    shell = {
        "type": "function",
        "name": "shell_command",
        "description": "Runs.",
        "strict": False,
        "parameters": COMMAND,
    }
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/s"}
    return {
        "model": "local",
        "instructions": "You write code.",
        "input": [
            message("developer", "<permissions>Ask first.</permissions>"),
            message("user", "<environment_context>/src</environment_context>"),
            *(message(*item) if isinstance(item, tuple) else item for item in items),
        ],
        "tools": [
            shell,
            {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": grammar},
            {"type": "namespace", "name": "mcp__docs__", "description": "A server.", "tools": [shell]},
            {"type": "web_search", "external_web_access": False},
            {"type": "image_generation", "output_format": "png"},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "0199",
        "text": {"verbosity": "low"},
        "client_metadata": {"x-codex-installation-id": "1"},
    }


def test_the_manuals_example_runs(server, capsys):
    (example,) = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs" / "server.md").read_text("utf-8"), re.M | re.S)
    exec(example.replace("http://127.0.0.1:8080", server.url), {})
    assert capsys.readouterr().out.split() == [DEFAULT_REPLY] * 3


def test_codex(server):
    question = "user", say("<think>\nLook.\n</think>\n" + call_text("shell_command", {"command": "ls"}))
    events = server.events("/v1/responses", codex_body(question), CODEX_HEADERS)
    reasoning, call = (event["item"] for event in events if event["type"] == "response.output_item.done")
    assert (call["name"], json.loads(call["arguments"])) == ("shell_command", {"command": "ls"})
    assert "mcp__docs__shell_command" in server.last_prompt
    assert "web_search" not in server.last_prompt

    sent_back = [
        {"type": "reasoning", "summary": [], "content": reasoning["content"], "encrypted_content": None},
        {key: call[key] for key in ("type", "name", "arguments", "call_id")},
        {"type": "function_call_output", "call_id": call["call_id"], "output": "a.py"},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAA"},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "One."}], "phase": None},
    ]
    body = codex_body(question, *sent_back, ("developer", "Now write."), ("user", say("Done.")))
    last = server.events("/v1/responses", body, CODEX_HEADERS)[-1]
    assert (last["type"], last["response"]["output"][0]["content"][0]["text"]) == ("response.completed", "Done.")
    assert all(text in server.last_prompt for text in ("Ask first.", "<think>\nLook.", "a.py", "One.", "Now write."))


def test_codex_learns_of_a_full_context_in_the_stream(server):
    last = server.events("/v1/responses", codex_body(("user", "Q" * CONTEXT)), CODEX_HEADERS)[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


def test_claude_code(server):
    cached = {"cache_control": {"type": "ephemeral"}}
    headers = {"anthropic-version": "2023-06-01", "anthropic-beta": "claude-code-20250219", "x-api-key": "any"}

    def turn(stamp, messages):
        body = {
            "model": "claude-sonnet-4-5",
            "max_tokens": 32000 + CONTEXT,
            "system": [
                {
                    "type": "text",
                    "text": f"x-anthropic-billing-header: cc_version=2.1.9.a1; cc_entrypoint=cli; cch={stamp};",
                },
                {"type": "text", "text": "You write code.", **cached},
                {"type": "text", "text": "Be careful.", **cached},
            ],
            "messages": messages,
            "tools": [{"name": "Bash", "description": "Runs.", "input_schema": COMMAND}],
            "metadata": {"user_id": "1"},
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        }
        return server.events("/v1/messages?beta=true", body, headers)

    reminder = {"type": "text", "text": "<system-reminder>No list yet.</system-reminder>"}
    messages = user([reminder, {"type": "text", "text": say(call_text("Bash", {"command": "ls"})), **cached}])
    messages.append({"role": "system", "content": "Skills: none."})
    first = turn("aaaaa", messages)
    (call,) = (event["content_block"] for event in first if event["type"] == "content_block_start")
    assert first[-2]["delta"]["stop_reason"] == "tool_use"

    thinking = [{"type": "thinking", "thinking": "Look.", "signature": ""}, {"type": "redacted_thinking", "data": "AA"}]
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "denied", "is_error": True, **cached}
    messages += [{"role": "assistant", "content": [*thinking, call]}, *user([result, {"type": "text", "text": "Why?"}])]
    last = turn("bbbbb", messages)
    assert last[-2]["usage"]["cache_read_input_tokens"] >= first[0]["message"]["usage"]["input_tokens"]
    assert "system\nYou write code.\nBe careful.<|im_end|>" in server.last_prompt
    assert "Skills: none." in server.last_prompt
    assert "tool\nError:\ndenied<|im_end|>\n<|im_start|>user\nWhy?" in server.last_prompt


def test_open_webui_in_docker(server):
    headers = {
        "host": f"host.docker.internal:{server.port}",
        "authorization": "Bearer",
        "x-openwebui-user-role": "admin",
    }
    (model,) = server.call("/v1/models", headers=headers).json["data"]
    old_reply = {"role": "assistant", "content": "Hello", "reasoning_content": None}
    chat = {"model": model["id"], "messages": [*user("Hi"), old_reply, *user(say("Fine."))], "seed": None}
    *chunks, usage, _ = server.events(
        "/v1/chat/completions", chat | {"stream_options": {"include_usage": True}}, headers
    )
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == "Fine."
    assert usage["usage"]["completion_tokens"] > 0
    title = {
        "model": model["id"],
        "messages": user(say('{"title": "Hi"}')),
        "stream": False,
        "max_completion_tokens": 1000,
    }
    assert (
        server.call("/v1/chat/completions", title, headers).json["choices"][0]["message"]["content"]
        == '{"title": "Hi"}'
    )


def test_a_harness_gets_a_score_to_drop_even_where_the_model_would_stop(server):
    ids = server.call("/tokenize", {"prompt": say(""), "add_special_tokens": False}).json["tokens"]
    body = {"prompt": [ids, ids[:1]], "temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
    ended, going_on = server.call("/v1/completions", body).json["choices"]
    assert (ended["text"], ended["finish_reason"], going_on["finish_reason"]) == (say(""), "stop", "length")
    assert ended["logprobs"]["tokens"][len(ids) :] == ["<|im_end|>"]
    assert len(going_on["logprobs"]["token_logprobs"]) == 2


def test_tokenize_and_detokenize_in_both_servers_words(server):
    assert server.call("/tokenizer_info").json == {"bos_token": "<s>", "eos_token": "</s>"}
    ids = [TOKENS.index(token) for token in ("Q", "<|im_end|>")]
    assert server.call("/tokenize", {"content": "Q<|im_end|>"}).json["tokens"] == ids
    assert server.call("/tokenize", {"prompt": "Q<|im_end|>"}).json["tokens"] == ids
    assert ids[1] not in server.call("/tokenize", {"content": "Q<|im_end|>", "parse_special": False}).json["tokens"]
    pieces = server.call("/tokenize", {"content": "Qÿ", "with_pieces": True}).json["tokens"]
    assert [entry["piece"] for entry in pieces] == ["Q", [0xC3], [0xBF]]
    assert server.call("/detokenize", {"tokens": ids}).json == {"content": "Q<|im_end|>", "prompt": "Q<|im_end|>"}
    assert server.call("/detokenize", {"tokens": [len(TOKENS)]}).status == server.call("/tokenize", {}).status == 400
