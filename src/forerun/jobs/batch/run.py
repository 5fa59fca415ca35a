"""Answers the requests that a results file still lacks, and on demand those that failed."""

import contextlib
import functools
import itertools
import json
import tempfile
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from forerun.backends.ops import Progress
from forerun.errors import ArgumentError, ForerunWarning
from forerun.jobs.batch.answerer import Answerer
from forerun.jobs.batch.items import Answering, Item
from forerun.jobs.batch.records import Record
from forerun.jobs.batch.results import Results, open_results
from forerun.jobs.batch.settings import BatchParams, Settings, describe_difference, only_lifts_limits, settings_of
from forerun.jobs.batch.source import Source
from forerun.service.catalog import Entry


@dataclass
class Totals:
    requests: int = 0
    failed: int = 0
    earlier: int = 0  # answered before this run
    first_error: str | None = None

    def count(self, record: Record) -> None:
        self.requests += 1
        if record.error:
            self.failed += 1
            self.first_error = self.first_error or record.error


@dataclass
class _Resumption:
    records: int = 0  # in the file
    retried: set[int] = field(default_factory=set)  # their places
    has_other_settings: bool = False


@contextlib.contextmanager
def answering_here(entries: Sequence[Entry], params: BatchParams) -> Iterator[Answering]:
    with contextlib.closing(Answerer(entries, params)) as answerer:
        yield answerer.answers


@dataclass
class BatchJob:
    entries: Sequence[Entry]
    params: BatchParams
    source: Source
    read: Callable[[], Iterator[Item]]
    retry_failed: bool = False

    def run(self, out: Path, answering: AbstractContextManager[Answering], on_progress: Progress) -> Totals:
        """No model is loaded before both files have been checked, nor if nothing is left to do."""
        total = sum(1 for _ in self.read())
        with open_results(out) as results:
            totals = Totals()
            plan = self._plan(results, totals)
            self.source.check_unchanged()
            results.drop_torn_record()
            to_do = total - totals.earlier
            if not to_do and not plan.has_other_settings:
                return totals

            def answered(answers: Answering, settings: Settings) -> Generator[Record, None, None]:
                places = enumerate(self.read())
                items = (item for place, item in places if place >= plan.records or place in plan.retried)
                finished = itertools.count(1)
                with contextlib.closing(answers(items, lambda: on_progress(next(finished), to_do))) as outcomes:
                    for outcome in outcomes:
                        self.source.check_unchanged()
                        record = Record.of(outcome, self._name, settings)
                        totals.count(record)
                        yield record
                self.source.check_unchanged()

            settings = self._settings
            with answering as answers, contextlib.closing(answered(answers, settings)) as records:
                if plan.retried or plan.has_other_settings:
                    self._retry(results, plan, records)
                for record in records:
                    results.add(record)
        return totals

    @functools.cached_property
    def _name(self) -> str:
        return ", ".join(entry.name for entry in self.entries)

    @functools.cached_property
    def _settings(self) -> Settings:
        return settings_of(self.entries, self.params)

    def _plan(self, results: Results, totals: Totals) -> _Resumption:
        """Checks every record, and counts those that stay."""
        plan = _Resumption()
        items = self.read()
        unchecked = 0
        for place, record in enumerate(results.records()):
            plan.records += 1
            item = next(items, None)
            if item and self.retry_failed and record.error:
                if not record.is_about(item):
                    _check_request(record, item, results.path)
                plan.retried.add(place)
                continue
            is_stale = self._check_settings(record, results.path)
            _check_request(record, item, results.path)
            plan.has_other_settings |= is_stale
            if is_stale and record.reached_limit:
                plan.retried.add(place)
                continue
            totals.count(record)
            totals.earlier += 1
            unchecked += record.settings is None
        if unchecked and (plan.retried or next(items, None)):
            warnings.warn(
                f"{unchecked:,} results in {results.path} are of an earlier Forerun, which stored only the model's "
                "name. They cannot show whether its weights and the flags for loading are still the same.",
                ForerunWarning,
                stacklevel=2,
            )
        return plan

    def _check_settings(self, record: Record, out: Path) -> bool:
        """Says whether it was made under lower limits, which is the only difference that may pass."""
        if record.settings is None:
            if record.model != self._name:
                raise ArgumentError(
                    f"{out} has results of {record.model:.100}, not of {self._name}. Name another file."
                )
            return False
        if record.settings == self._settings:
            return False
        lifts_limits = only_lifts_limits(record.settings, self._settings)
        if lifts_limits and self.retry_failed:
            return True
        offer = ", or add --retry-failed to answer again the lines that met the old limit" if lifts_limits else ""
        raise ArgumentError(
            f"{out} has results that were made in another way. What differs: "
            f"{describe_difference(record.settings, self._settings)}. Undo that, name another file, "
            f"or delete this one to start again{offer}."
        )

    def _retry(self, results: Results, plan: _Resumption, records: Iterator[Record]) -> None:
        """The new records wait in a file of their own, and take their places at its end or at a stop."""

        def merged(new_lines: Iterator[bytes]) -> Iterator[Record]:
            for place, record in enumerate(results.records()):
                if place not in plan.retried:
                    yield record if record.settings is None else record.under(self._settings)
                elif (line := next(new_lines, b"")).endswith(b"\n"):
                    yield Record(json.loads(line))
                else:
                    yield record

        with tempfile.TemporaryFile(dir=results.path.resolve().parent) as waiting:
            try:
                for _ in plan.retried:
                    waiting.write(next(records).encoded())
                    results.check_in_place()
            finally:
                waiting.seek(0)
                results.replace_all(merged(iter(waiting)))


def _check_request(record: Record, item: Item | None, out: Path) -> None:
    if item and record.answers(item):
        return
    difference = f"line {item.line} of the input, or a flag, has changed" if item else "the input is shorter"
    raise ArgumentError(
        f"{out} answers other requests: {difference}. Undo the change, name another file, "
        "or delete this one to start again. "
        "Add new lines at the end. A line that failed can be corrected in its place, with --retry-failed."
    )
