"""Turns a batch's records into the columns that it adds to a table."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from forerun.jobs.batch.records import Record
from forerun.jobs.batch.tables.lines_table import cell_text
from forerun.jobs.batch.tables.table import Row, Table, Value, folded
from forerun.replies.json_schema import Schema
from forerun.replies.values import Object, allowed_by

# A name, and what the column holds. A question or a field may be called "error" too.
Column: TypeAlias = tuple[str, str]
Cells: TypeAlias = dict[Column, Value]

_REPLY, _WARNING, _ERROR = (("reply", "own"), ("warning", "own"), ("error", "own"))
_PROBABILITY_DIGITS = 4


def fields_of(schema: Schema) -> list[str]:
    """Those of the objects that it describes, if any."""
    objects = [option for option in allowed_by(schema).value.options if isinstance(option, Object)]
    return list(dict.fromkeys(name for option in objects for name in option.named))


def _likeliest(answer: dict[str, Any]) -> tuple[str, float]:
    if answer["type"] == "noul":
        return ("yes", answer["noul"]) if answer["noul"] >= 0.5 else ("no", 1 - answer["noul"])
    probabilities = answer["probabilities"]
    if answer["type"] == "choice":
        return answer["choice"], probabilities[answer["choice"]]
    level = max(probabilities, key=probabilities.get)
    return cell_text(answer["legend"][level]), probabilities[level]


def _decision_cells(body: dict[str, Any]) -> Cells:
    cells: Cells = {}
    for name, answer in body["answers"].items():
        text, probability = _likeliest(answer)
        cells[name, "answer"] = text
        cells[f"{name}_probability", "probability"] = round(probability, _PROBABILITY_DIGITS)
    if body.get("truncated"):
        cells[_WARNING] = "The end of the row did not fit, and was left out."
    return cells


def _field_cells(reply: str, fields: Sequence[str]) -> Cells:
    """A reply that the fields cannot hold is kept whole."""
    try:
        found = json.loads(reply) if fields else None
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        return {_REPLY: reply}
    cells: Cells = {}
    for name in fields:
        value = found.get(name)
        cells[name, "field"] = cell_text(value) if isinstance(value, dict | list) else value
    return cells if found.keys() <= set(fields) else cells | {_REPLY: reply}


def _reply_cells(reply: str | None, finish_reason: str, fields: Sequence[str]) -> Cells:
    cells = _field_cells(reply or "", fields)
    if finish_reason == "length":
        cells[_WARNING] = "The reply was cut off at the limit of -n or -c."
    return cells


def cells_of(record: Record, fields: Sequence[str]) -> Cells:
    if record.error:
        return {_ERROR: record.error}
    body = record.fields["response"]["body"]
    match body:
        case {"answers": dict()}:
            return _decision_cells(body)
        case {"choices": [{"message": {"content": reply} as message, "finish_reason": reason}]}:
            if not message.get("tool_calls"):
                return _reply_cells(reply, reason, fields)
        case {"choices": [{"text": reply, "finish_reason": reason}]}:
            return _reply_cells(reply, reason, fields)
        case {"data": [{"embedding": embedding}]}:
            return {("embedding", "own"): cell_text(embedding)}
    return {("response", "own"): cell_text(body)}


def _distinct_names(columns: Iterable[Column], own_names: Iterable[str]) -> list[Value]:
    taken = set(map(folded, own_names))
    names: list[Value] = []
    for wanted, _ in columns:
        name, number = wanted, 1
        while folded(name) in taken:
            number += 1
            name = f"{wanted}_{number}"
        taken.add(folded(name))
        names.append(name)
    return names


class AddedColumns:
    def __init__(self, records: Callable[[], Iterator[Record]], fields: Sequence[str]) -> None:
        """It reads the records here and again for the rows, so that memory stays flat."""
        self._records = records
        self._fields = fields
        self.warned = 0  # rows
        seen: dict[Column, None] = {}
        for cells in self._cells():
            seen |= dict.fromkeys(cells)
            self.warned += _WARNING in cells
        last = [column for column in (_REPLY, _WARNING, _ERROR) if column in seen]
        self._columns = [column for column in seen if column not in last] + last

    def beside(self, table: Table, lines: Iterable[int]) -> Iterator[tuple[Row, list[Value]]]:
        """`lines` has the line that each record answers."""
        answers = zip(lines, self._cells(), strict=True)
        line, cells = next(answers, (None, {}))
        for row in table.rows():
            if row.line == table.header.line:
                yield row, _distinct_names(self._columns, table.names)
            elif row.line == line:
                yield row, [cells.get(column) for column in self._columns]
                line, cells = next(answers, (None, {}))
            else:
                yield row, [None] * len(self._columns)

    def _cells(self) -> Iterator[Cells]:
        return (cells_of(record, self._fields) for record in self._records())
