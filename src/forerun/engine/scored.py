"""A generation that also scores its prompt, as evaluation harnesses ask."""

from collections.abc import Sequence
from typing import Any

from forerun.checkpoint.types import Floats
from forerun.engine.generation import Generation
from forerun.engine.results import TokenLogprobs
from forerun.sampling.sampler import Draw, log_probabilities


class ScoredGeneration(Generation):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.prompt_logprobs: list[TokenLogprobs] = []  # from the second token on

    def reusable(self) -> int:
        return super().reusable() if self.pieces else len(self.prompt_logprobs)

    def wanted_rows(self, fed: int) -> int:
        return super().wanted_rows(fed) if self.pieces else fed

    def draw(self, rows: Floats, draft: Sequence[int]) -> Draw | None:
        return super().draw(rows, draft) if self.pieces else None  # a prompt's rows are scored, not sampled

    def commit(self, fed: int, draft: Sequence[int], logits: Floats, seconds: float) -> None:
        if not self.pieces:
            for position, row in enumerate(logits, self.cache.length + 1):
                if len(self.prompt_logprobs) < position < self.prompt_length:
                    token = self.tokens[position]
                    self.prompt_logprobs.append(
                        TokenLogprobs(token, *log_probabilities(row, token, self._alternatives or 0))
                    )
            logits = logits[len(logits) - super().wanted_rows(fed) :]
        super().commit(fed, draft, logits, seconds)
