"""Builds the layers that draft tokens for a model, the target: its MTP block, or a smaller model.

They join the target's kernels and states, so they are built after its decoder, and before its cache or any upload.
"""

import contextlib
from collections.abc import Iterator

import numpy as np

from qdequant.errors import FormatError
from qdequant.files.model import Stored, StoredModel
from qdequant.models.arch import MTP_BLOCKS
from qdequant.models.building import build_layers, is_only_mtp, read_config
from qdequant.models.checkpoint.names import EMBEDDING, HEAD
from qdequant.models.checkpoint.weights import Matrix, Weights
from qdequant.models.layers.context import LayerLoader
from qdequant.models.layers.decoder import Decoder
from qdequant.models.layers.mtp import SHARED_TENSORS, MtpBlock
from qdequant.models.text.keys import has_vocabulary
from qdequant.models.text.same_vocabulary import first_difference


def load_mtp(loader: LayerLoader, decoder: Decoder, stored: StoredModel) -> MtpBlock | None:
    """The target's own block, whose tensors join `loader.weights`. None if it has none that is implemented."""
    config = loader.config
    if config.architecture not in MTP_BLOCKS or not any(
        name.startswith(config.mtp_prefixes) for name in stored.tensors
    ):
        return None
    return _build_mtp(loader, stored, decoder, stored)


def load_draft(
    loader: LayerLoader, decoder: Decoder, stored: StoredModel, draft: StoredModel
) -> tuple[MtpBlock | Decoder, Weights]:
    """The MTP block or the model in another file, and its weights, which are still to be uploaded.

    Either takes any of the target's tokens. A model's logits are for its own vocabulary, which may be padded otherwise.
    """
    with _naming(draft):
        config, draft = read_config(draft)
        own = loader._replace(config=config, weights=Weights(draft))
        vocab_size, _ = own.weights.take(EMBEDDING, (None, config.hidden_size)).layout.shape
        if is_only_mtp(config, draft):
            _require_same("architecture", stored, loader.config.architecture, draft, config.architecture)
            _require_same("hidden size", stored, loader.config.hidden_size, draft, config.hidden_size)
            _require_same("vocabulary size", stored, decoder.vocab_size, draft, vocab_size)
            _check_vocabulary(stored, decoder.vocab_size, draft, vocab_size)
            return _build_mtp(own, draft, decoder, stored), own.weights
        _check_vocabulary(stored, decoder.vocab_size, draft, vocab_size)
        model = build_layers(own)
        if vocab_size < decoder.vocab_size:  # an id past the embedding gives NaN, which the draft's state would keep
            model.embedding = own.weights.lengthened(model.embedding, decoder.vocab_size)
        return model, own.weights


def _build_mtp(loader: LayerLoader, file: StoredModel, decoder: Decoder, target: StoredModel) -> MtpBlock:
    """The block in `file`, which `loader` reads. It takes the target's embedding and head for any copies of them."""
    config, shape = loader.config, (decoder.vocab_size, loader.config.hidden_size)
    if config.architecture not in MTP_BLOCKS:
        names = ", ".join(MTP_BLOCKS)
        raise NotImplementedError(f"an MTP block's architecture must be one of {names}, found {config.architecture!r}")
    config.keys.one_of("nextn_predict_layers", 1)
    embedding = target.tensors[EMBEDDING]
    known = [(embedding, decoder.embedding), (target.tensors.get(HEAD, embedding), decoder.head_weight)]

    def matrix(name: str) -> Matrix:
        packed, tensor = loader.weights.take(name, shape), file.tensors[name]
        for other, resident in known:
            if _are_equal(tensor, other):
                return resident
        known.append((tensor, new := loader.weights.stacked([packed])))
        return new

    layer = loader.layer(max(config.num_layers, 0))
    block = MtpBlock(layer, MTP_BLOCKS[config.architecture](layer), matrix, decoder.hidden_dtype)
    _require_same("width of hidden states", target, decoder.hidden_size, file, block.hidden_size)
    loader.weights.refuse_untaken(config.architecture, ignored=SHARED_TENSORS)
    return block


def _are_equal(one: Stored, other: Stored) -> bool:
    """Of two tensors of one shape. It reads them only up to their first difference."""
    if one is other:
        return True
    return one.entry.format is other.entry.format and all(map(np.array_equal, one.slices(), other.slices()))


def _check_vocabulary(target: StoredModel, target_size: int, draft: StoredModel, draft_size: int) -> None:
    """Only tokenizers can show that the rows by which two embeddings differ are padding."""
    if not (has_vocabulary(target.metadata) and has_vocabulary(draft.metadata)):
        _require_same("vocabulary size", target, target_size, draft, draft_size)
    elif difference := first_difference(target.metadata, draft.metadata):
        token, *texts = difference
        expected, found = ("absent" if text is None else repr(text) for text in texts)
        raise ValueError(
            f"the draft {draft.path} must have the vocabulary of {target.path}, "
            f"in which token {token} is {expected}, found {found}"
        )


def _require_same(what: str, target: StoredModel, expected: object, draft: StoredModel, found: object) -> None:
    if found != expected:
        raise ValueError(f"the draft {draft.path} must have the {what} of {target.path}, {expected}, found {found}")


@contextlib.contextmanager
def _naming(draft: StoredModel) -> Iterator[None]:
    """Says which of the two files an error is about."""
    try:
        yield
    except (FormatError, NotImplementedError) as error:
        raise type(error)(f"in the draft {draft.path}: {error}") from None
