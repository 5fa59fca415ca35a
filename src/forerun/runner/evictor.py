"""Keeps a sequence's cache within its budget.

Passes only note their queries, by position. The attention that those paid is computed at the next review, all at
once, so rejected drafts leave no trace and chunk sizes cannot change a bit.
"""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.ops import PAGE_TOKENS, Program
from forerun.backends.state import KvLayer, Rotation, kv_groups
from forerun.cache.eviction_state import EvictionState, Indices, Protection, Survivors
from forerun.cache.groups import PageTable
from forerun.checkpoint.types import Floats
from forerun.errors import ArgumentError, ForerunError
from forerun.eviction.arrays import Heads, best_first, score_heads
from forerun.models.model_spec import ModelSpec
from forerun.runner.kv_budget import KvBudget


def _taken(values: NDArray[Any], indices: NDArray[Any]) -> NDArray[Any]:
    taken: NDArray[Any] = values[np.arange(len(values))[:, None], indices]  # quicker than take_along_axis
    return taken


def _by_head(mask: NDArray[np.bool_]) -> Indices:
    """Where it is true. Every head has as many."""
    return np.nonzero(mask)[1].astype(np.int32).reshape(len(mask), -1)


def _like_first(by_head: Indices, layer: KvLayer) -> Indices:
    return np.tile(by_head[0], (layer.kv_heads, 1))


class _Review(NamedTuple):
    """One sequence, at a position where its rows are reviewed."""

    state: EvictionState
    pages: Sequence[int]
    tokens: "array[int]"
    seen: int


class Evictor:
    """The policy of the cache group that sees furthest. Groups with shorter windows go on sliding."""

    def __init__(self, budget: KvBudget, spec: ModelSpec, program: Program) -> None:
        self.budget = budget
        self.capacity = budget.capacity
        self.plain_tokens = budget.plain_tokens
        self._program = program
        self._trained = spec.reach
        self._groups = kv_groups(spec.backbone.kv_layers)
        self.group = next(index for index, group in enumerate(self._groups) if group.window not in spec.sliding_windows)
        self._layers = {number: layer for number, layer in self._groups[self.group].layers.items() if layer.heads}
        # A drafter's layers must have no say, so they keep the rows that the last layer's first head keeps.
        self._followers = {n: layer for n, layer in self._groups[self.group].layers.items() if layer.is_for_guest}
        self._leader = max(self._layers)
        self._query_width = sum(layer.heads * layer.key_dim for layer in spec.backbone.kv_layers)

    def new_state(self, protection: Protection) -> EvictionState:
        if self.budget.watched_from is None:
            return EvictionState(protection)
        return EvictionState(protection, np.zeros((self.budget.interval, self._query_width), np.float32))

    def barrier(self, length: int) -> int:
        first = self.budget.watched_from
        return first if first and length < first else self.budget.next_review(length)

    def query_rows(self, state: EvictionState, length: int, count: int) -> Floats | None:
        if state.queries is None or length < (self.budget.watched_from or 0):
            return None
        return state.queries[(length - self.budget.tokens) % self.budget.interval :][:count]

    def review(self, state: EvictionState, tables: Sequence[PageTable], tokens: "array[int]", length: int) -> None:
        budget = self.budget
        if state.reviewed == length or budget.next_review(length - 1) != length:
            return
        review = _Review(state, tables[self.group].pages, tokens, length)
        rows = length - state.evicted
        recent = self._mass(review, budget.interval) if budget.reads & {"attention_scores", "recent_attention"} else []
        if budget.sums_attention:
            before = state.mass or [each[:, :0] for each in recent]
            state.mass = [
                new + np.pad(old, ((0, 0), (0, rows - old.shape[1]))) for old, new in zip(before, recent, strict=True)
            ]
        if rows == budget.capacity:
            last = self._mass(review, 1) if "last_attention" in budget.reads else []
            by_slot = {"attention_scores": state.mass, "recent_attention": recent, "last_attention": last}
            state.survivors = [
                self._evict(review, index, layer, {name: each[index] for name, each in by_slot.items() if each})
                for index, layer in enumerate(self._layers)
            ]
            state.evicted += budget.interval
            if length - state.renumbered + budget.interval > self._trained:
                self._renumber(review, tables)
        state.reviewed = length

    def _mass(self, review: _Review, newest: int) -> list[Floats]:
        assert review.state.queries is not None
        queries = review.state.queries[-min(newest, review.seen) :]
        rows = review.seen - review.state.evicted
        return [self._program.attention_mass(layer, review.pages, rows, queries) for layer in self._layers]

    def _evict(self, review: _Review, index: int, layer: int, by_slot: dict[str, Floats]) -> Survivors:
        """Attention does not care about the order of slots, so the newest rows move into the holes, and no others.

        `index` counts the group's layers, and `layer` the network's.
        """
        state, kept = review.state, self.budget.tokens
        rows = self._rows(state, index, layer)
        keep = self._choose(review, layer, rows, by_slot)
        holes = _by_head(~keep)
        survivors = Survivors(*(_taken(each, _by_head(keep)) for each in rows))
        # Each row beyond the budget gets a hole of its own. One that is evicted too stays in the hole that it is.
        freed = np.sort(_taken(rows.slots, holes), axis=1)
        beyond = np.arange(kept, self.budget.capacity, dtype=np.int32) + np.zeros_like(freed)
        sources = _taken(beyond, np.argsort(~keep[:, kept:], axis=1, kind="stable"))
        self._move(layer, review.pages, sources, freed)
        for number, follower in self._followers.items() if layer == self._leader else ():
            self._move(number, review.pages, _like_first(sources, follower), _like_first(freed, follower))
        moves = np.tile(np.arange(self.budget.capacity, dtype=np.int32), (len(keep), 1))
        np.put_along_axis(moves, sources, freed, axis=1)
        if state.mass:
            mass = state.mass[index]
            np.put_along_axis(mass, freed, _taken(mass, sources), axis=1)
            state.mass[index] = mass[:, :kept]
        return survivors._replace(slots=_taken(moves, survivors.slots))

    def _move(self, layer: int, pages: Sequence[int], sources: Indices, destinations: Indices) -> None:
        self._program.write_rows(layer, pages, destinations, self._program.read_rows(layer, pages, sources))

    def _rows(self, state: EvictionState, index: int, layer: int) -> Survivors:
        """The last survivors, and the tokens since."""
        first = self.budget.tokens if state.survivors else 0
        slots = np.tile(np.arange(first, self.budget.capacity, dtype=np.int32), (self._layers[layer].kv_heads, 1))
        new = Survivors(slots + state.evicted, slots, slots + (state.evicted - state.renumbered))
        return Survivors(*map(np.hstack, zip(state.survivors[index], new, strict=True))) if state.survivors else new

    def _choose(self, review: _Review, layer: int, rows: Survivors, by_slot: dict[str, Floats]) -> NDArray[np.bool_]:
        """The policy never sees protected rows: a sink's mass would flatten the scores of all the others."""
        protection = review.state.protection
        keep = rows.positions >= review.seen - protection.recent
        for start, end in protection.spans:
            keep |= (start <= rows.positions) & (rows.positions < end)
        candidates, policy = _by_head(~keep), self.budget.policy
        slots = _taken(rows.slots, candidates)
        lists = {"positions": _taken(rows.positions, candidates)}
        lists |= {name: _taken(each, slots) for name, each in by_slot.items() if name in self.budget.reads}
        if "tokens" in self.budget.reads:
            lists["tokens"] = np.frombuffer(review.tokens, np.intc)[lists["positions"]]
        if "keys" in self.budget.reads:
            lists["keys"] = self._program.read_rows(layer, review.pages, slots)[:, :, : self._layers[layer].key_dim]
        try:
            scores = score_heads(policy, Heads(lists, review.seen, layer, protection.instruction))
        except ForerunError:
            raise
        except Exception as error:  # a user's code, which must fail no other request
            raise ArgumentError(f"The policy {policy.name()} failed: {error!r}") from error
        np.put_along_axis(keep, _taken(candidates, best_first(scores)[:, : -self.budget.interval]), True, axis=1)
        return keep

    def _renumber(self, review: _Review, tables: Sequence[PageTable]) -> None:
        """Closes the gaps, as seldom as the trained context allows: each turn rounds the keys again."""
        state = review.state
        survivors = []
        for (number, layer), rows in zip(self._layers.items(), state.survivors, strict=True):
            places = np.arange(self.budget.tokens, dtype=np.int32) + np.zeros_like(rows.turns)
            if layer.rotation:
                self._turn_keys(number, layer.rotation, review.pages, rows, places)
            survivors.append(rows._replace(turns=places))
        for number, layer in self._followers.items():
            if layer.rotation:
                rows = Survivors(*(_like_first(each, layer) for each in state.survivors[-1]))
                self._turn_keys(number, layer.rotation, review.pages, rows, _like_first(survivors[-1].turns, layer))
        for index, table in enumerate(tables):
            if index != self.group:
                self._renumber_window(review, index, table)
        state.survivors = survivors
        state.renumbered = state.evicted

    def _renumber_window(self, review: _Review, group: int, table: PageTable) -> None:
        """Its keys have no gaps, and move as far as the next token does. Some may get positions below zero."""
        state, (window, layers) = review.state, self._groups[group]
        visible = np.arange(max(0, review.seen + 1 - window), review.seen, dtype=np.int32)
        for number, layer in layers.items():
            if layer.rotation and len(visible):
                positions = np.tile(visible, (layer.kv_heads, 1))
                rows = Survivors(positions, positions - table.first * PAGE_TOKENS, positions - state.renumbered)
                self._turn_keys(number, layer.rotation, table.pages[table.first :], rows, positions - state.evicted)

    def _turn_keys(self, layer: int, rotation: Rotation, pages: Sequence[int], rows: Survivors, turns: Indices) -> None:
        cached = self._program.read_rows(layer, pages, rows.slots)
        _turn(cached[:, :, rotation.first_column :], rows.turns, turns, rotation.frequencies)
        self._program.write_rows(layer, pages, rows.slots, cached)


def _turn(keys: Floats, before: Indices, after: Indices, frequencies: Floats) -> None:
    """The angles are rounded to float32 as a pass rounds them. A YaRN magnitude is in the keys already."""
    old, new = ((each[:, :, None].astype(np.float32) * frequencies).astype(np.float64) for each in (before, after))
    pairs, cos, sin = len(frequencies), np.cos(new - old), np.sin(new - old)
    a, b = keys[:, :, :pairs], keys[:, :, pairs : 2 * pairs]
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin
