"""CUDA graphs. Without a GPU, a stand-in runs the captured step again, with only its uploads refreshed."""

import numpy as np
import pytest
import torch

from forerun import LLM
from forerun.backends.pytorch import backend, replay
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


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_a_capture_that_runs_out_of_memory_loses_nothing(tiny, monkeypatch, replays, device):
    capture = replay.GraphPool.capture

    def full():
        raise torch.OutOfMemoryError

    monkeypatch.setattr(replay.GraphPool, "capture", lambda pool, _: capture(pool, full)())
    check(monkeypatch, tiny(), [random_ids(9)], device=device)


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_the_planner_learns_the_cost_of_rows_from_replays_alone(tiny, monkeypatch, replays, device):
    monkeypatch.setattr(backend, "has_graphs", lambda device: True)
    llm, recorded = LLM(tiny(), device=device), []
    monkeypatch.setattr(llm._engine.costs, "record", lambda rows, seconds: recorded.append(rows))
    llm.generate(random_ids(20), max_tokens=40, **FEW_TOKENS)
    assert 0 < len(recorded) == len(replays)
