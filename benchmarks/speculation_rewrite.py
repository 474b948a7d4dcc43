"""A trained model copies a text with a small change, as agents do with files. N-grams can draft most of the reply."""

import difflib
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import qdequant
from benchmarks.record import Row
from benchmarks.speculation_work import Speculate

SAME, COPIED = "% same with and without", "% as in the text"
LEAST_COPIED = 90.0
_RUNS = 5
_MOST_TOKENS = 256

_EXAMPLE = (
    "{name} drives the bus that leaves the station at noon. It stops at the market, the bridge, and the hospital. "
    "{name} also sells the tickets."
)
_TEXT = (
    "{name} works at the front desk of the town library, where she helps visitors find books, maps, and old "
    "newspapers. On the first floor, there is a quiet room with twelve tables and a view of the river. Children have "
    "their own corner near the garden, with picture books and a large red carpet. Every Friday, a teacher from the "
    "local school comes to read stories aloud. Members may borrow up to five books for three weeks, and they can renew "
    "them by phone. Last winter, the roof was repaired, and new lamps were put in the main hall. Next year, the "
    "council plans to add a small cafe and a room for computers."
)


def _request(text: str, old: str, new: str) -> dict[str, str]:
    task = f"Replace {old} with {new} in this text, and keep everything else the same:"
    return {"role": "user", "content": f"{task}\n\n{text.format(name=old)}"}


MESSAGES = (
    _request(_EXAMPLE, "Tom", "Peter"),
    {"role": "assistant", "content": _EXAMPLE.format(name="Peter")},
    _request(_TEXT, "Anna", "Maria"),
)
"""Without the example, SmolLM2-135M-Instruct retells a text in its own words."""
EXPECTED = _TEXT.format(name="Maria")


def measure(path: Path) -> Row:
    return compare(*_time_reply(path, None), *_time_reply(path, "auto"))


def compare(plain_seconds: float, plain: qdequant.Completion, auto_seconds: float, auto: qdequant.Completion) -> Row:
    """There is no ratio unless both replies are the same copy. One that loops would flatter n-grams."""
    copied = _percent_alike((auto.text or "").split(), EXPECTED.split())
    is_valid = plain.tokens == auto.tokens and copied >= LEAST_COPIED
    return {
        "tokens": len(auto.tokens),
        "None": len(plain.tokens) / plain_seconds,
        "auto": len(auto.tokens) / auto_seconds,
        "x None": plain_seconds / auto_seconds if is_valid else None,
        "drafted": auto.drafted_tokens,
        "accepted": auto.accepted_tokens,
        SAME: _percent_alike(plain.tokens, auto.tokens),
        COPIED: copied,
    }


def _time_reply(path: Path, speculate: Speculate) -> tuple[float, qdequant.Completion]:
    """From the call to the greedy reply's end. Nothing is cached, so no run starts from what another computed."""
    with qdequant.Model(path, max_sequences=1, prefix_cache=False, speculate=speculate) as model:
        prompt, seconds = model.chat_prompt(MESSAGES), []
        for _ in range(1 + _RUNS):  # the first bears the first uses
            start = time.perf_counter()
            (reply,) = model.complete([prompt], max_tokens=_MOST_TOKENS, temperature=0.0)
            seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:]), reply


def _percent_alike(first: Sequence[object], second: Sequence[object]) -> float:
    return 100 * difflib.SequenceMatcher(None, first, second, autojunk=False).ratio()
