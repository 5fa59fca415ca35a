"""forerun pull"""

from collections.abc import Sequence

import click

from forerun.checkpoint import ollama
from forerun.cli.models import params_of
from forerun.cli.output import note
from forerun.errors import ArgumentError
from forerun.loading import library


@click.command
@click.argument("models", nargs=-1, required=True, metavar="MODEL...", help="org/repo, org/repo:Q4_K_M or a set-up.")
def pull(models: Sequence[str]) -> None:
    """Download models into the Hugging Face cache, with the draft model and adapter of a set-up.

    Example: forerun pull HuggingFaceTB/SmolLM2-360M-Instruct
    """
    for model in models:
        if model.startswith(ollama.PREFIX):
            raise ArgumentError(
                f"Forerun only reads Ollama's store. Run `ollama pull {model.removeprefix(ollama.PREFIX)}`."
            )
    for model in models:
        note(f"{model} is in {library.pull(model, params_of(model, {}))}.")
