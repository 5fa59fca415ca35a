"""Trains tiny heads by a clock that counts how often it is read, so that no test depends on the machine's speed."""

import contextlib
import itertools
from unittest import mock

from forerun.jobs.train_head import Display, train_head
from forerun.options.params import ModelParams
from forerun.training import schedule, student
from support.heads import edit_tensors
from support.tiny import make_checkpoint

OPTIONS = {"quant": None, "device": "cpu", "threads": 1}


def display(notes, on_progress=lambda label, done, total: None):
    return Display(lambda label: contextlib.nullcontext(lambda *at: on_progress(label, *at)), notes.append)


def predictable(folder):
    """A random model whose layers add little, so that a head can learn it in seconds."""

    def damped(tensors):
        return {
            name: t * (0.01 if name.endswith(("o_proj.weight", "down_proj.weight")) else 1)
            for name, t in tensors.items()
        }

    return edit_tensors(make_checkpoint(folder, "llama", num_hidden_layers=4, tie_word_embeddings=False), damped)


def train(model, out, kind="eagle3", ticks=20, disk=1 << 21, device="cpu", prompts=(), **shown):
    """Gives what it said."""
    clock = itertools.count().__next__
    with mock.patch.object(schedule, "clock", clock), mock.patch.object(student, "_BATCH_ROWS", 256):
        train_head(
            str(model),
            out,
            kind,
            prompts,
            ticks,
            disk,
            ModelParams.of(OPTIONS | {"device": device}),
            display(notes := [], **shown),
        )
    return notes
