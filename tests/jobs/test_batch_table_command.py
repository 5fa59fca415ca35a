"""`forerun batch` from a table to a table, on a tiny model."""

import json
import shutil
import subprocess

import pytest

from forerun import LLM, ArgumentError, ForerunWarning
from forerun.cli.main import app
from support.batches import prompts, records, texts, wait_for_records, write_lines
from support.commands import FORERUN
from support.tables import load_csv, load_xlsx, save_csv, save_xlsx, tickets

QUESTION_FLAGS = ["--question", "Who?", "--option", "cash=Refunds", "--option", "post", "--question", "Angry?"]
QUESTIONS = {
    "q1": {"type": "choice", "instructions": "Who?", "criteria": {"cash": "Refunds", "post": None}},
    "q2": {"type": "noul", "instructions": "Angry?"},
}
SCHEMA = {
    "type": "object",
    "properties": {"code": {"enum": ["007", "=1+1"]}, "count": {"type": "integer", "minimum": 1, "maximum": 3}},
    "required": ["code", "count"],
}


def command(*arguments):
    app.main(["batch", *map(str, arguments), "-t", "1"], standalone_mode=False)


def test_rows_get_what_decide_does(clef, tmp_path):
    rows = tickets(5)
    source = save_xlsx(tmp_path / "in.xlsx", rows)
    command(clef, source, tmp_path / "out.xlsx", *QUESTION_FLAGS, "--prompt", "Said: {message du client}")
    header, *found = load_xlsx(tmp_path / "out.xlsx")
    assert header == [*rows[0], "q1", "q1_probability", "q2", "q2_probability"]
    decisions = LLM(clef).decide_batch([f"Said: {row[1]}" for row in rows[1:]], QUESTIONS)
    for row, decision in zip(found, decisions, strict=True):
        team, angry = decision.answers.values()
        assert row[3::2] == [team.choice, {"true": "yes", "false": "no"}[angry.choice]]
        assert row[4::2] == pytest.approx([max(each.probabilities.values()) for each in (team, angry)], abs=1e-4)


def test_an_extraction_goes_on_after_kill_9(tiny, llm, tmp_path, capsys):
    rows = tickets(200)
    source, out = save_csv(tmp_path / "in.csv", rows), tmp_path / "out.csv"
    flags = ["--prompt", "{Réf}", "--json-schema", json.dumps(SCHEMA), "--temp", "0", "--reasoning-budget", "0"]
    with subprocess.Popen([*FORERUN, "batch", tiny(), source, out, *flags, "-t", "1"]) as process:
        try:
            wait_for_records(tmp_path / "out.csv.jsonl", 1, process)
        finally:
            process.kill()
    assert not out.exists()
    command(tiny(), source, out, *flags)
    assert "from an earlier run" in capsys.readouterr().err
    header, *found = load_csv(out)
    assert header == [*rows[0], "code", "count"]
    assert [[cell.removeprefix("'") for cell in row[:3]] for row in found] == rows[1:]
    for row in found[::67]:
        turns = [{"role": "user", "content": row[0]}]
        reply = json.loads(llm.chat(turns, json_schema=SCHEMA, temperature=0, reasoning_budget=0).message["content"])
        assert [row[3].removeprefix("'"), int(row[4])] == list(reply.values())

    command(tiny(), save_csv(source, tickets(201)), out, *flags)
    assert load_csv(out)[:-1] == [header, *found]
    with pytest.raises(ArgumentError, match="What differs: --prompt"):
        command(tiny(), source, out, *flags, "--prompt", "{Note}")


@pytest.mark.parametrize(("is_terminal", "shown"), [(True, "a\\x1b[2J"), (False, "a\x1b[2J")])
def test_only_a_terminal_gets_control_characters_spelled_out(tiny, tmp_path, capsys, monkeypatch, is_terminal, shown):
    monkeypatch.setattr("sys.stdout.isatty", lambda: is_terminal)
    with pytest.warns(ForerunWarning, match="cut off"):
        command(tiny(), save_csv(tmp_path / "in.csv", [["id", "prompt"], ["1", "a\x1b[2J"]]), "-", "-n", 1)
    assert f"\n1;{shown};" in capsys.readouterr().out


def test_json_lines_in_a_file_named_csv_go_on_and_move_beside_it(tiny, tmp_path):
    source, out = write_lines(tmp_path / "in.jsonl", prompts(2, 3)), tmp_path / "out.csv"
    command(tiny(), source, tmp_path / "old.jsonl")
    before = shutil.copy(tmp_path / "old.jsonl", out).read_bytes()
    with pytest.raises(ArgumentError, match="answers other requests"):
        command(tiny(), write_lines(source, prompts(2, 4)), out, "--force")
    assert out.read_bytes() == before

    with pytest.warns(ForerunWarning) as caught:
        command(tiny(), write_lines(source, prompts(3, 3)), out)
    assert any("now in" in str(warning.message) for warning in caught)
    moved = tmp_path / "out.csv.jsonl"
    assert moved.read_bytes().startswith(before)
    assert [(row[0], row[6].removeprefix("'")) for row in load_csv(out, ",")[1:]] == texts(moved)

    out.write_bytes(before)
    with pytest.raises(ArgumentError, match="both hold records"):
        command(tiny(), source, out, "--force")


def test_rows_are_embedded_and_a_line_may_ask_for_a_ranking(embedder, reranker, tmp_path):
    source = save_csv(tmp_path / "in.csv", [["id", "text"], ["1", "the fox"]])
    command(embedder(), source, tmp_path / "out.csv", "--embed")
    assert json.loads(load_csv(tmp_path / "out.csv")[1][2]) == LLM(embedder()).embed("the fox").tolist()

    documents = ["the dog", "the fox"]
    line = {"url": "/v1/rerank", "body": {"query": "fox", "documents": documents}}
    command(reranker(), write_lines(tmp_path / "in.jsonl", [line]), tmp_path / "out.jsonl")
    results = records(tmp_path / "out.jsonl")[0]["response"]["body"]["results"]
    assert [each["index"] for each in results] == [each.index for each in LLM(reranker()).rerank("fox", documents)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--question", "Why?", "--questions", "questions.json"], "in one way"),
        (["--option", "a"], "belongs to the --question before it"),
        (["--question", "Why?", "--embed"], "Drop --embed"),
        (["--question", "Why?", "--state-column", "body"], "--state-column names 'body'"),
    ],
)
def test_a_mistake_is_refused_and_leaves_no_file(tiny, tmp_path, flags, message):
    source = save_csv(tmp_path / "in.csv", [["id", "text"], ["1", "a"]])
    with pytest.raises(ArgumentError, match=message):
        command(tiny(), source, tmp_path / "out.csv", *flags)
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]
