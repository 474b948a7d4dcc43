"""A chat's messages as the ids of a prompt."""

from collections.abc import Mapping, Sequence
from typing import Any

from qdequant.errors import FormatError
from qdequant.models.text.capabilities import Capabilities
from qdequant.models.text.chat_formats import NAMED_TEMPLATES, TEMPLATE_KEY, template_source
from qdequant.models.text.escaping import escape_special_tokens, split_escaped
from qdequant.models.text.extra import require
from qdequant.models.text.losses import find_losses
from qdequant.models.text.messages import Message, read_messages, text_of
from qdequant.models.text.template import MessagesError, Renderer
from qdequant.models.text.tokenizer import Tokenizer

_CHANNEL, _FINAL_CHANNEL = "<|channel|>", "<|channel|>final<|message|>"
_REASONING_START, _REASONING_END = "<think>", "\n</think>\n\n"
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_INSTRUCTING_ROLES = ("system", "developer")


class Chat:
    def __init__(self, metadata: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        self._source = source = _checked_source(metadata)
        require("jinja2")
        self._tokenizer, self._capabilities, specials = tokenizer, Capabilities(source), tokenizer.specials
        # A user-defined token has a meaning in a chat only if the template knows it. The rest are ordinary words.
        self._escaped = specials.controls | {text for text in specials.ids if text.strip() and text in source}
        # The model wrote its own tags as tokens, and templates look for those of reasoning in order to drop it.
        self._escaped_in_replies = {text for text in specials.controls if "think" not in text.lower()}

    def check(self) -> None:
        """Raises if the template does not compile."""
        Renderer(self._source).check()

    def prompt(self, messages: Sequence[Mapping[str, Any]], thinking: bool | str | None) -> list[int]:
        escaped = [self._escape(message, f"messages[{i}]") for i, message in enumerate(read_messages(messages))]
        if not (rendered := self._render_whole(escaped, _thinking_variables(thinking))):
            raise ValueError("the chat template made an empty prompt of these messages")
        if thinking is False and rendered.rstrip().endswith(_REASONING_START):  # the template has no switch
            rendered += _REASONING_END
        return self._tokenizer.encode(split_escaped(rendered, self._tokenizer.specials))

    def _escape(self, message: Message, name: str) -> Any:
        if message["role"] != "assistant":
            return escape_special_tokens(message, self._escaped, name)
        if (reply := text_of(message["content"])).startswith(_CHANNEL) and _CHANNEL in self._tokenizer.specials.ids:
            # gpt-oss replies in channels, and its template wants only the answer back. A reply cut short has none.
            message = {**message, "content": reply.partition(_FINAL_CHANNEL)[2]}
        return escape_special_tokens(message, self._escaped_in_replies, name)

    def _render_whole(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """The prompt's text. Raises rather than give one that lacks a message."""
        ends = {f"{role}_token": self._tokenizer.text_of(role) for role in ("bos", "eos")}
        render = Renderer(self._source, add_generation_prompt=True, **ends, **variables)
        adapted = [self._capabilities.adapt(message, render) for message in messages]
        try:
            rendered = render(adapted)
        except MessagesError:
            # Clients send a system message and then the developer's, and many templates refuse a second one.
            instruct = {i for i, message in enumerate(messages) if message["role"] in _INSTRUCTING_ROLES}
            repeated = {i for i in instruct if i - 1 in instruct}
            if repeated and (joined := self._render_moved(messages, repeated, render)):
                return joined
            raise
        if not (losses := find_losses(adapted, self._source, render)):
            return rendered
        if moved := self._render_moved(messages, {loss.position for loss in losses}, render):
            return moved
        position, what = min(losses, key=lambda loss: messages[loss.position]["role"] in _INSTRUCTING_ROLES)
        raise ValueError(
            f"the chat template would drop {what} of messages[{position}], whose role is {messages[position]['role']!r}"
        )

    def _render_moved(self, messages: list[Message], lost: set[int], render: Renderer) -> str | None:
        """The prompt's text with those system messages joined to others, or None if it would still lack something."""
        if (moved := _move_instructions(messages, lost)) is None:
            return None
        adapted = [self._capabilities.adapt(message, render) for message in moved]
        return None if find_losses(adapted, self._source, render) else render(adapted)


def _thinking_variables(thinking: object) -> dict[str, Any]:
    """The switch and the effort, by the names that templates know. One that has only efforts gets a low one for off."""
    if thinking is None:
        return {}
    if not isinstance(thinking, bool) and thinking not in _EFFORTS:
        raise ValueError(f"thinking must be None, True, False or one of {', '.join(_EFFORTS)}, found {thinking!r:.80}")
    effort = {} if thinking is True else {"reasoning_effort": thinking or "low"}
    return {"enable_thinking": bool(thinking), "thinking": bool(thinking), **effort}


def _checked_source(metadata: Mapping[str, Any]) -> str:
    if not isinstance(stated := metadata.get(TEMPLATE_KEY) or "", str):
        raise FormatError(f"{TEMPLATE_KEY} must be str, found {type(stated).__name__}")
    if not (source := template_source(metadata)):
        raise ValueError(
            f"the file has no chat template ({TEMPLATE_KEY}), nor the tokens of a known format, so its model only "
            "continues plain text"
        )
    if "{" not in source:
        names = ", ".join(NAMED_TEMPLATES)
        raise NotImplementedError(f"{TEMPLATE_KEY} must be a Jinja template or one of {names}, found {source[:80]!r}")
    return source


def _move_instructions(messages: list[Message], lost: set[int]) -> list[Message] | None:
    """The chat with each lost system message joined to the one before it, or else to the next or the user's.

    Many templates read only one system message, or none. None if any other message is lost, or one has nowhere to go.
    """
    kept: list[Message] = []
    waiting: list[str] = []
    for position, message in enumerate(messages):
        if position in lost and message["role"] not in _INSTRUCTING_ROLES:
            return None
        if position in lost and kept and kept[-1]["role"] in _INSTRUCTING_ROLES:
            kept[-1] = kept[-1] | {"content": f"{text_of(kept[-1]['content'])}\n\n{text_of(message['content'])}"}
        elif position in lost:
            waiting.append(text_of(message["content"]))
        elif waiting and message["role"] in ("user", *_INSTRUCTING_ROLES):
            kept.append(message | {"content": "\n\n".join([*waiting, text_of(message["content"])])})
            waiting = []
        else:
            kept.append(message)
    return None if waiting else kept
