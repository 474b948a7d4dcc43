"""The requests that have no slot. No method takes longer for there being more of them."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator

from qdequant.models.engine.request import Call, EngineRequest


class WaitingQueue:
    """Each call's requests keep their order, and the calls take turns, so that a large batch holds up no other call."""

    def __init__(self) -> None:
        self._calls = OrderedDict[Call, OrderedDict[EngineRequest, None]]()

    def append(self, request: EngineRequest) -> None:
        self._calls.setdefault(request.call, OrderedDict())[request] = None

    def put_first(self, request: EngineRequest) -> None:
        self.append(request)
        self._calls[request.call].move_to_end(request, last=False)
        self._calls.move_to_end(request.call, last=False)

    def remove(self, request: EngineRequest) -> None:
        """Ends its call's turn, too."""
        del self._calls[request.call][request]
        if self._calls[request.call]:
            self._calls.move_to_end(request.call)
        else:
            del self._calls[request.call]

    def first(self) -> EngineRequest | None:
        """The next to start. A call that someone waits for goes ahead of the suspended ones."""
        call = next((call for call in self._calls if call.is_awaited), None) or next(iter(self._calls), None)
        return None if call is None else next(iter(self._calls[call]))

    def upcoming(self, count: int) -> Iterator[EngineRequest]:
        """The first so many requests of each of the first calls, and twice as many at most."""
        of_each = (itertools.islice(requests, count) for requests in self._calls.values())
        return itertools.islice(itertools.chain.from_iterable(of_each), 2 * count)
