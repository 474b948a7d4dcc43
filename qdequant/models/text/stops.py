"""The tokens that end a text or a turn. Files state few of them, so the usual ones are also known by their texts."""

from collections.abc import Mapping
from typing import Any

from qdequant.models.text.keys import has_vocabulary, stated_id, stated_ids
from qdequant.models.text.specials import END_TEXTS, Specials

_FILE_END_TEXTS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
"""What a model of code writes between files, by the key that may state it."""
_GLM_NEXT_TURNS = ("<|user|>", "<|observation|>")
"""GLM ends its turn by beginning the next. Not every converter states these."""


def stop_tokens(metadata: Mapping[str, Any]) -> frozenset[int]:
    """The ids that end a reply: all that the file's keys name, and the special tokens that are known as ends.

    These are llama.cpp's, but that it also stops at an ordinary word that is spelled like one, such as HTML's </s>.
    """
    if not has_vocabulary(metadata):
        return frozenset()
    specials = Specials(metadata)
    unstated = (texts for key, texts in _FILE_END_TEXTS.items() if stated_id(metadata, key) is None)
    found = {text: specials.ids[text] for text in END_TEXTS.union(*unstated) if text in specials.ids}
    if "</s>" not in specials.controls:  # Gemma has HTML's tags as user-defined tokens
        found.pop("</s>", None)
    stated = (token for key in ("eos", "eot", "eom", *_FILE_END_TEXTS) for token in stated_ids(metadata, key))
    stops = {*found.values(), *stated}
    if found.keys() >= {"<|return|>", "<|call|>", "<|end|>"}:
        stops.discard(found["<|end|>"])  # it ends gpt-oss's reasoning, and the answer is still to come
    if "[gMASK]" in specials.ids:
        stops.update(specials.ids[text] for text in _GLM_NEXT_TURNS if text in specials.ids)
    return frozenset(stops)
