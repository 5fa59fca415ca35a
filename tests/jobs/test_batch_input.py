import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun import ArgumentError, ForerunWarning
from forerun.jobs.batch.lines import read_requests
from forerun.jobs.batch.rows import decision_task, read_rows
from forerun.jobs.batch.source import Source
from forerun.service.bodies import MAX_BODY_BYTES

SAVED = st.tuples(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from(["\n", "\r\n", "\r", "\n\n"]))
CELLS = st.lists(st.sampled_from([*',;|\t"\né', "id", "a b"])).map(lambda parts: f"x{''.join(parts)}")


def rows(path, data, id_name=None, state_name=None):
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    items = read_rows(Source(path, id_column=id_name, state_column=state_name), decision_task({}, {}))
    return [(item.custom_id, item.line if item.fault else json.loads(item.body)["state"]) for item in items]


@given(
    cells=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5),
    saved=SAVED,
    separator=st.sampled_from(",;\t|"),
    title=st.sampled_from([[], ["Tickets"], ["Tickets, March", "", ""], ["Exported", "today"]]),
    stated=st.booleans(),
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path_factory, cells, saved, separator, title, stated):
    if separator == "\t":  # a quoted cell with tabs and line breaks can look like whole rows
        cells = [[cell.replace("\t", "") for cell in row] for row in cells]

    def line(row):
        csv.writer(text := io.StringIO(), delimiter=separator, lineterminator="\n").writerow(row)
        return text.getvalue()[:-1]

    lines = map(line, [title, ["subject", "id", "body"], *([a, n, b] for n, (a, b) in enumerate(cells))])
    text = saved[1].join([f"sep={separator}"] * stated + list(lines))
    expected = [(str(n), {"subject": a, "body": b}) for n, (a, b) in enumerate(cells)]
    assert rows(tmp_path_factory.getbasetemp() / "rows.csv", text.encode(saved[0])) == expected


@given(saved=SAVED, lines=st.sampled_from([['{"prompt": "é"}', '\ufeff{"prompt": "b, c"}'], [" é", "b, c "]]))
def test_prompts_read_the_same_however_they_were_saved(tmp_path_factory, saved, lines):
    (path := tmp_path_factory.getbasetemp() / "prompts").write_bytes(saved[1].join(["", *lines]).encode(saved[0]))
    found = [(item.custom_id, json.loads(item.body)) for item in read_requests(path, {}, {}, raw=True)]
    assert found == [("request-1", {"prompt": "é"}), ("request-2", {"prompt": "b, c"})]


def test_a_bad_row_spoils_no_other(tmp_path):
    data = 'id,text\n1,"open\n2,fine\n3,too,many\n5,"two\nlines"\n6,last,,\n7\n'
    expected = [("1", 2), ("2", "fine"), ("3", 4), ("5", "two\nlines"), ("6", "last"), ("7", 8)]
    assert rows(tmp_path / "rows.csv", data) == expected


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (",text\n0,a\n1,b", [("0", "a"), ("1", "b")]),
        ("Exported,today,\n" * 6 + "a,b,c\n1,2,3", [("request-1", {"a": "1", "b": "2", "c": "3"})]),
        ("a,b\nx,CA\ny,ID", [("request-1", {"a": "x", "b": "CA"}), ("request-2", {"a": "y", "b": "ID"})]),
        ("id,a,,b\n1,x,y", [("1", {"a": "x", "column 3": "y", "b": ""})]),
        ('id\ttext\n1\t"a\n2\tb\n3\t27"\n4\t"c" d', [("1", '"a'), ("2", "b"), ("3", '27"'), ("4", '"c" d')]),
        ('{"custom_id": null, "ID": 4, "text": "a"}', [(4, "a")]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*is read as its header")
def test_no_row_or_column_is_lost(tmp_path, data, expected):
    assert rows(tmp_path / "rows", data) == expected


def test_a_null_is_absent(tmp_path):
    turn = {"role": "user", "content": "Hi"}
    line = {"system": "Be", "messages": [turn], "prompt": None, "max_tokens": None, "json_schema": {}}
    (path := tmp_path / "in.jsonl").write_text(json.dumps(line))
    [item] = read_requests(path, {"max_tokens": 3, "regex": "a"}, {}, False)
    expected = {"messages": [{"role": "system", "content": "Be"}, turn], "json_schema": {}}
    assert json.loads(item.body) == expected


def test_a_line_past_the_limit_spoils_no_other(tmp_path):
    data = '{"id": 1, "text": "a"}\n' + "x" * (MAX_BODY_BYTES + 99_999) + '\n{"id": 3, "a": 1, "b": 2}'
    assert rows(tmp_path / "rows.jsonl", data) == [(1, "a"), ("request-2", 2), (3, {"a": 1, "b": 2})]


def test_columns_can_be_named_and_a_single_one_keeps_its_commas(tmp_path):
    assert rows(tmp_path / "a.jsonl", '{"t": "x", "u": 1}\n{"u": 1}', "t", "t") == [("x", "x"), ("request-2", 2)]
    assert rows(tmp_path / "a.csv", "Title\nKey;a;B\n7;x;y", "key", "b") == [("7", "y")]
    with pytest.warns(ForerunWarning, match=r"Line 1 \('text'\) is read as its header, and line 2 \('a, b'\)"):
        assert [state for _, state in rows(tmp_path / "a.csv", 'text\na, b\nc\n"d"')] == ["a, b", "c", "d"]


@pytest.mark.parametrize(
    "title", ["Tickets of March\n", "Tickets, March\n\n", "Export; all\nAs of today\n", "Tickets\n"]
)
def test_a_title_above_one_column_is_never_a_row_without_a_word(tmp_path, title):
    data = f"{title}text\nIt broke\nLate, again\n"
    assert [state for _, state in rows(tmp_path / "a.csv", data, None, "text")] == ["It broke", "Late, again"]
    is_like_a_header = title == "Tickets\n"
    told = (
        pytest.warns(ForerunWarning, match="title") if is_like_a_header else pytest.raises(ArgumentError, match="title")
    )
    with told:
        rows(tmp_path / "a.csv", data)


def test_prompts_in_another_encoding_are_refused_until_it_is_named(tmp_path):
    (path := tmp_path / "prompts.txt").write_bytes("Hi\r\n5 € zurück\r\n".encode("cp1252"))
    with pytest.raises(ArgumentError, match=r"Line 2 .* --encoding"):
        list(read_requests(path, {}, {}, True))
    assert [json.loads(item.body)["prompt"] for item in read_requests(path, {}, {}, True, "cp1252")] == [
        "Hi",
        "5 € zurück",
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("\n \n", "is empty"),
        ("Title\nname;text\na;b\n", "If it is a title"),
        ("Tickets, March\nid,text\n1,a", "could be its header"),
        (b"id,text\n1,caf\xe9", "Line 2 .* --encoding cp1252"),
        ('{"text":{"0":"a","1":"b"}}', "one JSON document"),
        ("id,a,a\n1,2,3", "a name twice"),
        ("id\n1\n", "nothing but ids"),
        ("id,text\n", "no rows"),
        ('[\n {"text": "a"}\n]', "one JSON document"),
        ("id,text\n1,a".encode("utf-16-le"), "byte-order mark"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, data, message):
    with pytest.raises(ArgumentError, match=message):
        rows(tmp_path / "rows.csv", data)
