"""The projections of an indexer, by which the K/V cache picks the blocks that sparse attention reads."""

from qdequant.kvcache.indexer import IndexerInputs, IndexerLayout
from qdequant.kvcache.shapes import WIDE_ROW
from qdequant.models.layers.context import ForwardContext, LayerLoader
from qdequant.models.layers.merged_linear import MergedLinear
from qdequant.models.layers.norm import Normalized
from qdequant.models.layers.rope import Rope

_MAX_HEADS, _MAX_HEAD_DIM, _MAX_BLOCK_POSITIONS = 32, 256, 128


class Indexer:
    def __init__(self, loader: LayerLoader, x_dtype: str, rope: Rope, block_positions: int) -> None:
        config, keys = loader.config, loader.config.keys
        heads = keys.at_most("attention.indexer.head_count", _MAX_HEADS)
        head_dim = keys.at_most("attention.indexer.key_length", _MAX_HEAD_DIM, least=rope.channels)
        keys.at_most("attention.key_length", WIDE_ROW, config.heads.dim)
        budget = keys.count("attention.indexer.top_k", least=block_positions)
        if block_positions > _MAX_BLOCK_POSITIONS:
            name = keys.name("attention.compress_ratios")
            raise NotImplementedError(f"{name} must be at most {_MAX_BLOCK_POSITIONS}, found {block_positions}")
        self.layout = IndexerLayout(heads, head_dim, block_positions, budget // block_positions, loader.states.longest)
        sizes = {"indexer.q_proj": heads * head_dim, "indexer.k_proj": head_dim}
        self._projections, self._rope = MergedLinear(loader.without_int8(), x_dtype, sizes), rope
        self._norms = [loader.vector(f"indexer.{side}_norm.weight", head_dim) for side in "qk"]

    def __call__(self, x: Normalized, context: ForwardContext) -> IndexerInputs:
        q, k = (y.reshape(len(x), -1, self.layout.head_dim) for y in self._projections(x, context))
        return IndexerInputs(q, k, self._rope.weights(*(norm.array for norm in self._norms)))
