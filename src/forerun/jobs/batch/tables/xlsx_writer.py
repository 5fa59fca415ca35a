"""Writes an Excel workbook in which text stays text."""

import contextlib
import copy
import math
import re
import warnings
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.utils import get_column_letter, range_boundaries
from openpyxl.worksheet.table import TableColumn

from forerun.errors import ArgumentError, ForerunWarning
from forerun.jobs.batch.tables.table import AnsweredRows, Table, Value, fitted
from forerun.jobs.batch.tables.xlsx_reader import MOST_ROWS

# Excel's own limits.
_MOST_COLUMNS = 16_384
_LONGEST_TEXT = 32_767
_MOST_DIGITS = 15

# What XML cannot hold is spelled _xHHHH_, and so is an underscore that would be taken for the start of that.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def _escaped(text: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def check_fits(table: Table) -> None:
    for count, row in enumerate(table.rows(), 1):
        if count > MOST_ROWS or len(row.cells) >= _MOST_COLUMNS:
            limit = f"{MOST_ROWS:,} rows and {_MOST_COLUMNS:,} columns"
        elif any(len(_escaped(cell)) > _LONGEST_TEXT for cell in row.verbatim):
            limit = f"{_LONGEST_TEXT:,} characters in a cell"
        else:
            continue
        raise ArgumentError(f"Line {row.line} of {table.path} passes Excel's limit of {limit}. Write to a .csv file.")


def _fill(cell: Any, value: Value) -> Any:
    is_inexact = isinstance(value, int) and abs(value) >= 10**_MOST_DIGITS
    if is_inexact or (isinstance(value, float) and not math.isfinite(value)):
        value = str(value)
    if not isinstance(value, str):
        cell.value = value
    elif value:
        text = _escaped(value)
        if len(text) > _LONGEST_TEXT:
            message = f"An answer is cut at {_LONGEST_TEXT:,} characters, Excel's limit. The records have all of it."
            warnings.warn(message, ForerunWarning, stacklevel=1)
        cell.value = text[:_LONGEST_TEXT]
        cell.data_type = "s"  # openpyxl takes "=1+1" for a formula, and "#N/A" for an error
        cell.quotePrefix = True  # so that it stays text when it is edited
    return cell


def _write_new(path: Path, table: Table, rows: AnsweredRows) -> None:
    book = openpyxl.Workbook(write_only=True)
    width = table.width()
    with contextlib.closing(book.create_sheet("Results")) as sheet:
        for row, added in rows:
            values = [*fitted(row.verbatim, width), *added]
            sheet.append([_fill(WriteOnlyCell(sheet), value) for value in values])
    book.save(path)


def _copy_look(model: Any, cell: Any) -> None:
    for style in ("font", "fill", "border", "alignment"):
        setattr(cell, style, copy.copy(getattr(model, style)))


def _widen_filters(sheet: Any, line: int, width: int, added: int) -> None:
    """Or sorting by the header's buttons would move the rows, and leave their answers where they were."""

    def widen(area: Any) -> bool:
        if area is None or not area.ref:
            return False
        left, top, right, bottom = range_boundaries(area.ref)  # one of whole columns has no top or bottom
        if (top or 1, right) != (line, width):
            return False
        area.ref = f"{get_column_letter(left or 1)}{line}:{get_column_letter(width + added)}{bottom or sheet.max_row}"
        return True

    widen(sheet.auto_filter)
    for excel_table in sheet.tables.values():
        if widen(excel_table):
            widen(excel_table.autoFilter)
            last_id = max(column.id for column in excel_table.tableColumns)
            for number in range(1, added + 1):
                name = sheet.cell(line, width + number).value
                excel_table.tableColumns.append(TableColumn(id=last_id + number, name=name))


def _write_copy(path: Path, table: Table, sheet_name: str, rows: AnsweredRows) -> None:
    book = openpyxl.load_workbook(table.path, rich_text=True)
    sheet = book[sheet_name]
    header = table.header
    merged_ends = [cells.max_col for cells in sheet.merged_cells.ranges if cells.max_row >= header.line]
    width = max([table.width(), *merged_ends])
    for row, added in rows:
        for column, value in enumerate(added, width + 1):
            if value is not None:
                _fill(sheet.cell(row.line, column), value)
        if row.line == header.line:
            for column in range(width + 1, width + len(added) + 1):
                _copy_look(sheet.cell(header.line, header.extent), sheet.cell(header.line, column))
            _widen_filters(sheet, header.line, width, len(added))
    book.save(path)


def write_xlsx(path: Path, table: Table, rows: AnsweredRows) -> None:
    """A table that came from a workbook goes into a copy of it, with its formulas, formats and other sheets."""
    if table.sheet is None:
        _write_new(path, table, rows)
    else:
        _write_copy(path, table, table.sheet, rows)
