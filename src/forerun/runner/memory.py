"""Sizes the context and the KV pool to the memory at hand."""

import math
import warnings
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from forerun.backends.ops import PAGE_TOKENS
from forerun.backends.packed import disk_can_take, packed_folder
from forerun.cache.groups import most_window_pages
from forerun.cache.pages import pages_for
from forerun.checkpoint.tensor import Tensor
from forerun.errors import ForerunWarning, NotEnoughMemoryError
from forerun.models.model_spec import ModelSpec
from forerun.runner.kv_budget import largest_budget
from forerun.runner.kv_sizes import most_pages, page_bytes_by_window
from forerun.system import address_space, format_bytes, room_to_reserve

_WORKING_BYTES = 128 << 20  # activations, logits and loading buffers
_SMALLEST_DEFAULT_CONTEXT = 512
_POOL_CONTEXTS = 32  # full contexts that the pool may hold; pages take memory only once used
_POOL_SHARE = 0.8  # of what the weights leave, unless the user asks for a context that needs more
_STATE_SHARE = 0.25  # likewise, for the recurrent states of sequences after the first
_CACHE_SHARE, _MOST_CACHE_BYTES = 0.25, 4 << 30  # it lives in the pool, and makes way for requests
_NEARLY_ALL, _MAPPED_SHARE = 0.9, 0.75  # weights above the first are mapped, and the second is left to them
_MAX_STATES = 64  # they too take memory only once used
SHARED_CONTEXT = 32768  # the longest default beside other models, which must leave all of a pool's memory free
_SHARED_CONTEXTS, _SHARED_SHARE = 4, 0.125  # a pool there holds so many contexts, if they fit in that share
_TOKENIZER_BYTES = 1024  # for each token of a vocabulary


@dataclass(frozen=True)
class MemoryPlan:
    ctx_size: int
    pages: int
    states: int
    cache_bytes: int = _MOST_CACHE_BYTES  # the prompt cache's limit, unless the user sets one
    mapped: bool = False  # whether the weights stay on disk
    window_pages: Mapping[int, int] = field(default_factory=dict)  # in place of `pages`, for a group with that window
    nbytes: int = 0  # the most that it holds, once every page is used
    weight_bytes: int = 0


class _KvSizes:
    """What one sequence holds in the cache groups of all the models. The first is the target."""

    def __init__(self, models: Sequence[ModelSpec], kv_type: str, budgeted: bool) -> None:
        self.page_bytes = sum((page_bytes_by_window(model, kv_type) for model in models), Counter[int]())
        # Under a KV budget the context is the budget's capacity, and the text outgrows it in these.
        self._sliding = models[0].sliding_windows if budgeted else set()

    def pages(self, window: int, context: int) -> int:
        return most_window_pages(window) if window in self._sliding else most_pages(window, context)

    def nbytes(self, context: int) -> int:
        return sum(size * self.pages(window, context) for window, size in self.page_bytes.items())

    def longest_context(self, nbytes: int, most: int) -> int:
        """Up to `most`, that fits."""
        pages = bisect_right(range(1, pages_for(most) + 1), nbytes, key=lambda count: self.nbytes(count * PAGE_TOKENS))
        return min(most, pages * PAGE_TOKENS)


def _spare_beside_others(context_bytes: int, available: int) -> int:
    pool_bytes = max(context_bytes, min(_SHARED_CONTEXTS * context_bytes, _SHARED_SHARE * available))
    return math.ceil(pool_bytes / _POOL_SHARE / (1 - _STATE_SHARE)) + 2  # plan_memory() rounds down twice


def plan_memory(
    models: Sequence[ModelSpec],
    kv_type: str,
    ctx_size: int | None,
    available: int,
    budgeted: bool = False,
    held_bytes: Callable[[Tensor], int] = lambda tensor: tensor.nbytes,
    can_map: bool = False,
    shared: bool = False,
) -> MemoryPlan:
    """The first model is the target. Groups with one window get as many pages. A KV budget may have set the size.

    Where the memory is `shared` with other models, it takes little more than one context needs.
    """
    name, trained = models[0].checkpoint.name, models[0].network.config.max_position_embeddings
    weights = sum(held_bytes(tensor) for model in models for tensor in model.held_tensors)
    kv = _KvSizes(models, kv_type, budgeted)
    state_bytes = sum(model.state_bytes for model in models)
    auxiliary = sum(each.working_bytes(ctx_size or trained) for each in models[0].auxiliaries)
    working = _WORKING_BYTES + state_bytes + auxiliary + models[0].network.working_bytes(ctx_size or trained)
    longest = min(trained, SHARED_CONTEXT) if shared else trained
    if shared:  # alone, a model counts what is free with its tokenizer read
        working += sum(_TOKENIZER_BYTES * model.network.config.vocab_size for model in models)
    room = available - working
    fits = weights + kv.nbytes(ctx_size or min(trained, _SMALLEST_DEFAULT_CONTEXT)) <= room
    mapped = can_map and 0 < _MAPPED_SHARE * room < weights < address_space() - available // 2
    if mapped and fits:
        mapped = weights > _NEARLY_ALL * room and disk_can_take(weights)
    resident = int(_MAPPED_SHARE * room) if mapped else weights
    left = room - resident
    # The pools are mapped whole at the start. Beyond what was asked for, they must leave room for threads.
    reservable = room_to_reserve() - working - weights if can_map else math.inf
    if shared:
        reservable = _spare_beside_others(kv.nbytes(ctx_size or longest), available)
    spare = int(max(0, min(left, reservable)))
    more_states = min(_MAX_STATES - 1, int(spare * _STATE_SHARE) // max(1, state_bytes))
    pool_bytes = int((spare - more_states * state_bytes) * _POOL_SHARE)
    context = ctx_size or min(longest, max(kv.longest_context(pool_bytes, longest), _SMALLEST_DEFAULT_CONTEXT))
    needed = kv.nbytes(context)
    if needed > left:
        if rows := kv.longest_context(left, context):
            limit, most = ("kv_budget (--kv-budget)", largest_budget(rows)) if budgeted else ("ctx_size (-c)", rows)
            fix = f"Set {limit} to {most:,} or less."
        elif weights > sum(model.weight_bytes for model in models):
            fix = (
                "This device holds weights as floats. Use a smaller model, or the device cpu, which keeps them packed."
            )
        else:
            fix = "Use fewer bits (--quant q4_0, or a smaller GGUF file) or a smaller model, or free some memory."
        raise NotEnoughMemoryError(
            f"Not enough memory for {name}: it needs {format_bytes(resident)} for {'mapped ' * mapped}weights, "
            f"{format_bytes(needed)} for a context of {context:,} tokens and "
            f"{format_bytes(working)} to work in, but {format_bytes(available)} is available. {fix}"
        )
    # Beyond one sequence, all groups get as many pages: the prompt cache keeps those behind a window too.
    more_pages = max(0, pool_bytes - needed) // max(1, kv.page_bytes.total())
    pages = {}
    for window in {0, *kv.page_bytes}:
        least = kv.pages(window, context)
        pages[window] = min(least + more_pages, _POOL_CONTEXTS * max(least, pages_for(context)))
    left_for_states = left - sum(size * pages[window] for window, size in kv.page_bytes.items())
    states = 1 + min(more_states, left_for_states // max(1, state_bytes))
    cache_bytes = min(_MOST_CACHE_BYTES, int(left * _CACHE_SHARE))
    nbytes = available - left_for_states + (states - 1) * state_bytes
    return MemoryPlan(context, pages.pop(0), states, cache_bytes, mapped, pages, nbytes, weights)


def warn_of(plan: MemoryPlan, target: ModelSpec, available: int) -> None:
    name, trained = target.checkpoint.name, target.network.config.max_position_embeddings
    if plan.mapped:
        warnings.warn(
            f"{name} has {format_bytes(plan.weight_bytes)} of weights, and {format_bytes(available)} of memory is "
            f"available. It runs from a packed copy of that size in {packed_folder()}, "
            "slowly whenever it must read the disk.",
            ForerunWarning,
            stacklevel=4,
        )
    if plan.ctx_size > trained:
        warnings.warn(
            f"ctx_size is {plan.ctx_size:,}, but {name} was trained on {trained:,} tokens: "
            "expect poor text beyond that.",
            ForerunWarning,
            stacklevel=4,
        )
