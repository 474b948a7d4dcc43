"""Runs a model a block at a time over many chunks, so that only that block's matrices need to be on the GPU."""

import collections
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from qdequant.device import AMPERE, Array, Backend
from qdequant.device.host_memory import check_host_room
from qdequant.dtypes import FLOAT32
from qdequant.files.loading import upload
from qdequant.files.model import StoredModel
from qdequant.files.progress import progress_bar
from qdequant.models.building import build_decoder, read_config
from qdequant.models.checkpoint.weights import Matrix, Resident
from qdequant.models.engine.shapes import MAX_HEAD_ROWS, MAX_STEP_ROWS
from qdequant.models.engine.state import PAGE_SIZE, StateStore, pages_for
from qdequant.models.layers.attention import Attention, SharedAttention
from qdequant.models.layers.context import ForwardContext
from qdequant.models.layers.decoder import EMBEDDING, Block
from qdequant.models.layers.linear import Linear
from qdequant.models.layers.norm import Residual
from qdequant.models.precompile import precompiling
from qdequant.models.scoring.chunk_runner import ChunkInputs
from qdequant.models.scoring.steps import Chunks, ChunkStep, ChunkSteps, even_parts
from qdequant.models.sizing import step_bytes
from qdequant.tensor.layout import Layout, layout_of

_ACTIVATION_SHARE = 0.6
"""Of the memory that a stage leaves. The rest is for whatever observes it."""


class Location(NamedTuple):
    """Where a tensor lies on the GPU. Several may be stacked in one array."""

    resident: Resident
    offset: int
    layout: Layout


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


class LayerwiseModel:
    """A stage is a block, or a run of blocks that share keys and values. It uploads its matrices as it meets them."""

    def __init__(self, backend: Backend, stored: StoredModel, chunks: Chunks, progress: bool) -> None:
        backend.driver.properties().require(AMPERE, "a model")
        self.backend, self.chunks, self.progress, context = backend, chunks, progress, chunks.shape[1]
        config, self._stored = read_config(stored)
        if context > (longest := config.context_length):
            raise ValueError(f"the context must be at most the {longest} tokens of {stored.path}, found {context}")
        self.file_names = _file_names(stored, self._stored)
        """The file's name for each tensor that has the same columns there."""
        self._decoder, loader = build_decoder(backend, config, self._stored, observer=self._before_product)
        self.kernels, self.vocab_size, weights = loader.kernels, self._decoder.vocab_size, loader.weights
        if (highest := int(chunks.max())) >= self.vocab_size:
            raise ValueError(f"{stored.path} must embed the text's token {highest}, found {self.vocab_size} embeddings")
        weights.keep_on_host(weights.table_bytes.keys() - {EMBEDDING})
        check_host_room(weights.host_bytes)
        self._on_host = weights.withhold_matrices()
        self.loaded: dict[str, Location] = {}
        self._observe: Observe | None = None
        self._real_rows = 0

        self.batch_chunks, stride = min(max(MAX_STEP_ROWS // context, 1), len(chunks)), min(context, MAX_STEP_ROWS)
        sizes = set(map(len, even_parts(len(chunks), self.batch_chunks)))
        self._steps = ChunkSteps(sizes, context, self.batch_chunks, stride, config.num_experts > 0, int8=None)
        capacity = self.batch_chunks * pages_for(context) * PAGE_SIZE
        state = StateStore(backend, loader.states, capacity, self.batch_chunks, 0, k_bits=16, v_bits=16)
        self._inputs = ChunkInputs(backend.memory, state, self._steps)
        with precompiling(self.kernels, [self._decoder], state, self._steps, progress, self._inputs.cache_sources()):
            weights.upload(backend, progress=False)
        self.stages: list[Block] = [self._embed, *_with_shared_caches_joined(self._decoder.blocks), self._finish]
        working = self._stage_bytes() + step_bytes(config.hidden_size, self.vocab_size, loader.states)
        row_bytes = 2 * self._decoder.hidden_size * FLOAT32.itemsize + loader.states.kept_row_bytes
        fitting = int((backend.memory.free_bytes() - working) * _ACTIVATION_SHARE) // (row_bytes * context)
        self.most_chunks = 1 << max(fitting, 1).bit_length() - 1
        """For how many the GPU holds activations. As a power of two, it seldom changes with the free memory."""

    def observe(self, chunks: Chunks, observe: Observe, label: str | None, with_head: bool) -> Iterator[None]:
        """Shows the input of every product, and yields after each stage. All the chunks are in flight at once.

        `label` is that of a progress bar.
        """
        batches = [self.start(chunks[own.start : own.stop]) for own in even_parts(len(chunks), self.batch_chunks)]
        stages = [*self.stages, *with_head * [self._through_head]]
        with progress_bar(label or "", len(stages), self.progress and bool(label), unit="block") as advance:
            for stage in stages:
                for batch in batches:
                    self.advance(batch, stage, observe)
                self.unload()
                yield
                advance(1)

    def start(self, chunks: Chunks) -> Activations:
        steps = list(self._steps.of_batch(len(chunks)))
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

    def unload(self) -> None:
        for location in self.loaded.values():
            location.resident.array = None
        self.loaded.clear()

    def _stage_bytes(self) -> int:
        """The most that a stage's matrices take, with a probe's copy of one. It refuses what the GPU cannot hold."""
        sizes = {name: own.entry.nbytes for name, own in self._stored.tensors.items() if name.startswith("blk.")}
        blocks = collections.Counter[tuple[str, bool]]()
        for name, nbytes in sizes.items():
            blocks[name.split(".")[1], "ffn_" in name] += nbytes
        largest = max(sum(piece.size for piece in pieces) for pieces in self._on_host.values())
        joined = len(self._decoder.blocks) - len(self.stages[1:-1])
        most = max(*blocks.values(), largest, sum(sizes.values()) * joined // len(self._decoder.blocks))
        if (needed := most + largest) > (free := self.backend.memory.free_bytes()):
            raise MemoryError(f"{self._stored.path} needs {needed:,} bytes of GPU memory for one block, found {free:,}")
        return needed

    def _embed(self, _: Residual, context: ForwardContext) -> Residual:
        self._load(self._decoder.embedding, {EMBEDDING: self.vocab_size})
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
            self._load(matrix, parts)
        if self._observe:
            self._observe(ProductInput(linear, x()[: self._real_rows], ids))

    def _load(self, matrix: Matrix, parts: dict[str, int]) -> None:
        if matrix.data.array is not None:
            return
        [matrix.data.array] = upload(self.backend, self._stored, [self._on_host[matrix.data]], progress=False)
        (*stack, all_rows, columns), offset = matrix.layout.shape, 0
        for name, rows in parts.items():
            layout = layout_of(matrix.layout.format, (*stack, rows, columns), matrix.layout.nbytes // all_rows * rows)
            self.loaded[name] = Location(matrix.data, offset, layout)
            offset += layout.nbytes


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
