"""Named set-ups, wherever a model may be named."""

import json
import re
import shutil

import pytest

from forerun import LLM, ArgumentError, ModelError
from support.commands import forerun
from support.serving import serving

HELLO = [{"role": "user", "content": "Hello"}]
SAMPLING = {"temperature": 0.9, "seed": 3, "max_tokens": 7}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}reply:"
FILE = """
version = 1

[models.poet]
source = "weights/model.gguf"
spec_draft_model = "weights/model.gguf"
chat_template = "plain.jinja"
system = "Rhyme."
ctx_size = 200
temperature = 0.9
seed = 3
max_tokens = 7

[models."far.away"]
source = "org/not-pulled"
"""


@pytest.fixture
def file(tiny_gguf, tmp_path, monkeypatch):
    (tmp_path / "weights").mkdir()
    shutil.copy(tiny_gguf(), tmp_path / "weights")
    (tmp_path / "plain.jinja").write_text(TEMPLATE)
    (path := tmp_path / "models.toml").write_text(FILE)
    for name, value in {
        "FORERUN_MODELS_FILE": path,
        "HF_HUB_CACHE": tmp_path / "hub",
        "OLLAMA_MODELS": tmp_path,
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:9")
    return path


@pytest.fixture
def wanted(tiny_gguf):
    return LLM(tiny_gguf()).generate("system: Rhyme.\nuser: Hello\nreply:", **SAMPLING).text


def test_python_takes_all_of_it_and_its_own_options_win(file, wanted):
    llm = LLM("poet")
    assert (llm.ctx_size, llm.chat(HELLO).text) == (200, wanted)
    assert llm.chat(HELLO, spec_type="draft-simple").timings.draft_n > 0
    assert len(llm.chat(HELLO, max_tokens=2).token_ids) == 2
    assert LLM("poet", ctx_size=100).ctx_size == 100


def test_commands_take_it(file, wanted, tmp_path):
    assert json.loads(forerun("run", "poet", "Hello", "--json")[1])["text"] == wanted
    assert json.loads(forerun("inspect", "poet", "--json")[1])["ctx_size"] == 200
    (source := tmp_path / "in.txt").write_text("Hello")
    out = tmp_path / "out.jsonl"
    assert forerun("batch", "poet", source, out)[0] == 0
    assert json.loads(out.read_text())["response"]["body"]["choices"][0]["message"]["content"] == wanted.strip()
    file.write_text(FILE.replace("Rhyme", "Shout"))
    assert "its set-up" in forerun("batch", "poet", source, out)[2]


def test_a_server_with_no_names_serves_the_list_as_it_grows_and_downloads_nothing(file, wanted):
    assert [line.split()[:2] for line in forerun("list")[1].splitlines()[1:]] == [["poet", "chat"], ["far.away", "not"]]
    with serving() as server:
        create = server.client().chat.completions.create
        assert create(model="poet", messages=HELLO).choices[0].message.content == wanted.strip()
        assert "Run `forerun pull`" in server.ask("/v1/completions", {"model": "far.away", "prompt": "Hi"}).text
        file.write_text(f'{FILE}\n[models.later]\nsource = "weights/model.gguf"')
        assert create(model="later", messages=HELLO, max_tokens=1).model == "later"


def test_a_relative_path_never_starts_at_the_working_folder(file, tiny, monkeypatch):
    file.write_text(FILE.replace('source = "weights/model.gguf"', f'source = "{tiny().name}"'))
    monkeypatch.chdir(tiny().parent)
    with pytest.raises(ModelError, match=re.escape(f"{file.parent / tiny().name} does not exist")):
        LLM("poet")


def test_a_set_up_may_draft_for_another(file, wanted):
    small = '[models.small]\nsource = "weights/model.gguf"'
    file.write_text(FILE.replace('draft_model = "weights/model.gguf"', 'draft_model = "small"') + small)
    reply = LLM("poet").chat(HELLO, spec_type="draft-simple")
    assert (reply.text, reply.timings.draft_n > 0) == (wanted, True)


@pytest.mark.parametrize("named", [(), ("poet",)])
def test_a_server_takes_all_of_an_edit_when_it_next_loads_the_model(file, named):
    def prompt():
        return json.loads(server.ask("/apply-template", {"model": "poet", "messages": HELLO}).text)["prompt"]

    def shown():
        fields = json.loads(server.ask("/api/show", {"model": "poet"}).text)
        return fields["system"], fields["template"]

    (file.parent / "other.jinja").write_text(other := TEMPLATE.replace("reply", "verse"))
    with serving(*named) as server:
        assert prompt().endswith("system: Rhyme.\nuser: Hello\nreply:")
        file.write_text(FILE.replace("Rhyme", "Shout").replace("plain.jinja", "other.jinja"))
        assert shown() == ("Rhyme.", TEMPLATE)
        server.ask("/api/generate", {"model": "poet", "keep_alive": 0})
        assert shown() == ("Shout.", other)
        assert prompt().endswith("system: Shout.\nuser: Hello\nverse:")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(file, encoding):
    file.write_text(FILE, encoding=encoding, newline="\r\n")
    assert LLM("poet").ctx_size == 200


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "", "Start it with the line: version = 1"),
        ("version = 1", "version = 2", "Upgrade Forerun"),
        ("[models.poet]", "[poet]", r"\[models\.NAME\]"),
        ("temperature", "temprature", "Did you mean temperature"),
        ("ctx_size = 200", 'ctx_size = "big"', "set-up poet .* ctx_size"),
        ('source = "weights/model.gguf"', "", "needs a line such as source"),
        ('"plain.jinja"', '"C:\\Users\\me"', "single quotes"),
        ('"plain.jinja"', '"C:\\temp\\new.jinja"', "escape .* in its chat_template.*single quotes"),
        ('"Rhyme."', "Rhyme.", 'line 8.*key = "text"'),
        ('source = "weights/model.gguf"', 'source = "far.away"', "has a set-up as its source"),
    ],
)
def test_mistakes_are_named(file, old, new, message):
    file.write_text(FILE.replace(old, new))
    with pytest.raises(ArgumentError, match=message):
        LLM("poet")
