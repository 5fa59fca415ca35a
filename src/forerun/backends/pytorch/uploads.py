"""A step's layout on the device. Operations learn of the segments only through it, so a step can be replayed."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeAlias, TypeVarTuple

import torch

from forerun.backends.pytorch.layout import Arrays, StepLayout

Arguments = TypeVarTuple("Arguments")
Source: TypeAlias = tuple[Callable[..., Arrays], tuple[Hashable, ...]]  # a method of StepLayout, and its arguments


class Uploads:
    def __init__(self, layout: StepLayout, device: torch.device) -> None:
        self.layout, self._device = layout, device
        self.tensors: dict[Source, list[torch.Tensor]] = {}

    def all(self, method: Callable[[StepLayout, *Arguments], Arrays], *arguments: *Arguments) -> list[torch.Tensor]:
        if (source := (method, arguments)) not in self.tensors:
            self.tensors[source] = [torch.tensor(each, device=self._device) for each in method(self.layout, *arguments)]
        return self.tensors[source]

    def one(self, method: Callable[[StepLayout, *Arguments], Arrays], *arguments: *Arguments) -> torch.Tensor:
        return self.all(method, *arguments)[0]


class Group(NamedTuple):
    """Sequences that attend in one call."""

    rows: torch.Tensor  # [sequences, queries]
    slots: torch.Tensor  # [sequences, keys]
    visible: torch.Tensor  # [sequences, 1, queries, keys]

    @classmethod
    def of(cls, rows: torch.Tensor, last_seen: torch.Tensor, slots: torch.Tensor) -> "Group":
        return cls(rows, slots, torch.arange(slots.shape[1], device=slots.device) <= last_seen[:, None, :, None])


class Timeline(NamedTuple):
    """For each sequence, the unsettled tokens from before the pass and then the new ones, padded to one length."""

    slots: torch.Tensor
    started: torch.Tensor  # false if the slot still holds another sequence's state
    sources: torch.Tensor  # [sequences, times], into the sequences' logs and then the step's rows
    real: torch.Tensor  # [sequences, times]
    settling: torch.Tensor  # how many of each sequence's times are folded in for good
    rows: torch.Tensor  # where the step's rows are among [sequences * times]
