"""Reads requests from lines of JSON, or prompts from lines of text."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

from forerun.decisions.questions import without_repeats
from forerun.errors import ArgumentError, ForerunError
from forerun.jobs.batch.items import (
    CHAT,
    COMPLETIONS,
    EMBEDDINGS,
    ID_NAMES,
    RERANK,
    ROUTES,
    SYSTEM_ONE,
    Item,
    default_id,
)
from forerun.jobs.batch.tables.table import name_like
from forerun.options.params import CONSTRAINTS
from forerun.service.bodies import MAX_BODY_BYTES, MAX_NESTING, is_shallow
from forerun.textfile import Line, read_lines

Fields: TypeAlias = dict[str, Any]
Request: TypeAlias = tuple[str, Fields, Fields]  # a route, a body, and that with the flags


def object_in(line: Line) -> Fields:
    if line.fault:
        raise ArgumentError(line.fault)
    try:
        fields = json.loads(line.text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        reason = str(error)
        if isinstance(error, json.JSONDecodeError):
            reason = f"{error.msg.removesuffix(' at')}, at column {error.pos + 1}"
        raise ArgumentError(f"It is not valid JSON ({reason:.200}). Put one object on each line.") from None
    if not isinstance(fields, dict) or not is_shallow(fields):
        raise ArgumentError(f"It must be a JSON object, nested at most {MAX_NESTING} deep.")
    return fields


def _take_id(fields: Fields, id_name: str | None, kept: Collection[str]) -> str | int | float | None:
    found = [name_like(fields, name) for name in ([id_name] if id_name else ID_NAMES)]
    keys = [key for key in found if key]
    if id_name and not keys:
        raise ArgumentError(f"It has no {id_name!r:.60}, which --id-column names.")
    for key in keys:
        given = fields[key] if name_like(kept, key) else fields.pop(key)
        if given is None:
            continue
        if isinstance(given, str | int) or (isinstance(given, float) and math.isfinite(given)):
            return given
        raise ArgumentError(f"Its {key} must be a text or a number.")
    return None


def json_items(
    lines: Iterator[Line],
    translate: Callable[[Fields], Request],
    id_name: str | None = None,
    kept: Collection[str] = (),
) -> Iterator[Item]:
    """The id is taken out of a line before it is translated, unless it is among the fields to be `kept`."""
    for ordinal, line in enumerate(lines, 1):
        custom_id: str | int | float = default_id(ordinal)
        try:
            fields = object_in(line)
            given = _take_id(fields, id_name, kept)
            custom_id = custom_id if given is None else given
            yield Item.asking(line.number, custom_id, *translate(fields)).read_from(line.text)
        except ForerunError as error:
            yield Item.faulty(line.number, custom_id, line.text, str(error))


def _without_nulls(fields: Fields) -> Fields:
    """pandas writes them for what is missing."""
    return {name: value for name, value in fields.items() if value is not None}


def _as_json(line: Line, field: str) -> Line:
    return line._replace(text=json.dumps({field: line.text.strip()}))


def _request(fields: Fields, raw: bool) -> tuple[str, Fields]:
    if "body" in fields and not fields.keys() & {"prompt", "messages", "questions"}:
        if not isinstance(body := fields["body"], dict):
            raise ArgumentError("Its body must be a JSON object.")
        if str(fields.get("method", "POST")).upper() != "POST" or (url := fields.get("url")) not in ROUTES:
            raise ArgumentError(f"Its method must be POST, and its url one of {', '.join(ROUTES)}.")
        return str(url), _without_nulls(body)
    if "questions" in fields and "messages" not in fields:
        return SYSTEM_ONE, fields
    if not fields.keys() & {"prompt", "messages"}:
        if "input" in fields or "documents" in fields:
            return RERANK if "documents" in fields else EMBEDDINGS, fields
        raise ArgumentError(
            'It needs a "prompt", "messages", an "input" to embed, or a "url" and a "body". '
            "For rows of data, pass --question or --prompt."
        )
    if "messages" not in fields and (raw or not isinstance(fields["prompt"], str)):
        return COMPLETIONS, fields
    turns = fields["messages"] if "messages" in fields else [{"role": "user", "content": fields.pop("prompt")}]
    if "system" in fields and isinstance(turns, list):
        turns = [{"role": "system", "content": fields.pop("system")}, *turns]
    return CHAT, fields | {"messages": turns}


def checked_lines(path: Path, lines: Iterable[Line]) -> Iterator[Line]:
    """Text and tables are saved by one program, so one line in another encoding means all of them."""
    for line in lines:
        if line.fault:
            raise ArgumentError(f"Line {line.number} of {path} cannot be read. {line.fault}")
        yield line


def filled_lines(path: Path, encoding: str) -> tuple[Iterator[Line], bool]:
    """Those that are not blank, and whether they are meant as JSON."""
    lines = (line for line in read_lines(path, MAX_BODY_BYTES, encoding) if line.text.strip())
    if (first := next(lines, None)) is None:
        raise ArgumentError(f"{path} is empty. Give it a header and rows, or one request on each line.")
    if re.match(r'\s*(\[\s*(\{|$)|\{\s*$|\{"[^"]*":\{"0":)', first.text):
        raise ArgumentError(f"{path} is one JSON document. Save it as JSON lines, with one object on each.")
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(r'\s*\{\s*"', first.text)
    return chain([first], lines), bool(is_json)


def read_requests(
    path: Path,
    sampling: Mapping[str, Any],
    deciding: Mapping[str, Any],
    raw: bool,
    encoding: str = "utf-8",
    embed: bool = False,
) -> Iterator[Item]:
    """A line's own settings win over those given here. With `embed`, plain lines are texts to embed."""

    def translate(fields: Fields) -> Request:
        url, body = _request(_without_nulls(fields), raw)
        if url in (EMBEDDINGS, RERANK):
            return url, body, {"truncate": True} | body if deciding.get("truncate") else body
        overruled = CONSTRAINTS if body.keys() & {*CONSTRAINTS, "response_format"} else ()
        defaults = sorted((deciding if url == SYSTEM_ONE else sampling).items())
        return url, body, {name: value for name, value in defaults if name not in overruled} | body

    lines, is_json = filled_lines(path, encoding)
    if not is_json:
        lines = (_as_json(line, "input" if embed else "prompt") for line in checked_lines(path, lines))
    return json_items(lines, translate)
