"""The chat's commands, without a terminal."""

import json
import weakref

import click
import pytest

from forerun import LLM, ArgumentError, ForerunError
from forerun.cli.chat import model as model_module
from forerun.cli.chat.conversation import Conversation
from forerun.cli.chat.model import ChatModel
from forerun.cli.chat.session import Session
from forerun.cli.reply import Display

HELLO = {"role": "user", "content": "Hello"}


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start(name, runtime):
    return Session(ChatModel(str(name), {}, runtime), Conversation(options={"max_tokens": 6}), Display(), "utf-8")


@pytest.fixture
def session(tiny, llm):
    return start(tiny(), llm._runtime)


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("temperature 0.5", {"temperature": 0.5}),
        ("temp=2", {"temperature": 2.0}),
        ("parameter num_predict 3", {"max_tokens": 3}),
        ("--top-k 4", {"top_k": 4}),
        ("ignore_eos on", {"ignore_eos": True}),
        (r'stop "a b" \n', {"stop": ["a b", "\n"]}),
        ("logit_bias 7-inf", {"logit_bias": ["7-inf"]}),
        (r"regex \d+ x", {"regex": r"\d+ x"}),
    ],
)
def test_a_setting_is_read_as_people_type_it_and_survives_a_save(session, line, options):
    session.set(line)
    session.save("a.json")
    session.set(f"{next(iter(options))} default")
    assert not options.keys() & session._conversation.options.keys()
    session.load("a.json")
    assert session._conversation.options == {"max_tokens": 6} | options


@pytest.mark.parametrize(
    ("command", "text", "message"),
    [
        ("set", "temprature 1", "Did you mean temperature"),
        ("set", "top_p 0,5", "must be a number from 0 to 1"),
        ("set", "n_ctx 99", "/model --ctx-size"),
        ("set", "logit_bias 999999+1", "not a token id"),
        ("set", 'stop "a', "never closed"),
        ("think", "perhaps", "on or off"),
        ("read", "absent.txt", "Cannot read"),
        ("read", "", "/read FILE"),
        ("save", ".", "not a plain file"),
        ("save", "absent/a.json", "Cannot write"),
        ("load", "org/repo", "/model changes"),
        ("model", "absent.gguf", "does not exist"),
        ("model", "--n_ctx 9", "--ctx-size"),
        ("send", "zq" * 900, "left out.*/model -c 2048"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named_and_changes_nothing(session, command, text, message):
    session.send("Hello")
    before = session._conversation
    with pytest.raises(ForerunError, match=message):
        getattr(session, command)(text)
    assert session._conversation is before


def test_the_system_message_and_reasoning_reach_the_template(editable, capsys):
    folder = editable()
    template = "{{ 'deep' if enable_thinking }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    llm = LLM(folder)
    session = start(folder, llm._runtime)
    session.system("Be brief.")
    session.think("on")
    session.send("Hello")
    messages = [{"role": "system", "content": "Be brief."}, HELLO]
    expected = llm.chat(messages, chat_template_kwargs={"enable_thinking": True}, max_tokens=6)
    out, error = capsys.readouterr()
    assert out == expected.text + "\n" != llm.chat(messages, max_tokens=6).text + "\n"
    assert "no switch" not in error


def test_regen_draws_anew_despite_a_seed_and_undo_takes_each_change_back(session):
    for line in ("temperature 5", "seed 1", "ignore_eos on", "max_tokens 20"):
        session.set(line)
    session.send("Hello")
    first = session._conversation
    session.regenerate("")
    second = session._conversation
    assert second.messages[:-1] == [HELLO]
    assert second.messages[-1] != first.messages[-1]
    session.clear("")
    for expected in (second, first):
        session.undo("")
        assert session._conversation is expected


@pytest.mark.parametrize(
    ("typed", "encoding"),
    [("a b.txt", "utf-16"), ('"a b.txt"', "utf-8-sig"), ("'a b.txt' --encoding cp1252", "cp1252")],
)
def test_a_file_follows_the_next_message_only(session, tmp_path, typed, encoding):
    (tmp_path / "a b.txt").write_bytes("naïve\r\nfox".encode(encoding))
    session.read(typed)
    session.send("Sum up")
    session.send("Again")
    assert [turn["content"] for turn in session._conversation.messages[::2]] == ["Sum up\n\nnaïve\nfox", "Again"]


def test_save_asks_before_it_replaces_a_file_that_is_not_this_conversations(session, tmp_path, monkeypatch):
    monkeypatch.setattr(click, "confirm", lambda *_, **__: False)
    theirs = json.dumps({"messages": [HELLO], "notes": "mine"})
    (tmp_path / "theirs.json").write_text(theirs)
    session.load("theirs.json")
    session.save("theirs.json")
    assert (tmp_path / "theirs.json").read_text() == theirs
    session.save("ours.json")
    session.send("More")
    session.save("")
    saved = json.loads((tmp_path / "ours.json").read_text("utf-8"))
    assert (saved["version"], len(saved["messages"])) == (1, 3)


def test_a_conversation_that_undo_brings_back_is_not_saved_over_the_later_one(session, tmp_path):
    session.send("Hello")
    session.clear("")
    session.save("later.json")
    session.undo("")
    with pytest.raises(ArgumentError, match="Name a file"):
        session.save("")
    assert json.loads((tmp_path / "later.json").read_text("utf-8"))["messages"] == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plain_list_of_messages_loads_and_keeps_the_settings(session, tmp_path, encoding):
    messages = [{"role": "system", "content": "Sé breve."}, HELLO]
    (tmp_path / "a.json").write_text(json.dumps(messages, indent=1, ensure_ascii=False), encoding, newline="\r\n")
    session.load("a.json")
    assert session._conversation == Conversation(system="Sé breve.", messages=[HELLO], options={"max_tokens": 6})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "Upgrade Forerun"),
        ({"version": None}, '"version": 1'),
        ({"messages": [{"content": "Hi"}]}, r"messages\[0\] must be a mapping with a 'role'"),
        ({"messages": [{"role": "User", "content": "Hi"}]}, "has the role 'User'"),
        ({"messages": [HELLO, {"role": "assistant", "text": "Hi"}]}, r"messages\[1\] has no 'content'"),
        ({"options": {"top_p": 7}}, "top_p"),
        ({"options": {"lora": "x"}}, "lora is set when"),
        ({"sytem": "x"}, "unknown field `sytem`"),
    ],
)
def test_a_damaged_conversation_is_refused_by_cause(session, tmp_path, changes, message):
    content = {"format": "forerun-conversation", "version": 1, "messages": [HELLO]} | changes
    (tmp_path / "a.json").write_text(json.dumps(content))
    with pytest.raises(ArgumentError, match=f"a.json .*{message}"):
        session.load("a.json")


def test_another_model_takes_the_conversation_over_once_the_first_is_freed(tiny, monkeypatch):
    session = start(tiny(), LLM(tiny())._runtime)
    session.send("Hello")
    asked = [*session._conversation.messages, HELLO]
    with pytest.raises(ForerunError, match="memory"):
        session.model("-c 2000000000")
    first, load, alive = weakref.ref(session._model.runtime.engine), model_module.load, []
    monkeypatch.setattr(model_module, "load", lambda *arguments: alive.append(first()) or load(*arguments))
    session.model(f"'{tiny('qwen3')}' -c 200")
    session.send("Hello")
    assert (alive, session._ctx_size) == ([None], 200)
    assert session._conversation.messages == [*asked, LLM(tiny("qwen3")).chat(asked, max_tokens=6).message]
