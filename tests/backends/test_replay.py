"""CUDA graphs. Without a GPU, a stand-in runs the captured step again, with only its uploads refreshed."""

import itertools
from unittest import mock

import numpy as np
import pytest
import torch

from forerun import LLM, NotEnoughMemoryError
from forerun.backends.pytorch import backend, replay
from support.assistants import Assistant
from support.block_heads import BlockHead
from support.devices import TORCH_DEVICES
from support.drafting import FEW_TOKENS
from support.tiny import VARIANTS, random_ids

QUICK = ["llama", "qwen3_5", "gemma4"]


@pytest.fixture
def replays(monkeypatch, device):
    """Grows by one with each."""
    if device == "gpu" and not replay.has_graphs(torch.accelerator.current_accelerator()):
        pytest.skip("needs CUDA")
    done, capture = [], replay.GraphPool.capture

    def counted(pool, compute):
        again = capture(pool, compute) if device == "gpu" else compute
        return lambda: (done.append(None), again())[1]

    monkeypatch.setattr(replay.GraphPool, "capture", counted)
    monkeypatch.setattr(backend, "_FIRST_PAGES", 1)
    if device != "gpu":
        monkeypatch.setattr(replay.GraphPool, "__init__", lambda pool, device: None)
    return done


def check(monkeypatch, model, prompts, **options):
    """Against steps that are launched one by one."""
    results = []
    for has_graphs in (False, True):
        monkeypatch.setattr(backend, "has_graphs", lambda device, has=has_graphs: has)
        llm = LLM(model, kv_type="f32", **{"spec_type": "none", **options})
        replies = llm.generate_batch(prompts, max_tokens=24, temperature=3, seed=5, **FEW_TOKENS)
        tokens = [(reply.token_ids, reply.timings.draft_n_accepted) for reply in replies]
        results.append((tokens, [each.logprob for reply in replies for each in reply.logprobs]))
    (tokens, logprobs), (replayed_tokens, replayed_logprobs) = results
    assert replayed_tokens == tokens
    np.testing.assert_allclose(replayed_logprobs, logprobs, atol=3e-4)


@pytest.mark.parametrize(
    ("device", "variant"),
    [(device, variant) for device in TORCH_DEVICES for variant in (VARIANTS if device == "gpu" else QUICK)],
)
def test_a_batch_whose_contexts_outgrow_their_graph(tiny, monkeypatch, replays, device, variant):
    check(monkeypatch, tiny(variant), [random_ids(length, length) for length in (500, 7, 55)], device=device)
    assert len(replays) > 9


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("variant", ["qwen3_5", "deepseek_v3"])
def test_drafts_that_are_taken_back(tiny, monkeypatch, replays, device, variant):
    check(monkeypatch, tiny(variant, head_layers=1), [random_ids(50)], device=device, spec_type="mtp", spec_n_max=2)
    assert len(replays) > 9


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_eviction_by_the_queries_of_replayed_steps(tiny, monkeypatch, replays, device):
    check(monkeypatch, tiny(), [random_ids(200)], device=device, kv_budget=48, eviction="h2o")
    assert len(replays) > 9


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_no_graph_outlives_the_addresses_of_its_caches(tiny, monkeypatch, replays, device):
    monkeypatch.setattr(backend, "has_graphs", lambda device: True)
    llm = LLM(tiny(), device=device, spec_type="none")
    graphs = llm._engine.model.backbone.program._replays._graphs
    llm.generate(random_ids(9), max_tokens=5, ignore_eos=True)
    before = list(graphs.values())
    llm.generate(random_ids(300, 1), max_tokens=5, ignore_eos=True)
    assert before
    assert not {id(graph) for graph in before} & {id(graph) for graph in graphs.values()}


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("cause", ["memory", "synchronisation"])
def test_a_capture_that_fails_loses_nothing_and_is_tried_again_later(tiny, monkeypatch, replays, device, cause):
    capture, tries = replay.GraphPool.capture, []

    def failing(compute):
        compute()
        if cause == "synchronisation" and device == "gpu":
            torch.cuda.synchronize()
        raise torch.OutOfMemoryError if cause == "memory" else RuntimeError

    def first_fails(pool, compute):
        tries.append(None)
        return capture(pool, compute) if len(tries) > 1 else capture(pool, lambda: failing(compute))()

    monkeypatch.setattr(replay, "_STEPS_AFTER_A_FAILURE", 10)
    monkeypatch.setattr(replay.GraphPool, "capture", first_fails)
    check(monkeypatch, tiny(), [random_ids(9)], device=device)
    assert len(tries) == 2
    assert 5 < len(replays) < 12


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("limit", ["_MOST_GRAPHS", "_MOST_ROWS_IN_ALL", "_MOST_OUTLINES"])
def test_what_is_kept_is_bounded(tiny, monkeypatch, replays, device, limit):
    monkeypatch.setattr(backend, "has_graphs", lambda device: True)
    monkeypatch.setattr(replay, limit, 2)
    llm = LLM(tiny(), device=device, spec_type="none", cache_ram=0)
    for streams in range(1, 5):
        llm.generate_batch([random_ids(5, seed) for seed in range(streams)], max_tokens=6, ignore_eos=True)
    kept = llm._engine.model.backbone.program._replays
    assert 0 < len(kept._sources if limit == "_MOST_OUTLINES" else kept._graphs) <= 2


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("kind", ["draft-mtp", "draft-dflash2"])
def test_heads_that_attend_to_their_hosts_cache(tiny, tmp_path, monkeypatch, replays, device, kind):
    target = tiny("gemma4" if kind == "draft-mtp" else "qwen3")
    head = (Assistant.of(target, 13, kept=3) if kind == "draft-mtp" else BlockHead("dflash2")).save(tmp_path / "head")
    check(monkeypatch, target, [random_ids(50)], device=device, spec_type=kind, spec_draft_model=head, spec_n_max=2)
    assert len(replays) > 24  # more than the target has passes


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_texts_of_one_length_get_their_own_embeddings(embedder, monkeypatch, replays, device):
    monkeypatch.setattr(backend, "has_graphs", lambda device: True)
    ours, native = LLM(embedder(), device=device), LLM(embedder())
    for text in ("a b", "b a", "c d", "d c", "a c"):
        np.testing.assert_allclose(ours.embed(text), native.embed(text), atol=3e-4)
    assert replays


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_the_planner_learns_the_cost_of_rows_from_replays_alone(tiny, monkeypatch, replays, device):
    monkeypatch.setattr(backend, "has_graphs", lambda device: True)
    llm, recorded = LLM(tiny(), device=device), []
    monkeypatch.setattr(llm._engine.costs, "record", lambda rows, seconds: recorded.append(rows))
    monkeypatch.setattr(llm._engine.costs, "record_cold", cold := mock.Mock())
    llm.generate(random_ids(20), max_tokens=40, **FEW_TOKENS)
    assert 0 < len(recorded) == len(replays)
    assert cold.called


@pytest.mark.payoff
def test_cold_passes_stop_the_drafts_of_a_batch_and_not_of_a_lone_request(tiny, monkeypatch):
    def drafted(streams, cold_seconds):
        def record(rows, _):
            return costs.record_cold(rows, cold_seconds) if rows > streams else warm(rows, 1e3)

        monkeypatch.setattr(costs, "record", record)
        prompts = [random_ids(20, next(seeds)) for _ in range(streams)]
        replies = llm.generate_batch(prompts, max_tokens=60, temperature=3, seed=1, **FEW_TOKENS)
        return sum(reply.timings.draft_n for reply in replies) / streams

    llm, seeds = LLM(tiny()), itertools.count()
    costs, warm = llm._engine.costs, llm._engine.costs.record
    assert drafted(4, 1e3) > 20
    drafted(4, 1e6)
    assert drafted(4, 1e3) < 5
    assert drafted(1, 1e6) > 20


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_graphs_give_way_when_memory_runs_out(tiny, monkeypatch, replays, device):
    monkeypatch.setattr(backend, "has_graphs", lambda device: True)
    llm = LLM(tiny(), device=device, spec_type="none")
    kept = llm._engine.model.backbone.program._replays
    llm.generate(random_ids(9), max_tokens=5, ignore_eos=True)
    assert (len(kept._graphs), kept._rows) == (1, 1)
    monkeypatch.setattr(backend.TorchProgram, "_forward", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(NotEnoughMemoryError):
        llm.generate(random_ids(20, 1))
    assert (len(kept._graphs), kept._rows) == (0, 0)
