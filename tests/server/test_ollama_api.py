"""Ollama's API, through its own client, and beside a real Ollama."""

import json
import sys
from pathlib import Path

import httpx2
import numpy as np
import ollama as official
import pydantic
import pytest

from forerun import LLM
from forerun.jobs.convert import convert
from support.serving import serving
from support.tools import TOOLS, WRITERS

HELLO = [{"role": "user", "content": "Hello"}]
CALLS = [("edit", {"path": "a é"}), ("edit_all", {})]


class Verdict(pydantic.BaseModel):
    good: bool


@pytest.fixture(scope="module")
def server(tiny, embedder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ollama")
    (folder / "chat").symlink_to(tiny(max_position_embeddings=4096))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCRIPT", str(script := folder / "script"))
        program = [sys.executable, "-P", Path(__file__).parents[1] / "support/scripted.py"]
        with serving(
            folder / "chat", embedder("bert", normalize=False), "-t", 1, "--api-key", "k", program=program
        ) as running:
            running.say = lambda text: script.write_bytes(text.encode())
            yield running


@pytest.fixture
def client(server):
    server.say("Fine.")
    return official.Client(f"http://127.0.0.1:{server.port}", headers={"Authorization": "Bearer k"}, trust_env=False)


def test_it_lists_and_shows_without_loading(client):
    chat, bert = client.list().models
    assert (chat.model, chat.details.family, chat.details.quantization_level, bert.model) == (
        "chat",
        "llama",
        "F32",
        "bert",
    )
    shown = client.show("chat:latest")
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert shown.modelinfo["llama.context_length"] == 4096
    assert client.show("bert").capabilities == ["embedding"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_has_its_thinking_and_its_calls(server, client, stream):
    server.say(f"<think>Hm.</think>I will.\n{WRITERS['GENERIC'](CALLS)}")
    reply = client.chat("chat", HELLO, tools=TOOLS, stream=stream)
    parts = list(reply) if stream else [reply]
    messages = [part.message for part in parts]
    assert "".join(each.thinking or "" for each in messages) == "Hm."
    assert "".join(each.content for each in messages) == "I will."
    calls = [call for each in messages for call in each.tool_calls or ()]
    assert [(call.function.name, call.function.arguments) for call in calls] == CALLS
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    assert parts[-1].done_reason == "stop"
    assert parts[-1].total_duration > parts[-1].eval_duration > 0

    server.say("Done.")
    results = [{"role": "tool", "tool_name": name, "content": "ok"} for name, _ in CALLS]
    after = client.chat("chat", [*HELLO, {"role": "assistant", "tool_calls": calls}, *results], tools=TOOLS)
    assert (after.message.content, after.message.tool_calls) == ("Done.", None)
    assert after.prompt_eval_count > parts[-1].prompt_eval_count + 20


def test_a_format_binds_the_answer(server, client):
    server.say('{"good": maybe}')
    reply = client.chat("chat", HELLO, format=Verdict.model_json_schema(), think=False)
    assert isinstance(Verdict.model_validate_json(reply.message.content).good, bool)


def test_options_are_ours_by_their_names(server, client, tiny):
    server.say("")  # with no end to choose, it leaves this at once
    options = {"num_predict": 9, "temperature": 0.9, "seed": 4, "top_k": 20, "repeat_penalty": 1.2, "num_ctx": 32768}
    options["ignore_eos"] = True
    ours = {"max_tokens": 9, "temperature": 0.9, "seed": 4, "top_k": 20, "repetition_penalty": 1.2}
    reply = client.generate("chat", "Hello", raw=True, options=options)
    same = server.client("k").completions.create(model="chat", prompt="Hello", extra_body=ours | {"ignore_eos": True})
    assert (reply.response, reply.done_reason, reply.eval_count) == (same.choices[0].text, "length", 9)
    with pytest.raises(official.ResponseError, match="does not read mirostat"):
        client.chat("chat", HELLO, options={"mirostat": 2})


def test_generate_goes_on_from_its_context(client, tiny):
    first = client.generate("chat", "Hello", system="Be brief.")
    written = LLM(tiny())._tokenizer.written
    turn = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\nFine.<|im_end|>"
    assert written(first.context) == f"<|im_start|>system\nBe brief.<|im_end|>\n{turn}"
    assert written(client.generate("chat", "Hello", context=first.context).context) == written(first.context) + turn


def test_embed_cuts_and_normalises_and_the_older_route_does_neither(client, embedder):
    llm, long = LLM(embedder("bert", normalize=False)), "fox " * 900
    wanted = llm.embed(["the fox", long], truncate=True)
    found = client.embed("bert", ["the fox", long]).embeddings
    np.testing.assert_allclose(found, wanted / np.linalg.norm(wanted, axis=1, keepdims=True), atol=1e-7)
    assert client.embeddings("bert", "the fox").embedding == wanted[0].tolist()
    for refused in (lambda: client.embed("bert", long, truncate=False), lambda: client.embeddings("bert", long)):
        with pytest.raises(official.ResponseError, match="more than the 300 tokens"):
            refused()


def test_an_empty_request_loads_or_unloads(client):
    def loaded():
        return {model.model: model for model in client.ps().models}

    assert client.generate("chat", keep_alive="-1s").done_reason == "load"
    assert loaded()["chat"].expires_at.year > 2100
    assert client.chat("chat", keep_alive=0).done_reason == "unload"
    assert "chat" not in loaded()
    assert client.chat("chat", HELLO, keep_alive=0).message.content == "Fine."
    with pytest.raises(official.ResponseError, match="keep_alive must be"):
        client.chat("chat", HELLO, keep_alive="soon")


def test_nothing_is_downloaded_or_deleted(client):
    for call, status, words in [
        (lambda: client.pull("org/repo"), 403, "forerun pull"),
        (lambda: client.delete("chat"), 403, "forerun rm"),
        (lambda: client.chat("org/repo", HELLO), 404, "There are: chat, bert"),
    ]:
        with pytest.raises(official.ResponseError, match=words) as refusal:
            call()
        assert refusal.value.status_code == status


@pytest.mark.parametrize(
    "path", ["/api/tags", "/api/ps", "/api/version", "/props", "/api/show", "/api/chat", "/infill"]
)
def test_the_guards_cover_these_routes(server, path):
    body = None if path in ("/api/tags", "/api/ps", "/api/version", "/props") else {"model": "chat"}
    assert server.ask(path, body).status == 401
    assert server.ask(path, body, authorization="Bearer k", origin="https://example.org").status == 403
    assert server.ask(path, body, authorization="Bearer k", host="example.org").status == 403


def fields(value, path=""):
    """Each path in it, with the kind of its value."""
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in fields(item, f"{path}/{key}")}
    if isinstance(value, list):
        return {found for item in value for found in fields(item, f"{path}[]")} or {(path, "list")}
    return {(path, "number" if type(value) in (int, float) else type(value).__name__)}


def test_replies_have_every_field_that_a_real_ollama_gives(ollama, smollm, downloaded, tmp_path):
    convert(smollm, tmp_path / "chat.gguf", "q8_0")
    convert(downloaded("sentence-transformers/all-MiniLM-L6-v2"), tmp_path / "embed.gguf", "q8_0")
    template = (
        "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ if $.Tools }}{{ $.Tools }}{{ end }}{{ .Content }}"
        '{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}{{ end }}'
        "<|im_end|>\n{{ end }}<|im_start|>assistant\n"
    )
    ollama.create(
        "chat", f'FROM {tmp_path}/chat.gguf\nSYSTEM Be kind.\nPARAMETER temperature 0\nTEMPLATE """{template}"""'
    )
    ollama.create("embed", f"FROM {tmp_path}/embed.gguf")
    chat, prompt = {"model": "chat", "messages": HELLO}, {"model": "chat", "prompt": "Hello"}
    short = {"options": {"num_predict": 3}}
    call = {
        "type": "object",
        "properties": {"name": {"const": "edit_all"}, "arguments": {"const": {}}},
        "required": ["name", "arguments"],
    }
    requests = [
        ("chat", chat | short),
        ("chat", chat | short | {"stream": False, "logprobs": True, "top_logprobs": 2}),
        (
            "chat",
            chat
            | {"tools": TOOLS, "format": call, "tool_choice": {"type": "function", "function": {"name": "edit_all"}}},
        ),
        ("chat", {"model": "chat"}),
        ("chat", {"model": "missing"}),
        ("generate", prompt | short),
        ("generate", prompt | short | {"raw": True, "stream": False}),
        ("embed", {"model": "embed", "input": ["Hello", "there"]}),
        ("embeddings", {"model": "embed", "prompt": "Hello"}),
        ("show", {"name": "chat"}),
        ("show", {"model": "embed"}),
        *((route, None) for route in ("tags", "ps", "version")),
        ("generate", {"model": "chat", "keep_alive": 0}),
    ]
    with pytest.MonkeyPatch.context() as patch, httpx2.Client(trust_env=False, timeout=120) as http:
        patch.setenv("OLLAMA_MODELS", str(ollama.store))
        with serving("ollama:chat", "ollama:embed") as server:
            for route, body in requests:
                theirs, ours = (
                    http.request("POST" if body else "GET", f"{base}/api/{route}", json=body)
                    for base in (ollama.url, f"http://127.0.0.1:{server.port}")
                )
                assert ours.status_code == theirs.status_code, (route, ours.text)
                wanted, found = (list(map(json.loads, each.text.splitlines())) for each in (theirs, ours))
                assert fields(wanted) <= fields(found), (route, body, fields(wanted) - fields(found))
                if route == "embed":
                    assert (np.array(wanted[0]["embeddings"]) * found[0]["embeddings"]).sum(1).min() > 0.999
