"""A head while it learns: its loss, its optimiser, and how often it agrees with the target."""

import math
import time
from collections.abc import Iterator
from itertools import islice

import torch
from torch.nn import functional

from forerun.training.corpus import Corpus, TrainingText
from forerun.training.heads import NewHead, Sample
from forerun.training.parameters import Parameters
from forerun.training.unrolled import STEPS, Batch, Unrolled, drafting_rows

_BATCH_ROWS = 1024
_SCORED_TOKENS = 4096  # in the loss: those of the batch, and then the commonest
_STEP_DISCOUNT = 0.7
_STATE_LOSS = 2.0  # matching the target's final state says much about tokens that the text lacks
_FIRST_GAIN = 0.7  # of the last norm, against the size of the target's final state
_WARM_UP = 0.05
_SINGLE_STEPS = 0.5  # of the time: they cost a third, and the first step is what the others build on
_SAMPLED_TEXTS = 32


def _prefers_bfloat16(weights: Parameters) -> bool:
    """CPUs without instructions for it are many times slower with it."""
    if weights.device.type != "cpu":
        return weights.half == torch.bfloat16

    def seconds(matrix: torch.Tensor) -> float:
        started = time.perf_counter()
        functional.linear(matrix, matrix)
        return time.perf_counter() - started

    half, full = (min(seconds(torch.ones(384, 384, dtype=t)) for _ in range(5)) for t in (torch.bfloat16, torch.float))
    return half < full


def _batches(texts: Iterator[TrainingText]) -> Iterator[list[TrainingText]]:
    """All have as many drafting rows, so that the matrix kernels are compiled once."""
    batch, room = [], _BATCH_ROWS
    for text in texts:
        end = len(text.states) - max(0, drafting_rows(text) - room)
        batch.append(TrainingText(text.prompt_length, text.next_tokens[:end], text.states[:end]))
        if not (room := room - drafting_rows(batch[-1])):
            yield batch
            batch, room = [], _BATCH_ROWS


class Student:
    def __init__(self, head: NewHead, corpus: Corpus, device: torch.device, seed: int) -> None:
        self._head, self._corpus, config = head, corpus, head.target.config
        self._width, self._batches = config.hidden_size, _batches(corpus.shuffled(seed))
        self._by_frequency = torch.from_numpy(corpus.tokens_by_frequency(config.vocab_size)).to(device)
        self.vocabulary = self._by_frequency[:32768].sort().values

        batch = Batch(list(islice(corpus.shuffled(0), _SAMPLED_TEXTS)), device)
        sizes = batch.states[batch.rows].square().mean(0).sqrt()
        self.sizes = sizes.clamp(min=1e-3 * float(sizes.median()))
        self.weights = weights = Parameters(head.network.tensors, device)
        self._initialise(batch)
        self._autocast = _prefers_bfloat16(weights)
        self._peak_rate = min(1e-2, 0.9 / self._width)
        groups = [
            {"params": [p for p in weights.trained.values() if (p.dim() > 1) == matrices], "weight_decay": decay}
            for matrices, decay in ((True, 0.1), (False, 0.0))
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=device.type in ("cpu", "cuda"))

    def learn(self, progress: float) -> None:
        """One step of the optimiser, at this share of the whole schedule."""
        for group in self.optimizer.param_groups:
            group["lr"] = self._peak_rate * min(0.05 + progress / _WARM_UP, 1, 1.5 * (1 - progress))
        batch = Batch(next(self._batches), self.weights.device)
        self._loss(batch, 1 if progress < _SINGLE_STEPS else STEPS).backward()
        if math.isfinite(torch.nn.utils.clip_grad_norm_(self.weights.trained.values(), 1.0)):
            self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def agreement(self) -> float:
        """On the held-back texts, how often its first guess is the target's likeliest token."""
        table, agreed, rows = self.weights[self._head.target.lm_head], 0, 0
        with self._precision():
            trimmed = table[self.vocabulary]
            table, trimmed = (each.bfloat16() if self._autocast else each for each in (table, trimmed))
            for index in self._corpus.held_back:
                batch = Batch([self._corpus[index]], self.weights.device)
                guesses = self.vocabulary[(next(self._unroll(batch)).to(table.dtype) @ trimmed.T).argmax(1)]
                likeliest = (batch.states[batch.rows + 1, -self._width :].to(table.dtype) @ table.T).argmax(1)
                agreed, rows = agreed + int((guesses == likeliest).sum()), rows + len(guesses)
        return agreed / rows

    @torch.no_grad()
    def _initialise(self, batch: Batch) -> None:
        head, weights = self._head, self.weights
        norm = weights[head.final_norm.weight].copy_(_FIRST_GAIN * self.sizes[-self._width :])
        embeddings, outputs = weights[head.target.embed_tokens], weights[head.target.lm_head]
        own = embeddings[batch.next_tokens[batch.rows - 1]]
        common = self._by_frequency[: 2 * _SCORED_TOKENS]
        parts = (batch.states[batch.rows] / self.sizes, own, embeddings[common], outputs[common] * norm)
        head.initialise(weights, self.sizes, Sample(*(part.float().cpu() for part in parts)))

    def _loss(self, batch: Batch, steps: int) -> torch.Tensor:
        order = self._by_frequency
        scored = order[torch.isin(order, batch.next_tokens).int().argsort(descending=True, stable=True)]
        table = self.weights[self._head.target.lm_head][scored[:_SCORED_TOKENS]].float()
        labelled, places = torch.stack([batch.rows + 1 + step for step in range(steps)]).unique(return_inverse=True)
        states, sizes, losses = batch.states[labelled, -self._width :], self.sizes[-self._width :], []
        with self._precision():
            wanted = functional.linear(states, table).float().softmax(1)
            for step, (own, guessed) in enumerate(zip(places, self._unroll(batch), strict=False)):
                tokens = functional.cross_entropy(functional.linear(guessed, table).float(), wanted[own])
                distance = functional.smooth_l1_loss(guessed / sizes, states[own] / sizes)
                losses.append(_STEP_DISCOUNT**step * (tokens + _STATE_LOSS * distance))
        return torch.stack(losses).mean()

    def _unroll(self, batch: Batch) -> Iterator[torch.Tensor]:
        features = self._head.features(batch.states, self.weights, self.sizes)
        return Unrolled(self.weights, batch, features).run(self._head.network.networks[0])

    def _precision(self) -> torch.autocast:
        return torch.autocast(self.weights.device.type, torch.bfloat16, enabled=self._autocast)
