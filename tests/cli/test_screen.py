"""What a terminal shows of a reply, as an emulator sees it."""

import io

import pyte
import pytest
from rich.console import Console

from forerun.cli import screen
from forerun.cli.markdown import THEME
from forerun.cli.output import print_table
from forerun.replies.sections import Section

REPLY = """# Rivers

The **longest** rivers of the world are hard to measure.
Use List<String>, [this](http://a.example) and [red]that[/red].

9. Nile

10. Amazon

```python
def flow():

    return 1
```

| River | Mouth |
|---|---|
| Nile | Mediterraneanmediterraneanmediterranean |

[1]: http://b.example"""


@pytest.fixture(autouse=True)
def draw_every_piece(monkeypatch):
    monkeypatch.setattr(screen, "_FRAME_SECONDS", 0)
    monkeypatch.setattr(screen, "_DRAWING_SHARE", float("inf"))


def written(sections, *, markdown=True):
    out = io.StringIO()
    settings = {"force_terminal": True, "color_system": "standard", "_environ": {"TERM": "xterm"}}
    view = screen.Screen(markdown=markdown, console=Console(file=out, width=40, height=6, theme=THEME, **settings))
    for section in sections:
        view.write(section)
    view.close()
    return out.getvalue()


def shown(output):
    """With the lines that scrolled away."""
    terminal = pyte.HistoryScreen(40, 6, history=1000)
    pyte.Stream(terminal).feed(output.replace("\n", "\r\n"))
    past = ["".join(line[column].data for column in range(40)) for line in terminal.history.top]
    return "\n".join(line.rstrip() for line in [*past, *terminal.display]).rstrip()


def pieces(kind, text, size):
    return [Section(kind, text[start : start + size]) for start in range(0, len(text), size)]


def test_markdown_is_rendered_and_wrapped_at_words_and_nothing_is_dropped():
    text = shown(written([Section("answer", REPLY)]))
    assert text.startswith("Rivers\n\nThe longest rivers of the world are hard\nto measure.\nUse List<String>,")
    for part in ("http://a.example", "[red]that[/red]", "10 Amazon", "\ndef flow():\n\n    return 1\n", "[1]: http"):
        assert part in text
    assert "Mediterraneanmediterraneanmediterranean" in "".join(text.split())


@pytest.mark.parametrize("markdown", [True, False])
def test_a_reply_taller_than_the_window_ends_the_same_however_it_is_cut(markdown):
    reply = REPLY + "\n\n" + "A long paragraph. " * 20
    whole = shown(written([Section("answer", reply)], markdown=markdown))
    assert shown(written(pieces("answer", reply, 7), markdown=markdown)) == whole
    assert ("**longest**" in whole) != markdown


def test_reasoning_is_dim_and_stands_apart():
    thought = [Section("frame", "<think>"), *pieces("reasoning", "So *be* it.\nYes.", 4), Section("frame", "</think>")]
    output = written([*thought, *pieces("answer", "*Done*.", 4)])
    assert shown(output) == "So *be* it.\nYes.\n\nDone."
    assert "\x1b[2mYes." in output


@pytest.mark.parametrize("markdown", [True, False])
def test_a_model_cannot_command_the_terminal(markdown):
    output = written(pieces("answer", "a\x1b]0;x\x07\x9b2J\n&#27;[2J &#x9b;2J [b](&#27;[2J)", 3), markdown=markdown)
    assert not any(code in output for code in ("\x1b]", "\x07", "\x9b", "\x1b[2J"))
    assert shown(output).startswith(r"a\x1b]0;x\x07\x9b2J")


def test_an_address_cannot_hide_a_command_to_the_terminal():
    output = written([Section("answer", "<http://a.example/%1B%5B2J%C2%9B>")])
    assert shown(output).startswith(r"http://a.example/\x1b[2J\x9b")


def test_a_table_spells_out_control_characters(capsys):
    print_table(["a\x1b[2J", "b"], ["c", "d"])
    assert capsys.readouterr().out == "a\\x1b[2J  b\nc         d\n"
