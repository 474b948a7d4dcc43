"""Reduces each row of logits, and a base model's beside it, to a few numbers on the device."""

import numpy as np

from qdequant.device import Array
from qdequant.models.layers.kernels import KernelFile, Kernels
from qdequant.ptx import LANES
from qdequant.sizes import ceil_div, round_up
from qdequant.structs import Struct, pointer

# `nll` is minus the target's log-probability, or NaN if any logit is not finite. Without a base the rest are 0.
TOKEN_SCORE = Struct("TokenScore", nll=np.float32, base_nll=np.float32, kl=np.float32, same_top=np.uint32)

_PARAMETERS = Struct(
    "ScoreParameters",
    logits=pointer("const float"),
    base_logits=pointer("const float"),
    targets=pointer("const int"),
    scores=pointer("TokenScore"),
)
_MAX_THREADS, _LOADS_IN_FLIGHT = 1024, 4


class TokenScorer:
    def __init__(self, kernels: Kernels, vocab_size: int) -> None:
        threads = min(round_up(ceil_div(vocab_size, _LOADS_IN_FLIGHT), LANES), _MAX_THREADS)
        constants = {"VOCAB_SIZE": vocab_size, "THREADS": threads, "LOADS_IN_FLIGHT": _LOADS_IN_FLIGHT}
        file = KernelFile("score.cu", constants, (TOKEN_SCORE, _PARAMETERS))
        self._kernel = kernels.kernel(file, "score_tokens", threads)

    def __call__(self, targets: Array, scores: Array, logits: Array, base_logits: Array = None) -> None:
        """Fills a row of `scores` with a `TOKEN_SCORE` for each target. The logits may have more rows."""
        self._kernel((len(targets), 1, 1), logits=logits, base_logits=base_logits, targets=targets, scores=scores)
