"""What a back end must do: run the operations in `Ops`, for the rows that each step supplies as a list of segments."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun._native import ThreadPool
from forerun.backends.graph import Activation, DeltaRule, Expert, Gating, Linear, Routing, SelectiveScan
from forerun.checkpoint.tensor import Tensor
from forerun.checkpoint.types import Floats

PAGE_TOKENS = _native.PAGE_TOKENS
CHUNK_TOKENS = _native.CHUNK_TOKENS  # attention sums by these, so slots may be shifted by whole chunks
PANEL_TOKENS = _native.PANEL_TOKENS  # neighbours whose logits are computed together
NO_PAGE = _native.NO_PAGE  # in place of a page that is wholly behind its group's window
UNDO_TOKENS = _native.UNDO_TOKENS  # the most that a recurrent state can take back

Value = TypeVar("Value")
Progress: TypeAlias = Callable[[int, int], None]  # done, total
Shortlist: TypeAlias = bytes  # for each panel of tokens, whether its logits are needed; empty for all
Slots: TypeAlias = tuple[int, Sequence[int]]  # how many are filled, and their pages; new tokens take the next ones


class Recurrence(NamedTuple):
    """A recurrent state holds the tokens before a settled position for good; a pass may start at any later one."""

    slot: int = 0
    settled: int = 0  # before the pass
    settles: int = 0  # after it


class Segment(NamedTuple):
    """The new tokens of one sequence: a prompt chunk, a pending token, or that token and a draft."""

    tokens: Sequence[int]
    position: int  # of the first token, in its text
    tables: Sequence[Slots]  # for each cache group
    wanted: Mapping[str, int]  # for an output, how many of the last rows it is needed for
    state: Recurrence = Recurrence()
    shortlist: Shortlist = b""
    features: Floats | None = None  # a row for each token, if the network has an input
    renumbered: int = 0  # RoPE positions are lower by this much
    queries: Floats | None = None  # gets all layers' queries, a row for each token; some output must want them all


class Ops(Protocol[Value]):
    """Those of graph.py, which says what they compute, and those that the recorder makes of them."""

    def input(self, width: int) -> Value: ...

    def embed(self, table: Tensor) -> Value: ...

    def embed_from_file(self, stored: Tensor) -> Value: ...

    def logits(self, x: Value, table: Tensor) -> Value: ...

    def add(self, x: Value, other: Value) -> Value: ...

    def multiply(self, x: Value, other: Value) -> Value: ...

    def scale(self, x: Value, factor: float) -> Value: ...

    def cap(self, x: Value, limit: float) -> Value: ...

    def activate(self, x: Value, kind: Activation) -> Value: ...

    def rms_norm(self, x: Value, weight: Tensor, epsilon: float) -> Value: ...

    def layer_norm(self, x: Value, weight: Tensor, bias: Tensor, epsilon: float) -> Value: ...

    def linear(self, x: Value, residual: Value, layer: Linear) -> Value:
        """residual + layer(x)"""

    def linears(self, x: Value, layers: Sequence[Linear]) -> Sequence[Value]: ...

    def linear_by_head(self, x: Value, weights: Tensor) -> Value: ...

    def glu(self, x: Value, gate: Linear, up: Linear, activation: Gating) -> Value:
        """activation(gate(x)) * up(x)"""

    def gate(self, x: Value, gate: Value, activation: Gating) -> Value:
        """x * activation(gate). The gate may be one column for the whole row."""

    def experts(
        self,
        x: Value,
        router_logits: Value,
        residual: Value | None = None,
        *,
        experts: Sequence[Expert],
        routing: Routing,
        activation: Gating,
        biases: Expert | None,
    ) -> Value: ...

    def split(self, x: Value, widths: Sequence[int]) -> Sequence[Value]: ...

    def concat(self, *parts: Value, runs: int) -> Value: ...

    def rope_angles(self, frequencies: Floats, scale: float) -> Value:
        """The cosines, then the sines, of each row's position times each frequency, all times `scale`."""

    def position_scale(self, interval: int, weight: float) -> Value: ...

    def rope(self, x: Value, angles: Value, head_dim: int, adjacent: bool) -> Value: ...

    def attention(
        self, queries: Value, keys: Value, values: Value, kv_heads: int, scale: float, window: int, sinks: Tensor | None
    ) -> Value:
        """The queries may be selected. Each call is one KV layer, and has a part of every page of its group."""

    def borrowed_attention(self, queries: Value, layer: int, scale: float) -> Value:
        """Attends to an earlier KV layer, within that one's window."""

    def past_attention(self, queries: Value, layer: int, scale: float) -> Value: ...

    def block_attention(
        self,
        queries: Value,
        keys: Value,
        values: Value,
        layer: int,
        scale: float,
        window: int,
        causal: bool,
        sinks: Tensor | None,
    ) -> Value: ...

    def store_keys(self, keys: Value, values: Value, kv_heads: int, window: int) -> None:
        """Caches them as one more KV layer, which only a guest attends to."""

    def block_convolve(self, x: Value, corrections: Value, taps: Tensor) -> Value: ...

    def latent_attention(self, queries: Value, keys: Value, value_dim: int, scale: float) -> Value: ...

    def choose_keys(self, queries: Value, keys: Value, weights: Value, count: int) -> Value:
        """Slots, or -1. The keys are one more KV layer."""

    def sparse_attention(self, queries: Value, keys: Value, chosen: Value, value_dim: int, scale: float) -> Value: ...

    def full_attention(self, queries: Value, keys: Value, values: Value, heads: int) -> Value: ...

    def store(self, x: Value) -> None:
        """Caches the rows for Program.read_rows(), to which they are one more KV layer."""

    def convolve(self, x: Value, taps: Tensor, bias: Tensor | None, silu: bool) -> Value:
        """With `silu`, the activation follows."""

    def selective_scan(self, vkq: Value, step_logits: Value, scan: SelectiveScan) -> Value: ...

    def delta_rule(self, qkv: Value, step_logits: Value, strength_logits: Value, rule: DeltaRule) -> Value: ...

    def select(self, x: Value, outputs: Sequence[str]) -> Value:
        """Drops the rows that none of these outputs is wanted for."""

    def unselected(self, x: Value, output: str) -> Value:
        """The rows that select() would drop."""


class Network(Protocol):
    @property
    def outputs(self) -> Sequence[str]: ...

    def forward(self, ops: Ops[Value]) -> Mapping[str, Value]:
        """Each output, selected for itself alone."""


class Program(Protocol):
    """A network with its weights loaded and its KV pages and recurrent states allocated."""

    pool: ThreadPool | None  # the threads that it computes on, which can sample between its passes
    was_cold: bool  # the last pass was slow for being among the first of its shape

    def run(self, segments: Sequence[Segment]) -> Mapping[str, Floats]:
        """Writes the segments' KV slots. Each output has its wanted rows, segment after segment."""

    def copy_page(self, group: int, source: int, destination: int) -> None: ...

    def copy_state(self, source: int, destination: int) -> None: ...

    def read_rows(self, layer: int, pages: Sequence[int], slots: NDArray[np.int32]) -> Floats:
        """For slots [KV heads, n] of an attention layer: each one's key, and then its value unless it is latent."""

    def write_rows(self, layer: int, pages: Sequence[int], slots: NDArray[np.int32], rows: Floats) -> None: ...

    def attention_mass(self, layer: int, pages: Sequence[int], cached: int, queries: Floats) -> Floats:
        """[KV heads, cached]: what the last cached tokens, whose `Segment.queries` these are, paid to each slot.

        It is summed over those tokens, and averaged over the query heads that share a KV head.
        """

    def dump_page(self, group: int, page: int) -> bytes:
        """In a form that only the same build need read."""

    def fill_page(self, group: int, page: int, dumped: bytes) -> None: ...

    def dump_state(self, slot: int) -> bytes: ...

    def fill_state(self, slot: int, dumped: bytes) -> None: ...


class Backend(Protocol):
    @property
    def description(self) -> str: ...

    @property
    def arithmetic(self) -> str:
        """Back ends that agree in this compute the same bits."""

    def sibling(self) -> "Backend":
        """For another model. It has the same threads, and holds none of this one's weights."""

    def held_bytes(self, tensor: Tensor) -> int: ...

    def free_memory(self) -> int | None:
        """None if it uses the system's."""

    def load(self, network: Network, kv_type: str, pages: Sequence[int], states: int = 0) -> Program:
        """`pages` has a count for each cache group: the KV layers that have one window, in the order of the first."""

    def load_guest(self, network: Network, host: Program) -> Program:
        """It has no caches. Its segments name the host's pages, and it attends to the host's KV layers."""
