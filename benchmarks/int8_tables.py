"""The tables of docs/benchmarks.md that are about products in 8 bits."""

from collections.abc import Mapping
from statistics import geometric_mean

from benchmarks.record import Record, Row
from benchmarks.report import Table

_PRECISIONS = {"fewest_bits=4 bits=5 except=down@0:3": "auto", "all": "int8"}
"""The `prompt_precision` that each of `prompt_accuracy`'s policies stands for, with 24 to 31 layers."""


def prompts(results: Mapping[str, Record]) -> Table:
    rows: list[Row] = [
        {"Model": row["model"], "Tokens": f"{row['tokens']:,}"}
        | {f'`"{precision}"`': f"{row[precision]:,.0f}" for precision in ("float16", "auto", "int8")}
        for row in results["int8"].rows("prompts")
    ]
    return Table("Prompts in 8 bits", "Tokens a second for one prompt in Q4_K_M, by `prompt_precision`.", rows)


def accuracy(results: Mapping[str, Record]) -> Table:
    lines: dict[str, Row] = {}
    for row in results["prompt_accuracy"].rows("accuracy"):
        policy, _, outliers = row["policy"].partition(" outliers=")
        name = row["file"] + ", with outliers" * bool(outliers)
        line = lines.setdefault(name, {"File": name, '`"auto"`': None, '`"int8"`': None})
        line[f'`"{_PRECISIONS[policy]}"`'] = f"{row['short: KL']:.5f}; {row['long: KL']:.5f}"
        line["The file's own"] = "; ".join(format(row[f"{length}: file's KL"], ".3f") for length in ("short", "long"))
    caption = (
        "Mean KL, in nats, of the tokens that follow a prompt in 8 bits from those that follow an exact one: for short "
        "prompts; for long ones. The file's own is from its unquantized source. Simulated on a CPU."
    )
    return Table("What 8 bits cost", caption, [lines[name] for name in sorted(lines)])


def linear(results: Mapping[str, Record]) -> Table:
    def line(loop: str, cases: list[Row], peer: str) -> Row:
        speeds = {name: [row[f"x {name}"] for row in cases] for name in ("float16", peer)}
        cells = {f"Times {name}": f"{geometric_mean(own):.2f} ({min(own):.2f})" for name, own in speeds.items()}
        return {"Loop": loop, "Rows": f"{cases[0]['rows']:,}", **cells}

    record = results["int8"]
    rows = [line("`wgmma`", record.rows("products", rows=count), "cuBLAS") for count in (1024, 4096)]
    rows += [line("`mma`", record.rows("mma", rows=count), "ggml") for count in (512, 1024, 4096)]
    caption = (
        "The mean speed, and in brackets the worst, over our float16 product on the same loop and over the peers'. "
        "GPUs other than Hopper take `mma`."
    )
    return Table("linear in 8 bits", caption, rows)


def geforce_loops(results: Mapping[str, Record]) -> Table:
    flash = " and ".join(f"{row['x flash']:.2f}" for row in results["int8"].rows("mma_attention"))
    caption = (
        "Nothing was timed on a GeForce. These are from the SASS of the product in 8 bits, with the instructions of "
        f"its inner loop, for 64 columns. On the H100, their loop for `attend` has {flash} times the speed of "
        "PyTorch's flash attention in the two cases of [prefill](#attend-in-prefill)."
    )
    return Table("GeForce cards", caption, results["sass"].rows("loops"))


TABLES = prompts, accuracy, linear, geforce_loops
