"""A whole decoder: the embedding, the blocks that an architecture gives it, and the output head."""

from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

from qdequant.device import Array
from qdequant.models.checkpoint.names import EMBEDDING, HEAD
from qdequant.models.checkpoint.weights import Resident
from qdequant.models.layers.context import ForwardContext, LayerLoader
from qdequant.models.layers.gather import embed
from qdequant.models.layers.linear import Linear
from qdequant.models.layers.norm import Normalized, Residual, RMSNorm
from qdequant.models.layers.pointwise import Scale, SoftCap
from qdequant.models.layers.table_update import TableUpdate


class Branch(Protocol):
    def __call__(self, x: Normalized, context: ForwardContext, residual: Array) -> Array:
        """Maps normalized rows to a result, which it adds to the residual if it is given one."""


@runtime_checkable
class AttendingBranch(Branch, Protocol):
    def append(self, x: Normalized, context: ForwardContext) -> None:
        """Only stores the rows' keys and values."""


Block = Callable[[Residual, ForwardContext], Residual]


class ResidualBlock:
    """`residual + branch(norm(residual))`. With a `post_norm`, the branch is normalized again before the sum."""

    def __init__(self, norm: RMSNorm, branch: Branch, post_norm: Resident | None = None) -> None:
        self._norm, self.branch, self._post_norm = norm, branch, post_norm

    def __call__(self, residual: Residual, context: ForwardContext) -> Residual:
        x = self.branch_input(residual)
        if self._post_norm:
            return Residual(residual.values, self.branch(x, context, None), self._post_norm.array)
        return Residual(self.branch(x, context, residual.values))

    def branch_input(self, residual: Residual) -> Normalized:
        return self._norm.deferred(residual)


class Output(Protocol):
    """What follows the last block. Its hidden states go to the head, and to a block for multi-token prediction."""

    size: int
    dtype: str
    head_dtype: str

    def write_hidden(self, residual: Residual, out: Array) -> None: ...

    def head_input(self, hidden: Array) -> Array: ...


class OutputNorm:
    """The usual `Output`. Its `dtype` may be wider than the norm needs."""

    def __init__(self, loader: LayerLoader, name: str = "output_norm", dtype: str = "float16") -> None:
        self._norm, self.size = RMSNorm(loader, name), loader.config.hidden_size
        self.dtype = self.head_dtype = self._norm.dtype if dtype == "float16" else dtype

    def write_hidden(self, residual: Residual, out: Array) -> None:
        self._norm(residual, out=out)

    def head_input(self, hidden: Array) -> Array:
        return hidden


class Decoder:
    def __init__(
        self, loader: LayerLoader, blocks: Sequence[Block], embedding_scale: float = 1, output: Output | None = None
    ) -> None:
        self._backend, self.blocks = loader.kernels.backend, blocks
        read = loader.table if loader.has(HEAD) else loader.weights.matrix  # a tied one is also multiplied
        self.embedding = read(EMBEDDING, (None, loader.config.hidden_size))
        self.vocab_size, _ = shape = self.embedding.layout.shape
        self._update = TableUpdate(loader, EMBEDDING)
        self._scale = Scale(loader, embedding_scale) if embedding_scale != 1 else None
        self.output = output = output or OutputNorm(loader)
        self.hidden_size, self.hidden_dtype = output.size, output.dtype
        if loader.has(HEAD):
            name, self.head_weight = HEAD, loader.weights.matrix(HEAD, shape)
            bias = loader.vector("output.bias", self.vocab_size) if loader.has("output.bias") else None
        else:
            name, self.head_weight, bias = EMBEDDING, self.embedding, None
        self._head = Linear(
            loader, {name: self.vocab_size}, self.head_weight, bias, output.head_dtype, is_output_head=True
        )
        self._soft_cap = SoftCap(loader, loader.config.logit_cap) if loader.config.logit_cap else None

    def forward(self, tokens: Array, context: ForwardContext, hidden: Array) -> None:
        """Fills `hidden` with each token's last hidden state."""
        residual, context = self.embed(tokens), context._replace(tokens=tokens, kept={})
        for block in self.blocks:
            residual = block(residual, context)
        self.output.write_hidden(residual, hidden)

    def embed(self, tokens: Array) -> Residual:
        residual = Residual(self._update(embed(self._backend, self.embedding, tokens), tokens))
        if self._scale:
            self._scale(residual.values)
        return residual

    def logits(self, hidden: Array) -> Array:
        logits = self._head(self.output.head_input(hidden))
        if self._soft_cap:
            self._soft_cap(logits)
        return logits
