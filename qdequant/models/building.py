"""From a file to its config and its layers."""

from qdequant.device import Backend
from qdequant.files.adapter import Adapter, is_adapter
from qdequant.files.model import StoredModel
from qdequant.models.arch import ARCHITECTURES
from qdequant.models.checkpoint.config import Config
from qdequant.models.checkpoint.spellings import architecture_name, respell
from qdequant.models.checkpoint.weights import Weights
from qdequant.models.layers.context import LayerLoader, Observer, StateShapes
from qdequant.models.layers.decoder import Decoder
from qdequant.models.layers.experts.cache import ExpertCache
from qdequant.models.layers.experts.plan import ExpertPlan
from qdequant.models.layers.kernels import Kernels
from qdequant.models.layers.precision import PromptPrecision


def read_config(stored: StoredModel) -> tuple[Config, StoredModel]:
    """The config, and the model as llama.cpp spells it."""
    if is_adapter(stored):
        raise ValueError(f"{stored.path} must be a model, found an adapter: give it as the adapter of its model")
    written = stored.metadata.get("general.architecture")
    if not isinstance(written, str) or architecture_name(written) not in ARCHITECTURES:
        raise NotImplementedError(f"the architecture must be one of {', '.join(ARCHITECTURES)}, found {written!r:.80}")
    metadata, stored = respell(stored)
    return Config(metadata, architecture_name(written)), stored


def build_decoder(
    backend: Backend,
    config: Config,
    stored: StoredModel,
    max_drafts: int = 0,
    prompt_precision: PromptPrecision = "float16",
    plan: ExpertPlan | None = None,
    adapter: Adapter | None = None,
    observer: Observer | None = None,
) -> tuple[Decoder, LayerLoader]:
    """Checks every tensor, and uploads none yet. A `plan` comes from the sizes that an earlier build has found."""
    if is_only_mtp(config, stored):
        raise ValueError(
            f"{stored.path} must be a model, found only a block for multi-token prediction: "
            "give it as the draft of the model that it was made for"
        )
    states = StateShapes(max_drafts=max_drafts, longest=config.context_length)
    experts = ExpertCache(kernels := Kernels(backend), plan)
    weights = Weights(stored, adapter)
    loader = LayerLoader(
        config, weights, kernels, states, experts, prompt_precision=prompt_precision, observer=observer
    )
    decoder = build_layers(loader)
    experts.end_target()
    return decoder, loader


def build_layers(loader: LayerLoader) -> Decoder:
    """Adds a model to the loader's kernels and states, which may hold another's."""
    config, attending = loader.config, len(loader.states.attention)
    decoder = ARCHITECTURES[config.architecture](loader)
    if len(loader.states.attention) == attending:
        raise NotImplementedError(f"at least one layer must attend, found none among {max(config.num_layers, 0)}")
    loader.weights.refuse_untaken(config.architecture, ignored=config.mtp_prefixes)
    return decoder


def is_only_mtp(config: Config, stored: StoredModel) -> bool:
    """Whether the file has a block for multi-token prediction, and none of its model's layers."""
    names = [name for name in stored.tensors if name.startswith("blk.")]
    return bool(names) and all(name.startswith(config.mtp_prefixes) for name in names)
