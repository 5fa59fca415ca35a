"""What auto costs where passes are so short that planning cannot pay: its speed over plain decoding's."""

import argparse
import random
import time
from collections import defaultdict

from common import machine, ratio, table_head, table_row

from forerun import LLM
from forerun.system import default_threads

_DECODED = 256


def compare(llm: LLM, temperature: float, turns: int) -> str:
    seconds = defaultdict[str, list[float]](list)
    for turn in range(turns):
        prompt = random.Random(turn).choices(range(10, 100), k=16)
        for kind in ("none", "auto") if turn % 2 else ("auto", "none"):
            started = time.perf_counter()
            llm.generate(
                prompt, spec_type=kind, max_tokens=_DECODED, ignore_eos=True, temperature=temperature, seed=turn
            )
            seconds[kind].append(time.perf_counter() - started)
    return f"{ratio(seconds['none'], seconds['auto'])}; in all {sum(seconds['none']) / sum(seconds['auto']):.2f}x"


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("models", nargs="+")
    options.add_argument("--turns", type=int, default=30)
    arguments = options.parse_args()
    print(machine(default_threads()))
    table_head("Model", "Greedy", "Sampled")
    for model in arguments.models:
        table_row(model, *(compare(LLM(model, cache_ram=0), temperature, arguments.turns) for temperature in (0, 1)))


if __name__ == "__main__":
    main()
