"""The tokens whose logits a request's biases and penalties change. kernels/model/sample/penalties.cuh applies them."""

from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt

from qdequant.structs import Struct

REPEAT_WINDOW = 64
"""How many of the latest tokens `repeat_penalty` sees, the prompt's among them. It is llama.cpp's default."""

ADJUSTMENT = Struct(
    "Adjustment",
    token=np.int32,
    bias=np.float32,
    times_sampled=np.int32,
    window_end=np.int32,  # the last position whose window has the token, or 0
)


class Penalties:
    """Counts one request's tokens as they come, so that a step costs the same however long the reply is."""

    def __init__(self, num_prompt_tokens: int, logit_bias: Mapping[int, float]) -> None:
        self._items, self._places = np.zeros(2 * (len(logit_bias) + REPEAT_WINDOW), ADJUSTMENT.dtype), dict[int, int]()
        self._num_prompt_tokens, self._counted = num_prompt_tokens, max(num_prompt_tokens - REPEAT_WINDOW, 0)
        for token, bias in logit_bias.items():
            self._item(token)["bias"] = bias

    def adjustments(self, tokens: Sequence[int]) -> npt.NDArray[np.void]:
        """The list for any position after `tokens`. The kernel counts in the tokens between."""
        for position in range(self._counted, len(tokens)):
            item = self._item(tokens[position])
            item["window_end"] = position + REPEAT_WINDOW
            item["times_sampled"] += position >= self._num_prompt_tokens
        self._counted = len(tokens)
        return self._items[: len(self._places)]

    def _item(self, token: int) -> np.void:
        if (place := self._places.get(token)) is None:
            if (place := len(self._places)) == len(self._items):
                self._items = np.concatenate([self._items, np.zeros_like(self._items)])
            self._places[token], self._items[place]["token"] = place, token
        item: np.void = self._items[place]
        return item
