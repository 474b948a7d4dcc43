"""How byte-level BPE cuts a text into words. A GGUF only names the way, and some files do not even that."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from qdequant.errors import warn_caller
from qdequant.models.text.keys import setting, token_texts


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Each pattern cuts the pieces that the one before it left."""
    whole_words: bool = False
    """Whether a word that is a token is taken even if no merges lead to it."""
    adds_bos: bool = False
    """Whether a text gets the start token, where the file does not say."""


_SUFFIX = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORD = _LEAD + r"\p{L}+"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SYMBOLS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
# As in llama.cpp, only ASCII letters have a case.
_UPPER, _LOWER = r"(?:(?![a-z])[\p{L}\p{M}])", r"(?:(?![A-Z])[\p{L}\p{M}])"
_CASED = rf"{_LEAD}{_UPPER}*{_LOWER}+", rf"{_LEAD}{_UPPER}+{_LOWER}*"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = "|".join([_SUFFIX, _WORD, r"\p{N}{1,3}", _SYMBOLS, _SPACES])
_QWEN2 = "|".join([_SUFFIX, _WORD, r"\p{N}", _SYMBOLS, _SPACES])
_QWEN35 = "|".join([_SUFFIX, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES])
_GPT4O = "|".join([*(f"{word}{_SUFFIX}?" for word in _CASED), r"\p{N}{1,3}", _SYMBOLS_AND_SLASHES, _SPACES])
_TEKKEN = "|".join([*_CASED, r"\p{N}", _SYMBOLS_AND_SLASHES, _SPACES])
# Digits in threes from the right. Only a number's first group looks ahead, or the time would be quadratic.
_THOUSANDS = r"(?<=\p{N})\p{N}{3}|\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"
_TEKKEN_NUM3 = "|".join([*_CASED, _THOUSANDS, _SYMBOLS_AND_SLASHES, _SPACES])
# Kimi's own tokenizer, since llama.cpp's neither cuts at a change of case nor keeps a mark with its letter.
_KIMI_UPPER, _KIMI_LOWER = (
    rf"(?:(?!\p{{Han}})[{case}\p{{Lm}}\p{{Lo}}\p{{M}}])" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_KIMI_WORDS = f"{_LEAD}{_KIMI_UPPER}*{_KIMI_LOWER}+{_SUFFIX}?", f"{_LEAD}{_KIMI_UPPER}+{_KIMI_LOWER}*{_SUFFIX}?"
_KIMI = "|".join([r"\p{Han}+", *_KIMI_WORDS, r"\p{N}{1,3}", _SYMBOLS, _SPACES])
_SEED = "|".join([_SUFFIX, _WORD, r"\p{N}", r" ?[^\s\p{L}\p{N}]+", _SPACES])
_UFAKZEKA = "|".join([_WORD, r"\p{N}", _SYMBOLS, _SPACES])
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"

_DEEPSEEK_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
# DeepSeek-LLM's letters are those that have a case, but for these ranges.
_DEEPSEEK_LETTER = (
    "(?![\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7fa\uab30-\uab68"
    "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001df2a])[\\p{Lu}\\p{Ll}\\p{Lt}]"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?(?:{_DEEPSEEK_LETTER})+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"(?<!\s)\s++\z",
    _DEEPSEEK_ASIAN,
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
        "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
        "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4": PreTokenizer((_GPT2,)),
        "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": PreTokenizer(
            (_LLAMA3,), whole_words=True, adds_bos=True
        ),
        "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_LLAMA3,)),
        "glm4 glm5": PreTokenizer((_LLAMA3,), whole_words=True),
        "minicpm5": PreTokenizer((r"\p{N}{1,3}", _LLAMA3), whole_words=True),
        "qwen2 deepseek-r1-qwen megrez kormo f2llmv2 domyn-edge stablelm2 hunyuan solar-open grok-2": PreTokenizer(
            (_QWEN2,)
        ),
        "qwen35": PreTokenizer((_QWEN35,)),
        "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer((_GPT4O,)),
        "tekken pixtral": PreTokenizer((_TEKKEN,), whole_words=True, adds_bos=True),
        "tekken-num3": PreTokenizer((_TEKKEN_NUM3,), whole_words=True, adds_bos=True),
        "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN, r"\p{N}")),
        "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
        "deepseek-v3 hunyuan-dense joyai-llm": PreTokenizer(_DEEPSEEK_V3),
        "kimi-k2": PreTokenizer((_KIMI,), whole_words=True),
        "seed-coder": PreTokenizer((_SEED,)),
        "ufakzeka": PreTokenizer((_UFAKZEKA,)),
        "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
        "viking": PreTokenizer((_BLOOM, r"\p{N}")),
    }.items()
    for name in names.split()
}

_BY_TOKENS_20000_AND_30000 = {
    ("itis", "Ġshrink"): "llama-bpe",
    ("LANG", "Ġpec"): "qwen2",
    ("Ġtract", "_ids"): "tekken",
    ("ĠBrow", "}/{"): "smollm",
    ("ĠOri", "Ġchapters"): "deepseek-coder",
    ("Socket", "é\N{CEDILLA}Ń"): "deepseek-llm",
    ("zc", '("+'): "starcoder",
    ("possible", "tracing"): "refact",
    ("ĠJunior", "ĠMineral"): "gpt-2",
    ("ĠPeace", "Admin"): "olmo",
    ("amples", "CN"): "falcon",
}
"""Two ordinary tokens identify a vocabulary, also where a fine-tuned model has renamed its special ones."""
_BY_ARCHITECTURE = {
    **dict.fromkeys(["qwen2", "qwen3", "qwen3moe", "qwen3next"], "qwen2"),
    **dict.fromkeys(["qwen35", "qwen35moe", "qwen4exp"], "qwen35"),
    "mistral3": "tekken",
    "gpt-oss": "gpt-4o",
}
_BY_SPECIAL_TOKEN = {
    "<|start_header_id|>": "llama-bpe",
    "<|channel|>": "gpt-4o",
    "<|im_middle|>": "kimi-k2",
    "[gMASK]": "glm4",
    "<\N{FULLWIDTH VERTICAL LINE}place▁holder▁no▁0\N{FULLWIDTH VERTICAL LINE}>": "deepseek-v3",
}


def find_pre_tokenizer(metadata: Mapping[str, Any]) -> PreTokenizer:
    """Files from before May 2024 lack the key, and ollama writes "default" for any that it does not know."""
    if (name := setting(metadata, "pre", "")) in ("", "default"):
        name = _recognize(metadata)
    if name not in PRE_TOKENIZERS:
        raise NotImplementedError(f"the pre-tokenizer must be one of {', '.join(PRE_TOKENIZERS)}, found {name!r}")
    return PRE_TOKENIZERS[name]


def _recognize(metadata: Mapping[str, Any]) -> str:
    texts = token_texts(metadata)
    if len(texts) > 30000 and (name := _BY_TOKENS_20000_AND_30000.get((texts[20000], texts[30000]))):
        return name
    if name := _BY_ARCHITECTURE.get(str(metadata.get("general.architecture"))):
        return name
    for token, name in _BY_SPECIAL_TOKEN.items():
        if token in texts:
            return name
    warn_caller(
        "tokenizer.ggml.pre names no pre-tokenizer, and the vocabulary is not a known one. Text is cut by llama.cpp's "
        "default, which may not be how the model was trained"
    )
    return "default"
