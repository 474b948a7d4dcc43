"""What the emulator raises."""


class EmulatorError(RuntimeError):
    """PTX that cannot be run, a launch that hardware would refuse, or a fault in a kernel."""


class Fault(Exception):
    """One thread's illegal action. The scheduler reports it with the kernel and the instruction."""

    def __init__(self, message: str, thread: int) -> None:
        super().__init__(message)
        self.thread = thread
