"""From a file to an engine: builds the layers, sizes their state, and compiles the kernels while the weights load."""

import contextlib
import functools
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from qdequant.device import Backend
from qdequant.errors import FormatError
from qdequant.files.model import StoredModel
from qdequant.kvcache.model_cache import MAX_DRAFTS
from qdequant.kvcache.settings import PerLayer
from qdequant.models.building import build_decoder
from qdequant.models.checkpoint.config import Config
from qdequant.models.engine.engine import Engine
from qdequant.models.engine.history import History
from qdequant.models.engine.runner import Runner
from qdequant.models.engine.sampler import Sampler
from qdequant.models.engine.scheduler import Scheduler
from qdequant.models.engine.shapes import MAX_STEP_ROWS, Int8Steps, Shapes
from qdequant.models.engine.state import PAGE_SIZE, StateStore
from qdequant.models.layers.context import LayerLoader, StateShapes
from qdequant.models.layers.precision import PromptPrecision
from qdequant.models.precompile import precompiling
from qdequant.models.sizing import FEW_SLOTS, Limits, Sizes, choose_sizes, costs_of, step_bytes
from qdequant.models.speculation import Speculation, plan_drafter
from qdequant.ops.linear.int8.plan import fewest_rows
from qdequant.sizes import round_up
from qdequant.tensor.packed import BYTE

_MIXED_STEP_PRODUCTS = 2**43
"""Some 30 ms on an H100. A step with decoding rows may have so many with weights, and as many in attention."""
_MIXED_STEP_ROWS = (256, 512, 1024, 2048)
_ROOMY_SHARE = 0.5
"""Weights that take more of the free memory leave their tables on the host, where a look-up costs hardly more."""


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


def load_engine(setup: Setup, speculation: Speculation) -> Loaded:
    """No step waits for a compiler. Speculation that nobody asked for never keeps a model from loading."""
    if speculation != Speculation("auto"):
        return _load(setup, speculation)
    attempts, causes = [speculation], list[str]()
    if setup.config.mtp_prefixes:
        attempts.append(Speculation("auto", skips_mtp=True))
    for attempt in attempts:
        try:
            loaded, lacking = _load(setup, attempt), "its MTP block"
            break
        except (MemoryError, FormatError, NotImplementedError) as error:
            causes.append(str(error))  # and not the error, whose frames hold the attempt's memory
    else:
        loaded, lacking = _load(setup, Speculation()), "speculation"
    if causes:
        warnings.warn(f"the model runs without {lacking}, which it failed to load with: {causes[0]}", stacklevel=3)
    return loaded


def _load(setup: Setup, speculation: Speculation) -> Loaded:
    backend, config, stored, limits, _, stream, progress, precision = setup
    decoder, loader = build_decoder(backend, config, stored, MAX_DRAFTS if speculation.kind else 0, precision)
    num_attending, mixed_scores = len(loader.states.attention), _mixed_step_scores(loader.states)
    plan = plan_drafter(loader, decoder, stored, speculation)
    all_weights = [loader.weights, *filter(None, [plan.weights])]
    if sum(weights.nbytes for weights in all_weights) > backend.memory.free_bytes() * _ROOMY_SHARE:
        for weights in all_weights:
            weights.keep_tables_on_host()
    bits = {name: _with_drafter(own, name, num_attending, loader.states) for name, own in setup.cache_bits.items()}
    int8 = _int8_steps(loader)
    step = step_bytes(config.hidden_size, decoder.vocab_size, loader.states, allows_int8=int8 is not None)
    try:
        costs = costs_of(backend, loader.states, sum(weights.nbytes for weights in all_weights), bits)
        sizes = choose_sizes(limits, costs, backend.memory.free_bytes(), step, config.context_length)
        state = StateStore(backend, loader.states, *sizes, **bits)
    except MemoryError as error:
        asked = f"capacity={limits.capacity} and max_sequences={limits.max_sequences or FEW_SLOTS}"
        raise MemoryError(f"{stored.path}: the cache does not fit with {asked}: {error}") from None

    longest, mixed_rows = min(config.context_length, sizes.capacity), _mixed_step_rows(loader.kernels.weights_per_token)
    most_rows = max(MAX_STEP_ROWS, round_up(state.num_slots, mixed_rows))
    most_rows = min(most_rows, longest * state.num_slots, state.num_pages * PAGE_SIZE)
    shapes = Shapes(state.num_slots, most_rows, config.num_experts > 0, state.max_drafts, int8)
    try:
        history_size = plan.history_size(longest, state.num_slots)
        history = History(loader.kernels, decoder.vocab_size, state.num_slots, history_size)
        sampler = Sampler(loader.kernels, decoder.vocab_size, history)
        drafter, decoders = plan.drafter(loader.kernels, history), [decoder, *filter(None, [plan.layers])]
        with precompiling(loader.kernels, decoders, state, shapes, progress):
            for weights in all_weights:
                weights.upload(backend, progress)
        backend.driver.synchronize()  # from here on, `stream` uses what this one has set up
        with backend.driver.scope(stream):
            runner = Runner(backend, decoder, sampler, state, shapes, drafter)
            if "auto" in limits:
                _reserve_scratch(backend, step)
    except MemoryError as error:
        cache = f"{state.nbytes:,} bytes, which a smaller capacity or max_sequences would lessen"
        raise MemoryError(f"{error}. The cache took {cache}") from None
    new_scheduler = functools.partial(
        Scheduler,
        max_rows=MAX_STEP_ROWS,
        max_rows_beside_decodes=mixed_rows,
        max_scores_beside_decodes=mixed_scores,
        draft_lengths=plan.lengths,
        int8=int8,
    )
    return Loaded(Engine(state, runner, new_scheduler), decoder.vocab_size, sizes)


def _with_drafter(bits: Any, name: str, num_attending: int, states: StateShapes) -> Any:
    """Widths that are given for each of the target's layers. A drafter's layers get the last one's."""
    widths = PerLayer.of(bits, name, num_attending, lambda width, _: width)
    return bits if widths.is_one else [*widths.values, *widths.values[-1:] * (len(states.attention) - num_attending)]


def _int8_steps(loader: LayerLoader) -> Int8Steps | None:
    if not any(spec.allows_int8 for spec in loader.kernels.products):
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
