"""Spends the time: first on writing texts, then on learning from them. Both can be interrupted and resumed."""

import time
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from forerun.backends.ops import Progress
from forerun.checkpoint.tensor import Tensor
from forerun.errors import ArgumentError, ForerunError
from forerun.files import replacing
from forerun.training.corpus import Corpus
from forerun.training.heads import NewEagle3
from forerun.training.student import Student
from forerun.training.teacher import Teacher
from forerun.training.token_table import token_table
from forerun.training.unrolled import drafting_rows

WRITING_SHARE = 0.6  # a text costs some ten times as much to write as to learn from
EMBEDDING_SHARE = 0.05  # at most, beyond the commonest tokens
FEWEST_TEXTS = 4
_MOST_USELESS_TEXTS = 256  # in a row
_CHECKS, _LONGEST_BETWEEN_CHECKS = 4, 180

clock: Callable[[], float] = time.monotonic


def write_texts(teacher: Teacher, corpus: Corpus, seconds: float, most_bytes: int, on_progress: Progress) -> None:
    started, useless = clock() - corpus.seconds, 0

    def is_late(under_way: int) -> bool:
        on_progress(int(spent := clock() - started), int(seconds))
        return spent >= seconds and len(corpus) + under_way >= FEWEST_TEXTS

    for text in teacher.write(len(corpus) << 32, is_late):
        if corpus.size + corpus.bytes_of(len(text.states)) > most_bytes:
            break
        if drafting_rows(text) > 0:
            corpus.add(text, clock() - started)
            useless = 0
        elif (useless := useless + 1) > _MOST_USELESS_TEXTS:
            raise ForerunError("This model ends its replies at once, so it writes no text to train a head on.")
    if len(corpus) < FEWEST_TEXTS:
        raise ArgumentError(f"Only {len(corpus)} training texts fit on the disk. Free some space, or raise --disk.")


def write_embedding(
    teacher: Teacher, head: NewEagle3, corpus: Corpus, path: Path, seconds: float, on_progress: Progress
) -> None:
    started, embedding = clock(), head.target.embed_tokens

    def is_late(done: int) -> bool:
        on_progress(done, embedding.shape[0])
        return clock() - started > seconds

    order = corpus.tokens_by_frequency(embedding.shape[0])
    table = token_table(embedding, head.copying.code_width, order, teacher.token_states, is_late)
    with replacing(path) as partial, partial.open("wb") as file:
        np.save(file, table.astype(np.float16))


def read_embedding(head: NewEagle3, path: Path) -> None:
    try:
        head.embedding.values = np.load(path).reshape(head.target.embed_tokens.shape).astype(np.float32)
    except (ValueError, EOFError):
        raise ArgumentError(f"{path} is damaged. Delete it, and training starts again on the same texts.") from None


@dataclass
class Best:
    agreement: float
    values: dict[Tensor, torch.Tensor]


def _copied(student: Student) -> dict[Tensor, torch.Tensor]:
    return {tensor: values.detach().to("cpu", copy=True) for tensor, values in student.weights.trained.items()}


def _save(path: Path, student: Student, best: Best, spent: float) -> None:
    arrays = {"progress": torch.tensor([spent, best.agreement])}
    for tensor, values in student.weights.trained.items():
        parts = {"now": values, "best": best.values[tensor], **student.optimizer.state[values]}
        arrays |= {f"{tensor.name}/{part}": array for part, array in parts.items()}
    with replacing(path) as partial, partial.open("wb") as file:
        np.savez(file, allow_pickle=False, **{name: array.detach().cpu().numpy() for name, array in arrays.items()})


def _restore(path: Path, student: Student) -> tuple[Best, float]:
    try:
        with np.load(path) as saved:
            spent, agreement = saved["progress"].tolist()
            best, optimizer = Best(agreement, {}), student.optimizer
            for tensor, values in student.weights.trained.items():
                own = (name for name in saved if name.startswith(f"{tensor.name}/"))
                parts = {name.partition("/")[2]: torch.from_numpy(saved[name]) for name in own}
                values.detach().copy_(parts.pop("now"))
                best.values[tensor], optimizer.state[values] = parts.pop("best"), parts
            optimizer.load_state_dict(optimizer.state_dict())  # which moves each part to where it belongs
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise ArgumentError(f"{path} is damaged. Delete it, and training starts again on the same texts.") from None
    return best, spent


def train(
    student: Student, state: Path, seconds: float, on_progress: Progress, on_check: Callable[[float], None]
) -> Best:
    best, spent = _restore(state, student) if state.exists() else (Best(-1, {}), 0.0)
    started, between = clock() - spent, min(_LONGEST_BETWEEN_CHECKS, seconds / _CHECKS)
    while spent < seconds or not best.values:
        due = min(seconds, spent + between)
        while True:
            student.learn(min(1, spent / seconds))
            on_progress(int(spent := clock() - started), int(seconds))
            if spent >= due:
                break
        if (agreement := student.agreement()) > best.agreement:
            best = Best(agreement, _copied(student))
        _save(state, student, best, spent := clock() - started)
        on_check(agreement)
    return best
