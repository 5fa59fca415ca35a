"""forerun list"""

import json
from dataclasses import asdict

import click

from forerun.checkpoint.setups import setups_file
from forerun.cli.flags import json_flag
from forerun.cli.output import note, print_table
from forerun.loading.library import Card, local_models
from forerun.system import format_bytes


def _row(name: str, card: Card | None) -> tuple[str, ...]:
    if card is None:
        return name, "", "", "", "not pulled, or not a model"
    return name, card.kind, card.family, card.weight_type, format_bytes(card.nbytes)


@click.command("list")
@json_flag
def list_models(as_json: bool) -> None:
    """List your set-ups, and the models in the Hugging Face cache and in Ollama's store that Forerun runs.

    Example: forerun list
    """
    models = local_models()
    if as_json:
        print(
            json.dumps({"models": [{"name": name, **(asdict(card) if card else {})} for name, card in models.items()]})
        )
    elif models:
        print_table(("NAME", "KIND", "FAMILY", "TYPE", "SIZE"), *(_row(*model) for model in models.items()))
    else:
        note(f"There are no models yet. Get one with `forerun pull org/repo`, or name your files in {setups_file()}.")
