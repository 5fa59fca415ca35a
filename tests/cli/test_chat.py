"""The terminal chat, driven through a pseudo-terminal."""

import json
import os
import sys

import pytest

from support.commands import FORERUN

pexpect = pytest.importorskip("pexpect")
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")

SYSTEM = {"role": "system", "content": "Be brief."}


def start(model, *flags, history=""):
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "FORERUN_HISTORY_FILE": str(history)}
    command = [*FORERUN, "run", str(model), "--system", SYSTEM["content"], *flags]
    return pexpect.spawn(command[0], command[1:], env=environment, encoding="utf-8", timeout=60)


def send(terminal, keys):
    terminal.expect_exact("\x1b[?2004h")  # the line editor is listening
    terminal.send(keys)


def test_history_editing_multiline_input_and_clear(tiny, llm):
    terminal = start(tiny(), "--json", "-n", "6", "-c", "300")

    def check_reply(*messages):
        terminal.expect(r'(\{"text".*\})\r*\n')
        reply, expected = json.loads(terminal.match[1]), llm.chat([SYSTEM, *messages], max_tokens=6)
        assert reply["token_ids"] == expected.token_ids
        assert (
            reply["timings"]["cache_n"] + reply["timings"]["prompt_n"]
            == expected.timings.cache_n + expected.timings.prompt_n
        )
        return {"role": "assistant", "content": reply["text"]}

    send(terminal, "uick\x01q\r")  # Ctrl-A goes to the start of the line
    first = {"role": "user", "content": "quick"}
    answer = check_reply(first)
    send(terminal, "/regn\r")
    terminal.expect("Unknown command /regn. Did you mean /regen")
    send(terminal, "zq" * 200 + "\r")
    terminal.expect("That message was left out")
    send(terminal, "brown\x1b\rfox\r")
    check_reply(first, answer, {"role": "user", "content": "brown\nfox"})
    for lines in (['"""a', 'b"""'], ["a\\", "b"]):
        for line in ("/clear", *lines):
            send(terminal, line + "\r")
        check_reply({"role": "user", "content": "a\nb"})
    for line in ("/cle\t", '"""/help"""'):
        send(terminal, line + "\r")
    check_reply({"role": "user", "content": "/help"})
    send(terminal, "\x04")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0


def test_a_chat_is_saved_with_its_temperature_and_goes_on_in_another_run(tiny, llm, tmp_path):
    history, saved = tmp_path / "state" / "history", tmp_path / "my chat.json"
    options = {"temperature": 1.5, "seed": 7, "max_tokens": 6}
    messages = [SYSTEM]

    def ask(terminal, keys, text):
        terminal.send(keys)
        terminal.expect(r'(\{"text".*\})\r*\n')
        messages.append({"role": "user", "content": text})
        expected = llm.chat(messages, **options)
        assert json.loads(terminal.match[1])["token_ids"] == expected.token_ids
        assert expected.token_ids != llm.chat(messages, max_tokens=6).token_ids
        messages.append(expected.message)

    first = start(tiny(), "--json", "-n", "6", "--seed", "7", history=history)
    send(first, "/set temperature 1.5\r")
    send(first, "quick")
    ask(first, "\r", "quick")
    send(first, f"/save {saved}\r")
    send(first, "/bye\r")
    first.expect(pexpect.EOF)
    assert [path.stat().st_mode & 0o777 for path in (history, saved)] == [0o600, 0o600]

    second = start(tiny(), "--json", history=history)
    send(second, f"/load {saved}\r")
    second.expect("Loaded 2 messages")
    send(second, "\x12qui")  # Ctrl-R searches the history, which has the first run's lines
    second.expect("ck")
    ask(second, "\r\r", "quick")
    second.close()


def test_ctrl_c_stops_the_reply_and_not_the_program(tiny, llm):
    terminal = start(tiny(max_position_embeddings=10**6), "-l", f"{llm.tokenize('z')[0]}+100")
    send(terminal, "go\r")
    terminal.expect("zzzz")
    terminal.sendintr()
    terminal.expect("Stopped")
    send(terminal, "half a line\x03")
    send(terminal, "/exit\r")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0
