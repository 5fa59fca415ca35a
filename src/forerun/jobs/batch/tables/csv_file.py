"""Reads and writes CSV as spreadsheets do, with any usual separator."""

import contextlib
import csv
import functools
import io
import re
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from forerun.errors import ArgumentError
from forerun.jobs.batch.lines import checked_lines
from forerun.jobs.batch.tables.header import (
    MOST_TITLES,
    SAMPLE_ROWS,
    check_header,
    has_known_name,
    header_of,
    header_of_one_column,
    layout_of,
    refuse_rival_header,
)
from forerun.jobs.batch.tables.table import AnsweredRows, Row, Table, Value, fitted
from forerun.service.bodies import MAX_BODY_BYTES
from forerun.textfile import Line, read_lines

_MAX_ROW_LINES = 10_000
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"
_STATED_SEPARATOR = re.compile(r'"?sep=([^"\s]|\t)"?\r?\n?', re.IGNORECASE)  # as Excel reads it
_CARRIAGE_RETURN = re.compile(r"\r\n?")
_FORMULA = re.compile(r"\s*[=+\-@]")
_SIGNED_NUMBER = re.compile(r"\s*[+-][$€£]?[\d\s.,']*(\d[eE][+-]?\d+)?[%$€£]?")  # or a lone sign


def _lines(path: Path, encoding: str, skipped: int = 0) -> Generator[Line, None, None]:
    with contextlib.closing(read_lines(path, MAX_BODY_BYTES, encoding, keep_ends=True)) as lines:
        yield from islice(checked_lines(path, lines), skipped, None)


def _with_spaces(lines: Sequence[Line], cells: list[str], separator: str) -> list[str]:
    """Spaces that stand before quotes are no part of the cells."""
    spaced = next(csv.reader((line.text for line in lines), delimiter=separator), [])
    is_same = [cell.lstrip(" ") for cell in spaced] == [cell.lstrip(" ") for cell in cells]
    return spaced if is_same else cells


def _rows(lines: Iterable[Line], separator: str) -> Iterator[Row]:
    """A quote that is never closed spoils only its own line: the lines that it swallowed are read again."""
    source = iter(lines)
    again: deque[Line] = deque()
    taken: list[Line] = []
    width = 0

    def texts() -> Iterator[str]:
        size = 0
        while len(taken) < _MAX_ROW_LINES and size <= MAX_BODY_BYTES:
            line = again.popleft() if again else next(source, None)
            if line is None:
                return
            taken.append(line)
            size += len(line.text)
            yield line.text

    def split(line: Line) -> list[str]:
        return line.text.rstrip("\r\n").split(separator)

    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_BODY_BYTES))
    while True:
        taken.clear()
        try:
            cells = next(csv.reader(texts(), delimiter=separator, strict=True, skipinitialspace=True), [])
        except csv.Error:
            cells = None
        if not taken:
            return
        # Many programs write tabs with no quoting at all.
        is_bare = separator == "\t" and all(len(split(line)) == width for line in taken[: 1 if cells is None else 2])
        if cells is None or (is_bare and len(taken) > 1):
            again.extendleft(reversed(taken[1:]))
            fault = None if is_bare else 'A quote is not closed where its cell ends. Inside quotes, write "" for one.'
            row = Row(taken[0].number, split(taken[0]), fault)
        else:
            # The model sees the same text, whichever system saved the file.
            shown = [_CARRIAGE_RETURN.sub("\n", cell) for cell in cells]
            row = Row(taken[0].number, shown, as_written=_with_spaces(taken, cells, separator))
        if not row.is_blank and not row.fault:
            width = len(row.cells)
        yield row


def _separator_and_header(
    path: Path, rows_by: Callable[[str], Iterator[Row]], separators: str, named: Collection[str]
) -> tuple[str, Row]:
    def sample_of(separator: str) -> list[Row]:
        return list(islice((row for row in rows_by(separator) if not row.is_blank), SAMPLE_ROWS))

    tried = {separator: layout_of(sample_of(separator), named) for separator in separators}
    layouts = {separator: layout for separator, layout in tried.items() if layout}
    column = sample_of(_NO_SEPARATOR)
    if any(has_known_name(row, named) for row in column[:MOST_TITLES]):
        layouts = {separator: layout for separator, layout in layouts.items() if layout.has_known_name}

    def rank(separator: str) -> tuple[float, ...]:
        layout = layouts[separator]
        return not layout.has_known_name, -layout.fitting_share, len(layout.titles), -len(layout.header.cells)

    for separator in sorted(layouts, key=rank):
        layout = layouts[separator]
        width = len(layout.header.cells)
        if layout.has_known_name:
            return separator, layout.header
        if len(layout.below) > 1 and all(len(row.cells) == 1 for row in layout.below[:2]):  # a title with a comma
            continue
        refuse_rival_header(path, layout)
        if all(len(row.cells) == width for row in layout.titles):  # a spreadsheet pads its titles
            return separator, header_of(path, layout)
        if layout.fitting_share == 1 and layout.below:
            raise ArgumentError(
                f"The first row of {path} has fewer cells than later ones, which have {width}. If it is a title, "
                "remove it or pass --id-column. If it heads a single column, put the cells in quotes."
            )
    return _NO_SEPARATOR, header_of_one_column(path, column, named)


def read_csv(path: Path, named: Collection[str], encoding: str) -> Table:
    first = next((line for line in _lines(path, encoding) if line.text.strip()), Line(0, ""))
    stated = _STATED_SEPARATOR.fullmatch(first.text)

    def rows_by(separator: str) -> Iterator[Row]:
        return _rows(_lines(path, encoding, first.number if stated else 0), separator)

    separator, header = _separator_and_header(path, rows_by, stated[1] if stated else _SEPARATORS, named)
    check_header(path, header)
    rows = functools.partial(rows_by, separator)
    return Table(path, header, rows, None if separator == _NO_SEPARATOR else separator, bool(stated))


def _spelled(value: Value, separator: str) -> str:
    match value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case str():
            is_formula = _FORMULA.match(value) and not _SIGNED_NUMBER.fullmatch(value)
            return f"'{value}" if is_formula else value
        case _:
            # Spreadsheets save semicolons where the comma marks decimals. There, 0.973 would be read as 973.
            return str(value).replace(".", ",") if separator == ";" else str(value)


def _joined(cells: Iterable[Value], separator: str) -> str:
    line = io.StringIO()
    # Older Pythons quote a cell for a carriage return only if the line end has one.
    writer = csv.writer(line, delimiter=separator, lineterminator="\r\n")
    writer.writerow(_spelled(cell, separator) for cell in cells)
    return line.getvalue().removesuffix("\r\n")


def csv_lines(table: Table, rows: AnsweredRows, separator: str, line_end: str) -> Iterator[str]:
    if table.states_separator and separator == table.separator:
        yield f"sep={separator}{line_end}"
    width = table.width()
    for row, added in rows:
        cells = [*fitted(row.verbatim, width), *added] if row.cells else []
        yield _joined(cells, separator) + line_end
