"""Splits PTX text into variables, entries and statements. Knows no instruction."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from .datatypes import TYPES, Type, parse_integer, parse_literal
from .errors import EmulatorError

IDENTIFIER = r"[A-Za-z_$%][\w$]*"

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_LINE_DIRECTIVE = re.compile(r"\.(?:version|target|address_size|file|loc)\s[^\n]*")
_BRACE = re.compile(r"[{}]")
_TOP_LEVEL = re.compile(r"\s*(?:(?P<declaration>[^{;=]+(?:=[^;]+)?);|(?P<header>[^{;=]+)\{)")
_ENTRY_HEADER = re.compile(rf"\.entry\s+({IDENTIFIER})\s*(?:\(([^)]*)\))?(.*)", re.DOTALL)
_VARIABLE = re.compile(
    r"(?:\.(?:visible|weak|extern)\s+)*\.(?P<space>global|const|shared|local|param)\s*"
    r"(?:\.align\s+(?P<alignment>\d+)\s*)?\.(?P<type>\w+)\s+(?:\.ptr\s*(?:\.\w+\s*)*\d*\s+)?"
    rf"(?P<name>{IDENTIFIER})\s*(?P<extents>(?:\[\d*\])*)\s*(?:=(?P<initializer>.*))?",
    re.DOTALL,
)
_BODY_ITEM = re.compile(rf"\s*(?:(?P<brace>[{{}}])|(?P<label>{IDENTIFIER})\s*:|(?P<statement>[^;]+);)")
_REGISTERS = re.compile(r"\.reg\s*\.(\w+)\s+(.+)", re.DOTALL)
_STATEMENT = re.compile(rf"(?:@(!?{IDENTIFIER})\s+)?([a-z][\w.:]*)(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|[^,]+")
_TUNING_DIRECTIVES = ("maxntid", "reqntid", "minnctapersm", "maxnreg")


@dataclass(eq=False)
class Declaration:
    name: str
    space: str
    type: Type
    alignment: int
    size: int  # zero for dynamic shared memory
    initializer: list[str]

    @cached_property
    def initial_bytes(self) -> NDArray[np.uint8]:
        elements = np.zeros(self.size // self.type.size, self.type.storage)
        elements[: len(self.initializer)] = [parse_literal(text, self.type) for text in self.initializer]
        return elements.view(np.uint8)


@dataclass(eq=False)
class Scope:
    """The names that one pair of braces declares."""

    parent: "Scope | None" = None
    registers: dict[str, Type] = field(default_factory=dict)
    variables: dict[str, Declaration] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)  # to the index of the statement that follows

    def outwards(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent


@dataclass
class Statement:
    text: str
    guard: str | None
    opcode: str
    operands: list[str]
    scope: Scope


@dataclass
class ParsedEntry:
    """A kernel as written."""

    name: str
    parameters: list[Declaration]
    directives: dict[str, tuple[int, ...]]
    statements: list[Statement] = field(default_factory=list)
    variables: list[Declaration] = field(default_factory=list)  # its own, and those of the module that it mentions


class ParsedModule:
    """A module's text. An entry is parsed only when it is asked for."""

    def __init__(self, text: str) -> None:
        if not text.isascii():
            raise EmulatorError("PTX must be ASCII")
        self.variables: dict[str, Declaration] = {}
        self._entries: dict[str, tuple[str, str, str]] = {}
        text = _LINE_DIRECTIVE.sub("", _COMMENT.sub("", text)).rstrip()
        position = 0
        while position < len(text):
            position = self._read_top_level(text, position)

    def _read_top_level(self, text: str, position: int) -> int:
        item = _TOP_LEVEL.match(text, position)
        if not item:
            raise EmulatorError(f"cannot parse {text[position:].strip()[:80]!r}")
        if declaration := item["declaration"]:
            if ".func" not in declaration:
                variable = _parse_variable(declaration)
                self.variables[variable.name] = variable
            return item.end()
        end = _closing_brace(text, item.end())
        if header := _ENTRY_HEADER.search(item["header"]):
            name, parameters, directives = header.groups("")
            self._entries[name] = (parameters, directives, text[item.end() : end])
        return end + 1

    def entry(self, name: str) -> ParsedEntry:
        if name not in self._entries:
            raise EmulatorError(f"no such kernel; the module has {', '.join(self._entries) or 'none'}")
        parameters, directives, body = self._entries[name]
        entry = ParsedEntry(
            name,
            [_parse_variable(text) for text in parameters.split(",") if text.strip()],
            _parse_directives(directives),
        )
        mentioned = set(re.findall(IDENTIFIER, body))
        entry.variables += [variable for variable in self.variables.values() if variable.name in mentioned]
        outer = Scope(variables={variable.name: variable for variable in entry.variables + entry.parameters})
        _parse_body(body.rstrip(), entry, Scope(outer))
        return entry


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    raise EmulatorError("a brace is never closed")


def _parse_type(name: str) -> Type:
    if name not in TYPES:
        raise EmulatorError(f"unknown type .{name}")
    return TYPES[name]


def _parse_variable(text: str) -> Declaration:
    match = _VARIABLE.fullmatch(text.strip())
    if not match:
        raise EmulatorError(f"cannot parse the declaration {text.strip()[:80]!r}")
    kind = _parse_type(match["type"])
    initializer = re.findall(r"[^\s,{}]+", match["initializer"] or "")
    count = math.prod(int(extent or len(initializer)) for extent in re.findall(r"\[(\d*)\]", match["extents"]))
    if len(initializer) > count:
        raise EmulatorError(f"{match['name']} has {count} elements but {len(initializer)} initial values")
    alignment = int(match["alignment"] or kind.size)
    return Declaration(match["name"], match["space"], kind, alignment, count * kind.size, initializer)


def _parse_directives(text: str) -> dict[str, tuple[int, ...]]:
    directives = {}
    for name, numbers in re.findall(r"\.(\w+)([^.]*)", text):
        if name not in _TUNING_DIRECTIVES:
            raise EmulatorError(f"unknown directive .{name}")
        directives[name] = tuple(parse_integer(number.strip()) for number in numbers.split(","))
    return directives


def _parse_registers(text: str) -> dict[str, Type]:
    match = _REGISTERS.fullmatch(text)
    if not match:
        raise EmulatorError(f"cannot parse the declaration {text!r}")
    names = []
    for name, count in re.findall(rf"({IDENTIFIER})(?:<(\d+)>)?", match[2]):
        names += [f"{name}{number}" for number in range(int(count))] if count else [name]
    return dict.fromkeys(names, _parse_type(match[1]))


def _parse_statement(text: str, scope: Scope) -> Statement:
    match = _STATEMENT.fullmatch(text)
    if not match:
        raise EmulatorError(f"cannot parse {text!r}")
    guard, opcode, operands = match.groups()
    return Statement(" ".join(text.split()), guard, opcode, _OPERAND.findall("".join(operands.split())), scope)


def _parse_body(body: str, entry: ParsedEntry, scope: Scope) -> None:
    enclosing = []
    position = 0
    while position < len(body):
        item = _BODY_ITEM.match(body, position)
        if not item:
            raise EmulatorError(f"cannot parse {body[position:].strip()[:80]!r}")
        position = item.end()
        text = item["statement"]
        if item["brace"] == "{":
            enclosing.append(scope)
            scope = Scope(scope)
        elif item["brace"] == "}":
            scope = enclosing.pop()
        elif item["label"]:
            scope.labels[item["label"]] = len(entry.statements)
        elif text.startswith(".reg"):
            scope.registers |= _parse_registers(text)
        elif not text.startswith("."):
            entry.statements.append(_parse_statement(text, scope))
        elif not text.startswith(".pragma"):
            variable = _parse_variable(text)
            scope.variables[variable.name] = variable
            entry.variables.append(variable)
