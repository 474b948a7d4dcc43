"""Fuses or splits an adapter's updates, where it was made for a file that fuses other matrices than the model's."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from qdequant.files.adapter import Update
from qdequant.files.model import Stored
from qdequant.models.checkpoint.names import FUSED

_WITH_GATED_QUERIES = ("qwen3next", "qwen35", "qwen35moe", "qwen4exp")
"""Their `attn_q` has a row of the gate for each of the queries."""


class Fusion(NamedTuple):
    """A matrix and its parts, of which the model has one form. The other has only its shapes."""

    name: str
    whole: Stored
    parts: dict[str, Stored]
    is_fused: bool

    def other_form(self, updates: Mapping[str, Update]) -> dict[str, Stored]:
        """What `refit` takes out of the updates: the form that the model lacks, unless they have both."""
        if (self.name in updates) == self.is_fused or (self.name in updates and updates.keys() & self.parts):
            return {}
        return self.parts if self.is_fused else {self.name: self.whole}

    def refit(self, updates: dict[str, Update]) -> None:
        """The updates must fit their matrices."""
        if not (names := [name for name in self.other_form(updates) if name in updates]):
            return
        bounds = itertools.accumulate((part.entry.shape[0] for part in self.parts.values()), initial=0)
        rows = {name: np.arange(*own) for name, own in zip(self.parts, itertools.pairwise(bounds), strict=True)}
        own = [updates.pop(name) for name in names]
        if not self.is_fused:
            updates |= {name: own[0].of_rows(numbers) for name, numbers in rows.items()}
            return
        b = [np.zeros((self.whole.entry.shape[0], update.rank), np.float16) for update in own]
        for padded, name, update in zip(b, names, own, strict=True):
            padded[rows[name]] = update.b
        gains, a = [update.gains.ravel() for update in own], [update.a.reshape(update.rank, -1) for update in own]
        updates[self.name] = Update(np.hstack(b), np.hstack(gains), np.vstack(a))


def find_fusions(tensors: Mapping[str, Stored], architecture: str) -> Iterator[Fusion]:
    matrices = {name: stored for name, stored in tensors.items() if len(stored.entry.shape) == 2}
    for output in matrices:
        if not (match := re.fullmatch(r"(blk\.\d+\.)(attn_output|ssm_out)\.weight", output)):
            continue
        width = matrices[output].entry.shape[1]
        for role in ["attn_qkv"] if match[2] == "attn_output" else ["attn_qkv_gate", "ssm_beta_alpha"]:
            name, *names = (f"{match[1]}{own}.weight" for own in (role, *FUSED[role]))
            if whole := matrices.get(name):
                rows = _rows_of_parts(role, whole.entry.shape[0], width, architecture)
                parts = {part: _with_rows(whole, count) for part, count in zip(names, rows, strict=True)}
                yield Fusion(name, whole, parts, is_fused=True)
            elif len(parts := {part: matrices[part] for part in names if part in matrices}) == len(names):
                whole = _with_rows(parts[names[0]], sum(part.entry.shape[0] for part in parts.values()))
                yield Fusion(name, whole, parts, is_fused=False)


def _rows_of_parts(role: str, rows: int, width: int, architecture: str) -> tuple[int, ...]:
    """`width` is that of the heads' results, which the layer's last matrix takes."""
    queries = width * (2 if architecture in _WITH_GATED_QUERIES else 1)
    return {
        "attn_qkv": (queries, (rows - queries) // 2, (rows - queries) // 2),
        "attn_qkv_gate": (rows - width, width),
        "ssm_beta_alpha": (rows // 2, rows // 2),
    }[role]


def _with_rows(matrix: Stored, rows: int) -> Stored:
    return matrix._replace(entry=matrix.entry._replace(shape=(rows, matrix.entry.shape[1])))
