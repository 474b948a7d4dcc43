"""The indexer of a layer with sparse attention: the small heads whose scores pick the blocks that a row sees."""

from typing import NamedTuple

from qdequant.device import Array
from qdequant.kvcache.rope import RopeWeights
from qdequant.kvcache.variant import GROUP
from qdequant.ptx import LANES
from qdequant.sizes import ceil_div, round_up

SCORE_THREADS = 128
_MAX_PICK_THREADS, _THREAD_BLOCKS = 1024, 8


class IndexerLayout(NamedTuple):
    heads: int
    head_dim: int
    block_positions: int
    picked_blocks: int
    longest: int
    """The most positions that a sequence may have."""

    @property
    def dim(self) -> int:
        """The values in a padded row."""
        return round_up(self.head_dim, GROUP)

    @property
    def pick_threads(self) -> int:
        return min(round_up(ceil_div(self.longest, self.block_positions * _THREAD_BLOCKS), LANES), _MAX_PICK_THREADS)

    def page_bytes(self, page_size: int) -> int:
        """The size of a page's raw keys and of its blocks' keys, in float16."""
        return 2 * self.dim * (page_size + ceil_div(page_size, self.block_positions))


class IndexerInputs(NamedTuple):
    q: Array
    """(rows, heads, head_dim) in float32, before the norm and RoPE."""
    k: Array
    """(rows, 1, head_dim), likewise."""
    rope: RopeWeights

    def without_queries(self) -> "IndexerInputs":
        """For storing only the keys."""
        return self._replace(q=self.q[:, :0])
