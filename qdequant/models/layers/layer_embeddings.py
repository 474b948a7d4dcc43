"""Per-layer embeddings, by which the small Gemmas give each layer a view of the token."""

import math

import numpy as np

from qdequant.errors import FormatError
from qdequant.models.checkpoint.config import in_whole_vectors
from qdequant.models.checkpoint.names import EMBEDDING
from qdequant.models.layers.context import ForwardContext, LayerLoader
from qdequant.models.layers.gather import embed
from qdequant.models.layers.linear import Linear
from qdequant.models.layers.norm import Norms, Residual, read_weight
from qdequant.models.layers.pointwise import Gate
from qdequant.models.layers.table_update import TableUpdate

SIZE_KEY = "embedding_length_per_layer_input"
_TABLE = "per_layer_token_embd.weight"


class LayerEmbeddings:
    """The first block, which makes every layer's input: `(norm(projection) + embedding * sqrt(size)) / sqrt(2)`."""

    def __init__(self, model: LayerLoader) -> None:
        config, self._backend = model.config, model.kernels.backend
        self.size = size = in_whole_vectors(config.keys, SIZE_KEY)
        width = config.num_layers * size
        vocab_size, _ = model.weights.take(EMBEDDING, (None, config.hidden_size)).layout.shape
        self._table, self._update = model.table(_TABLE, (None, width)), TableUpdate(model, _TABLE)
        if (rows := self._table.layout.shape[0]) < vocab_size:
            raise FormatError(f"{_TABLE} must have a row for each of {vocab_size} tokens, found {rows}")
        self._projection = Linear.load(
            model.without_auto_int8(), "per_layer_model_proj", (width, config.hidden_size), "float32"
        )
        self._weight = model.weights.keep(read_weight(model, "per_layer_proj_norm", size) / math.sqrt(size))
        # The projection is to be divided by the root of the hidden size, which its norm shows only in the epsilon.
        self._add = Norms(model, np.empty((0, size), np.float32), config.epsilon * config.hidden_size)
        model.states.kept_row_bytes += width * np.float32().itemsize
        model.states.need_scratch(2 * width * np.float32().itemsize)

    def __call__(self, residual: Residual, context: ForwardContext) -> Residual:
        tokens = context.tokens
        embedded = self._update(embed(self._backend, self._table, tokens), tokens).reshape(-1, self.size)
        projected = self._projection(residual.values, context)
        self._add.all_of(Residual(embedded, projected, self._weight.array, math.sqrt(self.size / 2)))
        context.kept[self] = embedded.reshape(len(projected), -1, self.size)
        return residual


class LayerEmbeddingBlock:
    """The residual gates the layer's own input, which then joins it through a projection and a norm."""

    def __init__(self, layer: LayerLoader, embeddings: LayerEmbeddings) -> None:
        layer, hidden_size = layer.without_auto_int8(), layer.config.hidden_size
        self._embeddings, self._number = embeddings, layer.number
        self._add = Norms(layer, np.empty((0, hidden_size), np.float32))
        self._gate = Linear.load(layer, "inp_gate", (embeddings.size, hidden_size), "float32")
        self._activation = Gate(layer, "gelu_tanh")
        self._projection = Linear.load(layer, "proj", (hidden_size, embeddings.size), "float32")
        self._post_norm = layer.vector("post_norm.weight", hidden_size)

    def __call__(self, residual: Residual, context: ForwardContext) -> Residual:
        self._add.all_of(residual)
        gated = self._activation(context.kept[self._embeddings][:, self._number], self._gate(residual.values, context))
        return Residual(residual.values, self._projection(gated, context), self._post_norm.array)
