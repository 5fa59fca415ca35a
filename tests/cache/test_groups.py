"""Windowed layers hold only their window, beside full, borrowed and recurrent ones, and no bit changes."""

import random

import numpy as np
import pytest
import torch

from forerun import LLM, ArgumentError
from forerun.backends.graph import KvCache
from forerun.cache.groups import WindowTable, most_window_pages
from forerun.cache.pages import Pool
from forerun.jobs.describe import describe
from forerun.loading import loader
from forerun.models import layers
from forerun.models.families import FAMILIES
from forerun.models.model_spec import ModelSpec
from forerun.options.params import ModelParams
from forerun.runner.kv_sizes import page_bytes_by_window
from forerun.runner.memory import MemoryPlan, plan_memory
from support.caching import OPTIONS, ids, timings, warm_and_cold
from support.clef import QUESTIONS, STATE
from support.devices import DEVICES
from support.mixed import FAMILY, LAYOUTS, reference_logits, toy_from
from support.pools import assert_nothing_is_lost
from support.stepping import Passes
from support.tiny import outcome

TIGHT = {window: most_window_pages(window) for window in (20, 70)}


@pytest.fixture
def toy(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "toy", FAMILY)

    def make(name, context=4096):
        if name == "hybrid":  # recurrent layers and an MTP head, with a window on all attention
            monkeypatch.setattr(layers, "KvCache", lambda keys, values, heads, _: KvCache(keys, values, heads, 70))
            return tiny("qwen3_5", 1, max_position_embeddings=context)
        layout = LAYOUTS.get(name) if isinstance(name, str) else name
        return toy_from(tiny(num_hidden_layers=len(layout), max_position_embeddings=context), tmp_path / "toy", layout)

    return make


@pytest.fixture
def poisoned(monkeypatch):
    """Every page that is freed gets NaNs."""
    release = Pool.release

    def poison(pool, page):
        release(pool, page)
        if not pool.references[page] and hasattr(pool.copy, "func"):
            program, [group] = pool.copy.func.__self__, pool.copy.args
            program.fill_page(group, page, b"\xff" * len(program.dump_page(group, page)))

    monkeypatch.setattr(Pool, "release", poison)


def plan(monkeypatch, context, pages, cache_bytes=1 << 30, window_pages=TIGHT):
    monkeypatch.setattr(
        loader, "plan_memory", lambda *_: MemoryPlan(context, pages, 4, cache_bytes, False, window_pages)
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", LAYOUTS)
def test_logits_are_those_of_transformers(tiny, toy, poisoned, name, device):
    text = ids(700)
    ours = LLM(toy(name), kv_type="f32", device=device, batch_size=90).logits(text)
    theirs = reference_logits(tiny(num_hidden_layers=5, max_position_embeddings=4096), LAYOUTS[name], text)
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_freeing_pages_changes_no_bit(toy, poisoned, monkeypatch, kv_type):
    model, text = toy("mixed"), ids(1500)
    with monkeypatch.context() as patch:
        patch.setattr(WindowTable, "_slide", lambda *_: None)
        kept = LLM(model, kv_type=kv_type).logits(text)
    plan(monkeypatch, 1536, 24)
    for batch_size, threads in ((2000, 1), (37, 3)):
        llm = LLM(model, kv_type=kv_type, batch_size=batch_size, threads=threads)
        np.testing.assert_array_equal(llm.logits(text), kept)


def test_a_long_reply_holds_only_its_windows(toy, monkeypatch):
    llm, held = LLM(toy("mixed"), cache_ram=0, spec_type="none"), []
    runner = llm._engine.model.backbone
    forward = runner.forward

    def watched(chunks):
        held.append([pool.size - len(pool.free) for pool in runner.caches.pools])
        return forward(chunks)

    monkeypatch.setattr(runner, "forward", watched)
    llm.generate(ids(1000), **OPTIONS | {"max_tokens": 200})
    assert np.max(held[-190:], axis=0).tolist() == [3, 19, 2]


def test_the_plan_and_inspect_count_a_windowed_group_by_its_window(toy):
    model = toy("mixed", 1 << 17)
    spec = ModelSpec.open(model, None)
    page = page_bytes_by_window(spec, "f16")[0]
    expected = (2048 + TIGHT[20] + TIGHT[70]) * page
    assert describe(model, ModelParams(ctx_size=1 << 17))["kv_bytes"] == expected
    planned = plan_memory([spec], "f16", None, (128 << 20) + spec.weight_bytes + int(1.26 * expected))
    assert planned.ctx_size == 1 << 17
    assert TIGHT[70] <= planned.window_pages[70] < 2 * TIGHT[70]


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("name", [*LAYOUTS, "hybrid"])
def test_a_next_turn_and_a_second_question_are_cheap(toy, poisoned, tmp_path, name, on_disk):
    options = {"cache_dir": tmp_path / "cache", "cache_ram": 0} if on_disk else {}
    warm, cold = models = warm_and_cold(toy(name), spec_type="none", **options)
    *_, text = timings(models, ids(700))
    assert timings(models, text + ids(9, 1))[0].prompt_n == 10
    other = {"late": {"type": "noul", "instructions": "Late?"}}
    warm.decide(STATE * 20, QUESTIONS)
    second = warm.decide(STATE * 20, other)
    assert second.timings.cache_n > len(warm.tokenize(STATE * 20))
    assert second == cold.decide(STATE * 20, other)
    assert_nothing_is_lost(warm)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_match_is_cut_back_to_where_the_window_is_whole(toy, poisoned, monkeypatch, name):
    model, document = toy(name), ids(1500)
    roomy = warm_and_cold(model, spec_type="none")
    plan(monkeypatch, 2048, 64)
    tight = LLM(model, spec_type="none"), roomy[1]
    for models, early in ((roomy, 320), (tight, 0)):
        timings(models, document)
        assert timings(models, document[:1490] + ids(5, 1))[0].cache_n == 1472
        assert timings(models, document[:330] + ids(5, 2))[0].cache_n == early


def test_without_a_prompt_cache_questions_share_their_state(toy):
    llm = LLM(toy("mixed"), cache_ram=0)
    decision = llm.decide(STATE * 20, QUESTIONS)
    assert decision.timings.prompt_n == decision.input_tokens


@pytest.mark.filterwarnings("ignore:cache_dir")
@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_conversations_gets_its_cold_replies(toy, poisoned, monkeypatch, tmp_path, seed):
    rng, name = random.Random(seed), [*LAYOUTS, "hybrid"][seed % 3]
    model = toy(name, 1024 if seed < 8 else 200)
    shared = {} if seed < 8 else {"kv_budget": 100, "eviction": rng.choice(["lru", "h2o", "snapkv"])}
    cold = LLM(model, cache_ram=0, spec_type="none", **shared)
    drafting = {"spec_type": "mtp"} if name == "hybrid" else {"spec_type": "draft-simple", "spec_draft_model": model}
    plan(monkeypatch, 1024, rng.choice([16, 100]), rng.choice([200_000, 1 << 30]), rng.choice([TIGHT, {}]))
    warm = LLM(model, batch_size=150, cache_dir=tmp_path / "cache" if seed % 2 else None, **drafting, **shared)
    texts = [ids(600)]
    for step in range(6):
        bases = [rng.choice(texts)[:850] for _ in range(rng.randint(1, 4))]
        prompts = [base[: len(base) - rng.choice([0, 3, 70, 300])] + ids(rng.randint(1, 90), step) for base in bases]
        for prompt, reply in zip(prompts, warm.generate_batch(prompts, **OPTIONS), strict=True):
            assert outcome(reply) == outcome(cold.generate(prompt, **OPTIONS))
            texts.append(prompt + reply.token_ids)
        assert_nothing_is_lost(warm)


@pytest.mark.parametrize("device", DEVICES)
def test_a_budget_governs_the_full_layers_while_the_others_slide(tiny, toy, poisoned, monkeypatch, device):
    llm = LLM(toy("mixed"), kv_budget=48, eviction="lru", kv_type="f32", device=device)
    passes, text = Passes(llm, monkeypatch), ids(300)
    queries, keys = torch.arange(300)[:, None], torch.arange(300)
    evicted = (keys >= 4) & (keys < 4 + (queries - 48) // 16 * 16)
    theirs = reference_logits(tiny(num_hidden_layers=5, max_position_embeddings=4096), LAYOUTS["mixed"], text, evicted)
    np.testing.assert_allclose(llm.logits(text), theirs, atol=1e-3)
    assert len(passes) == 16


def test_renumbering_keeps_the_distances_in_every_group(tiny, toy, poisoned):
    """With no sinks the survivors have no gaps, so renumbering must change nothing."""
    llm = LLM(toy("mixed", 80), kv_budget=48, eviction="lru", kv_sinks=0, kv_type="f32")
    text = ids(500)
    queries, keys = torch.arange(500)[:, None], torch.arange(500)
    evicted = keys < (queries - 48) // 16 * 16
    theirs = reference_logits(tiny(num_hidden_layers=5, max_position_embeddings=80), LAYOUTS["mixed"], text, evicted)
    np.testing.assert_allclose(llm.logits(text), theirs, atol=1e-3)


def test_with_only_windows_a_budget_is_lowered_to_the_widest(toy):
    llm = LLM(toy("windowed"), kv_budget=999)
    assert llm._runtime.kv_budget.capacity == 70
    assert llm.generate(ids(200), max_tokens=1).timings.evicted_n == 144


def test_caches_go_back_as_far_as_memory_lets_them(toy, poisoned, monkeypatch):
    model, text = toy("mixed"), ids(1200)
    roomy = LLM(model)
    expected = roomy.logits(text)
    plan(monkeypatch, 1280, 20)
    for llm, length in ((roomy, 100), (LLM(model), 1184)):
        caches = llm.model.new_caches()
        np.testing.assert_array_equal(llm.model.forward_hidden(text, caches).logits, expected)
        caches.truncate_to(length)
        np.testing.assert_array_equal(llm.model.forward_hidden(text[length:], caches).logits, expected[length:])
    with pytest.raises(ArgumentError, match="sliding window goes back only to"):
        caches.truncate_to(100)
