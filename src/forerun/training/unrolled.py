"""Runs a head over whole texts for several steps, each on its own output of the last (arXiv:2503.01840, 3.2).

At step s, row i has the true token i + 1 + s, at position i + s. It sees the keys of step 0 up to its
own row, and its own keys of the later steps: just what it would see while drafting.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from forerun.backends.ops import Network
from forerun.backends.pytorch.rowwise import DeviceRows, RowOps, angles_of, attend, scales_of
from forerun.backends.pytorch.weights import DeviceWeights
from forerun.checkpoint.tensor import Tensor
from forerun.checkpoint.types import Floats
from forerun.training.corpus import TrainingText

STEPS = 2  # auto seldom buys a third, and a head that can go on once can go on again


def drafting_rows(text: TrainingText) -> int:
    """From the prompt's last row, as far as every step has a label."""
    return len(text.next_tokens) - STEPS - text.prompt_length + 1


class Batch:
    def __init__(self, texts: Sequence[TrainingText], device: torch.device) -> None:
        def joined(parts: Sequence[np.ndarray]) -> torch.Tensor:
            return torch.from_numpy(np.concatenate(parts)).to(device)

        self.counts, self.drafting = tuple(len(text.states) for text in texts), tuple(map(drafting_rows, texts))
        self.states = joined([text.states for text in texts]).view(torch.bfloat16).float()
        self.next_tokens = joined([text.next_tokens for text in texts]).long()
        self.positions = joined([np.arange(count) for count in self.counts])
        ends = np.cumsum(self.counts) - STEPS
        self.rows = joined([np.arange(end - count, end) for end, count in zip(ends, self.drafting, strict=True)])


class Unrolled(RowOps):
    def __init__(self, weights: DeviceWeights, batch: Batch, features: torch.Tensor) -> None:
        super().__init__(weights)
        self._batch, self._features, self._step = batch, DeviceRows(features, batch.counts), 0
        self._cached: list[list[Sequence[torch.Tensor]]] = []  # for each step, keys and values; of each text

    def run(self, head: Network) -> Iterator[torch.Tensor]:
        """For each step, what the drafting rows would multiply by the output matrix."""
        for self._step in range(STEPS):
            outputs: Mapping[str, DeviceRows] = head.forward(self)  # type: ignore[arg-type]
            self._features = outputs["hidden"]
            yield outputs["logits"].data

    def input(self, width: int) -> DeviceRows:
        return self._features

    def embed(self, table: Tensor) -> DeviceRows:
        return replace(self._features, data=self._weights[table][self._shifted(self._batch.next_tokens)].float())

    def rope_angles(self, frequencies: Floats, scale: float) -> DeviceRows:
        positions = self._shifted(self._batch.positions)
        angles = angles_of(positions, torch.tensor(frequencies, device=positions.device), scale)
        return replace(self._features, data=angles)

    def position_scale(self, interval: int, weight: float) -> DeviceRows:
        return replace(self._features, data=scales_of(self._shifted(self._batch.positions), interval, weight))

    def select(self, x: DeviceRows, outputs: Sequence[str]) -> DeviceRows:
        return x if x.counts == self._batch.drafting else DeviceRows(x.data[self._batch.rows], self._batch.drafting)

    def logits(self, x: DeviceRows, table: Tensor) -> DeviceRows:
        """Left to the loss, which scores only part of the vocabulary."""
        return x

    def attention(
        self,
        queries: DeviceRows,
        keys: DeviceRows,
        values: DeviceRows,
        kv_heads: int,
        scale: float,
        window: int,
        sinks: Tensor | None,
    ) -> DeviceRows:
        key_dim, value_dim = (part.data.shape[1] // kv_heads for part in (keys, values))
        self._cached.append([_by_head(keys, key_dim), _by_head(values, value_dim)])
        logits = self._weights[sinks][:, None] if sinks else None
        mixed = []
        for index, own in enumerate(_by_head(queries, key_dim)):
            k, v = (torch.cat([step[part][index] for step in self._cached], 2) for part in (0, 1))
            rows, length = own.shape[2], self._batch.counts[index]
            earlier = own.new_ones(rows, length, dtype=torch.bool).tril(length - STEPS - rows)
            if window:
                earlier = earlier.triu(length - STEPS - rows + self._step - window + 1)
            visible = torch.cat([earlier, *[torch.eye(rows, dtype=torch.bool, device=own.device)] * self._step], 1)
            k, v = (part.repeat_interleave(own.shape[1] // kv_heads, 1) for part in (k, v))
            mixed.append(attend(own, k, v, visible, scale, logits)[0].transpose(0, 1))
        return replace(queries, data=torch.cat(mixed).flatten(1).float())

    def latent_attention(self, queries: DeviceRows, keys: DeviceRows, value_dim: int, scale: float) -> DeviceRows:
        return self.attention(queries, keys, replace(keys, data=keys.data[:, :value_dim]), 1, scale, 0, None)

    def _shifted(self, values: torch.Tensor) -> torch.Tensor:
        return values[self._batch.rows + self._step] if self._step else values


def _by_head(x: DeviceRows, head_dim: int) -> Sequence[torch.Tensor]:
    """For each text, [1, heads, rows, columns]."""
    return torch.split(x.data.unflatten(1, (-1, head_dim)).transpose(0, 1)[None], list(x.counts), 2)
