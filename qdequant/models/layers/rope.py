"""RoPE, in one kernel with the norms of the queries' and keys' heads."""

import numpy as np

from qdequant.device import Array
from qdequant.dtypes import FLOAT16
from qdequant.models.checkpoint.rope import RopeConfig
from qdequant.models.layers.context import LayerLoader
from qdequant.models.layers.kernels import KernelFile
from qdequant.models.layers.pointwise import STRIDED, strided
from qdequant.ptx import LANES
from qdequant.sizes import ceil_div
from qdequant.structs import Struct, pointer

_PARAMETERS = Struct(
    "HeadParameters",
    q=STRIDED,
    k=STRIDED,
    v=STRIDED,
    q_norm=pointer("const float"),  # null for none
    k_norm=pointer("const float"),
    frequencies=pointer("const unsigned int"),
    positions=pointer("const int"),
    out=pointer("unsigned short"),
    heads=np.uint32,
    kv_heads=np.uint32,
    magnitude=np.float32,
    epsilon=np.float32,
)
_WARPS = 4
_DIVISORS = "rope_freqs.weight"


class Rope:
    """Turns each channel of a head's first half with one of its second, or with its neighbour if `is_interleaved`."""

    def __init__(self, loader: LayerLoader, rope: RopeConfig, is_interleaved: bool = False) -> None:
        divisors = loader.weights.values(_DIVISORS, (rope.channels // 2,)) if _DIVISORS in loader.weights else None
        self._frequencies, self._scratch = loader.weights.keep(rope.frequencies(divisors)), loader.memory.scratch
        self._numbers = {"magnitude": rope.magnitude, "epsilon": loader.config.epsilon}
        sizes = {"HEAD_DIM": loader.config.head_dim, "TURNED": rope.channels, "THREADS": _WARPS * LANES}
        file = KernelFile("heads.cu", {**sizes, "BY_HALVES": not is_interleaved}, (STRIDED, _PARAMETERS))
        self._kernel = loader.kernels.kernel(file, "prepare_heads", _WARPS * LANES)

    def __call__(
        self, q: Array, k: Array, v: Array, positions: Array, q_norm: Array = None, k_norm: Array = None
    ) -> tuple[Array, Array, Array]:
        """All three in float16, with `q` and `k` normalized by those weights, if any, and then turned."""
        (rows, heads, head_dim), kv_heads = q.shape, k.shape[1]
        out = self._scratch((rows, heads + 2 * kv_heads, head_dim), FLOAT16)
        arrays = {"q": strided(q), "k": strided(k), "v": strided(v), "q_norm": q_norm, "k_norm": k_norm, "out": out}
        angles = {"frequencies": self._frequencies.array, "positions": positions}
        grid = rows, ceil_div(out.shape[1], _WARPS), 1
        self._kernel(grid, **arrays, **angles, heads=heads, kv_heads=kv_heads, **self._numbers)
        return out[:, :heads], out[:, heads : heads + kv_heads], out[:, heads + kv_heads :]
