"""Turns a state and questions into a request for the engine, and its result into a Decision."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from forerun.checkpoint.types import Floats
from forerun.checks import check_token_ids
from forerun.decisions.answers import Decision, Scores, answer
from forerun.decisions.calibration import Calibration, Example, calibration_of, fit, option_index, temperature_for
from forerun.decisions.clef import TRAINED_LENGTH, ClefReadout
from forerun.decisions.encoder import Encoder
from forerun.decisions.joint_head import JointHead
from forerun.decisions.labels import LabelPrompt, LabelReadout
from forerun.decisions.questions import FieldError, Question, parse_questions
from forerun.decisions.readout import Readout
from forerun.decisions.spans import SpanPrefill, fields_of
from forerun.engine.builder import Prepared
from forerun.engine.engine import Engine
from forerun.engine.prefill import PrefillRequest
from forerun.errors import ArgumentError, ContextLengthError, ForerunWarning, ModelError
from forerun.models.clef import ClefHead
from forerun.models.clef_files import CONFIG_KEY
from forerun.models.model_spec import ModelSpec
from forerun.options.params import DecisionParams
from forerun.text.chat import ChatTemplate


@dataclass(frozen=True)
class Pending:
    """A decision whose request has yet to run."""

    request: PrefillRequest
    model: str
    questions: Sequence[Question]
    readout: Readout
    temperatures: Sequence[float]
    truncated: bool

    def scores(self) -> list[Scores]:
        if self.request.error:
            raise self.request.error
        if not all(np.isfinite(result).all() for result in self.request.results.values()):
            raise ModelError(f"{self.model} gave a score that is not finite. Its weights may be damaged.")
        return self.readout.scores(self.request)

    def decision(self) -> Decision:
        each = zip(self.questions, self.scores(), self.temperatures, strict=True)
        answers = {question.id: answer(question, scores, temperature) for question, scores, temperature in each}
        return Decision(self.model, answers, self.request.total_tokens, self.truncated, self.request.timings)


class Decider:
    def __init__(self, name: str, spec: ModelSpec, template: ChatTemplate, engine: Engine) -> None:
        self.name, self._tokenizer, self._template, self._engine = name, spec.tokenizer, template, engine
        self._refusal = spec.why_no_text
        clef = spec.auxiliary(ClefHead)
        self._head = JointHead(clef, engine.model) if clef else None
        self._stored: Mapping[str, float] = spec.checkpoint.config[CONFIG_KEY]["calibration"] if self._head else {}
        # A decision is never evicted, so it must fit a KV budget whole.
        self._limit = engine.model.ctx_size, "kv_budget (--kv-budget)" if engine.model.kv_budget else "ctx_size (-c)"

    @cached_property
    def _frame(self) -> LabelPrompt:
        return LabelPrompt(self._template, self._tokenizer)

    def prepare(self, states: Sequence[object], questions: object, params: DecisionParams) -> list[Pending]:
        if self._refusal:
            raise ArgumentError(self._refusal)
        parsed = parse_questions(questions)
        stored = {key.removeprefix("temperature."): value for key, value in self._stored.items()}
        if (fitted := calibration_of(params.calibration)).model not in (None, self.name):
            message = f"The calibration was fitted on {fitted.model}, and may not suit {self.name}."
            warnings.warn(message, ForerunWarning, stacklevel=2)
        temperatures = [temperature_for(question, fitted.temperatures, stored) for question in parsed]
        encoder = self._encoder(params)
        readout: Readout = (
            ClefReadout(parsed, encoder, self._head, self._stored, self._engine.new_cache)
            if self._head
            else LabelReadout(parsed, encoder, self._frame, params.rotations, self._engine.new_cache)
        )
        fields = ["state"] if len(states) == 1 else [f"states[{index}]" for index in range(len(states))]
        encoded = (encoder.state(*each, readout.other_tokens) for each in zip(states, fields, strict=True))
        return [Pending(readout.request(ids), self.name, parsed, readout, temperatures, cut) for ids, cut in encoded]

    def decisions(self, states: object, questions: object, params: DecisionParams) -> Prepared[list[Decision]]:
        pending = self.prepare(_listed(states, "states"), questions, params)
        return Prepared([each.request for each in pending], lambda: [each.decision() for each in pending])

    def calibration(
        self, states: object, questions: object, labels: object, params: DecisionParams
    ) -> Prepared[Calibration]:
        states, labels, parsed = _listed(states, "states"), _listed(labels, "labels"), parse_questions(questions)
        if not states or len(states) != len(labels):
            raise ArgumentError(f"Calibration needs states, each with a label, not {len(states)} and {len(labels)}.")
        rights = [right_options(parsed, label, f"labels[{index}]") for index, label in enumerate(labels)]
        pending = self.prepare(states, questions, params)

        def fitted() -> Calibration:
            examples = [
                Example(question, scores.values, right[question.id])
                for each, right in zip(pending, rights, strict=True)
                for question, scores in zip(parsed, each.scores(), strict=True)
                if question.id in right
            ]
            return fit(examples, self.name)

        return Prepared([each.request for each in pending], fitted)

    def span_scores(self, token_ids: Iterable[object], span_tags: object) -> Prepared[Floats]:
        if not self._head:
            raise ModelError(f"{self.name} has no joint head, so it cannot score spans. Use a Clef model, or decide().")
        ids = check_token_ids(token_ids, self._engine.model.config.vocab_size, "token_ids")
        limit, remedy = self._limit
        fields = fields_of(span_tags, len(ids))
        if len(ids) > limit:
            raise ContextLengthError(f"token_ids has {len(ids):,} tokens, but {limit:,} fit. Raise {remedy}.")
        request = SpanPrefill(self._head, ids, fields, fields[0].span.start, self._engine.new_cache())
        return Prepared([request], lambda: request.results[0])

    def _encoder(self, params: DecisionParams) -> Encoder:
        asked = params.max_length or (TRAINED_LENGTH if self._head else self._limit[0] + 1)
        limit, remedy = min(self._limit, (asked, "max_length (--max-length)"))
        return Encoder(self._tokenizer, limit, remedy, params.parse_special, params.truncate)


def _listed(values: object, name: str) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise ArgumentError(f"{name} must be a list, not {type(values).__name__}.")
    return list(values)


def right_options(questions: Sequence[Question], label: object, field: str) -> dict[str, int]:
    """A label maps some of the questions' ids to options. For a single question, it may be just the option."""
    by_id = {question.id: question for question in questions}
    label = label if isinstance(label, Mapping) or len(questions) > 1 else {questions[0].id: label}
    if not isinstance(label, Mapping) or not label or not label.keys() <= by_id.keys():
        raise FieldError(field, f"must map ids of questions ({', '.join(by_id):.200}) to their right options.")
    return {name: option_index(by_id[name], option, field) for name, option in label.items()}
