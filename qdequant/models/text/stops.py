"""The tokens that end a text or a turn. Files state few of them, so llama.cpp also knows them by their texts."""

from collections.abc import Mapping
from typing import Any

from qdequant.models.text.keys import has_vocabulary, stated_id, token_texts

END_TEXTS = frozenset(
    {
        *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
        *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<EOT>", "<end_of_turn>", "<end_of_utterance>"),
        *("<|end|>", "<|return|>", "<|call|>"),
    }
)
_FILE_END_TEXTS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
"""What a model of code writes between files, by the key that may state it."""


def stop_tokens(metadata: Mapping[str, Any]) -> frozenset[int]:
    """The ids at which llama.cpp stops generating. A file without a vocabulary has none."""
    if not has_vocabulary(metadata):
        return frozenset()
    unstated = (texts for key, texts in _FILE_END_TEXTS.items() if stated_id(metadata, key) is None)
    known = END_TEXTS.union(*unstated)
    found = {text: token for token, text in enumerate(token_texts(metadata)) if text in known}
    stops = {*found.values(), *(stated_id(metadata, key) for key in ("eos", "eot", "eom", *_FILE_END_TEXTS))}
    if found.keys() >= {"<|return|>", "<|call|>"}:
        stops.discard(found.get("<|end|>"))  # it ends gpt-oss's reasoning, and the answer is still to come
    return frozenset(token for token in stops if token is not None)
