"""The records that the sampler takes and gives, one for each row."""

import numpy as np

from qdequant.models.engine.request import SamplingParams
from qdequant.structs import Struct

NOT_FINITE = -1
"""What is sampled from logits that hold a NaN, or whose largest is infinite."""
NO_TOKEN_LEFT = -2
"""What is sampled where a mask and the bans together allow no token."""
REJECTED = -3
"""The token of a row whose draft was not accepted."""
MAX_LOGPROBS = 20
IS_DRAFT = -1
_COLDEST = 1e-30

SAMPLE = np.dtype(
    [
        ("token", np.int32),
        ("match_length", np.int32),  # of the place that n-grams draft from next, in a sequence's first row
        ("logprob", np.float32),
        ("top_tokens", np.int32, MAX_LOGPROBS),
        ("top_logprobs", np.float32, MAX_LOGPROBS),
    ]
)
"""A row's result. All but the token is written only where it was asked for."""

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
    position=np.uint32,  # of the token to sample
    slot=np.int32,
    is_pending=np.int32,  # whether `position` counts from that of the slot's latest token, which only the device knows
    num_drafts=np.int32,  # in the rows that follow, or `IS_DRAFT` in those
    target=np.int32,  # the token to take in place of a sample, or -1
    first_adjustment=np.int32,
    num_adjustments=np.int32,
    num_known_tokens=np.int32,  # those that the adjustments count
    first_original=np.int32,  # where the logits that they change are kept for the log-probability
    mask=np.int32,  # which of the step's masks applies, or -1
)


def sample_row(
    params: SamplingParams,
    prompt_index: int,
    position: int,
    slot: int,
    is_pending: bool = False,
    num_drafts: int = 0,
    target: int = -1,
    adjustments: range = range(0),
    num_known_tokens: int = 0,
    first_original: int = 0,
    mask: int = -1,
) -> bytes:
    """Packs a `SAMPLE_ROW`."""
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
        is_pending,
        num_drafts,
        target,
        adjustments.start,
        len(adjustments),
        num_known_tokens,
        first_original,
        mask,
    )
