"""Loads a model for a text's chunks alone: with a cache of their size, and with no sampler, drafter or graphs."""

import functools
from collections.abc import Collection
from typing import NamedTuple

from qdequant.device import AMPERE, Backend, emulated_backend
from qdequant.device.host_memory import check_host_room
from qdequant.errors import warn_caller
from qdequant.files.adapter import read_adapter
from qdequant.files.model import StoredModel
from qdequant.kvcache.settings import DEFAULT_RECENT
from qdequant.kvcache.variant import RING_BITS
from qdequant.models.building import build_decoder, read_config
from qdequant.models.checkpoint.adaptation import fitted
from qdequant.models.engine.shapes import MAX_STEP_ROWS, Int8Steps
from qdequant.models.engine.state import PAGE_SIZE, StateStore, pages_for
from qdequant.models.layers.context import LayerLoader
from qdequant.models.layers.decoder import Decoder
from qdequant.models.layers.experts.plan import ExpertPlan
from qdequant.models.layers.precision import PromptPrecision
from qdequant.models.layers.products import Rows
from qdequant.models.options import AdapterOption, checked_adapter
from qdequant.models.placement import Demand, place
from qdequant.models.precompile import precompiling
from qdequant.models.scoring.chunk_runner import ChunkInputs, ChunkRunner
from qdequant.models.scoring.steps import ChunkSteps
from qdequant.models.sizing import KERNEL_BYTES, Limits, Sizes, costs_of, step_bytes
from qdequant.ops.linear.int8.plan import fewest_rows

_RING_STRIDE = 32
"""All rows of a step share the ring's boundary, which in decoding moves with each. So chunks advance by only so many
positions at a time, and the ring is longer by half as many, so the average row sees as much of it as in decoding."""


class Settings(NamedTuple):
    """Arguments of `Model`. The defaults are the most exact."""

    k_bits: int = 16
    v_bits: int = 16
    prompt_precision: PromptPrecision = "float16"
    expert_cache: int | None = None
    adapter: AdapterOption | None = None


class ChunkModel:
    """A checked file, which takes none of the GPU until it is loaded. It may be loaded many times."""

    def __init__(self, stored: StoredModel, context: int, settings: Settings) -> None:
        self._config, self._stored = read_config(stored)
        self.path, self.metadata, self._context, self._settings = stored.path, self._stored.metadata, context, settings
        adapter = settings.adapter
        self._adapter = None if adapter is None else fitted(read_adapter(*checked_adapter(adapter)), stored)
        self.description = self.path + (f" with the adapter {self._adapter.path}" if self._adapter else "")
        if context > (longest := self._config.context_length):
            raise ValueError(f"the context must be at most the {longest} tokens of {self.path}, found {context}")
        self._cache_options = {"k_bits": settings.k_bits, "v_bits": settings.v_bits}
        self._stride = min(context, MAX_STEP_ROWS)
        if min(settings.k_bits, settings.v_bits) < RING_BITS:
            if context > DEFAULT_RECENT:
                self._stride, self._cache_options["recent"] = _RING_STRIDE, DEFAULT_RECENT + _RING_STRIDE // 2
            else:
                warn_caller(
                    f"the cache reads its newest {DEFAULT_RECENT} positions at {RING_BITS} bits, "
                    f"so a context of {context} does not show what narrower widths cost"
                )
        self.chunks_in_step = MAX_STEP_ROWS // self._stride
        """How many run side by side, if there is memory for their caches."""
        self._few_slots = max(MAX_STEP_ROWS // context, 1)

        decoder, loader = self._build(planner := emulated_backend())
        loader.weights.adaptation.check_all_applied(loader.weights.taken)
        self.vocab_size, self.hidden_size, states = decoder.vocab_size, decoder.hidden_size, loader.states
        costs = costs_of(planner, states, loader.weights.nbytes, self._cache_options)
        step = functools.partial(
            step_bytes, self._config.hidden_size, self.vocab_size, states, loader.kernels.allows_int8
        )
        self._demand = Demand(costs, loader.weights.table_bytes, loader.experts.sizes, step, context, context)

    def usual_bytes(self, num_chunks: int) -> int:
        """The GPU memory in which it runs well, on batches of so many chunks."""
        return self._bytes_with(min(num_chunks, self._few_slots))

    def load(self, backend: Backend, batch_sizes: Collection[int], free_bytes: int, progress: bool) -> ChunkRunner:
        """`batch_sizes` are all the numbers of chunks that the runner will be given at once."""
        (gpu := backend.driver.properties()).require(AMPERE, "a model")
        num_slots = self._count_slots(max(batch_sizes), free_bytes)
        limits = Limits(self._capacity(num_slots), num_slots, has_prefix_cache=False)
        sizes, host_tables, expert_plan, _ = place(self._demand, limits, self._settings.expert_cache, free_bytes)
        decoder, loader = self._build(backend, plan=expert_plan)
        weights, kernels, experts = loader.weights, loader.kernels, loader.experts
        weights.keep_on_host(host_tables)
        if weights.nbytes + (cache_bytes := sizes.nbytes(self._demand.costs)) > free_bytes:
            raise MemoryError(
                f"its weights need {weights.nbytes:,} bytes of GPU memory and its cache {cache_bytes:,}, "
                f"found {max(free_bytes, 0):,} free"
            )
        check_host_room(weights.host_bytes)

        state = StateStore(backend, loader.states, *sizes, **self._cache_options)
        int8 = Int8Steps(fewest_rows(gpu), include_scores=True) if kernels.allows_int8 else None
        steps = ChunkSteps(batch_sizes, self._context, num_slots, self._stride, self._config.num_experts > 0, int8)
        inputs = ChunkInputs(backend.memory, state, steps)
        if expert_plan:
            experts.allocate()
        with precompiling(kernels, [decoder], state, steps, progress, inputs.cache_sources()):
            weights.upload(backend, progress)
            if expert_plan:
                experts.fill()
        if self._settings.prompt_precision != "float16":
            self._warn_unless_rounded(loader, steps)
        return ChunkRunner(backend, decoder, inputs, steps, experts)

    def _build(self, backend: Backend, plan: ExpertPlan | None = None) -> tuple[Decoder, LayerLoader]:
        precision = self._settings.prompt_precision
        return build_decoder(
            backend, self._config, self._stored, prompt_precision=precision, plan=plan, adapter=self._adapter
        )

    def _count_slots(self, num_chunks: int, free_bytes: int) -> int:
        """Experts that do not fit go to the host, and cross the bus in each step. So their steps stay long."""
        least = min(num_chunks, self._few_slots) if self._demand.experts else 1
        counts = range(min(num_chunks, self.chunks_in_step), least, -1)
        return next((count for count in counts if self._bytes_with(count) <= free_bytes), least)

    def _capacity(self, num_slots: int) -> int:
        return num_slots * pages_for(self._context) * PAGE_SIZE

    def _bytes_with(self, num_slots: int) -> int:
        demand, expert_cache = self._demand, self._settings.expert_cache
        on_host = 0 if expert_cache is None else max(demand.expert_bytes - expert_cache, 0)
        cache = Sizes(self._capacity(num_slots), num_slots, 0).nbytes(demand.costs)
        return demand.costs.weights - on_host + cache + demand.step_bytes(num_slots * self._stride) + KERNEL_BYTES

    def _warn_unless_rounded(self, loader: LayerLoader, steps: ChunkSteps) -> None:
        """Products take 8 bits only where that is faster, here as in a `Model`."""
        products = [product for spec, product in loader.kernels.products.items() if spec.allows_int8]
        asked = f"prompt precision {self._settings.prompt_precision!r}"
        if not products:
            warn_caller(f"{asked} multiplies nothing in 8 bits, since {self.path} has no matrix that it applies to")
            return
        for shape in sorted(steps.shapes):
            if not any(product.takes_int8(Rows(shape.rows, shape.exact_rows)) for product in products):
                warn_caller(
                    f"{asked} multiplies nothing in 8 bits in steps of {shape.rows:,} rows, since for the matrices of "
                    f"{self.path} that would be slower. With enough chunks a step has up to {MAX_STEP_ROWS:,}"
                )
                return
