"""The GPUs that a module is written for."""

from typing import NamedTuple

_HOPPER = 90


class Target(NamedTuple):
    """The driver compiles a module for that compute capability and for any later one."""

    capability: int
    has_wgmma: bool = False
    """Only Hopper itself has it, so such a module runs on no later GPU."""

    @property
    def name(self) -> str:
        return f"sm_{self.capability}{'a' * self.has_wgmma}"

    @property
    def version(self) -> str:
        return "8.0" if self.capability >= _HOPPER else "7.5"

    @property
    def has_bulk_copies(self) -> bool:
        return self.capability >= _HOPPER

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= _HOPPER
