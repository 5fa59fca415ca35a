"""Makes a request of each row of a table, or of a file of JSON lines."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeAlias

from forerun.errors import ArgumentError
from forerun.jobs.batch.items import CHAT, COMPLETIONS, EMBEDDINGS, ID_NAMES, SYSTEM_ONE, Item, default_id
from forerun.jobs.batch.lines import Fields, Request, filled_lines, json_items
from forerun.jobs.batch.source import Source
from forerun.jobs.batch.tables.lines_table import cell_text
from forerun.jobs.batch.tables.table import Row, name_like

Task: TypeAlias = Callable[[object], Request]  # from a state, which is what the model sees of a row


def _as_text(state: object) -> str:
    if isinstance(state, dict):
        return "\n".join(f"{name}: {cell_text(value)}" for name, value in state.items())
    return cell_text(state)


def decision_task(request: Mapping[str, Any], flags: Mapping[str, Any]) -> Task:
    """`request` has the questions and their options, over which the flags win."""
    own = dict(sorted(request.items()))
    with_flags = dict(sorted({**request, **flags}.items()))
    return lambda state: (SYSTEM_ONE, own | {"state": state}, with_flags | {"state": state})


def reply_task(raw: bool) -> Task:
    def ask(state: object) -> Request:
        text = _as_text(state)
        body: Fields = {"prompt": text} if raw else {"messages": [{"role": "user", "content": text}]}
        return COMPLETIONS if raw else CHAT, body, body

    return ask


def embedding_task(truncate: bool) -> Task:
    def ask(state: object) -> Request:
        body = {"input": _as_text(state)}
        return EMBEDDINGS, body, {"truncate": True, **body} if truncate else body

    return ask


def _find(source: Source, names: Collection[str], wanted: str, flag: str) -> str:
    found = name_like(names, wanted)
    if found is not None:
        return found
    columns = "the line's fields" if source.is_json else f"the columns of {source.path}"
    braces = " For a brace that is no placeholder, write two." if flag == "--prompt" else ""
    raise ArgumentError(
        f"{flag} names {wanted!r:.60}, but {columns} are {', '.join(filter(None, names)):.300}.{braces}"
    )


def _chosen(source: Source, names: Collection[str]) -> dict[str, str]:
    """The file's own spelling of each column that the command chooses for the model."""
    flag = "--state-column" if source.state_column else "--prompt"
    return {wanted: _find(source, names, wanted, flag) for wanted in source.shown_columns}


def _state(source: Source, fields: Fields, chosen: Mapping[str, str]) -> object:
    state: object = fields
    if source.state_column:
        state = fields[chosen[source.state_column]]
    elif len(fields) == 1:
        (state,) = fields.values()
    if source.prompt is None:
        return state
    text = source.prompt.filled(lambda column: cell_text(fields[chosen[column]]))
    return text if source.placeholders else f"{text}\n\n{_as_text(state)}"


def _id_place(source: Source, names: list[str]) -> int | None:
    if source.id_column:
        return names.index(_find(source, names, source.id_column, "--id-column"))
    for usual in ID_NAMES:
        if name := name_like(names, usual):
            return names.index(name)
    return None if names[0] else 0  # an unnamed first column is the index of pandas or R


def _row_id(row: Row, place: int | None) -> str:
    """In a faulty row, only the first cell is surely in its place."""
    return "" if place is None or (row.fault and place) else row.cells[place].strip()


def _table_items(source: Source, task: Task) -> Iterator[Item]:
    names = source.table.names
    id_place = _id_place(source, names)
    chosen = _chosen(source, names)
    others = [place for place, name in enumerate(names) if place != id_place and (name or place)]
    shown = [names.index(name) for name in chosen.values()] or others
    if not any(names[place] for place in shown):
        raise ArgumentError(f"{source.path} has nothing but ids. Add a column for the model to read.")
    ordinal = 0
    for ordinal, row in enumerate(source.table.data_rows(), 1):
        custom_id = _row_id(row, id_place) or default_id(ordinal)
        if row.uncomputed.intersection(shown):
            raise ArgumentError(
                f"Line {row.line} of {source.path} has a formula that was saved without its value. "
                "Open the file in a spreadsheet, and save it again."
            )
        if row.fault:
            yield Item.faulty(row.line, custom_id, ",".join(row.cells), row.fault)
            continue
        filled = [place for place in shown if names[place] or row.cells[place].strip()]
        fields = {names[place] or f"column {place + 1}": row.cells[place] for place in filled}
        yield Item.asking(row.line, custom_id, *task(_state(source, fields, chosen)))
    if not ordinal:
        raise ArgumentError(f"{source.path} has no rows below its header. The first row must name the columns.")


def read_rows(source: Source, task: Task) -> Iterator[Item]:
    if not source.is_json:
        return _table_items(source, task)

    def translate(fields: Fields) -> Request:
        return task(_state(source, fields, _chosen(source, fields)))

    lines, _ = filled_lines(source.path, source.encoding)
    return json_items(lines, translate, source.id_column, source.shown_columns)
