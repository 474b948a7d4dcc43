"""Compiles a grammar in a worker process first, since llguidance's own limits leave gaps.

A long chain of rules overflows its stack, which ends the process, and some short schemas take any time or memory.
"""

from collections.abc import Mapping
from pathlib import Path

from qdequant.models.text.grammars.matching import PARSER_LIMITS, reason_of
from qdequant.models.text.grammars.vocabulary import Vocabulary
from qdequant.models.text.workers import ask_a_worker

MOST_SECONDS = 5.0
_MOST_BYTES = 256 * 2**20
_SCRIPT = Path(__file__).with_name("trial_worker.py")


def try_compiling(vocabulary: Vocabulary, source: str, subject: str, part_names: Mapping[str, str]) -> None:
    """Raises unless it compiles within the limits. Errors name the part that has them, or else the `subject`."""
    request = {
        "source": source,
        "vocab_size": vocabulary.size,
        "specials": list(vocabulary.special_ids.items()),
        "limits": PARSER_LIMITS,
    }
    outcome, detail, _ = ask_a_worker(_SCRIPT, request | {"seconds": MOST_SECONDS, "bytes": _MOST_BYTES})
    if outcome == "refused":
        part, error = detail
        raise ValueError(f"{part_names.get(part, subject)} cannot be used: {reason_of(error)}")
    if outcome == "time":
        raise ValueError(f"{subject} is too complex: it takes more than {MOST_SECONDS:g} s to compile")
    if outcome != "compiled":
        raise ValueError(
            f"{subject} is too complex: it takes more than {_MOST_BYTES // 2**20} MiB to compile, "
            f"or has too long a chain of rules or properties (the compiler ended with status {detail})"
        )
