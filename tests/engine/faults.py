"""Follows the lines that an engine runs, to count them or to raise an error at one."""

import contextlib
import sys
from pathlib import Path

import qdequant
from qdequant.models.engine.engine import Engine

_PACKAGE = str(Path(qdequant.__file__).parent)
_ENTRANCES = Engine.step, Engine.abort, Engine.take_outputs, Engine.has_work.fget, Engine._guarded
_UNGUARDED = {method.__code__ for method in _ENTRANCES}
"""These only pass work on. An error there would close the worker, and Ctrl-C never reaches its thread."""


@contextlib.contextmanager
def at_each_line(action):
    """Calls `action(frame)` before each line of the package. It ends if that raises."""

    def on_line(frame, event, argument):
        if event == "line":
            action(frame)
        return on_line

    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(_PACKAGE) else None)
    try:
        yield
    finally:
        sys.settrace(previous)


def count_lines(work):
    lines = []
    with at_each_line(lambda frame: lines.append(None)):
        work()
    return len(lines)


def raising(error, is_due):
    """Raises the error at the first line of an engine's work for whose frame `is_due` holds."""

    def action(frame):
        if frame.f_code not in _UNGUARDED and is_due(frame):
            raise error

    return at_each_line(action)
