"""From a file to an engine: builds the layers, sizes their state, and compiles the kernels while the weights load."""

import contextlib
import functools
from typing import Any

from qdequant.device import Backend
from qdequant.files.model import StoredModel
from qdequant.models.building import build_decoder
from qdequant.models.checkpoint.config import Config
from qdequant.models.engine.engine import Engine
from qdequant.models.engine.runner import Runner
from qdequant.models.engine.sampler import Sampler
from qdequant.models.engine.scheduler import Scheduler
from qdequant.models.engine.shapes import MAX_STEP_ROWS, Shapes
from qdequant.models.engine.state import PAGE_SIZE, StateStore
from qdequant.models.layers.context import LayerLoader, StateShapes
from qdequant.models.precompile import precompiling
from qdequant.models.sizing import FEW_SLOTS, Costs, Limits, Sizes, fill_memory, for_capacity, step_bytes
from qdequant.sizes import round_up
from qdequant.tensor.packed import BYTE

_MIXED_STEP_PRODUCTS = 2**43
"""Some 30 ms on an H100. A step with decoding rows may have so many with weights, and as many in attention."""
_MIXED_STEP_ROWS = (256, 512, 1024, 2048)


def load_engine(
    backend: Backend,
    config: Config,
    stored: StoredModel,
    limits: Limits,
    stream: object,
    progress: bool,
    **cache_options: Any,
) -> tuple[Engine, int, Sizes]:
    """An engine that must run on `stream`, the vocabulary's size and the cache's. No step waits for a compiler."""
    decoder, loader = build_decoder(backend, config, stored)
    try:
        sizes = _choose_sizes(backend, loader, decoder.vocab_size, limits, cache_options)
        state = StateStore(backend, loader.states, *sizes, **cache_options)
    except MemoryError as error:
        asked = f"capacity={limits.capacity} and max_sequences={limits.max_sequences or FEW_SLOTS}"
        raise MemoryError(f"{stored.path}: the cache does not fit with {asked}: {error}") from None

    sampler = Sampler(loader.kernels, decoder.vocab_size, state.num_slots)
    mixed_rows = _mixed_step_rows(loader.kernels.weights_per_token)
    most_rows = max(MAX_STEP_ROWS, round_up(state.num_slots, mixed_rows))
    longest = min(config.context_length, sizes.capacity)
    most_rows = min(most_rows, longest * state.num_slots, state.num_pages * PAGE_SIZE)
    shapes = Shapes(state.num_slots, most_rows, has_experts=config.num_experts > 0)
    try:
        with precompiling(loader.kernels, decoder, state, shapes, progress):
            loader.weights.upload(backend, progress)
        backend.driver.synchronize()  # from here on, `stream` uses what this one has set up
        with backend.driver.scope(stream):
            runner = Runner(backend, decoder, sampler, state, shapes)
            if "auto" in limits:
                _reserve_scratch(backend, step_bytes(config.hidden_size, decoder.vocab_size, loader.states))
    except MemoryError as error:
        cache = f"{state.nbytes:,} bytes, which a smaller capacity or max_sequences would lessen"
        raise MemoryError(f"{error}. The cache took {cache}") from None
    new_scheduler = functools.partial(
        Scheduler,
        max_rows=MAX_STEP_ROWS,
        max_rows_beside_decodes=mixed_rows,
        max_scores_beside_decodes=_mixed_step_scores(loader.states),
    )
    return Engine(state, runner, new_scheduler), decoder.vocab_size, sizes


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


def _choose_sizes(
    backend: Backend, loader: LayerLoader, vocab_size: int, limits: Limits, cache_options: dict[str, Any]
) -> Sizes:
    smallest = StateStore(backend, loader.states, 1, 1, 0, **cache_options)
    costs = Costs(loader.weights.nbytes, smallest.kv_cache.page_bytes, max(smallest.slot_bytes, 1))
    if "auto" not in limits:
        return for_capacity(limits, costs, backend.memory.free_bytes())
    step = step_bytes(loader.config.hidden_size, vocab_size, loader.states)
    return fill_memory(limits, costs, backend.memory.free_bytes(), step, loader.config.context_length)
