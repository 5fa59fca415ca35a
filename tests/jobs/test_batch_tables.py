"""What a batch reads from tables and writes to them. No model runs here."""

import datetime
import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl.styles import Font
from openpyxl.worksheet.table import Table

from forerun import ArgumentError, ForerunWarning
from forerun.jobs.batch.source import Source
from forerun.jobs.batch.tables import xlsx_reader
from forerun.jobs.batch.tables.columns import fields_of
from support.batches import write_lines
from support.tables import completion, export, load_csv, load_xlsx, prompts_of, save_csv, save_xlsx, tickets

PIECES = [*',;|"\n\ré {}\x1b', "\r\n", "007", "_x0041_", "😀"]
CELLS = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)
ROWS = st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5)


@pytest.fixture
def source(tmp_path):
    return save_csv(tmp_path / "in.csv", [["id", "text"], ["1", "a"]])


@settings(max_examples=30)
@given(cells=ROWS, separator=st.sampled_from(",;|"), suffix=st.sampled_from([".csv", ".xlsx"]), blank=st.integers(0, 6))
def test_every_cell_comes_back_beside_its_own_answer(tmp_path_factory, cells, separator, suffix, blank):
    folder = tmp_path_factory.mktemp("table")
    rows = [["Tickets", "", ""], ["a", "key", "b"], *([a, f"k{n}", b] for n, (a, b) in enumerate(cells))]
    rows.insert(min(blank, len(rows) - 1), ["", "", ""])
    out = export(save_csv(folder / "in.csv", rows, separator), folder / f"out{suffix}", "<{key}>")
    replies = {"": "", "key": "reply"}
    expected = [[*row, replies.get(row[1], f"<{row[1]}>")] for row in rows]
    if suffix == ".csv":
        assert load_csv(out, separator) == expected
    else:
        assert [row.cells or [""] * 4 for row in Source(out, state_column="key").table.rows()] == expected


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_line_end_in_a_cell_comes_back_as_it_was_and_the_model_sees_a_line_feed(tmp_path, capsys, end):
    source = tmp_path / "in.csv"
    source.write_bytes(f'sep=;{end}id;text{end}1;"a{end}=b"{end}'.encode())
    assert prompts_of(source, "{text}") == ["a\n=b"]
    assert load_csv(export(source, tmp_path / "out.csv", "{text}"))[-1] == ["1", f"a{end}=b", "a\n=b"]
    export(source, Path("-"), "{text}")
    assert capsys.readouterr().out == f'sep=;\nid;text;reply\n1;"a{end}=b";"a\n=b"\n'


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "- milk", "-1e3+cmd|' /C calc'!A0"])
def test_no_text_becomes_a_formula(tmp_path, text):
    source = save_csv(tmp_path / "in.csv", [["text", text], [text, "x"]])
    assert load_csv(export(source, tmp_path / "out.csv", "{text}")) == [
        ["text", f"'{text}", "reply"],
        [f"'{text}", "x", f"'{text}"],
    ]
    sheet = openpyxl.load_workbook(export(source, tmp_path / "out.xlsx", "{text}")).active
    assert [(sheet[place].value, sheet[place].data_type) for place in ("B1", "A2", "C2")] == [(text, "s")] * 3


def test_signed_numbers_get_no_apostrophe(tmp_path):
    numbers = ["-5", "+33612345678", "-1.234,56 €", "-$5", "-3%", "-1e-3", "-", "'=1+1"]
    source = save_csv(tmp_path / "in.csv", [["id", "text"], *enumerate(numbers)])
    assert [row[1] for row in load_csv(export(source, tmp_path / "out.csv", "{id}"))[1:]] == numbers


def test_a_bad_row_keeps_its_cells_and_says_what_is_wrong(tmp_path):
    (source := tmp_path / "in.csv").write_text("sep=;\nid;text;Reply\n1;a\n\n2;b;c;d\n3; c;\n")
    assert load_csv(export(source, tmp_path / "out.csv", "{text}")) == [
        ["sep=", ""],
        ["id", "text", "Reply", "", "reply_2", "error"],
        ["1", "a", "", "", "a", ""],
        [],
        [
            "2",
            "b",
            "c",
            "d",
            "",
            "Line 5: The header has 3 cells, and this row 4. Quote cells that hold ';' or a line break.",
        ],
        ["3", " c", "", "", "c", ""],
    ]


def test_each_question_gets_its_answer_and_its_probability(source, tmp_path):
    answers = {
        "team": {"type": "choice", "choice": "post", "probabilities": {"cash": 0.123456, "post": 0.876544}},
        "error": {"type": "noul", "noul": 0.25},
        "rush": {"type": "score", "legend": {"0": "later", "1": "now"}, "probabilities": {"0": 0.4, "1": 0.6}},
    }
    names = ["team", "team_probability", "error", "error_probability", "rush", "rush_probability"]

    def exported(name):
        return export(source, tmp_path / name, "{text}", lambda _: {"answers": answers})

    assert load_csv(exported("out.csv")) == [
        ["id", "text", *names],
        ["1", "a", "post", "0,8765", "no", "0,75", "now", "0,6"],
    ]
    assert load_csv(exported("out.tsv"), "\t")[1][2:] == ["post", "0.8765", "no", "0.75", "now", "0.6"]
    assert load_xlsx(exported("out.xlsx"))[1] == ["1", "a", "post", 0.8765, "no", 0.75, "now", 0.6]


def test_each_field_of_a_schema_gets_a_column_and_a_cut_reply_is_kept(tmp_path):
    order = {"type": "object", "properties": {name: {} for name in ("code", "count", "paid", "items", "unused")}}
    fields = fields_of({"$ref": "#/$defs/order", "$defs": {"order": order}})
    bodies = {
        "whole": completion('{"code": "007", "count": 2, "paid": true, "items": ["é"]}'),
        "cut": completion('{"code": "0', "length"),
        "long": completion('{"count": 12345678901234567890}'),
    }
    source = save_csv(tmp_path / "in.csv", [["text"], *([name] for name in bodies)])
    with pytest.warns(ForerunWarning, match="cut off: 1"):
        out = export(source, tmp_path / "out.xlsx", "{text}", bodies.get, fields)
    assert load_xlsx(out) == [
        ["text", "code", "count", "paid", "items", "unused", "reply", "warning"],
        ["whole", "007", 2, True, '["é"]', None, None, None],
        ["cut", *[None] * 5, '{"code": "0', "The reply was cut off at the limit of -n or -c."],
        ["long", None, "12345678901234567890", *[None] * 5],
    ]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("{ID}: {prix t.t.c.} {{json}} {}", "7: {id} {json} {}"),
        ("{ Re\u0301sume\u0301  court }", "b"),
        ("Sum up.", "Sum up.\n\nPrix T.T.C.: {id}\nRésumé\ncourt: b"),
    ],
)
def test_a_prompt_takes_cells_by_the_names_of_their_columns(tmp_path, prompt, expected):
    row = {"id": 7, "Prix T.T.C.": "{id}", "Résumé\ncourt": "b"}
    assert prompts_of(save_csv(tmp_path / "in.csv", [row.keys(), row.values()]), prompt) == [expected]
    assert prompts_of(save_xlsx(tmp_path / "in.xlsx", [[*row], [*row.values()]]), prompt) == [expected]
    assert prompts_of(write_lines(tmp_path / "in.jsonl", [row]), prompt) == [expected]


def test_a_column_called_prompt_needs_no_flag(tmp_path):
    assert prompts_of(save_csv(tmp_path / "in.csv", [["Prompt", "by"], ["Hi", "me"]])) == ["Hi"]


def test_a_named_column_marks_the_header_and_a_guess_is_told(tmp_path):
    rows = [["Exported", "today"], ["name", "text"], ["a", "b"]]
    assert prompts_of(save_csv(tmp_path / "in.csv", rows), "{text}") == ["b"]
    with pytest.warns(ForerunWarning, match="Line 2 .* is read as its header"):
        prompts_of(save_csv(tmp_path / "in.csv", [["a", "", "c"], ["1", "2", "3"], ["4", "5", "6"]]), "Hi")


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (7, "000", "007"),
        (1234567, r"00\-0000", "123-4567"),
        (0.1 + 0.2, "General", "0.3"),
        (0.155, "0.0%", "15.5%"),
        (True, "General", "TRUE"),
        (datetime.datetime(2026, 3, 1), "dd/mm/yyyy", "2026-03-01"),
        (datetime.datetime(2026, 3, 1, 9, 30), "dd/mm/yyyy hh:mm", "2026-03-01 09:30:00"),
        ("a_x000D_\nb", "General", "a\r\nb"),
    ],
)
def test_a_cell_of_a_workbook_reads_as_its_user_means_it(tmp_path, value, number_format, text):
    def edit(sheet):
        sheet["C4"].number_format = number_format

    rows = [[], [None, None, "A title"], [None, None, "value"], [None, None, value]]
    assert prompts_of(save_xlsx(tmp_path / "in.xlsx", rows, edit), "{value}") == [text]


def with_formulas(sheet):
    sheet["C2"] = "=A2*2"
    sheet["A2"].number_format = "000"
    sheet["C1"].font = Font(bold=True)
    sheet.merge_cells("C3:D3")
    sheet.parent.create_sheet("Notes")["A1"] = "Keep me"


def test_a_workbook_keeps_its_formulas_formats_and_other_sheets(tmp_path):
    source = save_xlsx(tmp_path / "in.xlsx", [["n", "text", "twice"], [7, "=1+1"], [8, "b", "wide"]], with_formulas)
    with pytest.raises(ArgumentError, match=r"several sheets: Sheet, Notes\. Choose one with --sheet"):
        prompts_of(source, "Hi")
    assert prompts_of(source, "{text}") == ["=1+1", "b"]
    with pytest.raises(ArgumentError, match=r"Line 2 .* formula that was saved without its value"):
        prompts_of(source, "{twice}", sheet="sheet")
    book = openpyxl.load_workbook(export(source, tmp_path / "out.xlsx", "{text}", sheet="Sheet"))
    sheet = book["Sheet"]
    assert [(cell.value, cell.data_type) for cell in sheet[2]] == [
        (7, "n"),
        ("=1+1", "s"),
        ("=A2*2", "f"),
        (None, "n"),
        ("=1+1", "s"),
    ]
    assert (sheet["A2"].number_format, sheet["E1"].value, sheet["E1"].font.bold) == ("000", "reply", True)
    assert book["Notes"]["A1"].value == "Keep me"
    out = export(source, tmp_path / "out.csv", "{text}", sheet="Sheet")
    assert load_csv(out, ",")[1] == ["007", "'=1+1", "'=A2*2", "'=1+1"]


def test_sorting_a_workbook_by_its_filters_takes_the_answers_along(tmp_path):
    def exported(name, edit):
        source = save_xlsx(tmp_path / "in.xlsx", [["id", "text"], [1, "a"]], edit)
        return openpyxl.load_workbook(export(source, tmp_path / name, "{text}")).active

    assert exported("filter.xlsx", lambda sheet: setattr(sheet.auto_filter, "ref", "A1:B2")).auto_filter.ref == "A1:C2"
    table = exported("table.xlsx", lambda sheet: sheet.add_table(Table(displayName="T", ref="A1:B2"))).tables["T"]
    assert (table.ref, table.autoFilter.ref, table.column_names) == ("A1:C2", "A1:C2", ["id", "text", "reply"])


def test_json_lines_become_a_table(tmp_path):
    source = write_lines(tmp_path / "in.jsonl", [{"id": 1, "prompt": "a"}, "", "{oops", {"prompt": "b", "stop": ["x"]}])
    rows = load_csv(export(source, tmp_path / "out.csv", None), ",")
    assert [row[:5] for row in rows] == [
        ["id", "prompt", "text", "stop", "reply"],
        ["1", "a", "", "", "a"],
        ["", "", "{oops", "", ""],
        ["", "b", "", '["x"]', "b"],
    ]
    assert "Line 3: It is not valid JSON" in rows[2][5]


def test_standard_output_gets_the_kind_of_the_input_and_leaves_no_file(source, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export(source, Path("-"), "{text}")
    assert capsys.readouterr().out == "id;text;reply\n1;a;a\n"
    export(write_lines(tmp_path / "in.jsonl", [{"id": "x", "prompt": "a"}]), Path("-"), None)
    assert json.loads(capsys.readouterr().out)["custom_id"] == "x"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "in.jsonl"]


def test_only_the_very_table_that_a_batch_wrote_is_replaced_unasked(source, tmp_path):
    out = tmp_path / "out.csv"

    def refused(message, answer=completion):
        with pytest.raises(ArgumentError, match=message):
            export(source, out, "{text}", answer)
        return out.read_text("utf-8-sig")

    def edit_meanwhile(text):
        out.write_text("edited")
        return completion(text)

    out.write_text("mine")
    assert refused("exists.*--force") == "mine"
    assert not (tmp_path / "out.csv.jsonl").exists()
    export(source, out, "{text}", force=True)
    out.chmod(0o600)
    assert load_csv(export(source, out, "{text}!"))[1] == ["1", "a", "a!"]
    assert out.stat().st_mode & 0o777 == 0o600
    assert refused("left alone", edit_meanwhile) == "edited"
    assert refused("left alone") == "edited"
    export(source, out, "{text}", force=True)
    (tmp_path / "out.csv.jsonl").unlink()
    assert refused("exists.*--force") == "id;text;reply\n1;a;a\n"
    with pytest.raises(ArgumentError, match="is the input"):
        export(source, source, "{text}", force=True)


def test_a_stop_just_before_the_new_table_takes_its_place_needs_no_force(source, tmp_path, monkeypatch):
    out = export(source, tmp_path / "out.csv", "{text}")
    replace = Path.replace

    def locked(path, target):
        if target == out:
            raise PermissionError(13, "Permission denied")
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", locked)
        with pytest.raises(ArgumentError, match="close it in other programs"):
            export(source, out, "{text}!")
    assert load_csv(export(source, out, "{text}!"))[1][2] == "a!"


@pytest.mark.parametrize(
    ("name", "out", "prompt", "flags", "message"),
    [
        ("in.csv", "out.csv", "{txt}", {}, r"--prompt names 'txt', but the columns of .* are id, text\."),
        ("in.csv", "out.csv", 'As {"a": 1}', {}, "For a brace that is no placeholder, write two"),
        ("in.csv", "out.csv", " ", {}, "--prompt is empty"),
        ("in.csv", "out.csv", None, {}, "no column called prompt. Say what to ask"),
        ("in.csv", "out.csv", "{text}", {"state_column": "text"}, "Drop one"),
        ("in.csv", "out.csv", "{text}", {"sheet": "A"}, "--sheet is for .xlsx"),
        ("in.csv", "out.ods", "{text}", {}, "cannot write .ods"),
        ("in.xls", "out.csv", "{text}", {}, "as .xlsx or as CSV"),
        ("in.xlsx", "out.csv", "{text}", {}, "is no Excel workbook"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_table(source, tmp_path, name, out, prompt, flags, message):
    with pytest.raises(ArgumentError, match=message):
        export(source.rename(tmp_path / name), tmp_path / out, prompt, **flags)
    assert not (tmp_path / out).exists()


def test_excels_limits_are_told(source, tmp_path):
    with pytest.warns(ForerunWarning, match="cut at 32,767"):
        out = export(source, tmp_path / "cut.xlsx", "{text}", lambda text: completion(text * 40_000))
    assert load_xlsx(out)[1][2] == "a" * 32_767
    with pytest.raises(ArgumentError, match=r"Line 2 .* 32,767 characters in a cell"):
        export(save_csv(source, [["id", "text"], [1, "a" * 40_000]]), tmp_path / "out.xlsx", "{text}")
    assert not (tmp_path / "out.xlsx.jsonl").exists()  # so before any row was answered


def test_a_workbook_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(xlsx_reader, "MOST_UNPACKED_BYTES", 1 << 20)
    with zipfile.ZipFile(tmp_path / "in.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(2 << 20))
    with pytest.raises(ArgumentError, match="unpacks to over 1 MiB"):
        prompts_of(tmp_path / "in.xlsx", "{text}")


@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice")
def test_libreoffice_shows_every_cell_as_it_was(tmp_path):
    rows = tickets(200)
    text = save_csv(tmp_path / "in.csv", rows, encoding="cp1252")
    prompt = "{Message du client}"

    def convert(target, files, *flags):
        profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
        command = ["soffice", profile, "--headless", *flags, "--convert-to", target, "--outdir", tmp_path / "shown"]
        subprocess.run([*command, *files], check=True, capture_output=True)

    new = export(text, tmp_path / "new.xlsx", prompt, encoding="cp1252")
    copied = export(save_xlsx(tmp_path / "in.xlsx", rows), tmp_path / "copied.xlsx", prompt)
    semicolons_in_utf8 = "Text - txt - csv (StarCalc):59,34,76"
    convert(f"csv:{semicolons_in_utf8}", [new, copied])
    expected = [[*rows[0], "reply"], *([*row, row[1]] for row in rows[1:])]
    assert load_csv(tmp_path / "shown/copied.csv") == expected
    assert [row[:3] for row in load_csv(tmp_path / "shown/new.csv")] == rows

    # CSV has no types, so its reader says that the first column is text. The others would evaluate formulas.
    out = export(text, tmp_path / "out.csv", prompt, encoding="cp1252")
    convert("xlsx", [out], f"--infilter={semicolons_in_utf8},1,1/2")
    shown = [[cell or "" for cell in row[:3]] for row in load_xlsx(tmp_path / "shown/out.xlsx")]
    assert shown == [["'=1+1" if cell == "=1+1" else cell for cell in row] for row in rows]
