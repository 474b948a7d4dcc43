"""From `speculate` and `draft` to a drafter: which one, its layers, and what its drafts cost."""

import math
from typing import Literal, NamedTuple, get_args

from qdequant.files.model import StoredModel
from qdequant.models.checkpoint.weights import Weights
from qdequant.models.drafts import load_draft, load_mtp
from qdequant.models.engine.draft_lengths import DraftCosts, DraftLengths
from qdequant.models.engine.drafters import Drafter, ModelDrafter, MtpDrafter, NgramDrafter
from qdequant.models.engine.history import SMALLEST_SIZE, History
from qdequant.models.layers.context import LayerLoader
from qdequant.models.layers.decoder import Decoder
from qdequant.models.layers.kernels import Kernels
from qdequant.models.layers.mtp import MtpBlock

Speculate = Literal["auto", "draft", "mtp", "ngram"]

_LAYER_WEIGHTS = 10**8
"""A layer's small kernels take an H100 about as long as reading so many weights."""
_MAX_NGRAM_TOKENS, _MAX_NGRAM_TOKENS_IN_ALL = 2**16, 2**23
"""How far n-grams look back in one sequence, and in all slots together."""


class Speculation(NamedTuple):
    """What the caller asked for."""

    kind: Speculate | None = None
    draft: StoredModel | None = None
    skips_mtp: bool = False
    """Whether "auto" takes n-grams though the file has an MTP block."""


def checked_kind(speculate: object, has_draft: bool) -> Speculate | None:
    kinds: tuple[Speculate, ...] = get_args(Speculate)
    kind = next((kind for kind in kinds if isinstance(speculate, str) and kind == speculate), None)
    if kind is None and speculate is not None:
        raise ValueError(f"speculate must be one of {', '.join(map(repr, kinds))} or None, found {speculate!r:.80}")
    if kind == "draft" and not has_draft:
        raise ValueError("speculate='draft' needs a draft, the path of a smaller model, found none")
    if kind == "ngram" and has_draft:
        raise ValueError("with a draft, speculate must be 'auto', 'draft', 'mtp' or None, found 'ngram'")
    return kind


class DrafterPlan(NamedTuple):
    lengths: DraftLengths | None = None
    """None without speculation."""
    layers: Decoder | MtpBlock | None = None
    weights: Weights | None = None
    """Those of its layers, if they are in a file of their own."""

    def history_size(self, longest: int, num_slots: int) -> int:
        if self.layers or not self.lengths:
            return SMALLEST_SIZE
        most = min(_MAX_NGRAM_TOKENS, 1 << (_MAX_NGRAM_TOKENS_IN_ALL // num_slots).bit_length() - 1)
        return min(1 << (longest + SMALLEST_SIZE - 1).bit_length(), most)

    def drafter(self, kernels: Kernels, history: History) -> Drafter | None:
        if not self.lengths:
            return None
        if isinstance(self.layers, MtpBlock):
            return MtpDrafter(kernels, history, self.layers)
        return ModelDrafter(kernels, history, self.layers) if self.layers else NgramDrafter(kernels, history)


def plan_drafter(loader: LayerLoader, decoder: Decoder, stored: StoredModel, asked: Speculation) -> DrafterPlan:
    """Adds the drafter's layers, if it has any, to the loader's kernels and states."""
    config, (kind, draft, skips_mtp) = loader.config, asked
    if kind is None:
        return DrafterPlan()
    target_work, weights_per_token = _work(loader), loader.kernels.weights_per_token
    layers: Decoder | MtpBlock | None
    if draft:
        layers, weights = load_draft(loader, decoder, stored, draft)
    else:
        layers, weights = None if kind == "ngram" or skips_mtp else load_mtp(loader, decoder, stored), None
    if kind == "mtp" and not isinstance(layers, MtpBlock):
        raise ValueError(f"speculate='mtp' needs an MTP block that we can run, found none in {(draft or stored).path}")
    miss_rate = loader.experts.plan.usual_miss_rate if loader.experts.plan else 0
    costs = DraftCosts("ngram", 0, config.num_experts, config.experts_per_token, miss_rate)
    if layers:
        share = (_work(loader) - target_work + _head_weights(layers)) / (target_work + _head_weights(decoder))
        costs = costs._replace(kind="mtp" if isinstance(layers, MtpBlock) else "draft", pass_time=share)
    loader.kernels.weights_per_token = weights_per_token  # which sizes the target's steps
    return DrafterPlan(DraftLengths(costs, is_named=kind != "auto"), layers, weights)


def _work(loader: LayerLoader) -> int:
    """The time of one row through all the layers so far, as a number of weights."""
    num_layers = len(loader.states.attention) + len(loader.states.recurrent)
    return loader.kernels.weights_per_token + num_layers * _LAYER_WEIGHTS


def _head_weights(layers: Decoder | MtpBlock) -> int:
    return math.prod(layers.embedding.layout.shape)
