"""The grammar of a call's arguments as XML elements, in which a string is bare text and any other value is JSON."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from qdequant.models.text.grammars import GrammarBuilder
from qdequant.models.text.grammars.schemas import MAX_CHARACTERS, restated
from qdequant.models.text.string_grammar import STRING_LIMITS, bare_string
from qdequant.models.text.syntax import ElementSyntax
from qdequant.models.text.tokenizer import check_text
from qdequant.models.text.tools import (
    COMBINATIONS,
    as_list,
    branches_of,
    constants_of,
    properties_of,
    types_of,
    with_references,
)

_UNENFORCED = ("not", "if", "dependentRequired", "dependentSchemas", "dependencies")


def any_elements(builder: GrammarBuilder, syntax: ElementSyntax) -> str:
    key = builder.lexeme_before(rf"/[^{syntax.key_end[0]}\n]+/", syntax.before_value)
    return f"({builder.marker(syntax.key_start)} {key} {builder.until(syntax.after_value)})*"


def elements(builder: GrammarBuilder, syntax: ElementSyntax, parameters: dict[str, Any], name: str) -> str:
    """The parameters that a schema names, in its order. `name` is for errors."""
    restated(parameters, name)  # which refuses a schema that is past the limits
    branches = list(branches_of(parameters, parameters))
    if any(branch.keys() & {"anyOf", "oneOf"} for branch in branches):
        raise ValueError(f"{name} must be one object for a template that writes XML, found anyOf or oneOf")
    _refuse_unenforced(branches, name)
    required = {check_text(key, name): True for branch in branches for key in as_list(branch.get("required", []))}
    schemas, parts, size = properties_of(parameters), [], 0
    for key, schema in (schemas | {key: True for key in required if key not in schemas}).items():
        if schema is not False:
            opening = builder.between(syntax.key_start, key, syntax.before_value)
            values = " | ".join(_values(builder, syntax.after_value, schema, parameters, name))
            parts.append(f"({opening} ({values})){'' if key in required else '?'}")
            # Any number of parameters may refer to one large schema, which is written out for each.
            size += len(parts[-1]) + len('{"$ref": "#/$defs/"}') * len(list(branches_of(schema, parameters)))
            if size > MAX_CHARACTERS:
                raise ValueError(f"{name} must have at most {MAX_CHARACTERS:,} characters written out, found more")
    return " ".join(parts) or '""'


def _values(builder: GrammarBuilder, end: str, schema: Any, parameters: dict[str, Any], name: str) -> Iterator[str]:
    """The ways to write a value, each with the element's end."""

    def as_json(own: Any) -> str:
        return f"{builder.schema(with_references(own, parameters), name)} {builder.marker(end)}"

    if "string" not in types_of(schema, parameters):
        yield as_json(schema)
        return
    branches = list(branches_of(schema, parameters))
    _refuse_unenforced(branches, name)
    if any(len(as_list(branch.get("allOf"))) > 1 for branch in branches):
        raise ValueError(f"a string in {name} must have one schema for a template that writes XML, found allOf")
    for choice in _choices(schema, parameters):
        types = types_of(choice, parameters)
        if "const" in choice or "enum" in choice:
            for value in constants_of(choice):
                yield builder.between("", value if isinstance(value, str) else json.dumps(value), end)
        elif "string" in types and not choice.keys() & STRING_LIMITS:
            yield builder.until(end)
        else:
            if "string" in types:
                yield bare_string(builder, choice, end, name)
            if "null" in types:
                yield builder.between("", "null", end)
            if others := sorted(types - {"string", "null"}):
                yield as_json({**choice, "type": others})


def _refuse_unenforced(branches: list[Mapping[str, Any]], name: str) -> None:
    """llguidance refuses these too, but never sees the schema of the call or of a string."""
    if found := [keyword for branch in branches for keyword in _UNENFORCED if keyword in branch]:
        raise ValueError(f"{name} cannot be used: the keyword {found[0]} cannot be enforced")


def _choices(schema: Any, parameters: dict[str, Any]) -> list[dict[str, Any]]:
    """The schemas at the ends of a schema's references and combinations, each with the keywords beside those."""
    links = {"$ref", *COMBINATIONS}
    shared = {key: value for key, value in schema.items() if key not in links} if isinstance(schema, Mapping) else {}
    return [{**shared, **end} for end in branches_of(schema, parameters) if not end.keys() & links] or [shared]
