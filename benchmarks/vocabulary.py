"""How often a drafter's trimmed vocabulary holds the model's next token, and what its rows cost.

The comparison is with a fixed choice: as many of the first rows, and the strips of the text's last 512 other tokens.
"""

import argparse
import statistics
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from common import machine, ratio, table_head, table_row

from forerun import LLM, Drafter
from forerun.backends.cpu import CpuBackend
from forerun.backends.graph import features, logits
from forerun.backends.ops import PANEL_TOKENS, Segment, Shortlist
from forerun.backends.recorder import Recording
from forerun.jobs.prompts import read_prompts
from forerun.speculation.shortlist import TrimmedVocabulary, Vocabulary, scored_tokens, shortlist_of
from forerun.system import default_threads

AHEAD = 3  # a round's shortlist must serve this many tokens
STRIP = 64


def fixed_choice(text: np.ndarray, vocabulary: Vocabulary, special: list[int]) -> Shortlist:
    others = list(dict.fromkeys(text[text >= vocabulary.scored][::-1]))[:512]
    strips = np.array([*others, *special], int) // STRIP * STRIP
    tokens = np.concatenate([np.arange(vocabulary.scored), (strips[:, None] + np.arange(STRIP)).ravel()])
    return shortlist_of(tokens[tokens < vocabulary.size], vocabulary.size)


class Watcher(Drafter):
    """Drafts nothing. It notes the shortlists that a drafter would have had, by the length of the text."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.trimmed = defaultdict(lambda: TrimmedVocabulary(vocabulary))
        self.shortlists: dict[bytes, Shortlist] = {}

    def draft(self, requests):
        return [[] for _ in requests]

    def observe(self, verification):
        trimmed = self.trimmed[verification.key]
        trimmed.learn(verification.kept_rows("logits"))
        self.shortlists[verification.tokens.tobytes()] = trimmed.for_text(verification.tokens)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("model")
    options.add_argument("prompts", type=Path, metavar="PROMPTS.jsonl", help="whose categories are languages")
    options.add_argument("-n", "--tokens", type=int, default=128)
    options.add_argument("-t", "--threads", type=int, default=default_threads())
    arguments = options.parse_args()
    llm = LLM(arguments.model, threads=arguments.threads, ctx_size=4096)
    spec, prompts = llm._engine.model.spec, read_prompts(arguments.prompts)
    table, special = spec.network.lm_head, [*spec.tokenizer.end_ids, *spec.tokenizer.added]
    vocabulary = Vocabulary(table.shape[0], special, scored_tokens(spec.backbone, table.shape[0]))
    template, watcher = llm._runtime.builder.template, Watcher(vocabulary)
    ids = [
        template.encode([{"role": "system", "content": "/no_think"}, {"role": "user", "content": each.text}])
        for each in prompts
    ]
    replies = llm.generate_batch(ids, max_tokens=arguments.tokens, temperature=0, spec_type=watcher)
    program = CpuBackend(arguments.threads).load(
        Recording({"logits": logits(features(table.shape[1]), table)}), "f16", ()
    )

    def seconds(shortlist: Shortlist) -> float:
        row = Segment([0], 0, [], {"logits": 1}, features=np.ones((1, table.shape[1]), np.float32))
        program.run([row])  # as a pass of the target would, it pushes the rows out of the CPU's caches
        started = time.perf_counter()
        program.run([row._replace(shortlist=shortlist)])
        return time.perf_counter() - started

    hits, times = defaultdict(list), defaultdict(list)
    for prompt, own, reply in zip(prompts, ids, replies, strict=True):
        text = np.array([*own, *reply.token_ids], np.int32)
        for end in range(len(own) + 1, len(text), AHEAD):
            both = watcher.shortlists[text[:end].tobytes()], fixed_choice(text[:end], vocabulary, special)
            hits[prompt.category] += [
                [each[token // PANEL_TOKENS] for each in both] for token in text[end : end + AHEAD]
            ]
            times[prompt.category].append([seconds(each) for each in both])
    print(f"{machine(arguments.threads)}; {vocabulary.scored:,} rows")
    table_head("Prompts", "Tokens", "Held", "By the fixed choice", "Time, against the fixed choice")
    for name, own in hits.items():
        shares = (f"{statistics.mean(column):.1%}" for column in zip(*own, strict=True))
        table_row(name, len(own), *shares, ratio(*zip(*times[name], strict=True)))


if __name__ == "__main__":
    main()
