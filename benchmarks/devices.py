"""Races the PyTorch back end against transformers on the same device, for one stream and for a batch."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

from common import ratio, table_head, table_row

from forerun import LLM, ArgumentError
from forerun.backends.devices import torch_device
from forerun.models.opening import open_checkpoint

PROMPT = "The history of the lighthouse begins"


def rate(generate: Callable[..., object], tokens: int, *arguments: Any, **options: Any) -> float:
    started = time.perf_counter()
    generate(*arguments, **options)
    return tokens / (time.perf_counter() - started)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("model", help="a Hugging Face folder or name")
    options.add_argument("--device", default="gpu")
    options.add_argument("-n", "--tokens", type=int, default=128)
    options.add_argument("--turns", type=int, default=5)
    arguments = options.parse_args()
    try:
        device = torch_device(arguments.device)
    except ArgumentError as error:
        print(f"Skipped: {error}")
        return
    import torch
    import transformers

    from forerun.backends.pytorch.weights import DeviceWeights

    llm, count = LLM(arguments.model, device=arguments.device, spec_type="none", cache_ram=0), arguments.tokens
    folder, dtype = open_checkpoint(arguments.model).path, DeviceWeights(device).half
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)

    def theirs(prompts: list[list[int]]) -> object:
        ids = torch.tensor(prompts, device=device)
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        return peer.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths).tolist()

    table_head(f"Streams on {device}", "Tokens/s", "Against transformers")
    for streams in (1, 16):
        prompts, tokens = [llm.tokenize(PROMPT)] * streams, streams * count
        settings = {"max_tokens": count, "temperature": 0, "ignore_eos": True}
        turns = [
            (rate(llm.generate_batch, tokens, prompts, **settings), rate(theirs, tokens, prompts))
            for _ in range(1 + arguments.turns)
        ]
        ours, peers = zip(*turns[1:], strict=True)
        table_row(streams, f"{statistics.median(ours):.0f}", ratio(ours, peers))


if __name__ == "__main__":
    main()
