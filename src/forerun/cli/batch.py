"""forerun batch"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from forerun.cli.flags import PATH, RayCommand, encoding_flag, ray_flag, with_options
from forerun.cli.input import with_constraints_read
from forerun.cli.models import check_flags_for, params_of
from forerun.cli.output import note, printable, progress
from forerun.cli.questions import QuestionCommand, flagged_questions, question_flags, read_questions
from forerun.decisions.calibration import calibration_of
from forerun.decisions.questions import parse_questions
from forerun.errors import ArgumentError
from forerun.options import CallOptions, DecisionOptions
from forerun.options.fields import subset
from forerun.options.params import CONSTRAINTS, CallParams, DecisionParams, ModelParams, PoolParams, SamplingParams
from forerun.replies.answer import answer_rule

if TYPE_CHECKING:
    from forerun.jobs.batch.run import Totals

_DEFAULTS = [*(SamplingParams.definitions().keys() - {"logprobs"}), *CONSTRAINTS]
_LOG_SECONDS = 30


class BatchCommand(RayCommand, QuestionCommand):
    """Has both --ray and --question, which each need a look at the arguments before Click parses them."""


def _decision_request(questions: Path | None) -> dict[str, Any] | None:
    flagged = flagged_questions()
    if flagged and questions:
        raise ArgumentError("Give the questions in one way: with --question, or with --questions FILE.")
    if flagged:
        parse_questions(flagged)
        return {"questions": flagged}
    return read_questions(questions) if questions else None


def _report(totals: "Totals", out: Path) -> None:
    is_kept = out != Path("-")
    results = "1 result" if totals.requests == 1 else f"{totals.requests:,} results"
    earlier = f", {totals.earlier:,} from an earlier run" if totals.earlier else ""
    retry = ", which --retry-failed tries again" if is_kept else ""
    failed = f" Failed: {totals.failed:,}{retry}. The first:" if totals.failed else ""
    note(f"{out if is_kept else 'The output'} has {results}{earlier}.{failed}")
    if totals.first_error:
        note(totals.first_error)


@click.command(cls=BatchCommand)
@click.argument("models", nargs=-1, required=True, metavar="MODEL...", help="With several, each line names its model.")
@click.argument("path", metavar="IN", type=PATH, help="A table (.csv, .tsv or .xlsx), or a request on each line.")
@click.argument("out", metavar="OUT", type=PATH, help="A table, a file of JSON lines, or - for standard output.")
@click.option("--prompt", help="What to ask of each row. {column} stands for that column's cell.")
@question_flags
@click.option("--questions", type=PATH, help="A JSON file of questions, in place of --question.")
@click.option("--state-column", help="The column that the model sees; by default all but the id.")
@click.option("--id-column", help="The column that names each row; by default custom_id or id.")
@click.option("--sheet", metavar="NAME", help="Of a workbook that has several.")
@click.option("--raw", is_flag=True, help="Continue plain prompts, with no chat template.")
@click.option("--embed", is_flag=True, help="Embed each row, or each line of a plain text.")
@click.option("--force", is_flag=True, help="Replace a table OUT that this batch did not write.")
@encoding_flag
@click.option("--retry-failed", is_flag=True, help="Answer again the lines that failed, as under a larger -c.")
@ray_flag
@with_options(PoolParams, only=["max_memory"])
@with_options(ModelParams)
@with_options(CallParams, only=_DEFAULTS)
@with_options(DecisionParams)
def batch(
    models: Sequence[str],
    path: Path,
    out: Path,
    prompt: str | None,
    questions: Path | None,
    state_column: str | None,
    id_column: str | None,
    sheet: str | None,
    force: bool,
    raw: bool,
    embed: bool,
    encoding: str,
    retry_failed: bool,
    ray: str | None,
    **options: Any,
) -> None:
    """Answer each row of a table, or a file of requests. After a stop, the same command goes on.

    Sampling flags apply to the lines that do not set their own.

    Example: forerun batch HuggingFaceTB/SmolLM2-360M-Instruct in.csv out.csv --question "Is the writer angry?"
    """
    from forerun.cluster.batch import answering_on_ray
    from forerun.jobs.batch.output import Output
    from forerun.jobs.batch.reader import reader_of
    from forerun.jobs.batch.run import BatchJob, answering_here
    from forerun.jobs.batch.settings import BatchParams
    from forerun.jobs.batch.source import Source
    from forerun.jobs.batch.tables.columns import fields_of
    from forerun.jobs.batch.template import Template
    from forerun.service.catalog import Entry

    options = with_constraints_read(options)
    sampling = subset(CallOptions, {name: options[name] for name in _DEFAULTS})
    calibration = calibration_of(options.pop("calibration"))
    deciding = subset(DecisionOptions, options)
    call = CallParams.of(sampling)
    answer_rule(call)
    reading: dict[str, object] = {"raw": raw, "embed": embed, "id_column": id_column, "state_column": state_column}
    reading["prompt"] = prompt
    reading["rotations"] = deciding.get("rotations")  # even at its default, it overrules a file of questions
    check_flags_for(models, options, on_ray=bool(ray))
    loading, limits = ModelParams.among(options), PoolParams.among(options)
    params = BatchParams(loading, sampling, DecisionParams.of(deciding), calibration, reading, limits)

    source = Source(path, encoding, sheet, id_column, state_column, None if prompt is None else Template(prompt))
    reader = reader_of(source, _decision_request(questions), sampling, deciding, raw=raw, embed=embed)
    if reader.reads_rows and len(set(models)) > 1:
        raise ArgumentError("Rows cannot name a model. Give one.")
    entries = [Entry.of(model, params_of(model, options)) for model in dict.fromkeys(models)]
    answering = answering_on_ray(ray, entries[0], params) if ray else answering_here(entries, params)
    job = BatchJob(entries, params, reader.source, reader.read, retry_failed)

    def run(records: Path) -> "Totals":
        with progress("Answering", _LOG_SECONDS) as report:
            return job.run(records, answering, report)

    fields = fields_of(call.json_schema.plain) if call.json_schema else []
    escape = printable if sys.stdout.isatty() else str
    _report(Output(out, reader, fields, force, escape).fill(run), out)
