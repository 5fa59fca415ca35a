"""Runs a network's operations one by one in PyTorch, in float32: each native operation's oracle."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from forerun.backends.ops import PAGE_TOKENS, Expert, Linear, Network, Routing, Segment
from forerun.checkpoint.tensor import Floats, Tensor


@dataclass(frozen=True)
class _Rows:
    data: torch.Tensor
    counts: tuple[int, ...]  # how many of each segment's last rows these are


class _Step:
    """Implements Ops for one batch."""

    def __init__(
        self,
        segments: Sequence[Segment],
        weight: Callable[[Tensor], torch.Tensor],
        slots: dict[tuple[int, int], torch.Tensor],
        kv_dtype: torch.dtype,
    ) -> None:
        self._segments, self._weight, self._slots, self._kv_dtype = segments, weight, slots, kv_dtype
        self._counts = tuple(len(segment.tokens) for segment in segments)
        self._attention_calls = 0

    def embed(self, table: Tensor) -> _Rows:
        tokens = [token for segment in self._segments for token in segment.tokens]
        return _Rows(self._weight(table)[tokens], self._counts)

    def rms_norm(self, x: _Rows, weight: Tensor, epsilon: float) -> _Rows:
        runs = x.data.unflatten(1, (-1, *weight.shape))
        return replace(x, data=functional.rms_norm(runs, list(weight.shape), self._weight(weight), epsilon).flatten(1))

    def linear(self, x: _Rows, layer: Linear, residual: _Rows | None = None) -> _Rows:
        out = functional.linear(x.data, self._weight(layer.weight), self._weight(layer.bias) if layer.bias else None)
        return replace(x, data=out + residual.data if residual else out)

    def linears(self, x: _Rows, *layers: Linear) -> Sequence[_Rows]:
        return [self.linear(x, layer) for layer in layers]

    def swiglu(self, x: _Rows, gate: Linear, up: Linear) -> _Rows:
        return replace(x, data=functional.silu(self.linear(x, gate).data) * self.linear(x, up).data)

    def experts(
        self, x: _Rows, router_logits: _Rows, experts: Sequence[Expert], routing: Routing, residual: _Rows
    ) -> _Rows:
        chosen, weights = self._route(router_logits.data, routing)
        out = residual.data.clone()
        for index, (gate, up, down) in enumerate(experts):
            rows, ranks = torch.where(chosen == index)
            hidden = self.swiglu(replace(x, data=x.data[rows]), Linear(gate), Linear(up))
            out[rows] += weights[rows, ranks, None] * self.linear(hidden, Linear(down)).data
        return replace(x, data=out)

    def _route(self, logits: torch.Tensor, routing: Routing) -> tuple[torch.Tensor, torch.Tensor]:
        def best(values: torch.Tensor, count: int) -> torch.Tensor:
            return values.argsort(dim=1, descending=True, stable=True)[:, :count]

        scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
        groups = (scores + (self._weight(routing.bias) if routing.bias else 0)).unflatten(1, (routing.groups, -1))
        kept = best(groups.sort(descending=True).values[..., :2].sum(2), routing.kept_groups)
        dropped = torch.ones(groups.shape[:2], dtype=torch.bool).scatter(1, kept, False)
        chosen = best(groups.masked_fill(dropped[..., None], -torch.inf).flatten(1), routing.active)
        weights = scores.gather(1, chosen)
        return chosen, routing.scale * (
            weights / (weights.sum(1, keepdim=True) + 1e-20) if routing.normalize else weights
        )

    def rope_angles(self, frequencies: Floats) -> _Rows:
        positions = [segment.position + i for segment in self._segments for i in range(len(segment.tokens))]
        angles = torch.outer(torch.tensor(positions, dtype=torch.float32), torch.tensor(frequencies))
        return _Rows(torch.cat([angles.cos(), angles.sin()], dim=1), self._counts)

    def rope(self, x: _Rows, angles: _Rows, head_dim: int) -> _Rows:
        cos, sin = angles.data[:, None].chunk(2, dim=2)
        pairs = cos.shape[2]
        a, b, rest = x.data.unflatten(1, (-1, head_dim)).tensor_split([pairs, 2 * pairs], dim=2)
        return replace(x, data=torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=2).flatten(1))

    def attention(self, queries: _Rows, keys: _Rows, values: _Rows, kv_heads: int, scale: float) -> _Rows:
        self._attention_calls += 1
        key_width = keys.data.shape[1]
        new_slots = torch.cat([keys.data, values.data], dim=1).split(list(self._counts))
        outputs = []
        for segment, q, new in zip(self._segments, queries.data.split(list(self._counts)), new_slots, strict=True):
            slots = self._extend_cache(segment, new)
            k, v = (part.unflatten(1, (kv_heads, -1)) for part in (slots[:, :key_width], slots[:, key_width:]))
            q, k, v = (part.transpose(0, 1) for part in (q.unflatten(1, (-1, k.shape[2])), k, v))
            visible = torch.ones(len(new), len(slots), dtype=torch.bool).tril(segment.cached)
            out = functional.scaled_dot_product_attention(q, k, v, attn_mask=visible, scale=scale, enable_gqa=True)
            outputs.append(out.transpose(0, 1).flatten(1))
        return _Rows(torch.cat(outputs), self._counts)

    def _extend_cache(self, segment: Segment, new: torch.Tensor) -> torch.Tensor:
        """Stores the new rows, and gives all of the sequence's as the cache has rounded them."""
        keys = [(self._attention_calls, page) for page in segment.pages]
        for key in keys:
            if key not in self._slots:
                self._slots[key] = torch.zeros(PAGE_TOKENS, new.shape[1], dtype=self._kv_dtype)
        for slot, row in enumerate(new, segment.cached):
            self._slots[keys[slot // PAGE_TOKENS]][slot % PAGE_TOKENS] = row
        return torch.cat([self._slots[key] for key in keys])[: segment.cached + len(new)].float()

    def select(self, x: _Rows, *outputs: str) -> _Rows:
        counts = tuple(max(segment.wanted.get(name, 0) for name in outputs) for segment in self._segments)
        parts = zip(x.data.split(list(x.counts)), counts, strict=True)
        return _Rows(torch.cat([rows[len(rows) - count :] for rows, count in parts]), counts)


class EagerProgram:
    def __init__(self, network: Network, kv_type: str) -> None:
        self._network = network
        self._kv_dtype = {"f16": torch.float16, "f32": torch.float32}[kv_type]
        self._weight = functools.cache(lambda tensor: torch.tensor(tensor.floats()))
        self._slots: dict[tuple[int, int], torch.Tensor] = {}  # by attention call and page

    def run(self, segments: Sequence[Segment]) -> Mapping[str, Floats]:
        outputs = self._network.forward(_Step(segments, self._weight, self._slots, self._kv_dtype))
        return {name: rows.data.numpy() for name, rows in outputs.items()}


class EagerBackend:
    description = "PyTorch reference"

    def load(self, network: Network, kv_type: str, pages: int) -> EagerProgram:
        return EagerProgram(network, kv_type)
