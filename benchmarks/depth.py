"""Races decoding and prefill far into a text, with speculation off, by the client's clock."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from passes import DECODED, PREFILLED, random_ids
from race import MACHINE, OURS, Rates, Row, Track, race, row_of
from roofline import Shape, binding
from servers import FORERUN_SERVE, post, servers

DEPTH = 4096
DEEP_DECODE, DEEP_PREFILL = f"Decode at depth {DEPTH:,}", f"Prefill at depth {DEPTH:,}"


def _complete(url: str, ids: list[int], tokens: int) -> tuple[float, int]:
    """The seconds that it took, and the tokens that were not in the prompt cache."""
    body, started = {"prompt": ids, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}, time.perf_counter()
    read = post(f"{url}/v1/completions", body)["timings"]["prompt_n"]
    return time.perf_counter() - started, read


def _turn(url: str, start: list[int], ending: list[int]) -> Rates:
    (reading, read), (writing, _) = _complete(url, start + ending, 1), _complete(url, start + ending[:1], DECODED)
    assert read <= PREFILLED, "the start was not taken from the prompt cache"
    return {DEEP_PREFILL: read / reading, DEEP_DECODE: DECODED / writing}


def at_depth(track: Track, model: Path) -> Iterator[Row]:
    context, start, shape = DEPTH + 2 * PREFILLED, random_ids(DEPTH), Shape(model)
    peer = track.llama_server(model, "-c", context, "-np", 1, "--cache-ram", 0)
    peers = {f"-fa {attention}": [*peer, "-fa", attention] for attention in ("off", "on")}
    ours = [*FORERUN_SERVE, model, "-t", track.threads, "-c", context, "--spec-type", "none"]
    demands = {
        DEEP_DECODE: (1, shape.one_pass(1, 1, DEPTH)),
        DEEP_PREFILL: (PREFILLED, shape.one_pass(PREFILLED, 1, DEPTH)),
    }
    with servers({OURS: ours, **peers}) as urls:
        for url in urls.values():
            _complete(url, start, 1)
        turns = {name: partial(_turn, url, start) for name, url in urls.items()}
        endings = [random_ids(PREFILLED) for _ in range(track.pairs)]
        results = race({MACHINE: track.probe, OURS: turns.pop(OURS)}, turns, endings, list(demands))
    for work, (rows, demand) in demands.items():
        seconds = [rows / rate for rate in results[OURS][work]]
        yield row_of(results, peers, work, model, binding([demand] * track.pairs, seconds, results[MACHINE]))
