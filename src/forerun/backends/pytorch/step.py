"""The operations that depend on a step's segments. None of them reads a value back from the device."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch.nn import functional

from forerun.backends.file_table import FileTable
from forerun.backends.graph import DeltaRule, SelectiveScan
from forerun.backends.ops import UNDO_TOKENS
from forerun.backends.pytorch import recurrent
from forerun.backends.pytorch.kv_cache import PagedKvLayer
from forerun.backends.pytorch.layout import StepLayout
from forerun.backends.pytorch.rowwise import DeviceRows, RowOps, angles_of, attend, scales_of
from forerun.backends.pytorch.slabs import Slabs
from forerun.backends.pytorch.uploads import Group, Timeline, Uploads
from forerun.backends.pytorch.weights import DeviceWeights
from forerun.checkpoint.tensor import Tensor
from forerun.checkpoint.types import Floats


@dataclass
class Memory:
    """What a network keeps between steps. Its first step declares the layers."""

    kv_type: str
    pages: list[Slabs]  # for each cache group
    states: Slabs
    kv_layers: list[PagedKvLayer] = field(default_factory=list)
    recurrences: list[tuple[int, int]] = field(default_factory=list)  # handles of a state and of its log
    windows: dict[PagedKvLayer, int] = field(default_factory=dict)
    cache_groups: dict[int, int] = field(default_factory=dict)  # by window
    file_table: FileTable | None = None

    @property
    def moves(self) -> int:
        return sum(slabs.moves for slabs in (*self.pages, self.states))


def _before_own(causal: torch.Tensor) -> torch.Tensor:
    return functional.pad(causal, (0, 1))[..., 1:]


def _up_to_last(causal: torch.Tensor) -> torch.Tensor:
    return causal[:, :, -1:].expand_as(causal)


class Step(RowOps):
    def __init__(self, uploads: Uploads, weights: DeviceWeights, memory: Memory) -> None:
        super().__init__(weights)
        self._uploads, self._layout, self._memory = uploads, uploads.layout, memory
        self._kv_calls = self._recurrent_calls = 0
        self._windows, self._cache_groups = memory.windows, memory.cache_groups
        self._known_groups: dict[tuple[tuple[int, ...], int], tuple[list[Group], torch.Tensor]] = {}
        self.queries: dict[PagedKvLayer, DeviceRows] = {}  # if any segment wants them

    def input(self, width: int) -> DeviceRows:
        return DeviceRows(self._uploads.one(StepLayout.features, width), self._layout.counts)

    def embed(self, table: Tensor) -> DeviceRows:
        return DeviceRows(self._weights[table][self._uploads.one(StepLayout.tokens)].float(), self._layout.counts)

    def embed_from_file(self, stored: Tensor) -> DeviceRows:
        self._memory.file_table = self._memory.file_table or FileTable(stored)
        return DeviceRows(self._uploads.one(StepLayout.file_rows, self._memory.file_table), self._layout.counts)

    def rope_angles(self, frequencies: Floats, scale: float) -> DeviceRows:
        rates = self._uploads.one(StepLayout.constant, tuple(frequencies))
        return DeviceRows(angles_of(self._uploads.one(StepLayout.positions), rates, scale), self._layout.counts)

    def position_scale(self, interval: int, weight: float) -> DeviceRows:
        return DeviceRows(scales_of(self._uploads.one(StepLayout.positions), interval, weight), self._layout.counts)

    def select(self, x: DeviceRows, outputs: Sequence[str]) -> DeviceRows:
        if (counts := self._layout.wanted(outputs)) == x.counts:
            return x
        return DeviceRows(x.data[self._uploads.one(StepLayout.last_rows, x.counts, counts)], counts)

    def unselected(self, x: DeviceRows, output: str) -> DeviceRows:
        counts = tuple(map(operator.sub, self._layout.counts, self._layout.wanted([output])))
        return DeviceRows(x.data[self._uploads.one(StepLayout.first_rows, x.counts, counts)], counts)

    def attention(
        self,
        queries: DeviceRows,
        keys: DeviceRows,
        values: DeviceRows,
        kv_heads: int,
        scale: float,
        window: int,
        sinks: Tensor | None,
    ) -> DeviceRows:
        parts = [part.data.unflatten(1, (kv_heads, -1)) for part in (keys, values)]
        layer = self._cache(parts, queries.data.shape[1], scale, window)
        self._note(layer, queries)
        return self._attend(queries, layer, slice(layer.key_dim, None), scale, sinks=sinks)

    def borrowed_attention(self, queries: DeviceRows, layer: int, scale: float) -> DeviceRows:
        lender = self._memory.kv_layers[layer]
        return self._attend(queries, lender, slice(lender.key_dim, None), scale)

    def past_attention(self, queries: DeviceRows, layer: int, scale: float) -> DeviceRows:
        lender = self._memory.kv_layers[layer]
        return self._attend(queries, lender, slice(lender.key_dim, None), scale, sight=_before_own)

    def block_attention(
        self,
        queries: DeviceRows,
        keys: DeviceRows,
        values: DeviceRows,
        layer: int,
        scale: float,
        window: int,
        causal: bool,
        sinks: Tensor | None,
    ) -> DeviceRows:
        lender = self._memory.kv_layers[layer]
        rows = torch.cat([part.data.unflatten(1, (lender.kv_heads, -1)) for part in (keys, values)], 2)
        lender.write(rows, self._uploads.one(StepLayout.new_slots, self._cache_groups[self._windows[lender]]))
        sight = None if causal else _up_to_last
        return self._attend(queries, lender, slice(lender.key_dim, None), scale, sinks=sinks, sight=sight, most=window)

    def store_keys(self, keys: DeviceRows, values: DeviceRows, kv_heads: int, window: int) -> None:
        self._cache([part.data.unflatten(1, (kv_heads, -1)) for part in (keys, values)], 0, 1, window)

    def block_convolve(self, x: DeviceRows, corrections: DeviceRows, taps: Tensor) -> DeviceRows:
        count, width = taps.shape
        by_tap = corrections.data.unflatten(1, (count, -1))
        weights = self._weights[taps].float() + by_tap.repeat_interleave(width // by_tap.shape[2], 2)
        places = self._uploads.one(StepLayout.places, x.counts)[:, None]
        earlier = [x.data.roll(tap, 0).where(places >= tap, 0) for tap in range(count)]
        return replace(x, data=(weights * torch.stack(earlier, 1)).sum(1))

    def latent_attention(self, queries: DeviceRows, keys: DeviceRows, value_dim: int, scale: float) -> DeviceRows:
        return self.sparse_attention(queries, keys, None, value_dim, scale)

    def sparse_attention(
        self, queries: DeviceRows, keys: DeviceRows, chosen: DeviceRows | None, value_dim: int, scale: float
    ) -> DeviceRows:
        layer = self._cache([keys.data[:, None]], queries.data.shape[1], scale)
        self._note(layer, queries)
        return self._attend(queries, layer, slice(value_dim), scale, chosen=chosen)

    def choose_keys(self, queries: DeviceRows, keys: DeviceRows, weights: DeviceRows, count: int) -> DeviceRows:
        layer = self._cache([keys.data[:, None]], 0, 1)
        by_head = queries.data.unflatten(1, (-1, layer.key_dim))
        groups, places = self._groups(queries.counts, 0)
        chosen = [by_head.new_empty(0, count)]
        for rows, slots, visible in groups:
            products = by_head[rows] @ layer.read(torch.float32, slots)[:, None, :, 0].mT
            scores = (weights.data[rows][..., None] * products.relu()).sum(2).masked_fill(~visible[:, 0], -torch.inf)
            best = scores.argsort(dim=2, descending=True, stable=True)[..., :count].flatten(0, 1)
            chosen.append(functional.pad(best.float(), (0, count - best.shape[1]), value=-1))
        return replace(queries, data=torch.cat(chosen)[places])

    def store(self, x: DeviceRows) -> None:
        self._cache([x.data[:, None]], 0, 1)

    def full_attention(self, queries: DeviceRows, keys: DeviceRows, values: DeviceRows, heads: int) -> DeviceRows:
        parts = (
            x.data.unflatten(1, (heads, -1)).transpose(0, 1).split(list(x.counts), 1) for x in (queries, keys, values)
        )
        mixed = [functional.scaled_dot_product_attention(*segment) for segment in zip(*parts, strict=True)]
        return replace(queries, data=torch.cat(mixed, 1).transpose(0, 1).flatten(1))

    def convolve(self, x: DeviceRows, taps: Tensor, bias: Tensor | None, silu: bool) -> DeviceRows:
        def run(state: torch.Tensor, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            return recurrent.convolve(state, inputs, self._weights[taps], self._timeline.settling)

        out = self._recur(x, (taps.shape[1] - 1, taps.shape[0]), run).data
        out = out + self._weights[bias] if bias else out
        return replace(x, data=functional.silu(out) if silu else out)

    def selective_scan(self, vkq: DeviceRows, step_logits: DeviceRows, scan: SelectiveScan) -> DeviceRows:
        width, heads, timeline = scan.groups * scan.key_dim, step_logits.data.shape[1], self._timeline
        values = vkq.data.shape[1] - 2 * width

        def run(state: torch.Tensor, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            v, k, q, logits = inputs.split([values, width, width, heads], 2)
            q, k = (part.unflatten(2, (scan.groups, -1)).repeat_interleave(heads // scan.groups, 2) for part in (q, k))
            q, k, v = (part.transpose(1, 2) for part in (q, k, v.unflatten(2, (heads, -1))))
            steps = functional.softplus(logits + self._weights[scan.step_bias]) * timeline.real[..., None]
            steps = steps.mT[..., None]
            rate, skip = (self._weights[each][:, None, None] for each in (scan.rate, scan.skip))
            out, settled = recurrent.selective_scan(state, (q, k, v * steps), rate * steps, timeline.settling)
            return (out + skip * v).transpose(1, 2).flatten(2), settled

        return self._recur(self.concat(vkq, step_logits), (heads, scan.key_dim, values // heads), run)

    def delta_rule(
        self, qkv: DeviceRows, step_logits: DeviceRows, strength_logits: DeviceRows, rule: DeltaRule
    ) -> DeviceRows:
        width, heads, timeline = rule.key_heads * rule.key_dim, len(rule.key_head_of), self._timeline
        values = qkv.data.shape[1] - 2 * width
        key_head_of = self._uploads.one(StepLayout.constant, tuple(rule.key_head_of))

        def run(state: torch.Tensor, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            q, k, v, steps, strengths = inputs.split([width, width, values, heads, heads], 2)
            q, k = (part.unflatten(2, (rule.key_heads, -1))[:, :, key_head_of] for part in (q, k))
            q, k = (part * (part.square().sum(3, keepdim=True) + 1e-6).rsqrt() for part in (q, k))
            decays = self._weights[rule.rate] * functional.softplus(steps + self._weights[rule.step_bias])
            q, k, v = (part.transpose(1, 2) for part in (q * rule.key_dim**-0.5, k, v.unflatten(2, (heads, -1))))
            decays, strengths = (
                (part * timeline.real[..., None]).mT[..., None] for part in (decays, strengths.sigmoid())
            )
            out, settled = recurrent.delta_rule(state, (q, k, v), decays, strengths, timeline.settling)
            return out.transpose(1, 2).flatten(2), settled

        return self._recur(self.concat(qkv, step_logits, strength_logits), (heads, rule.key_dim, values // heads), run)

    @property
    def _timeline(self) -> Timeline:
        return Timeline(*self._uploads.all(StepLayout.timeline))

    def _groups(self, counts: tuple[int, ...], window: int) -> tuple[list[Group], torch.Tensor]:
        """And where the rows are among the groups' padded ones."""
        if (counts, window) not in self._known_groups:
            places, *parts = self._uploads.all(StepLayout.groups, counts, self._cache_groups[window])
            groups = [Group.of(*parts[first : first + 3]) for first in range(0, len(parts), 3)]  # three arrays each
            self._known_groups[counts, window] = groups, places
        return self._known_groups[counts, window]

    def _cache(self, parts: list[torch.Tensor], query_width: int, scale: float, window: int = 0) -> PagedKvLayer:
        group = self._cache_groups.setdefault(window, len(self._cache_groups))
        memory, layers = self._memory, self._memory.kv_layers
        if self._kv_calls == len(layers):
            first, widths = layers[-1].queries.stop if layers else 0, [part.shape[2] for part in parts]
            columns = slice(first, first + query_width)
            layers.append(PagedKvLayer(memory.pages[group], memory.kv_type, parts[0].shape[1], widths, columns, scale))
        layer, self._kv_calls = layers[self._kv_calls], self._kv_calls + 1
        layer.write(torch.cat(parts, 2), self._uploads.one(StepLayout.new_slots, group))
        self._windows[layer] = window
        return layer

    def _note(self, layer: PagedKvLayer, queries: DeviceRows) -> None:
        if self._layout.notes_queries:
            self.queries[layer] = queries

    def _attend(
        self,
        queries: DeviceRows,
        layer: PagedKvLayer,
        values: slice,
        scale: float,
        *,
        sinks: Tensor | None = None,
        chosen: DeviceRows | None = None,
        sight: Callable[[torch.Tensor], torch.Tensor] | None = None,
        most: int = 0,
    ) -> DeviceRows:
        """`sight` changes the causal mask, and `most` shortens the layer's window."""
        window = min(filter(None, (self._windows[layer], most)), default=0)
        dtype = torch.float32 if self._memory.kv_type == "f32" else self._weights.half
        by_head = queries.data.unflatten(1, (layer.kv_heads, -1, layer.key_dim)).to(dtype)
        groups, places = self._groups(queries.counts, self._windows[layer])
        sharing = by_head.shape[2]
        outputs = [by_head.new_empty(0, layer.kv_heads * sharing * len(range(sum(layer.widths))[values]))]
        for rows, slots, causal in groups:
            visible = sight(causal) if sight else causal
            if window:
                visible = visible & ~functional.pad(causal, (0, window))[..., window:]
            if chosen:
                marks = visible.new_zeros(*rows.shape, 1 + slots.shape[1])
                visible = visible & marks.scatter(2, chosen.data[rows].long() + 1, True)[:, None, :, 1:]
            cached = layer.read(dtype, slots).transpose(1, 2)
            # The query heads of a KV head go in as more queries, which every fused kernel takes.
            q, mask = by_head[rows].permute(0, 2, 3, 1, 4).flatten(2, 3), visible.repeat(1, 1, sharing, 1)
            k, v = cached[..., : layer.key_dim], cached[..., values]
            logits = self._weights[sinks].view(-1, sharing).repeat_interleave(rows.shape[1], 1) if sinks else None
            mixed = attend(q, k, v, mask, scale, logits)
            outputs.append(mixed.unflatten(2, (sharing, -1)).permute(0, 3, 1, 2, 4).flatten(2).flatten(0, 1))
        return replace(queries, data=torch.cat(outputs)[places].float())

    def _recur(
        self,
        x: DeviceRows,
        state_shape: tuple[int, ...],
        run: Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]],
    ) -> DeviceRows:
        """Replays each sequence's log from its settled state, goes on with the new rows, and logs the unsettled."""
        slabs, handles, timeline = self._memory.states, self._memory.recurrences, self._timeline
        if self._recurrent_calls == len(handles):
            handles.append(
                (slabs.add(state_shape, torch.float32), slabs.add((UNDO_TOKENS, x.data.shape[1]), torch.float32))
            )
        states, logs = (slabs[handle] for handle in handles[self._recurrent_calls])
        self._recurrent_calls += 1
        inputs = torch.cat([logs[timeline.slots].flatten(0, 1), x.data])[timeline.sources]
        started = timeline.started.view(-1, *[1] * len(state_shape))
        out, states[timeline.slots] = run(states[timeline.slots].where(started, 0), inputs)
        logs[timeline.slots] = recurrent.times_from(inputs, timeline.settling, UNDO_TOKENS)
        return replace(x, data=out.flatten(0, 1)[timeline.rows])
