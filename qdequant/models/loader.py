"""From a file to an engine: builds the layers, sizes their state, and compiles the kernels while the weights load."""

import collections
import contextlib
import functools
import logging
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from qdequant.byte_counts import gigabytes
from qdequant.device import Backend
from qdequant.device.host_memory import HostMemoryError, check_host_room
from qdequant.errors import FormatError
from qdequant.files.adapter import Adapter
from qdequant.files.model import StoredModel
from qdequant.kvcache.model_cache import MAX_DRAFTS
from qdequant.kvcache.settings import PerLayer
from qdequant.models.building import build_decoder
from qdequant.models.checkpoint.config import Config
from qdequant.models.checkpoint.weights import Weights
from qdequant.models.engine.engine import Engine
from qdequant.models.engine.history import History
from qdequant.models.engine.runner import Runner
from qdequant.models.engine.sampler import Sampler
from qdequant.models.engine.scheduler import Scheduler
from qdequant.models.engine.shapes import Int8Steps, Shapes
from qdequant.models.engine.state import PAGE_SIZE, StateStore
from qdequant.models.layers.context import LayerLoader, StateShapes
from qdequant.models.layers.decoder import Decoder
from qdequant.models.layers.experts.plan import ExpertPlan
from qdequant.models.layers.precision import PromptPrecision
from qdequant.models.placement import Demand, Placement, place
from qdequant.models.precompile import precompiling
from qdequant.models.sizing import FEW_SLOTS, Limits, Sizes, costs_of, step_bytes
from qdequant.models.speculation import DrafterPlan, Speculation, plan_drafter
from qdequant.ops.linear.int8.plan import fewest_rows
from qdequant.sizes import round_up
from qdequant.tensor.packed import BYTE

_MIXED_STEP_PRODUCTS = 2**43
"""Some 30 ms on an H100. A step with decoding rows may have so many with weights, and as many in attention."""
_MIXED_STEP_ROWS = (256, 512, 1024, 2048)

_log = logging.getLogger("qdequant")


class Loaded(NamedTuple):
    engine: Engine
    vocab_size: int
    sizes: Sizes


class Setup(NamedTuple):
    backend: Backend
    config: Config
    stored: StoredModel
    limits: Limits
    cache_bits: Mapping[str, Any]
    """`k_bits` and `v_bits`."""
    stream: object
    """The one that the engine must run on."""
    progress: bool
    prompt_precision: PromptPrecision
    expert_cache: int | None
    adapter: Adapter | None = None


class _Built(NamedTuple):
    decoder: Decoder
    loader: LayerLoader
    drafter: DrafterPlan
    bits: Mapping[str, Any]
    """The cache's widths, with the drafter's layers."""
    mixed_scores: int

    @property
    def all_weights(self) -> list[Weights]:
        return [self.loader.weights, *filter(None, [self.drafter.weights])]

    @property
    def gpu_bytes(self) -> int:
        return sum(weights.nbytes for weights in self.all_weights)

    @property
    def host_bytes(self) -> int:
        return sum(weights.host_bytes for weights in self.all_weights)


def load_engine(setup: Setup, speculation: Speculation) -> Loaded:
    """No step waits for a compiler. Speculation that nobody asked for never keeps a model from loading."""
    if speculation != Speculation("auto"):
        return _load(setup, speculation)
    attempts, causes = [speculation], list[str]()
    if setup.config.mtp_prefixes:
        attempts.append(Speculation("auto", skips_mtp=True))
    for attempt in attempts:
        try:
            loaded, lacking = _load(setup, attempt, is_optional=True), "its MTP block"
            break
        except (MemoryError, FormatError, NotImplementedError) as error:
            causes.append(str(error))  # and not the error, whose frames hold the attempt's memory
    else:
        loaded, lacking = _load(setup, Speculation()), "speculation"
    if causes:
        warnings.warn(f"the model runs without {lacking}, which it failed to load with: {causes[0]}", stacklevel=3)
    return loaded


def _build(setup: Setup, speculation: Speculation, plan: ExpertPlan | None = None) -> _Built:
    max_drafts, stored = MAX_DRAFTS if speculation.kind else 0, setup.stored
    decoder, loader = build_decoder(
        setup.backend, setup.config, stored, max_drafts, setup.prompt_precision, plan, setup.adapter
    )
    num_attending, mixed_scores = len(loader.states.attention), _mixed_step_scores(loader.states)
    drafter = plan_drafter(loader, decoder, stored, speculation)
    bits = {name: _with_drafter(own, name, num_attending, loader.states) for name, own in setup.cache_bits.items()}
    return _Built(decoder, loader, drafter, bits, mixed_scores)


def _demand(setup: Setup, built: _Built) -> Demand:
    config, states, tables = setup.config, built.loader.states, collections.Counter[str]()
    for weights in built.all_weights:
        tables.update(weights.table_bytes)
    costs = costs_of(setup.backend, states, built.gpu_bytes, built.bits)
    allows_int8 = built.loader.kernels.allows_int8
    step = functools.partial(step_bytes, config.hidden_size, built.decoder.vocab_size, states, allows_int8)
    return Demand(costs, tables, built.loader.experts.sizes, step, config.default_capacity, config.context_length)


def _place(setup: Setup, demand: Demand) -> Placement:
    return place(demand, setup.limits, setup.expert_cache, setup.backend.memory.free_bytes())


def _fits_without_speculation(setup: Setup) -> bool:
    return setup.expert_cache is None and not _place(setup, _demand(setup, _build(setup, Speculation()))).experts


def _load(setup: Setup, speculation: Speculation, is_optional: bool = False) -> Loaded:
    """Speculation that `is_optional` is not worth moving the experts to the host."""
    backend, config, stored, limits, _, stream, progress, *_ = setup
    built = _build(setup, speculation)
    built.loader.weights.adaptation.check_all_applied(built.loader.weights.taken)
    try:
        sizes, host_tables, expert_plan, step_rows = _place(setup, demand := _demand(setup, built))
        if expert_plan and is_optional and _fits_without_speculation(setup):
            raise MemoryError("the experts would have to stay on the host")
        state = StateStore(backend, built.loader.states, *sizes, **built.bits)
    except MemoryError as error:
        asked = f"capacity={limits.capacity} and max_sequences={limits.max_sequences or FEW_SLOTS}"
        raise MemoryError(f"{stored.path}: the cache does not fit with {asked}: {error}") from None
    if expert_plan:  # whose products are other kernels
        built = _build(setup, speculation, expert_plan)
    for weights in built.all_weights:
        weights.keep_on_host(host_tables)
    decoder, loader, plan, _, mixed_scores = built
    check_host_room(built.host_bytes)

    int8, step, longest = _int8_steps(loader), demand.step_bytes(step_rows), min(config.context_length, sizes.capacity)
    mixed_rows = _mixed_step_rows(loader.kernels.weights_per_token)
    most_rows = max(step_rows, round_up(state.num_slots, mixed_rows))
    most_rows = min(most_rows, longest * state.num_slots, state.num_pages * PAGE_SIZE)
    shapes = Shapes(state.num_slots, most_rows, config.num_experts > 0, state.max_drafts, int8)
    summary = expert_plan and _where_the_bytes_go(built, expert_plan, state, step)
    try:
        history_size = plan.history_size(longest, state.num_slots)
        history = History(loader.kernels, decoder.vocab_size, state.num_slots, history_size)
        sampler = Sampler(loader.kernels, decoder.vocab_size, history)
        drafter, decoders = plan.drafter(loader.kernels, history), [decoder, *filter(None, [plan.layers])]
        if expert_plan:
            loader.experts.allocate()
        with precompiling(loader.kernels, decoders, state, shapes, progress):
            for weights in built.all_weights:
                weights.upload(backend, progress)
            if expert_plan:
                loader.experts.fill()
        backend.driver.synchronize()  # from here on, `stream` uses what this one has set up
        with backend.driver.scope(stream):
            runner = Runner(backend, decoder, sampler, state, shapes, drafter, loader.experts)
            if "auto" in limits or expert_plan:
                _reserve_scratch(backend, step)
    except HostMemoryError:
        raise
    except MemoryError as error:
        cache = f"{state.nbytes:,} bytes, which a smaller capacity or max_sequences would lessen"
        raise MemoryError(f"{error}. The cache took {cache}") from None
    if summary:
        _log.warning("qdequant: %s", summary)
    new_scheduler = functools.partial(
        Scheduler,
        max_rows=step_rows,
        max_rows_beside_decodes=None if expert_plan else mixed_rows,  # each step would cross the bus again
        max_scores_beside_decodes=mixed_scores,
        draft_lengths=plan.lengths,
        int8=int8,
    )
    return Loaded(Engine(state, runner, new_scheduler), decoder.vocab_size, sizes)


def _where_the_bytes_go(built: _Built, plan: ExpertPlan, state: StateStore, step: int) -> str:
    table_bytes = built.host_bytes - plan.host_bytes
    tables = f" and {gigabytes(table_bytes)} of tables" if table_bytes else ""
    return (
        f"the host holds {gigabytes(plan.host_bytes)} of experts{tables}. The GPU caches {plan.share:.0%} of those "
        f"experts in {gigabytes(plan.pool.nbytes)}, beside "
        f"{gigabytes(built.gpu_bytes)} of other weights, "
        f"{gigabytes(state.nbytes)} of K/V cache and about {gigabytes(step)} to work in"
    )


def _with_drafter(bits: Any, name: str, num_attending: int, states: StateShapes) -> Any:
    """Widths that are given for each of the target's layers. A drafter's layers get the last one's."""
    widths = PerLayer.of(bits, name, num_attending, lambda width, _: width)
    return bits if widths.is_one else [*widths.values, *widths.values[-1:] * (len(states.attention) - num_attending)]


def _int8_steps(loader: LayerLoader) -> Int8Steps | None:
    if not loader.kernels.allows_int8:
        return None
    return Int8Steps(fewest_rows(loader.kernels.backend.driver.properties()), loader.prompt_precision == "int8")


def _reserve_scratch(backend: Backend, nbytes: int) -> None:
    """Leaves one block in the stream's pool to cut all scratch from. Else each longer step than before adds its own."""
    with contextlib.suppress(MemoryError):
        backend.memory.scratch((min(nbytes, backend.memory.free_bytes() // 2),), BYTE)


def _mixed_step_rows(weights_per_token: int) -> int:
    """The most rows of a step in which sequences decode beside a prefill."""
    fitting = [rows for rows in _MIXED_STEP_ROWS if rows * weights_per_token <= _MIXED_STEP_PRODUCTS]
    return max(fitting, default=_MIXED_STEP_ROWS[0])


def _mixed_step_scores(states: StateShapes) -> int:
    """The most scores of one head in such a step. Each is a product with a key and one with a value."""
    products = sum(2 * layer.num_heads * layer.head_dim for layer in states.attention if not layer.window)
    return _MIXED_STEP_PRODUCTS // max(products, 1)
