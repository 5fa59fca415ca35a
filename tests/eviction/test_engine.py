"""A KV budget in the engine."""

import json
import random
import re

import numpy as np
import pytest
import torch
import transformers

from forerun import LLM, ArgumentError, ForerunWarning, NotEnoughMemoryError
from forerun.eviction import EvictionPolicy, H2oPolicy, LruPolicy, VotingAggregator
from forerun.eviction.named import POLICIES
from forerun.loading import loader, preload
from forerun.runner.memory import MemoryPlan
from support.caching import MODELS, OPTIONS, ids, timings, warm_and_cold
from support.commands import forerun as run
from support.devices import DEVICES, TORCH_DEVICES
from support.evicting import inside
from support.pools import assert_nothing_is_lost, runners
from support.tiny import outcome

ALL = ",".join(POLICIES)
FAMILIES = ["llama", "qwen3_5", "deepseek_v3"]


class Recorder(EvictionPolicy):
    reads = ("attention_scores", "recent_attention", "last_attention", "keys", "tokens")

    def __init__(self):
        self.contexts = []

    def score(self, context):
        self.contexts.append(context)
        return context.positions


def eager(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", [*FAMILIES, "qwen3"])
def test_attention_mass_is_that_of_transformers(tiny, variant, device):
    recorder, text = Recorder(), ids(319)
    options = {"kv_budget": 300, "kv_sinks": 0, "kv_recent": 0, "kv_type": "f32", "device": device}
    LLM(tiny(variant), eviction=recorder, **options).logits(text)
    with torch.no_grad():
        layers = eager(tiny(variant))(torch.tensor([text[:-1]]), output_attentions=True).attentions
    layers = [layer[0] for layer in layers if layer is not None]
    kv_heads = len(recorder.contexts) // len(layers)
    assert kv_heads
    for context in recorder.contexts:
        weights = layers[context.layer].unflatten(0, (kv_heads, -1))[context.head].mean(dim=0).numpy()
        assert context.positions == list(range(318))
        for ours, newest in (
            (context.attention_scores, 318),
            (context.recent_attention, 18),
            (context.last_attention, 1),
        ):
            np.testing.assert_allclose(ours, weights[-newest:].sum(axis=0), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("variant", ["llama", "qwen3"])
def test_logits_and_mass_are_those_of_transformers_with_the_evicted_rows_masked(tiny, variant):
    class Spy(H2oPolicy):
        def score(self, context):
            contexts.append(context)
            return [
                random.Random(hash((context.layer, context.head, context.seen, p))).random() for p in context.positions
            ]

    contexts, text, model = [], ids(150), eager(tiny(variant))
    ours = LLM(tiny(variant), kv_budget=40, kv_sinks=2, kv_recent=5, kv_type="f32", eviction=Spy()).logits(text)
    config, asked = model.config, contexts[:]
    masks = torch.full((config.num_hidden_layers, config.num_key_value_heads, 150, 150), -torch.inf).triu(1)
    for context in asked:
        ranked = sorted(zip(Spy().score(context), context.positions, strict=True))
        masks[context.layer, context.head, context.seen :, [position for _, position in ranked[:16]]] = -torch.inf
    group = config.num_attention_heads // config.num_key_value_heads
    for layer, mask in zip(model.model.layers, masks.repeat_interleave(group, dim=1), strict=True):
        layer.self_attn.register_forward_pre_hook(
            lambda _, given, named, mask=mask: (given, named | {"attention_mask": mask[None]}), with_kwargs=True
        )
    with torch.no_grad():
        theirs = model(torch.tensor([text]), output_attentions=True)
    np.testing.assert_allclose(ours, theirs.logits[0], atol=3e-4)
    last = asked[-1]
    mass = theirs.attentions[last.layer][0, -group:, : last.seen].mean(dim=0).sum(dim=0)
    np.testing.assert_allclose(last.attention_scores, mass[last.positions], rtol=1e-3)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize("variant", FAMILIES)
def test_logits_are_untouched_until_the_first_eviction(tiny, variant, kv_type):
    full, evicted = (
        LLM(tiny(variant), kv_type=kv_type, **more).logits(ids(120))
        for more in ({}, {"kv_budget": 100, "eviction": ALL})
    )
    assert np.array_equal(full[:116], evicted[:116])
    assert not np.array_equal(full[116], evicted[116])


@pytest.mark.parametrize("policy", [*POLICIES, ALL])
@pytest.mark.parametrize("variant", FAMILIES)
def test_chunks_and_threads_change_no_row_and_no_mass(tiny, variant, policy):
    model = tiny(variant, max_position_embeddings=128)
    first, second = (
        inside(LLM(model, kv_budget=50, eviction=policy, batch_size=size, threads=threads), ids(300))
        for size, threads in ((256, 1), (3, 3))
    )
    assert first.positions == second.positions
    np.testing.assert_array_equal([*first.eviction.mass], [*second.eviction.mass])
    np.testing.assert_array_equal(first.logits, second.logits)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize(
    ("variant", "layers", "spec_type"), [*MODELS[2:], ("llama", 0, "draft-simple"), ("llama", 0, "auto")]
)
def test_drafts_and_batches_change_nothing_and_drafters_stay_small(tiny, variant, layers, spec_type, kv_type):
    model, prompts = (
        tiny(variant, layers, max_position_embeddings=160),
        [ids(length, length) for length in (5, 70, 400)],
    )
    shared = {"kv_budget": 48, "eviction": ALL, "kv_type": kv_type, "cache_ram": 0}
    drafting = LLM(
        model, spec_type=spec_type, spec_draft_model=model if spec_type == "draft-simple" else None, **shared
    )
    plain, options = LLM(model, spec_type="none", **shared), OPTIONS | {"max_tokens": 200}
    together = drafting.generate_batch(prompts, **options)
    for prompt, reply in zip(prompts, together, strict=True):
        alone = plain.generate(prompt, **options)
        assert outcome(reply) == outcome(alone)
        assert reply.timings.evicted_n == alone.timings.evicted_n == (len(prompt) + 198 - 48) // 16 * 16
        assert spec_type == "auto" or 0 < reply.timings.draft_n_accepted < reply.timings.draft_n
    assert_nothing_is_lost(drafting)
    for runner in runners(drafting):
        [pool] = runner.caches.pools
        assert pool.free[:-7] == list(range(pool.size - 1, 6, -1))  # these were never taken


@pytest.mark.parametrize("policy", ["lru", "snapkv", "h2o"])
@pytest.mark.parametrize(("variant", "layers", "spec_type"), MODELS[:3])
def test_each_turn_resumes_the_last_and_equals_cold(tiny, variant, layers, spec_type, policy):
    model = tiny(variant, layers, max_position_embeddings=200)
    models, text = warm_and_cold(model, spec_type=spec_type, kv_budget=100, eviction=policy), ids(30)
    for turn in range(8):
        warm, cold, longer = timings(models, text)
        assert warm.evicted_n == cold.evicted_n
        assert turn == 0 or warm.prompt_n <= 14
        assert timings(models, text, seed=2)[0].prompt_n <= 2 or warm.evicted_n == 0
        text = longer + ids(13, turn)
    assert warm.evicted_n > 100
    assert_nothing_is_lost(models[0])


@pytest.mark.parametrize("pages", [2, 5, 40])
@pytest.mark.parametrize("policy", ["lru", "tova,h2o", "snapkv"])
@pytest.mark.parametrize(("variant", "layers", "spec_type"), MODELS[:3])
@pytest.mark.filterwarnings("ignore:cache_dir")
def test_branches_preemption_and_the_disk_leave_replies_cold(
    tiny, monkeypatch, tmp_path, variant, layers, spec_type, policy, pages
):
    options = {"spec_type": spec_type, "kv_budget": 100, "eviction": policy}
    cold = LLM(tiny(variant, layers), cache_ram=0, **options)
    monkeypatch.setattr(loader, "plan_memory", lambda *_: MemoryPlan(116, pages, 4))
    warm, rng, texts = LLM(tiny(variant, layers), cache_dir=tmp_path, **options), random.Random(pages), [ids(90)]
    for step in range(10):
        bases = [rng.choice(texts)[:250] for _ in range(rng.randint(1, 3))]
        prompts = [base[: len(base) - rng.choice([0, 3, 20, 70])] + ids(rng.randint(1, 40), step) for base in bases]
        for prompt, reply in zip(prompts, warm.generate_batch(prompts, **OPTIONS), strict=True):
            assert outcome(reply) == outcome(cold.generate(prompt, **OPTIONS))
            texts.append(prompt + reply.token_ids)
        assert_nothing_is_lost(warm)


@pytest.mark.parametrize(("kv_type", "error"), [("f32", 1e-4), ("f16", 0.005), ("q8_0", 0.08)])
@pytest.mark.parametrize("variant", ["llama", "qwen2", "glm4_moe", "deepseek_v3"])
def test_after_a_hundred_turns_the_first_layer_is_as_if_the_survivors_were_the_text(tiny, variant, kv_type, error):
    class Middle(LruPolicy):
        """It keeps tokens for long, while their places go on changing."""

        def score(self, context):
            return [
                abs(position - context.seen + 1500) < 1400 and position % 100 == 0 for position in context.positions
            ]

    class Oldest(Middle):
        def score(self, context):
            return [-position for position in context.positions]

    model, text = tiny(variant, max_position_embeddings=64), ids(48 + 16 * 120 + 1)
    llm = LLM(model, kv_budget=999, kv_type=kv_type, eviction=Middle(), kv_recent=0)
    long = inside(llm, text)
    kept = [text[position] for position in long.positions[0][0]]
    fresh = inside(
        LLM(model, kv_budget=48, kv_type="f32", eviction=Oldest(), kv_recent=0),
        kept + ids(17),
    )
    assert long.pages == 1
    assert np.linalg.norm(long.rows[0] - fresh.rows[0]) < error * np.linalg.norm(fresh.rows[0])


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("variant", FAMILIES)
def test_renumbered_passes_agree_with_pytorch(tiny, variant, device):
    model = tiny(variant, max_position_embeddings=100)
    ours, theirs = (
        LLM(model, kv_budget=40, kv_type="f32", eviction="lru", device=name).logits(ids(260))
        for name in ("cpu", device)
    )
    np.testing.assert_allclose(ours, theirs, atol=3e-4)


def test_with_one_layer_a_renumbered_cache_gives_the_logits_of_the_survivors_alone(tiny):
    model, text = tiny(num_hidden_layers=1, max_position_embeddings=64), ids(48 + 16 * 9 + 5)
    ours = LLM(model, kv_budget=48, kv_type="f32", eviction="lru").logits(text)[-1]
    with torch.no_grad():
        np.testing.assert_allclose(ours, eager(model)(torch.tensor([text[:4] + text[-49:]])).logits[0, -1], atol=3e-4)


def test_a_policy_never_sees_what_is_protected(tiny, llm):
    recorder, note = Recorder(), "Keep this."
    messages = [
        {"role": "system", "content": "Be brief and kind."},
        {"role": "user", "content": f"{'word ' * 30}\n{note}\n{'word ' * 80}"},
    ]
    LLM(tiny(), kv_budget=100, kv_recent=10, eviction=recorder).chat(messages, max_tokens=1, kv_protect=note)
    prompt, offered = (
        llm._runtime.builder.template.encode(messages),
        {p for context in recorder.contexts for p in context.positions},
    )
    spared = llm.detokenize(token for position, token in enumerate(prompt[: max(offered)]) if position not in offered)
    assert spared == "system\nBe brief and kind.\nuser\n" + note
    last = recorder.contexts[-1]
    assert (last.tokens, llm.detokenize(last.instruction)) == (
        [prompt[p] for p in last.positions],
        "Be brief and kind." + note,
    )
    assert all(context.positions[-1] == context.seen - 11 for context in recorder.contexts[-1:])


def test_what_is_protected_is_the_text_itself_and_no_quotation_of_it(tiny):
    llm, said = LLM(tiny(), kv_budget=200), "Use French."
    turns = [("system", "Sum up all."), ("user", f"Sum\n{said} Sum"), ("system", said), ("user", "Sum")]
    messages = [{"role": role, "content": content} for role, content in turns]
    request = llm._runtime.builder.chat(messages, None, {"kv_protect": "Sum"})
    [(_, opening), (start, end)] = request.protection.spans
    assert llm.detokenize(request.tokens[:opening]).endswith("user\nSum")
    assert llm.detokenize(request.tokens[:end]).endswith(f"system\n{said}")
    assert llm.detokenize(request.tokens[start:end]) == said


def test_a_chat_that_repeats_a_protected_word_goes_on_from_its_cache(tiny):
    llm, history = LLM(tiny(), kv_budget=64), [{"role": "user", "content": "Boulter " + "word " * 60}]
    first = llm.chat(history, max_tokens=1, kv_protect="Boulter").timings
    history += [{"role": "assistant", "content": "Boulter"}, {"role": "user", "content": "More"}]
    assert llm.chat(history, max_tokens=1, kv_protect="Boulter").timings.cache_n >= first.prompt_n - 16


def test_a_vote_is_taken_as_it_was_at_load(tiny):
    inner = VotingAggregator().add_policy(LruPolicy(), 1)
    llm = LLM(tiny(), kv_budget=32, eviction=VotingAggregator().add_policy(inner, 1))
    inner.add_policy(H2oPolicy(), 9)
    np.testing.assert_array_equal(llm.logits(ids(90)), LLM(tiny(), kv_budget=32, eviction="lru").logits(ids(90)))


def test_the_budget_that_an_error_suggests_fits_in_memory(tiny, monkeypatch):
    model = tiny(max_position_embeddings=100_000)
    monkeypatch.setattr(preload, "available_memory", lambda: 130 << 20)
    with pytest.raises(NotEnoughMemoryError, match="Set kv_budget") as refusal:
        LLM(model, kv_budget=90_000)
    most = int(re.search(r"to ([\d,]+) or less", str(refusal.value))[1].replace(",", ""))
    assert LLM(model, kv_budget=most)._runtime.kv_budget.tokens == most
    assert LLM(model, kv_budget=90_000, ctx_size=256).ctx_size == 256


def test_settings_that_would_do_nothing_say_so(tiny, tmp_path):
    with pytest.warns(ForerunWarning, match="keeps nothing"):
        LLM(tiny(), kv_budget=64, cache_dir=tmp_path / "cache")
    (text := tmp_path / "text").write_text("word " * 99)
    assert "nothing is evicted" in run("perplexity", tiny(), text, "-c", 64, "--kv-budget", 64)[2]
    assert "needs a budget" in run("run", tiny(), "Hi", "--kv-protect", "Hi")[2]


def test_a_users_policy_may_be_any_object_and_its_failure_is_its_requests_alone(tiny):
    class Fussy:
        def name(self):
            return "fussy"

        def score(self, context):
            return H2oPolicy().score(context) if context.seen < 100 else 1 / 0

    llm = LLM(tiny(), kv_budget=32, eviction=Fussy())
    stream = llm.stream(ids(50), **OPTIONS)
    with pytest.raises(ArgumentError, match="fussy failed: ZeroDivisionError"):
        llm.generate(ids(200), **OPTIONS)
    assert "".join(stream) == LLM(tiny(), kv_budget=32, eviction="h2o").generate(ids(50), **OPTIONS).text
    assert_nothing_is_lost(llm)


def test_a_size_covers_the_budget_and_its_interval(tiny):
    per_token = LLM(tiny())._engine.model.backbone.caches.pools[0].page_bytes // 64
    assert LLM(tiny(), kv_budget=f"{200 * per_token / 1024} KiB")._runtime.kv_budget.capacity == 200
    assert LLM(tiny(), kv_budget=f"{200 * per_token / 1024}kib", kv_type="q8_0")._runtime.kv_budget.capacity == 376


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_budget": 64, "eviction": "h3o"}, "no policy 'h3o'. Use one of lru"),
        *[({"kv_budget": 64, "eviction": f"lru:{weight}"}, "weight") for weight in ("-1", "x", "nan", "", "0")],
        ({"kv_budget": 64, "eviction": LruPolicy}, "score"),
        ({"kv_budget": 64, "eviction": VotingAggregator()}, "no members"),
        ({"kv_budget": 64, "eviction": VotingAggregator().add_policy(LruPolicy(), 0)}, "above 0"),
        ({"kv_budget": 2000, "kv_recent": 1500}, "trained to see allows"),
        ({"eviction": "lru"}, "needs a budget"),
        ({"kv_budget": "lots"}, "2GiB"),
        ({"kv_budget": "1KB"}, "at least 16"),
        ({"kv_budget": 64, "kv_recent": 61}, "to 65 or more"),
    ],
)
def test_bad_options_are_named(tiny, options, message):
    with pytest.raises(ArgumentError, match=message):
        LLM(tiny(), **options)


def test_the_command_protects_its_instruction_and_reports_what_it_evicted(tiny, tmp_path):
    (document := tmp_path / "notes.txt").write_text("word " * 900)
    flags = ["-f", document, "--kv-budget", 64, "--eviction", "lru:0.4,h2o:0.6", "-n", 5]
    status, out, _ = run("run", tiny(), "Summarise", *flags, "--json")
    assert (status, json.loads(out)["timings"]["evicted_n"] > 800) == (0, True)
    assert "evicted: " in run("run", tiny(), "Summarise", "-v", *flags)[2]
    status, _, log = run("run", tiny(), "Summarise " * 30, *flags)
    assert (status, "of the system prompt and instruction" in log) == (2, True)


@pytest.mark.parametrize("variant", FAMILIES)
def test_a_q8_0_cache_rounds_as_pytorch_does_on_every_instruction_set(tiny, monkeypatch, variant):
    def logits(kv_type="q8_0", **options):
        return LLM(tiny(variant), kv_type=kv_type, **options).logits(ids(300))

    ours, theirs, exact = logits(), logits(device="torch-cpu"), logits("f32")
    # Medians, since rounding sends a few tokens to other experts.
    apart, rounding, size = (np.median(np.linalg.norm(each, axis=1)) for each in (ours - theirs, ours - exact, exact))
    assert apart < 0.5 * rounding < 0.025 * size
    monkeypatch.setenv("FORERUN_ISA", "scalar")
    np.testing.assert_array_equal(logits(batch_size=7, threads=3), ours)
