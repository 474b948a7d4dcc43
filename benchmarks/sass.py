"""What the product in 8 bits compiles to for GeForce cards. Needs ptxas and nvdisasm on the PATH, and no GPU."""

import argparse
import collections
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import qdequant
from benchmarks.geforce import geforce
from benchmarks.record import Record, Row
from benchmarks.report import Table
from qdequant.formats import find_format
from qdequant.ops.linear.int8.plan import plan_int8, ranked_tilings
from qdequant.ops.linear.problem import Finish, Problem
from qdequant.tensor.layout import layout_of

CARDS = {"RTX 3090": (82, 86), "RTX 4090": (128, 89), "RTX 5090": (170, 120)}
"""Each one's multiprocessors and compute capability."""
_SHAPE, _ROWS = (14336, 4096), 4096
_CAPTION = "The integer product for float16 results. Its inner loop takes 64 columns. Compiled, and not run."
_LINE = re.compile(r"^(?:(?P<label>\.L\w+):|\s+/\*\w+\*/\s+(?:@\S+\s+)?(?P<opcode>\w+)(?P<rest>.*))", re.MULTILINE)


def inner_loop(sass: str, opcode: str) -> collections.Counter[str]:
    """The opcodes of the shortest loop that has this one."""
    opcodes, labels, loops = list[str](), dict[str, int](), []
    for line in _LINE.finditer(sass):
        if line["label"]:
            labels[line["label"]] = len(opcodes)
            continue
        opcodes.append(line["opcode"])
        if line["opcode"] == "EXIT" and "@" not in line[0] and opcode in opcodes:
            break  # what follows is out of line, and its branches back are no loops
        if line["opcode"] == "BRA" and (target := re.search(r"\.L\w+", line["rest"])) and target[0] in labels:
            loops.append(opcodes[labels[target[0]] :])
    shortest = min((loop for loop in loops if opcode in loop), key=len)
    return collections.Counter(shortest)


def _rows(card: str, cubin: Path) -> Iterator[Row]:
    gpu, format = geforce(*CARDS[card]), find_format("Q4_K")
    layout = layout_of(format, _SHAPE, format.bytes_of(_SHAPE[0] * _SHAPE[1]))
    problem = Problem(layout, 0, "float16", _ROWS, Finish("float16"), allows_int8=True)
    for tiling in sorted(ranked_tilings(problem, gpu), key=lambda tiling: tiling.height):
        *_, (kernel, geometry) = plan_int8(problem, gpu, tiling).slabs[0].launches
        (source := cubin.with_suffix(".ptx")).write_text(kernel.module_text())
        report = _output_of("ptxas", "-v", f"-arch=sm_{gpu.compute_capability}", str(source), "-o", str(cubin))
        loop = inner_loop(_output_of("nvdisasm", str(cubin)), "IMMA")
        yield {
            "GPU": f"{card} (sm_{gpu.compute_capability})",
            "Tile": f"{tiling.height} x {tiling.width}",
            "Threads": tiling.threads,
            "Registers": int(re.findall(r"Used (\d+) registers", report)[0]),
            "Spilled bytes": int(re.findall(r"(\d+) bytes spill stores", report)[0]),
            "Shared bytes": geometry.shared_bytes,
            "IMMA": loop["IMMA"],
            "LDSM": loop["LDSM"],
            "Others": loop.total() - loop["IMMA"] - loop["LDSM"],
        }


def _output_of(*command: str) -> str:
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sass", description=__doc__)
    parser.add_argument("--json", type=Path, help="where to save the record")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        table = Table("loops", _CAPTION, [row for card in CARDS for row in _rows(card, Path(folder, "product.cubin"))])
    print(table.markdown())
    if arguments.json:
        ptxas = re.findall(r"V([\d.]+)", _output_of("ptxas", "--version"))[0]
        versions = {"qdequant": qdequant.__version__, "ptxas": ptxas}
        Record.of_today({"cpu": "a CPU"}, versions, table).save(arguments.json)


if __name__ == "__main__":
    main()
