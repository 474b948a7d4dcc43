"""The tokens that are found in a text by their spelling, before the rest of it is merged into tokens."""

from collections.abc import Iterator, Mapping
from typing import Any

from gguf import TokenType

from qdequant.models.text.chat_formats import template_source
from qdequant.models.text.keys import MARKER, setting, stated_ids, token_numbers, token_texts, usual_id

END_TEXTS = frozenset(
    {
        *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
        *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<EOT>", "[EOT]", "<end_of_turn>", "<end_of_utterance>"),
        *("<|end|>", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>"),
    }
)
"""The usual spellings of the end of a text or a turn."""

_CONTROL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
_UNMISTAKABLE = ("<|", "<\N{FULLWIDTH VERTICAL LINE}", "<start_of_turn>", "<end_of_turn>", "<end_of_utterance>")
"""A marker that starts with one of these is no word of any language."""


class Specials:
    """Converters and fine-tuning tools often type a marker wrongly, so its spelling and its use count too."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        texts, types = token_texts(metadata), token_numbers(metadata, "token_type", TokenType.NORMAL)
        in_template = set(MARKER.findall(template_source(metadata)))
        stated = {token for role in ("bos", "eos", "eot", "eom") for token in stated_ids(metadata, role)}

        def is_control(token: int) -> bool:
            text = texts[token]
            if types[token] in _CONTROL_TYPES:
                return True
            is_used = token in stated or text in in_template
            if types[token] != TokenType.USER_DEFINED:
                return (is_used or text.startswith(_UNMISTAKABLE)) and bool(MARKER.fullmatch(text))
            if text == "</s>":  # which in Gemma is HTML's
                return is_used or token == usual_id(metadata, "eos")
            is_closing = text.startswith("<") and text.endswith("|>")  # as Gemma 4's <channel|>
            return token in stated or text.startswith(_UNMISTAKABLE) or is_closing or text in END_TEXTS

        unusual = [i for i, text in enumerate(texts) if text and (types[i] != TokenType.NORMAL or text[0] in "<[")]
        found = [token for token in unusual if types[token] == TokenType.USER_DEFINED or is_control(token)]
        found.sort(key=lambda token: -len(texts[token].encode(errors="surrogateescape")))
        self.ids = {texts[token]: token for token in found}
        """All special tokens, longest first, which is the order in which llama.cpp looks for them."""
        self.controls = frozenset(texts[token] for token in found if is_control(token))
        """The special tokens that give a text its structure. The rest are tags such as <think>, or runs of spaces."""
        # No key says that Phi-3's tokens swallow the white space behind them, so llama.cpp goes by the name.
        name = str(metadata.get("general.name", "")).lower()
        is_phi3 = setting(metadata, "model", "") == "llama" and ("phi-3" in name or "phi3" in name)
        self._swallowing = self.ids.keys() - {"<unk>", "<s>", "<|endoftext|>"} if is_phi3 else set()

    def split(self, text: str, *, finds_controls: bool = True) -> list[str | int]:
        """The ids of the special tokens, and the texts between them."""
        parts: list[str | int] = [text] if text else []
        for special in self.ids:
            if (finds_controls or special not in self.controls) and special in text:
                parts = [piece for part in parts for piece in self._split_at(special, part)]
        return parts

    def _split_at(self, special: str, part: str | int) -> Iterator[str | int]:
        if isinstance(part, int):
            yield part
            return
        for i, piece in enumerate(part.split(special)):
            if i:
                yield self.ids[special]
                if special in self._swallowing:
                    piece = piece.lstrip(" \t\n\v\f\r")
            if piece:
                yield piece
