import json

import pytest

from forerun import ArgumentError
from forerun.jobs.prompts import Prompt, first_of_each_category, read_prompts
from support.commands import forerun

REPEATING = ("-n", "30", "-l", "80+99")


def test_it_compares_the_chosen_types_and_draws_them(tiny, tmp_path):
    flags = ("--spec-type", "ngram-cache,mtp", "--spec-type", "auto", "--json", "--plot", tmp_path / "plot.png")
    report = json.loads(forerun("bench", tiny("qwen3_5", 1), *REPEATING, *flags)[1])
    plain, *others = report["types"]
    assert [row["spec_type"] for row in others] == ["ngram-cache,mtp", "auto"]
    assert (plain["speed_up"], plain["drafted"], plain["tokens_per_step"]) == (1, 0, 1)
    assert all(row["equals_plain"] and row["accepted"] > 0 and row["tokens_per_step"] > 1 for row in others)
    assert report["cost_curve"]["1"] == 1
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_no_contestant_learns_from_another_or_writes_a_table(tiny, tmp_path):
    flags = (
        "--spec-type",
        "ngram-cache",
        "--spec-type",
        "ngram-simple,ngram-cache",
        "--presence-penalty",
        "99",
        "-lcd",
        tmp_path / "table",
    )
    _, first, second = json.loads(forerun("bench", tiny(), "-p", "Hi", "-n", "40", *flags, "--json")[1])["types"]
    assert first["accepted"] == second["accepted"] < 5
    assert not (tmp_path / "table").exists()


def test_by_default_it_compares_what_the_model_allows(tiny):
    lines = forerun("bench", tiny(), "-p", "Hello", "-md", tiny(seed=1), *REPEATING)[1].splitlines()
    assert [line.split()[0] for line in lines[1:6]] == ["none", "auto", "ngram-simple", "ngram-mod", "draft-simple"]


def test_run_points_out_flags_that_do_nothing_or_do_not_exist(tiny):
    assert (
        "no effect without --spec-type ngram-map-k4v"
        in forerun("run", tiny(), "Hi", "-n", "1", "--spec-ngram-map-k4v-min-hits", "2")[2]
    )
    assert "Forerun has no -ngld" in forerun("run", tiny(), "Hi", "-ngld", "0")[2]


def test_run_tints_the_accepted_tokens(tiny):
    _, text, report = forerun("run", tiny(), "Hi", "--show-drafts", "--spec-type", "ngram-cache", *REPEATING)
    assert f"drafts: {text.count(chr(27) + '[32m')} of" in report


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompt_files_are_read_as_people_save_them(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes('\r\n{"turns": ["é"], "category": "x"}\r\n\r\n{"prompt": "b"}'.encode(encoding))
    (tmp_path / "b.txt").write_bytes("é \r\n\r\nb\r\n".encode(encoding))
    assert read_prompts(tmp_path / "a.txt") == [Prompt("é", "x"), Prompt("b")]
    assert read_prompts(tmp_path / "b.txt") == [Prompt("é"), Prompt("b")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "no prompts"),
        ('["a", "b"]', "JSON array"),
        ('{"prompt": "a"}\n{', "Line 2.*JSON"),
        ('{"text": 1}', "Line 1.*no prompt"),
    ],
)
def test_a_bad_prompt_file_names_its_line(tmp_path, text, message):
    (tmp_path / "prompts").write_text(text)
    with pytest.raises(ArgumentError, match=message):
        read_prompts(tmp_path / "prompts")


def test_a_few_prompts_cover_every_category_and_none_comes_twice():
    prompts = [Prompt("a", "x"), Prompt("a", "x"), Prompt("b", "x"), Prompt("c", "x"), Prompt("d", "y")]
    assert [prompt.text for prompt in first_of_each_category(prompts, 3)] == ["a", "d", "b"]
