"""The contract between models and back ends.

A model is a function over the operations in `Ops`. Its values are matrices of [rows, width], where
the number of rows is unknown to it: each step supplies the rows as a list of segments.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

from forerun import _native
from forerun.checkpoint.tensor import Floats, Tensor

PAGE_TOKENS = _native.PAGE_TOKENS

Rows = TypeVar("Rows")
Progress: TypeAlias = Callable[[int, int], None]  # done, total


class Segment(NamedTuple):
    """The new tokens of one sequence: a prompt chunk, a pending token, or that token and a draft."""

    tokens: Sequence[int]
    position: int  # RoPE position of the first token
    cached: int  # slots already filled; the tokens take the next ones
    pages: Sequence[int]
    wanted: Mapping[str, int]  # for an output, how many of the last rows it is needed for


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None = None


class Expert(NamedTuple):
    gate: Tensor
    up: Tensor
    down: Tensor


@dataclass(frozen=True)
class Routing:
    """Each row takes the `active` experts of the highest score plus bias, and weighs them by score."""

    active: int
    sigmoid: bool  # how logits become scores; otherwise a softmax
    normalize: bool  # the weights then add up to `scale`
    scale: float = 1
    groups: int = 1  # equal runs of experts, ranked by the sum of their two best
    kept_groups: int = 1
    bias: Tensor | None = None


class Ops(Protocol[Rows]):
    def embed(self, table: Tensor) -> Rows:
        """The table's row for each token of the step."""

    def rms_norm(self, x: Rows, weight: Tensor, epsilon: float) -> Rows:
        """Normalises each run of columns as wide as the weight: the whole row, or each head."""

    def linear(self, x: Rows, layer: Linear, residual: Rows | None = None) -> Rows: ...

    def linears(self, x: Rows, *layers: Linear) -> Sequence[Rows]:
        """Several projections of one input, which can share its preparation."""

    def swiglu(self, x: Rows, gate: Linear, up: Linear) -> Rows:
        """silu(gate(x)) * up(x)"""

    def experts(
        self, x: Rows, router_logits: Rows, experts: Sequence[Expert], routing: Routing, residual: Rows
    ) -> Rows:
        """residual + the weighted sum of down(silu(gate(x)) * up(x)) over each row's experts."""

    def rope_angles(self, frequencies: Floats) -> Rows:
        """The cosines, then the sines, of each row's position times each frequency."""

    def rope(self, x: Rows, angles: Rows, head_dim: int) -> Rows:
        """With n frequencies, rotates the pairs (i, i + n) of each head, and leaves its other columns."""

    def attention(self, queries: Rows, keys: Rows, values: Rows, kv_heads: int, scale: float) -> Rows:
        """Causal, grouped-query. Each call in a model has its own part of every KV page."""

    def select(self, x: Rows, *outputs: str) -> Rows:
        """Drops the rows that none of these outputs is wanted for."""


class Network(Protocol):
    @property
    def outputs(self) -> Sequence[str]: ...

    def forward(self, ops: Ops[Rows]) -> Mapping[str, Rows]:
        """Each output, selected for itself alone."""


class Program(Protocol):
    """A network with its weights loaded and its KV pages allocated."""

    def run(self, segments: Sequence[Segment]) -> Mapping[str, Floats]:
        """Writes the segments' KV slots. Each output has its wanted rows, segment after segment."""


class Backend(Protocol):
    @property
    def description(self) -> str: ...

    def load(self, network: Network, kv_type: str, pages: int) -> Program: ...
