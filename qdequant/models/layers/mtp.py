"""The block for multi-token prediction (MTP), which drafts from a token and the hidden state that predicted it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from qdequant.device import Array
from qdequant.models.checkpoint.names import EMBEDDING, HEAD
from qdequant.models.checkpoint.weights import Matrix
from qdequant.models.layers.context import ForwardContext, LayerLoader
from qdequant.models.layers.decoder import AttendingBranch, Branch, Output, OutputNorm
from qdequant.models.layers.gather import embed
from qdequant.models.layers.linear import Linear
from qdequant.models.layers.norm import JoinedNorms, Normalized, Residual
from qdequant.models.layers.table_update import TableUpdate

SHARED_TENSORS = "token_embd.", "output.", "output_norm.", "output_hc_"
"""How the names begin of the model's own tensors, which serve a block that lacks its own."""


class BranchBlock(Protocol):
    branch: Branch

    def __call__(self, residual: Residual, context: ForwardContext) -> Residual: ...

    def branch_input(self, residual: Residual) -> Normalized: ...


class MtpLayers(NamedTuple):
    blocks: Sequence[BranchBlock]
    """Only the first attends."""
    output: Output | None = None
    """By default a norm."""


class MtpBlock:
    """One more layer, whose input at position p is a projection of token p and the hidden state of position p - 1.

    That state is the model's, or for a further draft this block's own. Position 0 has zeros. Where a state holds
    several residual streams, each is projected with the token.
    """

    def __init__(
        self, loader: LayerLoader, layers: MtpLayers, matrix: Callable[[str], Matrix], hidden_dtype: str
    ) -> None:
        """`matrix` gives an embedding or a head by its tensor's name."""
        self._backend, self._blocks, size = loader.kernels.backend, layers.blocks, loader.config.hidden_size
        attention = layers.blocks[0].branch
        assert isinstance(attention, AttendingBranch)
        self._attention, self._output = attention, layers.output or _output_norm(loader, hidden_dtype)
        self.hidden_size, self.hidden_dtype = self._output.size, hidden_dtype
        streams = self.hidden_size // size
        self._input_norms = norms = JoinedNorms(loader, "nextn.enorm", "nextn.hnorm", streams)
        self._projection = Linear.load(
            loader, "nextn.eh_proj", (size, 2 * size), norms.dtype, heads=streams if streams > 1 else 0
        )

        embedding = _first_held(loader, f"{loader.prefix}nextn.embed_tokens.weight")
        self.embedding, self._update = matrix(embedding), TableUpdate(loader, embedding)
        self.vocab_size, _ = self.embedding.layout.shape
        head = _first_held(loader, f"{loader.prefix}nextn.shared_head_head.weight", HEAD)
        dtype = self._output.head_dtype
        self._head = Linear(loader, {head: self.vocab_size}, matrix(head), None, dtype, is_output_head=True)

    def forward(self, tokens: Array, previous: Array, context: ForwardContext, out: Array) -> None:
        """Fills `out`, which may be `previous`, with the states that `logits` and the next draft take."""
        residual = self._input(tokens, previous)
        for block in self._blocks:
            residual = block(residual, context)
        self._output.write_hidden(residual, out)

    def append(self, tokens: Array, previous: Array, context: ForwardContext) -> None:
        """Only stores the keys and values that `forward` would."""
        self._attention.append(self._blocks[0].branch_input(self._input(tokens, previous)), context)

    def logits(self, hidden: Array) -> Array:
        return self._head(self._output.head_input(hidden))

    def _input(self, tokens: Array, previous: Array) -> Residual:
        joined = self._input_norms(self._update(embed(self._backend, self.embedding, tokens), tokens), previous)
        return Residual(self._projection(joined).reshape(len(tokens), -1))


def _first_held(loader: LayerLoader, *names: str) -> str:
    """The first of those tensors that the file has, or else its embedding."""
    return next((name for name in names if name in loader.weights), EMBEDDING)


def _output_norm(loader: LayerLoader, hidden_dtype: str) -> Output:
    own = "nextn.shared_head_norm"
    name = loader.prefix + own if loader.has(f"{own}.weight") else "output_norm"
    norm = OutputNorm(loader._replace(prefix=""), name, hidden_dtype)
    if norm.dtype != hidden_dtype:
        raise NotImplementedError(
            f"the results of {name}.weight must fit float16, as the model's hidden states do, found weights too large"
        )
    return norm
