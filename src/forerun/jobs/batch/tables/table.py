"""A table, whatever file it came from."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

Value: TypeAlias = str | int | float | bool | None  # of a cell that a batch adds


class Row(NamedTuple):
    line: int
    cells: list[str]
    fault: str | None = None
    uncomputed: frozenset[int] = frozenset()  # the places of formulas that were saved without their values
    as_written: list[str] | None = None  # with their own line ends, and the spaces that followed their separators

    @property
    def verbatim(self) -> list[str]:
        return self.as_written or self.cells

    @property
    def is_blank(self) -> bool:
        return not any(map(str.strip, self.cells))

    @property
    def extent(self) -> int:
        """Up to its last cell that holds anything."""
        return max((place for place, cell in enumerate(self.cells, 1) if cell.strip()), default=0)


AnsweredRows: TypeAlias = Iterable[tuple[Row, list[Value]]]  # every row of a table, with the cells to add to it


@dataclass(frozen=True)
class Table:
    path: Path
    header: Row
    rows: Callable[[], Iterator[Row]]  # all that the file has, with its titles, its header and its blank rows
    separator: str | None = None
    states_separator: bool = False  # in a first line such as sep=;
    sheet: str | None = None

    @property
    def names(self) -> list[str]:
        return [name.strip() for name in self.header.cells]

    def data_rows(self) -> Iterator[Row]:
        """Each has the header's width, or a fault."""
        width = len(self.header.cells)
        fewest = min(2, sum(map(bool, self.names)))
        for row in self.rows():
            if row.line <= self.header.line or row.is_blank:
                continue
            if row.fault:
                yield row
            elif row.extent > width or len(row.cells) < fewest:
                counts = f"The header has {width} cells, and this row {len(row.cells)}."
                yield row._replace(fault=f"{counts} Quote cells that hold {self.separator!r} or a line break.")
            else:
                yield row._replace(cells=fitted(row.cells, width))

    def width(self) -> int:
        """Added columns start after it, so that they cover no cell even of a row that is too long."""
        longest = max((row.extent for row in self.rows()), default=0)
        return max(len(self.header.cells), longest)


def fitted(cells: list[str], width: int) -> list[str]:
    return cells[:width] + [""] * (width - len(cells))


def folded(name: str) -> str:
    """Equal for the ways in which people type one column's name."""
    return " ".join(unicodedata.normalize("NFC", name).lower().split())


def name_like(names: Iterable[str], wanted: str) -> str | None:
    alike = [name for name in names if folded(name) == folded(wanted)]
    return wanted if wanted in alike else next(iter(alike), None)
