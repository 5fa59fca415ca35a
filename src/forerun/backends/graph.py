"""The operations that models are written in.

Each gives `Rows`: a matrix of [rows, width] with a row for each token of a step, however many that has.
Nothing is computed here. recorder.py turns the graph of these calls into what a back end runs.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from forerun.checkpoint.tensor import Tensor
from forerun.checkpoint.types import Floats

# "gelu" is the exact form, with erf, and "relu2" is the square of ReLU.
Activation: TypeAlias = Literal["silu", "sigmoid", "gelu", "gelu_tanh", "relu", "relu2"]
# That activation of a gate, times an up. "clamped" is gpt-oss's: with g = min(gate, 7),
# g * sigmoid(1.702 * g) * (clamp(up, -7, 7) + 1).
Gating: TypeAlias = Literal["silu", "gelu_tanh", "sigmoid", "clamped"]

_serials = itertools.count()


@dataclass(frozen=True, eq=False, repr=False)
class Rows:
    operation: str
    width: int
    inputs: tuple["Rows", ...] = ()
    arguments: Mapping[str, Any] = field(default_factory=dict)
    serial: int = field(default_factory=lambda: next(_serials))  # operations run in the order of their calls

    def __add__(self, other: "Rows") -> "Rows":
        assert other.width == self.width
        return Rows("add", self.width, (self, other))

    def __mul__(self, other: "Rows | float") -> "Rows":
        """A factor with one column counts for the whole row."""
        if isinstance(other, Rows):
            wide, narrow = (self, other) if self.width >= other.width else (other, self)
            assert narrow.width in (1, wide.width)
            return Rows("multiply", wide.width, (wide, narrow))
        return self if other == 1 else Rows("scale", self.width, (self,), {"factor": other})

    def __rmul__(self, factor: float) -> "Rows":
        return self * factor

    def __truediv__(self, divisor: float) -> "Rows":
        return self * (1 / divisor)


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None = None

    def __call__(self, x: Rows) -> Rows:
        return Rows("linear", self.weight.shape[0], (x,), {"layer": self})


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
    expert_scales: Tensor | None = None  # a last factor of each expert's weight


@dataclass(frozen=True)
class DeltaRule:
    """A value head's state decays by exp(rate * softplus(step logit + step_bias)) at each token."""

    key_heads: int
    key_dim: int
    key_head_of: Sequence[int]  # for each value head
    rate: Tensor
    step_bias: Tensor


@dataclass(frozen=True)
class SelectiveScan:
    """With step = softplus(step logit + step_bias), a head's state decays by exp(rate * step) at each token."""

    groups: int  # equal runs of heads, which share their keys and queries
    key_dim: int
    rate: Tensor
    step_bias: Tensor
    skip: Tensor  # for each head, how much of a token's value goes straight to its result


@dataclass(frozen=True, eq=False)
class KvCache:
    """One layer's keys and values, and those of the tokens before. Later layers may attend to them too."""

    keys: Rows
    values: Rows
    heads: int
    window: int = 0  # how many tokens a query sees, its own included; 0 for all


def features(width: int) -> Rows:
    """What the caller supplies for each token, such as the state that a draft head goes on from."""
    return Rows("input", width, (), {"width": width})


def embed(table: Tensor) -> Rows:
    return Rows("embed", table.shape[1], (), {"table": table})


def embed_from_file(table: Tensor) -> Rows:
    """For a table too large to hold: each step reads its tokens' rows. It takes the place of features()."""
    return Rows("embed_from_file", table.shape[1], (), {"stored": table})


def logits(x: Rows, table: Tensor) -> Rows:
    """A projection in which tokens outside every segment's shortlist may get minus infinity."""
    return Rows("logits", table.shape[0], (x,), {"table": table})


def linear_by_head(x: Rows, weights: Tensor) -> Rows:
    """Each head of x times its own matrix, of [heads, outputs, inputs]."""
    return Rows("linear_by_head", weights.shape[0] * weights.shape[1], (x,), {"weights": weights})


def rms_norm(x: Rows, weight: Tensor, epsilon: float) -> Rows:
    """Normalises each run of columns as wide as the weight: the whole row, or each head."""
    return Rows("rms_norm", x.width, (x,), {"weight": weight, "epsilon": epsilon})


def layer_norm(x: Rows, weight: Tensor, bias: Tensor, epsilon: float) -> Rows:
    return Rows("layer_norm", x.width, (x,), {"weight": weight, "bias": bias, "epsilon": epsilon})


def activate(x: Rows, kind: Activation) -> Rows:
    return Rows("activate", x.width, (x,), {"kind": kind})


def silu(x: Rows) -> Rows:
    return activate(x, "silu")


def sigmoid(x: Rows) -> Rows:
    return activate(x, "sigmoid")


def cap(x: Rows, limit: float) -> Rows:
    """limit * tanh(x / limit). Minus infinity stays, since it marks a logit that was left out."""
    return Rows("cap", x.width, (x,), {"limit": limit})


def split(x: Rows, *widths: int) -> list[Rows]:
    """Cuts each run of sum(widths) columns, such as a head, into these parts, and collects the like ones."""
    whole = Rows("split", x.width, (x,), {"widths": widths})
    runs = x.width // sum(widths)
    return [Rows("part", runs * width, (whole,), {"index": index}) for index, width in enumerate(widths)]


def concat(*parts: Rows, runs: int = 1) -> Rows:
    """The reverse of split()."""
    return Rows("concat", sum(part.width for part in parts), parts, {"runs": runs})


def rope(x: Rows, frequencies: Floats, head_dim: int, *, scale: float = 1, adjacent: bool = False) -> Rows:
    """With n frequencies, rotates the pairs (i, i + n) of each head, scales them, and leaves its other columns.

    With `adjacent`, it first moves the columns (2i, 2i + 1) there.
    """
    angles = Rows("rope_angles", 2 * len(frequencies), (), {"frequencies": frequencies, "scale": scale})
    return Rows("rope", x.width, (x, angles), {"head_dim": head_dim, "adjacent": adjacent})


def position_scale(interval: int, weight: float) -> Rows:
    """One column: 1 + weight * ln(1 + floor(position / interval))."""
    return Rows("position_scale", 1, (), {"interval": interval, "weight": weight})


def attention(queries: Rows, cache: KvCache, scale: float, sinks: Tensor | None = None) -> Rows:
    """Causal, and grouped-query. A head's sink is one more logit in its softmax, with no value."""
    width = queries.width * cache.values.width // cache.keys.width
    arguments = {"cache": cache, "scale": scale, "sinks": sinks}
    return Rows("attention", width, (queries, cache.keys, cache.values), arguments)


def past_attention(queries: Rows, layer: int, scale: float) -> Rows:
    """For a guest: one row of each segment attends to what that KV layer of the host has cached before it."""
    return Rows("past_attention", queries.width, (queries,), {"layer": layer, "scale": scale})


def block_attention(
    queries: Rows, block: KvCache, layer: int, scale: float, *, causal: bool, sinks: Tensor | None = None
) -> Rows:
    """For a guest: attends to a KV layer of the host, and to the segment's own keys, which the host will overwrite.

    Unless it is causal, a row sees the later rows too. A negative layer counts from the last.
    """
    arguments = {"layer": layer, "scale": scale, "window": block.window, "causal": causal, "sinks": sinks}
    return Rows("block_attention", queries.width, (queries, block.keys, block.values), arguments)


def latent_attention(queries: Rows, keys: Rows, value_dim: int, scale: float) -> Rows:
    """Attention with one KV head, whose values are the first columns of its keys."""
    width = queries.width // keys.width * value_dim
    return Rows("latent_attention", width, (queries, keys), {"value_dim": value_dim, "scale": scale})


def choose_keys(queries: Rows, keys: Rows, weights: Rows, count: int) -> Rows:
    """The best tokens so far, by the sum over heads of weight * relu(query * key). Among equals, the earliest."""
    return Rows("choose_keys", count, (queries, keys, weights), {"count": count})


def sparse_attention(queries: Rows, keys: Rows, chosen: Rows, value_dim: int, scale: float) -> Rows:
    """Latent attention, to the tokens from choose_keys() alone."""
    width = queries.width // keys.width * value_dim
    return Rows("sparse_attention", width, (queries, keys, chosen), {"value_dim": value_dim, "scale": scale})


def full_attention(queries: Rows, keys: Rows, values: Rows, heads: int) -> Rows:
    """Each query of a segment attends to all of its keys, which may be other rows. Nothing is cached."""
    return Rows("full_attention", values.width, (queries, keys, values), {"heads": heads})


def experts(
    x: Rows,
    router_logits: Rows,
    experts: Sequence[Expert],
    routing: Routing,
    activation: Gating = "silu",
    biases: Expert | None = None,
) -> Rows:
    """The weighted sum of down(activation(gate(x), up(x))) over each row's experts.

    Any logits past the last expert's are those of identity experts. Each of the `biases` has a row for each expert.
    """
    arguments = {"experts": experts, "routing": routing, "activation": activation, "biases": biases}
    return Rows("experts", experts[0].down.shape[0], (x, router_logits), arguments)


def convolve(x: Rows, taps: Tensor, bias: Tensor | None = None) -> Rows:
    """A causal convolution of each column with its own row of taps, the oldest first."""
    return Rows("convolve", x.width, (x,), {"taps": taps, "bias": bias, "silu": False})


def block_convolve(x: Rows, corrections: Rows, taps: Tensor) -> Rows:
    """Row t is the sum over i of (taps[i] + corrections[t, i]) * x[t - i], within its segment.

    A correction counts for a group of neighbouring columns.
    """
    return Rows("block_convolve", x.width, (x, corrections), {"taps": taps})


def delta_rule(qkv: Rows, step_logits: Rows, strength_logits: Rows, rule: DeltaRule) -> Rows:
    """The gated delta rule, over queries and keys that it scales to the lengths key_dim^-1/2 and 1."""
    width = qkv.width - 2 * rule.key_heads * rule.key_dim
    return Rows("delta_rule", width, (qkv, step_logits, strength_logits), {"rule": rule})


def selective_scan(vkq: Rows, step_logits: Rows, scan: SelectiveScan) -> Rows:
    """Mamba-2: the state gains step * key * value', and the query reads it. Its paper calls them x, B and C."""
    return Rows("selective_scan", vkq.width - 2 * scan.groups * scan.key_dim, (vkq, step_logits), {"scan": scan})


def context_and_rest(x: Rows, output: str) -> tuple[Rows, Rows]:
    """For cross-attention: a segment's rows before those that are wanted for the output, and those."""
    context = Rows("unselected", x.width, (x,), {"output": output})
    return context, Rows("select", x.width, (x,), {"outputs": (output,)})


def in_order(roots: Sequence[Rows]) -> list[Rows]:
    """All that the roots depend on, and they. Each comes after its inputs."""
    finished: dict[Rows, None] = {}
    path = list(reversed(roots))
    while path:
        unfinished = [source for source in path[-1].inputs if source not in finished]
        if unfinished:
            path += reversed(unfinished)
        else:
            finished[path.pop()] = None
    # The sort is stable, which orders what fusion made of one call.
    return sorted(finished, key=lambda node: node.serial)
