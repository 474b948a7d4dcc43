"""The figures that the manual quotes. A page marks each with a comment that follows it: `2.7<!--name-->`."""

import re
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

from benchmarks.cases import ROWS
from benchmarks.record import Record
from benchmarks.report import TARGETS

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
    for rows in ROWS:
        for peer in "ggml", "cuBLAS":
            yield f"{peer.lower()}_{rows}", f"{_measured(record, f'times {peer}', rows=rows)[0]:.2f}"
            yield f"least_{peer.lower()}_{rows}", f"{_measured(record, f'times {peer}, worst case', rows=rows)[0]:.2f}"
    yield "floor", f"{_measured(record, '% of read floor')[0]:.0f}"
    yield "bfloat16", format(max(_measured(record, "bfloat16's time over float16's, worst case")), ".2f")
    yield "graph", f"{record.row('14336x4096', type='Q4_K', rows=1)['qdequant']:.1f}"
    yield "no_graph", f"{record.row('direct', rows=1)['device']:.1f}"
    for row in record.rows("direct"):
        yield f"host_{row['rows']}", f"{row['host']:.0f}"


def _mma(record: Record) -> _Figures:
    yield "ggml", f"{statistics.geometric_mean(_measured(record, 'times ggml')):.2f}"
    yield "least", f"{min(_measured(record, 'times ggml, worst case')):.2f}"


def _shapes(record: Record) -> _Figures:
    for table in "models", "narrow":
        yield table, f"{statistics.geometric_mean(_measured(record, f'{table}: times ggml')):.2f}"
        yield f"least_{table}", f"{min(_measured(record, f'{table}: times ggml, worst case')):.2f}"


def _experts(record: Record) -> _Figures:
    speeds = [float(row["x ggml"]) for row in record.rows("products")]
    yield "ggml", f"{statistics.geometric_mean(speeds):.2f}"
    yield "least", f"{min(speeds):.2f}"


def _measured(record: Record, figure: str, **cells: int) -> list[float]:
    return [float(row["measured"]) for row in record.rows(TARGETS, figure=figure, **cells)]


def _attend(record: Record) -> _Figures:
    case = {"batch x length": "16 x 8,192"}
    for bits in 8, 4:
        yield f"cudnn_{bits}", f"{record.row('decode', bits=bits, **case)['x cuDNN']:.1f}"
    step = record.row("decode", bits=4, **case)
    yield "ggml", f"{step['ggml'] / step['qdequant']:.1f}"
    yield "floor", f"{step['% of floor']:.0f}"
    yield "gap", f"{statistics.median(row['qdequant'] - row['floor'] for row in record.rows('decode')):.0f}"
    for bits in 8, 4:
        yield f"prompt_{bits}", f"{record.row('prompt', bits=bits, rows=4096)['x cuDNN, with k, v']:.2f}"
        yield f"chunk_{bits}", f"{record.row('prompt', bits=bits, rows=512)['x cuDNN']:.2f}"
    for name, heads in ("latent", "16/1 x 576, latent"), ("wide", "32/4 x 512"):
        yield name, f"{record.row('decode_wide', heads=heads, bits=8, **case)['% of floor']:.0f}"


def _kvcache(record: Record) -> _Figures:
    for call in "append", "attend", "plan":
        yield f"host_{call}", f"{record.row('host', call=call)['host time']:.0f}"
    yield "windows", f"{record.row('windows')['peak GB']:.1f}"
    yield "no_windows", f"{record.row('windows')['GB with no window']:.0f}"
    yield "append_4", f"{record.row('transfers', call='append', bits=4, dtype='float16')['% of floor']:.0f}"
    yield "append_8", f"{record.row('transfers', call='append', bits=8, dtype='float16')['% of floor']:.0f}"


def _files(record: Record) -> _Figures:
    yield "open", f"{record.row('open', tokens=250_000)['speed-up']:.0f}"
    load = record.row("load", method="qdequant.load")
    yield "first_load", f"{load['first GB/s']:.0f}"
    yield "later_load", f"{load['later GB/s']:.0f}"
    yield "asarray", f"{load['speed-up']:.1f}"


def _model(record: Record) -> _Figures:
    def cell(column: str, k_bits: int, v_bits: int, **changes: Any) -> float:
        others = {"recent": 128, "rotate": True, "center": "default", **changes}
        return float(record.row("settings", k_bits=k_bits, v_bits=v_bits, **others)[column])

    yield "perplexity", f"{abs(record.row('perplexity')['% difference']):.2f}"
    for bits in 8, 6, 4, 3, 2:
        yield f"kl_{bits}", f"{cell('KL', bits, bits):.2g}"
    yield "their_kl_5", f"{cell('llama.cpp KL', 5, 5):.2g}"
    yield "their_4", f"{cell('llama.cpp KL', 4, 4) / cell('KL', 4, 4):.0f}"
    yield "bytes_4", f"{100 * cell('bytes per position', 4, 4) / cell('bytes per position', 16, 16):.0f}"
    yield "uneven", f"{min(cell('KL', 8, 4), cell('KL', 4, 8)) / cell('KL', 6, 6):.0f}"
    yield "no_recent", f"{cell('KL', 4, 4, recent=0) / cell('KL', 4, 4):.0f}"
    yield "no_rotate", f"{cell('KL', 4, 4, rotate=False) / cell('KL', 4, 4):.0f}"


def _generate(record: Record) -> _Figures:
    for row in record.rows("speeds"):
        case = f"{re.sub(r'[-.]', '_', row['model'])}.{row['work']}_{row['positions']}_{row['sequences']}"
        yield case, f"{row['qdequant']:,.0f}"
        yield f"{case}.times", f"{float(row['x llama.cpp']):.2f}"
    yield "start", f"{record.row('start', model='llama-8b')['seconds']:.1f}"


def _pytorch(record: Record) -> _Figures:
    for row in record.rows("blocks"):
        for name, peer in ("dense", "dense"), ("eager", "diffusers"), ("compiled", "diffusers, compiled"):
            yield f"{row['type'].lower()}_{row['rows']}.{name}", f"{row[peer] / row['qdequant']:.2f}"
    for row in *record.rows("host", mode="plain"), *record.rows("host", mode="gradient"):
        yield f"{row['mode']}_{row['rows']}", f"{row['qdequant']:.0f}"
    yield "dense_host", f"{statistics.median(row['dense'] for row in record.rows('host', mode='plain')):.0f}"
    for kind in "qdequant", "dense", "diffusers":
        yield f"lora_{kind}", f"{record.row('lora', type='Q4_K')[kind] / 1000:.1f}"


def _quantize(record: Record) -> _Figures:
    for name, mark in ("k", "_K"), ("iq2", "IQ2"), ("iq3", "IQ3"):
        yield name, f"{max(row['weighted'] for row in record.rows('times') if mark in row['type']):.2g}"
    shares = [row["ours / its"] for row in record.rows("errors")]
    yield "least_error", f"{min(shares):.2f}"
    yield "most_error", f"{max(shares):.2f}"
    yield "mean_error", f"{statistics.geometric_mean(shares):.2f}"
    yield "worst_matrix", f"{max(row['worst'] for row in record.rows('errors')):.2f}"


def _whole_files(record: Record) -> _Figures:
    ours = record.row("time", program="qdequant")
    yield "seconds", f"{ours['seconds']:.1f}"
    yield "speed_up", f"{ours['speed-up']:.0f}"
    yield "memory", f"{ours['host MB'] / 1000:.1f}"
    yield "disk", f"{record.row('time', program='only writing as many bytes to the disk')['seconds']:.1f}"


_READERS = {
    "dequantize": _dequantize,
    "linear": _linear,
    "mma": _mma,
    "shapes": _shapes,
    "experts": _experts,
    "attend": _attend,
    "kvcache": _kvcache,
    "files": _files,
    "model": _model,
    "generate": _generate,
    "pytorch": _pytorch,
    "quantize": _quantize,
    "whole_files": _whole_files,
}
