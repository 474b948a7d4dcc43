"""The figures that the manual quotes. A page marks each with a comment that follows it: `2.7<!--name-->`."""

import re
import statistics
from collections.abc import Iterator, Mapping

from benchmarks.record import Record

MARKED = re.compile(r"(?:\w(?:[\w.,]*\w)?)?<!--([\w.]+)-->")

_Figures = Iterator[tuple[str, str]]


def all_figures(records: Mapping[str, Record]) -> dict[str, str]:
    gpus = {record.hardware["gpu"] for record in records.values()}
    if len(gpus) != 1:
        raise ValueError(f"the manual speaks of one GPU, and the results are from {sorted(gpus)}")
    figures = {"gpu": next(word for word in gpus.pop().split() if re.search(r"\d", word))}
    for suite, read in _READERS.items():
        try:
            figures |= {f"{suite}.{name}": text for name, text in read(records[suite])}
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(
                f"{suite}.json lacks a figure that the manual quotes; did every peer run? {error}"
            ) from error
    return figures


def fill_in(page: str, figures: Mapping[str, str]) -> str:
    if unknown := set(MARKED.findall(page)) - figures.keys():
        raise ValueError(f"no such figure: {', '.join(sorted(unknown))}")
    return MARKED.sub(lambda mark: f"{figures[mark[1]]}<!--{mark[1]}-->", page)


def _dequantize(record: Record) -> _Figures:
    half = record.row("summary", output="float16")
    yield "floor", f"{half['% of floor']:.1f}"
    yield "least_floor", f"{min(row['slowest type, % of floor'] for row in record.rows('summary')):.1f}"
    yield "ggml", f"{half['times ggml']:.1f}"
    yield "ggml_float32", f"{record.row('summary', output='float32')['times ggml']:.1f}"
    yield "rows_floor", f"{statistics.geometric_mean(row['% of floor'] for row in record.rows('rows')):.0f}"
    aligned = {row["type"]: row["qdequant"] for row in record.rows("float16")}
    general = statistics.geometric_mean(row["qdequant"] / aligned[row["type"]] for row in record.rows("unaligned"))
    yield "general", f"{general:.1f}"
    yield "host", f"{record.row('host', what='call on a Tensor, µs')['time']:.0f}"


def _linear(record: Record) -> _Figures:
    summary = record.row("summary", weight="all")
    for rows in 1, 8, 512:
        yield f"ggml_{rows}", f"{summary[f'times ggml, {rows}']:.1f}"
    yield "least_ggml", f"{summary['least times ggml, 1']:.2f}"
    yield "floor", f"{summary['% of read floor, 1']:.0f}"
    yield "eight_rows", f"{summary['time of 8 over 1']:.1f}"
    q8_0 = record.row("14336x4096", type="Q8_0")
    yield "q8_0_gap", f"{q8_0['qdequant 1'] - q8_0['read floor']:.1f}"
    one_row = record.row("rows", rows=1)
    yield "no_graph", f"{one_row['called directly'] - one_row['in a graph']:.1f}"
    losses = {row["rows"]: loss for row in record.rows("rows") if (loss := row["called directly"] / row["ggml"]) > 1}
    yield "loses_from", str(min(losses))
    yield "loses_to", str(max(losses))
    yield "loses_by", f"{max(losses.values()):.1f}"
    yield "experts", f"{statistics.geometric_mean(row['ratio'] for row in record.rows('experts')):.2f}"
    for rows in 1, 512:
        yield f"host_{rows}", f"{record.row('host', rows=rows)['host time']:.0f}"


def _attend(record: Record) -> _Figures:
    case = {"batch x length": "16 x 8,192"}
    for bits in 8, 4:
        yield f"cudnn_{bits}", f"{record.row('decode', bits=bits, **case)['x cuDNN']:.1f}"
    step = record.row("decode", bits=4, **case)
    yield "ggml", f"{step['ggml'] / step['qdequant']:.1f}"
    yield "floor", f"{step['% of floor']:.0f}"
    yield "gap", f"{statistics.median(row['qdequant'] - row['floor'] for row in record.rows('decode')):.0f}"
    prompt = record.row("prompt", bits=4)
    yield "prompt_flash", f"{prompt['x flash']:.1f}"
    yield "prompt_cudnn", f"{prompt['qdequant'] / prompt['cuDNN']:.1f}"


def _kvcache(record: Record) -> _Figures:
    for call in "append", "attend", "plan":
        yield f"host_{call}", f"{record.row('host', call=call)['host time']:.0f}"


def _files(record: Record) -> _Figures:
    yield "open", f"{record.row('open', tokens=250_000)['speed-up']:.0f}"
    load = record.row("load", method="qdequant.load")
    yield "first_load", f"{load['first GB/s']:.0f}"
    yield "later_load", f"{load['later GB/s']:.0f}"
    yield "asarray", f"{load['speed-up']:.1f}"


def _model(record: Record) -> _Figures:
    def cell(column: str, k_bits: int, v_bits: int, recent: int = 128, rotate: bool = True) -> float:
        return float(record.row("settings", k_bits=k_bits, v_bits=v_bits, recent=recent, rotate=rotate)[column])

    yield "perplexity", f"{abs(record.row('perplexity')['% difference']):.2f}"
    for bits in 8, 6, 4:
        yield f"kl_{bits}", f"{cell('KL', bits, bits):.2g}"
    yield "their_kl_5", f"{cell('llama.cpp KL', 5, 5):.2g}"
    yield "their_4", f"{cell('llama.cpp KL', 4, 4) / cell('KL', 4, 4):.0f}"
    yield "bytes_4", f"{100 * cell('bytes per position', 4, 4) / cell('bytes per position', 16, 16):.0f}"
    yield "uneven", f"{min(cell('KL', 8, 4), cell('KL', 4, 8)) / cell('KL', 6, 6):.0f}"
    yield "no_recent", f"{cell('KL', 4, 4, recent=0) / cell('KL', 4, 4):.0f}"
    yield "no_rotate", f"{cell('KL', 4, 4, rotate=False) / cell('KL', 4, 4):.0f}"


_READERS = {
    "dequantize": _dequantize,
    "linear": _linear,
    "attend": _attend,
    "kvcache": _kvcache,
    "files": _files,
    "model": _model,
}
