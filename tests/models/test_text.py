import subprocess
import sys

import numpy as np
import pytest

import qdequant
from qdequant.models.text import Text, stop_tokens
from tests.models import samples
from tests.models.vocabularies import SPELLING, TEXTS, VOCABULARIES, recorded, vocabulary
from tests.support import ROOT

# The recording's llama.cpp, b9222, cuts these before a combining mark. Newer ones, and the models' own, do not.
CUT_BY_CASE = ["gpt-4o", "tekken"]


def changed(name, **keys):
    """None drops a key."""
    metadata = vocabulary(name) | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return {key: value for key, value in metadata.items() if value is not None}


def ids_of(name, *tokens):
    return [vocabulary(name)["tokenizer.ggml.tokens"].index(token) for token in tokens]


@pytest.mark.parametrize("name", VOCABULARIES)
def test_ids_and_stops_are_llama_cpps(name):
    text, expected = Text(vocabulary(name)), recorded(name)
    keys = [key for key in TEXTS if key != "marks" or name not in CUT_BY_CASE]
    assert {key: text.encode(TEXTS[key]) for key in keys} == {key: expected[key] for key in keys}
    assert stop_tokens(vocabulary(name)) == set(expected["stops"])


@pytest.mark.parametrize("name", CUT_BY_CASE)
def test_a_combining_mark_stays_with_its_letter(name):
    word = "".join(SPELLING[byte] for byte in "e\u0301a".encode())
    assert Text(changed(name, add_bos_token=False)).encode("e\u0301a") == ids_of(name, word)


@pytest.mark.parametrize("name", ["qwen2", "llama-bpe", "llama2", "gemma"])
def test_llama_cpps_ids_decode_to_their_text(name):
    text = Text(vocabulary(name))
    assert {key: text.decode(np.array(recorded(name)[key], int)) for key in TEXTS} == TEXTS


def test_a_closed_file_gives_the_same_ids(tmp_path):
    with qdequant.open(samples.write("llama", tmp_path / "m.gguf", metadata=vocabulary("llama2"))) as file:
        text = Text(file.metadata)
    assert text.encode(TEXTS["prose"]) == recorded("llama2")["prose"]


def test_a_start_token_that_is_written_out_is_not_doubled():
    assert Text(vocabulary("llama-bpe")).encode("<s>" + TEXTS["prose"]) == recorded("llama-bpe")["prose"]


def test_a_continuation_keeps_its_first_space():
    text, ids = Text(vocabulary("llama2")), recorded("llama2")["prose"]
    assert text.decode(ids[1:]) == "".join(text.stream(ids)) == " " + TEXTS["prose"]


def test_padding_and_the_added_end_token_have_no_text():
    assert Text(vocabulary("stated")).decode(recorded("stated")["prose"]) == TEXTS["prose"]
    assert Text(vocabulary("qwen2")).decode(ids_of("qwen2", "a", "[PAD9]", "b")) == "ab"


@pytest.mark.parametrize(("name", "spell"), [("qwen2", SPELLING.get), ("gemma", "<0x{:02X}>".format)])
def test_a_stream_gives_whole_characters_as_soon_as_it_can(name, spell):
    text, ids = Text(vocabulary(name)), ids_of(name, *map(spell, "é🦙".encode() + b"\xff" + "中".encode()[:2]))
    left = iter(ids)
    assert [(piece, left.__length_hint__()) for piece in text.stream(left)] == [("é", 7), ("🦙", 3), ("\ufffd", 2)]
    assert text.decode(ids) == "é🦙\ufffd\ufffd"


@pytest.mark.parametrize("metadata", [{}, {"tokenizer.ggml.model": "none"}, {"tokenizer.ggml.model": "no_vocab"}])
def test_no_vocabulary_is_an_error_only_for_text(metadata):
    text = Text(metadata)
    assert (stop_tokens(metadata), text.has_chat_template) == (set(), False)
    for use, argument in (text.encode, "a"), (text.decode, [0]), (text.chat_prompt, [{"role": "user", "content": ""}]):
        with pytest.raises(ValueError, match="the file has no vocabulary"):
            use(argument)


@pytest.mark.parametrize(
    ("name", "keys", "error", "cause"),
    [
        ("qwen2", {"model": "bert"}, NotImplementedError, "the tokenizer must be .* found 'bert'"),
        ("qwen2", {"pre": "falcon"}, NotImplementedError, "the pre-tokenizer must be .* found 'falcon'"),
        ("qwen2", {"pre": None}, NotImplementedError, "the pre-tokenizer must be .* found 'default'"),
        ("qwen2", {"tokens": [1, 2]}, qdequant.FormatError, "tokenizer.ggml.tokens"),
        ("qwen2", {"merges": None}, qdequant.FormatError, "tokenizer.ggml.merges is missing"),
        ("qwen2", {"merges": ["nothing known"]}, qdequant.FormatError, "do not make a tokenizer"),
        ("qwen2", {"add_bos_token": "no"}, qdequant.FormatError, "add_bos_token must be bool, found str"),
        ("llama2", {"scores": [0.0]}, qdequant.FormatError, "scores must have a number for each of .* found 1"),
    ],
)
def test_a_bad_vocabulary_is_named(name, keys, error, cause):
    with pytest.raises(error, match=cause):
        Text(changed(name, **keys)).encode("a")


@pytest.mark.parametrize(("name", "lost"), [("qwen2", SPELLING[0xC5]), ("llama2", "<0xC5>")])
def test_a_character_without_tokens_is_not_dropped(name, lost):
    tokens = ["spare" if token == lost else token for token in vocabulary(name)["tokenizer.ggml.tokens"]]
    with pytest.raises(ValueError, match="cannot spell 'ő'"):
        Text(changed(name, tokens=tokens)).encode("aőb")


def test_bad_arguments():
    text, count = Text(vocabulary("llama2")), len(vocabulary("llama2")["tokenizer.ggml.tokens"])
    with pytest.raises(TypeError, match="text must be a str, found bytes"):
        text.encode(b"a")
    with pytest.raises(ValueError, match="must be valid Unicode"):
        text.encode("a\udc80")
    with pytest.raises(TypeError, match="a token id must be an integer"):
        text.decode([1.0])
    for token in -1, count:
        with pytest.raises(ValueError, match=f"from 0 to {count - 1}, found {token}"):
            text.decode([token])


@pytest.mark.parametrize(("library", "chat"), [("tokenizers", False), ("jinja2", True)])
def test_a_missing_library_names_the_extra(monkeypatch, library, chat):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=rf"text needs {library}: pip install 'qdequant\[text\]'"):
        Text(vocabulary("qwen2")).check(chat=chat)


def test_ids_alone_need_neither_library():
    script = "import sys, qdequant.models.text; print({'tokenizers', 'jinja2'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "set()\n"
