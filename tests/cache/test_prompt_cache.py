"""A warm request gives the cold reply, and computes only what is new."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun import LLM
from forerun.loading import loader
from forerun.models.eagle3 import Eagle3
from forerun.runner.memory import MemoryPlan
from support.caching import MODELS, OPTIONS, ids, timings, warm_and_cold
from support.devices import DEVICES
from support.eagle3 import Head
from support.pools import assert_nothing_is_lost
from support.tiny import edit_json, outcome


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("history", [5, 44, 300])
@pytest.mark.parametrize(("variant", "layers", "spec_type"), MODELS)
def test_a_second_turn_computes_only_the_new_exchange(tiny, variant, layers, spec_type, history, device):
    models = warm_and_cold(tiny(variant, layers), spec_type=spec_type, device=device)
    exact = {} if device == "cpu" else {"logprobs": None}
    *_, text = timings(models, ids(history), **exact)
    warm, cold, _ = timings(models, text + ids(9, 1), **exact)
    assert warm.prompt_n == 9 + max(1, layers)
    assert (warm.draft_n, warm.draft_n_accepted) == (cold.draft_n, cold.draft_n_accepted)
    assert_nothing_is_lost(models[0])


@pytest.mark.parametrize(("variant", "layers", "spec_type"), MODELS)
def test_the_same_prompt_again_computes_a_short_tail(tiny, variant, layers, spec_type):
    models = warm_and_cold(tiny(variant, layers), spec_type=spec_type)
    for length in (128, 200):
        timings(models, ids(length, length))
        assert timings(models, ids(length, length), seed=2)[0].prompt_n <= max(1, layers)


@pytest.mark.parametrize("opening", ["<think>", "<think>" + " x" * 30])
def test_a_template_may_drop_the_end_of_its_last_prompt(editable, opening):
    folder = editable("qwen3_5")
    turns = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    edit_json(folder / "tokenizer_config.json", chat_template=turns + "<|im_start|>assistant\n" + opening)
    (warm, cold), messages = warm_and_cold(folder), [{"role": "user", "content": "tell me more " * 40}]
    first = warm.chat(messages, **OPTIONS)
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "And?"}]
    second = warm.chat(messages, **OPTIONS)
    assert outcome(second) == outcome(cold.chat(messages, **OPTIONS))
    assert second.timings.cache_n >= first.timings.prompt_n - len(warm.tokenize("\n<|im_start|>assistant\n" + opening))


def test_a_hybrid_model_learns_where_prompts_branch_and_keeps_that_through_a_long_chat(tiny):
    models, document = warm_and_cold(tiny("qwen3_5"), spec_type="none"), ids(300)
    *_, text = timings(models, document + ids(50, 1))
    assert timings(models, document + ids(50, 2))[0].cache_n == 0
    for turn in range(12):
        *_, text = timings(models, text + ids(20, turn))
    assert timings(models, document + ids(50, 3))[0].cache_n == 256


def test_a_request_between_two_turns_displaces_nothing_and_repeats_add_nothing(tiny):
    models = warm_and_cold(tiny("qwen3_5"), spec_type="none")
    *_, text = timings(models, ids(500))
    timings(models, ids(40, 1))
    held = models[0]._runtime.cache_budget.held_bytes
    timings(models, ids(40, 1))
    assert models[0]._runtime.cache_budget.held_bytes == held
    assert timings(models, text + ids(5))[0].prompt_n == 6


def test_snapshots_count_towards_the_limit(tiny):
    models = warm_and_cold(tiny("qwen3_5"), spec_type="none", cache_ram=1)
    for seed in range(12):
        *_, text = timings(models, ids(600, seed))
        assert models[0]._runtime.cache_budget.held_bytes <= 1 << 20
    assert timings(models, text + ids(5))[0].prompt_n == 6
    assert timings(models, ids(600, 0))[0].cache_n == 0


@pytest.mark.parametrize("variant", ["llama", "qwen3_5"])
def test_what_a_cancelled_request_had_read_stays(tiny, variant):
    llm = LLM(tiny(variant), batch_size=100)
    stream = llm.stream(ids(900), on_prompt_progress=lambda done, total: done >= 300 and stream.close())
    assert list(stream) == []
    assert llm.generate(ids(900), max_tokens=1).timings.cache_n == 300


@pytest.mark.parametrize("kind", ["draft-simple", "eagle3"])
def test_drafters_keep_their_rows_too(tiny, tmp_path, monkeypatch, kind):
    draft = tiny(seed=1) if kind == "draft-simple" else Head().save(tmp_path / "head", "safeailab")
    models, fed = warm_and_cold(tiny(), spec_type=kind, spec_draft_model=draft), []
    *_, text = timings(models, ids(300))
    [runner] = models[0]._engine.model.runners_of(Eagle3) or [models[0]._runtime.drafters.named[kind]._runner]
    forward = runner.forward
    monkeypatch.setattr(runner, "forward", lambda chunks: fed.extend(f.cache.length for f in chunks) or forward(chunks))
    warm, cold, _ = timings(models, text + ids(9, 1))
    assert min(fed) > 300
    assert (warm.draft_n, warm.draft_n_accepted) == (cold.draft_n, cold.draft_n_accepted)


def test_a_head_drafts_after_a_prefix_that_it_never_read(tiny):
    models = warm_and_cold(tiny("qwen3_5", 2), spec_type="mtp")
    *_, text = timings(models, ids(200), spec_type="none")
    warm, _, _ = timings(models, text + ids(9, 1))
    assert (warm.prompt_n, warm.draft_n > 0) == (11, True)


@pytest.mark.parametrize(("variant", "layers"), [("llama", 0), ("qwen3_5", 2)])
@settings(max_examples=40)
@given(
    batches=st.lists(
        st.lists(st.tuples(st.integers(0, 9), st.integers(0, 260), st.integers(1, 90)), min_size=1, max_size=4),
        max_size=5,
    ),
    pages=st.sampled_from([7, 12, 200]),
    states=st.sampled_from([1, 3, 20]),
    limit=st.sampled_from([100_000, 600_000, 1 << 30]),
)
def test_any_mix_of_conversations_gets_its_cold_replies_under_any_pressure(
    tiny, variant, layers, batches, pages, states, limit
):
    cold, texts = LLM(tiny(variant, layers), cache_ram=0, spec_type="none"), [[]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loader, "plan_memory", lambda *_: MemoryPlan(448, pages, states, limit))
        drafting = {"spec_type": "mtp"} if layers else {"spec_type": "draft-simple", "spec_draft_model": tiny(seed=1)}
        warm = LLM(tiny(variant, layers), batch_size=70, **drafting)
    for batch in batches:
        prompts = [texts[source % len(texts)][:kept] + ids(new, new) for source, kept, new in batch]
        replies = warm.generate_batch(prompts, **OPTIONS)
        assert list(map(outcome, replies)) == list(map(outcome, cold.generate_batch(prompts, **OPTIONS)))
        texts += [prompt + reply.token_ids for prompt, reply in zip(prompts, replies, strict=True)]
        assert_nothing_is_lost(warm)
        assert warm._runtime.cache_budget.held_bytes <= limit
