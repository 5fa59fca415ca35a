"""forerun train-head"""

import math
from pathlib import Path
from typing import Any

import click

from forerun.backends.devices import import_torch
from forerun.cli.flags import PATH, POSITIVE, force_flag, model_argument, with_options
from forerun.cli.models import params_of
from forerun.cli.output import note, progress
from forerun.errors import ArgumentError, ForerunError
from forerun.jobs.convert import check_output
from forerun.options.params import LoadParams

_OPTIONS = ("quant", "device", "threads")
_LOG_SECONDS = 30


@click.command
@model_argument
@click.argument("out", metavar="OUT.gguf", type=PATH, help="The file to write.")
@click.option(
    "--kind", type=click.Choice(["eagle3", "mtp"]), default="eagle3", help="llama.cpp can use an eagle3 head too."
)
@click.option("--minutes", type=float, metavar="N", default=30, help="For writing texts and training.")
@click.option("--disk", type=POSITIVE, metavar="MIB", default=8192, help="The most that the texts take.")
@force_flag
@with_options(LoadParams, only=_OPTIONS)
def train_head(model: str, out: Path, kind: str, minutes: float, disk: int, force: bool, **options: Any) -> None:
    """Train a draft head for a model, on text that the model writes itself.

    After an interruption, the same command goes on from OUT.gguf.work.

    Example: forerun train-head HuggingFaceTB/SmolLM2-135M-Instruct head.gguf --quant q8_0 --minutes 30
    """
    if not 0 < minutes < math.inf:
        raise ArgumentError(f"--minutes must be a positive number, not {minutes:g}.")
    params = params_of(model, options)
    check_output(out, force)
    import_torch("train-head")
    from forerun.jobs import train_head as job

    display = job.Display(lambda label: progress(label, _LOG_SECONDS), note)
    try:
        job.train_head(model, out, kind, 60 * minutes, disk << 20, params, display)
    except (KeyboardInterrupt, SystemExit):
        note("Interrupted. Run the same command to go on.")
        raise
    print(f"Use it with: --draft-model {out}", flush=True)
    try:
        worth = job.measure_head(model, out, kind, params, display)
    except (KeyboardInterrupt, SystemExit, ForerunError):
        note(f"{out} is complete. Only its measurement did not finish.")
        raise
    print(f"First-token acceptance: {worth.acceptance:.1%}")
    print(f"Speed-up over plain decoding: {worth.speed_up:.2f}x with the head, {worth.speed_up_without:.2f}x without")
