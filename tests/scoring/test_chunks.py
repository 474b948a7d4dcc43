"""From a text file to chunks."""

import re
import tracemalloc

import numpy as np
import pytest

from qdequant.cli import chunks
from qdequant.cli.chunks import read_chunks
from qdequant.models.text.tokenizer import Tokenizer
from tests.models import vocabularies
from tests.scoring.recorded import CONTEXT, TEXT, VOCABULARIES, recorded


@pytest.fixture
def read(tmp_path):
    def read(content, vocabulary="llama2", context=1, limit=None):
        (path := tmp_path / "text.txt").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_chunks(str(path), Tokenizer(vocabularies.vocabulary(vocabulary)), context, limit)

    return read


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr(chunks, "_BLOCK", 37)
    monkeypatch.setattr(chunks, "_MARGIN", 16)


def ids_of(text, vocabulary):
    tokenizer = Tokenizer(vocabularies.vocabulary(vocabulary))
    return tokenizer.start + tokenizer.encode_bare(tokenizer.specials.split(text, finds_controls=False))


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_the_chunks_are_llama_perplexitys(read, vocabulary):
    expected = np.array(recorded()["tokens"][vocabulary].split(), np.int32).reshape(-1, CONTEXT)
    if vocabulary != "qwen2":
        expected[:, 0] = 0  # it records the tokens before it puts the start token in
    np.testing.assert_array_equal(read(TEXT, vocabulary, CONTEXT), expected, strict=True)
    np.testing.assert_array_equal(read(TEXT, vocabulary, CONTEXT, limit=1), expected[:1])
    np.testing.assert_array_equal(read(TEXT, vocabulary, CONTEXT, limit=1000), expected)


def test_only_the_last_line_end_is_dropped_and_no_end_token_is_added(read):
    assert read("a b c\n\n", "qwen2")[:, 0].tolist() == ids_of("a b c\n", "qwen2")
    with pytest.raises(ValueError, match=f"found {len(ids_of('a b c', 'stated'))}$"):
        read("a b c\n", "stated", context=99)


def test_control_tokens_stay_text(read):
    end = vocabularies.CONTROLS.index("<|im_end|>")
    assert end not in read(TEXT, "qwen2")


@pytest.mark.usefixtures("short_blocks")
@pytest.mark.parametrize("vocabulary", ["llama2", "phi-3", "llama-bpe", "gpt-4o", "deepseek-llm", "falcon"])
def test_a_text_in_pieces_gets_the_ids_of_the_whole(vocabulary):
    lines = [*TEXT.split("\n"), "=" * 61, "7" * 50, " " * 45, "a" * 70, "1234,5.67,-8901", "#.#", ""]
    text, tokenizer = (
        "\n".join(np.random.default_rng(0).choice(lines, 150)),
        Tokenizer(vocabularies.vocabulary(vocabulary)),
    )

    def encode(text):
        return tokenizer.encode_bare(tokenizer.specials.split(text))

    pieces = list(chunks._encode_in_pieces((text[at : at + 37] for at in range(0, len(text), 37)), encode, "text"))
    assert len(pieces) > 30
    assert [token for piece in pieces for token in piece] == encode(text)


@pytest.mark.usefixtures("short_blocks")
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_text_as_people_save_it_gives_the_clean_ones_chunks(read, newline):
    saved = ("\ufeff" + TEXT.replace("\n", newline)).encode()
    assert read(saved, "qwen2")[:, 0].tolist() == ids_of(TEXT.removesuffix("\n"), "qwen2")


@pytest.mark.usefixtures("short_blocks")
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (("plain\n" * 20 + "café\n").encode("cp1252"), "must be UTF-8 text, found the byte 0xe9 in line 21"),
        ("\n\nno mark".encode("utf-16-le"), "found a zero byte in line 2: if it is UTF-16 or UTF-32, save it as UTF-8"),
        *[(TEXT.encode(encoding), "save it as UTF-8") for encoding in ("utf-16", "utf-32")],
        ("中文".encode("utf-16"), "must be UTF-8 text, found the byte 0xff in line 1"),
        (b"", "must have at least 2 tokens for a context of 1, found 1"),
    ],
    ids=["Latin-1", "no mark", "UTF-16", "UTF-32", "no zero", "empty"],
)
def test_a_file_that_is_no_clear_text_is_refused(read, content, cause):
    with pytest.raises(ValueError, match=f"text.txt .*{re.escape(cause)}"):
        read(content)


@pytest.mark.usefixtures("short_blocks")
def test_a_short_text_is_told_the_tokens_that_it_needs(read):
    count = len(ids_of(TEXT.removesuffix("\n"), "llama2"))
    assert len(read(TEXT, context=count // 2, limit=1)) == 1
    with pytest.raises(ValueError, match=f"at least {count // 2 * 2 + 2} tokens for a context of .*, found {count}"):
        read(TEXT, context=count // 2 + 1, limit=1)


@pytest.mark.parametrize("part", [TEXT, "12,3.5,", "#.#\n"], ids=["prose", "numbers", "lines of signs"])
def test_a_limit_leaves_the_rest_of_the_file_unread(read, part):
    content = part.encode() * (150_000 // len(part)) + b"\xff"
    assert read(content, context=CONTEXT, limit=3).shape == (3, CONTEXT)


def test_a_text_that_cannot_be_cut_is_refused_before_the_rest_is_read(read):
    with pytest.raises(ValueError, match=r"text.txt must .* every 1,048,576 characters, found none in [\d,]+$"):
        read(b"ACGT" * 300_000 + b"\xff", limit=1)


def test_a_token_costs_little_more_than_its_four_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "_BLOCK", 2048)
    (path := tmp_path / "text.txt").write_bytes(TEXT.encode() * 300)
    (tokenizer := Tokenizer(vocabularies.vocabulary("qwen2"))).encode([TEXT])
    tracemalloc.start()
    try:
        count, (_, peak) = read_chunks(str(path), tokenizer, CONTEXT).size, tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 7 * count
