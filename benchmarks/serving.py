"""Races concurrent streams against llama-server, and one stream over HTTP against the Python API."""

import json
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from common import machine, parser, peer_program, ratio, table_head, table_row
from replies import read_prompts
from servers import FORERUN_SERVE, LOOPBACK, server

from forerun import LLM

Ask = Callable[[str, int], int]  # given a prompt and a limit, it returns how many tokens it got


def over_http(url: str, prompt: str, tokens: int) -> int:
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    with LOOPBACK.open(f"{url}/v1/chat/completions", json.dumps(body).encode()) as response:
        events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
    return int(events[-1]["usage"]["completion_tokens"])


def in_python(llm: LLM, prompt: str, tokens: int) -> int:
    return len(llm.chat([{"role": "user", "content": prompt}], max_tokens=tokens, temperature=0).token_ids)


def total_rate(ask: Ask, prompts: list[str], tokens: int) -> float:
    """Reply tokens per second of wall time, from sending all the prompts at once to the last token."""
    started = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        return sum(pool.map(ask, prompts, [tokens] * len(prompts))) / (time.perf_counter() - started)


def race(title: str, engines: dict[str, Ask], rounds: list[list[str]], tokens: int, against: str) -> None:
    """The ratios are to the fastest engine whose name starts with `against`."""
    rates = {name: list[float]() for name in engines}
    for ask in engines.values():
        ask("Hello", 8)
    for index, prompts in enumerate(rounds):
        for name in list(engines)[:: -1 if index % 2 else 1]:
            rates[name].append(total_rate(engines[name], prompts, tokens))
    best = max((name for name in rates if name.startswith(against)), key=lambda name: statistics.median(rates[name]))
    table_head(title, "Tokens/s", f"Against {best}")
    for name, each in rates.items():
        table_row(name, f"{statistics.median(each):.1f}", ratio(each, rates[best]))


def main() -> None:
    options = parser(__doc__)
    options.add_argument("model", type=Path, metavar="MODEL.gguf")
    options.add_argument("prompts", type=Path, metavar="PROMPTS.jsonl", help='lines such as {"turns": ["A question"]}')
    options.add_argument("--streams", type=int, default=8)
    options.add_argument("--rounds", type=int, default=5)
    options.add_argument("-n", "--tokens", type=int, default=128, help="longest reply")
    arguments = options.parse_args()
    model, threads, streams, rounds = arguments.model, arguments.threads, arguments.streams, arguments.rounds
    prompts = read_prompts(arguments.prompts, streams * rounds)
    ours = [*FORERUN_SERVE, model, "-t", threads, "-c", 4096]
    peer = [peer_program(arguments.peer, "llama-server"), "-m", model, "-t", threads, "-ngl", 0, "--offline"]
    peer += ["-np", streams, "-c", 4096 * streams]
    commands = {
        "Forerun": ours,
        "Forerun, no drafts": [*ours, "--spec-type", "none"],
        "llama-server -fa off": [*peer, "-fa", "off"],
        "llama-server -fa on": [*peer, "-fa", "on"],
    }
    print(machine(threads))
    with ExitStack() as stack:
        urls = {name: stack.enter_context(server(command)).url for name, command in commands.items()}
        engines: dict[str, Ask] = {name: partial(over_http, url) for name, url in urls.items()}
        race(f"{streams} streams", engines, [prompts[i::rounds] for i in range(rounds)], arguments.tokens, "llama")
    with server(ours) as alone:
        llm = LLM(model, threads=threads, ctx_size=4096)
        engines = {"HTTP": partial(over_http, alone.url), "Python": partial(in_python, llm)}
        race("One stream", engines, [[prompt] for prompt in prompts[::2]], arguments.tokens, "Python")


if __name__ == "__main__":
    main()
