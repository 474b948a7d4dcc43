"""Today's families of models through `generate`, beside llama.cpp. Needs 20 GB in the temporary folder."""

from collections.abc import Iterator

from benchmarks import generate, targets
from benchmarks.generate import DECODED_STEPS
from benchmarks.llama_cpp import Case
from benchmarks.report import Options, Table

SHAPES = ("gemma4-31b", "gemma4-26b-a4b", "qwen3-next-80b", "glm-4.7-flash", "ministral3-14b", "qwen3.8-flash-next")
CASES = (
    *(Case(tokens, 1, 1) for tokens in (64, 4096)),
    *(Case(positions, DECODED_STEPS, 1) for positions in (512, 32768)),
    *(Case(512, DECODED_STEPS, sequences) for sequences in (8, 64)),
)


def run(options: Options) -> Iterator[Table]:
    speeds = generate.speeds_of(options.shapes or SHAPES, CASES, options)
    yield from (speeds, targets.of_families(speeds.rows))
