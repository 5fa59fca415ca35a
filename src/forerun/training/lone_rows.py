"""Rows that are drawn from all over the corpus, for a head that learns without their context.

A batch of whole texts has few subjects, and spends most of its time on prompts and attention.
These teach several times as fast.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from forerun.backends.ops import Network
from forerun.backends.pytorch.rowwise import DeviceRows, RowOps
from forerun.backends.pytorch.weights import DeviceWeights
from forerun.checkpoint.tensor import Tensor
from forerun.training.corpus import Corpus
from forerun.training.unrolled import drafting_rows

_RING_BYTES = 256 << 20
_FEWEST_ROWS = 1024  # more than any reply has


class LoneRows(NamedTuple):
    states: torch.Tensor
    tokens: torch.Tensor  # [steps + 1, rows]: those that follow
    final_states: torch.Tensor  # [steps, rows, width]: likewise


class RowSampler:
    """Texts pass through a ring, so that the disk is read in long runs."""

    def __init__(self, corpus: Corpus, final_width: int, device: torch.device, seed: int) -> None:
        self._texts, self._final_width, self._device = corpus.shuffled(seed), final_width, device
        self._random = np.random.default_rng(seed)
        rows = max(_FEWEST_ROWS, min(_RING_BYTES // corpus.bytes_of(1), corpus.reply_tokens))
        self._states, self._tokens = np.empty((rows, corpus.width), np.int16), np.empty(rows, np.int64)
        self._drafts = np.zeros(rows, bool)  # whether the rows after it are its text's
        self._written = 0
        self._add(rows)

    def _add(self, count: int) -> None:
        end = self._written + count
        while self._written < end:
            text = next(self._texts)
            reply = slice(text.prompt_length - 1, None)
            places = (self._written + np.arange(len(text.states[reply]))) % len(self._tokens)
            self._states[places], self._tokens[places] = text.states[reply], text.next_tokens[reply]
            self._drafts[places] = np.arange(len(places)) < drafting_rows(text)
            self._written += len(places)

    def draw(self, rows: int, steps: int) -> LoneRows:
        self._add(rows)
        places = self._random.choice(np.flatnonzero(self._drafts), rows) + np.arange(steps + 1)[:, None]
        places %= len(self._tokens)
        parts = self._states[places[0]], self._tokens[places], self._states[places[1:], -self._final_width :]
        states, tokens, final_states = (torch.from_numpy(part).to(self._device) for part in parts)
        return LoneRows(states.view(torch.bfloat16), tokens, final_states.view(torch.bfloat16))


class UnrolledAlone(RowOps):
    """Each step goes on from the head's own output of the last, with the true token."""

    def __init__(self, weights: DeviceWeights, features: torch.Tensor) -> None:
        super().__init__(weights)
        self.state = DeviceRows(features, (len(features),))

    def run(self, head: Network, tokens: torch.Tensor) -> Iterator[torch.Tensor]:
        for self._tokens in tokens:
            outputs: Mapping[str, DeviceRows] = head.forward(self)  # type: ignore[arg-type]
            self.state = outputs["hidden"]
            yield outputs["logits"].data

    def input(self, width: int) -> DeviceRows:
        return self.state

    def embed(self, table: Tensor) -> DeviceRows:
        return replace(self.state, data=self._weights[table][self._tokens].float())

    def select(self, x: DeviceRows, outputs: Sequence[str]) -> DeviceRows:
        return x

    def logits(self, x: DeviceRows, table: Tensor) -> DeviceRows:
        return x
