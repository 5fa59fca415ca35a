"""What a handler gives: requests for the engine, and the way to put their results in its API's words."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from forerun.engine.generation import Generation
from forerun.engine.prefill import PrefillRequest
from forerun.service.errors import ApiError

Json: TypeAlias = dict[str, Any]


class Event(NamedTuple):
    data: Json | str  # a text is sent as it is
    name: str | None = None


class Reply(ABC):
    """Its methods may take long, so no event loop calls them."""

    queues_as_one = False  # or else each of its requests takes a place in the queue

    def __init__(self, requests: Sequence[Generation | PrefillRequest]) -> None:
        self.requests = requests

    @abstractmethod
    def whole(self) -> Json:
        """The body, once all of the requests are done."""


class StreamableReply(Reply):
    is_json_lines = False  # or else its stream is of server-sent events

    def __init__(self, requests: Sequence[Generation], *, streamed: bool) -> None:
        super().__init__(requests)
        self.streamed = streamed  # whether the client asked for events

    @abstractmethod
    def events(self) -> tuple[list[Event], bool]:
        """The next ones, and whether they are the last. It is called until it gives none."""

    @abstractmethod
    def failure(self, error: ApiError) -> list[Event]:
        """The last events of a stream that fails."""

    def keep_alive(self) -> list[Event]:
        """For clients that take a stream without events for dead."""
        return []


# What needs no work of the engine is a body or all of a stream's events, at once.
Handled: TypeAlias = Reply | Json | list[Event]
