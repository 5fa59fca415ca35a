"""Starts llama-server or Forerun's on loopback, and asks them."""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))
FORERUN_SERVE = [sys.executable, "-m", "forerun", "serve"]


class Server(NamedTuple):
    url: str
    pid: int


@contextmanager
def server(command: list[Any]) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                try:
                    LOOPBACK.open(f"http://127.0.0.1:{port}/health").close()
                    break
                except OSError:
                    time.sleep(0.2)
            else:
                sys.exit(f"This failed: {' '.join(command)}")
            yield Server(f"http://127.0.0.1:{port}", process.pid)
        finally:
            process.terminate()


@contextmanager
def servers(commands: Mapping[str, list[Any]]) -> Iterator[dict[str, str]]:
    """Their URLs, by name."""
    with ExitStack() as stack:
        yield {name: stack.enter_context(server(command)).url for name, command in commands.items()}


def _opened(url: str, body: Mapping[str, Any]) -> Any:
    return LOOPBACK.open(urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"}))


def post(url: str, body: Mapping[str, Any]) -> Any:
    with _opened(url, body) as response:
        return json.load(response)


class Streamed(NamedTuple):
    text: str
    prompt_tokens: int
    tokens: int
    passes: int  # of the target, after the first token
    first: float  # seconds from sending to the first text, by the client's clock
    last: float


def streamed_chat(url: str, prompt: str, max_tokens: int) -> Streamed:
    """Greedy."""
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    started = time.perf_counter()
    with _opened(f"{url}/v1/chat/completions", body) as response:
        lines = [(time.perf_counter() - started, line[6:]) for line in response if line.startswith(b"data: {")]
    events = [(at, json.loads(line)) for at, line in lines]
    deltas = [(at, event["choices"][0]["delta"]) for at, event in events if event["choices"]]
    pieces = [(at, text) for at, delta in deltas if (text := delta.get("content") or delta.get("reasoning_content"))]
    last, final = events[-1]
    read, tokens = final["usage"]["prompt_tokens"], final["usage"]["completion_tokens"]
    passes = tokens - 1 - final["timings"].get("draft_n_accepted", 0)
    return Streamed("".join(text for _, text in pieces), read, tokens, passes, pieces[0][0] if pieces else last, last)
