"""The tables of docs/benchmarks.md. To add one, write a function and list it in `TABLES`, at the end.

A table's name is its heading, to which other pages link. A figure that was not measured is None, so formatting it
raises, and a run that lacked a peer is not published.
"""

from collections.abc import Callable, Iterable, Mapping
from statistics import geometric_mean

from benchmarks import int8_tables, quantizer_tables
from benchmarks.cases import ROWS
from benchmarks.record import Record, Row
from benchmarks.report import TARGETS, Table
from benchmarks.serve_work import MEDIAN, SPEED, TAIL

Results = Mapping[str, Record]
MakeTable = Callable[[Results], Table]

DEFAULT_CACHE: Row = {"recent": 128, "rotate": True, "center": "default"}
_POLICIES = {
    "LRU": "Least recently used",
    "LFU": "Least often used",
    "llama.cpp's": "llama.cpp's, as we read its source",
    "half-life 8, by turn": "Ours",
    "Belady": "The best that knows the future",
}
_PCIE_4_GB_PER_SECOND = 25
LONG_BATCH: Row = {"batch x length": "16 x 8,192"}


def whole_models(results: Results) -> Table:
    caption = "Tokens a second through `generate`, over all sequences, and in brackets that speed over llama.cpp's."
    return Table("Whole models", caption, _speeds_by_case(results["generate"]))


def families(results: Results) -> Table:
    caption = "The same for newer models, of which Qwen3-Next has 16 of its 48 layers, and Qwen3.8 has 8."
    return Table("Newer families", caption, _speeds_by_case(results["families"]))


def _speeds_by_case(record: Record) -> list[Row]:
    cases: dict[str, Row] = {}
    for row in record.rows("speeds"):
        case = cases.setdefault(name := generate_case(row), {"Work": name})
        case[row["model"]] = f"{row['qdequant']:,.0f} ({row['x llama.cpp']:.2f})"
    return list(cases.values())


def waits_by_model(results: Results) -> Table:
    record = results["waits"]

    def column(model: str) -> dict[str, str]:
        turns, gap = record.row("turns", model=model), record.row("gaps", model=model)
        prompts = {row["tokens"]: row for row in record.rows("prompts", model=model)}
        cells = {
            f"A prompt of {length} tokens": f"{prompts[length]['qdequant']:.1f} ({prompts[length]['x llama.cpp']:.2f})"
            for length in (8, 64, 512)
        }
        worst = min(prompts.values(), key=lambda row: row["x llama.cpp"])
        return cells | {
            "The least lead from 8 to 512 tokens": f"{worst['qdequant']:.1f} ({worst['x llama.cpp']:.2f})",
            "A turn that adds 200 tokens to 18,000": f"{turns['appended']:.0f}",
            "The same, if the last turn is rewritten": f"{turns['rewritten']:.0f}",
            "The longest gap beside a prefill of 16,384": f"{gap['longest gap, ms']:.0f}",
        }

    columns = {row["model"]: column(row["model"]) for row in record.rows("turns")}
    rows: list[Row] = [
        {"Wait": wait} | {model: cells[wait] for model, cells in columns.items()} for wait in columns["llama-8b"]
    ]
    caption = "Milliseconds, and in brackets our speed over llama.cpp's."
    return Table("Waiting for a token", caption, rows)


def new_process(results: Results) -> Table:
    rows: list[Row] = [
        {
            "Kernel caches": row["caches"],
            "From the start of Python to a token, s": f"{row['first token']:.1f}",
            "All waits of a chat of 24 turns, s": format(row["chat's waits"], ".2f"),
            "Mixed traffic, tokens a second": f"{row['first traffic']:,.0f}",
            "The same again": f"{row['second traffic']:,.0f}",
        }
        for row in results["waits"].rows("starts")
    ]
    return Table("A new process", "With llama-8b.", rows)


def cached_experts(results: Results) -> Table:
    def cell(row: Row) -> str:
        hits = f", {row['hit rate']:.0%} hits" if row["hit rate"] else ""
        return f"{row['qdequant']:,.0f} ({row['x llama.cpp']:.2f}){hits}"

    cases: dict[str, Row] = {}
    for row in (row for row in results["expert_cache"].rows("speeds") if row["cached"] <= 1 / 2):
        column = f"{row['model'].removesuffix('-skewed')}, {row['cached']:.0%}"
        cells = {generate_case(row): cell(row)}
        if row["sequences"] > 1:
            cells["The same, over llama.cpp with no CPU share"] = f"{row['x llama.cpp with no CPU share']:.2f}"
        if row["work"] == "decode" and row["sequences"] == 1:
            cells["The same on PCIe 4, derived"] = f"{_on_pcie_4(row):,.0f}"
        for name, text in cells.items():
            cases.setdefault(name, {"Work": name})[column] = text
    caption = (
        "Tokens a second with that share of the experts cached, and in brackets that speed over llama.cpp's best. "
        "gpt-oss has 12 of its 36 layers."
    )
    return Table("Cached experts", caption, list(cases.values()))


def _on_pcie_4(row: Row) -> float:
    """The misses take longer on its bus, and none of that further time is hidden."""
    more_seconds = row["misses on the bus, ms"] / 1e3 * (row["bus"] / _PCIE_4_GB_PER_SECOND - 1)
    return float(1 / (1 / row["qdequant"] + more_seconds))


def expert_policies(results: Results) -> Table:
    cases = {"2 of 32 experts, one sequence": (2, 1), "8 of 32": (8, 1), "8 of 32, eight sequences": (8, 8)}
    rows: dict[str, Row] = {}
    for row in results["expert_policies"].rows("hits"):
        for name, case in cases.items():
            if (row["picks"], row["rows"]) == case and row["pools"] == 1 and row["policy"] in _POLICIES:
                own = rows.setdefault(row["policy"], {"Policy": _POLICIES[row["policy"]]})
                own[name] = f"{row['20%']:.0f}; {row['50%']:.0f}"
    caption = "Simulated hits in %, with a fifth; half of the experts cached, on the picks of Granite 3.1 1B-A400M."
    return Table("Evicting experts", caption, [{key: row[key] for key in ("Policy", *cases)} for row in rows.values()])


def sampling(results: Results) -> Table:
    rows: list[Row] = [
        {"Sequences": row["sequences"], "Times greedy": f"{row['x greedy']:.2f}"}
        for row in results["waits"].rows("sampling")
    ]
    return Table("Sampling", "The speed of llama-8b with every option on.", rows)


def speculation(results: Results) -> Table:
    record = results["speculation"]
    figures = {
        f"A cycle of three MTP drafts on {row['model']}": f"{row['cycle, ms']:.1f} ms, or "
        f"{row['over a plain step']:.2f} plain steps; {row['x llama.cpp']:.2f} times llama.cpp's speed"
        for row in record.rows("cycles")
    }
    for kind in "one sequence", "several sequences":
        steps = (record.row("steps", model="llama-8b", of=kind, rows=rows) for rows in (2, 4, 8))
        ratios = "; ".join(f"{row['over one row']:.2f}" for row in steps)
        figures[f"A step of 2; 4; 8 rows of {kind} on llama-8b"] = f"{ratios} steps of one row"
    shares = [row["% of floor"] for row in record.rows("products")]
    figures["One row of IQ2 and IQ3 by 5120 x 17408"] = f"{min(shares):.0f} to {max(shares):.0f}% of the floor's speed"
    figures["SmolLM2 copying a text with a small change"] = (
        f"{record.row('rewrite')['x None']:.1f} times `None`'s speed"
    )
    worst = min(row["x None"] for row in record.rows("rejected"))
    figures["Nothing accepted, at worst from 1 to 64 sequences"] = f"{worst:.2f} times `None`'s speed"
    caption = "A cycle gives one to four tokens. Only SmolLM2 is trained, so the other rows say nothing of acceptance."
    return Table("Speculation", caption, _case_rows(figures))


def server(results: Results) -> Table:
    record = results["serve"]

    def line(own: Row) -> Row:
        peer = record.row("llama-server", clients=own["clients"])
        cells = {figure.capitalize(): f"{own[figure]:,.0f} ({peer[figure]:,.0f})" for figure in (SPEED, MEDIAN, TAIL)}
        lead = record.row(TARGETS, figure="times llama-server", rows=own["clients"])["measured"]
        return {"Clients": own["clients"], **cells, "Times llama-server": f"{lead:.2f}"}

    return Table("The server", "With llama-8b, and in brackets llama-server.", list(map(line, record.rows("clients"))))


def server_costs(results: Results) -> Table:
    cases = {
        "times Model.complete": "The server, over `Model.complete`",
        "with a schema, times without": "With a schema, over without",
    }
    rows: list[Row] = [
        {"Case": case, "Clients": row["rows"], "Speed": f"{row['measured']:.2f}"}
        for figure, case in cases.items()
        for row in results["serve"].rows(TARGETS, figure=figure)
    ]
    return Table("What serving costs", "On the same work.", rows)


def server_checks(results: Results) -> Table:
    endurance, harness = results["endurance"], results["harness"]

    def measured(figure: str) -> str:
        return f"{endurance.row(TARGETS, figure=figure)['measured']:,.{int('%' in figure)}f}"

    def scores(figure: str) -> str:
        row = harness.row("harness", figure=figure)
        return f"{row['qdequant']:.3g} ({row['llama-server']:.3g})"

    clients = endurance.row(TARGETS, figure="requests")["rows"]
    figures = {
        f"Errors in {measured('requests')} requests of {clients} clients, a tenth dropped half way": measured("errors"),
        "Growth of memory in those: host; GPU": f"{measured('growth of host memory, %')}%; "
        f"{measured('growth of GPU memory, MiB')} MiB",
        "SmolLM2 under lm-evaluation-harness: exact match; accuracy": f"{scores('exact match')}; {scores('accuracy')}",
        "Its mean log-likelihood of a choice": scores("log-likelihood"),
    }
    return Table("The server's endurance and scores", "In brackets, llama-server.", _case_rows(figures))


def dequantize(results: Results) -> Table:
    record = results["dequantize"]

    def line(case: str, mean: float, least: float) -> Row:
        return {"Case": case, "% of the floor": f"{mean:.1f}", "Slowest type": f"{least:.1f}"}

    rows = [
        line(f"To {row['output']}", row["% of floor"], row["slowest type, % of floor"])
        | {"Times ggml": f"{row['times ggml']:.1f}"}
        for row in record.rows("summary")
    ]
    looked_up = [row["% of floor"] for row in record.rows("rows")]
    floors = {row["type"]: row["floor"] for row in record.rows("float16")}
    unaligned = [100 * floors[row["type"]] / row["qdequant"] for row in record.rows("unaligned")]
    rows += [
        line("4,096 random `rows` of 128256 x 4096, to float16", geometric_mean(looked_up), min(looked_up)),
        line("From an odd address, by the general kernel, to float16", geometric_mean(unaligned), min(unaligned)),
    ]
    return Table("dequantize", "Speed on 14336 x 4096, averaged over block types.", rows)


def linear(results: Results) -> Table:
    figures = ("times ggml", "times ggml, worst case", "times cuBLAS", "times cuBLAS, worst case")
    rows: list[Row] = [{"Rows": f"{count:,}"} for count in ROWS]
    for row, count in zip(rows, ROWS, strict=True):
        for figure in figures:
            row[f"T{figure[1:]}"] = f"{results['linear'].row(TARGETS, figure=figure, rows=count)['measured']:.2f}"
    caption = "Speed over ggml's and float16 cuBLAS's, on 13 types in 14336 x 4096, 4096 x 14336 and 4096 x 4096."
    return Table("linear", caption, rows)


def other_products(results: Results) -> Table:
    cases = {
        "[Twelve models'](../benchmarks/known_models.py) matrices, at 1 and 32 rows": results["shapes"].rows("models"),
        "1024 x 4096, from 1 to 4,096 rows": results["shapes"].rows("narrow"),
        "Experts, from 1 to 4,096 tokens": results["experts"].rows("products"),
        "The loop for GPUs other than Hopper, from 16 to 128 rows": results["mma"].rows("products"),
    }
    speeds = {case: [row["x ggml"] for row in rows] for case, rows in cases.items()}
    rows: list[Row] = [
        {"Cases": case, "Times ggml": f"{geometric_mean(found):.2f}", "Worst case": f"{min(found):.2f}"}
        for case, found in speeds.items()
    ]
    return Table("Other products", "The speed of `linear` in the suites `shapes`, `experts` and `mma`.", rows)


def attend_decoding(results: Results) -> Table:
    def line(row: Row) -> Row:
        case = {"Sequences x length": row["batch x length"], "Heads": row["heads"], "Bits": row["bits"]}
        return case | {"µs": f"{row['qdequant']:.1f}", "% of the floor": f"{row['% of floor']:.0f}"}

    rows = [
        line(row) | {f"Times {peer}": f"{row[peer] / row['qdequant']:.1f}" for peer in ("cuDNN", "ggml")}
        for row in results["attend"].rows("decode")
    ]
    rows += map(line, results["attend"].rows("decode_wide", **LONG_BATCH))
    return Table("attend", "A decode step of one layer. Heads are query heads / K/V heads x dimension.", rows)


def attend_prefill(results: Results) -> Table:
    rows: list[Row] = [
        {
            "New rows": f"{row['rows']:,}",
            "Sequences x length": row["batch x length"],
            "Bits": row["bits"],
            "From the cache": f"{row['x cuDNN']:.2f}",
            "With `k=, v=`": f"{row['x cuDNN, with k, v']:.2f}",
        }
        for row in results["attend"].rows("prompt")
    ]
    return Table("attend in prefill", "Speed over cuDNN's on a float16 cache.", rows)


def cache_widths(results: Results) -> Table:
    record = results["model"]
    float16_bytes = record.row("settings", k_bits=16)["bytes per position"]

    def line(row: Row) -> Row:
        changes = ", ".join(f"`{name}={row[name]}`" for name, default in DEFAULT_CACHE.items() if row[name] != default)
        return {
            "Bits of K, V": f"{row['k_bits']}, {row['v_bits']}",
            "Settings": changes,
            "% of float16's bytes a position": f"{100 * row['bytes per position'] / float16_bytes:.0f}",
            "KL": f"{row['KL']:.2g}",
            "llama.cpp's KL": f"{row['llama.cpp KL']:.2g}" if row["llama.cpp KL"] and not changes else None,
        }

    caption = (
        "Mean divergence from a 16-bit cache's predictions, in nats. With 16 bits, our perplexity and llama.cpp's "
        f"differ by {abs(record.row('perplexity')['% difference']):.2f}%."
    )
    return Table("Cache widths", caption, [line(row) for row in record.rows("settings") if row["k_bits"] < 16])


def cache_costs(results: Results) -> Table:
    appends, windows = results["kvcache"].rows("transfers", call="append"), results["kvcache"].row("windows")
    figures = {
        f"`append` of a float16 prompt at {row['bits']} bits": f"{row['% of floor']:.0f}% of the floor's speed"
        for row in appends
        if row["dtype"] == "float16"
    }
    figures[f"{windows['model']}'s cache for 131,072 positions at 8 bits"] = f"{windows['peak GB']:.1f} GB"
    figures["The same without its windows"] = f"{windows['GB with no window']:.0f} GB"
    return Table("Filling the cache", "From the `kvcache` suite.", _case_rows(figures))


def host_times(results: Results) -> Table:
    times = {"`dequantize`": results["dequantize"].row("host", what="call on a Tensor, µs")["time"]}
    times |= {f"`linear`, {rows_text(row['rows'])}": row["host"] for row in results["linear"].rows("direct")}
    for call in "plan", "append", "attend":
        times[f"`{call}`, 64 sequences"] = results["kvcache"].row("host", call=call)["host time"]
    rows: list[Row] = [{"Call": call, "µs": f"{time:.0f}"} for call, time in times.items()]
    return Table("Host time", "What a call costs the host outside a CUDA graph. Device times leave it out.", rows)


def files(results: Results) -> Table:
    opening, load = results["files"].row("open", tokens=250_000), results["files"].row("load", method="qdequant.load")
    figures = {
        "`open`, with 250,000 tokens": f"{opening['speed-up']:.0f} times as fast as gguf-py's reader",
        "`load` of 8 GB, first in a process": f"{load['first GB/s']:.0f} GB/s",
        "`load`, later": f"{load['later GB/s']:.0f} GB/s, or {load['speed-up']:.1f} times `cupy.asarray`'s speed",
    }
    return Table("Files", "Files lie in the page cache.", _case_rows(figures))


def pytorch(results: Results) -> Table:
    peers = ("dense", "diffusers", "diffusers, compiled")
    rows: list[Row] = [
        {"Type": row["type"], "Rows": f"{row['rows']:,}"}
        | {f"Times {peer}": f"{row[peer] / row['qdequant']:.2f}" for peer in peers}
        for row in results["pytorch"].rows("blocks")
    ]
    caption = "The speed of a Flux block's five linear layers, packed and eager in bfloat16, over each peer's."
    return Table("PyTorch", caption, rows)


def pytorch_host_times(results: Results) -> Table:
    rows: list[Row] = [
        {
            "Rows": f"{row['rows']:,}",
            "Packed": f"{row['qdequant']:.0f}",
            "Dense": f"{row['dense']:.0f}",
            "Packed, if `x` needs a gradient": f"{with_gradient['qdequant']:.0f}",
        }
        for row in results["pytorch"].rows("host", mode="plain")
        for with_gradient in results["pytorch"].rows("host", mode="gradient", rows=row["rows"])
    ]
    return Table("Host time in PyTorch", "Microseconds for one `F.linear`.", rows)


def lora_memory(results: Results) -> Table:
    rows: list[Row] = [
        {"Type": row["type"]} | {layers: f"{row[layers] / 1000:.1f}" for layers in ("qdequant", "dense", "diffusers")}
        for row in results["pytorch"].rows("lora")
    ]
    return Table("LoRA", "Peak GB of a training step through eight Flux blocks, weights included.", rows)


def adapters(results: Results) -> Table:
    rows: list[Row] = [
        {"Work": generate_case(row), "Tokens a second": f"{row['adapter']:,.0f}", "Times none": f"{row['x none']:.2f}"}
        for row in results["calibration"].rows("adapter")
    ]
    return Table("Adapters", "A Llama 8B in Q4_K_M, with a LoRA of rank 16 on every matrix of its layers.", rows)


def generate_case(row: Row) -> str:
    """Names a row of the `generate` suite's speeds."""
    if row["work"] == "prompt":
        return f"Prefill of {row['positions']:,} tokens"
    sequences = "one sequence" if row["sequences"] == 1 else f"{row['sequences']} sequences"
    return f"Decoding {sequences} at {row['positions']:,} positions"


def rows_text(count: int) -> str:
    return "one row" if count == 1 else f"{count:,} rows"


def _case_rows(figures: Mapping[str, str]) -> list[Row]:
    return [{"Case": case, "Measured": figure} for case, figure in figures.items()]


TABLES: Iterable[MakeTable] = (
    whole_models,
    families,
    cached_experts,
    expert_policies,
    waits_by_model,
    new_process,
    sampling,
    speculation,
    adapters,
    server,
    server_costs,
    server_checks,
    dequantize,
    linear,
    other_products,
    *int8_tables.TABLES,
    attend_decoding,
    attend_prefill,
    cache_widths,
    cache_costs,
    host_times,
    files,
    pytorch,
    pytorch_host_times,
    lora_memory,
    *quantizer_tables.TABLES,
)
