"""A loaded module: its variables, and launches of its kernels."""

import math
import operator
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .addresses import pack, place_module_variables
from .batch import Extents, Launch
from .errors import EmulatorError
from .grid import run_grid
from .kernel import Kernel
from .memory import DependentSpace, MappedSpace, Region
from .parser import ParsedModule

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_THREADS = 1024
_MAX_SHARED_BYTES = 227 * 1024  # an H100's


class _Program:
    """What all modules with the same text have in common."""

    def __init__(self, text: str) -> None:
        self._source = ParsedModule(text)
        self._kernels: dict[str, Kernel] = {}
        self.addresses = place_module_variables(list(self._source.variables.values()))

    def kernel(self, name: str) -> Kernel:
        if name not in self._kernels:
            self._kernels[name] = Kernel(self._source.entry(name), self.addresses)
        return self._kernels[name]


# A decoded kernel takes about 2 KB an instruction.
_load_program = lru_cache(maxsize=64)(_Program)


class Module:
    """PTX text with its own copy of the `.const` and `.global` variables."""

    def __init__(self, ptx_text: str) -> None:
        self._program = _load_program(ptx_text)
        self._variables: dict[str, list[Region]] = {"const": [], "global": []}
        for variable, address in self._program.addresses.items():
            self._variables[variable.space].append(Region(variable.name, address, variable.initial_bytes.copy()))

    def launch(
        self,
        name: str,
        grid: Sequence[int],
        block: Sequence[int],
        parameters: bytes,
        arrays: Mapping[str, NDArray[Any]],
        shared_bytes: int = 0,
        dependent: bool = False,
    ) -> None:
        """Runs a kernel to its end.

        `parameters` holds the kernel's parameters in turn, each aligned as it is declared. The kernel may touch no
        global memory but the `arrays`, whose names are for error messages, and the module's variables. In a
        `dependent` launch, a thread may touch the arrays only after its `griddepcontrol.wait`.
        """
        try:
            kernel = self._program.kernel(name)
            launch = self._prepare(kernel, grid, block, parameters, arrays, shared_bytes, dependent)
            with np.errstate(all="ignore"):
                run_grid(kernel, launch)
        except EmulatorError as error:
            raise EmulatorError(f"kernel {name}: {error}") from None

    def write_symbol(self, name: str, data: NDArray[Any]) -> None:
        """Copies the bytes of `data`, in C order, to the start of a `.const` or `.global` variable."""
        regions = {region.name: region for regions in self._variables.values() for region in regions}
        if name not in regions:
            raise EmulatorError(f"no variable {name}; the module has {', '.join(regions) or 'none'}")
        target = regions[name].data
        if data.nbytes > len(target):
            raise EmulatorError(f"{data.nbytes} bytes do not fit the {len(target)} bytes of {name}")
        target[: data.nbytes] = np.frombuffer(data.tobytes(), np.uint8)

    def _prepare(
        self,
        kernel: Kernel,
        grid: Sequence[int],
        block: Sequence[int],
        parameters: bytes,
        arrays: Mapping[str, NDArray[Any]],
        shared_bytes: int,
        dependent: bool,
    ) -> Launch:
        grid, block = _extents("grid", grid, _MAX_GRID), _extents("block", block, _MAX_BLOCK)
        _check_block(kernel, block)
        address_map = kernel.address_map
        available = _MAX_SHARED_BYTES - address_map.static_shared_bytes
        if not 0 <= shared_bytes <= available:
            raise EmulatorError(f"expected 0 to {available} bytes of dynamic shared memory, found {shared_bytes}")
        reachable = [Region.of_array(name, array) for name, array in arrays.items() if array.size]
        regions = {
            "global": reachable + self._variables["global"],
            "const": self._variables["const"],
            "param": _parameters(kernel, parameters),
        }
        spaces = {space: MappedSpace(space, members) for space, members in regions.items()}
        if dependent:
            spaces["global"] = DependentSpace("global", regions["global"])
        all_shared_bytes = address_map.static_shared_bytes + shared_bytes
        slot_count = len(kernel.symbols.initial_values)
        return Launch(
            grid,
            block,
            shared_bytes,
            all_shared_bytes,
            address_map.local_bytes,
            spaces,
            slot_count,
            kernel.is_asynchronous,
        )


def _in_three_dimensions(extents: Sequence[int]) -> Extents:
    return (*map(operator.index, extents), 1, 1)[:3]


def _extents(what: str, extents: Sequence[int], limits: Extents) -> Extents:
    if not 1 <= len(extents) <= 3 or not all(1 <= n <= limit for n, limit in zip(extents, limits, strict=False)):
        raise EmulatorError(f"expected a {what} of 1 to 3 extents between 1 and {limits}, found {tuple(extents)}")
    return _in_three_dimensions(extents)


def _check_block(kernel: Kernel, block: Extents) -> None:
    limit = min(_MAX_THREADS, math.prod(kernel.directives.get("maxntid", [_MAX_THREADS])))
    if math.prod(block) > limit:
        raise EmulatorError(f"expected at most {limit} threads in a block, found {math.prod(block)}")
    required = _in_three_dimensions(kernel.directives.get("reqntid", block))
    if block != required:
        raise EmulatorError(f"expected a block of {required}, found {block}")


def _parameters(kernel: Kernel, data: bytes) -> list[Region]:
    offsets, size = pack(kernel.parameters)
    if len(data) != size:
        raise EmulatorError(f"expected {size} bytes of parameters, found {len(data)}")
    addresses = kernel.address_map.addresses
    return [
        Region(parameter.name, addresses[parameter], np.frombuffer(data, np.uint8, parameter.size, at))
        for parameter, at in offsets.items()
    ]
