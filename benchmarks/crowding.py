"""Speed beside a busy process, and with more threads than cores, over that on an idle machine."""

import argparse
import contextlib
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator

from common import machine, ratio, table_head, table_row
from passes import PREFILLED, random_ids

from forerun import LLM
from forerun.system import default_threads

_DECODED = 200


@contextlib.contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def seconds(llm: LLM, prompt: int, reply: int) -> float:
    started = time.perf_counter()
    llm.generate(random_ids(prompt), max_tokens=reply, ignore_eos=True, temperature=0)
    return time.perf_counter() - started


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("model")
    options.add_argument("--turns", type=int, default=5)
    arguments = options.parse_args()
    cores = default_threads()
    cases = {
        "Idle": (cores, contextlib.nullcontext),
        "Beside a busy process": (cores, busy_process),
        f"{4 * cores} threads": (4 * cores, contextlib.nullcontext),
        "One thread": (1, contextlib.nullcontext),
    }
    llms = {name: LLM(arguments.model, threads=threads, spec_type="none") for name, (threads, _) in cases.items()}
    decode, prefill = defaultdict[str, list[float]](list), defaultdict[str, list[float]](list)
    for _ in range(arguments.turns):
        for name, (_, surroundings) in cases.items():
            with surroundings():
                decode[name].append(seconds(llms[name], 1, _DECODED))
                prefill[name].append(seconds(llms[name], PREFILLED, 1))
    print(machine(cores))
    table_head("", "Decode", "Prefill")
    for name in list(cases)[1:]:
        table_row(name, ratio(decode["Idle"], decode[name]), ratio(prefill["Idle"], prefill[name]))


if __name__ == "__main__":
    main()
