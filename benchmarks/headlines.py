"""The README's one table: a few figures of docs/benchmarks.md, those where a peer is ahead too."""

from collections.abc import Iterator

from benchmarks.record import Row
from benchmarks.report import TARGETS, Table
from benchmarks.tables import LONG_BATCH, Results, generate_case, rows_text

_MODEL_CASES = (("decode", 512, 1), ("decode", 512, 8), ("decode", 512, 64), ("prompt", 4096, 1))
_PEER_TOOLS = {"imatrix": "`llama-imatrix`", "eval": "`llama-perplexity`"}


def headlines(results: Results) -> Table:
    rows: list[Row] = [
        {"Work": work, "Peer": peer, "Our speed over its": f"{speed:.2f}"} for work, peer, speed in _speeds(results)
    ]
    single = results["generate"].row("speeds", model="llama-8b", work="decode", positions=512, sequences=1)
    caption = (
        f"Measured on an {results['generate'].hardware['gpu']}. The first rows are for a Llama 8B in Q4_K_M, one "
        f"sequence of which decodes {single['qdequant']:,.0f} tokens a second."
    )
    return Table("Speed", caption, rows)


def _speeds(results: Results) -> Iterator[tuple[str, str, float]]:
    """The work, the peer, and our speed over the peer's."""
    for work, positions, sequences in _MODEL_CASES:
        row = results["generate"].row("speeds", model="llama-8b", work=work, positions=positions, sequences=sequences)
        yield generate_case(row), "llama.cpp", row["x llama.cpp"]

    row = results["int8"].row("prompts", model="llama-8b", tokens=4096)
    yield "That prefill in 8 bits, as is the default", "Ours in float16", row["auto over float16"]

    for sequences, work in (1, "one sequence"), (8, "8 sequences"):
        cells: Row = {"model": "qwen3-30b-a3b-skewed", "cached": 0.2, "work": "decode", "sequences": sequences}
        row = results["expert_cache"].row("speeds", **cells)
        yield f"Qwen3-30B-A3B with a fifth of its experts on the GPU, {work}", "llama.cpp", row["x llama.cpp"]

    row = results["serve"].row(TARGETS, figure="times llama-server", rows=8)
    yield "`qdequant serve`, 8 clients", "`llama-server`", row["measured"]

    row = results["dequantize"].row("summary", output="float16")
    yield "`dequantize` to float16", "ggml", row["times ggml"]
    yield "`dequantize` to float16", "A kernel that only moves the bytes", row["% of floor"] / 100

    for peer, label in ("ggml", "ggml"), ("cuBLAS", "cuBLAS on float16 weights"):
        for count in 1, 4096:
            row = results["linear"].row(TARGETS, figure=f"times {peer}", rows=count)
            yield f"`linear`, {rows_text(count)}", label, row["measured"]

    row = results["int8"].row(TARGETS, figure="times cuBLAS", rows=4096)
    yield "`linear`, 4,096 rows in 8 bits", "cuBLAS on float16 weights", row["measured"]

    row = results["attend"].row("decode", bits=4, **LONG_BATCH)
    yield "`attend`, 16 sequences of 8,192 at 4 bits", "cuDNN on a float16 cache", row["x cuDNN"]

    row = results["pytorch"].row("blocks", type="Q4_K", rows=4608)
    yield "A Flux block's layers in Q4_K, in PyTorch", "diffusers' GGUF layers", row["diffusers"] / row["qdequant"]

    row = results["whole_files"].row("time", program="qdequant")
    yield "`qdequant quantize`, an 8B to Q4_K_M", "`llama-quantize` on the CPU", row["speed-up"]

    for command in "imatrix of BF16", "eval of Q4_K_M", "eval of Q4_K_M against BF16":
        row, (name, rest) = results["calibration"].row("times", command=command), command.split(" of ")
        yield f"`qdequant {name}` of an 8B in {rest}", _PEER_TOOLS[name], row["x llama.cpp"]
