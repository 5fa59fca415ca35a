"""From a model to a draft head's file, and what that head is worth on this machine."""

import math
import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from forerun.backends.devices import torch_device
from forerun.backends.ops import Progress
from forerun.backends.pytorch.backend import free_memory, within_memory
from forerun.errors import ArgumentError, NotEnoughMemoryError
from forerun.jobs.bench import bench
from forerun.jobs.head_export import HeadFile
from forerun.jobs.prompts import BUILT_IN
from forerun.loading.loader import load
from forerun.loading.runtime import Runtime
from forerun.loading.specs import open_models
from forerun.models.clef import ClefHead
from forerun.models.model_spec import ModelSpec
from forerun.options import ChatOptions
from forerun.options.params import NO_DRAFT_MODEL, ModelParams
from forerun.runner.trained_head import digest
from forerun.system import available_memory, default_threads, format_bytes, keep_freed_memory
from forerun.training import schedule
from forerun.training.corpus import Corpus
from forerun.training.heads import KINDS, NewEagle3, NewHead
from forerun.training.student import Student
from forerun.training.teacher import Teacher
from forerun.training.workspace import Workspace

_MEASURED_TOKENS = 96
_BYTES_PER_WEIGHT = 24  # itself, its gradient, two moments, the best so far, and copies in bfloat16


class Display(NamedTuple):
    progress: Callable[[str], AbstractContextManager[Progress]]
    note: Callable[[str], None]


def _check_memory(head: NewHead, device: torch.device) -> None:
    frozen = sum(math.prod(tensor.shape) for tensor in (head.target.embed_tokens, head.target.lm_head))
    needed = _BYTES_PER_WEIGHT * sum(math.prod(tensor.shape) for tensor in head.network.tensors) + 6 * frozen
    if needed > (free := free_memory(device) or available_memory()):
        has_experts = any(".experts." in tensor.name for tensor in head.network.tensors)
        advice = "Use --kind eagle3, which has no experts" if has_experts else "Free some, or use a GPU"
        raise NotEnoughMemoryError(
            f"Training this head takes {format_bytes(needed)} of memory, and {format_bytes(free)} is free. {advice}."
        )


def train_head(
    model: str,
    out: Path,
    kind: str,
    prompts: Sequence[str],
    seconds: float,
    disk_bytes: int,
    params: ModelParams,
    display: Display,
) -> None:
    """`disk_bytes` bounds the texts, as does half of the free space."""
    device = torch_device(params.device)
    torch.set_num_threads(params.threads or default_threads())
    target = ModelSpec.open(model, params.quant)
    if target.auxiliary(ClefHead):
        raise ArgumentError(f"{model} is a Clef model, which decides in one pass and needs no draft head.")
    if out.exists() and any(out.samefile(tensor.path) for tensor in target.tensors):
        raise ArgumentError(f"{out} is the model itself. Name another file.")
    head, workspace = KINDS[kind](target.network), Workspace(out)
    _check_memory(head, device)
    file = HeadFile(target, head)

    with workspace.claimed({"kind": kind, "target": digest(target)}):
        corpus = Corpus(workspace.texts, (len(head.taps) + 1) * target.network.config.hidden_size)
        if len(corpus):
            display.note(f"Resuming from {workspace.folder}.")
        writing = schedule.WRITING_SHARE * seconds
        lacks_texts = len(corpus) < schedule.FEWEST_TEXTS or (corpus.seconds < writing and not workspace.state.exists())
        if lacks_texts:
            room = min(disk_bytes, (corpus.size + shutil.disk_usage(workspace.folder).free) // 2)
            with (
                closing(Teacher(target, head.taps, params, prompts)) as teacher,
                display.progress("Writing texts") as shown,
            ):
                schedule.write_texts(teacher, corpus, writing, room, shown)
        display.note(
            f"{len(corpus):,} texts, with {corpus.reply_tokens:,} tokens of replies ({format_bytes(corpus.size)})."
        )
        learning = max(seconds - corpus.seconds, seconds - writing)
        if isinstance(head, NewEagle3):
            learning -= (embedding := schedule.EMBEDDING_SHARE * seconds)
            if not workspace.embedding.exists():
                workspace.state.unlink(missing_ok=True)  # its weights go with another embedding
                with (
                    closing(Teacher(target, head.taps, params, ())) as teacher,
                    display.progress("Reading tokens") as shown,
                ):
                    schedule.write_embedding(teacher, head, corpus, workspace.embedding, embedding, shown)
            schedule.read_embedding(head, workspace.embedding)

        keep_freed_memory()
        advice = "Free some, or name another device, and run the same command to go on"
        with within_memory(device, advice), display.progress("Training") as on_progress:
            student = Student(head, corpus, device, seed=int(schedule.clock()))
            best = schedule.train(
                student,
                workspace.state,
                learning,
                on_progress,
                lambda agreement: display.note(f"Agreement on held-back texts: {agreement:.1%}"),
            )
        file.write(out, head.finished(best.values, student.sizes))
    display.note(f"Wrote {out} ({format_bytes(out.stat().st_size)}), whose agreement is {best.agreement:.1%}.")


def is_found(model: str, head: Path, params: ModelParams) -> bool:
    """Another head may come first."""
    found = None if params.spec_draft_model else open_models(model, params)[0].found
    return found is not None and found.path.samefile(head)


class Worth(NamedTuple):
    acceptance: float  # of the first token of a draft
    speed_up: float  # of auto, over plain decoding
    speed_up_without: float


def measure_head(model: str, head: Path, kind: str, params: ModelParams, display: Display) -> Worth:
    """Greedy, on the prompts of `forerun bench`, which are not among those that it was trained on."""
    call: ChatOptions = {"max_tokens": _MEASURED_TOKENS, "temperature": 0}
    uncached = replace(params, cache_ram=0)

    def speed_up(runtime: Runtime, label: str) -> float:
        with display.progress(label) as on_progress:
            return float(bench(runtime, BUILT_IN, ["auto"], call, on_progress)["types"][1]["speed_up"])

    with closing(load(model, replace(uncached, spec_draft_model=NO_DRAFT_MODEL))) as runtime:
        without = speed_up(runtime, "Timing without the head")
    del runtime  # or two copies of the model would be in memory
    with closing(load(model, replace(uncached, spec_draft_model=head))) as runtime:
        first_token: ChatOptions = {**call, "spec_type": f"draft-{kind}", "spec_n_max": 1}
        sent = [prompt.as_sent(runtime.tokenizer) for prompt in BUILT_IN]
        replies = runtime.complete([runtime.builder.completion_or_chat(each, None, first_token) for each in sent])
        accepted = sum(reply.timings.draft_n_accepted for reply in replies)
        drafted = sum(reply.timings.draft_n for reply in replies)
        return Worth(accepted / max(1, drafted), speed_up(runtime, "Timing with the head"), without)
