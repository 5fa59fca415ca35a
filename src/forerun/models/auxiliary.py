"""A network that runs beside a model's backbone, on what that computes: a draft head, or a decision head."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.graph import KvCache, Rows
from forerun.backends.recorder import Recording
from forerun.checkpoint.tensor import Tensor
from forerun.models.decoder import Activations


class Taps(NamedTuple):
    """What the backbone's pass must provide, beyond its logits and last states."""

    outputs: Mapping[str, Rows] = {}  # for the rows of a pass that want them
    stored: Sequence[Rows | KvCache] = ()  # for every token, in the KV pages, where the prompt cache has them too


class Auxiliary:
    name: str
    tensors: Sequence[Tensor] = ()  # its own
    lookahead = 0  # how many later tokens one of its rows depends on

    def taps(self, backbone: Activations) -> Taps:
        return Taps()

    @property
    def networks(self) -> Sequence[Recording]:
        """Its passes that have caches of their own."""
        return ()

    @property
    def guests(self) -> Sequence[Recording]:
        """Those that attend to the backbone's caches, or to none."""
        return ()

    def working_bytes(self, ctx_size: int) -> int:
        """What it needs at once, beyond an ordinary pass."""
        return 0


class DraftHead(Auxiliary):
    spec_type: str  # that drafts with it
    target_ids: NDArray[np.int64] | None = None  # of the rows of its output matrix, if it has its own vocabulary
