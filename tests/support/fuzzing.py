"""Feeds damaged inputs to one parser, under caps: python -m support.fuzzing PARSER COUNT SAMPLE

The sample is overwritten with each input, so after a failure it holds the one that failed.
"""

import contextlib
import json
import random
import resource
import signal
import sys
import warnings
from pathlib import Path

import psutil

from forerun import ForerunError
from forerun.cache.boundaries import Excerpt
from forerun.cache.folder import Entry, Folder
from forerun.checkpoint.gguf_file import read_gguf
from forerun.checkpoint.safetensors_file import read_safetensors
from forerun.jobs.batch.lines import read_requests
from forerun.jobs.batch.results import Results
from forerun.jobs.batch.rows import decision_task, read_rows
from forerun.jobs.batch.settings import describe_difference
from forerun.jobs.batch.source import Source
from forerun.models.model_spec import ModelSpec
from forerun.replies.calls import CallParser
from forerun.replies.layout import Frame
from forerun.replies.reader import ReplyReader
from forerun.replies.sections import Splitter
from forerun.replies.tools import Tools
from forerun.speculation.ngram_table import read_table
from support.replies import NO_MARKS
from support.tools import FORMATS, TOOLS, WRITERS

SECONDS, ROOM = 5, 512 << 20  # of CPU time for one input, and of memory beyond what the imports took
NUMBERS = [0, 1, 2, 3, 8, 9, 255, 2**16, 2**24, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1]
WORDS = [*'"\\{}[],;:\t\n\r<>-\0\ufeff', "null", "true", "NaN", "1e999", "\\ud800", "9" * 5000, "[" * 3000, "[]", "{}"]
VALUES = [None, True, -1, 0.5, 1e308, "", "x", [], [[]], [0], {}, {"": {}}, *NUMBERS]
CACHED = Entry("0" * 32, Excerpt(b"key" * 8, frozenset({2, 6})), 3), bytes(range(64))
SCHEMAS = Tools.of(TOOLS, None, None).schemas


def damaged(data, dice):
    data = bytearray(data)
    for _ in range(dice.choice([1, 1, 1, 2, 5])):
        at, other, size = dice.randint(0, len(data)), dice.randint(0, len(data)), dice.choice([1, 4, 8, 40])
        new = dice.choice(
            [
                dice.randbytes(size),
                dice.choice(NUMBERS).to_bytes(8, "little")[:size],
                dice.choice(WORDS).encode(),
                data[other : other + size],
                b"",
            ]
        )
        data[at : at + dice.choices([len(new), 0, size, len(data)], [12, 2, 2, 1])[0]] = new
    return bytes(data)


def altered(value, dice):
    """Valid JSON, with one value replaced."""
    if not value or not isinstance(value, dict | list) or dice.random() < 0.05:
        return dice.choice(VALUES)
    copy, key = value.copy(), dice.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = altered(copy[key], dice)
    return copy


def overwrite(path, data, *, cut=True):
    with path.open("r+b") as file:
        file.write(data)
        if cut:
            file.truncate()


def gguf(path, sample, dice):
    overwrite(path, damaged(sample, dice).ljust(len(sample), b"\0")[: len(sample)], cut=False)
    read_gguf(path)
    if dice.random() < 0.1:  # the whole way takes ten times as long
        ModelSpec.open(path, None)


def safetensors(path, sample, dice):
    header = json.dumps(altered(json.loads(sample[8:]), dice), separators=",:").encode().ljust(len(sample) - 8)
    whole = dice.choice([damaged(sample, dice), len(header).to_bytes(8, "little") + header])
    overwrite(path, whole.ljust(len(sample), b" "), cut=False)
    read_safetensors(path)
    if dice.random() < 0.1:
        ModelSpec.open(path.parent, None)


def config(path, sample, dice):
    overwrite(path, dice.choices([damaged(sample, dice), json.dumps(altered(json.loads(sample), dice)).encode()])[0])
    ModelSpec.open(path.parent, None)


def ngrams(path, sample, dice):
    overwrite(path, damaged(sample, dice))
    assert all(0 <= token < 100 for ngram, counts in read_table(path, 100).items() for token in (*ngram, *counts))


def cache(path, sample, dice):
    path.write_bytes(damaged(sample, dice))
    folder = Folder(path.parent.parent, 1 << 20)
    assert [(entry, folder.read(entry)) for entry in folder.entries("0" * 32)] in ([], [CACHED], [(CACHED[0], None)])


def calls(path, sample, dice):
    name, arguments = dice.choice(list(FORMATS)), {"path": 'a\n"b"', "line": 3, "parts": [{"k": "é"}], "note": None}
    overwrite(path, data := damaged(f"<think>a</think>{WRITERS[name]([('edit', arguments)])}".encode(), dice))
    text, form = data.decode(errors="replace"), FORMATS[name]
    splitter = Splitter(Frame("<think>", "</think>"), "optional", form.triggers, anchored=form.anchored)
    reader = ReplyReader(CallParser(form, NO_MARKS, SCHEMAS))
    reader.push(splitter.push(text[: (cut := dice.randint(0, len(text)))]))
    reader.push(splitter.push(text[cut:], last=True))
    json.dumps(reader.message())


def lines(path, sample, dice):
    changed = "\n".join(json.dumps(altered(json.loads(line), dice)) for line in sample.splitlines()).encode()
    overwrite(path, dice.choice([damaged(sample, dice), changed]))
    assert all(item.fault or isinstance(json.loads(item.body), dict) for item in read_requests(path, {}, {}, False))


def table(path, sample, dice):
    overwrite(path, damaged(sample, dice))
    numbers = [item.line for item in read_rows(Source(path), decision_task({}, {}))]
    assert numbers == sorted(set(numbers))


def results(path, sample, dice):
    overwrite(path, data := damaged(sample, dice))
    with contextlib.closing(Results(path)) as file:
        item = next(read_requests(path.with_name("in.jsonl"), {}, {}, False))
        for record in file.records():
            record.answers(item)
            describe_difference(record.settings or {}, {})
        file.drop_torn_record()
    assert data.startswith(kept := path.read_bytes())
    assert kept.count(b"\n") == data.count(b"\n")


def header_of(parser, path):
    """Weights are not parsed."""
    read = {"gguf": lambda: read_gguf(path)[1], "safetensors": lambda: read_safetensors(path)}.get(parser)
    data = path.read_bytes()
    return data[: len(data) - sum(tensor.nbytes for tensor in read().values())] if read else data


def main(parser, count, path):
    sample, passed = header_of(parser, path := Path(path)), 0
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + ROOM,) * 2)
    for seed in range(int(count)):
        signal.setitimer(signal.ITIMER_PROF, SECONDS)  # which kills
        with contextlib.suppress(ForerunError):
            globals()[parser](path, sample, random.Random(seed))
            passed += 1
    print(passed)


if __name__ == "__main__":
    main(*sys.argv[1:])
