"""A head while it learns: its loss, its optimiser, and how often it agrees with the target."""

import math
import time
from collections.abc import Iterable, Iterator
from itertools import islice

import torch
from torch.nn import functional

from forerun.training.corpus import Corpus, TrainingText
from forerun.training.heads import NewHead, Sample
from forerun.training.lone_rows import RowSampler, UnrolledAlone
from forerun.training.parameters import Parameters
from forerun.training.unrolled import STEPS, Batch, Unrolled, drafting_rows

_BATCH_ROWS = 512
_SCORED_TOKENS = 2048  # in the loss: the commonest, those of the batch, and some others
_COMMON_TOKENS = 16384
_STEP_DISCOUNT = 0.7
_STATE_LOSS = 5.0  # matching the target's final state says much about tokens that the text lacks
_FIRST_GAIN = 0.7  # of the last norm, against the size of the target's final state
_WARM_UP = 0.05
# Shares of the time. A single step costs half, and is what the others build on.
_SINGLE_STEPS = 0.4
_WITHOUT_CONTEXT = 0.6
_SAMPLED_TEXTS = 64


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
        self._rows = RowSampler(corpus, self._width, device, seed)
        self._random = torch.Generator().manual_seed(seed)
        self._common = torch.from_numpy(corpus.tokens_by_frequency(config.vocab_size)[:_COMMON_TOKENS]).to(device)

        batch = Batch(list(islice(corpus.shuffled(0), _SAMPLED_TEXTS)), device)
        self._sample = Sample(batch.states[batch.rows], batch.next_tokens[batch.rows - 1], self._common)
        sizes = self._sample.states.square().mean(0).sqrt()
        self.sizes = sizes.clamp(min=1e-3 * float(sizes.median()))
        self.weights = weights = Parameters(head.network.tensors, device)
        with torch.no_grad():
            weights[head.final_norm.weight].copy_(_FIRST_GAIN * self.sizes[-self._width :])
            head.initialise(weights, self.sizes, self._sample)
        self._autocast = _prefers_bfloat16(weights)
        self._peak_rate = min(1e-2, (1.5 if head.without_context else 0.9) / self._width)
        groups = [
            {"params": [p for p in weights.trained.values() if (p.dim() > 1) == matrices], "weight_decay": decay}
            for matrices, decay in ((True, 0.1), (False, 0.0))
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=device.type in ("cpu", "cuda"))

    def learn(self, progress: float) -> None:
        """One step of the optimiser, at this share of the whole schedule."""
        for group in self.optimizer.param_groups:
            group["lr"] = self._peak_rate * min(0.05 + progress / _WARM_UP, 1, 1.3 * (1 - progress))
        steps = 1 if progress < _SINGLE_STEPS else STEPS
        # Until then the queries have had no gradient. A checkpoint keeps that too.
        has_context = not self._head.without_context or all(
            map(self.optimizer.state.get, self.weights.trained.values())
        )
        if not has_context and progress >= _WITHOUT_CONTEXT:
            self._meet_context()
            has_context = True
        (self._loss_in_context(steps) if has_context else self._loss_alone(steps)).backward()
        if math.isfinite(torch.nn.utils.clip_grad_norm_(self.weights.trained.values(), 1.0)):
            self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def agreement(self) -> float:
        """On the held-back texts, how often its first guess is the target's likeliest token."""
        table, agreed, rows = self.weights[self._head.target.lm_head], 0, 0
        table = table.bfloat16() if self._autocast else table
        with self._precision():
            for index in self._corpus.held_back:
                batch = Batch([self._corpus[index]], self.weights.device)
                both = next(self._unroll(batch)), batch.states[batch.rows + 1, -self._width :]
                guesses, likeliest = ((states.to(table.dtype) @ table.T).argmax(1) for states in both)
                agreed, rows = agreed + int((guesses == likeliest).sum()), rows + len(guesses)
        return agreed / rows

    @torch.no_grad()
    def _meet_context(self) -> None:
        assert self._head.without_context
        rows = self._rows.draw(_BATCH_ROWS, 1)
        unrolled = UnrolledAlone(self.weights, self._head.features(rows.states, self.weights, self.sizes))
        next(unrolled.run(self._head.without_context, rows.tokens))
        residual_size = float(unrolled.state.data.square().mean().sqrt())
        self._head.meet_context(self.weights, self.sizes, self._sample, residual_size)

    def _loss_alone(self, steps: int) -> torch.Tensor:
        assert self._head.without_context
        rows = self._rows.draw(_BATCH_ROWS, steps)
        with self._precision():
            unrolled = UnrolledAlone(self.weights, self._head.features(rows.states, self.weights, self.sizes))
            return self._loss(unrolled.run(self._head.without_context, rows.tokens), rows.final_states, rows.tokens[1:])

    def _loss_in_context(self, steps: int) -> torch.Tensor:
        batch = Batch(next(self._batches), self.weights.device)
        labelled = torch.stack([batch.rows + 1 + step for step in range(steps)])
        with self._precision():
            return self._loss(self._unroll(batch), batch.states[:, -self._width :][labelled], batch.next_tokens)

    def _loss(self, guesses: Iterable[torch.Tensor], final_states: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """Both have a matrix for each step."""
        commonest, own = self._common[: _SCORED_TOKENS // 2], tokens.unique()
        others = self._common[torch.randint(len(self._common), (_SCORED_TOKENS,), generator=self._random)]
        scored = torch.cat([commonest, own[~torch.isin(own, commonest)], others])[
            : min(_SCORED_TOKENS, len(self._common))
        ]
        table, sizes, losses = self.weights[self._head.target.lm_head][scored], self.sizes[-self._width :], []
        table = table.bfloat16() if self._autocast else table.float()
        for step, (states, guessed) in enumerate(zip(final_states.float(), guesses, strict=False)):
            wanted = functional.linear(states, table).float().softmax(1)
            surprise = functional.cross_entropy(functional.linear(guessed, table).float(), wanted)
            distance = functional.smooth_l1_loss(guessed / sizes, states / sizes)
            losses.append(_STEP_DISCOUNT**step * (surprise + _STATE_LOSS * distance))
        return torch.stack(losses).mean()

    def _unroll(self, batch: Batch) -> Iterator[torch.Tensor]:
        features = self._head.features(batch.states, self.weights, self.sizes)
        return Unrolled(self.weights, batch, features).run(self._head.network.networks[0])

    def _precision(self) -> torch.autocast:
        return torch.autocast(self.weights.device.type, torch.bfloat16, enabled=self._autocast)
