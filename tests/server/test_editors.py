"""llama-server's own routes, and filling in the middle."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from forerun import LLM
from forerun.jobs.convert import convert
from support.llama_server import running_llama_server
from support.serving import serving

HELLO = [{"role": "user", "content": "Hello"}]
MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
GAP = {"input_prefix": "def f(x):\n", "prompt": "    y", "input_suffix": "\n    return y\n"}
OTHERS = [{"filename": "a.py", "text": "import a\n"}, {"filename": "b.py", "text": "b = 1\n"}]
# As llama.vim sends them.
VIM = {
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "t_max_prompt_ms": 500,
    "cache_prompt": True,
}


@pytest.fixture(scope="module")
def coder(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny(), tmp_path_factory.mktemp("editors") / "coder")
    core = Tokenizer.from_file(str(folder / "tokenizer.json"))
    core.add_special_tokens(MARKERS)
    core.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def server(coder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCRIPT", str(script := coder.parent / "script"))
        program = [sys.executable, "-P", Path(__file__).parents[1] / "support/scripted.py"]
        with serving(coder, "-t", 1, program=program) as running:
            running.say = lambda text: script.write_bytes(text.encode())
            running.post = lambda path, body=None: json.loads(running.ask(path, body).text)
            running.say("Fine.")
            yield running


def test_every_dialect_fills_in_the_middle(server):
    server.say(" = x<|file_sep|>another file")
    written = "<|fim_prefix|>def f(x):\n    y<|fim_suffix|>\n    return y\n<|fim_middle|>"
    reply = server.post("/infill", GAP | VIM)
    assert (reply["prompt"], reply["content"], reply["stop_type"]) == (written, " = x", "eos")
    asked = {"prompt": "def f(x):\n    y", "suffix": GAP["input_suffix"], "stream": False}
    completion, generated = server.post("/v1/completions", asked), server.post("/api/generate", asked | {"raw": True})
    assert completion["choices"][0]["text"] == generated["response"] == " = x"
    assert completion["usage"]["prompt_tokens"] == generated["prompt_eval_count"] == reply["tokens_evaluated"]
    shown = server.post("/api/show", {"name": "coder"})
    assert "insert" in shown["capabilities"]
    assert ".Suffix" in shown["template"]


def test_markers_in_the_users_code_stay_text(server):
    plain, marked = (server.post("/infill", {"input_prefix": text, "n_predict": 0}) for text in ("", MARKERS[1]))
    assert marked["tokens_evaluated"] > plain["tokens_evaluated"] + 3


def test_other_files_come_first_and_the_oldest_make_way(server):
    huge = {"filename": "old.py", "text": "x = 1\n" * 2000}
    prompt = server.post("/infill", GAP | {"input_extra": [huge, *OTHERS], "n_predict": 1})["prompt"]
    assert prompt.startswith(
        "<|repo_name|>myproject\n<|file_sep|>a.py\nimport a\n<|file_sep|>b.py\nb = 1\n<|file_sep|>filename"
    )


def test_a_suggestion_ends_at_a_smaller_indent_or_when_its_time_is_up(server):
    server.say(" = 1\n    z = 2\n  done()\nmore")
    assert server.post("/infill", GAP | {"n_indent": 4})["content"] == " = 1\n    z = 2\n  "
    assert server.post("/infill", GAP | {"t_max_predict_ms": 1e-6})["content"].rstrip(" ") == " = 1\n"


def test_no_tokens_only_fills_the_prompt_cache(server):
    gap = GAP | {"input_prefix": "x = 7\n" * 60, "response_fields": ["content", "timings/cache_n", "absent/field"]}
    assert server.post("/infill", gap | {"n_predict": 0, "user": "new"}) == {"content": "", "timings/cache_n": 0}
    assert server.post("/infill", gap | {"n_predict": 1, "user": "new"})["timings/cache_n"] > 200


def test_a_completion_streams_and_follows_a_grammar(server):
    server.say("no, never")
    body = {"prompt": ["Is it? ", 40], "grammar": 'root ::= ("yes" | "no") "!"', "n_probs": 2, "stream": True}
    lines = server.ask("/completion", body).text.splitlines()
    events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
    assert "".join(event["content"] for event in events) == "no!"
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]
    assert events[0]["completion_probabilities"][0]["id"] == events[0]["tokens"][0]


def test_tokens_and_templates(server, coder):
    text = "naïve 🙂 <|im_end|>"
    tokens = server.post("/tokenize", {"content": text})["tokens"]
    assert tokens == LLM(coder).tokenize(text)
    assert server.post("/detokenize", {"tokens": tokens}) == {"content": text}
    assert server.post("/apply-template", {"messages": HELLO}) == {
        "prompt": "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    }
    props = server.post("/props")
    assert props["default_generation_settings"]["n_ctx"] == 1024
    assert (props["chat_template_caps"]["supports_tools"], props["modalities"]["vision"]) == (True, False)


def test_llama_server_writes_the_same_prompts_and_tokens(llama_cpp, server, coder, tmp_path):
    convert(coder, tmp_path / "coder.gguf")
    with running_llama_server(tmp_path / "coder.gguf", {"-b": 512}) as post:
        for path, body, names in [
            ("/infill", GAP | {"input_extra": OTHERS, "n_predict": 1}, ["prompt", "tokens_evaluated"]),
            ("/completion", {"prompt": ["Is it? ", 40], "n_predict": 1}, ["prompt", "stop_type"]),
            ("/tokenize", {"content": "naïve 😀 <|im_end|>", "with_pieces": True}, ["tokens"]),
            ("/tokenize", {"content": "a <|im_end|>", "parse_special": False}, ["tokens"]),
            ("/detokenize", {"tokens": [70, 71, 400]}, ["content"]),
            ("/apply-template", {"messages": HELLO}, ["prompt"]),
        ]:
            theirs, ours = post(path, body), server.post(path, body)
            assert ours.keys() >= theirs.keys()
            assert [ours[name] for name in names] == [theirs[name] for name in names]
