"""A byte-level vocabulary of any size, with a chat template, so that a shaped model can be served.

Like a trained one it has mostly words, with and without a space before them, and some numbers and punctuation. Each
token is a shorter one and a character, which is its merge.
"""

import functools
import random
import string

import gguf
from gguf.vocab import bytes_to_unicode

_START, _END, _TURN_START, _TURN_END = _SPECIALS = "<|begin_of_text|>", "<|end_of_text|>", "<|im_start|>", "<|im_end|>"
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TEMPLATE_TOKENS = 9
"""Round one user's message: the start token, three markers, two roles and three line feeds."""
_SPELLING = bytes_to_unicode()
_SPACE = _SPELLING[ord(" ")]
_LETTERS = "etaoinshrdlcumwfgypbvkjxqz"
_LETTER_WEIGHTS = [0.75**rank for rank in range(len(_LETTERS))]
_PROMPT_WORDS = random.Random(0)


def add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    tokens = _ordinary_tokens(size)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list([*tokens, *_SPECIALS])
    writer.add_token_types([gguf.TokenType.NORMAL] * len(tokens) + [gguf.TokenType.CONTROL] * len(_SPECIALS))
    writer.add_token_merges([f"{token[:-1]} {token[-1]}" for token in tokens if len(token) > 1])
    writer.add_bos_token_id(len(tokens) + _SPECIALS.index(_START))
    writer.add_eos_token_id(len(tokens) + _SPECIALS.index(_TURN_END))
    writer.add_add_bos_token(True)
    writer.add_chat_template(_TEMPLATE)


def textless_ids(size: int) -> list[int]:
    """The special tokens, and the bytes that are no character alone. llama-server fails a reply with such a byte."""
    return [*range(128, 256), *range(size - len(_SPECIALS), size)]


def fresh_messages(size: int, prompt_tokens: int) -> list[dict[str, str]]:
    """A chat whose prompt has exactly so many tokens. Each call gives other words, so no prefix cache has them."""
    if prompt_tokens <= _TEMPLATE_TOKENS:
        raise ValueError(f"a prompt must have over {_TEMPLATE_TOKENS} tokens, found {prompt_tokens}")
    return [{"role": "user", "content": fresh_text(size, prompt_tokens - _TEMPLATE_TOKENS)}]


def fresh_text(size: int, tokens: int) -> str:
    return "".join(_PROMPT_WORDS.choices(_words(size), k=tokens))


@functools.cache
def _words(size: int) -> list[str]:
    """Each is one token wherever it stands, since Llama 3's pre-tokenizer takes a whole word that is a token."""
    return [f" {token[1:]}" for token in _ordinary_tokens(size) if token[0] == _SPACE and token[1:].isalpha()]


@functools.cache
def _ordinary_tokens(size: int) -> list[str]:
    count, draws = size - len(_SPECIALS), random.Random(0)
    tokens = dict.fromkeys(_SPELLING[byte] for byte in range(256))
    texts = iter(("system", "user", "assistant", '{"', '":"', '","', '"},{"'))
    while len(tokens) < count:
        text = next(texts, None) or _made_up_text(draws)
        tokens |= dict.fromkeys(text[:end] for end in range(2, len(text) + 1))
    return list(tokens)[:count]


def _made_up_text(draws: random.Random) -> str:
    space, kind = draws.choice(("", _SPACE, _SPACE)), draws.random()
    if kind < 0.02:
        return "".join(draws.choices(string.digits, k=3))
    if kind < 0.07:
        return space + "".join(draws.choices(string.punctuation, k=draws.randint(1, 3)))
    return space + "".join(draws.choices(_LETTERS, _LETTER_WEIGHTS, k=draws.randint(3, 8)))
