"""forerun rm"""

import sys
from collections.abc import Sequence
from pathlib import Path

import click

from forerun.checkpoint import ollama
from forerun.checkpoint.hub_cache import plan_removal
from forerun.checkpoint.setups import find_setup, setups_file
from forerun.checkpoint.source import parse_name
from forerun.cli.output import note
from forerun.errors import ArgumentError
from forerun.system import format_bytes


def _in_the_cache(model: str) -> tuple[str, str | None]:
    if find_setup(model):
        raise ArgumentError(f"{model} is a set-up. Take it out of {setups_file()}, or name its source.")
    if model.startswith(ollama.PREFIX):
        raise ArgumentError(f"Forerun only reads Ollama's store. Run `ollama rm {model.removeprefix(ollama.PREFIX)}`.")
    if isinstance(found := parse_name(model), Path):
        raise ArgumentError(f"{model} is a file or folder of your own. Forerun removes only what it downloads.")
    return found


@click.command
@click.argument(
    "models", nargs=-1, required=True, metavar="MODEL...", help="org/repo:Q4_K_M, or org/repo for all of it."
)
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
def rm(models: Sequence[str], yes: bool) -> None:
    """Remove models from the Hugging Face cache, which other programs use too.

    Example: forerun rm HuggingFaceTB/SmolLM2-360M-Instruct
    """
    names = {model: _in_the_cache(model) for model in models}
    plans = {model: plan_removal(*name) for model, name in names.items()}
    for model, plan in plans.items():
        extent = "" if names[model][1] else ", with every file of it in the cache,"
        note(f"Removing {model}{extent} frees {format_bytes(plan.expected_freed_size)}.")
    if not yes:
        print("Remove? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise ArgumentError("Nothing was removed. Answer y, or pass --yes.")
    for plan in plans.values():
        plan.execute()
        # The library only logs what it may not delete.
        if left := next((path for path in (*plan.repos, *plan.blobs) if path.exists()), None):
            raise ArgumentError(f"Cannot remove {left}. Check who owns it.")
    note("Removed.")
