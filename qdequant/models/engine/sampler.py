"""Samples tokens and takes log-probabilities on the device, with each row's own options."""

import numpy as np

from qdequant.device import Array
from qdequant.models.engine.penalties import ADJUSTMENT
from qdequant.models.engine.request import SamplingParams
from qdequant.models.layers.kernels import KernelFile, Kernels
from qdequant.ptx import LANES
from qdequant.sizes import ceil_div, round_up
from qdequant.structs import Struct, pointer

NOT_FINITE = -1
"""What is sampled from logits that hold a NaN, or whose largest is infinite."""
NO_TOKEN_LEFT = -2
"""What is sampled where a mask and the bans together allow no token."""
MAX_LOGPROBS = 20

SAMPLE = np.dtype(
    [
        ("token", np.int32),
        ("logprob", np.float32),
        ("top_tokens", np.int32, MAX_LOGPROBS),
        ("top_logprobs", np.float32, MAX_LOGPROBS),
    ]
)
"""A row's result. Log-probabilities are written only where they were asked for."""

SAMPLE_ROW = Struct(
    "SampleRow",
    seed=np.uint64,
    inverse_temperature=np.float32,  # 0 for the likeliest token
    top_k=np.uint32,
    top_p=np.float32,
    min_p=np.float32,
    repeat_penalty=np.float32,
    presence_penalty=np.float32,
    frequency_penalty=np.float32,
    num_logprobs=np.int32,  # -1 for none, not even the token's own
    prompt_index=np.uint32,
    position=np.uint32,
    slot=np.int32,
    target=np.int32,  # the token to take in place of a sample, or -1
    first_adjustment=np.int32,
    num_adjustments=np.int32,
    has_pending_token=np.int32,  # whether the adjustments lack the slot's latest token
    mask=np.int32,  # which of the step's masks applies, or -1
)
_PARAMETERS = Struct(
    "SampleParameters",
    logits=pointer("float"),
    rows=pointer("const SampleRow"),
    adjustments=pointer("Adjustment"),
    masks=pointer("const unsigned int"),
    latest_tokens=pointer("int"),
    results=pointer(),
)
_FILL_PARAMETERS = Struct("FillParameters", tokens=pointer("int"), latest_tokens=pointer("const int"), rows=np.uint32)

_MAX_THREADS, _MIN_THREAD_LOGITS = 1024, 4
_FILL_THREADS = 256
_COLDEST = 1e-30


def sample_row(
    params: SamplingParams,
    prompt_index: int,
    position: int,
    slot: int,
    target: int = -1,
    adjustments: range = range(0),
    has_pending_token: bool = False,
    mask: int = -1,
) -> bytes:
    """Packs a `SAMPLE_ROW`. `position` is that of the token to sample."""
    return SAMPLE_ROW.packer.pack(
        params.seed,
        1 / params.temperature if params.temperature >= _COLDEST else 0,
        params.top_k,
        params.top_p,
        params.min_p,
        params.repeat_penalty,
        params.presence_penalty,
        params.frequency_penalty,
        -1 if params.logprobs is None else params.logprobs,
        prompt_index,
        position,
        slot,
        target,
        adjustments.start,
        len(adjustments),
        has_pending_token,
        mask,
    )


def latest_token_of(slot: int) -> int:
    """What stands for the slot's latest token among a step's, until `Sampler.fill_in` replaces it."""
    return ~slot


class Sampler:
    """Keeps each slot's latest token on the device, so that the next step need not wait for the host to see it."""

    def __init__(self, kernels: Kernels, vocab_size: int, num_slots: int) -> None:
        threads = min(round_up(ceil_div(vocab_size, _MIN_THREAD_LOGITS), LANES), _MAX_THREADS)
        constants = {"VOCAB_SIZE": vocab_size, "THREADS": threads, "MAX_LOGPROBS": MAX_LOGPROBS}
        constants |= {"NOT_FINITE": NOT_FINITE, "NO_TOKEN_LEFT": NO_TOKEN_LEFT}
        file = KernelFile("sample/sample.cu", constants, (SAMPLE_ROW, ADJUSTMENT, _PARAMETERS))
        self._sample = kernels.kernel(file, "sample", threads)
        file = KernelFile("sample/fill_in.cu", {"THREADS": _FILL_THREADS}, (_FILL_PARAMETERS,))
        self._fill_in = kernels.kernel(file, "fill_in_tokens", _FILL_THREADS)
        self._latest_tokens = kernels.backend.memory.allocate((num_slots,), np.int32)
        self.full_mask = b"\xff" * (round_up(vocab_size, 32) // 8)

    def sample(self, logits: Array, rows: Array, adjustments: Array, results: Array, masks: Array = None) -> None:
        """Fills each row of `results` with a `SAMPLE`, from that row of the others. The logits may change."""
        arrays = {"logits": logits, "rows": rows, "adjustments": adjustments, "results": results, "masks": masks}
        self._sample((len(results), 1, 1), **arrays, latest_tokens=self._latest_tokens)

    def fill_in(self, tokens: Array) -> None:
        grid = ceil_div(len(tokens), _FILL_THREADS), 1, 1
        self._fill_in(grid, tokens=tokens, latest_tokens=self._latest_tokens, rows=len(tokens))
