"""Lets a command that writes a file clean up when a signal ends it."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator

_ENDING_SIGNALS = [
    number for number in signal.Signals if number.name in ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGXCPU")
]


@contextlib.contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """These would end the command at once, and leave gigabytes of partial output behind. `nohup` still holds."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # the only one that may handle signals
            for number in _ENDING_SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    stack.callback(signal.signal, number, signal.signal(number, _unwind))
        yield


def _unwind(number: int, frame: object) -> None:
    if isinstance(sys.exception(), KeyboardInterrupt | SystemExit):  # a second signal must not cut the cleaning short
        return
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
