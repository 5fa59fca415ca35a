"""Time and memory at ten times the usual prompt, reply, vocabulary and number of requests, on a tiny model.

Attention is quadratic by nature, so the time in the model's operations is shown apart from all the rest.
"""

import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from common import machine, table_head, table_row
from passes import in_new_process

from forerun import LLM
from forerun.system import default_threads

USUAL = {"prompt": 2000, "reply": 500, "vocabulary": 25_000, "requests": 100}
_SMALL = {"prompt": 50, "reply": 20, "vocabulary": 1000, "requests": 1}


def tiny_model(folder: Path, vocabulary: int) -> Path:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.tiny import make_checkpoint

    if not folder.exists():
        make_checkpoint(folder, "llama", vocab_size=vocabulary, max_position_embeddings=32768)
    return folder


def measure(model: Path, sizes: dict[str, int]) -> tuple[float, float, float]:
    """Milliseconds in the operations and outside them, and the MiB that the work added. Every option that reads the
    whole text is on: drafts, the prompt cache, penalties and a stop string.
    """
    llm, rng = LLM(model), random.Random(0)
    program: Any = llm._engine.model.backbone.program
    prompts = [[rng.randrange(10, 300) for _ in range(sizes["prompt"])] for _ in range(sizes["requests"])]
    options: Any = {"temperature": 1, "seed": 0, "repetition_penalty": 1.1, "stop": ["never said"], "ignore_eos": True}
    llm.generate([1], max_tokens=4, **options)
    program.take_profile()
    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    llm.generate_batch(prompts, max_tokens=sizes["reply"], **options)
    whole, inside = time.perf_counter() - started, sum(program.take_profile().values())
    return 1000 * inside, 1000 * (whole - inside), (psutil.Process().memory_info().rss - before) / 2**20


def main() -> None:
    print(machine(default_threads()))
    table_head("Ten times the", "From", "Operations, ms", "All the rest, ms", "Memory added, MiB")
    with tempfile.TemporaryDirectory() as scratch:
        for name, usual in USUAL.items():
            results = []
            for sizes in (_SMALL | {name: usual}, _SMALL | {name: 10 * usual}):
                model = tiny_model(Path(scratch, str(sizes["vocabulary"])), sizes["vocabulary"])
                results.append(in_new_process(measure, model, sizes))
            table_row(name, f"{usual:,}", *(f"{a:.0f} to {b:.0f}" for a, b in zip(*results, strict=True)))


if __name__ == "__main__":
    main()
