"""The flags and files from which `forerun decide` and `forerun batch` get their questions and examples."""

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from forerun.cli.flags import Command
from forerun.decisions.decider import right_options
from forerun.decisions.questions import KINDS, Question, parse_questions, refuse_media, state_text, without_repeats
from forerun.errors import ArgumentError
from forerun.options.params import DecisionParams
from forerun.textfile import read_text

_ID_AND_TEXT = re.compile(r"([^=]*[^=<>!])=(.*)", re.DOTALL)
_FLAGS_IN_ORDER = "forerun.question_flags"  # a key of the context's `meta`


class QuestionCommand(click.Command):
    """Keeps the order among the flags of questions, which Click would lose."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        values, _, order = self.make_parser(ctx).parse_args(list(args))
        names = [str(flag.name) for flag in order if flag.name in ("question", "option", "type")]
        ctx.meta[_FLAGS_IN_ORDER] = [(name, values[name].pop(0)) for name in names]
        return super().parse_args(ctx, args)


def question_flags(command: Command) -> Command:
    """For a QuestionCommand, which gets their questions from flagged_questions()."""
    flag = functools.partial(click.option, multiple=True, expose_value=False)
    flags = [
        flag("--question", help="Repeatable. With no --option, it is yes or no."),
        flag("--option", metavar="ID[=TEXT]", help="Of the last --question."),
        flag("--type", help="Of the last --question: noul, choice or score."),
    ]
    for add in reversed(flags):  # decorators apply from the last up
        add(command)
    return command


def _question(instructions: str, flags: Sequence[tuple[str, str]]) -> dict[str, Any]:
    kinds, options = ([value for flag, value in flags if flag == name] for name in ("type", "option"))
    if len(kinds) > 1:
        raise ArgumentError(f"The question {instructions!r:.60} has two --type flags. Each follows its own --question.")
    kind = kinds[0].lower() if kinds else "choice" if options else "noul"
    # The "=" of ">=" and its kin belongs to the text.
    pairs = [found.groups() if (found := _ID_AND_TEXT.fullmatch(option)) else (option, "") for option in options]
    synonyms = {"yes": "true", "no": "false"} if kind == "noul" else {}
    criteria = {synonyms.get(name.strip(), name.strip()): text or None for name, text in pairs}
    if len(criteria) < len(options):
        raise ArgumentError(f"The question {instructions!r:.60} has two --option flags with one id.")
    if kind in ("choice", "score") and not options:
        raise ArgumentError(f"The question {instructions!r:.60} is a {kind}, so it needs --option flags after it.")
    if kind == "score":
        return {
            "type": kind,
            "instructions": instructions,
            "criteria": [text or name for name, text in criteria.items()],
        }
    if kind == "noul":  # a bare id keeps its usual description
        criteria = {name: text for name, text in criteria.items() if text or name not in ("true", "false")}
    return {"type": kind, "instructions": instructions, "criteria": criteria}


def flagged_questions() -> dict[str, Any]:
    """Those of the command that is running."""
    groups: list[tuple[str, list[tuple[str, str]]]] = []
    for flag, value in click.get_current_context().meta[_FLAGS_IN_ORDER]:
        if flag == "question" and not value.strip():
            raise ArgumentError("--question is empty. Write the question after it, in quotes.")
        if flag == "question":
            groups.append((value, []))
        elif groups:
            groups[-1][1].append((flag, value))
        else:
            raise ArgumentError(f"--{flag} belongs to the --question before it, and there is none.")
    return {f"q{number}": _question(*group) for number, group in enumerate(groups, 1)}


def _object(text: str, source: str, shape: str) -> dict[str, Any]:
    try:
        fields = json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{source} is not valid JSON: {error!s:.200}.") from None
    if not isinstance(fields, dict):
        raise ArgumentError(f"{source} must hold an object with {shape}.")
    return fields


def _holds_only_questions(fields: dict[str, Any]) -> bool:
    """A question may itself be called "state" or "questions"."""
    if named := [fields[key] for key in ("state", "questions") if key in fields]:
        return all(isinstance(value, dict) and str(value.get("type")) in KINDS for value in named)
    return any(isinstance(value, dict) for value in fields.values())


def parse_request(text: str, source: str) -> dict[str, Any]:
    refuse_media(request := _object(text, source, '"state" and "questions"'))
    if request.get("calibration") is not None:
        raise ArgumentError(f"{source} has a calibration. Give that with --calibration.")
    return {"questions": request} if _holds_only_questions(request) else request


def read_questions(path: Path) -> dict[str, Any]:
    """A request without its state."""
    fields = parse_request(read_text(path), str(path))
    request = {name: fields[name] for name in DecisionParams.definitions() if name in fields}
    request["questions"] = fields.get("questions")
    DecisionParams.among(request)
    parse_questions(request["questions"])
    return request


def read_examples(
    path: Path, questions: Sequence[Question], encoding: str | None = None
) -> tuple[list[Any], list[Any]]:
    """States and labels."""
    states, labels = [], []
    for number, line in enumerate(read_text(path, encoding).split("\n"), 1):
        if line.strip():
            example = _object(line, source := f"{path}, line {number}", '"state" and "label"')
            try:
                states.append(state_text(example.get("state")))
                right_options(questions, example.get("label"), "label")
            except ArgumentError as error:
                raise ArgumentError(f"{source}: {error}") from None
            labels.append(example["label"])
    if not states:
        raise ArgumentError(f'{path} has no examples. Write one on each line, as {{"state": ..., "label": ...}}.')
    return states, labels
