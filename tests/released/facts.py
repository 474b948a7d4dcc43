"""The public interface as a list of facts, worded so that an addition leaves every earlier one true.

`python -m tests.released.facts > tests/released/interface.txt` records a release, and needs PyTorch.
"""

import argparse
import inspect
import re
from inspect import Parameter
from unittest import mock

import qdequant
from qdequant.cli import main

PROTOCOLS = ("__contains__", "__enter__", "__exit__", "__getitem__", "__hash__", "__iter__", "__len__")


def core_facts():
    for name in qdequant.__all__:
        value = getattr(qdequant, name)
        yield from (class_facts if isinstance(value, type) else function_facts)(name, value)
    yield f"__version__ is a {type(qdequant.__version__).__name__}"
    yield from command_facts("$ qdequant", find_parser())


def torch_facts():
    """Each starts with "torch.". Of the members of `Packed`, only those that the manual names are a promise."""
    import torch

    from qdequant import torch as ours

    for name in ours.__all__:
        yield from function_facts(f"torch.{name}", getattr(ours, name))
    if issubclass(ours.Packed, torch.Tensor):
        yield "torch.Packed derives from torch.Tensor"
    for name in "dequantize", "nbytes", "packed_bytes", "qtype":
        yield from member_facts(f"torch.Packed.{name}", getattr(ours.Packed, name))
    for name in "dequantize", "linear":
        arguments = getattr(torch.ops.qdequant, name).default._schema.arguments
        yield from function_facts(f"torch.ops.qdequant.{name}", inspect.Signature(map(as_parameter, arguments)))


def as_parameter(argument):
    """An argument of a torch operator's schema, as Python's `inspect` describes one."""
    kind = Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD
    default = argument.default_value if argument.has_default_value() else Parameter.empty
    return Parameter(argument.name, kind, default=default)


def broken_facts(released, current):
    """A call may come to require fewer of its arguments. Every other fact must stay as it is."""
    current = set(current)
    required = dict(filter(None, map(requirement, current)))

    def holds(fact):
        name, arguments = requirement(fact) or (None, None)
        return fact in current or (name in required and required[name] <= arguments)

    return [fact for fact in released if not holds(fact)]


def requirement(fact):
    found = re.fullmatch(r"(.+) requires \((.*)\)", fact)
    return found and (found[1], set(found[2].split(", ")) - {""})


def function_facts(name, function):
    signature = function if isinstance(function, inspect.Signature) else inspect.signature(function)
    parameters = list(signature.parameters.values())
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{name} requires ({', '.join(sorted(required))})"
    for place, parameter in enumerate(parameters):
        position = f" at {place}" if parameter.kind < parameter.VAR_POSITIONAL else ""
        for default in dict.fromkeys([parameter.default, parameter.empty]):
            shown = parameter.replace(annotation=parameter.empty, default=default)
            yield f"{name} takes {shown}, {parameter.kind.description}{position}"


def class_facts(name, cls):
    yield f"{name} is a class"
    for base in cls.__mro__[1:-1]:
        if not is_ours(base) or base.__name__ in qdequant.__all__:
            yield f"{name} derives from {base.__name__}"
    if issubclass(cls, BaseException):  # whose other members are Python's
        return
    if is_ours(cls.__init__):
        yield from function_facts(name, cls)
    yield from (f"{name} has {protocol}" for protocol in PROTOCOLS if getattr(cls, protocol, None))
    for member_name, member in inspect.getmembers(cls):
        if not member_name.startswith("_"):
            yield from member_facts(f"{name}.{member_name}", member)


def member_facts(name, member):
    yield f"{name} is a {'method' if callable(member) else 'property'}"
    if callable(member) and is_ours(member):
        yield from function_facts(name, member)


def is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] in ("qdequant", "tests")


def find_parser():
    """The one that `main` asks, wherever it is built."""
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit) as parse:
        try:
            main([])
        except SystemExit:
            return parse.call_args.args[0]
    raise AssertionError("main returned without parsing")


def command_facts(name, parser):
    positionals = [action for action in parser._actions if not action.option_strings]
    labels = {action: action.option_strings or [f"argument {positionals.index(action)}"] for action in parser._actions}
    required = sorted(
        names[-1] for action, names in labels.items() if action.required and action.nargs not in ("?", "*")
    )
    yield f"{name} requires ({', '.join(required)})"
    for action, names in labels.items():
        if action.nargs == argparse.PARSER:
            for command, subparser in action.choices.items():
                yield from command_facts(f"{name} {command}", subparser)
            continue
        for label in names:
            yield f"{name} takes {label}, with nargs={action.nargs!r} and default={action.default!r}"
            if action.nargs != 0:
                yield from (f"{name} {label} may be {choice}" for choice in action.choices or ["anything"])


if __name__ == "__main__":
    print(*core_facts(), *torch_facts(), sep="\n")
