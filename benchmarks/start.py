"""Races the time from starting a process to its first token, with the file in the page cache."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from race import OURS, Rates, Row, Track, in_turns, row_of

START, START_AT_DEFAULTS = "Starts", "Starts, against its defaults"
_PROMPT, _IMPORTS = "The capital of France is", "imports"
_QUICKEST = "--no-repack --no-warmup --fit off -c 256"


def _start(command: list[object], _: object) -> Rates:
    started, quiet = time.perf_counter(), subprocess.DEVNULL
    with subprocess.Popen(list(map(str, command)), stdin=quiet, stdout=subprocess.PIPE, stderr=quiet) as process:
        assert process.stdout
        first, seconds = process.stdout.read(1), time.perf_counter() - started
        process.stdout.read()
    if process.returncode or not first:
        sys.exit(f"This failed: {' '.join(map(str, command))}")
    return {START: 1 / seconds}


def starts(track: Track, model: Path) -> Iterator[Row]:
    shared = ["-n", 1, "-t", track.threads, "--temp", 0]
    peer = [track.program("llama-completion"), "-m", model, "-p", _PROMPT, "-no-cnv", "--no-display-prompt", *shared]
    peers = {"defaults": peer, _QUICKEST: [*peer, *_QUICKEST.split()]}
    commands = {OURS: [sys.executable, "-m", "forerun", "run", model, _PROMPT, "--raw", *shared], **peers}
    commands[_IMPORTS] = [sys.executable, "-m", "forerun", "--version"]
    turns = {name: partial(_start, command) for name, command in commands.items()}
    in_turns(turns, [None])
    results = in_turns(turns, range(track.pairs))
    share = statistics.median(results[OURS][START]) / statistics.median(results[_IMPORTS][START])
    limit = f"starting Python, {share:.0%}"
    yield row_of(results, peers, START, model, limit)
    yield row_of(results, ["defaults"], START, model, limit)._replace(work=START_AT_DEFAULTS)
