"""The GPUs that a module is written for."""

from typing import NamedTuple

_HOPPER = 90


class Target(NamedTuple):
    """A module's target. The driver compiles the module for that compute capability and for any later one."""

    capability: int
    has_wgmma: bool = False
    """Whether the module uses `wgmma`. Only Hopper itself has it, so such a module runs on no later GPU."""
    copies_within_block: bool = False
    """Whether bulk copies say that they go to the block's own shared memory, which takes PTX 8.6.

    Otherwise they name the cluster's. For sm_120 that compiles to a call into the driver, which reserves gigabytes.
    """

    @property
    def name(self) -> str:
        return f"sm_{self.capability}{'a' * self.has_wgmma}"

    @property
    def version(self) -> str:
        if self.copies_within_block:
            return "8.6"
        return "8.0" if self.capability >= _HOPPER else "7.5"

    @property
    def has_bulk_copies(self) -> bool:
        return self.capability >= _HOPPER

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= _HOPPER
