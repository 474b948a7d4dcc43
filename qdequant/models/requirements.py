"""What `Model` would need to run a file with its defaults. Finding that out takes no GPU, and reads no matrix."""

import warnings
from typing import NamedTuple

from qdequant.device import emulated_backend
from qdequant.errors import FormatError
from qdequant.files.model import StoredModel
from qdequant.kvcache.model_cache import MAX_DRAFTS
from qdequant.models.building import build_decoder, read_config
from qdequant.models.checkpoint.config import Config
from qdequant.models.checkpoint.names import EMBEDDING
from qdequant.models.drafts import load_mtp
from qdequant.models.engine.state import PAGE_SIZE
from qdequant.models.sizing import KERNEL_BYTES, Limits, costs_of, for_capacity, step_bytes


class Requirements(NamedTuple):
    """The least memory, in bytes. With more to spare, a model also takes more slots and snapshots."""

    gpu_bytes: int
    """The sum of the next three."""
    weight_bytes: int
    cache_bytes: int
    working_bytes: int
    """An estimate for the kernels and the longest step."""
    expert_bytes: int
    """The part of the weights that a smaller GPU can leave on the host."""
    host_bytes: int
    """The tables that stay on the host unless the GPU has plenty of room."""
    capacity: int
    max_sequences: int
    bytes_per_position: int
    """What each further position of capacity adds."""


def requirements_of(stored: StoredModel) -> Requirements:
    """Raises what `Model` would for a file that it cannot run."""
    config, stored = read_config(stored)
    try:
        return _measure(config, stored, with_mtp=True)
    except (FormatError, NotImplementedError) as error:
        requirements = _measure(config, stored, with_mtp=False)
        warnings.warn(f"it runs without its MTP block, which it fails to load with: {error}", stacklevel=1)
        return requirements


def _measure(config: Config, stored: StoredModel, with_mtp: bool) -> Requirements:
    decoder, loader = build_decoder(backend := emulated_backend(), config, stored, MAX_DRAFTS, "auto")
    if with_mtp:
        load_mtp(loader, decoder, stored)
    host_bytes = sum(size for name, size in loader.weights.table_bytes.items() if name != EMBEDDING)
    costs = costs_of(backend, loader.states, loader.weights.nbytes - host_bytes, {})
    sizes = for_capacity(Limits(config.default_capacity, None, True), costs, free_bytes=0)
    cache, experts = sizes.nbytes(costs), sum(layer.nbytes for layer in loader.experts.sizes)
    working = (
        step_bytes(config.hidden_size, decoder.vocab_size, loader.states, loader.kernels.allows_int8) + KERNEL_BYTES
    )
    total = costs.weights + cache + working
    return Requirements(total, costs.weights, cache, working, experts, host_bytes, *sizes[:2], costs.page // PAGE_SIZE)
