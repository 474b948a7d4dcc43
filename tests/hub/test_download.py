"""Models by name, through the real huggingface_hub, from a stand-in for the hub."""

import json
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType

import qdequant
from qdequant.cli import main
from tests.files.builders import assert_values, packed_bytes, random_tensor, small_model, write
from tests.models import samples

REPOSITORY = "owner/model-GGUF"
NAME = f"hf.co/{REPOSITORY}"


@pytest.fixture
def files_of(tmp_path_factory):
    def files_of(path, label=None, tensors=None, **options):
        """A model's files, by their paths in a repository. It has its path as its label, unless given another."""
        folder = tmp_path_factory.mktemp("upload")
        (folder / path).parent.mkdir(exist_ok=True)
        metadata = [("label", label or path, GGUFValueType.STRING)]
        written = write(folder / path, tensors or small_model(), metadata, **options)
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in written}

    return files_of


@pytest.fixture
def files(hub, files_of):
    files = {"README.md": b"A model."} | files_of("m-Q4_K_M.gguf") | files_of("m-Q2_K.gguf")
    files |= files_of("mmproj-m-Q8_0.gguf") | files_of("Q8_0/m-Q8_0.gguf", split_max_tensors=2)
    hub.commit(REPOSITORY, files)
    return files


def label(name):
    return qdequant.open(name).metadata["label"]


def downloaded(hub):
    return [file for file, _ in hub.downloads]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (NAME, "m-Q4_K_M.gguf"),
        (f"{NAME}:q2_k", "m-Q2_K.gguf"),
        (f"{NAME}/m-Q2_K.gguf", "m-Q2_K.gguf"),
        (f"https://huggingface.co/{REPOSITORY}/resolve/main/m-Q2_K.gguf?download=true", "m-Q2_K.gguf"),
    ],
)
def test_only_the_named_file_is_downloaded_and_only_once(hub, files, name, expected):
    assert label(name) == label(name) == expected
    assert downloaded(hub) == [expected]


@pytest.mark.parametrize("ending", [":Q8_0", "/Q8_0/m-Q8_0-00002-of-00003.gguf"])
def test_all_shards_come(hub, files, ending):
    tensors = qdequant.load(NAME + ending)
    assert downloaded(hub) == [f"Q8_0/m-Q8_0-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    for name, (data, qtype) in small_model().items():
        assert_values(tensors[name], data, qtype)


def test_shards_come_from_one_commit_though_the_branch_moves(hub, files, files_of):
    others = {name: (data ^ 1, qtype) for name, (data, qtype) in small_model().items()}
    hub.after_download = lambda file: hub.commit(
        REPOSITORY, files_of("Q8_0/m-Q8_0.gguf", "", others, split_max_tensors=2)
    )
    found = {name: packed_bytes(tensor) for name, tensor in qdequant.open(f"{NAME}:Q8_0").items()}
    assert found == {name: data.tobytes() for name, (data, _) in small_model().items()}


def test_a_missing_shard_is_refused_before_any_download(hub, files):
    del files["Q8_0/m-Q8_0-00003-of-00003.gguf"]
    with pytest.raises(FileNotFoundError, match=r"shard is missing.*00003-of-00003"):
        qdequant.open(f"{NAME}:Q8_0")
    assert hub.downloads == []


@pytest.mark.parametrize("ending", [":Q5_K_M", "/absent.gguf"])
def test_an_absent_model_lists_those_that_exist(hub, files, ending):
    with pytest.raises(FileNotFoundError, match=r"has Q8_0/m-Q8_0-00001-of-00003.gguf, m-Q2_K.gguf, m-Q4_K_M.gguf$"):
        qdequant.open(NAME + ending)


def test_an_ambiguous_quant_lists_its_files(hub, files, files_of):
    files |= files_of("other-Q2_K.gguf")
    with pytest.raises(ValueError, match=r"found 2: m-Q2_K.gguf, other-Q2_K.gguf"):
        qdequant.open(f"{NAME}:Q2_K")
    assert hub.downloads == []


def test_a_changed_file_is_downloaded_again_unless_the_commit_is_named(hub, files_of):
    first = hub.commit(REPOSITORY, files_of("m.gguf", "old"))
    assert label(NAME) == "old"
    hub.commit(REPOSITORY, files_of("m.gguf", "new"))
    for hub.outage in (None, "hang up"):
        assert (label(NAME), label(f"{NAME}/blob/{first}/m.gguf")) == ("new", "old")


def test_a_broken_transfer_is_resumed(hub, files_of):
    data, qtype = random_tensor(Type.Q8_0, (3000, 4096))
    hub.commit(REPOSITORY, files_of("m.gguf", tensors={"large": (data, qtype)}))
    hub.cuts["m.gguf"] = data.size - 1000
    assert packed_bytes(qdequant.open(NAME)["large"]) == data.tobytes()
    assert [start > 0 for _, start in hub.downloads] == [False, True]


@pytest.mark.parametrize(("is_gated", "error"), [(False, FileNotFoundError), (True, PermissionError)])
def test_a_token_opens_what_is_closed_without_it(hub, files, monkeypatch, is_gated, error):
    hub.repositories[REPOSITORY].token, hub.repositories[REPOSITORY].is_gated = "hf_made_up", is_gated
    with pytest.raises(error, match="HF_TOKEN"):
        qdequant.open(NAME)
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    assert label(NAME) == "m-Q4_K_M.gguf"


@pytest.mark.parametrize("outage", ["hang up", "silence", 503, 429])
def test_what_was_downloaded_opens_while_the_hub_is_down(hub, files, monkeypatch, outage):
    names = [NAME, f"{NAME}:Q8_0"]
    online = [label(name) for name in names]
    hub.outage = outage
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 0.05)
    assert [label(name) for name in names] == online
    with pytest.raises(
        OSError, match=r"not downloaded from .* has only Q8_0/m-Q8_0-00001-of-00003.gguf, m-Q4_K_M.gguf$"
    ):
        qdequant.open(f"{NAME}:Q2_K")


def test_offline_mode_makes_no_request(hub, files, monkeypatch):
    label(NAME)
    hub.requests.clear()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert label(NAME) == "m-Q4_K_M.gguf"
    with pytest.raises(FileNotFoundError, match="HF_HUB_OFFLINE"):
        qdequant.open(f"{NAME}:Q2_K")
    assert hub.requests == []


def test_a_model_still_opens_offline_after_another_download_has_moved_the_branch(hub, files):
    label(NAME)
    hub.commit(REPOSITORY, files | {"README.md": b"A better card."})
    label(f"{NAME}:Q2_K")
    hub.outage = "hang up"
    assert (label(NAME), label(f"{NAME}:Q2_K")) == ("m-Q4_K_M.gguf", "m-Q2_K.gguf")


def test_a_renamed_file_is_not_ambiguous_offline(hub, files_of):
    for path in "a-Q4_K_M.gguf", "b-Q4_K_M.gguf":
        hub.commit(REPOSITORY, files_of(path))
        assert label(NAME) == path
    hub.outage = "hang up"
    assert label(NAME) == "b-Q4_K_M.gguf"


def test_branches_do_not_stand_in_for_each_other_offline(hub, files, files_of):
    hub.commit(REPOSITORY, files_of("m-Q2_K.gguf", "proposed"), ref="refs/pr/1")
    proposed = f"{NAME}/tree/refs%2Fpr%2F1"
    label(NAME)
    label(proposed)
    hub.outage = "hang up"
    assert label(proposed) == "proposed"
    for name in f"{NAME}:Q2_K", f"{NAME}/blob/refs%2Fpr%2F1/m-Q4_K_M.gguf":
        with pytest.raises(OSError, match="not downloaded"):
            qdequant.open(name)


def test_an_unfinished_model_is_passed_over_offline_and_finished_online(hub, files):
    label(f"{NAME}:Q2_K")
    hub.after_download = lambda file: setattr(hub, "outage", 403)
    with pytest.raises(OSError, match="not downloaded"):
        qdequant.open(f"{NAME}:Q8_0")
    assert label(NAME) == "m-Q2_K.gguf"
    hub.outage, hub.after_download = None, lambda file: None
    assert len(qdequant.open(f"{NAME}:Q8_0")) == len(small_model())
    assert len(hub.downloads) == 1 + 3


@pytest.mark.parametrize(
    "path",
    [
        *(REPOSITORY, f"{REPOSITORY}:Q2_K", f"./{NAME}", f"/{NAME}", f"x{NAME}", f"hf.co.invalid/{REPOSITORY}"),
        *(Path(NAME), Path(f"./{NAME}/m-Q2_K.gguf"), NAME.encode(), f"https://hf.co@invalid/{REPOSITORY}"),
    ],
    ids=repr,
)
def test_no_other_name_reaches_the_network(hub, files, tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match="No such file"):
        qdequant.open(path)
    assert hub.requests == []


def test_another_hosts_url_is_not_fetched(hub, files):
    with pytest.raises(FileNotFoundError, match="No such file"):
        qdequant.open(f"{hub.url}/{REPOSITORY}/resolve/main/m-Q2_K.gguf")
    assert hub.requests == []


@pytest.mark.parametrize("form", [Path, lambda url: str(Path(url))])
def test_a_url_that_pathlib_has_changed_gets_advice(hub, files, form):
    with pytest.raises(FileNotFoundError, match="must be a str that has not been through pathlib"):
        qdequant.open(form(f"https://{NAME}"))
    assert hub.requests == []


def test_a_local_file_wins_over_the_name_that_it_spells(hub, files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(NAME).mkdir(parents=True)
    Path(NAME, "m-Q2_K.gguf").write_bytes(files["m-Q4_K_M.gguf"])
    assert label(f"{NAME}/m-Q2_K.gguf") == "m-Q4_K_M.gguf"
    assert hub.requests == []


@pytest.mark.parametrize(
    "rest",
    ["", "owner", "owner/..", "o/r:", "o/r:a:b", "o/r/README.md", "o/r/blob/main", "datasets/o/r/m.gguf", "o/a--b"],
)
def test_a_malformed_name_is_refused_without_a_request(hub, rest):
    with pytest.raises(ValueError, match=r"must be hf.co/OWNER/REPO|'o/a--b'"):
        qdequant.open(f"hf.co/{rest}")
    assert hub.requests == []


def test_the_missing_extra_is_named(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    monkeypatch.setitem(sys.modules, "huggingface_hub.constants", None)
    with pytest.raises(ImportError, match=r"qdequant\[text\]"):
        qdequant.open(NAME)


def test_a_pickle_needs_no_hub(hub, files):
    pickled = pickle.dumps(qdequant.open(f"{NAME}:Q8_0"))
    hub.requests.clear()
    assert list(pickle.loads(pickled)) == list(small_model())
    assert hub.requests == []


def test_a_model_runs_by_name(hub, tmp_path):
    hub.commit(REPOSITORY, {"m.gguf": samples.write("llama", tmp_path / "m.gguf").read_bytes()})
    with qdequant.Model(NAME, capacity=128, max_sequences=1) as model:
        (completion,) = model.complete([samples.TOKENS[:1]], max_tokens=1)
    assert completion.tokens == [samples.recorded_logits("llama")[0].argmax()]


@pytest.mark.parametrize("command", ["inspect", "verify", "convert out.safetensors", "quantize out.gguf Q8_0"])
def test_commands_take_names(hub, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    hub.commit(REPOSITORY, {"m.gguf": samples.write("llama", tmp_path / "m.gguf").read_bytes()})
    command, *rest = command.split()
    assert main([command, NAME, *rest]) == 0
    assert downloaded(hub) == ["m.gguf"]


@pytest.mark.parametrize(
    ("name", "cause"), [("hf.co/owner/absent", "no such repository"), (f"{NAME}/tree/v9", "no revision 'v9'")]
)
def test_a_command_fails_in_one_line(hub, files, capsys, name, cause):
    assert main(["inspect", name]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"qdequant: {name}: ")
    assert cause in line


def test_a_new_process_opens_it_where_nothing_listens(hub, files):
    label(NAME)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        command = [sys.executable, "-m", "qdequant", "inspect", NAME, "--json"]
        output = subprocess.run(command, env=environment, capture_output=True, check=True).stdout
    assert json.loads(output)["metadata"]["label"] == "m-Q4_K_M.gguf"


def test_a_local_file_does_not_import_the_library(tmp_path):
    program = "import sys, qdequant; qdequant.open(sys.argv[1]); print('huggingface_hub' in sys.modules)"
    (path,) = write(tmp_path / "m.gguf", small_model())
    assert subprocess.check_output([sys.executable, "-c", program, path], text=True) == "False\n"
