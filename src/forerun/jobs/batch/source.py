"""The input of a batch, and the flags that say how to read it."""

import functools
from dataclasses import dataclass
from pathlib import Path

from forerun.errors import ArgumentError
from forerun.files import identity_of
from forerun.jobs.batch.lines import filled_lines
from forerun.jobs.batch.tables.csv_file import read_csv
from forerun.jobs.batch.tables.table import Table
from forerun.jobs.batch.template import Template

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
OTHER_SPREADSHEETS = (".xls", ".xlsm", ".xlsb", ".ods", ".numbers")


@dataclass
class Source:
    path: Path
    encoding: str = "utf-8"
    sheet: str | None = None
    id_column: str | None = None
    state_column: str | None = None
    prompt: Template | None = None

    def __post_init__(self) -> None:
        if self.path == Path("-") or (self.path.exists() and not self.path.is_file()):
            raise ArgumentError(f"{self.path} is not a plain file. A batch reads its input twice, so save it to one.")
        if self.path.suffix.lower() in OTHER_SPREADSHEETS:
            raise ArgumentError(f"Forerun cannot read {self.path.suffix} files. Save {self.path} as .xlsx or as CSV.")
        if self.sheet is not None and not self.is_workbook:
            raise ArgumentError(f"--sheet is for .xlsx files, and {self.path} is none. Leave it out.")
        if self.state_column and self.placeholders:
            raise ArgumentError("--state-column and the {columns} of --prompt both choose columns. Drop one of them.")
        self._first_identity = self._identity()

    @property
    def placeholders(self) -> list[str]:
        return self.prompt.columns if self.prompt else []

    @property
    def shown_columns(self) -> list[str]:
        """Those that the command chooses for the model, if it does."""
        return [self.state_column] if self.state_column else self.placeholders

    @property
    def is_workbook(self) -> bool:
        return self.path.suffix.lower() == ".xlsx"

    @functools.cached_property
    def is_json(self) -> bool:
        return not self.is_workbook and filled_lines(self.path, self.encoding)[1]

    @functools.cached_property
    def table(self) -> Table:
        named = [self.id_column, *self.shown_columns] if self.id_column else self.shown_columns
        if not self.is_workbook:
            return read_csv(self.path, named, self.encoding)
        from forerun.jobs.batch.tables.xlsx_reader import read_xlsx  # openpyxl is slow to import

        return read_xlsx(self.path, named, self.sheet)

    def check_unchanged(self) -> None:
        if self._identity() != self._first_identity:
            raise ArgumentError(
                f"{self.path} was replaced, changed or removed while the batch ran, so it stopped. "
                "If the lines that are answered are still the same, the same command goes on."
            )

    def _identity(self) -> object:
        try:
            return identity_of(self.path)
        except OSError:
            return None
