"""How names are read, and which file they choose. Nothing here has a hub."""

import ast
import re

import pytest

from qdequant.files.hub.choice import candidates, shards_of
from qdequant.files.hub.names import HubName, parse_name
from tests.models.vocabularies import LLAMA_CPP_MODELS, needs_llama_cpp


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("hf.co/o/r.1", {}),
        ("HF.co/o/r.1/", {}),
        ("hf.co/o/r.1:UD-Q4_K_XL", {"quant": "UD-Q4_K_XL"}),
        ("huggingface.co/o/r.1:q8_0", {"quant": "q8_0"}),
        ("hf.co/o/r.1/a/b.GGUF", {"file": "a/b.GGUF"}),
        ("https://www.huggingface.co/o/r.1#usage", {}),
        ("https://huggingface.co/o/r.1?show_file_info=a%2Fb.gguf", {"file": "a/b.gguf"}),
        ("https://huggingface.co/o/r.1/tree/v2", {"revision": "v2"}),
        ("https://huggingface.co/o/r.1/tree/main/BF16/", {"folder": "BF16"}),
        ("https://huggingface.co/o/r.1/blob/main/a%20b.gguf", {"file": "a b.gguf"}),
        ("http://hf.co/o/r.1/resolve/v2/a/b.gguf?download=true", {"revision": "v2", "file": "a/b.gguf"}),
        ("https://hf.co/o/r.1/blob/refs%2Fpr%2F3/b.gguf", {"revision": "refs/pr/3", "file": "b.gguf"}),
        ("https://hf.co/o/r.1/blob/refs/pr/3/b.gguf", {"revision": "refs/pr/3", "file": "b.gguf"}),
    ],
)
def test_names_and_urls(text, parts):
    assert parse_name(text)._replace(text="") == HubName("", "o/r.1", **parts)


FILES = [
    *("README.md", "m-BF16.gguf", "m.f16.gguf", "m-IQ4_XS.gguf", "m-Q4_0_4_4.gguf", "m-MTP-Q3_K_S.gguf"),
    *(
        "m-Q4_K_M.gguf",
        "m-UD-Q4_K_M.gguf",
        "m-UD-Q2_K_XL.gguf",
        "m-Q8_0.gguf",
        *shards_of("m-Q8_0-00001-of-00002.gguf"),
    ),
    *shards_of("Q6_K/m-00001-of-00003.gguf"),
    *("mmproj-F16.gguf", "m-Q5_0-imatrix.gguf", "mtp-m-Q5_0.gguf", "m-draft-Q5_0.gguf", "MTP/m-Q5_0.gguf"),
    *("dflash-m-Q5_0.gguf", "eagle3-m-Q5_0.gguf", "dspark-m-Q5_0.gguf", "m-Q5_0.gguf.sha256"),
]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("", "m-Q4_K_M.gguf"),
        (":F16", "m.f16.gguf"),
        (":bf16", "m-BF16.gguf"),
        (":UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        (":Q2_K_XL", "m-UD-Q2_K_XL.gguf"),
        (":Q3_K_S", "m-MTP-Q3_K_S.gguf"),
        (":Q8_0", "m-Q8_0.gguf"),
        (":Q6_K", "Q6_K/m-00001-of-00003.gguf"),
        ("/tree/main/Q6_K", "Q6_K/m-00001-of-00003.gguf"),
        ("/mmproj-F16.gguf", "mmproj-F16.gguf"),
        *((f":{quant}", None) for quant in ("Q4_XS", "Q4_0", "Q4_K", "Q5_0", "Q8.0")),
    ],
)
def test_a_quant_is_a_whole_word_of_a_models_path(ending, expected):
    assert candidates(parse_name(f"hf.co/o/r{ending}"), FILES) == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["m-F16.gguf", "m-Q8_0.gguf"], ["m-Q8_0.gguf"]),
        (["m.gguf", "mmproj-Q8_0.gguf"], ["m.gguf"]),
        (["m-F16.gguf", "m-Q2_K.gguf"], ["m-F16.gguf", "m-Q2_K.gguf"]),
    ],
)
def test_without_a_quant(files, expected):
    assert candidates(parse_name("hf.co/o/r"), files) == expected


def recorded_choices():
    """Real repositories' files, with a quant and the file that llama.cpp takes for it, from its own tests."""
    source = (LLAMA_CPP_MODELS.parent / "tests" / "test-model-resolution.cpp").read_text(encoding="utf-8")
    table = re.sub(r"(?m)^ *//.*", "", re.search(r"real_repos\[\] = (\{.*?\n\});", source, re.S)[1])
    for repository, entries, choices, _ in ast.literal_eval(table.replace("{", "[").replace("}", "]")):
        firsts = [f"{name}-00001-of-{count[0]:05}.gguf" if count else name for name, *count in entries]
        files = [shard for first in firsts for shard in shards_of(first)]
        for quant, file, *_ in choices:
            yield HubName("", repository, quant=quant or None), files, file


@needs_llama_cpp
def test_no_real_repository_gives_another_file_than_in_llama_cpp():
    same = 0
    for name, files, expected in recorded_choices():
        found = candidates(name, files)
        if re.search("draft|^MTP/", expected):  # a drafter that llama.cpp takes for the model
            assert expected not in found, name
        elif len(found) > 1:  # llama.cpp takes the first, and we ask
            assert expected in found, name
        else:
            assert found == ([expected] if expected else []), name
            same += 1
    assert same > 500
