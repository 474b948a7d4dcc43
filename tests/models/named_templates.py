"""Chats for the templates that a file only names, and what llama.cpp makes of them.

After any change here, record again: `python -m tests.models.named_templates path/to/libllama.so`.
"""

import ctypes
import json
import sys
from pathlib import Path

from qdequant.models.text.chat_formats import NAMED_TEMPLATES

RECORD = Path(__file__).parents[1] / "data" / "named-templates.json"

_TURNS = [("user", " Hi\n"), ("assistant", " Yes "), ("user", "More"), ("assistant", "No"), ("user", "Why?")]
CHATS = [_TURNS[:1], _TURNS, [("system", "Be brief "), *_TURNS[:3]]]


def _apply(library, name, chat):
    texts = [text.encode() for message in chat for text in message]  # a message is two pointers
    messages, prompt = (ctypes.c_char_p * len(texts))(*texts), ctypes.create_string_buffer(4096)
    count = ctypes.c_size_t(len(chat))
    size = library.llama_chat_apply_template(name.encode(), messages, count, True, prompt, len(prompt))
    assert size > 0, name
    return prompt.raw[:size].decode()


def main(path):
    library = ctypes.CDLL(path)
    record = {name: [_apply(library, name, chat) for chat in CHATS] for name in NAMED_TEMPLATES}
    RECORD.write_text(json.dumps(record, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1])
