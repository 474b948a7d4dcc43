"""Lists the tools in the system message, where DeepSeek's templates leave that to the caller.

The wording is the prompt format of DeepSeek V3.1's model card.
"""

import json

from qdequant.models.text.messages import Message, text_of
from qdequant.models.text.syntax import CallSyntax
from qdequant.models.text.tools import Tool

_TOOL = "### {name}\nDescription: {description}\n\nParameters: {parameters}\n\n"
_LISTING = """

## Tools
You have access to the following tools:

{tools}IMPORTANT: ALWAYS adhere to this exact format for tool use:
{opening}{call}{{additional_tool_calls}}{closing}

Where:
- `tool_call_name` must be an exact match to one of the available tools
- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema"""
_NO_SEPARATORS = "\n- For multiple tool calls, chain them directly without separators or spaces"


def listing_of(tools: list[Tool], syntax: CallSyntax) -> str:
    entries = (
        _TOOL.format(
            name=function["name"],
            description=function.get("description", ""),
            parameters=json.dumps(function.get("parameters", {}), ensure_ascii=False),
        )
        for function in (tool["function"] for tool in tools)
    )
    call = syntax.forms[0].format(name="tool_call_name", arguments="tool_call_arguments")
    listing = _LISTING.format(tools="".join(entries), opening=syntax.opening, call=call, closing=syntax.closing)
    return listing if syntax.separator else listing + _NO_SEPARATORS


def with_listing(messages: list[Message], listing: str) -> list[Message]:
    """It joins the last system message, since these templates read either all of them or only that one."""
    last = max((i for i, message in enumerate(messages) if message["role"] == "system"), default=None)
    if last is None:
        return [{"role": "system", "content": listing}, *messages]
    listed = messages[last] | {"content": text_of(messages[last]["content"]) + listing}
    return [*messages[:last], listed, *messages[last + 1 :]]
