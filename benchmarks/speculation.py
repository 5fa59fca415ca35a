"""Races speculation types against Forerun's own plain decoding: by the clock, and by counted passes."""

import argparse
import functools
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from common import machine, table_head, table_row

from forerun import LLM
from forerun.jobs.prompts import Prompt, read_prompts
from forerun.runner.runner import Chunk, Runner
from forerun.speculation.shortlist import shortlist_of
from forerun.system import default_threads

SINGLE_TURN_TASKS = ("translation", "summarization", "qa", "math_reasoning", "rag", "code_edit")
CURVE_ROWS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 48, 65)
Pass = tuple[str, int]  # what ran, and its rows


@dataclass
class Totals:
    tokens: int = 0
    reply_ms: float = 0
    request_ms: float = 0
    drafted: int = 0
    accepted: int = 0
    differing: int = 0
    passes: Counter[Pass] = field(default_factory=Counter)


def runners(llm: LLM) -> dict[str, Runner]:
    drafter: Any = llm._runtime.drafters.named.get("draft-simple")
    return {"target": llm._engine.model.backbone} | ({"draft": drafter._runner} if drafter else {})


def count_passes(llm: LLM, log: list[Pass]) -> None:
    def counted(name: str, forward: Callable[..., Any], chunks: Sequence[Chunk]) -> Any:
        if chunks:
            log.append((name + " trimmed" * bool(chunks[0].shortlist), len(chunks[0].tokens)))
        return forward(chunks)

    for name, runner in runners(llm).items():
        runner.forward = functools.partial(counted, name, runner.forward)


def measure_costs(llm: LLM) -> dict[str, list[float]]:
    """In one-row passes of the target, at a context of 256."""
    kinds = {name: (runner, b"") for name, runner in runners(llm).items()}
    if "draft" in kinds:
        vocabulary = llm._runtime.drafters.named["draft-simple"]._vocabulary
        kinds["draft trimmed"] = (kinds["draft"][0], shortlist_of(np.arange(vocabulary.scored), vocabulary.size))

    def seconds(name: str, rows: int) -> float:
        runner, shortlist = kinds[name]
        cache, started = runner.new_cache(), time.perf_counter()
        cache.reserve(256)
        cache.keep(256)
        runner.forward(
            [Chunk(cache, range(500, 500 + rows), {"logits": rows if name == "target" else 1}, shortlist=shortlist)]
        )
        cache.keep(0)
        return time.perf_counter() - started

    return {
        name: [statistics.median(seconds(name, rows) / seconds("target", 1) for _ in range(7)) for rows in CURVE_ROWS]
        for name in kinds
    }


def price(passes: Counter[Pass], costs: dict[str, list[float]]) -> float:
    return sum(
        count * float(np.interp(rows, CURVE_ROWS, costs[name])) * max(1, rows / CURVE_ROWS[-1])
        for (name, rows), count in passes.items()
    )


def choose_prompts(paths: Sequence[Path], start: int, count: int) -> list[Prompt]:
    """Every fifth of each task from `start`, in turns. Spec-Bench's eight kinds of conversation are one task."""
    tasks = defaultdict(list)
    for text, category in (prompt for path in paths for prompt in read_prompts(path)):
        task = category if category in SINGLE_TURN_TASKS else "conversation"
        tasks[task].append(Prompt(text, task))
    return [
        prompt
        for turn in zip(*(prompts[start::5][:count] for prompts in tasks.values()), strict=False)
        for prompt in turn
    ]


def report(all_totals: dict[str, dict[str, Totals]], costs: dict[str, list[float]]) -> None:
    plain = all_totals["none"]
    general = [task for task in plain if task != "code_edit"]
    measures: dict[str, Callable[[Totals], float]] = {
        "By the clock": lambda totals: totals.reply_ms,
        "Whole requests": lambda totals: totals.request_ms,
        "By counted passes": lambda totals: price(totals.passes, costs),
    }
    for title, cost in measures.items():
        table_head(title, "Spec-Bench", *plain)
        for name, by_task in all_totals.items():
            if name != "none" and not (title == "By counted passes" and "useless" in name):
                gains = {task: cost(plain[task]) / cost(totals) for task, totals in by_task.items()}
                mean = statistics.geometric_mean([gains[task] for task in general] or [1])
                table_row(name, *(f"{gain:.2f}x" for gain in (mean, *gains.values())))
    table_head("Drafter", "Tokens/s", "Drafted", "Accepted", "Replies that differ")
    for name, by_task in all_totals.items():
        speed = statistics.geometric_mean(1000 * totals.tokens / totals.reply_ms for totals in by_task.values())
        counts = (
            sum(getattr(totals, key) for totals in by_task.values()) for key in ("drafted", "accepted", "differing")
        )
        table_row(name, f"{speed:.1f}", *counts)
    table_head("Cost of rows", *map(str, CURVE_ROWS))
    for name, curve in costs.items():
        table_row(name, *(f"{cost:.2f}" for cost in curve))


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("model", type=Path, metavar="MODEL.gguf")
    options.add_argument("prompts", type=Path, nargs="+", metavar="PROMPTS.jsonl")
    options.add_argument("--draft-model", type=Path)
    options.add_argument("--useless-model", type=Path, help="a draft model that is never right")
    options.add_argument("--start", type=int, default=0, choices=range(5), help="which fifth of the prompts to use")
    options.add_argument("--count", type=int, default=8, help="prompts of each task")
    options.add_argument("--temp", type=float, default=0)
    options.add_argument("--only", action="append", help="a drafter to run beside plain decoding; repeatable")
    options.add_argument("-n", "--tokens", type=int, default=128)
    options.add_argument("-t", "--threads", type=int, default=default_threads())
    arguments = options.parse_args()
    load = functools.partial(LLM, arguments.model, threads=arguments.threads, ctx_size=4096, cache_ram=0)
    measured = alone = load(spec_ngram_simple_size_n=3, spec_ngram_simple_size_m=3)
    drafters = {kind: (alone, kind) for kind in ("none", "auto", "ngram-simple", "ngram-mod")}
    if arguments.draft_model:
        measured = load(spec_draft_model=arguments.draft_model)
        drafters |= {"auto, draft model": (measured, "auto"), "draft-simple": (measured, "draft-simple")}
    if arguments.useless_model:
        drafters["auto, useless model"] = (load(spec_draft_model=arguments.useless_model), "auto")
    drafters = {name: drafter for name, drafter in drafters.items() if name in ("none", *(arguments.only or drafters))}

    print(machine(arguments.threads))
    costs, log = measure_costs(measured), list[Pass]()
    for llm in {llm for llm, _ in drafters.values()}:
        count_passes(llm, log)
    all_totals: dict[str, dict[str, Totals]] = {name: defaultdict(Totals) for name in drafters}
    for index, (text, task) in enumerate(choose_prompts(arguments.prompts, arguments.start, arguments.count)):
        replies, turn = {}, index % len(drafters)
        for name in [*drafters][turn:] + [*drafters][:turn]:
            llm, kind = drafters[name]
            settings: Any = {"max_tokens": arguments.tokens, "temperature": arguments.temp, "seed": index}
            # The report comes with the first token, from where passes count.
            stream = llm.stream(
                [{"role": "user", "content": text}],
                spec_type=kind,
                on_prompt_progress=lambda *_: log.clear(),
                **settings,
            )
            replies[name], totals = "".join(stream), all_totals[name][task]
            timings = stream.result.timings
            totals.tokens += timings.predicted_n - 1
            totals.reply_ms += timings.predicted_ms
            totals.request_ms += timings.prompt_ms + timings.predicted_ms
            totals.drafted += timings.draft_n
            totals.accepted += timings.draft_n_accepted
            totals.passes.update(log)
        for name, reply in replies.items():
            all_totals[name][task].differing += reply != replies["none"]
    report(all_totals, costs)


if __name__ == "__main__":
    main()
