"""Help, suggestions and shell completion."""

import pytest
from click.shell_completion import BashComplete
from click.testing import CliRunner

from forerun.cli import completion
from forerun.cli.main import app

COMMANDS = app.list_commands(app.context_class(app))


def output(*arguments):
    return CliRunner().invoke(app, arguments, prog_name="forerun").output


def offered(*words):
    items = BashComplete(app, {}, "forerun", "").get_completions(list(words[:-1]), words[-1])
    return [item.value if item.type == "plain" else f"<{item.type}>" for item in items]


@pytest.mark.parametrize("name", ["run", "serve", "batch"])
def test_common_flags_come_first_and_tuning_only_on_request(name):
    short, whole = output(name, "--help"), output(name, "--help-all")
    assert short.index("--quant") < short.index("--temp") < short.index("Sampling:") < short.index("Loading:")
    assert "--spec-ngram" not in short
    assert whole.index("--temp") < whole.index("N-gram drafters:") < whole.index("--spec-ngram")


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_leaves_out_no_flag(name):
    text = output(name, "--help")
    if "--help-all" in text:
        text = output(name, "--help-all")
    for flag in app.get_command(app.context_class(app), name).params:
        assert flag.param_type_name == "argument" or any(spelling in text for spelling in flag.opts)
    assert f"  {name} " in output("--help")


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("srve", "serve"),
        ("ls", "list"),
        ("org/repo", "run org/repo"),
        ("run m --tmep 1", "--temp"),
        ("run m --n_ctx 9", "--ctx-size"),
        ("serve m --max-new-tokens=9", "--n-predict"),
        ("decide m --num-threads 2", "--threads"),
    ],
)
def test_a_near_miss_gets_a_suggestion(line, meant):
    assert f"'{meant}'" in output(*line.split()).partition("Did you mean")[2]


def test_the_shell_is_offered_commands_flags_values_and_models(monkeypatch):
    monkeypatch.setattr(completion, "_local_names", lambda: ["org/one", "poet"])
    assert offered("p") == ["pull", "ps", "packed", "perplexity"]
    assert offered("run", "m", "--top") == ["--top-k", "--top-p"]
    assert offered("run", "m", "--quant", "q4") == ["q4_k_m", "q4_0"]
    assert offered("run", "o") == offered("serve", "poet", "o") == offered("decide", "o") == ["org/one"]
    assert offered("run", "./") == offered("run", "m", "--lora", "") == ["<file>"]
    assert offered("nonsense", "x") == []
    assert "_FORERUN_COMPLETE=zsh_complete" in output("completion", "zsh")
