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
    times_in_window=np.int32,
    original=np.float32,  # where the kernel keeps the logit that it changed
)
_SPARE = np.array([(-1, 0, 0, 0, 0)], ADJUSTMENT.dtype)


class Penalties:
    """Counts one request's tokens as they come, so that a step costs the same however long the reply is."""

    def __init__(self, num_prompt_tokens: int, logit_bias: Mapping[int, float]) -> None:
        self._items, self._places = _SPARE.repeat(2 * (len(logit_bias) + REPEAT_WINDOW)), dict[int, int]()
        self._num_prompt_tokens = num_prompt_tokens
        self._window_start = self._counted = max(num_prompt_tokens - REPEAT_WINDOW, 0)
        for token, bias in logit_bias.items():
            self._item(token)["bias"] = bias

    def adjustments(self, tokens: Sequence[int], num_pending: int) -> npt.NDArray[np.void]:
        """The list for the token that follows `tokens` and the pending one, if any. It ends with a spare item."""
        for position in range(self._counted, len(tokens)):
            item = self._item(tokens[position])
            item["times_in_window"] += 1
            item["times_sampled"] += position >= self._num_prompt_tokens
        window_start = max(len(tokens) + num_pending - REPEAT_WINDOW, self._window_start)
        for position in range(self._window_start, window_start):
            self._item(tokens[position])["times_in_window"] -= 1
        self._window_start, self._counted = window_start, len(tokens)
        return self._items[: len(self._places) + 1]

    def _item(self, token: int) -> np.void:
        if (place := self._places.get(token)) is None:
            place = self._places[token] = len(self._places)
            if len(self._places) == len(self._items):
                self._items = np.concatenate([self._items, _SPARE.repeat(len(self._items))])
            self._items[place]["token"] = token
        item: np.void = self._items[place]
        return item
