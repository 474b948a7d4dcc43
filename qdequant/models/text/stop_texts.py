"""Finds the first stop text in a reply that comes piece by piece."""

from collections.abc import Sequence


class StopTexts:
    def __init__(self, texts: Sequence[str]) -> None:
        self._texts, self._tail = texts, ""
        self.num_safe_characters = 0
        """How much of the reply so far is sure to come before any stop text."""
        self.found: str | None = None

    def add(self, piece: str) -> bool:
        """Whether the piece completes a stop text. All that comes before that one is then safe."""
        tail = self._tail + piece
        found = [(start, len(text), text) for text in self._texts if (start := tail.find(text)) >= 0]
        might_begin = (at for at in range(len(tail)) if any(text.startswith(tail[at:]) for text in self._texts))
        if found:
            safe, _, self.found = min(found)
        else:
            safe = next(might_begin, len(tail))
        self._tail = tail[safe:]
        self.num_safe_characters += safe
        return bool(found)
