"""Compiles every kernel that any step of a model may launch, in threads, while its weights load."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from qdequant.device import compiler, disk_cache
from qdequant.files.progress import progress_bar
from qdequant.models.engine.shapes import Shapes
from qdequant.models.engine.state import StateStore
from qdequant.models.layers.decoder import Decoder
from qdequant.models.layers.gather import FORMAT_NAMES
from qdequant.models.layers.kernels import Kernels
from qdequant.models.layers.mtp import MtpBlock
from qdequant.models.layers.products import Rows
from qdequant.ops.dequantize.kernel import PTX
from qdequant.ops.linear.texts import writers_digest

_MAX_COMPILERS = 32


@contextlib.contextmanager
def precompiling(
    kernels: Kernels,
    decoders: Sequence[Decoder | MtpBlock],
    state: StateStore,
    shapes: Shapes,
    progress: bool,
    cache_sources: Iterable[str] | None = None,
) -> Iterator[None]:
    """Compiles beside the body, and waits for that at its end. The compiler releases the GIL.

    Listing the products' kernels does not, and would hold up the upload. So a note on disk says that all are there.
    `cache_sources` take the place of the cache's own, for other steps than the engine's.
    """
    driver = kernels.backend.driver

    @functools.cache
    def note() -> str:
        sizes = shapes.row_sizes, shapes.head_sizes, shapes.int8_steps()
        return repr((compiler.version(), writers_digest(), driver.properties(), sizes, list(kernels.products)))

    def jobs() -> Iterator[Callable[[], object]]:
        for source in [*(cache_sources or state.kv_cache.sources), *kernels.cuda_sources]:  # the slowest first
            yield functools.partial(driver.compile_cuda, source)
        embeddings = {each.embedding.layout.format.name for each in decoders}
        for name in embeddings | kernels.table_formats | {FORMAT_NAMES[each.hidden_dtype] for each in decoders}:
            yield functools.partial(driver.compile_ptx, PTX[name])
        if disk_cache.recall(note()) is None:
            yield from (functools.partial(driver.compile_ptx, text) for text in _product_texts(kernels, shapes))

    threads = min(os.cpu_count() or 1, _MAX_COMPILERS) + 1  # one lists the jobs
    pool = ThreadPoolExecutor(threads, "qdequant-compile", driver.attach, (driver.current_device(),))
    try:
        listing = pool.submit(lambda: [pool.submit(job) for job in jobs()])
        yield
        unfinished = [future for future in listing.result() if not future.done() or future.exception()]
        with progress_bar("compile", len(unfinished), progress and bool(unfinished), unit="kernel") as advance:
            for future in as_completed(unfinished):
                future.result()
                advance(1)
        disk_cache.remembered(note(), bytes)
    finally:
        pool.shutdown(cancel_futures=True)


def _product_texts(kernels: Kernels, shapes: Shapes) -> Iterator[str]:
    seen, int8_steps = set(), shapes.int8_steps()
    for spec, product in kernels.products.items():
        sizes = [Rows(size) for size in (shapes.head_sizes if spec.is_output_head else shapes.row_sizes)]
        sizes += [Rows(*step) for step in int8_steps if spec.follows_precision]
        for rows in reversed(sizes):
            for text in product.texts(rows):
                if text not in seen:
                    seen.add(text)
                    yield text
