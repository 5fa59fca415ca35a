"""forerun decide"""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from forerun.cli.demos import DEMOS
from forerun.cli.flags import PATH, encoding_flag, json_flag, model_argument, with_options
from forerun.cli.input import STANDARD_INPUT, read_documents, read_file, read_standard_input
from forerun.cli.output import note, printable
from forerun.cli.questions import QuestionCommand, flagged_questions, parse_request, question_flags, read_examples
from forerun.decisions.answers import Answer
from forerun.decisions.calibration import Calibration, calibration_of
from forerun.decisions.questions import Question, Questions, parse_questions, state_text
from forerun.errors import ArgumentError
from forerun.llm import LLM
from forerun.options import DecisionOptions, LoadOptions
from forerun.options.fields import subset
from forerun.options.params import DecisionParams, LoadParams

_BAR = 30
_LOW_MASS = 0.5


class DecideCommand(QuestionCommand):
    """Lets --demo come before MODEL without a name."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        for index in [index for index, argument in enumerate(args) if argument == "--demo"]:
            following = "".join(args[index + 1 : index + 2]) or "-"
            if following.startswith("-") or (following not in DEMOS and self._lacks_model(ctx, args)):
                args[index] = f"--demo={next(iter(DEMOS))}"
        return super().parse_args(ctx, args)

    def _lacks_model(self, ctx: click.Context, args: list[str]) -> bool:
        return not isinstance(self.make_parser(ctx).parse_args(list(args))[0].get("model"), str)


def _state(
    given: str | None, files: Sequence[Path], request: dict[str, Any], may_be_piped: bool, encoding: str
) -> object:
    if given is not None and files:
        raise ArgumentError("--state and --state-file both give the state. Drop one of them.")
    if given is not None and (given == "-" or os.path.isfile(given)):  # noqa: PTH113 (pathlib's raises on a long text)
        note(f"Reading the state from {'standard input' if given == '-' else given}.")
        return read_file(Path(given), encoding)
    if files:
        return "\n\n".join(read_documents(files, encoding))
    if given is not None or "state" in request:
        return request["state"] if given is None else given
    piped = read_standard_input(encoding) if may_be_piped and not sys.stdin.isatty() else ""
    if not piped.strip():
        note("warning: The state is empty. Give one with --state, with -f FILE, or on standard input.")
    return piped


def _lines(question: Question, answer: Answer) -> Iterator[str]:
    legend = answer.legend or ({"true": "yes", "false": "no"} if answer.type == "noul" else {})
    names = {option: " ".join(str(legend.get(option, option)).split()) for option in question.options}
    score = "" if answer.score is None else f", score {answer.score:.2f} from 0 to {len(names) - 1}"
    chosen = answer.probabilities[answer.choice]
    yield question.instructions
    yield f"  {names[answer.choice]}: probability {chosen:.1%}, confidence {answer.confidence:.2f}{score}\n"
    width = min(40, max(map(len, names.values())))
    for option, probability in answer.probabilities.items():
        yield f"  {names[option]:<{width}.{width}}  {probability:6.1%}  {'█' * round(probability * _BAR):░<{_BAR}}"


def _fit(model: str, questions: Questions, examples: Path, encoding: str, options: dict[str, Any]) -> Calibration:
    if not options.get("calibration") or not (out := Path(options["calibration"])).parent.is_dir():
        raise ArgumentError("--fit needs --calibration FILE to write, in a folder that exists.")
    if out.exists():
        Calibration.load(out)  # nothing else is replaced
    states, labels = read_examples(examples, parse_questions(questions), encoding)
    llm = LLM(model, **subset(LoadOptions, options), spec_type="none")
    note(f"Deciding on {len(states):,} examples.")
    settings = subset(DecisionOptions, options | {"calibration": None})
    (fitted := llm.calibrate(states, questions, labels, **settings)).save(out)
    note(f"Wrote {out}.")
    return fitted


@click.command(cls=DecideCommand)
@model_argument
@click.option("--state", help="What to decide on: a text, a file's name, or - for standard input.")
@click.option(
    "-f", "--state-file", "state_files", type=PATH, multiple=True, help="The same, if it must be a file; repeatable."
)
@encoding_flag
@question_flags
@click.option("--request", type=PATH, help="A JSON file with the body of a System One request.")
@click.option("--demo", metavar="[NAME]", help=f"One of {', '.join(DEMOS)}.")
@click.option("--fit", type=PATH, help="Labelled examples, from which to write --calibration.")
@json_flag
@with_options(LoadParams, only=["quant", "lora", "device", "threads", "ctx_size", "kv_type", "cache_dir", "cache_disk"])
@with_options(DecisionParams)
def decide(
    model: str,
    state: str | None,
    state_files: Sequence[Path],
    encoding: str,
    request: Path | None,
    demo: str | None,
    fit: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Answer typed questions about a text, with probabilities.

    Example: forerun decide HuggingFaceTB/SmolLM2-1.7B-Instruct --quant q8_0 --demo
    """
    flagged = flagged_questions()
    if bool(flagged) + (request is not None) + (demo is not None) != 1:
        raise ArgumentError("Give the questions in one way: with --question, --request FILE or --demo.")
    if demo is not None and demo not in DEMOS:
        raise ArgumentError(f"--demo must be one of {', '.join(DEMOS)}, not {demo!r:.40}.")
    has_own_state = state is not None or bool(state_files)
    if fit and has_own_state:
        raise ArgumentError("--fit takes its states from the examples. Drop --state and --state-file.")
    asked = DEMOS[demo] if demo else {"questions": flagged}
    if request:
        # --encoding is for the states. Questions that come apart from them are JSON, and so Unicode.
        asked = parse_request(read_file(request, None if has_own_state or fit else encoding), str(request))
    options = {
        **subset(DecisionOptions, asked),
        **{name: given for name, given in options.items() if given is not None},
    }
    DecisionParams.among(options)  # before any download
    questions = parse_questions(asked.get("questions"))
    if fit:
        print(json.dumps(_fit(model, asked["questions"], fit, encoding, options).temperatures))
        return
    text = state_text(_state(state, state_files, asked, request != STANDARD_INPUT, encoding))
    settings = subset(DecisionOptions, options | {"calibration": calibration_of(options.get("calibration"))})
    decision = LLM(model, **subset(LoadOptions, options), spec_type="none").decide(text, asked["questions"], **settings)
    if decision.truncated:
        note("warning: The end of the state did not fit, and was left out.")
    for name, answer in decision.answers.items():
        if answer.label_mass is not None and answer.label_mass < _LOW_MASS:
            note(f"warning: For {name}, the model put only {answer.label_mass:.0%} on any option. Trust it little.")
    if as_json:
        print(json.dumps(decision.to_dict()))
    else:
        blocks = ("\n".join(_lines(each, decision.answers[each.id])) for each in questions)
        if demo:
            print(text, end="\n\n")
        print(*map(printable, blocks), sep="\n\n")
