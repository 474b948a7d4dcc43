"""Fits an adapter to a model's tensors, and sees that none of its own is lost."""

import warnings
from collections.abc import Container

from qdequant.files.adapter import Adapter, Floats, Update
from qdequant.files.model import StoredModel
from qdequant.models.checkpoint.fusing import find_fusions
from qdequant.models.checkpoint.names import EMBEDDING, FUSED, HEAD
from qdequant.models.checkpoint.spellings import architecture_name, respell

_FUSED_ROLES = (*FUSED, "ssm_in", "ssm_ba", "ffn_gate_up_exps", "attn_kv_b")
_NO_ADAPTER = Adapter("", "", {}, {}, 0)


def fitted(adapter: Adapter, as_written: StoredModel) -> Adapter:
    """The adapter in the layers' spelling. It may name a matrix as they or the file do, and may fuse others."""
    where, architecture = f"the adapter {adapter.path}", as_written.metadata["general.architecture"]
    if architecture_name(adapter.architecture) != architecture_name(architecture):
        found = adapter.architecture
        raise ValueError(f"{where} must have the architecture of {as_written.path}, {architecture}, found {found}")
    _, model = respell(as_written, updates := dict(adapter.updates))
    tensors = as_written.tensors | model.tensors
    if EMBEDDING in tensors:
        tensors.setdefault(HEAD, tensors[EMBEDDING])
    fusions = list(find_fusions(model.tensors, architecture))
    for fusion in fusions:
        tensors = fusion.other_form(updates) | tensors
    for name, own in (updates | adapter.norms).items():
        if (tensor := tensors.get(name)) is None:
            is_fused = name.removesuffix(".weight").rpartition(".")[2] in _FUSED_ROLES
            remark = ", which fuses matrices that this file may have apart" * is_fused
            raise ValueError(f"{where} must name tensors of {model.path}, found {name}{remark}")
        if not (own.fits(tensor) if isinstance(own, Update) else own.size == tensor.entry.values):
            expected = tensor.entry.shape
            raise ValueError(f"{where} must have the shape of {name} in {model.path}, {expected}, found {own.shape}")
    for fusion in fusions:
        fusion.refit(updates)
    return adapter._replace(updates=updates)


class Adaptation:
    """Hands the parts of a `fitted` adapter to the layers that ask for them. Without one, it has none."""

    def __init__(self, adapter: Adapter | None) -> None:
        self._adapter, self._asked = adapter or _NO_ADAPTER, set[str]()

    def of_product(self, name: str) -> Update | None:
        """A tied head shares the embedding's update, unless it has one of its own."""
        return self.of_table(HEAD if name == EMBEDDING and HEAD in self._adapter.updates else name)

    def of_table(self, name: str) -> Update | None:
        self._asked.add(name)
        return self._adapter.updates.get(name)

    def of_vector(self, name: str, values: Floats) -> Floats:
        """The model's values, moved toward the adapter's as far as the scale says."""
        if (own := self._adapter.norms.get(name)) is None:
            return values
        self._asked.add(name)
        return (1 - self._adapter.scale) * values + self._adapter.scale * own.reshape(values.shape)

    def check_all_applied(self, taken: Container[str]) -> None:
        """`taken` has the tensors that the model computes with. What changes any other cannot change a result."""
        path, _, updates, norms, _ = self._adapter
        left = [name for name in (*updates, *norms) if name not in self._asked]
        if lost := [name for name in left if name in taken]:
            raise NotImplementedError(f"the adapter {path} must change matrices that are multiplied, found {lost[0]}")
        if left:
            names = left[0] + f" and {len(left) - 1} more" * (len(left) > 1)
            warnings.warn(f"the adapter {path} also changes {names}, which the model does not use", stacklevel=1)
