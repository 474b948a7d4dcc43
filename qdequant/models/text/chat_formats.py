"""Chat templates for the files that have only the name of one, or none at all."""

import json
from collections.abc import Mapping
from typing import Any

TEMPLATE_KEY = "tokenizer.chat_template"

_UNKNOWN_ROLE = "{{ raise_exception('its format has no role ' ~ message.role) }}"


def _text(pattern: str) -> str:
    """Jinja that writes a pattern, in which {role}, {content} and {trimmed} content stand for the message's."""
    quoted = json.dumps(pattern, ensure_ascii=False)
    for field, value in ("role", "role"), ("content", "content"), ("trimmed", "content.strip()"):
        quoted = quoted.replace(f"{{{field}}}", f'" + message.{value} + "')
    return "{{ " + quoted + " }}"


def _turns(each: str = "", *, start: str = "", after_reply: str = "", end: str = "", **by_role: str) -> str:
    """A template that writes each message by the pattern of its role, or else by `each`.

    `after_reply` goes between the assistant's message and the next one.
    """
    turn = _text(each) if each else _UNKNOWN_ROLE
    for role, pattern in by_role.items():
        turn = f"{{% if message.role == '{role}' %}}{_text(pattern)}{{% else %}}{turn}{{% endif %}}"
    turn += "{% if message.role == 'assistant' and not loop.last %}" + _text(after_reply) + "{% endif %}"
    return _text(start) + "{% for message in messages %}" + turn + "{% endfor %}" + _text(end)


def _llama2(text: str = "{content}", system: str = "<<SYS>>\n{}\n<</SYS>>\n\n", bos: str = "") -> str:
    turns = {"system": system.format(text), "user": f"{text} [/INST]", "assistant": f"{text}</s>"}
    return _turns(start="[INST] ", after_reply=f"{bos}[INST] ", **turns)


def _mistral(opening: str, closing: str, reply: str) -> str:
    """Mistral's formats up to the third, which differ only in spaces."""
    turns = {"system": "{content}\n\n", "user": "{content}" + closing, "assistant": f"{reply}</s>"}
    return _turns(start=opening, after_reply=opening, **turns)


def _mistral_v7(space: str) -> str:
    text = space + "{content}"
    return _turns(system=f"[SYSTEM_PROMPT]{text}[/SYSTEM_PROMPT]", user=f"[INST]{text}[/INST]", assistant=f"{text}</s>")


def _vicuna(system: str) -> str:
    return _turns(system=system, user="USER: {content}\n", assistant="ASSISTANT: {content}</s>\n", end="ASSISTANT:")


def deepseek_marker(name: str) -> str:
    """DeepSeek spells its markers with wide bars."""
    return f"<\N{FULLWIDTH VERTICAL LINE}{name}\N{FULLWIDTH VERTICAL LINE}>"


_DEEPSEEK_END = deepseek_marker("end▁of▁sentence")

# Gemma has no turn for the system, whose text leads the user's next one.
# Two system messages get a blank line between them, where llama.cpp runs them together.
_GEMMA = """\
{% for message in messages %}
  {% if message.role not in ('system', 'user', 'assistant') %}UNKNOWN_ROLE{% endif %}
  {% set follows_system = not loop.first and loop.previtem.role == 'system' %}
  {% if message.role == 'assistant' %}
    {{- '<end_of_turn>\\n' if follows_system }}{{ '<start_of_turn>model\\n' -}}
  {% elif not follows_system %}
    {{- '<start_of_turn>user\\n' -}}
  {% elif loop.previtem.content | trim %}
    {{- '\\n\\n' -}}
  {% endif %}
  {{- message.content | trim }}{{ '<end_of_turn>\\n' if message.role != 'system' or loop.last -}}
{% endfor %}
{{- '<start_of_turn>model\\n' }}""".replace("UNKNOWN_ROLE", _UNKNOWN_ROLE)

NAMED_TEMPLATES = {
    "chatml": _turns("<|im_start|>{role}\n{content}<|im_end|>\n", end="<|im_start|>assistant\n"),
    "llama2": _llama2(system="{}\n"),
    "llama2-sys": _llama2(),
    "llama2-sys-bos": _llama2(bos="<s>"),
    "llama2-sys-strip": _llama2("{trimmed}"),
    "llama3": _turns(
        "<|start_header_id|>{role}<|end_header_id|>\n\n{trimmed}<|eot_id|>",
        end="<|start_header_id|>assistant<|end_header_id|>\n\n",
    ),
    "mistral-v1": _mistral(" [INST] ", " [/INST]", " {content}"),
    "mistral-v3": _mistral("[INST] ", "[/INST]", " {trimmed}"),
    "mistral-v3-tekken": _mistral("[INST]", "[/INST]", "{content}"),
    "mistral-v7": _mistral_v7(" "),
    "mistral-v7-tekken": _mistral_v7(""),
    "gemma": _GEMMA,
    "gpt-oss": _turns(
        "<|start|>{role}<|message|>{content}<|end|>",
        assistant="<|start|>assistant<|message|>{content}<|return|>",
        end="<|start|>assistant",
    ),
    "phi3": _turns("<|{role}|>\n{content}<|end|>\n", end="<|assistant|>\n"),
    "phi4": _turns("<|im_start|>{role}<|im_sep|>{content}<|im_end|>", end="<|im_start|>assistant<|im_sep|>"),
    "falcon3": _turns("<|{role}|>\n{content}\n", end="<|assistant|>\n"),
    "zephyr": _turns("<|{role}|>\n{content}<|endoftext|>\n", end="<|assistant|>\n"),
    "monarch": _turns("{role}\n{content}</s>\n<s>", end="assistant\n"),
    "openchat": _turns(
        system="{content}<|end_of_turn|>",
        user="GPT4 Correct User: {content}<|end_of_turn|>",
        assistant="GPT4 Correct Assistant: {content}<|end_of_turn|>",
        end="GPT4 Correct Assistant:",
    ),
    "vicuna": _vicuna("{content}\n\n"),
    "vicuna-orca": _vicuna("SYSTEM: {content}\n"),
    "deepseek": _turns(
        system="{content}",
        user="### Instruction:\n{content}\n",
        assistant="### Response:\n{content}\n<|EOT|>\n",
        end="### Response:\n",
    ),
    "deepseek2": _turns(
        system="{content}\n\n",
        user="User: {content}\n\n",
        assistant="Assistant: {content}" + _DEEPSEEK_END,
        end="Assistant:",
    ),
    "deepseek3": _turns(
        system="{content}\n\n",
        user=deepseek_marker("User") + "{content}",
        assistant=deepseek_marker("Assistant") + "{content}" + _DEEPSEEK_END,
        end=deepseek_marker("Assistant"),
    ),
    "granite": _turns(
        "<|start_of_role|>{role}<|end_of_role|>{content}<|end_of_text|>\n",
        end="<|start_of_role|>assistant<|end_of_role|>",
    ),
    "megrez": _turns(
        "<|role_start|>{role}<|role_end|>{content}<|turn_end|>", end="<|role_start|>assistant<|role_end|>"
    ),
    "minicpm": _turns(system="{trimmed}", user="<用户>{trimmed}<AI>", assistant="{trimmed}"),
    "yandex": _turns(
        user=" Пользователь: {content}\n\n", assistant=" Ассистент: {content}\n\n", end=" Ассистент:[SEP]"
    ),
    "smolvlm": _turns(
        start="<|im_start|>",
        system="{content}\n\n",
        user="User: {content}<end_of_utterance>\n",
        assistant="Assistant: {content}<end_of_utterance>\n",
        end="Assistant:",
    ),
}
"""llama.cpp's built-in formats, for the families of model that run here. Each gives llama.cpp's text."""

# gpt-oss was trained with this header and with channels, which the format that llama.cpp names after it leaves out.
_HARMONY = (
    _text("<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\n")
    + "{{ strftime_now('Knowledge cutoff: 2024-06\\nCurrent date: %Y-%m-%d') }}"
    + "{{ '\\n\\nReasoning: ' ~ reasoning_effort | default('medium') ~ '\\n\\n' }}"
    + _turns(
        start="# Valid channels: analysis, commentary, final. Channel must be included for every message.<|end|>",
        system="<|start|>developer<|message|># Instructions\n\n{content}\n\n<|end|>",
        user="<|start|>user<|message|>{content}<|end|>",
        assistant="<|start|>assistant<|channel|>final<|message|>{content}<|end|>",
        end="<|start|>assistant",
    )
)

# Gemma 4 reasons if its system turn begins with a token that says so.
_GEMMA4 = """\
{% if enable_thinking %}
  {{- '<|turn>system\\n<|think|>\\n' }}{{ '<turn|>\\n' if messages[0].role != 'system' -}}
{% endif %}
{% for message in messages %}
  {% if message.role not in ('system', 'user', 'assistant') %}UNKNOWN_ROLE{% endif %}
  {% if not (enable_thinking and loop.first and message.role == 'system') %}
    {{- '<|turn>' + message.role.replace('assistant', 'model') + '\\n' -}}
  {% endif %}
  {{- message.content | trim }}{{ '<turn|>\\n' -}}
{% endfor %}
{{- '<|turn>model\\n' }}{{ '<|channel>thought\\n<channel|>' if not enable_thinking }}""".replace(
    "UNKNOWN_ROLE", _UNKNOWN_ROLE
)

# A model that is distilled or tuned to another format keeps its base's tokens too, so those formats come first.
_BY_TOKENS = {
    (deepseek_marker("User"), deepseek_marker("Assistant")): NAMED_TEMPLATES["deepseek3"],
    ("<|start|>", "<|channel|>", "<|message|>"): _HARMONY,
    ("<|im_start|>", "<|im_end|>"): NAMED_TEMPLATES["chatml"],
    ("<|start_header_id|>", "<|eot_id|>"): NAMED_TEMPLATES["llama3"],
    ("<start_of_turn>", "<end_of_turn>"): _GEMMA,
    ("<|turn>", "<turn|>"): _GEMMA4,
}


def template_source(metadata: Mapping[str, Any]) -> str:
    """The file's template, the one that it names, or the one that its tokens belong to. Empty if there is none.

    ollama keeps a model's template outside its GGUF, so those files often have only the tokens.
    """
    if isinstance(source := metadata.get(TEMPLATE_KEY), str) and source.strip():
        return NAMED_TEMPLATES.get(source.strip(), source)
    if not isinstance(texts := metadata.get("tokenizer.ggml.tokens"), list):
        return ""
    return next((known for tokens, known in _BY_TOKENS.items() if all(token in texts for token in tokens)), "")
