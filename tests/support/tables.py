"""Tables as spreadsheets save them, and a batch on them with no model."""

import csv
import json

import openpyxl

from forerun.jobs.batch.items import Outcome
from forerun.jobs.batch.output import Output
from forerun.jobs.batch.reader import reader_of
from forerun.jobs.batch.records import Record
from forerun.jobs.batch.run import Totals
from forerun.jobs.batch.source import Source
from forerun.jobs.batch.template import Template


def save_csv(path, rows, separator=";", encoding="utf-8-sig"):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator).writerows(rows)
    return path


def load_csv(path, separator=";"):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=separator))


def save_xlsx(path, rows, edit=lambda sheet: None):
    """Every string is text, unless `edit` writes it."""
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for row in book.active.rows:
        for cell in row:
            if isinstance(cell.value, str):
                cell.data_type = "s"
    edit(book.active)
    book.save(path)
    return path


def load_xlsx(path):
    return [list(row) for row in openpyxl.load_workbook(path).active.values]


def tickets(count):
    """A header and rows, with every kind of cell that spreadsheets and CSV writers are known to spoil."""
    texts = ["Café trop tiède; 5 € perdus", 'Il a dit "non"\npuis il est parti', "=1+1", " Zoë, größer ", "-12,5"]
    rows = [[f"{number:03}", texts[number % 5], "#N/A" if number % 2 else ""] for number in range(count)]
    return [["Réf", "Message du client", "Note"], *rows]


def reader_for(path, prompt=None, **flags):
    source = Source(path, prompt=prompt and Template(prompt), **flags)
    return reader_of(source, None, {}, {}, raw=True, embed=False)


def prompts_of(path, prompt=None, **flags):
    return [json.loads(item.body)["prompt"] for item in reader_for(path, prompt, **flags).read()]


def completion(text, finish_reason="stop"):
    return {"choices": [{"text": text, "finish_reason": finish_reason}]}


def export(path, out, prompt, answer=completion, fields=(), force=False, **flags):
    """`answer` makes the body of a response from a prompt. By default it is an echo."""
    reader = reader_for(path, prompt, **flags)

    def record(item):
        if item.fault:
            status, body = None, {"error": {"code": "invalid_line", "message": item.fault}}
        else:
            status, body = 200, answer(json.loads(item.body)["prompt"])
        return Record.of(Outcome(item.line, item.custom_id, item.digest, status, body), "model", {})

    def run(records):
        records.write_bytes(b"".join(record(item).encoded() for item in reader.read()))
        return Totals()

    Output(out, reader, fields, force).fill(run)
    return out
