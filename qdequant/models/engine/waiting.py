"""The order in which requests start."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator

from qdequant.models.engine.prefixes import MIN_SHARED_TOKENS
from qdequant.models.engine.request import Call, EngineRequest

_SUSPENDED_CHECKS = 16
"""So many suspended calls are asked at a time whether they have been resumed."""

_Calls = OrderedDict[Call, OrderedDict[EngineRequest, None]]


class WaitingQueue:
    """The requests that have no slot. No method takes longer for there being more of them.

    Each call's requests keep their order, and the calls take turns, so that a large batch holds up no other call.
    """

    def __init__(self) -> None:
        # Callers change `is_awaited` at any time, so `first` moves the calls that it finds in the wrong one of these.
        self._awaited, self._suspended = _Calls(), _Calls()
        self.num_requests = 0

    def calls(self) -> Iterator[Call]:
        return itertools.chain(self._awaited, self._suspended)

    def append(self, request: EngineRequest) -> None:
        self._calls_with(request.call).setdefault(request.call, OrderedDict())[request] = None
        self.num_requests += 1

    def put_first(self, request: EngineRequest) -> None:
        self.append(request)
        calls = self._calls_with(request.call)
        calls[request.call].move_to_end(request, last=False)
        calls.move_to_end(request.call, last=False)

    def remove(self, request: EngineRequest) -> None:
        """Ends its call's turn, too."""
        calls = self._calls_with(request.call)
        del calls[request.call][request]
        self.num_requests -= 1
        if calls[request.call]:
            calls.move_to_end(request.call)
        else:
            del calls[request.call]

    def first(self) -> EngineRequest | None:
        """The next to start. A call that someone waits for goes ahead of the suspended ones."""
        for _ in range(min(len(self._suspended), _SUSPENDED_CHECKS)):
            call, requests = self._suspended.popitem(last=False)
            (self._awaited if call.is_awaited else self._suspended)[call] = requests
        while self._awaited and not (call := next(iter(self._awaited))).is_awaited:
            self._suspended[call] = self._awaited.pop(call)
        calls = self._awaited or self._suspended
        return next(iter(calls[next(iter(calls))])) if calls else None

    def upcoming(self, count: int) -> Iterator[EngineRequest]:
        """The first so many requests of each of the first calls, and twice as many at most."""
        calls = itertools.chain(self._awaited.values(), self._suspended.values())
        of_each = (itertools.islice(requests, count) for requests in calls)
        return itertools.islice(itertools.chain.from_iterable(of_each), 2 * count)

    def _calls_with(self, call: Call) -> _Calls:
        return self._suspended if call in self._suspended else self._awaited


def grouped_by_prefix(requests: Iterable[EngineRequest]) -> Iterator[EngineRequest]:
    """The requests in their order, except that those with a common prefix follow the first that has it.

    They then start while the prefix is still cached, however many others lay between them.
    """
    stack = [(list(requests), 0)]
    while stack:
        group, start = stack.pop()
        if len(group) == 1:
            yield group[0]
            continue
        end, parts = start + MIN_SHARED_TOKENS, dict[object, list[EngineRequest]]()
        for request in group:
            key = request.tokens[start:end].tobytes() if end <= request.first_output_row else request
            parts.setdefault(key, []).append(request)
        stack += [(part, end) for part in reversed(parts.values())]
