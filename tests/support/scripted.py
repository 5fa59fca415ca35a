"""A model that wants to write a given text. The grammar still has the last word, so it can refuse the script.

As a program it is `forerun`, and the script is the file that SCRIPT names.
"""

import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np

from forerun.engine.generation import Generation
from forerun.sampling.sampler import Sampler


def scripted(read_script):
    """Once the reply has left the script, the model's own logits decide."""
    new_sampler, sample = Generation._new_sampler, Sampler.sample

    def with_tokenizer(request):
        sampler = new_sampler(request)
        sampler.tokenizer, sampler.script = request._tokenizer, read_script().encode()
        return sampler

    def steered(sampler, logits, tokens):
        spell, bonus = sampler.tokenizer.written_bytes, np.zeros_like(logits)
        written = b"".join(map(spell, tokens[sampler._prompt_length :]))
        if written == sampler.script:
            bonus[list(sampler.tokenizer.end_ids)] = 1000
        elif sampler.script.startswith(written):
            for token, text in enumerate(map(spell, range(len(logits)))):
                bonus[token] = 100 * len(text) * sampler.script.startswith(text, len(written))
        return sample(sampler, logits + bonus, tokens)

    steering = mock.patch.multiple(Sampler, sample=steered, draw=lambda *_: None)
    return mock.patch.object(Generation, "_new_sampler", with_tokenizer), steering


if __name__ == "__main__":
    from forerun.cli.main import main

    for patch in scripted(lambda: Path(os.environ["SCRIPT"]).read_bytes().decode()):
        patch.start()
    sys.exit(main())
