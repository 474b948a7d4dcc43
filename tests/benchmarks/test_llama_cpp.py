"""The timing of llama.cpp, against a stand-in for its program."""

import json
import sys
from pathlib import Path

import pytest

from benchmarks.llama_cpp import PROGRAM, Case, Setting, speeds

# A case is slow the first time. The q8_0 cache wins long contexts, and small micro-batches win batches' prompts.
STAND_IN = """
import itertools, json, os, sys
option = dict(zip(sys.argv, sys.argv[1:]))
with open(os.path.join(os.path.dirname(sys.argv[0]), "calls"), "a") as calls:
    print(json.dumps(option | {"libraries": os.environ["LD_LIBRARY_PATH"]}), file=calls)
print("a line that is no result")
lists = [[int(n) for n in option[name].split(",")] for name in ("-npp", "-ntg", "-npl")]
warm = set()
for pp, tg, pl in itertools.product(*lists):
    assert pp + tg <= int(option["--ctx-size"]) // max(lists[2])
    cache = 2 if (option["--cache-type-k"] == "q8_0") == (pp > 10000) else 1
    micro_batch = 3 if (option["--ubatch-size"] == "512") == (pl > 1) else 1
    share = 1 if (pp, pl) in warm else 0.5
    warm.add((pp, pl))
    speeds = {"speed_pp": share * cache * micro_batch * pp * pl, "speed_tg": share * cache * (pl + 1000 / tg)}
    print(json.dumps({"pp": pp, "tg": tg, "pl": pl} | speeds))
"""


def install(folder, source):
    program = folder / PROGRAM
    program.write_text(f"#!{sys.executable} -S\n{source}")
    program.chmod(0o755)
    return folder


def calls(folder):
    return [json.loads(line) for line in (folder / "calls").read_text().splitlines()]


def test_each_case_gets_its_best_warm_speeds_from_few_loads(tmp_path):
    cases = [Case(512, 100, 1), Case(512, 100, 8), Case(16384, 100, 1), Case(512, 1, 64), Case(4096, 1, 1)]
    found = speeds(install(tmp_path, STAND_IN), Path("model.gguf"), cases)
    f16, q8_0, small = Setting("f16", 2048), Setting("q8_0", 2048), Setting("f16", 512)
    assert list(found) == cases
    assert list(found.values()) == [
        (6 * 512, 22, f16, f16),
        (2 * 512 * 8, 36, f16, f16),
        (6 * 16384, 22, q8_0, q8_0),
        (6 * 512 * 64, 148, small, f16),
        (6 * 4096, 22, f16, f16),
    ]
    assert len(calls(tmp_path)) == 6


def test_a_prompt_alone_is_warmed_up_and_runs_on_the_gpu_with_the_folders_libraries(tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", "/cuda")
    case = Case(512, 1, 1)
    assert speeds(install(tmp_path, STAND_IN), Path("model.gguf"), [case])[case].prompt == 6 * 512
    assert [(call["--device"], call["--flash-attn"], call["libraries"]) for call in calls(tmp_path)] == 2 * [
        ("CUDA0", "on", f"{tmp_path.resolve()}:/cuda")
    ]


@pytest.mark.parametrize("status", [0, 3])
def test_a_run_without_results_fails_with_the_end_of_its_output(tmp_path, status):
    install(tmp_path, f"import sys; print('start', 'x' * 9000, 'out of memory', file=sys.stderr); sys.exit({status})")
    with pytest.raises(RuntimeError, match=rf"status {status} after 0 of 2 results:\nx+ out of memory"):
        speeds(tmp_path, Path("model.gguf"), [Case(512, 128, 1)])
