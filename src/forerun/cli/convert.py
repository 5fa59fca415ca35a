"""forerun convert"""

from pathlib import Path
from typing import Any

import click

from forerun.cli.flags import PATH, force_flag, model_argument, with_options
from forerun.cli.models import params_of
from forerun.cli.output import note, progress
from forerun.jobs.convert import convert as convert_model
from forerun.options.params import LoadParams
from forerun.system import format_bytes


@click.command
@model_argument
@click.argument("out", metavar="OUT.gguf", type=PATH, help="The file to write.")
@force_flag
@with_options(LoadParams, only=["quant", "lora"])
def convert(model: str, out: Path, force: bool, **options: Any) -> None:
    """Write a model as one GGUF file, which llama.cpp runs too.

    Example: forerun convert HuggingFaceTB/SmolLM2-360M-Instruct smollm2.gguf --quant q8_0
    """
    params = params_of(model, options)
    with progress("Converting") as report:
        convert_model(model, out, params.quant, lora=params.lora, overwrite=force, on_progress=report)
    note(f"Wrote {out} ({format_bytes(out.stat().st_size)}).")
