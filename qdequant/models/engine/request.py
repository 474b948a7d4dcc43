"""A request as the engine knows it, and what the engine says of it."""

import enum
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from qdequant.device import Array
from qdequant.models.checkpoint.sampling_defaults import ALL_TOKENS
from qdequant.models.engine.penalties import Penalties

if TYPE_CHECKING:
    TokenArray = array[int]
else:
    TokenArray = array  # which takes no subscript before Python 3.12

FinishReason = Literal["stop", "length", "cancelled"]


def token_array(ids: list[int]) -> TokenArray:
    """Four bytes to a token, which slice and compare quickly, and which the garbage collector need not walk."""
    return array("i", ids)


@dataclass(frozen=True)
class SamplingParams:
    """How a request's tokens are chosen, and when they end. The values are checked already."""

    seed: int = 0
    temperature: float = 0
    top_k: int = ALL_TOKENS
    top_p: float = 1
    min_p: float = 0
    repeat_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    stop_tokens: frozenset[int] = frozenset()

    @property
    def adjusts_logits(self) -> bool:
        return bool(self.repeat_penalty != 1 or self.presence_penalty or self.frequency_penalty or self.logit_bias)


Mask = bytes | memoryview
"""Bit `t % 8` of byte `t // 8` allows token `t`. It is padded to whole words."""
ParallelFill = Callable[
    [Sequence[tuple[Any, Sequence[int], Sequence[int]]]], Sequence[Sequence[Mask] | Exception | None]
]
"""Calls `masks_after` for several constraints, each with its tokens and drafts, and gives what each returns or raises.

One that finds that it will take long gives no masks. It has taken its tokens, and is then to be called alone.
"""


class Constraint(Protocol):
    """Says which tokens one reply may go on with. It is called in other threads than the engine's, one at a time."""

    @property
    def parallel_fill(self) -> ParallelFill | None:
        """Constraints that have the same one may be called together. None if a mask might suddenly take long."""

    def masks_after(self, tokens: Sequence[int], drafts: Sequence[int], seconds: float) -> Sequence[Mask] | None:
        """Takes the reply's tokens since the last call. Gives None if the reply is complete, and else its next masks.

        Mask `i` is for the token after the first `i` drafts. They end early, with at least one, at a draft that is not
        allowed or that no token can follow, and once they have taken those seconds. Drafts leave no trace.

        An error ends the request.
        """


class Status(enum.Enum):
    WAITING = enum.auto()
    RUNNING = enum.auto()
    """It has a slot."""
    COMPUTED = enum.auto()
    """Its last step is launched, and its slot is free again."""
    FINISHED = enum.auto()


@dataclass(eq=False, slots=True)
class Call:
    """The requests of one call of a `Model`. Calls take turns at the free slots."""

    is_awaited: bool = True
    """False while a `generate` iterator is suspended, since it may never be resumed. The caller's thread sets this."""
    has_started: bool = False


@dataclass(slots=True)
class DraftRecord:
    """How a request's drafts have fared."""

    num_drafted: int = 0
    num_accepted: int = 0
    hits: float = 0
    trials: float = 0
    """Like `hits`, it counts recent drafts for more."""
    match_length: int = 0
    """Of the place that n-grams last drafted from."""
    idle_steps: int = 0
    is_abandoned: bool = False
    """Whether it gets no more drafts, so that a drafter's layers need not follow its reply."""


@dataclass(eq=False, slots=True)
class EngineRequest:
    """Computes the rows of `tokens` up to `end`. Each row from `first_output_row` on gives an output.

    An output is a sampled token, which joins `tokens`. With `targets` it is the log-probability of the next of those,
    and with `logits` it is a row of that array.
    """

    tokens: TokenArray
    params: SamplingParams
    first_output_row: int
    end: int
    call: Call
    prompt_index: int = 0
    """Its place in the call, on which its samples depend."""
    targets: list[int] | None = None
    logits: Array = None
    constraint: Constraint | None = None

    status: Status = Status.WAITING
    num_outputs: int = 0
    """The outputs that the host has seen."""
    num_pending: int = 0
    """The outputs of steps that are launched, and that the host has not seen. Drafts do not count."""
    num_cached_tokens: int | None = None
    """How many of its first tokens it has never computed. None until it starts."""
    penalties: Penalties | None = None
    drafts: DraftRecord = field(default_factory=DraftRecord)

    # These hold while it runs.
    slot: int = -1
    has_state: bool = False
    """False while it waits for `leader` to compute the `num_shared_tokens` that both begin with."""
    leader: "EngineRequest | None" = None
    num_shared_tokens: int = 0
    num_computed_tokens: int = 0
    """The rows of the steps that are launched, and those from the prefix cache. Drafts count once they are accepted."""
    num_unverified: int = 0
    """The drafts of steps that are launched, and that the host has not seen."""
    num_to_replay: int = 0
    """The accepted drafts of its last step. A recurrent state takes them in only in the next."""
    has_had_step: bool = False
    has_sampled: bool = False
    is_rounded: bool = False
    """Whether any of its state may come from products in 8 bits."""
    num_observed_tokens: int | None = None
    """Those that a drafter's layers have followed, if they have stopped."""
    start_snapshot: bytes = b""
    """The key of the snapshot that it started from, if any."""
    checkpoints: set[int] = field(default_factory=set)
    """Lengths at which a step must end, so that the state there can be cached."""
    prompt_checkpoint: int | None = None
    """A length near the prompt's end, at or a little before which the state is to be cached."""
    reply_checkpoint: int | None = None
    """The next length in the reply at which the state is to be cached."""
    reply_snapshots: tuple[bytes, bytes] = b"", b""
    """The keys of its last two snapshots of the reply."""

    def reset(self, status: Status) -> None:
        """Forgets all that holds only while it runs."""
        self.status, self.has_state, self.num_computed_tokens = status, False, 0
        self.num_unverified, self.num_to_replay, self.num_observed_tokens = 0, 0, None
        self.has_had_step = self.has_sampled = self.is_rounded = False
        self.leader = self.prompt_checkpoint = self.reply_checkpoint = self.penalties = None
        self.start_snapshot, self.reply_snapshots = b"", (b"", b"")
        self.checkpoints.clear()

    @property
    def num_prompt_tokens(self) -> int:
        return self.first_output_row + 1

    @property
    def samples(self) -> bool:
        return self.targets is None and self.logits is None

    @property
    def num_tokens(self) -> int:
        """The rows that could be computed by now. The last may be of a token that only the device knows."""
        return min(len(self.tokens) + self.num_pending, self.end)

    @property
    def num_rows_left(self) -> int:
        """Before its end, if all its drafts are accepted."""
        return self.end - self.num_computed_tokens - self.num_unverified

    @property
    def next_output_row(self) -> int:
        """The first row whose output is still to be asked for. Only the rows before it may come from a cache."""
        return self.first_output_row + self.num_outputs + self.num_pending


class ScheduledRequest(NamedTuple):
    """A request's part in a step."""

    request: EngineRequest
    start: int
    num_rows: int
    num_outputs: int
    """So many of its last rows give an output."""
    snapshot_rows: int = 0
    """Unless this is 0, the state after so many rows goes to `snapshot_slot`."""
    snapshot_slot: int = 0
    num_drafts: int = 0
    """Rows that follow a decoding request's one, and give outputs if they are accepted."""
    allows_int8: bool = False


class Output(NamedTuple):
    """News of a request: a token, its end, or both. A stop token is not given."""

    request: EngineRequest
    token: int | None = None
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None
    finish_reason: FinishReason | None = None
    error: BaseException | None = None

    @property
    def is_last(self) -> bool:
        return self.finish_reason is not None or self.error is not None
