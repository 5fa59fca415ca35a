"""Races greedy replies over HTTP against llama-server, each engine with its best speculation."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from common import machine, parser
from passes import llama_bench
from race import MACHINE, OURS, Rates, Results, Row, Track, in_turns, print_rows
from roofline import Shape, binding
from servers import FORERUN_SERVE, servers, streamed_chat
from speculation import choose_prompts

from forerun.jobs.prompts import Prompt

SPEC_BENCH, WITH_DRAFT, CODE = "Spec-Bench", "Spec-Bench, with a draft model", "Code editing"
_OURS_WITH_DRAFT, _PEER_DRAFT = f"{OURS} with the draft model", "draft model"
_NGRAMS = ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 3, "--spec-ngram-simple-size-m", 3]
PEER_DRAFTERS = {"no drafter": [], "3-grams": _NGRAMS, "ngram-mod": ["--spec-type", "ngram-mod"]}
_TOKENS, _CONTEXT, _CODE_TRIALS = 128, 4096, 2


def _reply(url: str, prompt: Prompt) -> Rates:
    reply = streamed_chat(url, prompt.text, _TOKENS)
    return {
        "reply": max(1, reply.tokens - 1) / max(1e-3, reply.last - reply.first),
        "first token": 1 / reply.first,
        "whole request": reply.tokens / reply.last,
        "tokens a pass": max(1, reply.tokens - 1) / max(1, reply.passes),
        "depth": reply.prompt_tokens + reply.tokens / 2,
        "tokens": reply.tokens,
        "text": hash(reply.text),
    }


def _timed(*sides: Mapping[str, Sequence[float]]) -> list[int]:
    """The prompts that count: a reply of a token or two has no speed."""
    lengths = zip(*(side["tokens"] for side in sides), strict=True)
    return [index for index, tokens in enumerate(lengths) if min(tokens) > 2]


def _speeds(results: Results, names: Iterable[str]) -> dict[str, float]:
    """Of those that ran in every turn."""
    sides = {name: results[name] for name in names}
    turns = max(len(side["reply"]) for side in sides.values())
    sides = {name: side for name, side in sides.items() if len(side["reply"]) == turns}
    timed = _timed(*sides.values())
    return {name: statistics.geometric_mean(side["reply"][i] for i in timed) for name, side in sides.items()}


def _fastest(results: Results, names: Iterable[str]) -> str:
    return max(speeds := _speeds(results, names), key=speeds.__getitem__)


def _faster_attention(track: Track, model: Path) -> str:
    """For decoding and for verifying a draft of 3, in the middle of the prompts' depths."""
    speeds = {"off": 1.0, "on": 1.0}
    for test in llama_bench(track, model, "-fa", "0,1", "-d", 512, "-p", 4, "-n", 4, "-r", 8):
        speeds["on" if test["flash_attn"] else "off"] *= test["avg_ts"]
    return max(speeds, key=speeds.__getitem__)


def _race(track: Track, urls: Mapping[str, str], prompts: Sequence[Prompt], trials: int) -> Results:
    """After the first prompts, llama.cpp goes on with its fastest setting, and its fastest with no draft model."""
    turns = {MACHINE: track.probe} | {name: partial(_reply, url) for name, url in urls.items()}
    results, peers = in_turns(turns, prompts[:trials]), [name for name in urls if not name.startswith(OURS)]
    speeds = _speeds(results, peers)
    print("\nllama.cpp's trials, tokens/s:", ", ".join(f"{name} {speed:.1f}" for name, speed in speeds.items()))
    kept = {_fastest(results, names) for names in (peers, PEER_DRAFTERS)}
    return in_turns({n: turn for n, turn in turns.items() if n in kept or n not in peers}, prompts[trials:], results)


def _row(work: str, model: Path, results: Results, ours: str, peer: str, prompts: Sequence[Prompt]) -> Row:
    """A pair is one prompt of each task, by their geometric mean."""
    us, them, tasks = results[ours], results[peer], list(dict.fromkeys(prompt.category for prompt in prompts))
    timed = _timed(us, them)

    def gain(measure: str, task: str | None = None) -> str:
        chosen = [index for index in timed if task in (None, prompts[index].category)]
        return f"{statistics.geometric_mean(us[measure][i] / them[measure][i] for i in chosen):.2f}x" if chosen else ""

    details = {"Prompts": str(len(timed)), "Geometric mean": gain("reply")} | {t: gain("reply", t) for t in tasks}
    details |= {"First token": gain("first token"), "Whole requests": gain("whole request")}
    rounds = [[index for index in timed if index // len(tasks) == turn] for turn in range(len(prompts) // len(tasks))]
    speeds = (
        [statistics.geometric_mean(side["reply"][i] for i in own) for own in rounds if own] for side in (us, them)
    )
    shape, per_pass = Shape(model), us["tokens a pass"]
    seconds = [tokens / rate for tokens, rate in zip(per_pass, us["reply"], strict=True)]
    demands = [shape.one_pass(rows, rows, depth) for rows, depth in zip(per_pass, us["depth"], strict=True)]
    limit = f"{binding(demands, seconds, results[MACHINE])}, at {statistics.geometric_mean(per_pass):.2f} tokens a pass"
    return Row(work, model.stem, *speeds, peer, limit, details)


def replies(
    track: Track, model: Path, draft: Path | None, general: Sequence[Prompt], code: Sequence[Prompt]
) -> Iterator[Row]:
    attention = _faster_attention(track, model)
    ours = [*FORERUN_SERVE, model, "-t", track.threads, "-c", _CONTEXT]
    peer = track.llama_server(model, "-fa", attention, "-c", _CONTEXT, "-np", 1, "--cache-ram", 0)
    alone = {OURS: ours} | {name: [*peer, *flags] for name, flags in PEER_DRAFTERS.items()}
    drafting = {
        _OURS_WITH_DRAFT: [*ours, "--draft-model", draft],
        _PEER_DRAFT: [*peer, "--spec-type", "draft-simple", "-md", draft, "--spec-draft-n-max", 3],
    }
    rows = []
    with servers(alone | (drafting if draft else {})) as urls:
        for url in urls.values():
            streamed_chat(url, "Hello", 8)
        results = _race(track, urls, general, len({prompt.category for prompt in general}))
        rows.append(_row(SPEC_BENCH, model, results, OURS, _fastest(results, PEER_DRAFTERS), general))
        if draft:
            best = _fastest(results, [*PEER_DRAFTERS, _PEER_DRAFT])
            rows.append(_row(WITH_DRAFT, model, results, _OURS_WITH_DRAFT, best, general))
            changed = sum(a != b for a, b in zip(results[OURS]["text"], results[_OURS_WITH_DRAFT]["text"], strict=True))
            print(f"\nOur replies that the draft model changed: {changed} of {len(general)}")
        if code:
            results = _race(track, {name: urls[name] for name in alone}, code, _CODE_TRIALS)
            rows.append(_row(CODE, model, results, OURS, _fastest(results, PEER_DRAFTERS), code))
    return (row._replace(setting=f"-fa {attention}, {row.setting}") for row in rows)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("model", type=Path, metavar="MODEL.gguf")
    options.add_argument("prompts", type=Path, metavar="PROMPTS.jsonl", help='lines such as {"turns": ["A question"]}')
    options.add_argument("--draft-model", type=Path, metavar="DRAFT.gguf")
    options.add_argument("--count", type=int, default=8, help="prompts of each task, up to a fifth of them")
    arguments = options.parse_args()
    print(machine(arguments.threads))
    prompts = choose_prompts([arguments.prompts], 0, arguments.count)
    track = Track(arguments.peer, arguments.threads, arguments.count)
    print_rows(list(replies(track, arguments.model, arguments.draft_model, prompts, [])))


if __name__ == "__main__":
    main()
