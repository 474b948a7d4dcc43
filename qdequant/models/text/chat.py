"""A chat's messages as the ids of a prompt."""

from collections.abc import Mapping, Sequence
from typing import Any

from qdequant.errors import FormatError
from qdequant.models.text.extra import require
from qdequant.models.text.shield import shield, split_shielded
from qdequant.models.text.tokenizer import Tokenizer, check_text

_KEY = "tokenizer.chat_template"
_CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\n' }}"
)
_CHANNEL, _FINAL_CHANNEL = "<|channel|>", "<|channel|>final<|message|>"


def template_source(metadata: Mapping[str, Any]) -> Any:
    """llama.cpp takes ChatML for every file without a template. Here the vocabulary must have its tokens."""
    if source := metadata.get(_KEY):
        return source
    texts = metadata.get("tokenizer.ggml.tokens")
    return _CHATML if isinstance(texts, list) and "<|im_start|>" in texts and "<|im_end|>" in texts else None


class Chat:
    def __init__(self, metadata: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        if (source := template_source(metadata)) is None:
            raise ValueError(f"the file has no chat template ({_KEY}), so its model only continues plain text")
        if not isinstance(source, str):
            raise FormatError(f"{_KEY} must be str, found {type(source).__name__}")
        require("jinja2")
        from qdequant.models.text.template import Template

        self._template, self._tokenizer, specials = Template(source), tokenizer, tokenizer.specials
        # A user-defined token has a meaning in a chat only if the template knows it. The rest are ordinary words.
        self._shielded = specials.controls | {text for text in specials.ids if text.strip() and text in source}
        # The model wrote its own tags as tokens, and templates look for those of reasoning in order to drop it.
        self._shielded_in_replies = {text for text in specials.controls if "think" not in text.lower()}

    def prompt(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        if not isinstance(messages, list | tuple):
            raise TypeError(f"messages must be a list of dicts, found {type(messages).__name__}")
        if not messages:
            raise ValueError("messages must not be empty")
        tokenizer = self._tokenizer
        rendered = self._template.render(
            messages=[self._prepare(message, f"messages[{i}]") for i, message in enumerate(messages)],
            add_generation_prompt=True,
            bos_token=tokenizer.text_of("bos"),
            eos_token=tokenizer.text_of("eos"),
        )
        if not rendered:
            raise ValueError("the chat template made an empty prompt of these messages")
        return tokenizer.encode(split_shielded(rendered, tokenizer.specials))

    def _prepare(self, message: Mapping[str, Any], name: str) -> Any:
        _check_message(message, name)
        if message["role"] != "assistant":
            return shield(message, self._shielded, name)
        content = message.get("content")
        if isinstance(content, str) and content.startswith(_CHANNEL) and _CHANNEL in self._tokenizer.specials.ids:
            # gpt-oss replies in channels, and its template wants only the answer back. A reply cut short has none.
            message = {**message, "content": content.partition(_FINAL_CHANNEL)[2]}
        return shield(message, self._shielded_in_replies, name)


def _check_message(message: object, name: str) -> None:
    if not isinstance(message, Mapping):
        raise TypeError(f"{name} must be a dict with 'role' and 'content', found {type(message).__name__}")
    if "role" not in message or (message.get("content") is None and not message.get("tool_calls")):
        raise ValueError(f"{name} must have a 'role', and 'content' or 'tool_calls'")
    check_text(message["role"], f"{name}['role']")
    if not isinstance(content := message.get("content"), str | list | tuple | None):
        raise TypeError(f"{name}['content'] must be a str or a list of parts, found {type(content).__name__}")
