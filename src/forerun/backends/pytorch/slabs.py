"""Pages and recurrent states on a device."""

from collections.abc import Sequence

import torch


class Slabs:
    """Tensors whose first index is a page, or a state's slot. They grow as higher ones come into use."""

    def __init__(self, device: torch.device, limit: int) -> None:
        self._device, self._limit, self._size = device, max(1, limit), 1
        self._tensors: list[torch.Tensor] = []
        self.moves = 0  # how often the tensors have changed their addresses

    def __getitem__(self, handle: int) -> torch.Tensor:
        return self._tensors[handle]

    def add(self, shape: Sequence[int], dtype: torch.dtype) -> int:
        self._tensors.append(torch.zeros((self._size, *shape), dtype=dtype, device=self._device))
        return len(self._tensors) - 1

    def reach(self, index: int) -> None:
        if index >= self._size:
            size = min(self._limit, max(index + 1, 2 * self._size))
            self.moves += 1
            for handle, tensor in enumerate(self._tensors):
                grown = tensor.new_zeros((size, *tensor.shape[1:]))
                grown[: self._size] = tensor[: self._size]
                self._tensors[handle] = grown
            self._size = size

    def copy(self, source: int, destination: int) -> None:
        self.reach(max(source, destination))
        for tensor in self._tensors:
            tensor[destination] = tensor[source]

    def dump(self, index: int) -> bytes:
        self.reach(index)
        parts = [tensor[index].flatten().view(torch.uint8) for tensor in self._tensors]
        return torch.cat(parts).cpu().numpy().tobytes() if parts else b"\0"

    def fill(self, index: int, dumped: bytes) -> None:
        self.reach(index)
        data = torch.frombuffer(bytearray(dumped), dtype=torch.uint8).to(self._device)
        for tensor in self._tensors:
            place = tensor[index].view(-1).view(torch.uint8)
            place[:], data = data[: len(place)], data[len(place) :]
