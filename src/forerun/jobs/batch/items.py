"""What goes into a batch's model, and what comes out."""

import hashlib
import json
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, Self, TypeAlias

CHAT, COMPLETIONS, SYSTEM_ONE = "/v1/chat/completions", "/v1/completions", "/v1/systemone"
EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
ROUTES = (CHAT, COMPLETIONS, SYSTEM_ONE, EMBEDDINGS, RERANK, "/v1/responses", "/v1/messages")
ID_NAMES = ("custom_id", "id")


def _digest(*parts: object) -> str:
    """Results files store it, so it must never change. It covers what the user wrote, and none of our wording."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


class Item(NamedTuple):
    line: int
    custom_id: str | int | float
    digest: str
    digest_with_flags: str  # which results of version 1 store
    url: str = ""
    body: bytes = b""
    fault: str | None = None  # why it is no request
    digest_as_text: str = ""  # which results store for a line that was no request when they were written

    @classmethod
    def asking(
        cls, line: int, custom_id: str | int | float, url: str, body: dict[str, Any], with_flags: dict[str, Any]
    ) -> Self:
        # Sampling flags reach a route as its presets. The other flags go in the body.
        sent = with_flags if url in (SYSTEM_ONE, EMBEDDINGS, RERANK) else body
        if sent.get("stream"):
            sent = sent | {"stream": False}
        digests = _digest(custom_id, url, body), _digest(custom_id, url, with_flags)
        return cls(line, custom_id, *digests, url, json.dumps(sent).encode())

    def read_from(self, text: str) -> Self:
        return self._replace(digest_as_text=_digest(self.custom_id, text.strip()))

    @classmethod
    def faulty(cls, line: int, custom_id: str | int | float, text: str, fault: str) -> Self:
        digest = _digest(custom_id, text.strip())
        return cls(line, custom_id, digest, digest, fault=fault)


def default_id(ordinal: int) -> str:
    return f"request-{ordinal}"


class Outcome(NamedTuple):
    line: int
    custom_id: str | int | float
    digest: str
    status: int | None  # None if the line was no request
    body: dict[str, Any]
    reached_limit: bool = False  # a longer context could give another answer


# Gives the outcomes in the order of the items, and calls back for each as it finishes, which may be long before.
Answering: TypeAlias = Callable[[Iterable[Item], Callable[[], None]], Generator[Outcome, None, None]]
