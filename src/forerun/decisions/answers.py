"""From scores to answers, by TypeSafe's formulas."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.decisions.questions import Kind, Question
from forerun.engine.results import Timings
from forerun.notebook import probabilities_html


class Scores(NamedTuple):
    """Of one question's options, before any temperature."""

    values: NDArray[np.float64]
    label_mass: float | None = None


@dataclass(frozen=True)
class Answer:
    type: Kind
    probabilities: dict[str, float]  # by option id: "true" and "false" for a noul, and "0", "1", ... for a score
    choice: str  # the likeliest of them
    confidence: float  # 0 if the model has no preference, and 1 if it is sure
    noul: float | None = None  # the probability of yes
    score: float | None = None  # the expected level
    legend: dict[str, Any] | None = None  # the levels, as they were given
    label_mass: float | None = None  # how much of an ordinary model's next token was any label at all

    def to_dict(self) -> dict[str, Any]:
        names = {
            "noul": ["noul"],
            "choice": ["choice", "probabilities", "confidence"],
            "score": ["score", "legend", "probabilities", "confidence"],
        }[self.type]
        return {name: value for name in ("type", *names, "label_mass") if (value := getattr(self, name)) is not None}

    def _repr_html_(self) -> str:
        return probabilities_html("", self.probabilities, self.legend)


@dataclass(frozen=True)
class Decision:
    model: str
    answers: dict[str, Answer]
    input_tokens: int
    truncated: bool  # the end of the state was left out
    timings: Timings = field(compare=False, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """The System One response."""
        answers = {name: answer.to_dict() for name, answer in self.answers.items()}
        usage = {"input_tokens": self.input_tokens, "output_tokens": 0}
        return {"model": self.model, "answers": answers, "usage": usage} | (
            {"truncated": True} if self.truncated else {}
        )

    def _repr_html_(self) -> str:
        tables = (probabilities_html(name, each.probabilities, each.legend) for name, each in self.answers.items())
        return "".join(tables)


def log_softmax(values: NDArray[np.float64]) -> NDArray[np.float64]:
    normalized: NDArray[np.float64] = values - np.logaddexp.reduce(values)
    return normalized


def _confidence(kind: Kind, p: NDArray[np.float64]) -> float:
    n, best, levels = len(p), int(p.argmax()), np.arange(len(p))
    if n == 1:
        return 1
    if kind != "score":
        return float(n * p[best] - 1) / (n - 1)
    return float(1 - (p * np.abs(levels - best)).sum() / np.abs(levels - (n - 1) / 2).mean())


def answer(question: Question, scores: Scores, temperature: float) -> Answer:
    p, kind = np.exp(log_softmax(scores.values / temperature)), question.kind
    return Answer(
        kind,
        dict(zip(question.options, p.tolist(), strict=True)),
        question.options[p.argmax()],
        min(1.0, max(0.0, float(_confidence(kind, p)))),
        noul=float(p[0]) if kind == "noul" else None,
        score=float((p * np.arange(len(p))).sum()) if kind == "score" else None,
        legend=dict(question.descriptions) if kind == "score" else None,
        label_mass=scores.label_mass,
    )
