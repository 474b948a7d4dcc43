"""Whether `Model` runs a file, and in how much memory, as `qdequant inspect` tells it."""

import warnings
from typing import Any, NamedTuple

from qdequant.byte_counts import gigabytes
from qdequant.cli.terminal import printable, table
from qdequant.errors import Error
from qdequant.files.model import StoredModel


class Verdict(NamedTuple):
    runs: bool
    lacks: str | None
    """Why it does not run."""
    memory: dict[str, Any] | None
    """The fields of `Requirements`."""
    notes: list[str]


def judge(model: StoredModel) -> Verdict:
    from qdequant.models.requirements import requirements_of  # here, since the other commands start sooner without
    from qdequant.models.text.tokenizer import Tokenizer

    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            memory = requirements_of(model)._asdict()
    except (Error, NotImplementedError, ValueError) as error:
        return Verdict(False, str(error), None, [])
    notes = list(dict.fromkeys(str(warning.message) for warning in caught))
    try:
        Tokenizer(model.metadata)
    except (Error, NotImplementedError, ValueError, ImportError) as error:
        notes.append(f"it takes token ids, but no text: {error}")
    return Verdict(True, None, memory, notes)


def verdict_text(verdict: Verdict) -> str:
    if not (memory := verdict.memory):
        return f"Model cannot run it: {printable(verdict.lacks or '')}"
    cache = (
        f"{memory['capacity']:,} positions of {memory['bytes_per_position']:,} bytes, "
        f"and {memory['max_sequences']} sequences"
    )
    experts = f"of which a smaller GPU can leave {gigabytes(memory['expert_bytes'])} of experts on the host"
    rows = [
        ("weights", gigabytes(memory["weight_bytes"]), experts if memory["expert_bytes"] else ""),
        ("cache", gigabytes(memory["cache_bytes"]), cache),
        ("working memory", gigabytes(memory["working_bytes"]), "for the longest step"),
    ]
    if memory["host_bytes"]:
        rows.append(("tables", gigabytes(memory["host_bytes"]), "more, on the host unless the GPU has plenty of room"))
    heading = f"Model runs it in about {gigabytes(memory['gpu_bytes'])} of GPU memory:"
    return "\n".join([heading, table("<><", rows), *(f"Note: {printable(note)}" for note in verdict.notes)])
