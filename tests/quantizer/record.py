"""Records what llama.cpp does, in tests/data: `python -m tests.quantizer.record FOLDER`, where its programs lie."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

import qdequant
from tests.quantizer import calibrated
from tests.quantizer.outlines import CHOICES, MIX_NAMES, OUTLINES

_CHOICE = re.compile(r"^\[ *\d+/ *\d+\] (\S+) .*type = +(\w+), .*?(?:\((\w+)\))?$", re.MULTILINE)


def run(program, *arguments, folder):
    command = [Path(sys.argv[1], program).resolve(), *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-2000:]}")
    return done.stderr


def choices(outline, folder):
    """Type ids by mix, without and with an imatrix, and by tensor."""
    shapes = outline.shapes()
    qdequant.save(folder / "m.gguf", {name: np.zeros(shapes[name], "f4") for name in shapes}, outline.metadata())
    overrides = [word for override in outline.overrides for word in ("--tensor-type", override)]

    def types(mix, *options):
        log = run("llama-quantize", "--dry-run", *overrides, *options, "m.gguf", mix, "1", folder=folder)
        found = {name: (new or old).upper() for name, old, new in _CHOICE.findall(log)}
        return [gguf.GGMLQuantizationType[found[name]] for name in shapes]

    return np.array([[types(mix), types(mix, "--imatrix", "imatrix.dat")] for mix in MIX_NAMES], np.uint8)


def record_imatrices(folder):
    """So short a text that some experts meet no token."""
    calibrated.write_model(folder / "m.gguf")
    (folder / "text.txt").write_text("the " * 40)
    for form, target in calibrated.IMATRICES.items():
        options = "-c", "8", "--chunks", "3", "-t", "1", "--output-format", form
        run("llama-imatrix", "-m", "m.gguf", "-f", "text.txt", "-o", target.name, *options, folder=folder)
        shutil.copy(folder / target.name, target)


def record_headers(folder):
    """Of the files that llama-quantize makes from the same model's shards."""
    run("llama-gguf-split", "--split-max-tensors", "20", "m.gguf", "m", folder=folder)
    headers = {}
    for form, path in calibrated.IMATRICES.items():
        run("llama-quantize", "--imatrix", path.name, "m-00001-of-00002.gguf", "q.gguf", "Q4_0", "1", folder=folder)
        headers[form] = calibrated.header_of(folder / "q.gguf")
    lines = ",\n".join(f"{json.dumps(form)}: {json.dumps(header)}" for form, header in headers.items())
    calibrated.HEADERS.write_text(f"{{{lines}}}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        record_imatrices(Path(name))
        record_headers(Path(name))
        np.savez_compressed(CHOICES, **{key: choices(outline, Path(name)) for key, outline in OUTLINES.items()})
