"""Tools as OpenAI's clients send them, checked, and what their schemas say of each parameter."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from qdequant.models.text.json_pointer import target_of
from qdequant.models.text.tokenizer import check_text

Tool = dict[str, Any]
"""Its `function` has a `name`, and no key whose value is None."""

COMBINATIONS = ("anyOf", "oneOf", "allOf")
TYPE_NAMES: dict[type, str] = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
_ANY_TYPE = frozenset(TYPE_NAMES.values())


def read_tools(tools: object) -> dict[str, Tool]:
    """The tools by name."""
    if not isinstance(tools, list | tuple | None):
        raise TypeError(f"tools must be a list of dicts, found {type(tools).__name__}")
    by_name: dict[str, Tool] = {}
    for index, given in enumerate(tools or ()):
        tool = _read_tool(given, f"tools[{index}]")
        if by_name.setdefault(name := tool["function"]["name"], tool) is not tool:
            raise ValueError(f"tools must have different names, found {name!r:.80} twice")
    return by_name


def choose_tools(tools: dict[str, Tool], choice: object) -> tuple[dict[str, Tool], bool]:
    """The tools that a `tool_choice` lets the model call, and whether it must call one."""
    if choice in (None, "auto", "none"):
        return {} if choice == "none" else tools, False
    if choice == "required":
        if not tools:
            raise ValueError("tool_choice 'required' needs tools, found none")
        return tools, True
    function = choice.get("function") if isinstance(choice, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise ValueError(
            "tool_choice must be 'auto', 'none', 'required' or {'type': 'function', 'function': {'name': ...}}, "
            f"found {choice!r:.80}"
        )
    if name not in tools:
        raise ValueError(f"tool_choice must name one of the tools {list(tools)!r:.200}, found {name!r:.80}")
    return {name: tools[name]}, True


def parameters_of(tool: Tool) -> dict[str, Any]:
    """The schema of a call's arguments, which are an object whatever else it leaves unsaid."""
    no_parameters = {"properties": {}, "additionalProperties": False}
    return {**(tool["function"].get("parameters") or no_parameters), "type": "object"}


def properties_of(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Each parameter's schema, wherever among references and combinations it is stated."""
    properties: dict[str, Any] = {}
    for schema in branches_of(parameters, parameters):
        if isinstance(own := schema.get("properties"), Mapping):
            properties |= {key: value for key, value in own.items() if key not in properties}
    return properties


def types_of(schema: object, parameters: Mapping[str, Any]) -> frozenset[str]:
    """The JSON types that a parameter's schema names, or all if it names none."""
    types: set[str] = set()
    for branch in branches_of(schema, parameters):
        types.update(name for name in as_list(branch.get("type", [])) if isinstance(name, str))
        types.update(TYPE_NAMES.get(type(value), "") for value in constants_of(branch))
    return _ANY_TYPE.intersection(types | {"integer"} if "number" in types else types) or _ANY_TYPE


def constants_of(schema: Mapping[str, Any]) -> list[Any]:
    """The values that a schema lists, if it does."""
    return [schema["const"]] if "const" in schema else as_list(schema.get("enum", []))


def with_references(schema: Mapping[str, Any], parameters: Mapping[str, Any]) -> Mapping[str, Any]:
    """A schema that is made of parts of a tool's parameters, with its references still leading to where they did."""
    if '"$ref"' not in json.dumps(schema):
        return schema
    whole = json.dumps({**schema, "$defs": {"parameters": parameters}})
    return dict(json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/parameters')))


def branches_of(schema: object, root: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """A schema, and each that it refers to or combines, once."""
    waiting, seen = [schema], set[int]()
    while waiting:
        if isinstance(branch := waiting.pop(), Mapping) and id(branch) not in seen:
            seen.add(id(branch))
            yield branch
            waiting += [each for key in COMBINATIONS for each in as_list(branch.get(key, []))]
            waiting.append(target_of(branch.get("$ref"), root))


def as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _read_tool(given: object, name: str) -> Tool:
    if not isinstance(given, Mapping):
        raise TypeError(f"{name} must be a dict with 'type' and 'function', found {type(given).__name__}")
    if (kind := given.get("type", "function")) != "function":
        raise ValueError(f"{name} must have the type 'function', found {kind!r:.80}")
    if not isinstance(function := given.get("function"), Mapping) or not function.get("name"):
        raise ValueError(f"{name} must have a 'function' with a 'name'")
    function = {key: value for key, value in function.items() if value is not None}
    check_text(function["name"], f"the name of {name}")
    check_text(function.get("description", ""), f"the description of {name}")
    if not isinstance(parameters := function.get("parameters", {}), Mapping):
        raise TypeError(f"the parameters of {name} must be a JSON schema as a dict, found {type(parameters).__name__}")
    return {**given, "type": "function", "function": function}
