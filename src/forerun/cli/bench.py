"""forerun bench"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from forerun.cli.flags import PATH, POSITIVE, encoding_flag, json_flag, model_argument, with_options
from forerun.cli.models import params_of
from forerun.cli.output import progress
from forerun.errors import ArgumentError
from forerun.jobs.bench import bench as compare
from forerun.jobs.plot import check_plot_path, plot
from forerun.jobs.prompts import BUILT_IN, Prompt, first_of_each_category, read_prompts
from forerun.loading.loader import load
from forerun.options import CallOptions
from forerun.options.fields import subset
from forerun.options.params import CACHE_OPTIONS, CallParams, ModelParams, SamplingParams

_COLUMNS = {
    "tokens_per_second": ("Tokens/s", "{:.1f}"),
    "speed_up": ("Speed-up", "{:.2f}x"),
    "drafted": ("Drafted", "{}"),
    "accepted": ("Accepted", "{}"),
    "tokens_per_step": ("Tokens/step", "{:.2f}"),
    "first_token_ms": ("First token", "{:.0f} ms"),
}


def _print(report: Mapping[str, Any]) -> None:
    width = max(len(row["spec_type"]) for row in report["types"])
    print(f"{'Type':<{width}}", *(title for title, _ in _COLUMNS.values()), "Same text", sep="  ")
    for row in report["types"]:
        cells = (form.format(row[key]).rjust(len(title)) for key, (title, form) in _COLUMNS.items())
        print(f"{row['spec_type']:<{width}}", *cells, "yes" if row["equals_plain"] else "NO", sep="  ")
    print(f"\nPrompts sent: {report['prompts']}")
    print("Rows in a pass", *(f"{rows:>5}" for rows in report["cost_curve"]))
    print("Relative cost ", *(f"{cost:>5.2f}" for cost in report["cost_curve"].values()))


@click.command
@model_argument
@click.option("-p", "--prompt", multiple=True, help="A prompt to send; repeatable.")
@click.option(
    "-f",
    "--prompts",
    "files",
    type=PATH,
    multiple=True,
    help='A prompt on each line: text, or {"prompt": "..."}; repeatable.',
)
@encoding_flag
@click.option("--count", type=POSITIVE, metavar="N", help="Send only this many prompts.")
@click.option("--plot", "plot_path", type=PATH, help="Also draw the results in this PNG, SVG or PDF file.")
@json_flag
@with_options(ModelParams, only=ModelParams.definitions().keys() - CACHE_OPTIONS)
@with_options(SamplingParams, only=SamplingParams.definitions().keys() - {"logprobs"})
def bench(
    model: str,
    prompt: Sequence[str],
    files: Sequence[Path],
    encoding: str,
    count: int | None,
    plot_path: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Compare speculation types with plain decoding on this machine.

    Each --spec-type is one contestant, and commas combine types into one.
    Replies have up to 128 tokens unless -n says otherwise.

    Example: forerun bench HuggingFaceTB/SmolLM2-360M-Instruct --quant q8_0 --spec-type auto --spec-type ngram-mod
    """
    CallParams.among(options)  # a bad flag should not wait for a download
    kinds = list(options.pop("spec_type") or ())
    if options.pop("spec_default"):
        kinds.append("ngram-mod")
    if options["use_mtp"]:
        kinds.append("draft-mtp")
        del options["use_mtp"]
    if plot_path:
        check_plot_path(plot_path)
    if not all(text.strip() for text in prompt):
        raise ArgumentError("A prompt (-p) is empty.")
    given = [Prompt(text) for text in prompt]
    for file in files:
        given += read_prompts(file, encoding)
    uncached = options | {"cache_ram": 0}  # or only the first type would read each prompt
    runtime = load(model, params_of(model, uncached))
    with progress("Comparing") as on_progress:
        report = compare(
            runtime, first_of_each_category(given or BUILT_IN, count), kinds, subset(CallOptions, options), on_progress
        )
    if as_json:
        print(json.dumps(report))
    else:
        _print(report)
    if plot_path:
        plot(report, plot_path)
