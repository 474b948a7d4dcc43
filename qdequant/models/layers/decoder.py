"""A whole decoder: the embedding, the blocks that an architecture gives it, and the output head."""

from collections.abc import Sequence
from typing import Protocol

from qdequant.device import Array
from qdequant.dtypes import FLOAT32
from qdequant.models.checkpoint.weights import Resident
from qdequant.models.layers.context import ForwardContext, LayerLoader
from qdequant.models.layers.linear import Linear
from qdequant.models.layers.norm import Normalized, Residual, RMSNorm
from qdequant.models.layers.pointwise import Scale, SoftCap
from qdequant.ops.dequantize.launch import launch_dequantize

EMBEDDING, HEAD = "token_embd.weight", "output.weight"


class Branch(Protocol):
    def __call__(self, x: Normalized, context: ForwardContext, residual: Array) -> Array:
        """Maps normalized rows to a result, which it adds to the residual if it is given one."""


class ResidualBlock:
    """`residual + branch(norm(residual))`. With a `post_norm`, the branch is normalized again before the sum."""

    def __init__(self, norm: RMSNorm, branch: Branch, post_norm: Resident | None = None) -> None:
        self.norm, self.branch, self._post_norm = norm, branch, post_norm

    def __call__(self, residual: Residual, context: ForwardContext) -> Residual:
        x = self.norm.deferred(residual)
        if self._post_norm:
            return Residual(residual.values, self.branch(x, context, None), self._post_norm.array)
        return Residual(self.branch(x, context, residual.values))


class Decoder:
    def __init__(self, loader: LayerLoader, blocks: Sequence[ResidualBlock], embedding_scale: float = 1) -> None:
        self._backend, self._blocks = loader.kernels.backend, blocks
        self.embedding = loader.weights.matrix(EMBEDDING, (None, loader.config.hidden_size))
        self.vocab_size, self.hidden_size = shape = self.embedding.layout.shape
        self._scale = Scale(loader, embedding_scale) if embedding_scale != 1 else None
        self._norm = RMSNorm(loader, "output_norm")
        self.hidden_dtype = self._norm.dtype
        if loader.has(HEAD):
            name, self.head_weight = HEAD, loader.weights.matrix(HEAD, shape)
            bias = loader.vector("output.bias", self.vocab_size) if loader.has("output.bias") else None
        else:
            name, self.head_weight, bias = EMBEDDING, self.embedding, None
        self._head = Linear(loader, (name,), self.head_weight, bias, self.hidden_dtype, is_output_head=True)
        self._soft_cap = SoftCap(loader, loader.config.logit_cap) if loader.config.logit_cap else None

    def forward(self, tokens: Array, context: ForwardContext, hidden: Array) -> None:
        """Fills `hidden` with each token's last hidden state, after the output norm."""
        residual = Residual(self._backend.memory.scratch(hidden.shape, FLOAT32))
        launch_dequantize(self._backend, self.embedding.packed, residual.values, tokens)
        if self._scale:
            self._scale(residual.values)
        for block in self._blocks:
            residual = block(residual, context)
        self._norm(residual, out=hidden)

    def logits(self, hidden: Array) -> Array:
        logits = self._head(hidden)
        if self._soft_cap:
            self._soft_cap(logits)
        return logits
