"""How a router's logits become a token's experts and their weights."""

from typing import NamedTuple

from qdequant.errors import FormatError
from qdequant.models.checkpoint.config import Config

_UNSET, _SOFTMAX, _SIGMOID, _SOFTMAX_OF_PICKS = range(4)
"""The values of `expert_gating_func`."""
_MAX_GROUPS = 32


class Gating(NamedTuple):
    is_sigmoid: bool = False
    """Whether an expert's score is the sigmoid of its logit, and not its share of a softmax."""
    groups: int = 1
    groups_per_token: int = 1
    """A token picks its experts from the best so many groups."""
    normalizes: bool = True
    """Whether the picks' scores are divided by their sum."""
    scale: float = 1


def softmax_gating(config: Config) -> Gating:
    """That of most architectures, whose files must not ask for another."""
    config.keys.one_of("expert_gating_func", _UNSET, _SOFTMAX, _SOFTMAX_OF_PICKS)
    config.keys.one_of("expert_group_count", 0, 1)
    config.keys.one_of("expert_weights_norm", True)
    config.keys.one_of("expert_weights_scale", 0, 1)
    return Gating()


def read_gating(config: Config, has_bias: bool) -> Gating:
    """DeepSeek's. Some files do not name the function, but only a sigmoid comes with a bias."""
    keys = config.keys
    function = keys.one_of("expert_gating_func", _UNSET, _SOFTMAX, _SIGMOID)
    groups = keys.count("expert_group_count", 1, least=0) or 1
    used = keys.count("expert_group_used_count") if groups > 1 else 1
    is_sigmoid = function == _SIGMOID or (function == _UNSET and has_bias)
    size, rest = divmod(config.num_experts, groups)
    least_size = 2 if is_sigmoid and groups > 1 else 1  # a group is then judged by its best two
    if rest or not used <= groups <= _MAX_GROUPS or size < least_size or used * size < config.experts_per_token:
        raise FormatError(
            f"{keys.name('expert_group_count')} must share {config.num_experts} experts among up to {_MAX_GROUPS} "
            f"equal groups of at least {least_size}, of which a token's have {config.experts_per_token} or more, "
            f"found {groups} groups and {used} for a token"
        )
    normalizes, scale = keys.one_of("expert_weights_norm", False, True), keys.number("expert_weights_scale", 0)
    return Gating(is_sigmoid, groups, used, bool(normalizes), scale or 1)
