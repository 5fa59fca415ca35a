"""Finds the header among the first rows of a table, which may be titles.

`named` holds the columns that the command names. A `sample` has no blank rows.
"""

import re
import statistics
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from forerun.errors import ArgumentError, ForerunWarning
from forerun.jobs.batch.items import ID_NAMES
from forerun.jobs.batch.tables.table import Row, folded

SAMPLE_ROWS = 40
MOST_TITLES = 10
_COLUMN_NAME = re.compile(r"[^\W\d][\w-]*")


class Layout(NamedTuple):
    titles: Sequence[Row]
    header: Row
    below: Sequence[Row]
    has_known_name: bool

    @property
    def fitting_share(self) -> float:
        """Of the rows below the header, those that have its width."""
        fitting = sum(len(row.cells) == len(self.header.cells) for row in self.below)
        return fitting / len(self.below) if self.below else 1


def _fullness(row: Row) -> int:
    """pandas and R leave the first column of a header unnamed."""
    return 1 + sum(bool(cell.strip()) for cell in row.cells[1:])


def _names_any(row: Row, names: Collection[str]) -> bool:
    return not set(map(folded, names)).isdisjoint(map(folded, row.cells))


def has_known_name(row: Row, named: Collection[str]) -> bool:
    return _names_any(row, [*named, *ID_NAMES])


def layout_of(sample: Sequence[Row], named: Collection[str]) -> Layout | None:
    """None if the table has one column."""
    split = [row for row in sample if len(row.cells) > 1 and not row.fault]
    wide = [row for row in split if _fullness(row) > 1]
    if not wide:
        return None
    width = statistics.mode(len(row.cells) for row in reversed(wide))
    full = max(_fullness(row) for row in wide if len(row.cells) == width)
    certain = [row for row in wide + split if _names_any(row, named)]
    likely = [row for row in wide if _fullness(row) >= full or _names_any(row, ID_NAMES)]
    header = (certain or likely)[0]
    place = sample.index(header)
    return Layout(sample[:place], header, sample[place + 1 :], has_known_name(header, named))


def refuse_rival_header(path: Path, layout: Layout) -> None:
    if not layout.has_known_name and not layout.titles and layout.below and _names_any(layout.below[0], ID_NAMES):
        raise ArgumentError(
            f"Line {layout.header.line} or line {layout.below[0].line} of {path} could be its header. "
            "If the first is a title, remove it. If not, pass --id-column or --state-column."
        )


def header_of(path: Path, layout: Layout) -> Row:
    """A header that leaves a column unnamed looks just like a title, so a guess is never silent."""
    if layout.titles and not layout.has_known_name:
        warnings.warn(
            f"Line {layout.header.line} of {path} is read as its header, and what is above it as titles. "
            "If that is wrong, give every column a name.",
            ForerunWarning,
            stacklevel=1,
        )
    return layout.header


def header_of_one_column(path: Path, sample: Sequence[Row], named: Collection[str]) -> Row:
    """With no separators, only a name from the user tells a title from a header for certain."""
    if not sample:
        raise ArgumentError(f"{path} needs a header that names its columns.")
    for row in sample:
        if has_known_name(row, named):
            return row
    if len(sample) < 2 or named:  # a name that no row has is refused later, with the columns that there are
        return sample[0]
    first, second = sample[:2]
    texts = [row.cells[0].strip() for row in sample]
    names = [place for place, text in enumerate(texts) if _COLUMN_NAME.fullmatch(text)]
    # A lone word among sentences is how a header looks. A sentence in first place is not.
    if names and 0 < names[0] < min(MOST_TITLES, len(sample) - 1):
        raise ArgumentError(
            f"Line {first.line} or line {sample[names[0]].line} of {path} could be its header. Say which: pass "
            f"--state-column {texts[names[0]]!r:.60} if the lines above that are titles, "
            f"or else --state-column {texts[0]!r:.60}."
        )
    warnings.warn(
        f"{path} has one column. Line {first.line} ({texts[0]!r:.60}) is read as its header, and line {second.line} "
        f"({texts[1]!r:.60}) as its first row. If the first is a title, name the header with --state-column.",
        ForerunWarning,
        stacklevel=1,
    )
    return first


def check_header(path: Path, header: Row) -> None:
    if header.fault:
        raise ArgumentError(f"{path} needs a header that names its columns. {header.fault}")
    names = [name.strip() for name in header.cells if name.strip()]
    if len(set(names)) < len(names):
        raise ArgumentError(f"The header of {path}, on line {header.line}, has a name twice. Rename one column.")
