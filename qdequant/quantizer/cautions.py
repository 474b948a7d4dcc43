"""What a user should hear before a plan is carried out: where the file may be worse than they expect."""

from collections.abc import Iterable, Iterator, Sequence

from qdequant.formats import Format
from qdequant.ops.quantize import SEARCHED_TYPES
from qdequant.quantizer.plan import Override, TensorPlan
from qdequant.quantizer.roles import Role, role_of
from qdequant.quantizer.rules import Mix

_NEED_IMPORTANCE = ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS")
"""llama-quantize refuses to make these without it, and the Q2_K of the mix Q2_K_S."""


def cautions(
    tensors: Sequence[TensorPlan], mix: Mix, overrides: Sequence[Override], has_imatrix: bool
) -> Iterator[str]:
    if mix.name in ("Q3_K", "Q4_K", "Q5_K"):
        yield f"{mix.name} is that type throughout. For the finer mix that llama-quantize means by it, say {mix.name}_M"
    chosen = [tensor for tensor in tensors if tensor.wanted]
    if lossy := [
        tensor for tensor in chosen if tensor.source.format.block_bytes < 2 * tensor.source.format.block_values
    ]:
        names = _names(tensor.source.format for tensor in lossy)
        yield (
            f"the source is already quantized, in {names}: its error stays, and "
            "the table shows only what is added. A source in 16 or 32 bits gives a better file"
        )
    for pattern, _ in overrides:
        if not any(pattern.search(tensor.name) for tensor in chosen):
            yield f"the pattern '{pattern.pattern}' matches no tensor that is quantized"
    if ragged := [tensor for tensor in chosen if tensor.format is not tensor.wanted]:
        wanted, taken = (
            _names(tensor.wanted for tensor in ragged if tensor.wanted),
            _names(tensor.format for tensor in ragged),
        )
        yield f"rows are not whole blocks of {wanted} in {_some(ragged)}, so the type falls back to {taken}"

    # llama-imatrix skips both ends of a model.
    inner = [tensor for tensor in chosen if role_of(tensor.name) not in (Role.EMBEDDING, Role.OUTPUT)]
    uncovered = [
        tensor for tensor in inner if not tensor.is_copy and not tensor.imatrix and tensor.format.name in SEARCHED_TYPES
    ]
    if has_imatrix and uncovered:
        yield f"the importance matrix has no entry for {_some(uncovered)}"
    elif sensitive := [
        tensor for tensor in uncovered if tensor.format.name in _NEED_IMPORTANCE or mix.name == "Q2_K_S"
    ]:
        names = _names(tensor.format for tensor in sensitive)
        yield f"{names} will lose much without an importance matrix: see --imatrix"


def _names(formats: Iterable[Format]) -> str:
    return ", ".join(sorted({format.name for format in formats}))


def _some(tensors: Sequence[TensorPlan]) -> str:
    return repr(tensors[0].source.name) + (f" and {len(tensors) - 1:,} more" if len(tensors) > 1 else "")
