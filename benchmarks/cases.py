"""The products that the suites of `linear` measure."""

from typing import NamedTuple

TYPES = tuple("Q8_0 Q4_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ2_XXS IQ2_S IQ3_XXS IQ3_S IQ4_XS MXFP4".split())  # noqa: SIM905
SHAPES = ((14336, 4096), (4096, 14336), (4096, 4096))
ROWS = (1, 8, 16, 32, 64, 128, 512, 4096)


class Case(NamedTuple):
    type: str
    shape: tuple[int, ...]
    """(n, k), or (experts, n, k)."""
    rows: int
    picks: int = 0
    """Experts for each row."""
    bfloat16: bool = False
    precision: str = "float16"

    @property
    def x_shape(self) -> tuple[int, ...]:
        return (self.rows, 1, self.shape[-1]) if self.picks else (self.rows, self.shape[-1])

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (self.rows, self.picks, self.shape[-2]) if self.picks else (self.rows, self.shape[-2])


def shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
