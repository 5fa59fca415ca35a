"""forerun perplexity"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from forerun.cli.flags import PATH, POSITIVE, encoding_flag, json_flag, model_argument, with_options
from forerun.cli.models import params_of
from forerun.cli.output import note, progress
from forerun.jobs.perplexity import measure_perplexity
from forerun.loading.loader import load
from forerun.options.params import CACHE_OPTIONS, LoadParams
from forerun.textfile import read_text


@click.command
@model_argument
@click.argument("file", type=PATH, help="The text to score.")
@click.option("-c", "--ctx-size", type=click.IntRange(min=4), metavar="N", default=512, help="Tokens in a chunk.")
@click.option("--chunks", type=POSITIVE, metavar="N", help="Stop after this many chunks.")
@encoding_flag
@json_flag
@with_options(LoadParams, only=LoadParams.definitions().keys() - {"ctx_size", *CACHE_OPTIONS})
def perplexity(
    model: str, file: Path, ctx_size: int, chunks: int | None, encoding: str, as_json: bool, **options: Any
) -> None:
    """Measure perplexity as llama-perplexity does.

    Example: forerun perplexity smollm2.gguf wiki.test.raw --chunks 8
    """
    text = read_text(file, encoding)
    runtime = load(model, params_of(model, options | {"ctx_size": ctx_size, "spec_type": "none"}))
    if runtime.kv_budget and runtime.kv_budget.capacity >= ctx_size - 1:
        note(f"warning: Chunks of {ctx_size} tokens fit the KV budget, so nothing is evicted. Raise -c.")
    with progress("Scoring") as report:
        result = measure_perplexity(runtime, text, chunks, report)
    if as_json:
        print(json.dumps(asdict(result)))
    else:
        print(
            f"Perplexity: {result.perplexity:.4f} +/- {result.standard_error:.4f} "
            f"({result.scored_tokens:,} tokens in {result.chunks} chunks of {ctx_size})"
        )
