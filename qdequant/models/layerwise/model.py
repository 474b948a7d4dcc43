"""Turns a model's loops round: each block runs on many chunks before the next begins."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from qdequant.device import AMPERE, Array, Backend
from qdequant.device.host_memory import check_host_room
from qdequant.dtypes import FLOAT32
from qdequant.files.model import StoredModel
from qdequant.files.progress import progress_bar
from qdequant.models.building import build_decoder, read_config
from qdequant.models.checkpoint.names import EMBEDDING
from qdequant.models.engine.shapes import MAX_HEAD_ROWS, MAX_STEP_ROWS, Int8Steps
from qdequant.models.layers.attention import Attention, SharedAttention
from qdequant.models.layers.context import ForwardContext
from qdequant.models.layers.decoder import Block
from qdequant.models.layers.linear import Linear
from qdequant.models.layers.norm import Residual
from qdequant.models.layerwise.inputs import ChunkInputs, cache_sizes
from qdequant.models.layerwise.matrices import StreamedMatrices
from qdequant.models.layerwise.settings import Settings
from qdequant.models.layerwise.steps import Chunks, ChunkStep, ChunkSteps, even_parts
from qdequant.models.options import checked_adapter
from qdequant.models.precompile import precompiling
from qdequant.models.sizing import KERNEL_BYTES, costs_of, step_bytes
from qdequant.ops.linear.int8.plan import fewest_rows
from qdequant.sizes import round_up

PASS_BYTES = 2**33
"""The most activations in one pass over the file. Computing so many takes far longer than uploading the weights."""
_BATCH_SHARE = 0.5
"""The most that a batch's cache and step may take, of the memory that the matrices leave."""
_ACTIVATION_SHARE = 0.6
"""Of what is left after that. The rest is for whatever observes a stage."""


class ProductInput(NamedTuple):
    linear: Linear
    x: Array
    """Without the rows that pad the step."""
    ids: Array
    """For a stack, the matrix that each row of the result meets."""


Observe = Callable[[ProductInput], None]


class Activations(NamedTuple):
    """Those of a batch of chunks between two stages, for each of its steps."""

    chunks: Chunks
    steps: Sequence[ChunkStep]
    residuals: list[Residual]
    kept: list[dict[object, object]]

    def copy(self) -> "Activations":
        """Blocks change the residual's values in place, and only read its branch and what they keep."""
        residuals = [own._replace(values=None if own.values is None else own.values.copy()) for own in self.residuals]
        return self._replace(residuals=residuals, kept=[dict(own) for own in self.kept])

    def values_at(self, positions: range) -> Iterator[Array]:
        """The residual's rows at those positions of one chunk after another, in contiguous pieces."""
        for chunk in range(len(self.chunks)):
            for (_, own), residual in zip(self.steps, self.residuals, strict=True):
                first, stop = max(own.start, positions.start), min(own.stop, positions.stop)
                if first < stop:
                    yield residual.values[chunk * len(own) + first - own.start :][: stop - first]


class LayerwiseModel:
    """A stage is a block, or a run of blocks that share keys and values."""

    def __init__(
        self, backend: Backend, stored: StoredModel, chunks: Chunks, settings: Settings, progress: bool
    ) -> None:
        """It only checks and plans. The `chunks` must be within the model's context length."""
        (gpu := backend.driver.properties()).require(AMPERE, "a model")
        self.backend, self.chunks, self.progress, self.path = backend, chunks, progress, stored.path
        config, respelled = read_config(stored)
        self.file_names = _file_names(stored, respelled)
        """The file's name for each tensor that has the same columns there."""
        adapter = checked_adapter(settings.adapter, stored)
        self.description = self.path + (f" with the adapter {adapter.path}" if adapter else "")
        self._decoder, loader = build_decoder(
            backend, config, respelled, 0, settings.prompt_precision, adapter=adapter, observer=self._before_product
        )
        self.kernels, self._states, weights = loader.kernels, loader.states, loader.weights
        self.vocab_size, self._hidden_size = self._decoder.vocab_size, config.hidden_size
        weights.adaptation.check_all_applied(weights.taken)
        if (highest := int(chunks.max())) >= self.vocab_size:
            raise ValueError(f"{self.path} must embed the text's token {highest}, found {self.vocab_size} embeddings")
        self.stages: list[Block] = [self._embed, *_with_shared_caches_joined(self._decoder.blocks), self._finish]
        self._observe: Observe | None = None
        self._real_rows = 0

        weights.keep_on_host(weights.table_bytes.keys() - {EMBEDDING})
        self.matrices, self._weights = StreamedMatrices(backend, respelled, weights), weights
        row_bytes = 2 * self._decoder.hidden_size * FLOAT32.itemsize + self._states.kept_row_bytes
        self.chunk_bytes = row_bytes * chunks.shape[1]
        """What a chunk's activations take between two stages."""
        stride, self._cache_options = settings.stride_and_cache_options(chunks.shape[1])
        stride = min(stride, MAX_STEP_ROWS)
        num_slots, self.most_chunks = self._share_out_memory(stride)
        int8 = Int8Steps(fewest_rows(gpu), include_scores=True) if self.kernels.allows_int8 else None
        self.steps = ChunkSteps(chunks, self.most_chunks, num_slots, stride, config.num_experts > 0, int8)
        settings.warn_if_int8_goes_unused(self.path, self.kernels, self.steps.shapes)

    def observe(self, chunks: Chunks, observe: Observe, label: str | None, with_head: bool) -> Iterator[None]:
        """Shows the input of every product, and yields after each stage. All the chunks are in flight at once.

        `label` is that of a progress bar.
        """
        batches, stages = self._start_all(chunks), [*self.stages, *with_head * [self._through_head]]
        with progress_bar(label or "", len(stages), self.progress and bool(label), unit="block") as count:
            for stage in stages:
                self._advance_all(batches, stage, observe)
                yield
                count(1)
        self.matrices.free_all()

    def hidden_states(self, chunks: Chunks, kept: range, count_stages: Callable[[int], object]) -> Array:
        """Those at the `kept` positions of one chunk after another, padded to a multiple of `steps.head_rows`."""
        batches, memory = self._start_all(chunks), self.backend.memory
        for stage in self.stages:
            self._advance_all(batches, stage)
            count_stages(1)
        del self._inputs
        shape = round_up(len(chunks) * len(kept), self.steps.head_rows), self._decoder.hidden_size
        rest = out = memory.scratch(shape, self._decoder.hidden_dtype)
        for piece in (piece for batch in batches for piece in batch.values_at(kept)):
            memory.copy(rest[: len(piece)], piece)
            rest = rest[len(piece) :]
        return out

    def start(self, chunks: Chunks) -> Activations:
        steps = self.steps.of_batch(len(chunks))
        return Activations(chunks, steps, [Residual(None)] * len(steps), [{} for _ in steps])

    def advance(self, batch: Activations, stage: Block, observe: Observe | None = None) -> None:
        self._observe = observe
        for number, step in enumerate(batch.steps):
            context, self._real_rows = self._inputs.begin(batch.chunks, step), step.rows
            batch.residuals[number] = stage(batch.residuals[number], context._replace(kept=batch.kept[number]))
        self._observe = None

    def hidden_slices(self, batch: Activations) -> list[Array]:
        """The last stage's result, in pieces for `logits`."""
        pairs = zip(batch.residuals, batch.steps, strict=True)
        return [piece for residual, step in pairs for piece in _head_slices(residual.values[: step.rows])]

    def logits(self, hidden: Array) -> Array:
        return self._decoder.logits(hidden)

    @functools.cached_property
    def _inputs(self) -> ChunkInputs:
        """Readies the GPU for the first step. It is deleted where another model may run next, to free the cache."""
        inputs = ChunkInputs(self.backend, self._states, self.steps, self._cache_options)
        check_host_room(self._weights.host_bytes)
        sources = inputs.cache_sources()
        with precompiling(self.kernels, [self._decoder], inputs.state, self.steps, self.progress, sources):
            self._weights.upload(self.backend, progress=False)
        return inputs

    def _share_out_memory(self, stride: int) -> tuple[int, int]:
        """The most chunks in a batch, and in a pass. It refuses what the GPU cannot hold.

        The second is a power of two, so that it seldom changes with the free memory.
        """
        costs, context = costs_of(self.backend, self._states, 0, self._cache_options), self.chunks.shape[1]

        def batch_bytes(num_slots: int) -> int:
            shape = self._hidden_size, self.vocab_size, self._states, self.kernels.allows_int8
            return cache_sizes(num_slots, context).nbytes(costs) + step_bytes(*shape, num_slots * stride)

        joined_share = 1 - len(self.stages[1:-1]) / len(self._decoder.blocks)
        fixed = self.matrices.most_bytes(joined_share) + self._weights.nbytes + KERNEL_BYTES
        if (needed := fixed + batch_bytes(1) + self.chunk_bytes) > (free := self.backend.memory.free_bytes()):
            raise MemoryError(
                f"{self.path} needs {needed:,} bytes of GPU memory for one layer and one chunk, found {free:,}"
            )
        counts = range(min(MAX_STEP_ROWS // stride, len(self.chunks)), 1, -1)
        num_slots = next((count for count in counts if batch_bytes(count) <= _BATCH_SHARE * (free - fixed)), 1)
        pass_bytes = min(int(_ACTIVATION_SHARE * (free - fixed - batch_bytes(num_slots))), PASS_BYTES)
        return num_slots, 1 << max(pass_bytes // self.chunk_bytes, 1).bit_length() - 1

    def _start_all(self, chunks: Chunks) -> list[Activations]:
        return [self.start(chunks[own.start : own.stop]) for own in even_parts(len(chunks), self.steps.batch_chunks)]

    def _advance_all(self, batches: Sequence[Activations], stage: Block, observe: Observe | None = None) -> None:
        for batch in batches:
            self.advance(batch, stage, observe)
        self.matrices.end_stage()

    def _embed(self, _: Residual, context: ForwardContext) -> Residual:
        self.matrices.load(self._decoder.embedding, {EMBEDDING: self.vocab_size})
        return self._decoder.embed(context.tokens)

    def _finish(self, residual: Residual, context: ForwardContext) -> Residual:
        shape = len(context.tokens), self._decoder.hidden_size
        self._decoder.output.write_hidden(
            residual, hidden := self.backend.memory.scratch(shape, self._decoder.hidden_dtype)
        )
        return Residual(hidden)

    def _through_head(self, residual: Residual, context: ForwardContext) -> Residual:
        for hidden in _head_slices(residual.values[: self._real_rows]):
            self.logits(hidden)
        return residual

    def _before_product(self, linear: Linear, x: Callable[[], Array], ids: Array) -> None:
        is_gated = len(linear.matrices) > 1
        groups = [{name: rows} for name, rows in linear.parts.items()] if is_gated else [linear.parts]
        for matrix, parts in zip(linear.matrices, groups, strict=True):
            self.matrices.load(matrix, parts)
        if self._observe:
            self._observe(ProductInput(linear, x()[: self._real_rows], ids))


def _file_names(file: StoredModel, respelled: StoredModel) -> dict[str, str]:
    def without_rows(shape: tuple[int, ...]) -> tuple[int, ...]:
        return *shape[:-2], *shape[-1:]

    return {
        name: stored.name_in_file
        for name, stored in respelled.tensors.items()
        if without_rows(stored.entry.shape) == without_rows(file.tensors[stored.name_in_file].entry.shape)
    }


def _with_shared_caches_joined(blocks: Sequence[Block]) -> Sequence[Block]:
    """The cache holds one batch. So a layer that reads another's keys must run before the next batch replaces them."""
    sharing = [
        number
        for number, branch in enumerate(getattr(block, "branch", None) for block in blocks)
        if isinstance(branch, SharedAttention) or (isinstance(branch, Attention) and branch.is_shared)
    ]
    if not sharing:
        return blocks
    first, stop = sharing[0], sharing[-1] + 1
    return [*blocks[:first], functools.partial(_in_turn, blocks[first:stop]), *blocks[stop:]]


def _in_turn(blocks: Collection[Block], residual: Residual, context: ForwardContext) -> Residual:
    for block in blocks:
        residual = block(residual, context)
    return residual


def _head_slices(hidden: Array) -> list[Array]:
    return [hidden[first : first + MAX_HEAD_ROWS] for first in range(0, len(hidden), MAX_HEAD_ROWS)]
