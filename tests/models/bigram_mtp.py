"""The model of bigram.py as a Qwen3.5, with an MTP block whose every draft a test knows in advance.

The model's hidden state names its token. Given a token, and a state after which that token is the likeliest, the block
has the model's own state and logits. So under greedy sampling it is right, however many drafts follow one another.
With another row's state or token, it drafts nonsense. The reply "QQQ" cannot show that, but "ABCABC" does.
"""

import contextlib
from unittest import mock

import numpy as np

from qdequant.models.layers.decoder import Decoder
from tests.models import samples
from tests.models.bigram import CONTEXT, SIZE, TABLE, VOCABULARY
from tests.support import ON_GPU

SAMPLE = "qwen35_mtp"
LIKELIEST = TABLE.argmax(axis=1)
_NORM_OF_ONE = np.sqrt(SIZE)
"""What an RMS norm makes of a row's lone 1."""


def write(path, wrong_after=()):
    """After the tokens of `wrong_after`, the block drafts the least likely."""
    one_hot, block_table = np.eye(SIZE), TABLE.copy()
    block_table[list(wrong_after)] *= -1
    # This takes the token and the state, and gives 0 if they agree. If not, it drowns the token.
    mismatch = 4 * np.roll(np.hstack([one_hot, -one_hot[:, LIKELIEST]]), SIZE // 2, axis=0)
    own = {
        "enorm": np.ones(SIZE),
        "hnorm": np.ones(SIZE),
        "eh_proj": np.hstack([one_hot, 0 * one_hot]) + mismatch,
        "shared_head_norm": np.ones(SIZE),
        "shared_head_head": block_table.T / _NORM_OF_ONE,
    }
    tensors = {name: 0 * values for name, values in samples.MTP_SAMPLES[SAMPLE].tensors().items()}
    tensors |= {f"{samples.MTP_BLOCK}.nextn.{name}.weight": values for name, values in own.items()}
    tensors |= {"token_embd.weight": one_hot, "output_norm.weight": np.ones(SIZE)}
    tensors |= {"output.weight": TABLE.T / _NORM_OF_ONE}
    settings = {"qwen35.context_length": CONTEXT, "qwen35.attention.layer_norm_rms_epsilon": 1e-12}
    tensors = {name: np.ascontiguousarray(values, np.float32) for name, values in tensors.items()}
    return samples.write(SAMPLE, path, metadata=settings | VOCABULARY, tensors=tensors)


def without_layers():
    """A context to open the model in. Its layers add nothing, so the emulator is spared them, but not the block's."""
    patch = mock.patch("qdequant.models.arch.qwen35.Decoder", lambda loader, blocks: Decoder(loader, []))
    return contextlib.nullcontext() if ON_GPU else patch
