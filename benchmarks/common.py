"""What the benchmarks share: their arguments, and how a result is printed."""

import argparse
import platform
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from forerun.backends.cpu import instruction_set
from forerun.system import default_threads


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--peer", type=Path, required=True, help="a folder with llama.cpp's programs, or above it")
    arguments.add_argument("-t", "--threads", type=int, default=default_threads())
    return arguments


def peer_program(folder: Path, name: str) -> Path:
    for place in (folder / name, folder / "bin" / name, folder / "build" / "bin" / name):
        if place.is_file():
            return place.resolve()
    sys.exit(f"{folder} has no {name}. Build llama.cpp for this CPU and name its folder: see benchmarks/README.md.")


def machine(threads: int) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {instruction_set()} kernels, {threads} threads"


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The median and range over pairs that were measured back to back."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"


def table_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def table_head(*cells: str) -> None:
    print()
    table_row(*cells)
    table_row(*["---"] * len(cells))
