"""Drafting with a model's own head."""

import numpy as np
import pytest

from forerun import LLM, ArgumentError
from forerun.loading import loader
from forerun.runner.memory import MemoryPlan
from forerun.sampling.sampler import Sampler
from support.devices import DEVICES
from support.drafting import FEW_TOKENS, record_draft_steps
from support.heads import HEADED, ReferenceHead
from support.pools import assert_nothing_is_lost
from support.tiny import outcome, random_ids

PROMPT = random_ids(20)
SAMPLINGS = [{"temperature": 0}, {"temperature": 1.5, "seed": 3, "repetition_penalty": 1.01}]


@pytest.mark.parametrize("quant", [None, "q4_0"])
@pytest.mark.parametrize("layers", [1, 2, 3])
@pytest.mark.parametrize("variant", ["qwen3_5", "qwen3_5_moe", "deepseek_v3", "glm4_moe"])
def test_the_reply_is_that_of_plain_decoding_alone_and_in_a_batch(tiny, variant, layers, quant):
    llm = LLM(tiny(variant, layers), quant=quant, use_mtp=True, batch_size=70)
    headless = LLM(tiny(variant, layers), quant=quant, use_mtp=False, spec_type="none")
    prompts = [random_ids(length, length) for length in (1, 2, 61, 250)]
    for sampling in SAMPLINGS:
        options = {"max_tokens": 40, **FEW_TOKENS, **sampling}
        plain = [outcome(headless.generate(prompt, **options)) for prompt in prompts]
        for depth in (1, 2, 3, 4):
            alone = [llm.generate(prompt, spec_n_max=depth, **options) for prompt in prompts]
            together = llm.generate_batch(prompts, spec_n_max=depth, **options)
            assert [outcome(reply) for reply in alone] == [outcome(reply) for reply in together] == plain
            counts = [[(r.timings.draft_n_accepted, r.timings.draft_n) for r in run] for run in (alone, together)]
            assert counts[0] == counts[1]
            assert 0 < sum(accepted for accepted, _ in counts[0]) < sum(drafted for _, drafted in counts[0])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("variant", "layers"), [*((variant, 1) for variant in HEADED), ("qwen3_5", 3), ("glm4_moe", 2)]
)
def test_every_draft_step_has_the_logits_of_a_reference_without_caches(tiny, monkeypatch, variant, layers, device):
    steps = record_draft_steps(monkeypatch)
    llm = LLM(tiny(variant, layers), kv_type="f32", device=device, batch_size=70, spec_type="mtp", spec_n_max=4)
    reply = llm.generate(random_ids(150), max_tokens=16, temperature=3, seed=1, **FEW_TOKENS)
    assert 0 < reply.timings.draft_n_accepted < reply.timings.draft_n
    reference = ReferenceHead(tiny(variant, layers), variant, layers)
    for text, drafted in steps.items():
        draft, logits = zip(*drafted, strict=True)
        np.testing.assert_allclose(logits, reference.draft_logits(text, draft), atol=5e-4)


@pytest.mark.parametrize("layers", [1, 3])
def test_the_default_depth_is_the_number_of_head_layers(tiny, layers):
    reply = LLM(tiny("glm4_moe", layers), use_mtp=True).generate(PROMPT, max_tokens=layers + 2, logit_bias={5: 99})
    assert reply.timings.draft_n == reply.timings.draft_n_accepted == layers


@pytest.mark.parametrize(("pages", "states"), [(7, 64), (100, 2)], ids=["few pages", "few states"])
def test_requests_that_wait_or_are_preempted_go_on_drafting(tiny, monkeypatch, pages, states):
    prompts, options = [random_ids(n, n) for n in (60, 120, 63, 250, 5, 61)], {"max_tokens": 80, **FEW_TOKENS}
    plain = LLM(tiny("qwen3_5", 2), spec_type="none").generate_batch(prompts, **options)
    monkeypatch.setattr(loader, "plan_memory", lambda *_: MemoryPlan(448, pages, states))
    llm = LLM(tiny("qwen3_5", 2), use_mtp=True, spec_n_max=3)
    replies = llm.generate_batch(prompts, **options)
    assert [outcome(reply) for reply in replies] == [outcome(reply) for reply in plain]
    assert all(reply.timings.draft_n > 60 for reply in replies)
    assert_nothing_is_lost(llm)


def test_a_hybrid_model_can_draft_for_another_and_loses_nothing_when_rejected(tiny, monkeypatch):
    llm = LLM(
        tiny("qwen3_5"), spec_type="draft-simple", spec_draft_model=tiny("qwen3_5", seed=1), spec_n_max=40, batch_size=8
    )
    runner, fed = llm._runtime.drafters.named["draft-simple"]._runner, []
    forward = runner.forward
    monkeypatch.setattr(runner, "forward", lambda chunks: fed.extend(f.cache.length for f in chunks) or forward(chunks))
    reply = llm.generate(PROMPT, max_tokens=60, **FEW_TOKENS)
    assert outcome(reply) == outcome(llm.generate(PROMPT, max_tokens=60, spec_type="none", **FEW_TOKENS))
    assert 0 < reply.timings.draft_n_accepted < reply.timings.draft_n
    assert fed.count(0) == 1


def test_a_trimmed_vocabulary_has_the_special_tokens_and_the_texts(tiny, monkeypatch):
    llm, rows, sample = LLM(tiny("qwen3_5", 1, vocab_size=4000), use_mtp=True), [], Sampler.sample
    prompt = [1, 2, 3000, 3]
    monkeypatch.setattr(Sampler, "draw", lambda *_: None)
    monkeypatch.setattr(Sampler, "sample", lambda *call: rows.append(call[1].copy()) or sample(*call))
    llm.generate(prompt, max_tokens=3, logit_bias={7: 99})
    llm._runtime.drafters.named["draft-mtp"]._vocabulary.scored = 320
    llm.generate(prompt, max_tokens=3, logit_bias={7: 99})
    whole, trimmed = rows[1], rows[5]
    scored = np.isfinite(trimmed)
    assert scored[[3000, 7, *llm.tokenize("<|im_end|>")]].all()
    assert scored.sum() == 320
    np.testing.assert_array_equal(trimmed[scored], whole[scored])


def test_a_call_can_overrule_what_was_loaded(tiny):
    def drafted(llm, **options):
        return llm.generate(PROMPT, max_tokens=4, **options).timings.draft_n > 0

    insisting, named, plain = (
        LLM(tiny("qwen3_5", 1), **options)
        for options in ({"use_mtp": True}, {"spec_type": "mtp"}, {"spec_type": "none"})
    )
    assert drafted(insisting)
    assert drafted(named)
    assert drafted(plain, use_mtp=True)
    assert drafted(plain, spec_type="draft-mtp")
    assert not drafted(plain)
    assert not drafted(insisting, spec_type="none")
    assert "mtp" not in insisting._runtime.drafters.choose(insisting._runtime.builder.params({"use_mtp": False})).name
    assert not drafted(named, use_mtp=False)


@pytest.mark.parametrize("asking", [{"use_mtp": True}, {"spec_type": "draft-mtp"}])
def test_asking_for_a_head_that_is_not_there_names_the_cause(tiny, llm, asking):
    with pytest.raises(ValueError, match=r"no MTP head.*no MTP tensors"):
        LLM(tiny(), **asking)
    with pytest.raises(ValueError, match=r"no MTP head.*no MTP tensors"):
        llm.generate(PROMPT, **asking)
    with pytest.raises(ValueError, match=r"no MTP head.*use_mtp=False"):
        LLM(tiny("qwen3_5", 1), use_mtp=False).generate(PROMPT, **asking)


@pytest.mark.parametrize(("use_mtp", "spec_type"), [(True, "none"), (False, "mtp")])
def test_options_that_contradict_each_other_are_refused(tiny, use_mtp, spec_type):
    with pytest.raises(ArgumentError, match="contradicts"):
        LLM(tiny("qwen3_5", 1), use_mtp=use_mtp, spec_type=spec_type)
