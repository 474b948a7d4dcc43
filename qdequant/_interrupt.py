"""Lets Ctrl-C end the `qdequant` command without a traceback. A program that imports the library is left alone.

Python imports the whole package before it runs the command, so this must be the first of its modules.
"""

import os
import signal
import sys

INTERRUPTED = 128 + signal.SIGINT
"""What a shell reports for a process that Ctrl-C ends."""


def _is_the_command() -> bool:
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # as it is until Python has found the module
        return sys.orig_argv[-len(sys.argv) :][:1] in (["qdequant"], ["-mqdequant"])
    return os.path.basename(program) in ("qdequant", "qdequant.exe")  # noqa: PTH119 (pathlib is slow to import)


if _is_the_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    # An exception would not do: an extension module that is being imported turns it into an ImportError.
    signal.signal(signal.SIGINT, lambda number, frame: os._exit(INTERRUPTED))
