"""How byte-level BPE cuts a text into words. A GGUF only names the way."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it left."""
    whole_words: bool = False
    """Whether a word that is a token is taken even if no merges lead to it."""
    adds_bos: bool = False
    """Unless the file says otherwise."""


_SUFFIX = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
# As in llama.cpp, only ASCII letters have a case.
_UPPER, _LOWER = r"(?:(?![a-z])[\p{L}\p{M}])", r"(?:(?![A-Z])[\p{L}\p{M}])"
_CASED = rf"{_LEAD}{_UPPER}*{_LOWER}+", rf"{_LEAD}{_UPPER}+{_LOWER}*"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = "|".join([_SUFFIX, _LEAD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])
_QWEN2 = "|".join([_SUFFIX, _LEAD + r"\p{L}+", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])
_QWEN35 = "|".join([_SUFFIX, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES])
_GPT4O = "|".join([*(f"{word}{_SUFFIX}?" for word in _CASED), r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])
_TEKKEN = "|".join([*_CASED, r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])

PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        ("gpt-2",): PreTokenizer((_GPT2,)),
        ("smollm", "starcoder", "refact"): PreTokenizer((r"\p{N}", _GPT2)),
        ("llama-bpe", "llama3", "llama-v3", "falcon3"): PreTokenizer((_LLAMA3,), whole_words=True, adds_bos=True),
        ("dbrx", "smaug-bpe"): PreTokenizer((_LLAMA3,)),
        ("qwen2", "deepseek-r1-qwen"): PreTokenizer((_QWEN2,)),
        ("qwen35",): PreTokenizer((_QWEN35,)),
        ("gpt-4o",): PreTokenizer((_GPT4O,)),
        ("tekken", "pixtral"): PreTokenizer((_TEKKEN,), whole_words=True, adds_bos=True),
    }.items()
    for name in names
}
