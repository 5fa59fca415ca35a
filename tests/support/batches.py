"""Files for `forerun batch`, and what it makes of them."""

import json
import time
from dataclasses import astuple

from forerun import Calibration
from forerun.jobs.batch.lines import read_requests
from forerun.jobs.batch.run import BatchJob, answering_here
from forerun.jobs.batch.settings import BatchParams
from forerun.jobs.batch.source import Source
from forerun.options import CallOptions
from forerun.options.fields import subset
from forerun.options.params import DecisionParams, ModelParams
from forerun.service.catalog import Entry


def batch(
    model,
    source,
    out,
    answering=None,
    on_progress=lambda *_: None,
    retry_failed=False,
    temperatures=(),
    reading=(),
    **options,
):
    """(results, failed ones, those of an earlier run)"""
    options = {"threads": 1} | options
    calibration = Calibration(dict(temperatures))
    sampling = subset(CallOptions, options)
    params = BatchParams(
        ModelParams.among(options), sampling, DecisionParams.among(options), calibration, dict(reading)
    )
    entries = [Entry.of(str(model), params.loading)]
    job = BatchJob(entries, params, Source(source), lambda: read_requests(source, sampling, {}, False), retry_failed)
    return astuple(job.run(out, answering or answering_here(entries, params), on_progress))[:3]


def write_lines(path, lines):
    path.write_text("".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines))
    return path


def prompts(count, max_tokens=12):
    settings = {"max_tokens": max_tokens, "temperature": 1, "ignore_eos": True}
    return [{"id": f"p{n}", "prompt": f"Count from {n}", "seed": n, **settings} for n in range(count)]


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def texts(path):
    return [(r["custom_id"], r["response"]["body"]["choices"][0]["message"]["content"]) for r in records(path)]


def wait_for_records(path, count, process):
    while not path.exists() or path.read_bytes().count(b"\n") < count:
        assert process.poll() is None, "it ended too soon"
        time.sleep(0.01)
