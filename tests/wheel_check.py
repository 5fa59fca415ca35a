"""Runs a real model on each instruction set that the CPU has, and prints what all of them must agree on.

It needs only the installed package, so it also checks a wheel, or a build for another processor under an emulator.
"""

import hashlib
import os
import sys

from forerun import LLM, _native

PROMPT = "Answer in one sentence, and name the river too. What is the capital of France?"


def main():
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    results = set()
    for isa in _native.instruction_sets()[:-1]:  # the last is the slow fallback
        os.environ["FORERUN_ISA"] = isa
        with LLM(model, quant=None if model.endswith(".gguf") else "q8_0") as llm:
            reply = llm.chat([{"role": "user", "content": PROMPT}], max_tokens=12, temperature=0, logprobs=0)
        print(f"{isa}: {reply.text}", file=sys.stderr)
        assert "Paris" in reply.text
        results.add((*reply.token_ids, hashlib.sha256(repr(reply.logprobs).encode()).hexdigest()))
    assert len(results) == 1
    print(*results.pop())


if __name__ == "__main__":
    main()
