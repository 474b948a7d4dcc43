"""Two operations hand one tensor's memory to another, and never reach `__torch_dispatch__`.

A read-only tensor has no memory, so the other would get a null pointer and crash the process. The import takes over.
"""

import torch

from qdequant.device import torch_internals
from qdequant.torch.read_only import ReadOnly, refuse_write


def _may_become_data(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    """Torch asks this before `tensor.data = data`."""
    if type(tensor) is not type(data) and (isinstance(tensor, ReadOnly) or isinstance(data, ReadOnly)):
        return False
    return bool(_MAY_BECOME_DATA.decompose(tensor, data))


def _set_within_storage(tensor: torch.Tensor, source: torch.Tensor, *geometry: object) -> torch.Tensor:
    """Does `tensor.set_(source, offset, size, stride)`."""
    if isinstance(tensor, ReadOnly):
        refuse_write("set_")
    return _SET.decompose(tensor, source._values_in_storage() if isinstance(source, ReadOnly) else source, *geometry)


_MAY_BECOME_DATA, _SET = torch_internals.data_assignment_check(), torch.ops.aten.set_.source_Tensor_storage_offset
_KERNELS = (
    torch_internals.intercept(_MAY_BECOME_DATA, _may_become_data),
    torch_internals.intercept(_SET, _set_within_storage),
)
