"""A sequence on its way through the engine."""

import sys
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence

from forerun.cache.boundaries import Text
from forerun.cache.eviction_state import Protection
from forerun.cache.manager import SequenceCache
from forerun.cache.scope import Scope
from forerun.checkpoint.types import Floats
from forerun.errors import ForerunError
from forerun.sampling.sampler import Draw
from forerun.speculation.chain import Chain
from forerun.speculation.protocol import DraftRequest

SHORTEST_GAP = 32  # between snapshots; reading fewer tokens again costs less than one more pass


class Request(ABC):
    """When it is scheduled, cache.length < len(tokens): what is not cached is fed next."""

    speculation: Chain | None = None
    scope = Scope()
    output = "logits"  # the one that it reads
    features: Callable[[], Floats] | None = None  # gives an encoder's input, a row for each token
    cached = False  # whether it uses the prompt cache, and shares prefixes with other running requests
    drawn: Sequence[int] = ()  # the tokens of its draw, for commit()
    resumes_at_end = True  # whether a later prompt is likely to go on from its last token

    def __init__(self, prompt: Sequence[int], cache: SequenceCache) -> None:
        self.tokens = array("i", prompt)
        self.prompt_length = len(prompt)
        self.cache = cache
        self.snapshot_positions: list[int] = []  # where a recurrent state is worth a snapshot, in order
        self.fork_position = sys.maxsize  # where a pass must end, so that others can take over its prefix
        self.reached = 0  # the most tokens that it has had cached, which preemption does not lower
        self.horizon = sys.maxsize  # it pauses once it has reached beyond this; its reader moves it on
        self.finished = False
        self.cancelled = False  # any thread may set this
        self.error: ForerunError | None = None

    @property
    def protection(self) -> Protection | None:
        """Under a KV budget."""
        return self.cache.protection

    @protection.setter
    def protection(self, protection: Protection | None) -> None:
        self.cache.limit(protection)

    @property
    def done(self) -> bool:
        return self.finished or self.cancelled or self.error is not None

    @property
    def paused(self) -> bool:
        return self.reached > self.horizon

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def progress(self) -> int:
        """Grows whenever it has something new for its caller."""
        return self.done

    @property
    def next_boundary(self) -> int:
        if self.cache.length + 1 == self.length:
            return self.length
        stops = (end for end in (self.fork_position, *self.snapshot_positions) if end > self.cache.length)
        return min(self.length, self.cache.barrier, *stops)

    def cache_text(self) -> Text:
        """What the prompt cache looks it up and keeps it by."""
        return Text(self.tokens, self.scope, (self.prompt_length,))

    def reusable(self) -> int:
        """How many of its tokens may come from the prompt cache: none whose output it needs."""
        return 0

    def resumed(self, known: int, needs_snapshots: bool) -> None:  # noqa: B027
        """Follows a look-up in the prompt cache, which had the keys and values of `known` tokens."""

    def draft_request(self, most: int, batch: tuple[int, int]) -> DraftRequest | None:
        """What to ask the drafter in this step, if anything. `batch` has its sequences and its rows."""
        return None

    @abstractmethod
    def wanted_rows(self, fed: int) -> int:
        """How many of the next `fed` tokens, counted from their end, need its output."""

    def draw(self, rows: Floats, draft: Sequence[int]) -> Draw | None:
        """What to sample for it before commit(), if anything."""
        return None

    @abstractmethod
    def commit(self, fed: int, draft: Sequence[int], rows: Floats, seconds: float, /) -> None:
        """Takes the result of a pass over `fed` tokens and the draft, and keeps a prefix of its rows."""

    def next_prompt(self) -> None:  # noqa: B027
        """Is called if all of its tokens are cached and it is not done."""


class Scoring(Request):
    """Reads a text without sampling, and hands on the logits of its rows from `first_row`."""

    def __init__(
        self, tokens: Sequence[int], cache: SequenceCache, first_row: int, on_logits: Callable[[int, Floats], None]
    ) -> None:
        super().__init__(tokens, cache)
        self._first_row, self._on_logits = first_row, on_logits

    def wanted_rows(self, fed: int) -> int:
        return max(0, min(fed, self.cache.length + fed - self._first_row))

    def commit(self, fed: int, draft: Sequence[int], logits: Floats, seconds: float) -> None:
        end = self.cache.length + fed
        if len(logits):
            self._on_logits(end - len(logits), logits)
        self.cache.length, self.finished = end, end == self.length
