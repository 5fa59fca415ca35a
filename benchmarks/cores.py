"""Simulates more cores than this machine has: it records the tasks of real passes, and replays them on N cores."""

import argparse
import heapq
import json
import math
import random
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from common import machine, table_head, table_row

from forerun import LLM, ForerunError
from forerun.backends.thread_tuner import ThreadTuner

PREFILLED = 512
_DECODES_FOR_A_PREFILL = 5  # they are short, and so noisier
_WARM_UP = 3  # steps


class Stage(NamedTuple):
    serial: float  # seconds before it on the calling thread, in native code or in Python
    nbytes: int
    tasks: Sequence[float]


class Run(NamedTuple):
    threads: int
    traced: bool


@dataclass(frozen=True)
class Machine:
    speeds: Sequence[float]  # of each core, against this machine's
    barrier: float  # seconds for each stage
    bandwidth: float = math.inf  # bytes per second

    def seconds(self, stages: Sequence[Stage]) -> float:
        serial = sum(stage.serial for stage in stages)
        return serial + sum(self._parallel_seconds(stage) for stage in stages if stage.tasks)

    def _parallel_seconds(self, stage: Stage) -> float:
        return self.barrier + max(self._makespan(stage.tasks), stage.nbytes / self.bandwidth)

    def _makespan(self, tasks: Sequence[float]) -> float:
        """Shares and steals as csrc/thread_pool.cpp does."""
        cores = len(self.speeds)
        bounds = [math.ceil(len(tasks) * core / cores) for core in range(cores + 1)]
        shares = [deque(tasks[bounds[core] : bounds[core + 1]]) for core in range(cores)]
        offsets = [1 << power for power in range((cores - 1).bit_length())]
        # At equal times, those with a share of their own go first.
        free = sorted((0.0, not shares[core], core) for core in range(cores))
        now = 0.0
        while free:
            now, _, core = heapq.heappop(free)
            victims = [shares[(core + offset) % cores] for offset in offsets] + (shares if core == 0 else [])
            if shares[core]:
                task = shares[core].popleft()
            elif victim := next(filter(None, victims), None):
                task = victim.pop()
            else:
                continue
            heapq.heappush(free, (now + task / self.speeds[core], not shares[core], core))
        return now


class Recorder:
    """Makes each of the engine's steps in the next way of a plan. A step lasts until the next one begins."""

    def __init__(self, llm: LLM) -> None:
        self._llm, self._stepper = llm, llm._engine._stepper
        self._program: Any = llm._engine.model.backbone.program
        self._step = self._stepper.step
        self._stepper.step = self._planned_step
        self._plan: deque[Run | None] = deque()
        self._finish: Callable[[], list[Stage]] | None = None
        self._steps: list[list[Stage]] = []

    def decode(self, runs: Sequence[Run], depth: int) -> list[list[Stage]]:
        warm_up = [None] * (math.ceil(depth / PREFILLED) + _WARM_UP)
        return self._record(depth, [*warm_up, *runs, None])

    def prefill(self, runs: Sequence[Run]) -> list[list[Stage]]:
        return [step for run in runs for step in self._record(PREFILLED, [run, None])]

    def _record(self, prompt_length: int, plan: Sequence[Run | None]) -> list[list[Stage]]:
        self._plan, self._steps = deque(plan), []
        prompt = [random.randrange(10, 250) for _ in range(prompt_length)]
        self._llm.generate(prompt, max_tokens=len(plan), ignore_eos=True, temperature=0)
        if self._plan:
            raise SystemExit("The model's context ended first. Lower --depth or --turns, or name fewer thread counts.")
        return self._steps

    def _planned_step(self, *arguments: Any, **keywords: Any) -> None:
        if self._finish:
            self._steps.append(self._finish())
        run = self._plan.popleft() if self._plan else None
        threads = run.threads if run else 1
        self._program._all_threads, self._program._tuners = threads, [ThreadTuner([threads])] * 2
        self._finish = None
        if run and run.traced:
            self._program.pool.start_trace()
            self._finish = self._traced
        elif run:
            self._finish = partial(self._timed, time.perf_counter())
        self._step(*arguments, **keywords)

    def _traced(self) -> list[Stage]:
        return [Stage(stage.serial, stage.nbytes, stage.tasks) for stage in self._program.pool.finish_trace()]

    def _timed(self, started: float) -> list[Stage]:
        return [Stage(time.perf_counter() - started, 0, [])]


def simulated(threads: int, arguments: argparse.Namespace) -> Machine:
    slow = min(arguments.slow_cores, threads - 1)
    barrier = 1 + threads / 16 if arguments.barrier is None else arguments.barrier
    return Machine([1.0] * (threads - slow) + [arguments.slow_speed] * slow, barrier * 1e-6, arguments.bandwidth * 1e9)


def speed_ups(steps: Sequence[list[Stage]], runs: Sequence[Run], arguments: argparse.Namespace) -> dict[Run, float]:
    """Over the step on one thread, which is the first of each turn."""
    seconds = [simulated(runs[n % len(runs)].threads, arguments).seconds(step) for n, step in enumerate(steps)]
    turns = [seconds[start : start + len(runs)] for start in range(0, len(seconds), len(runs))]
    return {run: statistics.median(turn[0] / turn[index] for turn in turns) for index, run in enumerate(runs)}


def at_least(least: float, kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not kind(text) >= least:  # NaN is not
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return kind(text)

    return number


def parse_arguments() -> argparse.Namespace:
    count, whole = at_least(1, int), at_least(0, int)
    duration, speed = at_least(0, float), at_least(0.01, float)
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("model")
    options.add_argument("-t", "--threads", type=count, nargs="+", required=True)
    options.add_argument("--json", action="store_true", help="print the efficiencies, as a line for each count")
    options.add_argument("--barrier", type=duration, help="microseconds; by default 1, and 1 more for every 16 threads")
    options.add_argument("--bandwidth", type=speed, default=math.inf, help="GB/s of all cores together")
    options.add_argument("--slow-cores", type=whole, default=0, help="how many of the cores are of a slower kind")
    options.add_argument("--slow-speed", type=speed, default=0.5, help="theirs, as a share of a fast core's")
    options.add_argument("--real", action="store_true", help="also run on that many real threads, to check the replay")
    options.add_argument("--depth", type=count, default=128, help="tokens before those that are decoded")
    options.add_argument("--turns", type=count, default=3)
    return options.parse_args()


def main() -> None:
    arguments = parse_arguments()
    llm = LLM(arguments.model, threads=max(arguments.threads), spec_type="none", cache_ram=0, batch_size=PREFILLED)
    recorder = Recorder(llm)
    runs = [Run(1, traced=False), *(Run(threads, traced=True) for threads in arguments.threads)]
    if arguments.real:
        runs += [Run(threads, traced=False) for threads in arguments.threads]
    recorder.prefill(runs[-1:])  # touches the memory that the others use
    steps = {
        "decode": recorder.decode(runs * arguments.turns * _DECODES_FOR_A_PREFILL, arguments.depth),
        "prefill": recorder.prefill(runs * arguments.turns),
    }
    gains = {work: speed_ups(each, runs, arguments) for work, each in steps.items()}

    if not arguments.json:
        print(machine(1))
        table_head("Cores", "Decode", "Its efficiency", "Prefill", "Its efficiency")
    for run in runs[1:]:
        capacity = sum(simulated(run.threads, arguments).speeds)
        efficiencies = {work: min(1, gains[work][run] / capacity) for work in gains}
        if arguments.json:
            print(json.dumps({"threads": run.threads, "simulated": run.traced, **efficiencies}))
        else:
            cells = [cell for work in gains for cell in (f"{gains[work][run]:.2f}x", f"{efficiencies[work]:.0%}")]
            table_row(f"{run.threads}, {'simulated' if run.traced else 'real'}", *cells)


if __name__ == "__main__":
    try:
        main()
    except ForerunError as error:
        raise SystemExit(str(error)) from None
