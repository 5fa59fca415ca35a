"""The operations that treat each row alone. Values between them are float32."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from forerun.backends.graph import Activation, Expert, Gating, Linear, Routing
from forerun.backends.pytorch.weights import DeviceWeights
from forerun.checkpoint.tensor import Tensor

_ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}
# Not cuDNN's, which takes longer than a whole step to plan for each new length.
_CUDA_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_KERNEL_CHOICE = threading.Lock()  # which holds for the whole process


@dataclass(frozen=True)
class DeviceRows:
    data: torch.Tensor
    counts: tuple[int, ...]  # how many rows each segment has


def angles_of(positions: torch.Tensor, frequencies: torch.Tensor, scale: float) -> torch.Tensor:
    angles = torch.outer(positions.float(), frequencies)
    return scale * torch.cat([angles.cos(), angles.sin()], dim=1)


def scales_of(positions: torch.Tensor, interval: int, weight: float) -> torch.Tensor:
    return 1 + weight * (positions // interval).float().log1p()[:, None]


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, visible: torch.Tensor, scale: float, sinks: torch.Tensor | None
) -> torch.Tensor:
    """`sinks` has a logit for each head and query. It becomes the bias of one more key and value, both zero."""
    mask = visible
    if sinks is not None:
        shape = q.shape[:3]
        biases = q.new_zeros(*shape, k.shape[2]).masked_fill(~visible, -torch.inf)
        mask = torch.cat([biases, sinks.to(q.dtype).expand(shape)[..., None]], 3)
        k, v = (functional.pad(part, (0, 0, 0, 1)) for part in (k, v))
    with contextlib.ExitStack() as stack:
        if q.is_cuda:
            stack.enter_context(_KERNEL_CHOICE)
            stack.enter_context(sdpa_kernel(_CUDA_KERNELS))
        return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)


def _gated(gate: torch.Tensor, up: torch.Tensor, kind: Gating) -> torch.Tensor:
    if kind != "clamped":
        return _ACTIVATIONS[kind](gate) * up
    gate = gate.clamp(max=7)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)


class RowOps:
    def __init__(self, weights: DeviceWeights) -> None:
        self._weights = weights

    def rms_norm(self, x: DeviceRows, weight: Tensor, epsilon: float) -> DeviceRows:
        runs = x.data.unflatten(1, (-1, *weight.shape))
        return replace(x, data=functional.rms_norm(runs, list(weight.shape), self._weights[weight], epsilon).flatten(1))

    def layer_norm(self, x: DeviceRows, weight: Tensor, bias: Tensor, epsilon: float) -> DeviceRows:
        return replace(
            x, data=functional.layer_norm(x.data, weight.shape, self._weights[weight], self._weights[bias], epsilon)
        )

    def add(self, x: DeviceRows, other: DeviceRows) -> DeviceRows:
        return replace(x, data=x.data + other.data)

    def multiply(self, x: DeviceRows, other: DeviceRows) -> DeviceRows:
        return replace(x, data=x.data * other.data)

    def scale(self, x: DeviceRows, factor: float) -> DeviceRows:
        return replace(x, data=x.data * factor)

    def cap(self, x: DeviceRows, limit: float) -> DeviceRows:
        return replace(x, data=x.data.where(x.data.isneginf(), limit * (x.data / limit).tanh()))

    def activate(self, x: DeviceRows, kind: Activation) -> DeviceRows:
        return replace(x, data=_ACTIVATIONS[kind](x.data))

    def _project(self, x: DeviceRows, layer: Linear) -> torch.Tensor:
        weight = self._weights[layer.weight]
        out = functional.linear(x.data.to(weight.dtype), weight).float()
        return out + self._weights[layer.bias] if layer.bias else out

    def linear(self, x: DeviceRows, residual: DeviceRows, layer: Linear) -> DeviceRows:
        return replace(x, data=self._project(x, layer) + residual.data)

    def linears(self, x: DeviceRows, layers: Sequence[Linear]) -> Sequence[DeviceRows]:
        return [replace(x, data=self._project(x, layer)) for layer in layers]

    def logits(self, x: DeviceRows, table: Tensor) -> DeviceRows:
        return replace(x, data=self._project(x, Linear(table)))

    def linear_by_head(self, x: DeviceRows, weights: Tensor) -> DeviceRows:
        matrices = self._weights[weights]
        heads = x.data.unflatten(1, (len(matrices), -1)).to(matrices.dtype)
        return replace(x, data=torch.einsum("rhi,hoi->rho", heads, matrices).flatten(1).float())

    def glu(self, x: DeviceRows, gate: Linear, up: Linear, activation: Gating) -> DeviceRows:
        return replace(x, data=_gated(self._project(x, gate), self._project(x, up), activation))

    def experts(
        self,
        x: DeviceRows,
        router_logits: DeviceRows,
        residual: DeviceRows | None = None,
        *,
        experts: Sequence[Expert],
        routing: Routing,
        activation: Gating,
        biases: Expert | None,
    ) -> DeviceRows:
        """Grouping the rows by expert would need their counts on the host, so many rows go through every expert."""
        chosen, shares = self._route(router_logits.data, routing)
        total = residual.data if residual else torch.zeros_like(x.data[:, :1])
        if router_logits.data.shape[1] > len(experts):
            is_identity = chosen >= len(experts)
            total = total + (shares * is_identity).sum(1, keepdim=True) * x.data
            chosen, shares = chosen.masked_fill(is_identity, 0), shares.masked_fill(is_identity, 0)
        gate, up, down = (self._weights.stacked(matrices) for matrices in zip(*experts, strict=True))
        gate_bias, up_bias, down_bias = [self._weights[each] for each in biases] if biases else [None] * 3
        if down_bias is not None:
            total = total + (down_bias[chosen] * shares[..., None]).sum(1)
        is_few = chosen.numel() <= len(experts)

        def project(matrices: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            """[rows, chosen, inner] for few rows, and otherwise [experts, rows, inner]."""
            rows = x.data.to(matrices.dtype)
            if is_few:
                out = (matrices[chosen] @ rows[:, None, :, None])[..., 0]
                return out if bias is None else out + bias[chosen]
            out = rows.expand(len(experts), -1, -1).bmm(matrices.mT)
            return out if bias is None else out + bias[:, None]

        if not is_few:
            shares = shares.new_zeros(len(chosen), len(experts)).scatter_add(1, chosen, shares).T
        # An expert that was not chosen may overflow, and infinity times zero is NaN.
        inner = _gated(project(gate, gate_bias), project(up, up_bias), activation).where(shares[..., None] != 0, 0)
        inner = (inner * shares[..., None]).to(down.dtype)
        if is_few:
            return replace(x, data=total + (down[chosen] @ inner[..., None])[..., 0].sum(1, dtype=torch.float32))
        return replace(x, data=total + inner.bmm(down.mT).sum(0, dtype=torch.float32))

    def _route(self, logits: torch.Tensor, routing: Routing) -> tuple[torch.Tensor, torch.Tensor]:
        def best(values: torch.Tensor, count: int) -> torch.Tensor:
            return values.argsort(dim=1, descending=True, stable=True)[:, :count]

        scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
        groups = (scores + (self._weights[routing.bias] if routing.bias else 0)).unflatten(1, (routing.groups, -1))
        kept = best(groups.sort(descending=True).values[..., :2].sum(2), routing.kept_groups)
        dropped = groups.new_ones(groups.shape[:2], dtype=torch.bool).scatter(1, kept, False)
        chosen = best(groups.masked_fill(dropped[..., None], -torch.inf).flatten(1), routing.active)
        weights = scores.gather(1, chosen)
        if routing.normalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        if routing.expert_scales:
            weights = weights * self._weights[routing.expert_scales][chosen]
        return chosen, routing.scale * weights

    def gate(self, x: DeviceRows, gate: DeviceRows, activation: Gating) -> DeviceRows:
        return replace(x, data=_gated(gate.data, x.data, activation))

    def split(self, x: DeviceRows, widths: Sequence[int]) -> Sequence[DeviceRows]:
        parts = x.data.unflatten(1, (-1, sum(widths))).split(list(widths), dim=2)
        return [replace(x, data=part.flatten(1)) for part in parts]

    def concat(self, *parts: DeviceRows, runs: int = 1) -> DeviceRows:
        return replace(
            parts[0], data=torch.cat([part.data.unflatten(1, (runs, -1)) for part in parts], dim=2).flatten(1)
        )

    def rope(self, x: DeviceRows, angles: DeviceRows, head_dim: int, adjacent: bool) -> DeviceRows:
        cos, sin = angles.data[:, None].chunk(2, dim=2)
        pairs = cos.shape[2]
        a, b, rest = x.data.unflatten(1, (-1, head_dim)).tensor_split([pairs, 2 * pairs], dim=2)
        if adjacent:
            a, b = torch.cat([a, b], dim=2).unflatten(2, (pairs, 2)).unbind(3)
        return replace(x, data=torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=2).flatten(1))
