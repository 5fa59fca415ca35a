"""Sends a server good, bad and abandoned requests for minutes. Fails if its memory grows or it is ever at fault."""

import argparse
import contextlib
import http.client
import json
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil
from servers import FORERUN_SERVE, server

WORDS = ["the", "river", "counts", "seven", "blue", "ideas", "数", "🙂", "<|im_end|>", "\n", "def", "x", "=", "1"]
BAD_BODIES = [b"", b"{", b"[" * 9999, b"\xff\xfe", b'{"messages": 5}', b'{"messages": [{"role": 1}]}']
BAD_FIELDS = [{"n": 0}, {"temperature": "hot"}, {"tools": [{}]}, {"logit_bias": {"-1": 1}}, {"spec_type": "?"}]
MOST_GROWTH = 0.03


def request(rng: random.Random) -> dict[str, Any]:
    length = 5000 if rng.random() < 0.03 else rng.randrange(1, 80)
    system = {"role": "system", "content": "Be brief. " * rng.choice([0, 20, 40])}
    return {
        "messages": [system, {"role": "user", "content": " ".join(rng.choices(WORDS, k=length))}],
        "max_tokens": rng.randrange(1, 40),
        "temperature": rng.choice([0, 1]),
        "n": rng.choice([1, 1, 1, 2]),
        "logprobs": rng.random() < 0.2,
        "stream": rng.random() < 0.5,
    }


def visit(address: str, rng: random.Random) -> str:
    kind, fields = rng.choice(["good", "good", "good", "bad field", "bad body", "leaves", "cut off"]), request(rng)
    fields |= rng.choice(BAD_FIELDS) if kind == "bad field" else {}
    fields |= {"max_tokens": None, "ignore_eos": True} if kind == "leaves" else {}
    body = rng.choice(BAD_BODIES) if kind == "bad body" else json.dumps(fields).encode()
    with contextlib.closing(http.client.HTTPConnection(address, timeout=300)) as connection:
        connection.request("POST", "/v1/chat/completions", body, {"Content-Length": len(body) + (kind == "cut off")})
        if kind in ("leaves", "cut off"):
            time.sleep(rng.random())
            return kind
        response = connection.getresponse()
        return "500 in a stream" if b'data: {"error"' in response.read() else str(response.status)


def client(address: str, seed: int, deadline: float) -> Counter[str]:
    rng, outcomes = random.Random(seed), Counter[str]()
    while time.monotonic() < deadline:
        outcomes[visit(address, rng)] += 1
    return outcomes


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("model")
    options.add_argument("--minutes", type=float, default=10)
    options.add_argument("--clients", type=int, default=8)
    arguments = options.parse_args()
    seconds, samples = 60 * arguments.minutes, []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(arguments.clients) as pool:
        flags = ["-c", 2048, "--cache-ram", 64, "--cache-dir", folder, "--cache-disk", 128]
        with server([*FORERUN_SERVE, arguments.model, *flags]) as running:
            address, deadline = running.url.removeprefix("http://"), time.monotonic() + seconds
            clients = [pool.submit(client, address, seed, deadline) for seed in range(arguments.clients)]
            process = psutil.Process(running.pid)
            for _ in range(10):
                time.sleep(seconds / 10)
                samples.append(sum(each.memory_info().rss for each in (process, *process.children())) >> 20)
            outcomes = sum((each.result() for each in clients), Counter[str]())
    print(f"Outcomes: {dict(outcomes)}\nResident MiB, at each tenth of the time: {samples}")
    if not outcomes["200"] or any(outcome.startswith("5") for outcome in outcomes):
        sys.exit("The server was at fault.")
    if samples[-1] > (1 + MOST_GROWTH) * samples[4]:
        sys.exit("Memory grew in the second half.")


if __name__ == "__main__":
    main()
