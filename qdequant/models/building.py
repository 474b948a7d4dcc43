"""From a file to its config and its layers."""

from qdequant.device import Backend
from qdequant.files.model import StoredModel
from qdequant.models.arch import ARCHITECTURES
from qdequant.models.checkpoint.config import Config
from qdequant.models.checkpoint.spellings import respell
from qdequant.models.checkpoint.weights import Weights
from qdequant.models.layers.context import LayerLoader, StateShapes
from qdequant.models.layers.decoder import Decoder
from qdequant.models.layers.kernels import Kernels


def read_config(stored: StoredModel) -> tuple[Config, StoredModel]:
    """The config, and the model as llama.cpp spells it."""
    metadata, stored = respell(stored)
    name = metadata.get("general.architecture")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise NotImplementedError(f"the architecture must be one of {', '.join(ARCHITECTURES)}, found {name!r}")
    return Config(metadata, name), stored


def build_decoder(backend: Backend, config: Config, stored: StoredModel) -> tuple[Decoder, LayerLoader]:
    """Checks every tensor, and uploads none yet."""
    loader = LayerLoader(config, Weights(stored), Kernels(backend), StateShapes())
    decoder = ARCHITECTURES[config.architecture](loader)
    if not loader.states.attention:
        raise NotImplementedError(f"at least one layer must attend, found none among {max(config.num_layers, 0)}")
    loader.weights.ignore_layers(range(config.num_layers, config.num_stored_layers))
    loader.weights.refuse_untaken(config.architecture)
    return decoder, loader
