"""How well a model decides on labelled messages, beside asking it for a text; and what a second request costs."""

import argparse
import itertools
import json
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from common import machine, ratio, table_head, table_row

from forerun import LLM, Choice, Noul
from forerun.decisions.answers import log_softmax
from forerun.decisions.calibration import Example, fit
from forerun.decisions.labels import LabelReadout
from forerun.options.params import DecisionParams
from forerun.system import default_threads
from forerun.textfile import read_text

QUESTION = "What is the customer's message about?"


def calibration_error(probabilities: Any, rights: Any) -> float:
    """Expected, over ten equal bins of the highest probability."""
    top, hits = probabilities.max(axis=1), probabilities.argmax(axis=1) == rights
    bins = np.minimum(9, (10 * top).astype(int))
    return float(sum(abs((top - hits)[bins == index].sum()) for index in range(10)) / len(top))


def cross_fitted(examples: Sequence[Example]) -> list[float]:
    """For each example, the temperature that the other half gives."""
    halves = [fit(examples[1 - parity :: 2]).temperatures["choice"] for parity in (0, 1)]
    return [halves[index % 2] for index in range(len(examples))]


def text_answer(llm: LLM, state: str, options: Sequence[str]) -> str | None:
    """The first option that the reply names, with underscores or spaces."""
    listed = "\n".join(f"- {option}" for option in options)
    content = f"Text:\n{state}\n\nQuestion: {QUESTION}\n{listed}\nAnswer with the name of one option alone."
    reply = llm.chat([{"role": "user", "content": content}], max_tokens=24, temperature=0).text.lower()
    places = {option: reply.replace(" ", "_").find(option.lower()) for option in options}
    return min((option for option in options if places[option] >= 0), key=places.__getitem__, default=None)


def quality(llm: LLM, rows: list[dict[str, str]], options: list[str]) -> None:
    by_order, masses, rights = [], [], np.array([options.index(row["label"]) for row in rows])
    for row in rows:
        [pending] = llm._runtime.decider.prepare(
            [row["state"]], {"intent": Choice(QUESTION, options)}, DecisionParams()
        )
        llm._engine.run([pending.request])
        readout = pending.readout
        orders = readout.by_order(pending.request)[0] if isinstance(readout, LabelReadout) else pending.scores()
        by_order.append([order.values for order in orders])
        masses += [order.label_mass or 0 for order in orders]
    scores = np.array(by_order)
    table_head("Orders averaged", "Accuracy", "Calibration error", "With a fitted temperature")
    for step in (step for step in (4, 2, 1) if scores.shape[1] % step == 0):
        mean = scores[:, ::step].mean(axis=1)
        fitted = cross_fitted([Example(pending.questions[0], *pair) for pair in zip(mean, rights, strict=True)])
        errors = (
            calibration_error(np.exp([log_softmax(z / t) for z, t in zip(mean, temperatures, strict=True)]), rights)
            for temperatures in ([1.0] * len(rows), fitted)
        )
        table_row(
            scores.shape[1] // step, f"{np.mean(mean.argmax(axis=1) == rights):.1%}", *(f"{e:.3f}" for e in errors)
        )
    if flips := [np.mean(a != b) for a, b in itertools.combinations(scores.argmax(axis=2).T, 2)]:
        print(f"\nTwo single orders disagree on {np.mean(flips):.1%} of rows. Mean label mass: {np.mean(masses):.1%}.")
    replies = [text_answer(llm, row["state"], options) for row in rows]
    right = statistics.mean(reply == row["label"] for reply, row in zip(replies, rows, strict=True))
    print(
        f"A text answer is right on {right:.1%} of rows, and names no option on {replies.count(None) / len(rows):.1%}."
    )


def reuse(llm: LLM, text: str) -> None:
    ids, firsts, seconds = llm.tokenize(text[:100_000]), list[float](), list[float]()
    questions = [Choice("What is this text about?", ["history", "music", "science", "sport"]), Noul("Is it fiction?")]
    for turn in range(4):
        state = llm.detokenize(ids[2000 * turn :][:2000])
        for times, question in zip((firsts, seconds), questions[:: 1 if turn % 2 else -1], strict=True):
            started = time.perf_counter()
            llm.decide(state, {"q": question})
            times.append(time.perf_counter() - started)
    print(f"A second request against the first ({statistics.median(firsts):.1f} s): {ratio(seconds, firsts)}")


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("model")
    options.add_argument("--examples", type=Path, help='lines of {"state": ..., "label": ...}')
    options.add_argument("--rows", type=int, default=200)
    options.add_argument("--skip", type=int, default=0)
    options.add_argument("--text", type=Path, help="a long one, for the cost of a second request")
    options.add_argument("--threads", type=int, default=default_threads())
    arguments = options.parse_args()
    llm = LLM(arguments.model, threads=arguments.threads)
    print(machine(arguments.threads))
    if arguments.examples:
        rows = [json.loads(line) for line in read_text(arguments.examples).split("\n") if line.strip()]
        quality(llm, rows[arguments.skip :][: arguments.rows], sorted({row["label"] for row in rows}))
    if arguments.text:
        reuse(llm, read_text(arguments.text))


if __name__ == "__main__":
    main()
