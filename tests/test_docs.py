import re
import runpy
from pathlib import Path

import pytest

from forerun.cli.main import app
from forerun.options.params import CallParams, ModelParams
from support.serving import serving

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{name}.md" for name in ("python", "speculation", "eviction", "decisions", "agents", "embeddings")),
    ],
)
def test_the_python_examples_run(page, smollm, capsys):
    exec("".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)), {})
    assert len(capsys.readouterr().out) > 40


@pytest.mark.parametrize("example", sorted({path.name for path in (ROOT / "examples").glob("*.py")} - {"rag.py"}))
def test_the_example_programs_run(example, smollm, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [example, str(smollm)])
    runpy.run_path(str(ROOT / "examples" / example))
    assert len(capsys.readouterr().out) > 40


def test_the_rag_example_embeds_reranks_and_answers_through_one_server(smollm, downloaded, capsys, monkeypatch):
    encoders = map(downloaded, ["sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"])
    with serving(smollm, *encoders) as server:
        monkeypatch.setattr("sys.argv", ["rag.py", f"http://127.0.0.1:{server.port}/v1"])
        runpy.run_path(str(ROOT / "examples" / "rag.py"))
    sources, answer = capsys.readouterr().out.split("Answer:")
    assert sources.startswith("Sources:\n- The ferry to Skarv leaves at 7:40")
    assert "7:40" in answer


def test_each_command_has_an_example_and_a_place_in_the_manual():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    context = app.context_class(app)
    for name in app.list_commands(context):
        command = app.get_command(context, name)
        assert f"Example: forerun {name}" in command.help
        assert f"forerun {name}" in manual


def test_the_options_page_lists_every_option_with_real_flags():
    rows = dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", (ROOT / "docs/options.md").read_text(), re.MULTILINE))
    options = ModelParams.definitions() | CallParams.definitions()
    assert rows.keys() == options.keys()
    for name, flags in rows.items():
        assert set(re.findall(r"`(-[\w-]+)", flags)) <= set(options[name].flags.replace("/", " ").split())
