"""What each API must say for the server to answer in it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from starlette.datastructures import Headers

from qdequant.models.completion import Completion, Delta
from qdequant.models.model import Model
from qdequant.models.request import Request
from qdequant.server.errors import ApiError


class Served(NamedTuple):
    """The model, as the command set it up."""

    model: Model
    name: str
    metadata: Mapping[str, Any]
    defaults: Mapping[str, Any]
    """The options for sampling that a request does not give."""
    thinking: bool | None

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its reply together."""
        return min(self.model.context_length, self.model.capacity)


class Exchange(ABC):
    """One request that generates, and its answer. Making it checks the body, and starts nothing.

    A stream is `begin`, then each reply's `more` and `end` as they come, and then `finish` or `fail`. Each of these
    gives server-sent events. An answer that is not streamed is `whole` alone.
    """

    is_streamed: bool
    num_sequences = 1
    choices_per_prompt = 1
    scores: Sequence[Request] = ()
    """Further requests that `submit` has started, which must end before anything of a reply is written."""

    @abstractmethod
    def __init__(self, body: Mapping[str, Any], served: Served) -> None: ...

    @abstractmethod
    def submit(self) -> list[Request]:
        """Starts the replies. It may be slow."""

    @abstractmethod
    def whole(self, requests: list[Request]) -> dict[str, Any]:
        """The body of the answer, once all replies have ended."""

    def begin(self, requests: list[Request]) -> str:
        return ""

    @abstractmethod
    def more(self, index: int, deltas: list[Delta]) -> str: ...

    @abstractmethod
    def end(self, index: int, completion: Completion) -> str: ...

    @abstractmethod
    def finish(self, completions: list[Completion]) -> str: ...

    @abstractmethod
    def fail(self, error: ApiError) -> str: ...

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def streams_long_prompt_error(self, headers: Headers) -> bool:
        """Whether this client recognises the error for a prompt that is too long only as a stream's `fail`."""
        return False
