"""Records greedy replies once, and replays them through `auto` on a simulated clock, with no model."""

import argparse
import json
import random
import statistics
import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from common import table_head, table_row
from speculation import choose_prompts

from forerun import LLM, Drafter
from forerun.checkpoint.types import Floats
from forerun.options.params import SamplingParams
from forerun.sampling.sampler import Sampler, likeliest
from forerun.speculation.auto import Auto
from forerun.speculation.costs import PassCosts
from forerun.speculation.model_drafter import ModelDrafter, Round
from forerun.speculation.protocol import DraftRequest, Verification
from forerun.speculation.shortlist import Vocabulary

TOP = 10  # tokens that are kept of each row
CURVES = {  # passes of 1 to 8 rows, and each further row
    "cheap": ([1, 1, 1.05, 1.2, 1.45, 1.7, 1.95, 2.2], 0.27),
    "dear": ([1, 1.05, 1.3, 1.55, 2.2, 2.45, 2.8, 3.05], 0.38),
    "flat": ([1 + 0.02 * extra for extra in range(8)], 0.02),
    "steep": ([1 + 0.7 * extra for extra in range(8)], 0.7),
}
DRAFT_STEP = 0.11  # of a one-row pass
DRAFT_ROW = 0.02  # for each further row that the draft model reads

Top = Sequence[tuple[int, float]]
# "task", "vocab_size", "tokens" and "prompt_length"; then, for the row at each position, the target's "rows", a
# "rejected" token with its row where there was one, and perhaps the draft model's "draft_rows".
Recording = dict[str, Any]


class Recorder(Drafter):
    """Sends the first token of auto's drafts, since auto learns from rejected rows too."""

    default_length = 1

    def __init__(self) -> None:
        self.auto = Auto(PassCosts(), [])
        self.recording: Recording = {"rows": {}, "rejected": {}}

    def draft(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        return self.auto.draft(requests)

    def observe(self, verification: Verification) -> None:
        self.auto.observe(verification)
        self.recording |= {"tokens": list(verification.tokens), "prompt_length": verification.prompt_length}
        logits = verification.rows["logits"]
        for index, row in enumerate(logits, len(verification.fed) - len(logits)):
            position = verification.start + index
            if index < verification.kept:
                self.recording["rows"][position] = likeliest(row, TOP)
            else:
                self.recording["rejected"][position] = (verification.fed[index], likeliest(row, TOP))

    def release(self, key: Hashable) -> None:
        self.auto.release(key)


def record(arguments: argparse.Namespace) -> None:
    llm = LLM(arguments.model)
    draft_model = LLM(arguments.draft_model) if arguments.draft_model else None
    for text, task in choose_prompts(arguments.prompts, arguments.start, arguments.count):
        recorder = Recorder()
        llm.chat([{"role": "user", "content": text}], temperature=0, max_tokens=arguments.tokens, spec_type=recorder)
        recording = recorder.recording | {"task": task, "vocab_size": llm.logits([0]).shape[-1]}
        if draft_model:
            logits = draft_model.logits(recording["tokens"])
            recording["draft_rows"] = {position: likeliest(logits[position], TOP) for position in recording["rows"]}
        print(json.dumps(recording), flush=True)


def as_logits(tops: Sequence[Top], vocab_size: int) -> Floats:
    logits = np.full((len(tops), vocab_size), -99, np.float32)
    for row, top in zip(logits, tops, strict=True):
        row[[token for token, _ in top]] = np.log([max(probability, 1e-9) for _, probability in top])
    return logits


class Replay(ModelDrafter):
    """Plays the machine and, where it was recorded, the draft model. After a wrong token, that keeps to the reply."""

    def __init__(self, curve: str, with_model: bool) -> None:
        super().__init__(Vocabulary(0, (), 0), DRAFT_STEP)
        self.curve, self.further_row = CURVES[curve]
        self.costs = PassCosts()
        self.auto = Auto(self.costs, [self] if with_model else [])
        self.noise = random.Random(0)
        self.now = 0.0
        self.recording: Recording = {}
        self.read = 0  # tokens that the draft model has read

    def clock(self) -> float:
        return self.now

    def observe(self, verification: Verification) -> None:
        """Its recorded rows are not trimmed."""

    def backlog(self, request: DraftRequest) -> int:
        return max(1, len(request.tokens) - self.read)

    def next_logits(self, rounds: Sequence[Round]) -> list[Floats | None]:
        [each] = rounds
        self.now += DRAFT_STEP + DRAFT_ROW * max(0, len(each.text) - self.read - 1)
        self.read = len(each.text)
        vocab_size = self.recording["vocab_size"]
        top = self.recording["draft_rows"].get(str(len(each.text) - 1), [])
        return [as_logits([top], vocab_size)[0]]

    def finish(self, rounds: Sequence[Round]) -> None:
        for each in rounds:
            if not self.read:
                self.read = len(each.request.tokens)
                self.now += DRAFT_ROW * self.read

    def verify(self, tokens: "array[int]", draft: Sequence[int]) -> Verification:
        """Of the rejected rows it shows only the one that was recorded at the first one's position."""
        text = self.recording["tokens"]
        start = len(tokens) - 1
        tokens.append(text[len(tokens)])
        for token in draft:
            if token != tokens[-1] or len(tokens) == len(text):
                break
            tokens.append(text[len(tokens)])
        fed = text[start : len(tokens) - 1]
        kept = len(fed)
        tops = [self.recording["rows"][str(start + index)] for index in range(kept)]
        if kept <= len(draft) and (rejected := self.recording["rejected"].get(str(start + kept))):
            fed.append(rejected[0])
            tops.append(rejected[1])
        rows = {"logits": as_logits(tops, self.recording["vocab_size"])}
        return Verification(0, tokens, start, fed, kept, len(fed) - 1, rows, self.recording["prompt_length"])

    def run(self, recording: Recording, totals: Counter[str]) -> None:
        """Counts from the first token to the last."""
        self.recording = recording
        self.read = 0
        prompt_length = recording["prompt_length"]
        tokens = array("i", recording["tokens"][:prompt_length])
        sampler = Sampler(SamplingParams(temperature=0), prompt_length)
        self.costs.interrupt()
        while len(tokens) < len(recording["tokens"]):
            began = self.now
            room = prompt_length + 128 - len(tokens)
            limit = min(room - 1, Auto.default_length) if len(tokens) > prompt_length else 0
            [draft] = self.auto.draft([DraftRequest(0, tokens, prompt_length, limit, room, 0, sampler)])
            verification = self.verify(tokens, draft)
            self.read = min(self.read, len(tokens) - 1)
            self.auto.observe(verification)
            if verification.start >= prompt_length:
                rows = 1 + len(draft)
                cost = self.curve[min(rows, 8) - 1] + self.further_row * max(0, rows - 8)
                self.costs.record(rows, cost * self.noise.lognormvariate(0, 0.05))
                self.now += cost
                totals.update({"tokens": verification.kept, "passes": 1, "time": self.now - began})
        self.auto.release(0)


def replay(recordings: Sequence[Recording], curve: str, with_model: bool) -> list[float]:
    """Tokens for each pass and the speed-up, on Spec-Bench and then on code editing."""
    machine = Replay(curve, with_model)
    by_task: dict[str, Counter[str]] = defaultdict(Counter)
    with mock.patch.object(time, "perf_counter", machine.clock):
        for recording in recordings:
            machine.run(recording, by_task[recording["task"]])
    code = [by_task.pop("code_edit")] if "code_edit" in by_task else []
    return [
        statistics.geometric_mean([totals["tokens"] / totals[unit] for totals in tasks] or [1])
        for tasks in (by_task.values(), code)
        for unit in ("passes", "time")
    ]


def report(arguments: argparse.Namespace) -> None:
    table_head("Replies", "Rows", "Spec-Bench: tokens a pass", "Speed-up", "Code: tokens a pass", "Speed-up")
    for path in arguments.recordings:
        recordings = [json.loads(line) for line in path.read_text().splitlines()]
        for with_model in (False, True) if "draft_rows" in recordings[0] else (False,):
            name = f"{path.stem}, draft model" if with_model else path.stem
            for curve in arguments.curve or CURVES:
                table_row(name, curve, *(f"{figure:.3f}" for figure in replay(recordings, curve, with_model)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    recording = commands.add_parser("record", help="prints a line of JSON for each reply")
    recording.add_argument("model", type=Path, metavar="MODEL.gguf")
    recording.add_argument("prompts", type=Path, nargs="+", metavar="PROMPTS.jsonl")
    recording.add_argument("--draft-model", type=Path)
    recording.add_argument("--start", type=int, default=1, choices=range(5), help="which fifth of the prompts to use")
    recording.add_argument("--count", type=int, default=4, help="prompts of each task")
    recording.add_argument("-n", "--tokens", type=int, default=128, choices=range(2, 129), metavar="2..128")
    recording.set_defaults(command=record)
    running = commands.add_parser("run", help="replays each file through a fresh planner")
    running.add_argument("recordings", type=Path, nargs="+", metavar="REPLIES.jsonl")
    running.add_argument("--curve", action="append", choices=CURVES, help="the cost of rows; repeatable")
    running.set_defaults(command=report)
    arguments = parser.parse_args()
    arguments.command(arguments)


if __name__ == "__main__":
    main()
