"""What a user should hear before a plan is carried out: where the file may be worse than they expect."""

from collections.abc import Iterable, Iterator, Sequence

from qdequant.formats import Format
from qdequant.ops.quantize import SEARCHED_TYPES
from qdequant.quantizer.places import Role, role_of
from qdequant.quantizer.plan import Job, Override
from qdequant.quantizer.rules import Mix

_NEED_IMPORTANCE = ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS")
"""llama-quantize refuses to make these without it, and the Q2_K of the mix Q2_K_S."""


def cautions(jobs: Sequence[Job], mix: Mix, overrides: Sequence[Override], has_imatrix: bool) -> Iterator[str]:
    if mix.name in ("Q3_K", "Q4_K", "Q5_K"):
        yield f"{mix.name} is that type throughout. For the finer mix that llama-quantize means by it, say {mix.name}_M"
    chosen = [job for job in jobs if job.wanted]
    if lossy := [job for job in chosen if job.source.format.block_bytes < 2 * job.source.format.block_values]:
        yield (
            f"the source is already quantized, in {_names(job.source.format for job in lossy)}: its error stays, and "
            "the table shows only what is added. A source in 16 or 32 bits gives a better file"
        )
    for pattern, _ in overrides:
        if not any(pattern.search(job.source.name) for job in chosen):
            yield f"the pattern '{pattern.pattern}' matches no tensor that is quantized"
    if ragged := [job for job in chosen if job.format is not job.wanted]:
        wanted, taken = _names(job.wanted for job in ragged if job.wanted), _names(job.format for job in ragged)
        yield f"rows are not whole blocks of {wanted} in {_some(ragged)}, so the type falls back to {taken}"

    # llama-imatrix skips both ends of a model.
    inner = [job for job in chosen if role_of(job.source.name) not in (Role.EMBEDDING, Role.OUTPUT)]
    blind = [job for job in inner if not job.is_copy and not job.imatrix and job.format.name in SEARCHED_TYPES]
    if has_imatrix and blind:
        yield f"the importance matrix has no entry for {_some(blind)}"
    elif needy := [job for job in blind if job.format.name in _NEED_IMPORTANCE or mix.name == "Q2_K_S"]:
        yield f"{_names(job.format for job in needy)} will lose much without an importance matrix: see --imatrix"


def _names(formats: Iterable[Format]) -> str:
    return ", ".join(sorted({format.name for format in formats}))


def _some(jobs: Sequence[Job]) -> str:
    return repr(jobs[0].source.name) + (f" and {len(jobs) - 1:,} more" if len(jobs) > 1 else "")
