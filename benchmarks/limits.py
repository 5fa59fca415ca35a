"""What this machine allows: its memory bandwidth, and its peak rates of integer and float products."""

import argparse
import ctypes
import itertools
import os
import platform
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from common import machine, table_head, table_row

from forerun.backends.cpu import instruction_set
from forerun.system import default_threads

Reading = tuple[int, int, int]  # streams for each thread, prefetch distance, and a Hint of products.h

_L1, _L2, _SINGLE_USE = range(3)
_PREFETCHES = {
    "GB/s": (0, _L1),
    "Prefetching 1 KiB ahead": (1024, _L1),
    "3 KiB": (3072, _L1),
    "3 KiB, into L2": (3072, _L2),
    "3 KiB, for a single use": (3072, _SINGLE_USE),
}
_READINGS: list[Reading] = [(streams, *prefetch) for streams in (1, 2, 4, 8) for prefetch in _PREFETCHES.values()]
_VECTOR_UNITS = {"amx": "avx512", "i8mm": "neon", "armv8": "neon"}  # the loops use no matrix instructions
_BYTES = 1 << 30  # far more than any cache holds


class Limits:
    """Each measurement takes a moment, so it can be made in turns with the engines."""

    def __init__(self, threads: int) -> None:
        source, isa = Path(__file__).with_suffix(".cpp"), instruction_set()
        isa = _VECTOR_UNITS.get(isa, isa)
        native = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"
        flags = ["-std=c++20", "-O3", native, "-shared", "-fPIC", "-pthread", f"-I{source.parents[1] / 'csrc'}"]
        flags += [f"-DFORERUN_ISA={isa}", f'-DFORERUN_ISA_HEADER="isa/{isa}.h"']
        with tempfile.TemporaryDirectory() as scratch:
            subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", f"{scratch}/limits.so"], check=True)
            self._loops = ctypes.CDLL(f"{scratch}/limits.so")
        for name in ("bandwidth", "integer_peak", "float_peak"):
            getattr(self._loops, name).restype = ctypes.c_double
        self._threads, self._memory = threads, np.ones(_BYTES, np.uint8)  # NumPy asks for huge pages
        rounds = [[self._read(reading) for reading in _READINGS] for _ in range(3)]
        self.readings = dict(zip(_READINGS, map(statistics.median, zip(*rounds, strict=True)), strict=True))
        self._best = max(_READINGS, key=self.readings.__getitem__)

    def measure(self) -> dict[str, float]:
        """Bytes per second, read in the best way that was found, and multiply-adds per second: the best of two."""
        loops = {
            "bandwidth": lambda: self._read(self._best),
            "integer": lambda: self._loops.integer_peak(self._threads, ctypes.c_long(1_000_000)),
            "float": lambda: self._loops.float_peak(self._threads, ctypes.c_long(10_000_000)),
        }
        return {name: max(loop(), loop()) for name, loop in loops.items()}

    def _read(self, reading: Reading) -> float:
        streams, distance, hint = reading
        memory = ctypes.c_void_p(self._memory.ctypes.data), ctypes.c_size_t(_BYTES)
        return float(self._loops.bandwidth(self._threads, *memory, streams, ctypes.c_size_t(distance), hint))


def print_limits(limits: Limits) -> None:
    table_head("Streams for each thread", *_PREFETCHES)
    for streams, own in itertools.groupby(limits.readings.items(), key=lambda item: item[0][0]):
        table_row(streams, *(f"{rate / 1e9:.1f}" for _, rate in own))
    turns = [limits.measure() for _ in range(5)]
    integer, floats = (statistics.median(turn[name] for turn in turns) / 1e9 for name in ("integer", "float"))
    print(f"\nBillions of multiply-adds a second: {integer:.0f} in integers, {floats:.0f} in floats")


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("-t", "--threads", type=int, default=default_threads())
    print(machine(threads := options.parse_args().threads))
    print_limits(Limits(threads))


if __name__ == "__main__":
    main()
