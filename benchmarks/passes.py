"""Races decoding, a 4-row pass and a 512-token prefill against llama-bench, with speculation off."""

import json
import multiprocessing
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

from common import machine, parser, peer_program, ratio, table_head, table_row

from forerun import LLM, ForerunError
from forerun.jobs.describe import describe
from forerun.speculation.draft_mtp import DraftMtp
from forerun.speculation.protocol import DraftRequest

Result = TypeVar("Result")

DECODED, VERIFIED, PREFILLED = 64, 4, 512
# For each race: the tokens in one repetition, the repetitions in a turn, and llama-bench's flags.
RACES = {
    "decode": (DECODED, 1, ["-p", "0", "-n", str(DECODED)]),
    "4-row pass": (VERIFIED, 20, ["-p", str(VERIFIED), "-n", "0"]),
    "prefill 512": (PREFILLED, 1, ["-p", str(PREFILLED), "-n", "0"]),
}


def random_ids(count: int) -> list[int]:
    return [random.randrange(100, 300) for _ in range(count)]


def our_turn(model: Path, race: str, threads: int) -> float:
    """Tokens per second through the public API, so Python and sampling count."""
    tokens, repetitions, _ = RACES[race]
    llm = LLM(model, threads=threads, spec_type="none", cache_ram=0)
    work: Callable[[], object] = {
        "decode": lambda: llm.generate(random_ids(1), max_tokens=tokens, temperature=0, ignore_eos=True),
        "4-row pass": lambda: llm.logits(random_ids(tokens)),
        "prefill 512": lambda: llm.generate(random_ids(tokens), max_tokens=1, temperature=0),
    }[race]
    work()  # llama-bench warms up too
    started = time.perf_counter()
    for _ in range(repetitions):
        work()
    return tokens * repetitions / (time.perf_counter() - started)


def peer_turn(bench: Path, model: Path, race: str, threads: int) -> float:
    """The better of flash attention on and off."""
    _, repetitions, flags = RACES[race]
    command = [bench, "-m", model, "-t", threads, "-r", repetitions, "-fa", "0,1", "-ngl", 0, "-o", "json", *flags]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"llama-bench failed on {model}:\n{done.stderr[-1000:]}")
    return max(float(result["avg_ts"]) for result in json.loads(done.stdout))


def draft_step_cost(model: Path, threads: int) -> float:
    """A step of the MTP head over a plain step. The prompt's tokens are scattered, which is the dearest case."""
    llm, draft, seconds = LLM(model, threads=threads), DraftMtp.draft, []
    prompt = random.sample(range(describe(model, None, "f16", None)["vocab_size"]), PREFILLED)

    def timed(drafter: DraftMtp, requests: Sequence[DraftRequest]) -> list[list[int]]:
        started, drafts = time.perf_counter(), draft(drafter, requests)
        if drafts[0]:
            seconds.append((time.perf_counter() - started) / len(drafts[0]))
        return drafts

    options: Any = {"max_tokens": DECODED, "temperature": 0, "ignore_eos": True}
    with mock.patch.object(DraftMtp, "draft", timed):
        llm.generate(prompt, spec_type="draft-mtp", spec_n_max=VERIFIED - 1, **options)
    plain = llm.generate(prompt, spec_type="none", **options).timings.predicted_per_token_ms
    return 1000 * statistics.mean(seconds[1:]) / plain  # the first round also reads the end of the prompt


def peak_memory(model: Path, threads: int) -> int:
    import resource

    LLM(model, threads=threads, spec_type="none").generate(random_ids(PREFILLED), max_tokens=DECODED, ignore_eos=True)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def in_new_process(function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def main() -> None:
    options = parser(__doc__)
    options.add_argument("models", type=Path, nargs="+", metavar="MODEL.gguf")
    options.add_argument("--pairs", type=int, default=5, help="turns of each engine in each race")
    options.add_argument("--race", choices=RACES, action="append", help="run only these")
    arguments = options.parse_args()
    bench, threads = peer_program(arguments.peer, "llama-bench"), arguments.threads
    try:
        facts = {model: describe(model, None, "f16", PREFILLED + DECODED) for model in arguments.models}
    except ForerunError as error:
        sys.exit(str(error))

    print(machine(threads))
    table_head("Model", "Work", "Forerun, tokens/s", "llama.cpp, tokens/s", "Ratio (range)")
    for model in arguments.models:
        for race in arguments.race or RACES:
            ours, theirs = [], []
            for _ in range(arguments.pairs):
                ours.append(in_new_process(our_turn, model, race, threads))
                theirs.append(peer_turn(bench, model, race, threads))
            speeds = (f"{statistics.median(values):.1f}" for values in (ours, theirs))
            table_row(model.stem, race, *speeds, ratio(ours, theirs))

    if headed := [model for model in arguments.models if facts[model]["mtp_layers"]]:
        table_head("Model", "An MTP draft step over a plain step (range)")
        for model in headed:
            costs = [in_new_process(draft_step_cost, model, threads) for _ in range(arguments.pairs)]
            table_row(model.stem, f"{statistics.median(costs):.3f} ({min(costs):.3f}-{max(costs):.3f})")

    table_head("Model", "Weights, MB", f"KV for {PREFILLED + DECODED} tokens, MB", "Peak resident, MB")
    for model in arguments.models:
        sizes = (facts[model]["weight_bytes"], facts[model]["kv_bytes"], in_new_process(peak_memory, model, threads))
        table_row(model.stem, *(f"{size / 1e6:.0f}" for size in sizes))


if __name__ == "__main__":
    main()
