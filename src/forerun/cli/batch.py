"""forerun batch"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from forerun.cli.flags import PATH, RayCommand, encoding_flag, ray_flag, with_options
from forerun.cli.input import with_constraints_read
from forerun.cli.models import check_flags_for, params_of
from forerun.cli.output import note, progress
from forerun.cli.questions import read_questions
from forerun.decisions.calibration import calibration_of
from forerun.errors import ArgumentError
from forerun.options import CallOptions, DecisionOptions
from forerun.options.fields import subset
from forerun.options.params import CONSTRAINTS, CallParams, DecisionParams, ModelParams, PoolParams, SamplingParams
from forerun.replies.answer import answer_rule

_DEFAULTS = [*(SamplingParams.definitions().keys() - {"logprobs"}), *CONSTRAINTS]
_LOG_SECONDS = 30


@click.command(cls=RayCommand)
@click.argument("models", nargs=-1, required=True, metavar="MODEL...", help="With several, each line names its model.")
@click.argument("source", metavar="IN.jsonl", type=PATH, help="Requests or prompts, one on each line.")
@click.argument("out", metavar="OUT.jsonl", type=PATH, help="Results. If it exists, the batch goes on.")
@click.option("--questions", type=PATH, help="A JSON file of questions, to decide on each row of a CSV or JSONL file.")
@click.option("--id-column", help="Of those rows; by default custom_id or id.")
@click.option("--state-column", help="What to decide on; by default all other columns.")
@click.option("--raw", is_flag=True, help="Continue plain prompts, with no chat template.")
@click.option("--embed", is_flag=True, help="Embed each line of a plain text.")
@encoding_flag
@click.option("--retry-failed", is_flag=True, help="Answer again the lines that failed, as under a larger -c.")
@ray_flag
@with_options(PoolParams, only=["max_memory"])
@with_options(ModelParams)
@with_options(CallParams, only=_DEFAULTS)
@with_options(DecisionParams)
def batch(
    models: Sequence[str],
    source: Path,
    out: Path,
    questions: Path | None,
    id_column: str | None,
    state_column: str | None,
    raw: bool,
    embed: bool,
    encoding: str,
    retry_failed: bool,
    ray: str | None,
    **options: Any,
) -> None:
    """Answer a file of requests. After a stop, the same command goes on.

    Sampling flags apply to the lines that do not set their own.

    Example: forerun batch HuggingFaceTB/SmolLM2-360M-Instruct prompts.jsonl results.jsonl -n 100 --quant q8_0
    """
    from forerun.cluster.batch import answering_on_ray
    from forerun.jobs.batch.lines import read_requests
    from forerun.jobs.batch.rows import read_rows
    from forerun.jobs.batch.run import BatchJob, answering_here
    from forerun.jobs.batch.settings import BatchParams
    from forerun.service.catalog import Entry

    options = with_constraints_read(options)
    sampling = subset(CallOptions, {name: options[name] for name in _DEFAULTS})
    calibration = calibration_of(options.pop("calibration"))
    deciding = subset(DecisionOptions, options)
    answer_rule(CallParams.of(sampling))
    reading: dict[str, object] = {"raw": raw, "embed": embed, "id_column": id_column, "state_column": state_column}
    reading["rotations"] = deciding.get("rotations")  # even at its default, it overrules a file of questions
    check_flags_for(models, options, on_ray=bool(ray))
    loading, limits = ModelParams.among(options), PoolParams.among(options)
    params = BatchParams(loading, sampling, DecisionParams.of(deciding), calibration, reading, limits)
    if source.exists() and not source.is_file():
        raise ArgumentError(f"{source} is not a plain file. A batch reads its input twice, so save it to one first.")
    if out.suffix.lower() in (".csv", ".tsv", ".xlsx"):
        note(f"warning: {out} will hold JSON lines, whatever its name.")
    if questions and len(set(models)) > 1:
        raise ArgumentError("Rows cannot name a model. With --questions, give one.")
    if questions is None and (id_column or state_column):
        raise ArgumentError("--id-column and --state-column are for rows. Add --questions FILE.")
    if questions is None:
        read = functools.partial(read_requests, source, sampling, deciding, raw, encoding, embed)
    else:
        read = functools.partial(
            read_rows, source, read_questions(questions), deciding, id_column, state_column, encoding
        )
    entries = [Entry.of(model, params_of(model, options)) for model in dict.fromkeys(models)]
    answering = answering_on_ray(ray, entries[0], params) if ray else answering_here(entries, params)
    job = BatchJob(entries, params, source, read, retry_failed)
    with progress("Answering", _LOG_SECONDS) as report:
        totals = job.run(out, answering, report)

    results = "1 result" if totals.requests == 1 else f"{totals.requests:,} results"
    earlier = f", {totals.earlier:,} from an earlier run" if totals.earlier else ""
    failed = f" Failed: {totals.failed:,}, which --retry-failed tries again. The first:" if totals.failed else ""
    note(f"{out} has {results}{earlier}.{failed}")
    if totals.first_error:
        note(totals.first_error)
