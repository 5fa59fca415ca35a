"""Assistants and block heads work in the target's own pages, and must leave no trace in its replies."""

from dataclasses import replace

import pytest

from forerun import LLM
from forerun.loading import loader
from support.assistants import Assistant
from support.block_heads import BlockHead
from support.drafting import FEW_TOKENS, record_draft_steps
from support.pools import assert_nothing_is_lost
from support.tiny import outcome, random_ids

PAIRS = [
    ("mtp", "gemma4"),
    ("dflash", "llama"),
    ("dspark", "qwen3_5"),
    ("dflash2", "gemma3"),
    ("dspark", "deepseek_v3"),
]
FEW = tuple(FEW_TOKENS["logit_bias"])


@pytest.fixture(scope="module", params=PAIRS, ids="-".join)
def pair(request, tiny, tmp_path_factory):
    kind, variant = request.param
    head = Assistant.of(tiny(variant)) if kind == "mtp" else BlockHead(kind, window=37, vocabulary=(*FEW, 1, 2, 3))
    return kind, tiny(variant), head.save(tmp_path_factory.mktemp(kind) / "head")


@pytest.mark.parametrize(
    "loading",
    [{}, {"kv_type": "q8_0", "batch_size": 33}, {"kv_budget": 48}, {"kv_budget": 64, "eviction": "lru"}],
    ids=["plain", "q8_0", "budget", "lru"],
)
@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 2, "seed": 5}], ids=["greedy", "sampled"])
def test_replies_are_those_of_plain_decoding(pair, loading, sampling):
    kind, model, head = pair
    llm, plain = LLM(model, spec_draft_model=head, **loading), LLM(model, spec_type="none", **loading)
    prompts = [random_ids(length) for length in (1, 63, 64, 200)]
    options = FEW_TOKENS | sampling | {"max_tokens": 70, "ignore_eos": True}
    expected = [outcome(plain.generate(prompt, **options)) for prompt in prompts]
    for spec_type in (kind, "auto", kind):  # the later ones start from the prompt cache
        replies = llm.generate_batch(prompts, spec_type=spec_type, **options)
        assert [outcome(reply) for reply in replies] == expected
    assert 0 < sum(each.timings.draft_n_accepted for each in replies) < sum(each.timings.draft_n for each in replies)
    assert_nothing_is_lost(llm)


def test_drafts_are_the_same_from_a_cache_in_memory_or_on_disk(pair, tmp_path, monkeypatch):
    kind, model, head = pair
    steps, runs = record_draft_steps(monkeypatch), []
    for _ in range(2):
        with LLM(model, spec_type=kind, spec_draft_model=head, cache_dir=tmp_path) as llm:
            for _ in range(2):
                cached = llm.generate(random_ids(300), max_tokens=9).timings.cache_n
                runs.append((cached > 0, {text: [row.tobytes() for _, row in own] for text, own in steps.items()}))
                steps.clear()
    assert [is_warm for is_warm, _ in runs] == [False, True, True, True]
    assert all(drafts == runs[0][1] != {} for _, drafts in runs)


@pytest.mark.parametrize("spare", [0, 1, 2])
def test_a_batch_can_use_up_the_pages(pair, monkeypatch, spare):
    kind, model, head = pair
    plan = loader.plan_memory
    monkeypatch.setattr(loader, "plan_memory", lambda *given: replace(plan(*given), pages=6 + spare))
    llm = LLM(model, spec_type=kind, spec_draft_model=head, ctx_size=128)
    prompts, options = [random_ids(60, seed) for seed in range(6)], {"max_tokens": 30, "ignore_eos": True}
    drafted, plain = (llm.generate_batch(prompts, spec_type=each, **options) for each in (kind, "none"))
    assert list(map(outcome, drafted)) == list(map(outcome, plain))


def test_a_reply_can_fill_the_context(pair):
    kind, model, head = pair
    llm = LLM(model, spec_type=kind, spec_draft_model=head, ctx_size=64, spec_n_max=5)
    replies = [llm.generate(random_ids(40), spec_type=each, ignore_eos=True, **FEW_TOKENS) for each in (kind, "none")]
    assert outcome(replies[0]) == outcome(replies[1])
    assert len(replies[0].token_ids) == 24
