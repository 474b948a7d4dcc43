"""From a file to an engine: builds the layers, sizes their state, and compiles the kernels while the weights load."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from qdequant.device import Backend
from qdequant.files.model import StoredModel
from qdequant.files.progress import progress_bar
from qdequant.models.arch import ARCHITECTURES
from qdequant.models.checkpoint.config import Config
from qdequant.models.checkpoint.spellings import respell
from qdequant.models.checkpoint.weights import Weights
from qdequant.models.engine.engine import Engine
from qdequant.models.engine.runner import Runner, hidden_format
from qdequant.models.engine.sampler import Sampler
from qdequant.models.engine.scheduler import Scheduler
from qdequant.models.engine.shapes import MAX_STEP_ROWS, Shapes
from qdequant.models.engine.state import PAGE_SIZE, StateStore, pages_for
from qdequant.models.layers.context import LayerLoader, StateShapes
from qdequant.models.layers.decoder import Decoder
from qdequant.models.layers.kernels import Kernels
from qdequant.ops.dequantize.kernel import PTX
from qdequant.ops.linear.texts import module_text
from qdequant.sizes import round_up

_MAX_COMPILERS = 32
_MIXED_STEP_PRODUCTS = 2**43
"""Rows times weights. An H100 takes some 30 ms for so many, which is how long a prefill may hold up decoding."""
_MIXED_STEP_ROWS = (256, 512, 1024, 2048)
_MIN_SNAPSHOTS, _MAX_SNAPSHOTS = 2, 1024
_SNAPSHOTS_PER_SLOT, _SPARE_SNAPSHOTS = 2, 6


class Limits(NamedTuple):
    capacity: int
    max_sequences: int
    has_prefix_cache: bool


def read_config(stored: StoredModel) -> tuple[Config, StoredModel]:
    """The config, and the model as llama.cpp spells it."""
    metadata, stored = respell(stored)
    name = metadata.get("general.architecture")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise NotImplementedError(f"the architecture must be one of {', '.join(ARCHITECTURES)}, found {name!r}")
    return Config(metadata, name), stored


def build_decoder(backend: Backend, config: Config, stored: StoredModel) -> tuple[Decoder, LayerLoader]:
    """Checks every tensor, and uploads none yet."""
    loader = LayerLoader(config, Weights(stored), Kernels(backend), StateShapes())
    decoder = ARCHITECTURES[config.architecture](loader)
    if not loader.states.attention:
        raise NotImplementedError(f"at least one layer must attend, found none among {max(config.num_layers, 0)}")
    loader.weights.ignore_layers(range(config.num_layers, config.num_stored_layers))
    loader.weights.refuse_untaken(config.architecture)
    return decoder, loader


def load_engine(
    backend: Backend,
    config: Config,
    stored: StoredModel,
    limits: Limits,
    stream: object,
    progress: bool,
    **cache_options: Any,
) -> tuple[Engine, int]:
    """An engine that must run on `stream`, and the size of the vocabulary. No step of it waits for a compiler."""
    decoder, loader = build_decoder(backend, config, stored)
    sampler = Sampler(loader.kernels, decoder.vocab_size, limits.max_sequences)
    try:  # before the weights, which take far longer to find that they do not fit
        state = _allocate_state(backend, loader, limits, cache_options)
    except MemoryError as error:
        sizes = f"capacity={limits.capacity} and max_sequences={limits.max_sequences}"
        raise MemoryError(f"{stored.path}: the cache does not fit with {sizes}: {error}") from None

    mixed_rows = _mixed_step_rows(loader.kernels.weights_per_token)
    most_rows = max(MAX_STEP_ROWS, round_up(limits.max_sequences, mixed_rows))
    longest = min(config.context_length, limits.capacity)
    shapes = Shapes(limits.max_sequences, min(most_rows, longest * limits.max_sequences, state.num_pages * PAGE_SIZE))
    try:
        with _compiling(backend, _compile_jobs(loader.kernels, decoder, state, shapes), progress):
            loader.weights.upload(backend, progress)
        backend.driver.synchronize()
        with backend.driver.scope(stream):
            runner = Runner(backend, decoder, sampler, state, shapes)
            runner.record_usual_graphs()
    except MemoryError as error:
        cache = f"{state.nbytes:,} bytes, which a smaller capacity or max_sequences would lessen"
        raise MemoryError(f"{error}. The cache took {cache}") from None
    new_scheduler = functools.partial(Scheduler, max_rows=MAX_STEP_ROWS, max_rows_beside_decodes=mixed_rows)
    return Engine(state, runner, new_scheduler), decoder.vocab_size


def _mixed_step_rows(weights_per_token: int) -> int:
    """The most rows of a step in which sequences decode beside a prefill."""
    fitting = [rows for rows in _MIXED_STEP_ROWS if rows * weights_per_token <= _MIXED_STEP_PRODUCTS]
    return max(fitting, default=_MIXED_STEP_ROWS[0])


def _allocate_state(backend: Backend, loader: LayerLoader, limits: Limits, cache_options: dict[str, Any]) -> StateStore:
    """Snapshots get an eighth of the pages' bytes, or two for each slot, but at most a quarter of the spare memory."""
    capacity, num_slots, has_prefix_cache = limits
    num_snapshots = 0
    if has_prefix_cache:
        smallest = StateStore(backend, loader.states, 1, 1, 0, **cache_options)
        slot_bytes, pool_bytes = max(smallest.slot_bytes, 1), pages_for(capacity) * smallest.kv_cache.page_bytes
        wanted = max(pool_bytes // 8 // slot_bytes, _SNAPSHOTS_PER_SLOT * num_slots + _SPARE_SNAPSHOTS)
        spare_bytes = backend.memory.free_bytes() - loader.weights.nbytes - pool_bytes - num_slots * slot_bytes
        num_snapshots = max(min(wanted, spare_bytes // 4 // slot_bytes, _MAX_SNAPSHOTS), _MIN_SNAPSHOTS)
    return StateStore(backend, loader.states, capacity, num_slots, num_snapshots, **cache_options)


def _compile_jobs(
    kernels: Kernels, decoder: Decoder, state: StateStore, shapes: Shapes
) -> Iterator[Callable[[], object]]:
    """A job for each kernel that any step may launch, the slowest first."""
    driver = kernels.backend.driver
    for source in [*state.kv_cache.sources, *kernels.cuda_sources]:
        yield functools.partial(driver.compile_cuda, source)
    for name in {decoder.embedding.layout.format.name, hidden_format(decoder)}:
        yield functools.partial(driver.load_ptx, PTX[name])
    seen = set()
    for spec, product in kernels.products.items():
        for rows in shapes.head_sizes if spec.is_output_head else shapes.row_sizes:
            for kernel in (kernel for part in product.plan(rows) for kernel in part.kernels):
                if (text := module_text(kernel, keep_on_disk=True)) not in seen:
                    seen.add(text)
                    yield functools.partial(driver.load_ptx, text)


@contextlib.contextmanager
def _compiling(backend: Backend, jobs: Iterator[Callable[[], object]], progress: bool) -> Iterator[None]:
    """Runs the jobs in threads beside the body, and waits for them at its end. The compilers release the GIL."""
    driver = backend.driver
    threads = min(os.cpu_count() or 1, _MAX_COMPILERS) + 1
    pool = ThreadPoolExecutor(threads, "qdequant-compile", driver.attach, (driver.current_device(),))
    try:
        listing = pool.submit(lambda: [pool.submit(job) for job in jobs])
        yield
        unfinished = [future for future in listing.result() if not future.done() or future.exception()]
        with progress_bar("compile", len(unfinished), progress and bool(unfinished), unit="kernel") as advance:
            for future in unfinished:
                future.result()
                advance(1)
    finally:
        pool.shutdown(cancel_futures=True)
