"""Devices, streams, modules and launches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from qdequant.errors import NoDeviceError
from qdequant.structs import Struct

PASCAL = 60
"""The oldest compute capability that any kernel is written for."""
AMPERE = 80
"""The first compute capability with `cp.async` and `mma.m16n8k16`."""
HOPPER = 90
"""The first compute capability with clusters and dependent launch."""
BLACKWELL = 100
"""The first compute capability whose drivers all know PTX 8.6."""
_GENERATIONS = {PASCAL: "Pascal", AMPERE: "Ampere", HOPPER: "Hopper"}

DEFAULT_SHARED_BYTES = 48 * 1024
"""The shared memory that a block may have without asking."""
_DRIVER_SHARED_BYTES = 1024  # in each block

MAX_GRID_HEIGHT = 65535

Dimensions = tuple[int, int, int]


@dataclass(frozen=True)
class Properties:
    name: str
    compute_capability: int
    """The major and minor version as one number: 90 for sm_90."""
    multiprocessors: int
    shared_bytes_per_block: int
    """The most shared memory that `Module.entry` can grant."""
    shared_bytes_per_multiprocessor: int

    def blocks_that_fit(self, shared_bytes: int) -> int:
        """How many blocks of that size a multiprocessor's shared memory holds."""
        return self.shared_bytes_per_multiprocessor // (shared_bytes + _DRIVER_SHARED_BYTES)

    def shared_bytes_for(self, blocks: int) -> int:
        """The most shared memory that each block may have, if that many are to share a multiprocessor."""
        return min(self.shared_bytes_per_block, self.shared_bytes_per_multiprocessor // blocks - _DRIVER_SHARED_BYTES)

    def require(self, generation: int, what: str) -> None:
        if self.compute_capability < generation:
            raise NoDeviceError(
                f"{what} needs a GPU of compute capability {generation / 10} ({_GENERATIONS[generation]}) or later, "
                f"found {self.compute_capability / 10} ({self.name})"
            )


class Geometry(NamedTuple):
    """All of a launch but its kernel and its parameters."""

    grid: Dimensions
    block: Dimensions
    shared_bytes: int = 0
    cluster: Dimensions | None = None
    """The size of a cluster in blocks. From Hopper on."""
    dependent: bool = False
    """Whether the kernel may start before the one ahead ends, and waits by `griddepcontrol`. From Hopper on."""


class Kernel(Protocol):
    def launch(self, geometry: Geometry, parameters: Mapping[str, Any]) -> None:
        """Queues the kernel on the current stream."""


class Module(Protocol):
    def entry(self, name: str, parameters: Struct, max_shared_bytes: int = 0) -> Kernel:
        """A kernel that takes that struct, or its fields one by one. It keeps the module loaded.

        More shared memory than `DEFAULT_SHARED_BYTES` must be asked for here.
        """


Launches = Sequence[tuple[Kernel, Geometry]]
Chain = Callable[[Sequence[Any]], None]
"""Queues some kernels on the current stream, given an array or None for each of their pointers."""


class Recorder(Protocol):
    def record(self, work: Callable[[], object]) -> Callable[[], object]:
        """Makes a graph of the kernels that `work` launches, which do not run yet. Returns what queues the graph.

        Only kernels from `Module.entry` are recorded: copies and CuPy's own functions run at once. All of a recorder's
        graphs share their scratch, which lasts as long as it does. So they must not run together.
        """


class Driver(ABC):
    @abstractmethod
    def scope(self, stream: object, *arrays: Any) -> AbstractContextManager[object]:
        """Makes the arrays' device and `stream` current. `None` keeps the stream, and is skipped among arrays.

        The arrays may be any library's. Adopt them inside the scope, so that the stream waits for their producer.
        """

    @abstractmethod
    def current_device(self) -> int: ...

    @abstractmethod
    def properties(self) -> Properties: ...

    @abstractmethod
    def is_capturing(self) -> bool:
        """Whether the current stream is recording a CUDA graph."""

    @abstractmethod
    def load_ptx(self, text: str) -> Module:
        """The current device's one module for this PTX, which stays loaded."""

    @abstractmethod
    def load_cuda(self, source: str) -> Module:
        """A module with a constant bank of its own, which is unloaded some time after it is dropped.

        The self-contained C++ `source` is compiled only once.
        """

    @abstractmethod
    def compile_ptx(self, text: str) -> None:
        """Does the slow part of `load_ptx` ahead. Threads that call it run in parallel."""

    @abstractmethod
    def compile_cuda(self, source: str) -> None:
        """Does the slow part of `load_cuda` ahead. Threads that call it run in parallel."""

    @abstractmethod
    def recorder(self) -> Recorder: ...

    def aside(self, work: Callable[[], object]) -> Callable[[], None]:
        """In a graph, the kernels that `work` launches run beside those that follow. They must use no scratch.

        It gives what makes the next kernel wait for them.
        """
        work()
        return lambda: None

    @abstractmethod
    def new_stream(self) -> object:
        """A stream for `scope` that waits for no other."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for the current stream."""

    def record(self) -> Callable[[], None]:
        """Gives what waits for the work that the current stream has been given so far."""
        return self.synchronize

    @abstractmethod
    def attach(self, device: int) -> None:
        """Readies a thread of our own for work on that GPU, which then breaks no other thread's graph capture."""

    def chain(self, launches: Launches, parameters: Struct, numbers: Mapping[str, int]) -> Chain:
        """Joins launches whose kernels take the same parameters: pointers first, and then these numbers."""

        def launch(arrays: Sequence[Any]) -> None:
            values = dict(zip(parameters.names, arrays, strict=False), **numbers)
            for kernel, geometry in launches:
                kernel.launch(geometry, values)

        return launch

    @abstractmethod
    def torch_chain(self, launches: Launches, parameters: Struct, numbers: Mapping[str, int]) -> Chain:
        """As `chain`, for contiguous torch tensors. It runs on torch's current stream."""
