"""The training texts, with the target's states for them, in one file that only grows."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_HEADER = struct.Struct("<IId")  # rows, those of the prompt, and the seconds spent on the corpus so far
_HOLD_BACK_EVERY, _MOST_HELD_BACK = 16, 48


class TrainingText(NamedTuple):
    prompt_length: int
    next_tokens: NDArray[np.int32]  # the token after each row
    states: NDArray[np.int16]  # bfloat16, since a residual stream can overflow float16


class Corpus:
    def __init__(self, path: Path, width: int) -> None:
        """Drops a last text that was cut off."""
        self._path, self.width = path, width
        self._offsets: list[int] = []
        self.size = self.reply_tokens = 0
        self.seconds = 0.0
        with path.open("a+b") as file:
            end = file.tell()
            while file.seek(self.size) + _HEADER.size <= end:
                rows, prompt_length, seconds = _HEADER.unpack(file.read(_HEADER.size))
                if not 0 < prompt_length < rows or self.size + self.bytes_of(rows) > end:
                    break
                self._count(rows, prompt_length, seconds)
            file.truncate(self.size)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> TrainingText:
        with self._path.open("rb") as file:
            file.seek(self._offsets[index])
            rows, prompt_length, _ = _HEADER.unpack(file.read(_HEADER.size))
            tokens, states = np.fromfile(file, np.int32, rows), np.fromfile(file, np.int16, rows * self.width)
        return TrainingText(prompt_length, tokens, states.reshape(rows, -1))

    def bytes_of(self, rows: int) -> int:
        return _HEADER.size + rows * (4 + 2 * self.width)

    def add(self, text: TrainingText, seconds: float) -> None:
        header = (len(text.next_tokens), text.prompt_length, seconds)
        with self._path.open("ab") as file:
            file.write(_HEADER.pack(*header) + text.next_tokens.tobytes() + text.states.tobytes())
        self._count(*header)

    @property
    def held_back(self) -> range:
        return range(0, len(self), _HOLD_BACK_EVERY)[:_MOST_HELD_BACK]

    def shuffled(self, seed: int) -> Iterator[TrainingText]:
        """All that is not held back, over and over."""
        random, indices = np.random.default_rng(seed), np.setdiff1d(np.arange(len(self)), self.held_back)
        while True:
            yield from map(self.__getitem__, random.permutation(indices))

    def tokens_by_frequency(self, vocab_size: int) -> NDArray[np.int64]:
        """Ties go to the lower id, which BPE gives to the commoner token."""
        replies = (text.next_tokens[text.prompt_length - 1 :] for text in map(self.__getitem__, range(len(self))))
        return np.argsort(-np.bincount(np.concatenate(list(replies)), minlength=vocab_size), kind="stable")

    def _count(self, rows: int, prompt_length: int, seconds: float) -> None:
        self._offsets.append(self.size)
        self.size, self.seconds = self.size + self.bytes_of(rows), seconds
        self.reply_tokens += rows - prompt_length
