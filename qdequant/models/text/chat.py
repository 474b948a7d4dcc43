"""A chat's messages and tools as the ids of a prompt, and the format of the reply to it."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from qdequant.arguments import flag
from qdequant.errors import FormatError
from qdequant.extras import require
from qdequant.models.text.capabilities import Capabilities
from qdequant.models.text.chat_formats import NAMED_TEMPLATES, TEMPLATE_KEY, template_source
from qdequant.models.text.escaping import escape_special_tokens, split_escaped
from qdequant.models.text.losses import find_losses
from qdequant.models.text.messages import INSTRUCTING_ROLES, Message, read_messages, text_of
from qdequant.models.text.reply_parser import ReplyFormat, ReplyParser
from qdequant.models.text.syntax import (
    CALL_SYNTAXES,
    CHANNELS,
    REASONING_SYNTAXES,
    THINK_TAGS,
    CallSyntax,
    ReasoningSyntax,
    marker_of,
)
from qdequant.models.text.template import MessagesError, Renderer
from qdequant.models.text.tokenizer import Tokenizer, check_text
from qdequant.models.text.tool_listing import listing_of, with_listing
from qdequant.models.text.tools import choose_tools, read_tools

_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_OWN_VARIABLES = frozenset({"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"})

CheckSize = Callable[[list[str | int]], None]
"""Sees a prompt's texts and special tokens before the slow work of encoding them, and may raise."""


class ChatPrompt(NamedTuple):
    ids: list[int]
    reply_format: ReplyFormat


class Chat:
    def __init__(self, metadata: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        self._source = source = _checked_source(metadata)
        require("jinja2")
        self._tokenizer, self._capabilities, specials = tokenizer, Capabilities(source), tokenizer.specials
        # A user-defined token has a meaning in a chat only if the template knows it. The rest are ordinary words.
        self._escaped = specials.controls | {text for text in specials.ids if text.strip() and text in source}
        # The model wrote its own tags as tokens, and templates look for those of reasoning in order to drop it.
        self._escaped_in_replies = {text for text in specials.controls if "think" not in text.lower()}
        # Some models reason although their template has no word of it, or their file has no template.
        self._reasoning = _reasoning_in(source) or _reasoning_in(specials.ids)
        self._expects_reasoning = self._reasoning is CHANNELS or _reasoning_in(source) is not None

    def check(self) -> None:
        """Raises if the template does not compile."""
        Renderer(self._source).check()

    def turn(self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any], check: CheckSize) -> ChatPrompt:
        """The prompt, and a format of the reply that follows all the options of `Model.chat`."""
        callable_tools, needs_call = choose_tools(read_tools(options.get("tools")), options.get("tool_choice"))
        parallel = options.get("parallel_tool_calls")
        has_one_call = parallel is not None and not flag(parallel, "parallel_tool_calls")
        has_fixed_answer = options.get("schema") is not None or options.get("grammar") is not None
        ids, reply_format = self.prompt(
            messages,
            tools=options["tools"] if callable_tools else None,  # a model that saw tools might write a call as text
            thinking=options.get("thinking"),
            chat_template_kwargs=options.get("chat_template_kwargs"),
            answer_start=options.get("answer_start"),
            check_size=check,
        )
        reply_format = replace(
            reply_format,
            tools=callable_tools,
            has_fixed_answer=has_fixed_answer,
            needs_call=needs_call,
            has_one_call=has_one_call or isinstance(options.get("tool_choice"), Mapping),
        )
        is_ruled = has_fixed_answer or reply_format.has_ruled_calls
        if is_ruled and reply_format.is_in_answer:
            raise ValueError("answer_start needs a free answer, found a schema, a grammar or a required or strict tool")
        if is_ruled and not self._expects_reasoning:
            reply_format = replace(reply_format, reasoning=None)  # or a model that never reasons could escape into it
        return ChatPrompt(ids, reply_format)

    def prompt(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        thinking: bool | str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        answer_start: str | None = None,
        check_size: CheckSize = lambda parts: None,
    ) -> ChatPrompt:
        chat, by_name = read_messages(messages), read_tools(tools)
        ends = {f"{role}_token": self._tokenizer.text_of(role) for role in ("bos", "eos")}
        renderer = Renderer(self._source, add_generation_prompt=True, **ends)
        variables = self._thinking_variables(thinking, renderer) | self._escaped_variables(chat_template_kwargs)
        calls, listing = self._call_syntax(renderer) if by_name else None, ""
        if calls:
            escaped_tools = escape_special_tokens(list(by_name.values()), self._escaped, "tools")
            variables["tools"] = self._capabilities.adapt_tools(escaped_tools, renderer)
            listing = "" if self._capabilities.shows_tools(renderer) else listing_of(escaped_tools, calls)
        escaped = [self._escape(message, f"messages[{i}]") for i, message in enumerate(chat)]
        if not (rendered := self._render_whole(escaped, renderer, variables, listing)):
            raise ValueError("the chat template made an empty prompt of these messages")

        used_ids = frozenset(str(call.get("id")) for message in chat for call in message.get("tool_calls", ()))
        reasoning = self._capabilities.spaced(self._reasoning, renderer) if self._expects_reasoning else self._reasoning
        reply_format = ReplyFormat(reasoning, calls, by_name, used_ids=used_ids)
        answer_start = "" if answer_start is None else check_text(answer_start, "answer_start")
        rendered, reply_format = self._open_reply(rendered, reply_format, renderer, variables, answer_start)
        check_size(parts := split_escaped(rendered, self._tokenizer.specials))
        return ChatPrompt(self._tokenizer.encode(parts), reply_format)

    def _call_syntax(self, renderer: Renderer) -> CallSyntax:
        if syntax := self._capabilities.call_syntax(renderer):
            # A model that is distilled from DeepSeek's has its template, but never learnt the tokens of its calls.
            may_be_listed = syntax.needs_listing and syntax.opening in self._tokenizer.specials.ids
            if may_be_listed or self._capabilities.shows_tools(renderer):
                return syntax
        families = ", ".join(syntax.family for syntax in CALL_SYNTAXES)
        raise ValueError(
            f"tools need a chat template that shows them and writes calls in a known form ({families}), "
            "found one that does not"
        )

    def _open_reply(
        self,
        rendered: str,
        reply_format: ReplyFormat,
        renderer: Renderer,
        variables: Mapping[str, Any],
        answer_start: str,
    ) -> tuple[str, ReplyFormat]:
        """The prompt with all that the reply is to go on from, and the format with where that leaves the reply."""
        if reasoning := reply_format.reasoning:
            if variables.get("enable_thinking") is False or answer_start:
                if rendered.rstrip().endswith(reasoning.start):
                    rendered += "\n" * (reasoning is THINK_TAGS) + reasoning.end + reasoning.before_answer
                elif self._expects_reasoning and self._capabilities.always_reasons(reasoning, renderer):
                    rendered += reasoning.start + reasoning.end
            is_in, is_after = (rendered.rstrip().endswith(marker) for marker in (reasoning.start, reasoning.end))
            reply_format = replace(reply_format, is_in_reasoning=is_in, is_after_reasoning=is_after)
        if answer_start:
            rendered += reasoning.answer_start if reasoning else ""
            rendered += escape_special_tokens(answer_start, self._escaped_in_replies, "answer_start")
        return rendered, replace(reply_format, is_in_answer=bool(answer_start))

    def _thinking_variables(self, thinking: object, renderer: Renderer) -> dict[str, Any]:
        """The switch and the effort, by the names that templates know. One with only efforts gets a low one for off."""
        if thinking is None:
            return {}
        thinking = False if thinking == "none" else thinking  # OpenAI's effort for none
        if not isinstance(thinking, bool) and thinking not in _EFFORTS:
            names = ", ".join(_EFFORTS)
            raise ValueError(f"thinking must be None, True, False or one of {names}, found {thinking!r:.80}")
        switches = {"enable_thinking": bool(thinking), "thinking": bool(thinking)}
        if thinking is True:
            return switches
        efforts = _nearest_efforts(str(thinking)) if thinking else ["low", "minimal", "none"]
        return switches | {"reasoning_effort": self._capabilities.first_effort(efforts, switches, renderer)}

    def _escaped_variables(self, given: object) -> dict[str, Any]:
        if not isinstance(given, Mapping | None):
            raise TypeError(f"chat_template_kwargs must be a dict, found {type(given).__name__}")
        for key in given or {}:
            if check_text(key, "a key of chat_template_kwargs") in _OWN_VARIABLES:
                raise ValueError(f"chat_template_kwargs must leave {key!r} to the chat itself, found it set")
        return dict(escape_special_tokens(given or {}, self._escaped, "chat_template_kwargs"))

    def _escape(self, message: Message, name: str) -> Any:
        if message["role"] != "assistant":
            return escape_special_tokens(message, self._escaped, name)
        reply = text_of(message["content"])
        marker = marker_of(self._reasoning.start) if self._reasoning else None
        if marker in self._escaped_in_replies and reply.startswith(marker):
            # A template cannot find channels that are escaped, and wants only the answer. A reply cut short has none.
            message = {**message, "content": ReplyParser(ReplyFormat(self._reasoning)).add(reply, is_last=True).text}
        calls = {key: value for key, value in message.items() if key == "tool_calls"}
        texts = escape_special_tokens(message | dict.fromkeys(calls), self._escaped_in_replies, name)
        return texts | escape_special_tokens(calls, self._escaped, name)

    def _render_whole(
        self, messages: list[Message], renderer: Renderer, variables: dict[str, Any], listing: str
    ) -> str:
        """The prompt's text. Raises rather than give one that lacks a message."""

        def render(chat: list[Message]) -> str:
            chat = self._capabilities.adapt_ids(chat, renderer)  # this late, so that an id has the tracer of its name
            return renderer(with_listing(chat, listing) if listing else chat, **variables)

        def adapt(chat: list[Message]) -> list[Message]:
            return [self._capabilities.adapt(message, renderer) for message in chat]

        def render_moved(lost: set[int]) -> str | None:
            """The text with those system messages joined to others, or None if it would still lack something."""
            if (moved := _move_instructions(messages, lost)) is None:
                return None
            return None if find_losses(moved := adapt(moved), self._source, render) else render(moved)

        origins, messages = self._capabilities.adapt_turns(messages, renderer)
        adapted = adapt(messages)
        try:
            rendered = render(adapted)
        except MessagesError:
            # Clients send a system message and then the developer's, and many templates refuse a second one.
            instruct = {i for i, message in enumerate(messages) if message["role"] in INSTRUCTING_ROLES}
            repeated = {i for i in instruct if i - 1 in instruct}
            if repeated and (joined := render_moved(repeated)):
                return joined
            raise
        if not (losses := find_losses(adapted, self._source, render)):
            return rendered
        if whole := render_moved({loss.position for loss in losses}):
            return whole
        position, what = min(losses, key=lambda loss: messages[loss.position]["role"] in INSTRUCTING_ROLES)
        index, role = origins[position], messages[position]["role"]
        raise ValueError(f"the chat template would drop {what} of messages[{index}], whose role is {role!r}")


def _reasoning_in(markers: Container[str]) -> ReasoningSyntax | None:
    return next((each for each in REASONING_SYNTAXES if (marker_of(each.start) or each.start) in markers), None)


def _nearest_efforts(effort: str) -> list[str]:
    """All of them, from this one outwards, and the higher of two first."""
    wanted = _EFFORTS.index(effort)
    return [_EFFORTS[rank] for rank in sorted(range(len(_EFFORTS)), key=lambda rank: (abs(rank - wanted), -rank))]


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
        if position in lost and message["role"] not in INSTRUCTING_ROLES:
            return None
        if position in lost and kept and kept[-1]["role"] in INSTRUCTING_ROLES:
            kept[-1] = kept[-1] | {"content": f"{text_of(kept[-1]['content'])}\n\n{text_of(message['content'])}"}
        elif position in lost:
            waiting.append(text_of(message["content"]))
        elif waiting and message["role"] in ("user", *INSTRUCTING_ROLES):
            kept.append(message | {"content": "\n\n".join([*waiting, text_of(message["content"])])})
            waiting = []
        else:
            kept.append(message)
    return None if waiting else kept
