import functools
import subprocess
import sys

import numpy as np
import pytest
from gguf import TokenType
from tokenizers import Regex, pre_tokenizers

import qdequant
from qdequant.models.text import Text, stop_tokens
from qdequant.models.text.pre_tokenizers import PRE_TOKENIZERS
from tests.models import samples
from tests.models.families import wide
from tests.models.vocabularies import (
    LLAMA_CPP_MODELS,
    SPELLING,
    TEXTS,
    VOCABULARIES,
    changed,
    needs_llama_cpp,
    recorded,
    vocabulary,
    with_tokens,
)
from tests.support import ROOT

# The recording's llama.cpp, b9222, cuts these before a combining mark. Newer ones, and the models' own, do not.
CUT_BY_CASE = ["gpt-4o", "tekken"]
# llama.cpp's regular expressions miss the wide space in DeepSeek's range of Asian characters. The models' own do not.
CUT_OTHERWISE = {"marks": CUT_BY_CASE, "spaces": ["deepseek-coder", "deepseek-llm"]}


def ids_of(name, *tokens):
    return [vocabulary(name)["tokenizer.ggml.tokens"].index(token) for token in tokens]


@pytest.mark.filterwarnings("ignore:tokenizer.ggml.pre names no")
@pytest.mark.parametrize("name", VOCABULARIES)
def test_ids_and_stops_are_llama_cpps(name):
    text, expected = Text(vocabulary(name)), recorded(name)
    keys = [key for key in TEXTS if name not in CUT_OTHERWISE.get(key, [])]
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


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("tekken-num3", ["a", "1", "234", "567", " ", "12"]),
        ("minicpm5", ["a", "  ", "123", "4"]),
        ("ufakzeka", ["Ankara", "'dan", " ", "1", "2"]),
        ("kimi-k2", ["中文", "It's", " ", "日本", "の", " ", "123", "4", "/\n", "/get", "URL", " किताब"]),
    ],
)
def test_pre_tokenizers_that_the_recording_lacks_cut_as_their_models_do(name, words):
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PRE_TOKENIZERS[name].patterns]
    cut = pre_tokenizers.Sequence(steps).pre_tokenize_str("".join(words))
    assert [word for word, _ in cut] == words


@needs_llama_cpp
@pytest.mark.parametrize(
    "name",
    [
        *("deepseek-coder", "deepseek-llm", "falcon", "gpt-2", "llama-bpe", "llama-spm", "mpt", "phi-3", "qwen2"),
        *("refact", "starcoder", "command-r", "qwen35", "gemma-4"),
    ],
)
def test_real_vocabularies_give_their_expected_ids(name):
    path = LLAMA_CPP_MODELS / f"ggml-vocab-{name}.gguf"
    divider = "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(divider).split(divider)
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    with qdequant.open(path) as file:
        metadata = {**file.metadata, "tokenizer.ggml.add_bos_token": False, "general.architecture": "llama"}
    assert list(map(functools.partial(Text(metadata).encode, add_special=False), texts)) == expected
    if name not in ("command-r", "qwen35", "gemma-4"):  # qwen35's file has Qwen2's tokens
        assert list(map(Text(metadata | {"tokenizer.ggml.pre": "default"}).encode, texts)) == expected


@pytest.mark.parametrize("pre", [None, "", "default"])
def test_an_unknown_vocabulary_without_a_pre_tokenizer_is_cut_as_llama_cpp_does(pre):
    with pytest.warns(UserWarning, match="tokenizer.ggml.pre names no pre-tokenizer"):
        assert Text(changed("default", pre=pre)).encode(TEXTS["symbols"]) == recorded("default")["symbols"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("pre", [None, "default"])
@pytest.mark.parametrize(
    ("name", "architecture", "tokens"),
    [
        ("qwen2", "qwen3moe", []),
        ("qwen35", "qwen35", []),
        ("qwen35", "qwen4exp", []),
        ("gpt-4o", "gptoss", []),
        ("deepseek-v3", "deepseek2", [wide("<|place~holder~no~0|>")]),
        ("llama-bpe", "llama", ["<|start_header_id|>"]),
        ("tekken", "llama", [{20000: "Ġtract", 30000: "_ids"}.get(token, f"#{token}") for token in range(30001)]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_known_vocabulary_without_a_pre_tokenizer_gets_its_own(name, architecture, tokens, pre):
    metadata = changed(name, pre=pre) | {"general.architecture": architecture}
    added = tokens[len(metadata["tokenizer.ggml.tokens"]) :] or tokens
    text, keys = Text(with_tokens(metadata, added, TokenType.NORMAL)), ["prose", "cases", "numbers", "suffixes"]
    assert [text.encode(TEXTS[key]) for key in keys] == [recorded(name)[key] for key in keys]


def test_gemma_gets_no_leading_space_where_ollama_leaves_out_the_key():
    metadata = changed("gemma", add_space_prefix=None) | {"general.architecture": "gemma3"}
    assert Text(metadata).encode(TEXTS["chat"]) == recorded("gemma")["chat"]


def gemma4():
    """Its scores are all equal, and no merge makes `abc`, `ca` or three line breaks."""
    merges = ["b c", "a b", "▁ a", "▁ ▁", "\n \n", "c \n", "< e", "<e os", "o s", "<eos >", "b c"]
    words = [*"▁abc<eos>\n", *(merge.replace(" ", "") for merge in merges), "abc", "ca", "\n\n\n", "</s>"]
    kinds = dict.fromkeys(words, TokenType.NORMAL) | {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    kinds |= dict.fromkeys(["<bos>", "<eos>", "<|turn>", "<turn|>"], TokenType.CONTROL)
    kinds |= dict.fromkeys(["<|tool_response>", "<tool_response|>"], TokenType.USER_DEFINED)
    keys = {"model": "gemma4", "tokens": list(kinds), "token_type": list(map(int, kinds.values())), "merges": merges}
    keys |= {"bos_token_id": list(kinds).index("<bos>"), "add_bos_token": False}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize(
    "pieces",
    [
        ["a", "bc"],
        ["c", "a", "▁", "ab", "▁▁"],
        ["c", "\n\n\n", "a", "\n\n", "\n\n", "\n"],
        ["<0xC3>", "<0xA9>", "<turn|>", "a"],
    ],
    ids=["by rank", "only listed pairs", "line breaks", "bytes and specials"],
)
def test_gemma_4_merges_by_its_list_and_always_has_its_start_token(pieces):
    text, tokens = Text(metadata := gemma4()), metadata["tokenizer.ggml.tokens"]
    written = "".join(pieces).replace("▁", " ").replace("<0xC3><0xA9>", "é")
    assert [tokens[token] for token in text.encode(written)] == ["<bos>", *pieces]
    assert text.decode(text.encode(written)) == "".join(map(text.detokenizer().add, text.encode(written))) == written


def test_gemma_4s_text_does_not_merge_into_a_control_token():
    ids = Text(metadata := gemma4()).encode("<eos>", add_special=False, parse_special=False)
    assert [metadata["tokenizer.ggml.tokens"][token] for token in ids] == ["<eos", ">"]


def stops(metadata):
    return {metadata["tokenizer.ggml.tokens"][token] for token in stop_tokens(metadata)}


@pytest.mark.parametrize("name", ["qwen2", "gemma"])
@pytest.mark.parametrize("kind", [TokenType.NORMAL, TokenType.USER_DEFINED])
def test_htmls_closing_tag_stops_only_a_model_that_uses_it_as_its_end(name, kind):
    metadata = with_tokens(changed(name, eos_token_id=3), ["</s>"], kind)
    assert stops(metadata) == {"<|im_end|>", "<|end|>", "<|file_sep|>"}
    assert "</s>" in stops(metadata | {"tokenizer.ggml.eos_token_id": 1})
    assert "</s>" in stops(metadata | {"tokenizer.chat_template": "{{ messages[0].content }}</s>"})
    assert "</s>" in stops(changed(name, eos_token_id=3))


def test_gemma_4_and_glm_stop_where_the_next_turn_or_a_tools_result_begins():
    assert stops(gemma4()) == {"<eos>", "<turn|>", "<|tool_response>"}
    other = with_tokens(vocabulary("qwen2"), ["<|user|>", "<|observation|>"], TokenType.CONTROL)
    assert stops(with_tokens(other, ["[gMASK]"], TokenType.CONTROL)) - stops(other) == {"<|user|>", "<|observation|>"}


def test_ordinary_tokens_that_are_spelled_like_ends_are_words():
    words = ["</s>", "<eos>", "[EOS]", "<EOT>", "[PAD]", "<REPO>"]
    metadata = with_tokens(changed("qwen2", eos_token_id=3), words, TokenType.NORMAL)
    assert stops(metadata).isdisjoint(words)
    assert 1 not in Text(metadata).encode("a</s>")
    assert stops(with_tokens(metadata, words, TokenType.CONTROL)) >= set(words)


def test_every_key_that_names_a_stop_token_is_followed():
    keys = {f"{role}_token_id": 40 + i for i, role in enumerate(["eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"])}
    metadata = changed("qwen2", eos_token_ids=[50, 51, -1, 10**6], **keys)
    assert stop_tokens(metadata) == {1, 3, 4, *range(40, 46), 50, 51}


def test_an_ordinary_token_is_not_taken_for_a_start_or_an_end_that_the_file_does_not_state():
    metadata = changed("qwen2", bos_token_id=None, eos_token_id=None)
    metadata = metadata | {"tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"}
    tokens = ["," if i == 11 else token for i, token in enumerate(metadata["tokenizer.ggml.tokens"])]
    metadata = with_tokens(metadata, ["<|user|>"], TokenType.NORMAL) | {"tokenizer.ggml.tokens": tokens}
    assert 11 not in stop_tokens(metadata)
    assert Text(metadata).chat_prompt([{"role": "user", "content": "a"}]) == ids_of("qwen2", "a")


def test_a_closed_file_gives_the_same_ids(tmp_path):
    with qdequant.open(samples.write("llama", tmp_path / "m.gguf", metadata=vocabulary("llama2"))) as file:
        text = Text(file.metadata)
    assert text.encode(TEXTS["prose"]) == recorded("llama2")["prose"]


def test_a_start_token_that_is_written_out_is_not_doubled():
    assert Text(vocabulary("llama-bpe")).encode("<s>" + TEXTS["prose"]) == recorded("llama-bpe")["prose"]


def test_a_continuation_keeps_its_first_space():
    text, ids = Text(vocabulary("llama2")), recorded("llama2")["prose"]
    assert text.decode(ids[1:]) == "".join(map(text.detokenizer().add, ids)) == " " + TEXTS["prose"]


def test_padding_and_the_added_end_token_have_no_text():
    assert Text(vocabulary("stated")).decode(recorded("stated")["prose"]) == TEXTS["prose"]
    assert Text(vocabulary("qwen2")).decode(ids_of("qwen2", "a", "[PAD9]", "b")) == "ab"


@pytest.mark.parametrize(("name", "spell"), [("qwen2", SPELLING.get), ("gemma", "<0x{:02X}>".format)])
def test_a_stream_gives_whole_characters_as_soon_as_it_can(name, spell):
    text, ids = Text(vocabulary(name)), ids_of(name, *map(spell, "é🦙".encode() + b"\xff" + "中".encode()[:2]))
    detokenizer = text.detokenizer()
    assert [detokenizer.add(token) for token in ids] == ["", "é", "", "", "", "🦙", "\ufffd", "", ""]
    assert detokenizer.finish() == "\ufffd"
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
        ("qwen2", {"pre": "chameleon"}, NotImplementedError, "the pre-tokenizer must be .* found 'chameleon'"),
        ("qwen2", {"eos_token_ids": ["a"]}, qdequant.FormatError, "tokenizer.ggml.eos_token_ids"),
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
