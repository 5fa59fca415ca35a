"""Races embedding over HTTP against llama-server on the same file, and against ONNX Runtime in this process."""

import base64
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from common import machine, parser, peer_program, ratio, table_head, table_row
from race import OURS, Rates, fastest, race
from servers import FORERUN_SERVE, post, servers
from tokenizers import Tokenizer

_PASSAGES, _IN_A_REQUEST, _LONGEST = 1000, 50, 600  # the last in characters
_ONNX_BATCH = 8
_RATE = "passages"


def passages_of(text: Path) -> list[str]:
    paragraphs = [line.strip()[:_LONGEST] for line in text.read_text().splitlines() if len(line) > 100]
    if len(paragraphs) < _PASSAGES:
        sys.exit(f"{text} has {len(paragraphs)} paragraphs, and this needs {_PASSAGES}.")
    return paragraphs[:_PASSAGES]


def over_http(url: str, passages: Sequence[str]) -> np.ndarray:
    vectors = []
    for start in range(0, len(passages), _IN_A_REQUEST):
        body = {"input": passages[start : start + _IN_A_REQUEST], "encoding_format": "base64"}
        listed = post(f"{url}/v1/embeddings", body)["data"]
        vectors += [np.frombuffer(base64.b64decode(each["embedding"]), np.float32) for each in listed]
    return np.array(vectors)


def with_onnx(path: Path, tokenizer_file: Path, threads: int) -> Callable[[Sequence[str]], np.ndarray]:
    """Takes the mean over tokens. Passages are sorted by length, so that little is padding."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def embed(passages: Sequence[str]) -> np.ndarray:
        encoded = [each.ids for each in tokenizer.encode_batch(passages)]
        order = sorted(range(len(encoded)), key=lambda index: len(encoded[index]))
        vectors = {}
        for start in range(0, len(order), _ONNX_BATCH):
            some = order[start : start + _ONNX_BATCH]
            lengths = np.array([len(encoded[index]) for index in some])
            mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
            ids = np.zeros_like(mask)
            ids[mask == 1] = np.concatenate([encoded[index] for index in some])
            states = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
            vectors |= dict(zip(some, np.einsum("btw,bt->bw", states, mask.astype(np.float32)), strict=True))
        return np.array([vectors[index] for index in range(len(passages))])

    return embed


def least_cosine(ours: np.ndarray, theirs: np.ndarray) -> float:
    return float(((ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)).min())


def main() -> None:
    options = parser(__doc__)
    options.add_argument("model", type=Path, metavar="MODEL.gguf")
    options.add_argument("text", type=Path, metavar="TEXT", help="a paragraph on each line")
    options.add_argument("--onnx", type=Path, nargs="+", default=[], help="the same model, for ONNX Runtime")
    options.add_argument("--tokenizer", type=Path, help="its tokenizer.json")
    options.add_argument("--pairs", type=int, default=5)
    arguments = options.parse_args()
    passages, threads = passages_of(arguments.text), arguments.threads

    peer = [peer_program(arguments.peer, "llama-server"), "-m", arguments.model, "-t", threads, "--embeddings"]
    peers = {
        f"-fa {attention} -np {slots} -ub {rows}": [
            *(*peer, "--offline", "--cache-ram", 0, "-fa", attention),
            *("-np", slots, "-c", 512 * slots, "-b", rows, "-ub", rows),
        ]
        for attention in ("off", "on")
        for slots, rows in ((1, 512), (4, 512))
    }
    vectors = {}

    def timed(name: str, embed: Callable[[Sequence[str]], np.ndarray], texts: Sequence[str]) -> Rates:
        started = time.perf_counter()
        vectors[name] = embed(texts)
        return {_RATE: len(texts) / (time.perf_counter() - started)}

    with servers({OURS: [*FORERUN_SERVE, arguments.model, "-t", threads], **peers}) as urls:
        engines = {name: partial(over_http, url) for name, url in urls.items()}
        onnx = {f"ONNX Runtime, {path.name}": with_onnx(path, arguments.tokenizer, threads) for path in arguments.onnx}
        turns = {name: partial(timed, name, embed) for name, embed in (engines | onnx).items()}
        for turn in turns.values():
            turn(passages[:_IN_A_REQUEST])
        always = {name: turns.pop(name) for name in (OURS, *onnx)}
        results = race(always, turns, [passages] * arguments.pairs, [_RATE])

    print(machine(threads))
    table_head("Engine", "Passages a second", "Forerun's ratio (range)", "Least cosine with Forerun")
    for name in (OURS, fastest(results, peers, _RATE), *onnx):
        rates = results[name][_RATE]
        cosine = least_cosine(vectors[OURS], vectors[name])
        table_row(name, f"{statistics.median(rates):.0f}", ratio(results[OURS][_RATE], rates), f"{cosine:.4f}")


if __name__ == "__main__":
    main()
