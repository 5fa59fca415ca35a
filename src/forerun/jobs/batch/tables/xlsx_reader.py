"""Reads one sheet of an Excel workbook as text."""

import contextlib
import datetime
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from forerun.errors import ArgumentError, ForerunError
from forerun.jobs.batch.tables.header import (
    SAMPLE_ROWS,
    check_header,
    header_of,
    header_of_one_column,
    layout_of,
    refuse_rival_header,
)
from forerun.jobs.batch.tables.table import Row, Table, fitted, name_like

MOST_ROWS = 1_048_576  # Excel's own limit
MOST_UNPACKED_BYTES = 128 << 20  # openpyxl holds a workbook in about ten times as much memory
_DIGIT_MASK = re.compile(r"0[0 -]*0")  # of postcodes and part numbers, such as 00000 or 000-0000


def _masked(number: int, mask: str) -> str:
    digits = list(str(number).zfill(mask.count("0")))
    from_the_right = [digits.pop() if mark == "0" else mark for mark in reversed(mask)]
    return "".join([*digits, *reversed(from_the_right)])


def _number_text(number: float, number_format: str) -> str:
    mask = re.sub(r'[\\"]', "", number_format)
    if isinstance(number, int) and number >= 0 and _DIGIT_MASK.fullmatch(mask):
        return _masked(number, mask)
    if re.search(r"[0#] ?%", number_format):
        return f"{number * 100:.15g}%"
    return str(number) if isinstance(number, int) else f"{number:.15g}"  # the digits that Excel keeps


def _text(cell: Any) -> str:
    match cell.value:
        case None:
            return ""
        case bool():
            return str(cell.value).upper()
        case int() | float():
            return _number_text(cell.value, cell.number_format or "")
        case datetime.datetime():
            return str(cell.value).removesuffix(" 00:00:00")
        case _:
            return unescape(str(cell.value))


def _filled_rows(values: Any, formulas: Any) -> Iterator[Row]:
    """openpyxl gives either the formulas of a sheet or their values, so it is read in both ways at once."""
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # some programs state a wrong size
    rows = islice(zip(values.rows, formulas.rows, strict=True), MOST_ROWS)
    for line, (computed, written) in enumerate(rows, 1):
        used = [place for place, cell in enumerate(written) if cell.value is not None]
        if not used:
            continue
        cells = [_text(cell) for cell in computed[: used[-1] + 1]]
        # A formula whose value is the empty text has another type.
        uncomputed = [place for place in used if computed[place].value is None and computed[place].data_type == "n"]
        for place in uncomputed:
            formula = written[place].value
            cells[place] = str(getattr(formula, "text", formula))  # an array formula is an object
        yield Row(line, cells, uncomputed=frozenset(uncomputed))


def _has_columns(sheet: Any, named: Collection[str]) -> bool:
    sample = islice(_filled_rows(sheet, sheet), SAMPLE_ROWS)
    return any(all(name_like(row.cells, name) for name in named) for row in sample)


def _sheet_name(path: Path, book: Any, wanted: str | None, named: Collection[str]) -> str:
    names = [sheet.title for sheet in book.worksheets]
    if wanted is not None:
        found = name_like(names, wanted)
        if found is None:
            raise ArgumentError(f"--sheet names {wanted!r:.60}, but the sheets of {path} are {', '.join(names):.300}.")
        return found
    visible = [name for name in names if book[name].sheet_state == "visible"]
    filled = [name for name in visible if _has_columns(book[name], ())]
    if not filled:
        raise ArgumentError(f"{path} is empty. Put a header in its first row, and the rows below it.")
    fitting = [name for name in filled if _has_columns(book[name], named)] or filled
    if len(fitting) > 1:
        raise ArgumentError(f"{path} has several sheets: {', '.join(fitting):.300}. Choose one with --sheet.")
    return str(fitting[0])


def _read_sheet(path: Path, wanted: str | None, named: Collection[str]) -> tuple[str, list[Row]]:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MOST_UNPACKED_BYTES:
            raise ArgumentError(f"{path} unpacks to over {MOST_UNPACKED_BYTES >> 20} MiB. Save the sheet as CSV.")
    with (
        warnings.catch_warnings(action="ignore", category=UserWarning),  # of parts that hold no cells
        contextlib.closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as values,
        contextlib.closing(openpyxl.load_workbook(path, read_only=True)) as formulas,
    ):
        name = _sheet_name(path, formulas, wanted, named)
        return name, list(_filled_rows(values[name], formulas[name]))


def _header_line(path: Path, filled: list[Row], named: Collection[str]) -> int:
    sample = list(islice((row for row in filled if not row.is_blank), SAMPLE_ROWS))
    used = {place for row in sample for place, cell in enumerate(row.cells) if cell.strip()}
    margin, end = min(used, default=0), max(used, default=0) + 1
    sample = [row._replace(cells=fitted(row.cells, end)[margin:]) for row in sample]
    layout = layout_of(sample, named)
    if layout is None:
        return header_of_one_column(path, sample, named).line
    refuse_rival_header(path, layout)
    return header_of(path, layout).line


def read_xlsx(path: Path, named: Collection[str], sheet: str | None) -> Table:
    try:
        sheet, filled = _read_sheet(path, sheet, named)
    except (ForerunError, MemoryError):
        raise
    except Exception as error:  # openpyxl's errors share no class
        if isinstance(error, OSError) and error.strerror:
            raise ArgumentError(f"Cannot read {path}: {error.strerror}.") from None
        raise ArgumentError(
            f"{path} is damaged, has a password, or is no Excel workbook ({error!s:.100}). "
            "Save it again as .xlsx, with no password."
        ) from None
    header_line = _header_line(path, filled, named)
    width = max(len(row.cells) for row in filled)
    by_line = {row.line: row for row in filled}

    def row_at(line: int) -> Row:
        row = by_line.get(line)
        return row._replace(cells=fitted(row.cells, width)) if row else Row(line, [])

    header = row_at(header_line)
    check_header(path, header)
    return Table(path, header, lambda: map(row_at, range(1, filled[-1].line + 1)), sheet=sheet)
