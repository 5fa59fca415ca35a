"""What trained heads are worth: how often their first token is accepted, here and in llama.cpp, and their speed."""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common import machine, peer_program, table_head, table_row
from servers import LOOPBACK, server
from speculation import choose_prompts

from forerun import LLM
from forerun.jobs.prompts import Prompt
from forerun.system import default_threads

Counts = tuple[int, int]  # accepted, drafted


def chat(prompt: Prompt) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt.text}]


def acceptance_row(name: str, prompts: Sequence[Prompt], counts: Sequence[Counts]) -> None:
    tasks = defaultdict[str, list[Counts]](list)
    for prompt, pair in zip(prompts, counts, strict=True):
        tasks[prompt.category].append(pair)
    table_row(name, *(f"{sum(a for a, _ in own) / sum(d for _, d in own):.1%}" for own in (counts, *tasks.values())))


def peer_counts(arguments: argparse.Namespace, head: Path, prompts: Sequence[list[int]]) -> list[Counts]:
    command = [peer_program(arguments.peer, "llama-server"), "--offline", "-m", arguments.model, "-md", head]
    command += ["--spec-type", "draft-eagle3", "--spec-draft-n-max", 1, "--spec-draft-p-min", 0]
    counts = []
    with server([*command, "-t", arguments.threads, "-c", 4096, "-np", 1, "-fa", "on"]) as peer:
        for ids in prompts:
            body = {"prompt": ids, "n_predict": arguments.tokens, "temperature": 0, "cache_prompt": False}
            with LOOPBACK.open(f"{peer.url}/completion", json.dumps(body).encode()) as response:
                timings = json.load(response)["timings"]
            counts.append((timings.get("draft_n_accepted", 0), timings.get("draft_n", 0)))
    return counts


def acceptance(arguments: argparse.Namespace, models: dict[Path, LLM], prompts: Sequence[Prompt]) -> None:
    table_head("First token accepted", "All", *dict.fromkeys(prompt.category for prompt in prompts))
    for head, llm in models.items():
        kind = "draft-eagle3" if "draft-eagle3" in llm._runtime.drafters.named else "draft-mtp"
        settings: Any = {"max_tokens": arguments.tokens, "temperature": 0, "spec_type": kind, "spec_n_max": 1}
        replies = llm.generate_batch(map(chat, prompts), **settings)
        acceptance_row(head.name, prompts, [(r.timings.draft_n_accepted, r.timings.draft_n) for r in replies])
        if arguments.peer and kind == "draft-eagle3":
            ids = [llm._runtime.builder.template.encode(chat(prompt)) for prompt in prompts]
            acceptance_row(f"{head.name} in llama.cpp", prompts, peer_counts(arguments, head, ids))


def speed(contestants: dict[str, tuple[LLM, str]], prompts: Sequence[Prompt], settings: Any) -> None:
    """The first contestant is plain decoding."""
    names, differing = list(contestants), 0
    spent = {name: defaultdict[str, float](float) for name in names}
    for index, prompt in enumerate(prompts):
        texts = set()
        for name in names[index % len(names) :] + names[: index % len(names)]:
            llm, kind = contestants[name]
            reply = llm.chat(chat(prompt), spec_type=kind, seed=index, **settings)
            spent[name][prompt.category] += reply.timings.predicted_ms
            texts.add(tuple(reply.token_ids))
        differing += len(texts) > 1
    plain = spent[names[0]]
    table_head("Speed-up", "All", *plain)
    for name in names[1:]:
        gains = [plain[task] / milliseconds for task, milliseconds in spent[name].items()]
        table_row(name, *(f"{gain:.2f}x" for gain in (statistics.geometric_mean(gains), *gains)))
    print(f"\nPrompts whose replies differ: {differing} of {len(prompts)}")


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("model", type=Path, metavar="MODEL.gguf")
    options.add_argument("prompts", type=Path, metavar="PROMPTS.jsonl")
    options.add_argument("heads", type=Path, nargs="+", metavar="HEAD.gguf")
    options.add_argument("--peer", type=Path, help="a folder with llama.cpp's programs, or above it")
    options.add_argument("--only", choices=["acceptance", "speed"])
    options.add_argument("--start", type=int, default=0, choices=range(5), help="which fifth of the prompts to use")
    options.add_argument("--count", type=int, default=8, help="prompts of each task")
    options.add_argument("--temp", type=float, default=0, help="for the speeds")
    options.add_argument("-n", "--tokens", type=int, default=128)
    options.add_argument("-t", "--threads", type=int, default=default_threads())
    arguments = options.parse_args()

    def load(head: Path | None = None) -> LLM:
        return LLM(
            arguments.model, spec_draft_model=head or "none", threads=arguments.threads, ctx_size=4096, cache_ram=0
        )

    prompts = choose_prompts([arguments.prompts], arguments.start, arguments.count)
    models = {head: load(head) for head in arguments.heads}
    print(machine(arguments.threads))
    if arguments.only != "speed":
        acceptance(arguments, models, prompts)
    if arguments.only != "acceptance":
        contestants = {"none": (alone := load(), "none"), "auto": (alone, "auto")}
        contestants |= {f"auto with {head.name}": (llm, "auto") for head, llm in models.items()}
        speed(contestants, prompts, {"max_tokens": arguments.tokens, "temperature": arguments.temp})


if __name__ == "__main__":
    main()
