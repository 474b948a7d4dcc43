"""Pairs a chat's calls with their results, for templates that go by position, by name or by id."""

import random
from collections.abc import Iterable, Iterator

from qdequant.models.text.messages import CALL_ID, REASONING_KEYS, Message, function_of, new_call_id, text_of


def arrange_tool_turns(messages: list[Message], *, one_at_a_time: bool) -> Iterator[tuple[int, Message]]:
    """The messages, each with the index that it had.

    Where all of a message's calls are answered, the results follow in the calls' order and have their names.
    `one_at_a_time` then also gives each call a message of its own, with its result right behind it.
    """
    position = 0
    while position < len(messages):
        message, results = messages[position], _results_of(messages, position)
        calls, ids = message.get("tool_calls", []), list[Message]([{}] * len(results))
        if results and len({str(call.get("id")) for call in calls}) < len(calls):  # Gemma 4 would mix their names up
            calls = [call | {"id": _short((position, number))} for number, call in enumerate(calls)]
            message, ids = message | {"tool_calls": calls}, [{"tool_call_id": call["id"]} for call in calls]
        if not (results and one_at_a_time):
            yield position, message
        for number, result in enumerate(results):
            call = calls[number]
            if one_at_a_time:
                yield position, (_without_text(message) if number else message) | {"tool_calls": [call]}
            yield result, {"name": function_of(call)["name"], **messages[result], **ids[number]}
        position += 1 + len(results)


def join_interjections(arranged: Iterable[tuple[int, Message]]) -> list[tuple[int, Message]]:
    """The same, but what the user says after a result, and before any answer, is joined to that result."""
    joined: list[tuple[int, Message]] = []
    is_unanswered = False
    for position, message in arranged:
        if message["role"] == "user" and is_unanswered and joined[-1][1]["role"] == "tool":
            position, result = joined.pop()
            message = result | {"content": f"{text_of(result['content'])}\n\n{text_of(message['content'])}"}
        elif message["role"] != "tool" and "tool_calls" not in message:
            is_unanswered = message["role"] == "user"
        joined.append((position, message))
    return joined


def with_short_ids(messages: list[Message]) -> list[Message]:
    """The chat with ids of nine letters or digits, as Mistral's templates demand. An id always gets the same one."""
    renamed: list[Message] = []
    unanswered: list[str] = []
    for position, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            unanswered = [_short(call.get("id", (position, number))) for number, call in enumerate(calls)]
            message = message | {
                "tool_calls": [call | {"id": own} for call, own in zip(calls, unanswered, strict=True)]
            }
        elif message["role"] == "tool":
            in_turn = unanswered.pop(0) if unanswered else position
            message = message | {"tool_call_id": _short(message.get("tool_call_id", in_turn))}
        renamed.append(message)
    return renamed


def with_named_ids(messages: list[Message], id_form: str, *, counts_anew: bool) -> list[Message]:
    """The chat with ids that have a call's name and its number, in the whole chat or else in its message."""
    renamed: list[Message] = []
    unanswered: list[tuple[object, str]] = []
    count = 0
    for message in messages:
        if calls := message.get("tool_calls"):
            numbered = enumerate(calls, 0 if counts_anew else count)
            named = [call | {"id": id_form.format(name=function_of(call)["name"], index=i)} for i, call in numbered]
            unanswered = [(old.get("id"), new["id"]) for old, new in zip(calls, named, strict=True)]
            message, count = message | {"tool_calls": named}, count + len(calls)
        elif message["role"] == "tool" and unanswered:
            place = next((i for i, (old, _) in enumerate(unanswered) if old == message.get("tool_call_id")), 0)
            message = message | {"tool_call_id": unanswered.pop(place)[1]}
        renamed.append(message)
    return renamed


def _results_of(messages: list[Message], position: int) -> list[int]:
    """The index of each call's result, or none unless as many follow as there are calls."""
    calls = messages[position].get("tool_calls", [])
    results = range(position + 1, position + 1 + len(calls))
    if results.stop > len(messages) or any(messages[result]["role"] != "tool" for result in results):
        return []
    by_id = {str(messages[result].get("tool_call_id")): result for result in results}
    ids = [str(call.get("id")) for call in calls]
    return [by_id[each] for each in ids] if sorted(ids) == sorted(by_id) else list(results)


def _without_text(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in REASONING_KEYS} | {"content": None}


def _short(given: object) -> str:
    return given if isinstance(given, str) and CALL_ID.fullmatch(given) else new_call_id(random.Random(ascii(given)))
