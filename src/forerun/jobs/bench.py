"""Compares speculation types on the same prompts, in turns, and measures what a pass's rows cost."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

from forerun.backends.ops import Progress
from forerun.engine.results import Completion
from forerun.errors import ArgumentError
from forerun.jobs.prompts import Prompt
from forerun.loading.runtime import Runtime
from forerun.options import CallOptions
from forerun.options.params import CallParams
from forerun.options.parsers import SPEC_TYPES
from forerun.runner.model import Model
from forerun.speculation.ngram_cache import NgramCache

_CURVE_ROWS = (1, 2, 3, 4, 6, 8, 12, 16)
_CURVE_CONTEXT, _CURVE_TURNS = 64, 5
_DEFAULT_TYPES = (
    "auto",
    "ngram-simple",
    "ngram-mod",
    "ngram-cache",
    *(kind for kind in SPEC_TYPES if kind.startswith("draft-")),
)


def cost_curve(runtime: Runtime) -> dict[int, float]:
    """The time of a pass of n rows, with logits for each, over that of one row."""
    engine = runtime.engine
    model, most = Model(engine.model, engine.call), min(_CURVE_ROWS[-1], runtime.plan.ctx_size // 2)
    caches, context = model.new_caches(), min(_CURVE_CONTEXT, runtime.plan.ctx_size - most)
    tokens = [index % runtime.vocab_size for index in range(300, 300 + context + most)]
    model.forward_hidden(tokens[:context], caches)

    def timed(rows: int) -> float:
        started = time.perf_counter()
        model.forward_hidden(tokens[context : context + rows], caches)
        caches.truncate_to(context)
        return time.perf_counter() - started

    def seconds(rows: int) -> float:
        return engine.call(lambda: timed(rows))  # so that no wait for its thread is counted

    seconds(most)
    turns = [{rows: seconds(rows) for rows in _CURVE_ROWS if rows <= most} for _ in range(_CURVE_TURNS)]
    return {rows: statistics.median(turn[rows] / turn[1] for turn in turns) for rows in turns[0]}


def _is_at_hand(runtime: Runtime, kind: str) -> bool:
    drafter = runtime.drafters.named.get(kind)
    return drafter.has_tables if isinstance(drafter, NgramCache) else drafter is not None or kind == "auto"


def _speed(replies: Sequence[Completion]) -> float | None:
    """From each reply's first token to its last."""
    milliseconds = sum(reply.timings.predicted_ms for reply in replies)
    return 1000 * sum(reply.timings.predicted_n - 1 for reply in replies) / milliseconds if milliseconds else None


def _summary(
    kind: str, replies: Sequence[Completion], plain: Sequence[Completion], prompts: Sequence[Prompt]
) -> dict[str, Any]:
    speeds, speed_ups = {}, {}
    for category in dict.fromkeys(prompt.category for prompt in prompts):
        chosen = [index for index, prompt in enumerate(prompts) if prompt.category == category]
        ours = _speed([replies[i] for i in chosen])
        base = _speed([plain[i] for i in chosen])
        if ours and base:
            speeds[category], speed_ups[category] = ours, ours / base
    if not speeds:
        raise ArgumentError(
            "Every reply ended at its first token, so there is nothing to time. Raise -n, or add --ignore-eos."
        )
    timings = [reply.timings for reply in replies]
    tokens, accepted = sum(t.predicted_n - 1 for t in timings), sum(t.draft_n_accepted for t in timings)
    return {
        "spec_type": kind,
        "tokens_per_second": statistics.geometric_mean(speeds.values()),
        "speed_up": statistics.geometric_mean(speed_ups.values()),
        "speed_up_by_category": speed_ups,
        "drafted": sum(t.draft_n for t in timings),
        "accepted": accepted,
        "tokens_per_step": tokens / max(1, tokens - accepted),
        "first_token_ms": statistics.mean(t.prompt_ms for t in timings),
        "request_ms": statistics.mean(t.prompt_ms + t.predicted_ms for t in timings),
        "equals_plain": all(a.token_ids == b.token_ids for a, b in zip(replies, plain, strict=True)),
    }


def bench(
    runtime: Runtime, prompts: Sequence[Prompt], kinds: Sequence[str], options: CallOptions, on_progress: Progress
) -> dict[str, Any]:
    """Each of `kinds` is a spec_type, which may be a list with commas. With none, those that the model allows."""
    kinds = kinds or [kind for kind in _DEFAULT_TYPES if _is_at_hand(runtime, kind)]
    settings: Any = {"max_tokens": 128, "seed": 0} | {
        name: value for name, value in options.items() if CallParams.check(name, value) is not None
    }
    replies: dict[str, list[Completion]] = {kind: [] for kind in ("none", *kinds)}
    for kind in replies:  # a type that cannot run should not wait for the others
        runtime.drafters.choose(CallParams.of(settings | {"spec_type": kind}))
    curve = cost_curve(runtime)
    # With shared drafters, one contestant would draft from what another replied to the same prompt.
    builders = {kind: runtime.builder.with_drafters(runtime.drafters.apart()) for kind in replies}
    order = list(replies)
    for index, prompt in enumerate(prompts):
        sent = prompt.as_sent(runtime.tokenizer)
        for turn, kind in enumerate(order if index % 2 else order[::-1]):
            on_progress(index * len(order) + turn, len(prompts) * len(order))
            request = builders[kind].completion_or_chat(sent, None, settings | {"spec_type": kind})
            replies[kind] += runtime.complete([request])
    types = [_summary(kind, replies[kind], replies["none"], prompts) for kind in replies]
    return {"prompts": len(prompts), "types": types, "cost_curve": curve}
