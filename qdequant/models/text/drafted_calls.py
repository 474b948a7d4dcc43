"""The calls inside a reasoning. They are only drafts, unless the model stops after them without closing it."""

from collections.abc import Callable, Mapping, Sequence

from qdequant.models.text.forms import Call, FormReader
from qdequant.models.text.scanner import UP_TO_A_MARKER, Scan, Scanner
from qdequant.models.text.syntax import CallSyntax
from qdequant.models.text.tools import Tool


class DraftedCalls:
    """Hands a reasoning's text on, but holds calls back until some other text follows them."""

    def __init__(
        self, forms: Sequence[str], syntax: CallSyntax | None, tools: Mapping[str, Tool], receive: Callable[[str], None]
    ) -> None:
        self._forms, self._receive, self._scanner = forms, receive, Scanner()
        self._reader = FormReader(self._scanner, syntax, tools)
        self._held_calls, self._held_text = list[Call](), ""
        self._parsing = self._read()

    def add(self, text: str, is_last: bool = False) -> None:
        self._scanner.add(text, is_last)
        next(self._parsing, None)

    def finish(self, are_meant: bool) -> list[Call]:
        """The calls that the reasoning ends with, if they are meant. Otherwise they are handed on as text."""
        self.add("", is_last=True)
        if not are_meant:
            self._hand_on("")
        return self._held_calls

    def _read(self) -> Scan[None]:
        scanner = self._scanner
        while (yield from scanner.peek()):
            calls, reached = yield from self._reader.read_any(self._forms)
            if calls:
                yield from scanner.take_space()
                self._held_calls += calls
                self._held_text += scanner.commit()
            else:
                scanner.advance(reached or 1)
                yield from scanner.pass_run(UP_TO_A_MARKER, self._hand_on)

    def _hand_on(self, text: str) -> None:
        self._receive(self._held_text + text)
        self._held_calls, self._held_text = [], ""
