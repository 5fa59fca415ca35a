"""What a round of three drafts costs at the real sizes of published heads, with random weights, here and in llama.cpp.

In both engines it is the time inside the drafter. Ours adds what the head costs the target's own pass.
"""

import re
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import transformers
from common import machine, parser, peer_program, ratio, table_head, table_row
from servers import post, server
from shapes import SHAPES, write_model

from forerun import LLM
from forerun.runner.runner import Chunk

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.assistants import Assistant
from support.block_heads import BlockHead

DRAFTS, TOKENS, CONTEXT = 3, 24, 256
PROMPT = [token % 250 for token in range(CONTEXT)]


def e2b_assistant(clusters: int) -> Assistant:
    target = transformers.AutoConfig.for_model(**SHAPES["gemma-4-e2b"])
    layers = ["sliding_attention"] * 3 + ["full_attention"]
    return Assistant(
        target, clusters, 32, hidden_size=256, intermediate_size=2048, num_hidden_layers=4, layer_types=layers
    )


def qwen3_dspark() -> BlockHead:
    sizes = {key: value for key, value in SHAPES["qwen3-4b"].items() if type(value) is int}
    sizes |= {"num_hidden_layers": 5, "head_dim": 128}
    return BlockHead("dspark", (1, 9, 17, 25, 33), block_size=7, rank=256, sizes=sizes)


# The target's shape, the type, the head, and its bits.
HEADS: dict[str, tuple[str, str, Any, str]] = {
    "e2b-assistant": ("gemma-4-e2b", "draft-mtp", lambda: e2b_assistant(2048), "Q8_0"),
    "e2b-assistant-unclustered": ("gemma-4-e2b", "draft-mtp", lambda: e2b_assistant(0), "Q8_0"),
    "qwen3-4b-dspark": ("qwen3-4b", "draft-dspark", qwen3_dspark, "Q4_K_M"),
}
PEERS_HEADS = {"e2b-assistant": "e2b-assistant-unclustered"}  # llama.cpp's converter drops the clusters


def files_of(name: str, folder: Path, quantize: Path) -> tuple[Path, Path]:
    shape, _, make, bits = HEADS[name]
    model, head, floats = folder / f"{shape}.gguf", folder / f"head-{name}.gguf", folder / "floats.gguf"
    if not model.exists():
        write_model(shape, model, quantize)
    if not head.exists():
        subprocess.run([quantize, make().save(floats, model), head, bits], check=True, capture_output=True)
        floats.unlink()
    return model, head


class Ours:
    def __init__(self, model: Path, head: Path, kind: str, threads: int) -> None:
        self.kind, self.rounds = kind, list[float]()
        self.llm = LLM(model, spec_draft_model=head, threads=threads, ctx_size=1024)
        self.alone = LLM(model, spec_draft_model="none", threads=threads, ctx_size=1024)
        drafter = self.llm._runtime.drafters.named[kind]
        draft = drafter.draft

        def timed(requests: Sequence[Any]) -> Any:
            started, drafts = time.perf_counter(), draft(requests)
            if len(drafts[0]) == DRAFTS:
                self.rounds.append(time.perf_counter() - started)
            return drafts

        drafter.draft = timed

    def round_seconds(self) -> float:
        self.rounds.clear()
        self.llm.generate(
            PROMPT, max_tokens=TOKENS, temperature=0, ignore_eos=True, spec_type=self.kind, spec_n_max=DRAFTS
        )
        pairs = [[pass_seconds(llm, DRAFTS + 1) for llm in (self.llm, self.alone)] for _ in range(9)]
        return statistics.mean(self.rounds) + max(0, statistics.median(beside - alone for beside, alone in pairs))


def pass_seconds(llm: LLM, rows: int) -> float:
    runner = llm._engine.model.backbone
    cache = runner.new_cache()
    cache.reserve(CONTEXT)
    cache.keep(CONTEXT)
    started = time.perf_counter()
    runner.forward([Chunk(cache, PROMPT[:rows], {"logits": rows})])
    seconds = time.perf_counter() - started
    cache.keep(0)
    return seconds


def peer_round_seconds(url: str, log: IO[str]) -> float:
    """From the running totals that it logs after each reply."""
    totals = []
    for tokens in (2, TOKENS):
        post(f"{url}/completion", {"prompt": PROMPT, "n_predict": tokens, "temperature": 0, "ignore_eos": True})
        time.sleep(0.3)
        line = re.findall(r"statistics.*", log.read())[-1]
        [rounds], [milliseconds] = (
            re.findall(rf"{name}\(b,g,a\) = +[\d.]+,? +([\d.]+)", line) for name in ("#calls", "dur")
        )
        totals.append((int(rounds), float(milliseconds) / 1000))
    return (totals[1][1] - totals[0][1]) / (totals[1][0] - totals[0][0])


def main() -> None:
    options = parser(__doc__)
    options.add_argument("folder", type=Path, help="where the files go; those that are there already are kept")
    options.add_argument("--head", choices=HEADS, action="append", help="only these")
    options.add_argument("--rounds", type=int, default=3)
    arguments = options.parse_args()
    quantize, program = (peer_program(arguments.peer, name) for name in ("llama-quantize", "llama-server"))
    print(machine(arguments.threads))
    table_head("Head", "Three drafts, ms", "Of a plain pass", "Of llama.cpp's", "A pass of 4 rows, in plain passes")
    for name in arguments.head or HEADS:
        kind, log = HEADS[name][1], arguments.folder / "server.log"
        model, head = files_of(name, arguments.folder, quantize)
        _, peers_head = files_of(PEERS_HEADS.get(name, name), arguments.folder, quantize)
        ours, turns = Ours(model, head, kind, arguments.threads), []
        command = [program, "--offline", "-m", model, "-md", peers_head, "-c", 1024, "-np", 1]
        command += ["--spec-type", kind, "--spec-draft-n-max", DRAFTS, "--spec-draft-p-min", 0, "-t", arguments.threads]
        with server([*command, "-fa", "on", "-lv", 4, "--log-file", log]) as peer, log.open() as lines:
            for _ in range(arguments.rounds):
                passes = (
                    statistics.median(pass_seconds(ours.alone, rows) for _ in range(7)) for rows in (1, DRAFTS + 1)
                )
                turns.append((*passes, ours.round_seconds(), peer_round_seconds(peer.url, lines)))
        plain, tall, own, theirs = zip(*turns, strict=True)
        table_row(
            name, f"{1000 * statistics.median(own):.1f}", ratio(own, plain), ratio(own, theirs), ratio(tall, plain)
        )


if __name__ == "__main__":
    main()
