"""Chooses, from the input and the flags, how a batch gets its requests."""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from forerun.errors import ArgumentError, ForerunWarning
from forerun.jobs.batch.items import Item
from forerun.jobs.batch.lines import read_requests
from forerun.jobs.batch.rows import decision_task, embedding_task, read_rows, reply_task
from forerun.jobs.batch.source import TABLE_SUFFIXES, Source
from forerun.jobs.batch.tables.lines_table import read_lines_as_table
from forerun.jobs.batch.tables.table import Table, name_like
from forerun.options.params import CONSTRAINTS


class Reader(NamedTuple):
    source: Source
    read: Callable[[], Iterator[Item]]
    reads_rows: bool  # of data, and not lines that are requests already

    @property
    def reads_table(self) -> bool:
        return self.reads_rows and not self.source.is_json

    def as_table(self) -> Table:
        return self.source.table if self.reads_table else read_lines_as_table(self.source.path, self.source.encoding)


def _with_prompt_column(source: Source) -> Source:
    source = replace(source, state_column="prompt")
    if name_like(source.table.names, "prompt") is None:
        raise ArgumentError(
            f"{source.path} has no column called prompt. Say what to ask of each row, with --question, "
            "--questions FILE, --prompt or --json-schema."
        )
    return source


def reader_of(
    source: Source,
    decision: Mapping[str, Any] | None,
    sampling: Mapping[str, Any],
    deciding: Mapping[str, Any],
    *,
    raw: bool,
    embed: bool,
) -> Reader:
    """`decision` is a request without its state. `sampling` and `deciding` hold the flags that were given."""
    is_table = source.path.suffix.lower() in TABLE_SUFFIXES and not source.is_json
    if not (is_table or decision or source.prompt or source.state_column):
        if source.id_column:
            raise ArgumentError("--id-column is for rows. Add --question, --questions FILE or --prompt.")
        read = functools.partial(read_requests, source.path, sampling, deciding, raw, source.encoding, embed)
        return Reader(source, read, reads_rows=False)

    is_constrained = any(map(sampling.get, CONSTRAINTS))
    if decision and embed:
        raise ArgumentError("A batch either answers questions or embeds. Drop --embed, or the questions.")
    if is_constrained and (decision or embed):
        message = "--json-schema, --regex and --grammar shape replies, and do nothing for questions or embeddings."
        warnings.warn(message, ForerunWarning, stacklevel=1)
    if decision:
        task = decision_task(decision, deciding)
    elif embed:
        task = embedding_task(bool(deciding.get("truncate")))
    else:
        task = reply_task(raw)
        if not (is_constrained or source.prompt or source.state_column):
            source = _with_prompt_column(source)
    return Reader(source, functools.partial(read_rows, source, task), reads_rows=True)
