"""Shows a file of JSON lines, or of prompts, as a table."""

import json
from collections.abc import Iterator
from pathlib import Path

from forerun.errors import ArgumentError
from forerun.jobs.batch.lines import Fields, filled_lines, object_in
from forerun.jobs.batch.tables.table import Row, Table


def cell_text(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def read_lines_as_table(path: Path, encoding: str) -> Table:
    """Each field is a column. A line that is no JSON object stands in the column `text`."""

    def objects() -> Iterator[tuple[int, Fields]]:
        lines, is_json = filled_lines(path, encoding)
        for line in lines:
            as_text = {"text": line.text.removesuffix("\n")}
            try:
                yield line.number, object_in(line) if is_json else as_text
            except ArgumentError:
                yield line.number, as_text

    names = {name: None for _, fields in objects() for name in fields}
    header = Row(0, list(names) or ["text"])

    def rows() -> Iterator[Row]:
        yield header
        for number, fields in objects():
            yield Row(number, [cell_text(fields.get(name)) for name in header.cells])

    return Table(path, header, rows)
