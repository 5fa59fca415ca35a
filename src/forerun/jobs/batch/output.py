"""Where a batch's answers go: to a file of records, to a table, or to standard output.

A run always writes records, which a stop leaves whole. A table is made from them once every row has one.
"""

import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from forerun.errors import ArgumentError, ForerunWarning
from forerun.jobs.batch.reader import Reader
from forerun.jobs.batch.results import open_results
from forerun.jobs.batch.run import Totals
from forerun.jobs.batch.source import OTHER_SPREADSHEETS, TABLE_SUFFIXES
from forerun.jobs.batch.tables.columns import AddedColumns
from forerun.jobs.batch.tables.csv_file import csv_lines
from forerun.jobs.batch.tables.table import AnsweredRows, Table
from forerun.jobs.batch.tables.table_file import TableFile

STANDARD_OUTPUT = Path("-")


@dataclass
class Output:
    path: Path
    reader: Reader
    fields: Sequence[str] = ()  # of --json-schema
    force: bool = False
    escape: Callable[[str], str] = str  # for each line of standard output

    def fill(self, run: Callable[[Path], Totals]) -> Totals:
        """`run` completes the file of records that it is given."""
        if self.path == STANDARD_OUTPUT:
            return self._print(run)
        if self.path.exists() and self.path.samefile(self.reader.source.path):
            raise ArgumentError(f"{self.path} is the input, which a batch never changes. Name another file.")
        if self._suffix in TABLE_SUFFIXES:
            return self._save_table(run)
        if self._suffix in OTHER_SPREADSHEETS and not self.path.exists():
            raise ArgumentError(f"Forerun cannot write {self._suffix} files. Name a .xlsx, .csv or .jsonl file.")
        return run(self.path)

    @property
    def _suffix(self) -> str:
        return self.path.suffix.lower()

    def _print(self, run: Callable[[Path], Totals]) -> Totals:
        with tempfile.TemporaryDirectory(prefix="forerun-") as folder:
            records = Path(folder, "results.jsonl")
            totals = run(records)
            if self.reader.reads_table:
                table = self.reader.as_table()
                lines = csv_lines(table, self._rows(table, records), table.separator or ",", "\n")
                sys.stdout.writelines(map(self.escape, lines))
            else:
                with records.open(encoding="utf-8") as file:
                    sys.stdout.writelines(map(self.escape, file))
            sys.stdout.flush()
        return totals

    def _save_table(self, run: Callable[[Path], Totals]) -> Totals:
        file = TableFile(self.path, self.force)
        holds_records = file.holds_records()
        if not holds_records:
            file.check_replaceable()
        elif file.records.exists():
            raise ArgumentError(f"{self.path} and {file.records} both hold records. Move one of them away.")
        table = self.reader.as_table()
        write = self._workbook_writer(table) if self._suffix == ".xlsx" else self._csv_writer(table)

        totals = run(self.path if holds_records else file.records)
        if holds_records:  # only now is it certain that they are this batch's
            self.path.rename(file.records)
            warnings.warn(f"{self.path} held JSON lines. They are now in {file.records}.", ForerunWarning, stacklevel=1)

        def write_checked(partial: Path) -> None:
            write(partial, self._rows(table, file.records))
            self.reader.source.check_unchanged()

        file.replace(write_checked)
        return totals

    def _workbook_writer(self, table: Table) -> Callable[[Path, AnsweredRows], None]:
        from forerun.jobs.batch.tables.xlsx_writer import check_fits, write_xlsx  # openpyxl is slow to import

        if table.sheet is None:
            check_fits(table)
        return lambda path, rows: write_xlsx(path, table, rows)

    def _csv_writer(self, table: Table) -> Callable[[Path, AnsweredRows], None]:
        separator = table.separator or ","
        if self._suffix == ".tsv":
            separator = "\t"
        elif table.path.suffix.lower() == ".tsv":
            separator = ","

        def write(path: Path, rows: AnsweredRows) -> None:
            # Without the byte-order mark, Excel does not take it for UTF-8.
            with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
                file.writelines(csv_lines(table, rows, separator, "\r\n"))

        return write

    def _rows(self, table: Table, records: Path) -> AnsweredRows:
        with open_results(records) as results:
            columns = AddedColumns(results.records, self.fields)
            self.reader.source.check_unchanged()
            yield from columns.beside(table, (item.line for item in self.reader.read()))
        if columns.warned:
            message = f"Rows that were cut off: {columns.warned:,}. The column of warnings says why."
            warnings.warn(message, ForerunWarning, stacklevel=1)
