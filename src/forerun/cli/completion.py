"""forerun completion, and what the shell is offered for a model."""

import contextlib

import click
from click.shell_completion import CompletionItem, get_completion_class

from forerun.errors import ForerunError


def _local_names() -> list[str]:
    from forerun.checkpoint.hub_cache import cached_names
    from forerun.checkpoint.ollama import ollama_names
    from forerun.checkpoint.setups import read_setups

    with contextlib.suppress(ForerunError, OSError):  # the command itself will say what is wrong
        return [*(setup.name for setup in read_setups()), *cached_names(), *ollama_names()]
    return []


class _ModelName(click.types.StringParamType):
    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        """Bash cannot be offered both names and files, so files come once no name fits."""
        names = [CompletionItem(name) for name in _local_names() if name.startswith(incomplete)]
        return names or [CompletionItem(incomplete, type="file")]


def complete_models(command: click.Command) -> None:
    for parameter in command.params:
        if parameter.name in ("model", "models", "spec_draft_model"):
            parameter.type = _ModelName()


@click.command
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]), metavar="SHELL", help="bash, zsh or fish.")
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that makes Tab complete commands, flags and your models.

    Load it from ~/.bashrc with: eval "$(forerun completion bash)"

    Example: forerun completion fish > ~/.config/fish/completions/forerun.fish
    """
    script = get_completion_class(shell)
    assert script
    print(script(context.find_root().command, {}, "forerun", "_FORERUN_COMPLETE").source())
