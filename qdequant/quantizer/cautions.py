"""The warnings that precede quantizing: where the file may be worse than a user expects."""

from collections.abc import Iterable, Iterator, Sequence

from qdequant.files.diffusion import DiffusionModel
from qdequant.files.imatrix import Imatrix
from qdequant.formats import Format
from qdequant.ops.quantize import SEARCHED_TYPES
from qdequant.quantizer.choices import Override
from qdequant.quantizer.plan import Plan, TensorPlan
from qdequant.quantizer.roles import Role, role_of
from qdequant.quantizer.rules import Mix

_NEED_IMPORTANCE = ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS")
"""llama-quantize refuses to make these types without an importance matrix, and the Q2_K of the mix Q2_K_S."""
SLOW_IN_COMFYUI = ("IQ2", "IQ3", "TQ", "MXFP4")
_CONV3D_LAYERS = ("patch_embedding", "img_in.proj")
"""ComfyUI-GGUF's converter sets these weights of Wan and HunyuanVideo aside, since ggml has at most four axes."""


def cautions(plan: Plan, mix: Mix, overrides: Sequence[Override], imatrix: Imatrix | None) -> Iterator[str]:
    if mix.name in ("Q3_K", "Q4_K", "Q5_K"):
        yield f"{mix.name} is that type throughout. For the finer mix that llama-quantize means by it, say {mix.name}_M"
    chosen = [tensor for tensor in plan.tensors if tensor.wanted]
    sources = {tensor.source.format for tensor in chosen}
    if lossy := [format for format in sources if format.block_bytes < 2 * format.block_values]:
        yield (
            f"the source is already quantized, in {_names(lossy)}: its error stays, and "
            "the table shows only what is added. A source in 16 or 32 bits gives a better file"
        )
    for pattern, _ in overrides:
        if not any(pattern.search(tensor.name) for tensor in chosen):
            yield f"the pattern '{pattern.pattern}' matches no tensor that is quantized"
    if ragged := [tensor for tensor in chosen if tensor.format is not tensor.wanted]:
        wanted, taken = _names(tensor.wanted for tensor in ragged if tensor.wanted), _types(ragged)
        yield f"rows are not whole blocks of {wanted} in {_some(ragged)}, so the type falls back to {taken}"
    yield from _about_importance(chosen, mix, imatrix)
    if isinstance(plan.kind, DiffusionModel):
        yield from _about_comfyui(plan.tensors, chosen)


def _about_comfyui(tensors: Sequence[TensorPlan], chosen: Sequence[TensorPlan]) -> Iterator[str]:
    if slow := [tensor for tensor in chosen if tensor.format.name.startswith(SLOW_IN_COMFYUI)]:
        yield f"ComfyUI-GGUF decodes {_types(slow)} on the CPU at every step, which is very slow"
    names = {tensor.name for tensor in tensors}
    for layer in _CONV3D_LAYERS:
        if f"{layer}.bias" in names and f"{layer}.weight" not in names:
            yield f"the source lacks '{layer}.weight': run ComfyUI-GGUF's fix_5d_tensors.py on the output to add it"


def _about_importance(chosen: Sequence[TensorPlan], mix: Mix, imatrix: Imatrix | None) -> Iterator[str]:
    # llama-imatrix skips both ends of a model.
    inner = [tensor for tensor in chosen if role_of(tensor.name) not in (Role.EMBEDDING, Role.OUTPUT)]
    searched = [tensor for tensor in inner if not tensor.is_copy and tensor.format.name in SEARCHED_TYPES]
    if imatrix:
        uncovered = [tensor for tensor in searched if not tensor.imatrix]
        if missing := [tensor for tensor in uncovered if tensor.name not in imatrix.entries]:
            yield f"the importance matrix has no entry for {_some(missing)}"
        if blank := [tensor for tensor in uncovered if tensor.name in imatrix.entries]:
            yield f"the importance matrix has only zeros for {_some(blank)}, which counts as no entry"

    sensitive = [tensor for tensor in searched if tensor.format.name in _NEED_IMPORTANCE or mix.name == "Q2_K_S"]
    if bare := [tensor for tensor in sensitive if not tensor.imatrix]:
        yield f"{_types(bare)} will lose much without an importance matrix" + (
            f", in {_some(bare)}" if imatrix else ": see --text or --imatrix"
        )
    counts = {tensor.name: tensor.experts_without_importance() for tensor in sensitive}
    if partial := [tensor for tensor in sensitive if counts[tensor.name]]:
        yield (
            f"{_types(partial)} will lose much without an importance matrix, and this one has no data for "
            f"{sum(counts.values()):,} of the experts in {_some(partial)}"
        )


def _names(formats: Iterable[Format]) -> str:
    return ", ".join(sorted({format.name for format in formats}))


def _types(tensors: Iterable[TensorPlan]) -> str:
    return _names(tensor.format for tensor in tensors)


def _some(tensors: Sequence[TensorPlan]) -> str:
    return repr(tensors[0].name) + (f" and {len(tensors) - 1:,} more" if len(tensors) > 1 else "")
