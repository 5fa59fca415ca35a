"""forerun train-head"""

import contextlib
import math
from pathlib import Path
from typing import Any

import click

from forerun.backends.devices import import_torch
from forerun.checkpoint.head_places import new_head_path
from forerun.cli.flags import PATH, POSITIVE, encoding_flag, force_flag, model_argument, with_options
from forerun.cli.models import params_of
from forerun.cli.output import note, progress
from forerun.errors import ArgumentError, ForerunError
from forerun.jobs.convert import check_output
from forerun.jobs.prompts import read_prompts
from forerun.models.opening import open_checkpoint
from forerun.options.params import LoadParams

_OPTIONS = ("quant", "device", "threads")
_CLEARLY_SLOWER = 0.98
_LOG_SECONDS = 30


@click.command
@model_argument
@click.argument(
    "out", metavar="[OUT.gguf]", type=PATH, required=False, help="By default, where runs of the model find it."
)
@click.option("-f", "--file", type=PATH, metavar="FILE", help="Prompts like yours, one to a line: as text, or JSONL.")
@encoding_flag
@click.option(
    "--kind", type=click.Choice(["eagle3", "mtp"]), default="eagle3", help="llama.cpp can use an eagle3 head too."
)
@click.option("--minutes", type=float, metavar="N", default=30, help="For writing texts and training.")
@click.option("--disk", type=POSITIVE, metavar="MIB", default=8192, help="The most that the texts take.")
@force_flag
@with_options(LoadParams, only=_OPTIONS)
def train_head(
    model: str,
    out: Path | None,
    file: Path | None,
    encoding: str | None,
    kind: str,
    minutes: float,
    disk: int,
    force: bool,
    **options: Any,
) -> None:
    """Train a draft head for a model, on text that the model writes itself.

    After an interruption, the same command goes on from OUT.gguf.work.

    Example: forerun train-head HuggingFaceTB/SmolLM2-135M-Instruct --quant q8_0 --minutes 30
    """
    if not 0 < minutes < math.inf:
        raise ArgumentError(f"--minutes must be a positive number, not {minutes:g}.")
    params = params_of(model, options)
    prompts = [prompt.text for prompt in read_prompts(file, encoding)] if file else []
    import_torch("train-head")
    if out is None:
        out = new_head_path(model, open_checkpoint(model).path, kind)
        with contextlib.suppress(OSError):  # check_output() says what is wrong
            out.parent.mkdir(parents=True, exist_ok=True)
    check_output(out, force)
    from forerun.jobs import train_head as job

    display = job.Display(lambda label: progress(label, _LOG_SECONDS), note)
    try:
        job.train_head(model, out, kind, prompts, 60 * minutes, disk << 20, params, display)
    except (KeyboardInterrupt, SystemExit):
        note("Interrupted. Run the same command to go on.")
        raise
    is_found = job.is_found(model, out, params)
    print("Runs of the model will find it." if is_found else f"Use it with: --draft-model {out}", flush=True)
    try:
        worth = job.measure_head(model, out, kind, params, display)
    except (KeyboardInterrupt, SystemExit, ForerunError):
        note(f"{out} is complete. Only its measurement did not finish.")
        raise
    print(f"First-token acceptance: {worth.acceptance:.1%}")
    print(f"Speed-up over plain decoding: {worth.speed_up:.2f}x with the head, {worth.speed_up_without:.2f}x without")
    if worth.speed_up < _CLEARLY_SLOWER * worth.speed_up_without:
        advice = f" To run without it, move {out} away." if is_found else ""
        print(f"The head does not pay on these prompts.{advice}")
