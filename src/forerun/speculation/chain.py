"""Combines drafters: each round, the first of them that has a draft supplies it."""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from forerun.checks import is_whole
from forerun.errors import ArgumentError, ForerunWarning
from forerun.speculation.payoff import Payoff
from forerun.speculation.protocol import Drafter, DraftRequest, Verification

_STATES = ("hidden", "hidden_pre_norm")


@dataclass(frozen=True)
class Chain:
    """Equal chains are asked together, so a model drafts for all their requests in one pass."""

    links: tuple[tuple[Drafter, int], ...]  # each with its longest draft
    n_min: int
    name: str = field(compare=False)
    payoff: Payoff | None = None  # of auto, if that is its only drafter

    @property
    def reads(self) -> set[str]:
        return {name for drafter, _ in self.links for name in drafter.reads}

    @property
    def reads_last(self) -> set[str]:
        return {name for drafter, _ in self.links for name in drafter.reads_last}

    def sits_out(self) -> bool:
        """Is asked once in each step. If so, the chain is neither asked nor told of that step."""
        return self.payoff is not None and self.payoff.sits_out()

    def draft(self, requests: Sequence[DraftRequest]) -> list[tuple[list[int], Drafter | None]]:
        """Each draft with its author. Drafters that are not needed are still asked, for nothing, to keep up."""
        chosen: list[tuple[list[int], Drafter | None]] = [([], None)] * len(requests)
        for drafter, longest in self.links:
            asked = [
                request._replace(limit=0 if author else min(request.limit, longest))
                for request, (_, author) in zip(requests, chosen, strict=True)
            ]
            for index, (request, proposed) in enumerate(zip(asked, drafter.draft(asked), strict=True)):
                draft = list(proposed[: request.limit])
                del draft[request.sampler.permitted(request.tokens, draft) :]
                if len(draft) >= max(1, self.n_min):
                    chosen[index] = (draft, drafter)
        return chosen

    def observe(self, verification: Verification, author: Drafter | None) -> None:
        for drafter, _ in self.links:
            drafter.observe(verification if drafter == author else verification._replace(drafted=0))

    def release(self, key: Hashable) -> None:
        for drafter, _ in self.links:
            drafter.release(key)


class Guarded(Drafter):
    """A user's drafter. Its faults cost drafts, and never a reply: it is dropped with a warning if it raises."""

    def __init__(self, drafter: Drafter, vocab_size: int) -> None:
        self._drafter, self._vocab_size, self._failed = drafter, vocab_size, False
        self.default_length = getattr(drafter, "default_length", Drafter.default_length)
        self.reads, name = getattr(drafter, "reads", ()), type(drafter).__name__
        if not is_whole(self.default_length) or self.default_length < 0:
            raise ArgumentError(f"{name}.default_length must be a whole number, not {self.default_length!r:.40}.")
        if not isinstance(self.reads, tuple | list) or any(output not in _STATES for output in self.reads):
            raise ArgumentError(
                f"{name}.reads must be a tuple of {' or '.join(map(repr, _STATES))}, not {self.reads!r:.60}."
            )

    def __hash__(self) -> int:
        return id(self._drafter)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Guarded) and other._drafter is self._drafter

    def draft(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        copies = [request._replace(tokens=request.tokens[:], cache=None) for request in requests]
        try:
            if not self._failed:
                drafts = zip(requests, self._drafter.draft(copies), strict=True)
                return [self._usable(draft, request.limit) for request, draft in drafts]
        except Exception as error:
            self._fail("draft", error)
        return [[] for _ in requests]

    def observe(self, verification: Verification) -> None:
        self._tell("observe", verification._replace(tokens=verification.tokens[:]))

    def release(self, key: Hashable) -> None:
        self._tell("release", key)

    def _usable(self, draft: Sequence[int], limit: int) -> list[int]:
        """Up to the first item that is no token."""
        tokens: list[int] = []
        for token in draft:
            if len(tokens) == limit or not (is_whole(token) and 0 <= token < self._vocab_size):
                break
            tokens.append(int(token))
        return tokens

    def _tell(self, method: str, argument: object) -> None:
        try:
            if not self._failed and hasattr(self._drafter, method):
                getattr(self._drafter, method)(argument)
        except Exception as error:
            self._fail(method, error)

    def _fail(self, method: str, error: Exception) -> None:
        self._failed = True
        name = type(self._drafter).__name__
        warnings.warn(
            f"Going on without drafts from {name}, whose {method}() failed: {error!r:.200}",
            ForerunWarning,
            stacklevel=2,
        )
