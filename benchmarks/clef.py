"""Races a Clef model's decisions over HTTP against llama-server."""

import itertools
import json
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from race import MACHINE, OURS, Rates, Row, Track, race, row_of
from roofline import Shape, binding
from servers import FORERUN_SERVE, post, servers

from forerun.textfile import read_text

DECISIONS = "Decisions"
_CONTEXT = 2048  # llama.cpp must take a decision in one batch


def _decide(url: str, questions: dict[str, Any], state: str) -> Rates:
    started = time.perf_counter()
    usage = post(f"{url}/v1/systemone", {"state": state, "questions": questions})["usage"]
    return {DECISIONS: 1 / (time.perf_counter() - started), "tokens": usage["input_tokens"]}


def decisions(track: Track, model: Path, examples: Path) -> Iterator[Row]:
    """Our prompt cache is off: the shape's byte tokenizer makes the shared opening longer than it really is."""
    rows = [json.loads(line) for line in read_text(examples).split("\n") if line.strip()]
    options = dict.fromkeys(itertools.islice(sorted({row["label"] for row in rows}), 4))
    questions = {"intent": {"type": "choice", "instructions": "What is it about?", "criteria": options}}
    peer = track.llama_server(model, "-c", _CONTEXT, "-b", _CONTEXT, "-ub", _CONTEXT, "-np", 1)
    peers = {f"-fa {attention}": [*peer, "-fa", attention] for attention in ("off", "on")}
    with servers({OURS: [*FORERUN_SERVE, model, "-t", track.threads, "--cache-ram", 0], **peers}) as urls:
        turns = {name: partial(_decide, url, questions) for name, url in urls.items()}
        for turn in turns.values():
            turn("Hello")
        states = [row["state"] for row in rows[: track.pairs]]
        results = race({MACHINE: track.probe, OURS: turns.pop(OURS)}, turns, states, [DECISIONS])
    demands = [Shape(model).one_pass(tokens, 0) for tokens in results[OURS]["tokens"]]
    seconds = [1 / rate for rate in results[OURS][DECISIONS]]
    yield row_of(results, peers, DECISIONS, model, binding(demands, seconds, results[MACHINE]))
