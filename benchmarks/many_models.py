"""Serves three chat models with memory for two, and checks every reply and the resident memory."""

import argparse
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import psutil
from servers import FORERUN_SERVE, LOOPBACK, post, server

from forerun import LLM

_REQUESTS, _CLIENTS, _CONTEXT = 200, 8, 1024
_TOPICS = ["rivers", "bread", "Mars", "chess", "bees", "Rome", "violins", "glaciers"]
_MIB = 1 << 20


def reply_to(url: str, body: dict[str, Any]) -> str:
    return post(f"{url}/v1/chat/completions", body)["choices"][0]["message"]["content"]


def memory_for_two(command: list[Any], names: list[str]) -> int:
    """Halfway between what the two largest need and what all do."""
    with server(command) as (url, pid):
        own = psutil.Process(pid).memory_info().rss
        for name in names:
            post(f"{url}/api/chat", {"model": name})
        sizes = [model["size"] for model in json.load(LOOPBACK.open(f"{url}/api/ps"))["models"]]
    return own + sum(sizes) - min(sizes) // 2


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("models", type=Path, nargs=3, metavar="MODEL.gguf")
    models = {path.stem: path for path in options.parse_args().models}
    choose = random.Random(0).choice
    bodies = [
        {
            "model": choose(list(models)),
            "messages": [{"role": "user", "content": f"Tell me about {choose(_TOPICS)}."}],
            "max_tokens": choose([4, 8, 16]),
            "temperature": choose([0, 0.8]),
            "seed": seed,
        }
        for seed in range(_REQUESTS)
    ]
    command = [*FORERUN_SERVE, *models.values(), "-c", _CONTEXT]
    limit = memory_for_two(command, list(models))

    peak, started = 0, time.perf_counter()
    with server([*command, "--max-memory", f"{limit // _MIB}MiB"]) as (url, pid), ThreadPoolExecutor(_CLIENTS) as pool:
        replies = [pool.submit(reply_to, url, body) for body in bodies]
        while wait(replies, timeout=0.02).not_done:
            peak = max(peak, psutil.Process(pid).memory_info().rss)
    seconds = time.perf_counter() - started

    equal = 0
    for name, path in models.items():
        with LLM(path, ctx_size=_CONTEXT) as llm:
            for body, reply in zip(bodies, replies, strict=True):
                if body["model"] == name:
                    alone = llm.chat(**{key: value for key, value in body.items() if key != "model"})
                    equal += alone.text == reply.result()
    print(f"{equal} of {_REQUESTS} replies equal those alone, in {seconds:.0f} s.")
    print(f"Resident memory peaked at {peak // _MIB:,} MiB, under --max-memory {limit // _MIB}MiB.")
    sys.exit(equal < _REQUESTS or peak > limit)


if __name__ == "__main__":
    main()
