import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from forerun import LLM
from forerun.cli import output
from support.commands import FORERUN, forerun
from support.vocabularies import AWKWARD_TEXTS


def user(text):
    return [{"role": "user", "content": text}]


def test_run_streams_the_reply_and_reports_on_standard_error(tiny, llm):
    status, out, error = forerun(
        "run", tiny(), "Hello", "-n", 21, "--draft-model", tiny(), "-v", env=os.environ | {"LC_ALL": "C"}
    )
    assert (status, out) == (0, llm.chat(user("Hello"), max_tokens=21).text + "\n")
    start, ending, end = error.splitlines()
    assert "kernels" in start
    assert "drafter: auto (text, draft-simple)" in start
    assert "cut off at max_tokens" in ending
    assert "reply: 21 tokens" in end
    named = forerun("run", tiny(), "Hello", "-n", 21, "--draft-model", tiny(), "--spec-type", "draft-simple", "-v")
    assert "drafts: 15 of 15 accepted" in named[2]


def test_sampling_flags_reach_the_sampler(tiny, llm):
    flags = "-n 30 --temp 1.5 --top-k 40 --top-p 0.9 --seed 4 --repeat-penalty 1.2"
    flags += " -l 7+3 -l 9-inf --ignore-eos --logprobs 1"
    _, out, error = forerun("run", tiny(), "Hello", "--raw", "--json", *flags.split())
    assert "reply: " not in error
    options = {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "seed": 4, "repetition_penalty": 1.2, "ignore_eos": True}
    expected = llm.generate("Hello", max_tokens=30, logit_bias={7: 3, 9: float("-inf")}, **options)
    reply = json.loads(out)
    assert (reply["text"], reply["token_ids"], reply["finish_reason"]) == (expected.text, expected.token_ids, "length")
    assert reply["timings"]["predicted_n"] == len(reply["logprobs"]) == 30


@pytest.mark.parametrize("piped", [False, True])
def test_a_document_follows_the_prompt(tiny, llm, tmp_path, piped):
    document = "naïve\r\nfox\r\n".encode("utf-16")
    (tmp_path / "file").write_bytes(document)
    source = [] if piped else ["-f", tmp_path / "file"]
    flags = ["--system", "Be brief.", "--no-think", "-n", 9, "--json", *source]
    _, out, _ = forerun("run", tiny(), "Summarise", *flags, stdin=document if piped else b"")
    messages = [{"role": "system", "content": "Be brief."}, *user("Summarise\n\nnaïve\nfox\n")]
    expected = llm.chat(messages, max_tokens=9, chat_template_kwargs={"enable_thinking": False})
    reply = json.loads(out)
    assert reply["token_ids"] == expected.token_ids
    assert reply["timings"]["prompt_n"] == expected.timings.cache_n + expected.timings.prompt_n


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.gguf", "Hi"], "absent.gguf does not exist"),
        (["run", "MODEL"], "prompt is empty"),
        (["run", "MODEL", "-f", "absent.txt"], "Cannot read absent.txt"),
        (["run", "MODEL", "Hi", "-f", os.devnull], "is empty"),
        (["run", "MODEL", "Hi", "--encoding", "base64"], "--encoding must be"),
        (["run", "MODEL", "word " * 40, "-c", "20"], "context holds 20"),
        (["run", "MODEL", "Hi", "--top-p", "7"], "top_p (--top-p) must be"),
        (["run", "MODEL", "Hi", "-c", "2000000000"], "Not enough memory"),
        (["run", "MODEL", "Hi", "--raw", "--system", "x"], "--raw skips"),
        (["run", "MODEL", "Hi", "--frobnicate"], "No such option"),
        (["run", "-m", "MODEL", "-p", "Hi"], "Unlike llama.cpp"),
        (["run", "MODEL", "Hi", "--logprobs", "1"], "needs --json"),
        (["convert", "MODEL", "out.gguf", "--quant", "q3_k_m"], "for another type, load a GGUF"),
        (["run", "MODEL", "Why", "not?"], "in quotes"),
        (["convert", "MODEL", "x" * 300], "too long"),
        (["perplexity", "MODEL", "."], "Cannot read ."),
    ],
)
def test_a_mistake_exits_2_with_a_message(tiny, tmp_path, arguments, message):
    status, out, error = forerun(*(tiny() if a == "MODEL" else a for a in arguments), cwd=tmp_path)
    assert (status, out) == (2, "")
    assert message in error
    assert "Traceback" not in error
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="its names cannot hold control characters")
def test_inspect_spells_out_control_characters(tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "a\x1b[2J")
    assert r"a\x1b[2J" in forerun("inspect", model)[1]


def test_convert_inspect_and_perplexity(tiny, tmp_path):
    model = tmp_path / "model.gguf"
    assert forerun("convert", tiny("qwen3"), model, "--quant", "q4_0")[0] == 0
    facts = json.loads(forerun("inspect", model, "--json", "-c", 100)[1])
    assert (facts["family"], facts["tensor_types"]) == ("qwen3", {"Q4_0": 14, "F32": 9, "Q8_0": 1})
    assert facts["kv_bytes"] == 100 * 2 * 2 * 2 * 48 * 2  # layers, keys and values, heads, size, bytes
    (tmp_path / "text").write_text("".join(AWKWARD_TEXTS), encoding="utf-8")
    assert (
        "(30 tokens in 2 chunks of 32)" in forerun("perplexity", model, tmp_path / "text", "-c", 32, "--chunks", 2)[1]
    )


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX limits")
def test_a_full_disk_leaves_no_half_written_file(tiny, tmp_path):
    import resource

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    status, _, error = forerun("convert", tiny(), tmp_path / "model.gguf", preexec_fn=limit)
    assert status == 2
    assert "Cannot write" in error
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("how", ["interrupt", "close the pipe"])
def test_a_stopped_run_ends_quietly(tiny, how):
    command = [*FORERUN, "run", tiny(max_position_embeddings=10**6), "Hi", "--ignore-eos", "--temp", "2"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        if how == "interrupt":
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        assert b"Error" not in process.stderr.read()
    assert process.returncode == (130 if how == "interrupt" else 1)


def test_a_slow_prompt_shows_progress(tiny, monkeypatch, capsys):
    monkeypatch.setattr(output, "_QUIET_SECONDS", 0)
    with output.progress("Reading", log_seconds=0) as report:
        list(LLM(tiny(), batch_size=50).stream([1] * 100, max_tokens=1, on_prompt_progress=report))
    assert capsys.readouterr().err.endswith("Reading: 0%\nReading: 50%\n")


def test_an_idle_pipe_on_standard_input_is_pointed_out(tiny):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*FORERUN, "run", tiny(), "-n", "1"], **pipes) as process:
        assert b"Waiting for standard input" in process.stderr.readline()
        process.communicate(b"Hi")
    assert process.returncode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(("redirection", "status"), [("<&-", 0), (">&-", 0), ("2>&-", 0), (">/dev/full", 2)])
def test_closed_and_full_streams_give_no_traceback(tiny, redirection, status):
    command = ["sh", "-c", f'"$@" {redirection}', "sh", *FORERUN, "run", tiny(), "Hi", "-n", "2", "--json"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == status
    assert b"Traceback" not in done.stderr
    assert not done.stdout or json.loads(done.stdout)["finish_reason"] == "length"
