"""Races decoding, passes of a few rows and a 512-token prefill against llama-bench, with speculation off."""

import json
import multiprocessing
import random
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

from common import machine, parser, table_head, table_row
from race import MACHINE, OURS, Rates, Row, Track, print_rows, race, row_of
from roofline import Shape, binding

from forerun import LLM, ForerunError
from forerun.jobs.describe import describe
from forerun.options.params import ModelParams
from forerun.speculation.draft_mtp import DraftMtp
from forerun.speculation.protocol import DraftRequest

Result = TypeVar("Result")

DECODED, VERIFIED, PREFILLED = 32, (2, 3, 4, 5, 8), 512
DECODE, PREFILL = "Decode", f"Prefill of {PREFILLED}"
_PASSES_IN_A_TURN = 3


def random_ids(count: int) -> list[int]:
    return [random.randrange(100, 250) for _ in range(count)]


def _name(rows: int) -> str:
    return PREFILL if rows == PREFILLED else f"Pass of {rows} rows" if rows else DECODE


def llama_bench(track: Track, model: Path, *flags: object) -> list[dict[str, Any]]:
    command = [
        track.program("llama-bench"),
        "-m",
        model,
        "-t",
        track.threads,
        "-ngl",
        0,
        "-o",
        "json",
        *flags,
        *track.bench_flags,
    ]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"llama-bench failed on {model}:\n{done.stderr[-1000:]}")
    return list(json.loads(done.stdout))


def _rate(tokens: int, work: Callable[[], object], times: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(times):
        work()
    return tokens * times / (time.perf_counter() - started)


def _race(
    track: Track, model: Path, sizes: Sequence[int], ours: Callable[[LLM, int], float], flags: Sequence[object]
) -> Iterator[Row]:
    """`sizes` are rows in a pass, or 0 for decoding. Ours goes through the public API, so Python and sampling count."""

    def our_turn(_: object) -> Rates:
        llm.logits(random_ids(8))
        return {_name(rows): ours(llm, rows) for rows in sizes}

    def peer_turn(attention: int, _: object) -> Rates:
        tests = llama_bench(track, model, "-fa", attention, *flags)
        return {_name(test["n_prompt"]): test["avg_ts"] for test in tests}

    peers, shape = {"-fa off": partial(peer_turn, 0), "-fa on": partial(peer_turn, 1)}, Shape(model)
    with LLM(model, threads=track.threads, spec_type="none", cache_ram=0) as llm:
        results = race({MACHINE: track.probe, OURS: our_turn}, peers, range(track.pairs), list(map(_name, sizes)))
    for rows in sizes:
        demand = shape.one_pass(rows, 1 if rows == PREFILLED else rows) if rows else shape.one_pass(1, 1, DECODED / 2)
        seconds = [max(1, rows) / rate for rate in results[OURS][_name(rows)]]
        yield row_of(results, peers, _name(rows), model, binding([demand] * track.pairs, seconds, results[MACHINE]))


def decode(track: Track, model: Path) -> Iterator[Row]:
    def ours(llm: LLM, _: int) -> float:
        return _rate(DECODED, lambda: llm.generate(random_ids(1), max_tokens=DECODED, temperature=0, ignore_eos=True))

    return _race(track, model, [0], ours, ["-r", 1, "-p", 0, "-n", DECODED])


def few_rows(track: Track, model: Path) -> Iterator[Row]:
    def ours(llm: LLM, rows: int) -> float:
        return _rate(rows, lambda: llm.logits(random_ids(rows)), _PASSES_IN_A_TURN)

    return _race(track, model, VERIFIED, ours, ["-r", _PASSES_IN_A_TURN, "-p", ",".join(map(str, VERIFIED)), "-n", 0])


def prefill(track: Track, model: Path) -> Iterator[Row]:
    def ours(llm: LLM, rows: int) -> float:
        return _rate(rows, lambda: llm.generate(random_ids(rows), max_tokens=1, temperature=0))

    # Both warm up with a pass of 8 rows, which touches every weight. Its own warm-up would be a whole prefill.
    usage = subprocess.run([track.program("llama-bench"), "--help"], capture_output=True, text=True).stdout
    no_warmup = ["--no-warmup"] if "--no-warmup" in usage else ["--warmup", 0]  # forks spell it differently
    return _race(track, model, [PREFILLED], ours, ["-r", 1, *no_warmup, "-p", f"8,{PREFILLED}", "-n", 0])


def draft_step_cost(model: Path, threads: int) -> float:
    """A step of the MTP head over a plain step. The prompt's tokens are scattered, which is the dearest case."""
    llm, draft, seconds = LLM(model, threads=threads), DraftMtp.draft, []
    prompt = random.sample(range(describe(model, ModelParams())["vocab_size"]), PREFILLED)

    def timed(drafter: DraftMtp, requests: Sequence[DraftRequest]) -> list[list[int]]:
        started, drafts = time.perf_counter(), draft(drafter, requests)
        if drafts[0]:
            seconds.append((time.perf_counter() - started) / len(drafts[0]))
        return drafts

    options: Any = {"max_tokens": 2 * DECODED, "temperature": 0, "ignore_eos": True}
    with mock.patch.object(DraftMtp, "draft", timed):
        llm.generate(prompt, spec_type="draft-mtp", spec_n_max=3, **options)
    plain = llm.generate(prompt, spec_type="none", **options).timings.predicted_per_token_ms
    return 1000 * statistics.mean(seconds[1:]) / plain  # the first round also reads the end of the prompt


def peak_memory(model: Path, threads: int) -> int:
    """The system counts the parent's peak too, so this must run before that has loaded anything."""
    import resource

    LLM(model, threads=threads, spec_type="none").generate(random_ids(PREFILLED), max_tokens=DECODED, ignore_eos=True)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def in_new_process(function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def main() -> None:
    races = {"decode": decode, "rows": few_rows, "prefill": prefill}
    options = parser(__doc__)
    options.add_argument("models", type=Path, nargs="+", metavar="MODEL.gguf")
    options.add_argument("--pairs", type=int, default=5, help="turns of each engine in each race")
    options.add_argument("--race", choices=races, action="append", help="run only these")
    options.add_argument(
        "--bench-flags", type=shlex.split, default=[], help='more for llama-bench: --bench-flags="-rtr 1"'
    )
    arguments = options.parse_args()
    try:
        facts = {model: describe(model, ModelParams(ctx_size=PREFILLED + DECODED)) for model in arguments.models}
    except ForerunError as error:
        sys.exit(str(error))

    print(machine(threads := arguments.threads))
    table_head("Model", "Weights, MB", f"KV for {PREFILLED + DECODED} tokens, MB", "Peak resident, MB")
    for model in arguments.models:
        sizes = (facts[model]["weight_bytes"], facts[model]["kv_bytes"], in_new_process(peak_memory, model, threads))
        table_row(model.stem, *(f"{size / 1e6:.0f}" for size in sizes))

    track = Track(arguments.peer, threads, arguments.pairs, arguments.bench_flags)
    chosen = [races[name] for name in arguments.race or races]
    print_rows([row for model in arguments.models for run in chosen for row in run(track, model)])

    if headed := [model for model in arguments.models if facts[model]["mtp_layers"]]:
        table_head("Model", "An MTP draft step over a plain step (range)")
        for model in headed:
            costs = [draft_step_cost(model, threads) for _ in range(arguments.pairs)]
            table_row(model.stem, f"{statistics.median(costs):.3f} ({min(costs):.3f}-{max(costs):.3f})")


if __name__ == "__main__":
    main()
