"""Races whole greedy replies against llama-server, with and without each engine's speculation."""

import json
import statistics
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from common import machine, parser, peer_program, ratio, table_head, table_row
from servers import LOOPBACK, server

from forerun import LLM, ForerunError
from forerun.textfile import read_text

Reply = tuple[str, float]  # its text, and tokens per second from the first token to the last
NGRAMS = ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", "3"]


def peer_reply(url: str, prompt: str, tokens: int) -> Reply:
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, "temperature": 0}
    with LOOPBACK.open(f"{url}/v1/chat/completions", json.dumps(body).encode()) as response:
        reply = json.load(response)
    timings = reply["timings"]
    return reply["choices"][0]["message"]["content"], 1000 * (timings["predicted_n"] - 1) / timings["predicted_ms"]


def our_reply(llm: LLM, spec_type: str, prompt: str, tokens: int) -> Reply:
    reply = llm.chat([{"role": "user", "content": prompt}], max_tokens=tokens, temperature=0, spec_type=spec_type)
    return reply.text, reply.timings.predicted_per_second


def read_prompts(path: Path, count: int) -> list[str]:
    """Evenly spaced through the file."""
    prompts = [json.loads(line)["turns"][0] for line in read_text(path).split("\n") if line.strip()]
    return [prompts[index * len(prompts) // count] for index in range(count)] if count < len(prompts) else prompts


def race(engines: dict[tuple[str, str], Callable[[str, int], Reply]], prompts: list[str], tokens: int) -> None:
    turns = [{name: reply(prompt, tokens) for name, reply in engines.items()} for prompt in prompts]
    turns = [turn for turn in turns if all(speed for _, speed in turn.values())]  # one token has no speed
    speeds = {name: [turn[name][1] for turn in turns] for name in engines}
    best = max((name for name in engines if name[0] == "llama.cpp"), key=lambda n: statistics.geometric_mean(speeds[n]))
    table_head("Engine", "Drafter", "Tokens/s", f"Against llama.cpp's best ({best[1]})", "Replies unlike plain")
    for name in engines:
        differing = sum(turn[name][0] != turn[name[0], "none"][0] for turn in turns)
        speed = f"{statistics.geometric_mean(speeds[name]):.1f}"
        table_row(*name, speed, ratio(speeds[name], speeds[best]), f"{differing} of {len(turns)}")


def main() -> None:
    options = parser(__doc__)
    options.add_argument("model", type=Path, metavar="MODEL.gguf")
    options.add_argument("prompts", type=Path, metavar="PROMPTS.jsonl", help='lines such as {"turns": ["A question"]}')
    options.add_argument("--draft-model", type=Path, metavar="DRAFT.gguf")
    options.add_argument("--count", type=int, default=12, help="prompts to use")
    options.add_argument("-n", "--tokens", type=int, default=128, help="longest reply")
    options.add_argument("--flash-attention", choices=["on", "off"], default="off", help="for llama.cpp")
    arguments = options.parse_args()
    model, draft, threads = arguments.model, arguments.draft_model, arguments.threads
    peer = [peer_program(arguments.peer, "llama-server"), "-m", model, "-t", threads, "-fa", arguments.flash_attention]
    peer_flags = {"none": [], "3-grams": NGRAMS}
    try:
        prompts, llm = read_prompts(arguments.prompts, arguments.count), LLM(model, threads=threads)
        engines = {("Forerun", "none"): partial(our_reply, llm, "none")}
        engines["Forerun", "auto"] = partial(our_reply, llm, "auto")
        if draft:
            engines["Forerun", "model"] = partial(
                our_reply, LLM(model, threads=threads, spec_draft_model=draft), "auto"
            )
            peer_flags["model"] = ["--spec-type", "draft-simple", "-md", draft, "--spec-draft-n-max", "3"]
    except ForerunError as error:
        sys.exit(str(error))
    print(machine(threads))
    with ExitStack() as stack:
        for name, flags in peer_flags.items():
            engines["llama.cpp", name] = partial(
                peer_reply,
                stack.enter_context(server([*peer, *flags, "-c", 4096, "-np", 1, "-ngl", 0, "--offline"])).url,
            )
        race(engines, prompts, arguments.tokens)


if __name__ == "__main__":
    main()
