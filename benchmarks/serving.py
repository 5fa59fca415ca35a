"""Races concurrent streams against llama-server, and one stream over HTTP against the Python API."""

import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from common import machine, parser, ratio
from race import MACHINE, OURS, Rates, Row, Track, in_turns, print_rows, race, row_of
from replies import PEER_DRAFTERS
from roofline import Demand, Shape, binding
from servers import FORERUN_SERVE, server, servers, streamed_chat
from speculation import choose_prompts

from forerun import LLM
from forerun.jobs.prompts import Prompt

STREAMS, EIGHT_STREAMS = 8, "Eight streams"
_TOKENS, _CONTEXT = 128, 1024
_LONGEST_PROMPT = 1000  # characters; with longer ones, this would mostly time prefill


def _all_at_once(url: str, shape: Shape, prompts: Sequence[Prompt]) -> Rates:
    """Reply tokens per second, from sending the prompts to the last token."""
    started = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(lambda prompt: streamed_chat(url, prompt.text, _TOKENS), prompts))
    seconds = time.perf_counter() - started
    needs = [shape.one_pass(reply.prompt_tokens + reply.tokens, reply.tokens) for reply in replies]
    demand = Demand(*map(sum, zip(*needs, strict=True)))
    demand = demand._replace(bytes_read=shape.step_bytes * max(reply.passes for reply in replies))
    return {EIGHT_STREAMS: sum(reply.tokens for reply in replies) / seconds, "seconds": seconds, **demand._asdict()}


def short_prompts(path: Path) -> list[Prompt]:
    chosen = (prompt for fifth in (0, 3, 4) for prompt in choose_prompts([path], fifth, sys.maxsize))
    return [prompt for prompt in chosen if len(prompt.text) <= _LONGEST_PROMPT]


def streams(track: Track, model: Path, prompts: Sequence[Prompt]) -> Iterator[Row]:
    peer = track.llama_server(model, "-np", STREAMS, "-c", _CONTEXT * STREAMS)
    if len(prompts) < (needed := STREAMS * track.pairs):
        sys.exit(f"This needs {needed} short prompts, and has {len(prompts)}. Give more, or lower --pairs.")
    # A unified cache clears its idle slots only if it may save them.
    settings = {name: [*flags, "--cache-ram", 0] for name, flags in PEER_DRAFTERS.items()} | {"-kvu": ["-kvu"]}
    peers = {
        f"-fa {attention}, {name}": [*peer, "-fa", attention, *flags]
        for attention in ("off", "on")
        for name, flags in settings.items()
    }
    rounds = [prompts[start : start + STREAMS] for start in range(0, needed, STREAMS)]
    with servers({OURS: [*FORERUN_SERVE, model, "-t", track.threads, "-c", _CONTEXT], **peers}) as urls:
        for url in urls.values():
            streamed_chat(url, "Hello", 8)
        turns = {name: partial(_all_at_once, url, Shape(model)) for name, url in urls.items()}
        results = race({MACHINE: track.probe, OURS: turns.pop(OURS)}, turns, rounds, [EIGHT_STREAMS])
    demands = list(map(Demand, *(results[OURS][field] for field in Demand._fields)))
    yield row_of(results, peers, EIGHT_STREAMS, model, binding(demands, results[OURS]["seconds"], results[MACHINE]))


def cost_of_http(model: Path, threads: int, prompts: Sequence[Prompt]) -> str:
    def in_python(prompt: Prompt) -> Rates:
        started = time.perf_counter()
        llm.chat([{"role": "user", "content": prompt.text}], max_tokens=_TOKENS, temperature=0)
        return {"rate": 1 / (time.perf_counter() - started)}

    def over_http(prompt: Prompt) -> Rates:
        return {"rate": 1 / streamed_chat(url, prompt.text, _TOKENS).last}

    llm = LLM(model, threads=threads, ctx_size=_CONTEXT)
    with server([*FORERUN_SERVE, model, "-t", threads, "-c", _CONTEXT]) as (url, _):
        results = in_turns({"HTTP": over_http, "Python": in_python}, [Prompt("Hello"), *prompts])
    return ratio(results["HTTP"]["rate"][1:], results["Python"]["rate"][1:])


def main() -> None:
    options = parser(__doc__)
    options.add_argument("model", type=Path, metavar="MODEL.gguf")
    options.add_argument("prompts", type=Path, metavar="PROMPTS.jsonl", help='lines such as {"turns": ["A question"]}')
    options.add_argument("--pairs", type=int, default=5)
    arguments = options.parse_args()
    prompts = short_prompts(arguments.prompts)
    print(machine(arguments.threads))
    print_rows(list(streams(Track(arguments.peer, arguments.threads, arguments.pairs), arguments.model, prompts)))
    print(f"\nOne stream over HTTP, against LLM.chat: {cost_of_http(arguments.model, arguments.threads, prompts[:12])}")


if __name__ == "__main__":
    main()
