"""The ways in which an instruction can touch memory."""

from enum import Enum


class Access(Enum):
    """PTX calls an access strong if it is volatile or atomic, or names an ordering. Flags are made of those."""

    READ = "read", False, False
    WRITE = "write", True, False
    STRONG_READ = "volatile or atomic read", False, True
    STRONG_WRITE = "volatile or atomic write", True, True
    PREFETCH = "prefetch", False, False

    def __init__(self, description: str, writes: bool, is_strong: bool) -> None:
        self.description = description
        self.writes = writes
        self.is_strong = is_strong

    def conflicts_with(self, other: "Access") -> bool:
        return (self.writes or other.writes) and not (self.is_strong and other.is_strong)
