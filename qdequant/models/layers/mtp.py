"""The block for multi-token prediction (MTP), which drafts from a token and the hidden state that predicted it."""

from collections.abc import Callable, Sequence

from qdequant.device import Array
from qdequant.dtypes import FLOAT32
from qdequant.models.checkpoint.weights import Matrix
from qdequant.models.layers.attention import Attention
from qdequant.models.layers.context import ForwardContext, LayerLoader
from qdequant.models.layers.decoder import EMBEDDING, HEAD, ResidualBlock
from qdequant.models.layers.linear import Linear
from qdequant.models.layers.norm import JoinedNorms, Residual, RMSNorm
from qdequant.ops.dequantize.launch import launch_dequantize

SHARED_TENSORS = EMBEDDING, HEAD, "output_norm.weight"
"""The model's own tensors, which serve a block that lacks its own."""


class MtpBlock:
    """One more layer, whose input at position p is a projection of token p and the hidden state of position p - 1.

    That state is the model's, after its output norm, or for a further draft this block's own. Position 0 has zeros.
    """

    def __init__(
        self, loader: LayerLoader, blocks: Sequence[ResidualBlock], matrix: Callable[[str], Matrix], hidden_dtype: str
    ) -> None:
        """Only the first of `blocks` attends. `matrix` gives an embedding or a head by its tensor's name."""
        first, size = blocks[0], loader.config.hidden_size
        assert isinstance(first.branch, Attention)
        self._backend, self._blocks = loader.kernels.backend, blocks
        self._attention_norm, self._attention = first.norm, first.branch
        self._input_norms = JoinedNorms(loader, "nextn.enorm", "nextn.hnorm")
        self._projection = Linear.load(loader, "nextn.eh_proj", (size, 2 * size), self._input_norms.dtype)
        self._norm, self.hidden_dtype = _output_norm(loader, hidden_dtype), hidden_dtype

        self.embedding = matrix(_first_held(loader, f"{loader.prefix}nextn.embed_tokens.weight"))
        self.vocab_size, self.hidden_size = self.embedding.layout.shape
        head = _first_held(loader, f"{loader.prefix}nextn.shared_head_head.weight", HEAD)
        self._head = Linear(loader, (head,), matrix(head), None, hidden_dtype, is_output_head=True)

    def forward(self, tokens: Array, previous: Array, context: ForwardContext, out: Array) -> None:
        """Fills `out`, which may be `previous`, with the states that `logits` and the next draft take."""
        residual = self._input(tokens, previous)
        for block in self._blocks:
            residual = block(residual, context)
        self._norm(residual, out=out)

    def append(self, tokens: Array, previous: Array, context: ForwardContext) -> None:
        """Only stores the keys and values that `forward` would."""
        self._attention.append(self._attention_norm.deferred(self._input(tokens, previous)), context)

    def logits(self, hidden: Array) -> Array:
        return self._head(hidden)

    def _input(self, tokens: Array, previous: Array) -> Residual:
        embedded = self._backend.memory.scratch(previous.shape, FLOAT32)
        launch_dequantize(self._backend, self.embedding.packed, embedded, tokens)
        return Residual(self._projection(self._input_norms(embedded, previous)))


def _first_held(loader: LayerLoader, *names: str) -> str:
    """The first of those tensors that the file has, or else its embedding."""
    return next((name for name in names if name in loader.weights), EMBEDDING)


def _output_norm(loader: LayerLoader, hidden_dtype: str) -> RMSNorm:
    own = "nextn.shared_head_norm"
    name = loader.prefix + own if loader.has(f"{own}.weight") else "output_norm"
    norm = RMSNorm(loader._replace(prefix=""), name)
    if (norm.dtype, hidden_dtype) == ("float32", "float16"):
        raise NotImplementedError(
            f"the results of {name}.weight must fit float16, as the model's hidden states do, found weights too large"
        )
    return norm
