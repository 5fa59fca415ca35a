import json

import pytest
from click.testing import CliRunner

from forerun import LLM, ArgumentError, Calibration, Choice, Noul, Score
from forerun.cli.demos import DEMOS
from forerun.cli.main import app
from forerun.cli.questions import parse_request
from support.clef import QUESTIONS, STATE
from support.commands import forerun


@pytest.fixture(scope="module")
def decide(clef):
    def run(*arguments, stdin=""):
        done = CliRunner().invoke(app, ["decide", str(clef), *map(str, arguments)], stdin, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout) if "--json" in arguments else done.stdout

    return run


@pytest.fixture(scope="module")
def python(clef):
    return LLM(clef)


def test_a_question_cannot_command_the_terminal(decide):
    assert r"Angry\x1b[2J?" in decide("--state", "Hi", "--question", "Angry\x1b[2J?")


def test_each_question_owns_the_flags_after_it(decide, python):
    flags = "--question Who? --option b=x=y --option=a --json --question=Angry? --question When? --option x>=5 "
    flags += "--type score --option hi=now --question Sure? --type noul --option yes=Quite --state --question"
    asked = [
        Choice("Who?", {"a": None, "b": "x=y"}),
        Noul("Angry?"),
        Score("When?", ["x>=5", "now"]),
        Noul("Sure?", {"true": "Quite"}),
    ]
    assert decide(*flags.split()) == python.decide("--question", {f"q{i}": q for i, q in enumerate(asked, 1)}).to_dict()


def test_the_state_is_a_text_a_file_standard_input_or_empty(decide, python, tmp_path):
    (path := tmp_path / "state.txt").write_text("a\nb", "utf-8-sig", newline="\r\n")
    ask, expected = ("--question", "Is it?", "--json"), python.decide("a\nb", {"q1": Noul("Is it?")}).to_dict()
    for flags in (["--state", "a\nb"], ["--state", path]):
        assert decide(*ask, *flags, stdin="other") == expected
    assert decide(*ask, "-f", path) == expected
    assert decide(*ask, "-f", path, stdin="c") == decide(*ask, "--state", "a\nb\n\nc")
    assert decide(*ask, stdin="a\nb") == decide(*ask, "--state", "-", stdin="a\nb") == expected
    assert decide(*ask) == python.decide("", {"q1": Noul("Is it?")}).to_dict()


def test_a_request_file_is_the_body_of_the_route(decide, python, tmp_path):
    body = json.dumps(
        {"model": "any", "state": [STATE * 99], "questions": QUESTIONS, "truncate": True, "max_length": 1200}
    )
    (path := tmp_path / "request.json").write_text(body, "utf-16")
    expected = python.decide([STATE * 99], QUESTIONS, truncate=True, max_length=1200).to_dict()
    assert decide("--request", path, "--json") == decide("--request", "-", "--json", stdin=body) == expected


def test_a_request_file_may_hold_only_the_questions(decide, python):
    answered = decide("--request", "-", "--state", STATE, "--json", stdin=json.dumps(QUESTIONS))
    assert answered == python.decide(STATE, QUESTIONS).to_dict()


@pytest.mark.parametrize(
    ("fields", "bare"),
    [
        ({"a": {"type": "noul"}, "b": "Is it?"}, True),
        ({"a": {"type": "box"}}, True),
        ({"state": {"type": "noul"}, "questions": {"type": "noul"}}, True),
        ({"state": {"text": "Hi"}, "question": {"a": {"type": "noul"}}}, False),
        ({"state": {"type": "email"}}, False),
        ({"state": {"type": "noul"}, "questions": {"type": {"type": "noul"}}}, False),
        ({"truncate": True}, False),
    ],
)
def test_bare_questions_are_told_from_a_request_even_with_a_mistake_in_them(fields, bare):
    assert parse_request(json.dumps(fields), "file") == ({"questions": fields} if bare else fields)


def test_demos_print_a_bar_for_each_option(decide, python, clef):
    for name, demo in DEMOS.items():
        printed = decide("--demo", name)
        for answer in python.decide(**demo).answers.values():
            assert (
                f"probability {answer.probabilities[answer.choice]:.1%}, confidence {answer.confidence:.2f}" in printed
            )
            assert all(f"{p:.1%}  {'█' * round(30 * p)}" in printed for p in answer.probabilities.values())
    assert decide("--demo") == decide("--demo", "-t", 1) == decide("--demo", "vector-store")
    assert forerun("decide", "-t", 1, "--demo", clef.name, cwd=clef.parent)[:2] == (0, decide("--demo"))


@pytest.mark.filterwarnings("ignore:The temperature")
def test_a_calibration_is_fitted_and_used(decide, python, tmp_path):
    lines = [json.dumps({"state": state, "label": label}) for state, label in [("a", "x"), ("b", "y"), ("c", "x")]]
    (examples := tmp_path / "examples.jsonl").write_text("\r\n\r\n".join(lines), "utf-8-sig")
    flags = ["--question", "Which?", "--option", "x", "--option", "y", "--calibration", out := tmp_path / "c.json"]
    decide(*flags, "--fit", examples)
    asked = {"q1": Choice("Which?", ["x", "y"])}
    assert Calibration.load(out) == python.calibrate(list("abc"), asked, list("xyx"))
    assert decide(*flags, "--json") == python.decide("", asked, calibration=out).to_dict()
    with pytest.raises(ArgumentError, match="not a calibration"):
        decide(*flags[:-1], examples, "--fit", examples)
    examples.write_text(lines[0] + '\n\n{"state": "a", "label": "z"}')
    with pytest.raises(ArgumentError, match="line 3: label must be an option"):
        decide(*flags, "--fit", examples)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("", "one way"),
        ("--demo --question Is?", "one way"),
        ("--demo nothing", "--demo must be one of"),
        ("--option a --question Is?", "--option belongs to"),
        ("--question Is? --type choice", "needs --option"),
        ("--question Is? --type box", "questions.q1.type"),
        ("--question Is? --option a --option a=b", "one id"),
        ("--question Is? --type noul --option maybe", "questions.q1.criteria"),
        ("--question Is? --type noul --option yes=a --option true=b", "one id"),
        ("--question Is? -f missing.txt", "Cannot read missing.txt"),
        ("--question Is? --fit examples.jsonl", "--calibration"),
    ],
)
def test_mistakes_are_named(decide, flags, complaint):
    with pytest.raises(ArgumentError, match=complaint):
        decide(*flags.split())


def test_a_state_that_is_too_long_exits_with_2(clef):
    status, out, errors = forerun("decide", clef, "--question", "Is it?", "-c", 600, stdin=STATE.encode() * 99)
    assert (status, out) == (2, "")
    assert "state has" in errors
    assert "--truncate" in errors
