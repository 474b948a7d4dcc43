"""A model's sparse layers, and where their experts are."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from qdequant.device import Array
from qdequant.models.checkpoint.weights import Matrix, Resident, Weights
from qdequant.models.layers.delta_rule import Entries
from qdequant.models.layers.experts.fetcher import Fetcher, Guess, Prefetch
from qdequant.models.layers.experts.plan import ExpertPlan, LayerSize
from qdequant.models.layers.experts.pool import NONE, HostLayer, Pool
from qdequant.models.layers.experts.streaming import BANKS, Stream
from qdequant.models.layers.kernels import Kernels
from qdequant.ops.linear.call import ExpertPool
from qdequant.ops.linear.product import Turns
from qdequant.ptx import VECTOR_BYTES
from qdequant.sizes import round_up

_FEWEST_STREAMED_PICKS = 32
"""For each expert, on average. With fewer, a step leaves many unpicked, and fetches only what it needs."""
_MOST_GUESSING_ROWS = 64
"""A step with more rows waits for the bus so long that a head start is lost. Steps this short are always graphs."""
_FEWEST_GUESSED_MISSES = 0.25
"""In a layer, on average. With fewer, running the next router costs more than guessing gains."""


class Router(Protocol):
    x_dtype: str

    def picks(self, rows: Array) -> Array:
        """Each row's experts, the best first."""


class Lookups(NamedTuple):
    """Of the steps in which all sequences decode. An expert counts once in a step, however many rows pick it."""

    hits: int = 0
    misses: int = 0


class ExpertCache:
    """Without a `plan` it only notes the layers' sizes, from which one is made for building them again."""

    def __init__(self, kernels: Kernels, plan: ExpertPlan | None = None) -> None:
        self._kernels, self._memory, self.plan = kernels, kernels.backend.memory, plan
        self.sizes: list[LayerSize] = []
        self._layers: list[HostLayer] = []
        self._routers: list[Router] = []
        self._prefetch: Prefetch | None = None
        """What the last layer began for the next."""
        self._offsets: list[tuple[Resident, int]] = []
        """Each matrix's place in a slot."""
        self._num_target_layers = 0
        self._stream: Stream | None = None
        self._totals: Callable[[], npt.NDArray[Any]] = lambda: np.zeros(1 + len(Lookups._fields))

    @property
    def next_pool(self) -> ExpertPool | None:
        """What the products of the layer that is added next must read from."""
        return self.plan.pool if self.plan and self.plan.caches(self.plan.layers[len(self.sizes)]) else None

    def add(
        self, weights: Weights, matrices: Sequence[Matrix], router: Router, experts_per_token: int
    ) -> HostLayer | None:
        """Gives None for a layer whose experts stay on the GPU."""
        is_cached, experts = self.next_pool is not None, matrices[0].layout.shape[0]
        sizes = [round_up(matrix.layout.nbytes // experts, VECTOR_BYTES) for matrix in matrices]
        self.sizes.append(size := LayerSize(experts, experts_per_token, sum(sizes)))
        if not is_cached:
            return None
        first = self._layers[-1].numbers.stop if self._layers else 0
        self._layers.append(HostLayer(size, first, weights.interleave_on_host(matrices, sizes)))
        self._routers.append(router)
        self._offsets += zip((matrix.data for matrix in matrices), itertools.accumulate(sizes, initial=0), strict=False)
        return self._layers[-1]

    def end_target(self) -> None:
        """Any further layers are a drafter's."""
        self._num_target_layers = len(self._layers)

    def allocate(self) -> None:
        assert self.plan
        self._pool = Pool(self._memory, self.plan.pool, self._layers)
        self._fetcher = Fetcher(self._kernels, self._pool)
        for resident, offset in self._offsets:
            resident.array = self._pool.data[offset:]

    def fill(self) -> None:
        """Starts with an equal share of each layer, once the experts are on the host."""
        pool, total = self._pool, len(self._pool.slots)
        owners, taken = np.full(pool.shape.slots, NONE, np.int32), 0
        for layer in self._layers:
            count = min(layer.numbers.stop * pool.shape.slots // total - taken, layer.size.experts)
            experts = np.arange(count, dtype=np.int32)
            owners[taken : taken + count] = layer.first_expert + experts
            self._memory.copy_aside(pool.copies(layer, experts, taken + experts))()
            taken += count
        pool.assign(owners)

    def bring(self, layer: HostLayer, router_rows: Array, ids: Array, entries: Entries) -> Turns:
        """Has the picked experts in the pool. If they may not fit, they come in several turns."""
        if self._stream:
            slots = self._stream.slots_for(layer)
            return lambda: [slots]
        pool, experts, number = self._pool, range(layer.size.experts), self._layers.index(layer)
        bring = functools.partial(self._fetcher.bring, layer, ids, entries)
        if min(ids.size, len(experts)) <= pool.shape.slots:
            # A pass that failed may have left a prefetch behind.
            prefetch = self._prefetch if 0 < number < self._num_target_layers else None
            guess = self._guess(number + 1, router_rows)
            self._prefetch = bring(experts, is_counted=True, prefetch=prefetch, guess=guess)
            return lambda: [pool.slots[layer.numbers]]
        rounds = itertools.count()

        def turns() -> Iterator[Array]:
            is_first = next(rounds) == 0
            for first in experts[:: pool.shape.slots]:
                bring(experts[first : first + pool.shape.slots], is_counted=is_first)
                yield pool.slots[layer.numbers]

        return turns

    @contextlib.contextmanager
    def long_step(self, rows: int) -> Iterator[None]:
        """Around one pass of the target, outside a graph. It may wait for the stream."""
        layers = self._layers[: self._num_target_layers]
        if not layers or not self._suits_stream(layers[0].size, rows):
            yield
            return
        self._stream = Stream(self._memory, self._pool, layers)
        try:
            yield
        finally:
            stream, self._stream = self._stream, None
            stream.close()

    def lookups(self, waits: bool) -> Lookups:
        """Unless it `waits` for the stream, it gives the counts as they were at the last call."""
        if not self._layers:
            return Lookups()
        earlier, self._totals = self._totals, self._memory.download_later(self._pool.totals)
        return Lookups(*map(int, (self._totals if waits else earlier)()[1:]))

    def _guess(self, number: int, rows: Array) -> Guess | None:
        """A layer's router, on the rows that the one before has routed."""
        assert self.plan
        if number >= self._num_target_layers or len(rows) > _MOST_GUESSING_ROWS:
            return None
        layer, router = self._layers[number], self._routers[number]
        picks = min(len(rows) * layer.size.experts_per_token, layer.size.experts)
        pays = picks * self.plan.usual_miss_rate >= _FEWEST_GUESSED_MISSES
        is_possible = rows.dtype == router.x_dtype and self._fetcher.has_room_for_guesses(picks)
        return Guess(layer, router.picks(rows)) if pays and is_possible else None

    def _suits_stream(self, size: LayerSize, rows: int) -> bool:
        has_banks = self._pool.shape.slots >= BANKS * size.experts
        return has_banks and rows * size.experts_per_token >= _FEWEST_STREAMED_PICKS * size.experts
