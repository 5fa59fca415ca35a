"""A head's own embedding: what the target's layers make of each token, read with next to no context.

The texts hold few of the vocabulary's tokens, and most of those seldom. From these rows a head knows
how the others go on. A row is the token's code for copying, then its features, and last a constant.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from forerun.checkpoint.tensor import Tensor
from forerun.checkpoint.types import Floats
from forerun.training.copying import regression

CONSTANT = 4.0  # no other column is as large, so quantising keeps it exact
_FITTED_TOKENS = 16384
_CHUNK_TOKENS = 2048
_MOST_COMPONENTS = 1024  # of each state


class _Whitening:
    """To the largest principal components. A power of 0.5 gives them all one size."""

    def __init__(self, sample: torch.Tensor, components: int, power: float) -> None:
        self._mean = sample.mean(0)
        spreads, axes = torch.linalg.eigh((sample - self._mean).T.cov(correction=0))
        spreads, axes = spreads[-components:], axes[:, -components:]
        self._matrix: torch.Tensor = axes * (spreads + 0.01 * spreads.mean() + 1e-12) ** -power
        self._matrix /= self(sample).square().mean().sqrt() + 1e-12

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        return (rows - self._mean) @ self._matrix


def _unit(rows: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(rows, rows.shape[1:])


def token_table(
    embedding: Tensor,
    code_width: int,
    by_frequency: NDArray[np.int64],
    states_of: Callable[[NDArray[np.int64]], Floats],
    is_late: Callable[[int], bool],
) -> Floats:
    """`states_of` gives tokens' states side by side. Once it `is_late`, the rarer ones' features are only estimated."""
    table, width = torch.from_numpy(embedding.floats()), embedding.shape[1]

    def parts_of(tokens: NDArray[np.int64]) -> list[torch.Tensor]:
        return [_unit(table[tokens]), *torch.from_numpy(states_of(tokens)).split(width, 1)]

    def joined(parts: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat([whiten(part) for whiten, part in zip(whitenings, parts, strict=True)], 1)

    def write(tokens: NDArray[np.int64], features: torch.Tensor) -> None:
        codes = _unit(sphere(_unit(table[tokens])) @ directions)
        row = torch.cat([codes, _unit(features)], 1).clamp(-0.99 * CONSTANT, 0.99 * CONSTANT)
        table[tokens] = functional.pad(functional.pad(row, (0, width - 1 - row.shape[1])), (0, 1), value=CONSTANT)

    sample = parts_of(by_frequency[:_FITTED_TOKENS])
    whitenings = [_Whitening(part, _MOST_COMPONENTS, 0.25) for part in sample]
    compress = _Whitening(whitened := joined(sample), width - code_width - 1, 0.3)
    estimate = regression(sample[0], features := compress(whitened))
    sphere = _Whitening(sample[0], width, 0.5)
    directions = torch.linalg.qr(torch.randn(width, code_width, generator=torch.Generator().manual_seed(0)))[0]
    write(by_frequency[:_FITTED_TOKENS], features)
    for start in range(_FITTED_TOKENS, len(by_frequency), _CHUNK_TOKENS):
        tokens = by_frequency[start : start + _CHUNK_TOKENS]
        write(tokens, _unit(table[tokens]) @ estimate.T if is_late(start) else compress(joined(parts_of(tokens))))
    return table.numpy()
