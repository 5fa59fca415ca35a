"""Plans the memory, loads the weights, and joins the engine to its drafters and caches."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace

from forerun.backends.cpu import CpuBackend
from forerun.backends.ops import Backend
from forerun.backends.packed import PackedCopies
from forerun.cache.budget import Budget
from forerun.cache.folder import Folder
from forerun.checkpoint.source import short_name
from forerun.decisions.decider import Decider
from forerun.engine.builder import RequestBuilder
from forerun.engine.engine import Engine
from forerun.loading.drafters import model_drafters, ngram_drafters
from forerun.loading.finding import affordable
from forerun.loading.machine import Machine
from forerun.loading.preload import Preload
from forerun.loading.runtime import Runtime
from forerun.loading.specs import open_models
from forerun.models.clef import ClefHead
from forerun.models.model_spec import ModelSpec
from forerun.options.params import CallParams, ModelParams, SpeculationParams
from forerun.retrieval.retriever import Retriever
from forerun.runner.fingerprint import build_digest
from forerun.runner.kv_budget import KvBudget, check_eviction_options
from forerun.runner.loaded import LoadedModel
from forerun.runner.memory import MemoryPlan, plan_memory, warn_of
from forerun.speculation.choice import Drafters
from forerun.system import format_bytes
from forerun.text.chat import ChatTemplate

_CONTEXT_UNDER_A_BUDGET = 1 << 20  # so that a reply which never ends still does
_log = logging.getLogger("forerun")


def load(
    model: str | os.PathLike[str],
    params: ModelParams,
    specs: Sequence[ModelSpec] = (),
    preload: Preload | None = None,
    machine: Machine | None = None,
) -> Runtime:
    """All that can fail without the weights does so without waiting for them.

    `specs` are for a caller that has opened the model itself, and `preload` for one that has begun the load.
    Without a `machine` to share, the model has threads of its own and plans for all of the memory.
    """
    check_eviction_options(params)
    with preload or Preload(model, params, machine.backend.sibling() if machine else None) as preload:
        backend = preload.backend
        specs = specs or open_models(model, params, preload.open)
        params = _fitted_to(specs[0], params)
        vocab_size = specs[0].network.config.vocab_size
        ngrams = ngram_drafters(params, vocab_size)
        kv_budget = KvBudget.of(params, specs)
        free = machine.memory if machine else preload.free_memory()
        planner = _planner(params, backend, free, kv_budget, shared=bool(machine))
        specs = affordable(specs, planner)
        target, plan = specs[0], planner(specs)
        warn_of(plan, specs[0], free)
        if plan.mapped:
            preload.cancel()
        ctx_size = (params.ctx_size or _CONTEXT_UNDER_A_BUDGET) if kv_budget else plan.ctx_size
        template = ChatTemplate(target.tokenizer, target.checkpoint.name, ctx_size)
        speculation = {name: getattr(params, name) for name in SpeculationParams.definitions()}
        defaults = CallParams.of(target.sampling_defaults() | speculation)

        cache_budget = Budget(plan.cache_bytes if params.cache_ram is None else params.cache_ram << 20)
        loaded = _load_weights(specs, params, backend, plan, cache_budget)
    if kv_budget:
        loaded[0].limit(kv_budget)
    engine = Engine(loaded[0], params.batch_size, machine.turns if machine else None)
    named = ngrams | model_drafters(specs, loaded, params.batch_size)
    drafters = Drafters(named, engine.costs, target.head_finding, vocab_size)
    name = short_name(model)
    runtime = Runtime(
        name=name,
        ctx_size=ctx_size,
        vocab_size=vocab_size,
        tokenizer=target.tokenizer,
        engine=engine,
        builder=RequestBuilder(target, template, engine, drafters, defaults, ctx_size, kv_budget),
        decider=Decider(name, target, template, engine),
        retriever=Retriever(name, target, engine),
        drafters=drafters,
        plan=plan,
        kv_budget=kv_budget,
        cache_budget=cache_budget,
    )
    _announce(runtime, target, backend, params)
    return runtime


def planned_bytes(specs: Sequence[ModelSpec], params: ModelParams, machine: Machine) -> int:
    """The most that load() would come to hold on that machine."""
    params = _fitted_to(specs[0], params)
    planner = _planner(params, machine.backend, machine.memory, KvBudget.of(params, specs), shared=True)
    return planner(affordable(specs, planner)).nbytes


def _fitted_to(target: ModelSpec, params: ModelParams) -> ModelParams:
    """A server's flags are for its chat models. One that only pools has a fixed length, and evicts nothing."""
    if (pipeline := target.checkpoint.pipeline) is None or pipeline.generates:
        return params
    trained = target.network.config.max_position_embeddings
    longest = min(trained, pipeline.settings.max_seq_length or trained)
    is_planned = params.ctx_size is None and target.network.is_causal and longest == trained
    return replace(params, kv_budget=None, ctx_size=None if is_planned else min(longest, params.ctx_size or longest))


def _planner(
    params: ModelParams, backend: Backend, free: int, kv_budget: KvBudget | None, *, shared: bool
) -> Callable[[Sequence[ModelSpec]], MemoryPlan]:
    rows = params.ctx_size
    if kv_budget:
        rows = min(kv_budget.capacity, rows or kv_budget.capacity)
    can_map = isinstance(backend, CpuBackend)
    return lambda specs: plan_memory(
        specs, params.kv_type, rows, free, bool(kv_budget), backend.held_bytes, can_map, shared
    )


def _load_weights(
    specs: Sequence[ModelSpec], params: ModelParams, backend: Backend, plan: MemoryPlan, cache_budget: Budget
) -> list[LoadedModel]:
    folder = Folder(params.cache_dir, params.cache_disk << 20) if params.cache_dir else None
    loaded = []
    for spec in specs:
        if isinstance(backend, CpuBackend) and plan.mapped:
            checkpoint = spec.checkpoint
            backend.packed_copies = PackedCopies(short_name(checkpoint.name), (build_digest(), checkpoint.config))
        loaded.append(LoadedModel(spec, backend, params.kv_type, plan, cache_budget, folder))
    return loaded


def _announce(runtime: Runtime, target: ModelSpec, backend: Backend, params: ModelParams) -> None:
    family = target.network.config.model_type
    budget = runtime.kv_budget
    speculation = runtime.drafters.choose(params) if target.checkpoint.generates else None
    _log.info(
        "%s %s (%s), context %s, %s, drafter: %s%s",
        f"{family} with a Clef head" if target.auxiliary(ClefHead) else family,
        "+".join(weight_type.name for weight_type in target.matrix_types),
        format_bytes(sum(map(backend.held_bytes, target.held_tensors))),
        f"{runtime.ctx_size} in a KV budget of {budget.tokens}" if budget else runtime.ctx_size,
        backend.description,
        speculation.name if speculation else "none",
        f" with {target.found.path.name}" if target.found else "",
    )
