"""Families with states, windows or scales of their own keep their bits, however a text is run."""

import numpy as np
import pytest

from forerun import LLM
from forerun.options.parsers import SPEC_TYPES
from support.tiny import outcome, random_ids

IDS = random_ids(150)
SAMPLING = {"max_tokens": 50, "temperature": 0.7, "seed": 3, "logprobs": 2, "ignore_eos": True}


@pytest.mark.parametrize(
    "variant",
    [
        "lfm2-odd",
        "granite-h-moe",
        "granite-h-odd",
        "qwen3_next",
        "gemma3",
        "gemma4",
        "gemma4-moe",
        "phi4",
        "phi3-odd",
        "qwen3_vl_moe",
        "ministral3",
        "gpt_oss-odd",
        "glm_moe_dsa",
        "longcat-odd",
    ],
)
def test_logits_are_bit_equal_across_threads_chunks_and_instruction_sets(tiny, monkeypatch, variant):
    expected = LLM(tiny(variant)).logits(IDS)
    for threads, size in ((1, 1), (2, 7), (3, 16), (3, 45)):
        np.testing.assert_array_equal(LLM(tiny(variant), threads=threads, batch_size=size).logits(IDS), expected)
    monkeypatch.setenv("FORERUN_ISA", "scalar")
    np.testing.assert_array_equal(LLM(tiny(variant)).logits(IDS), expected)


@pytest.mark.parametrize(
    "variant",
    [
        "lfm2_moe",
        "granite-h-moe",
        "qwen3_next",
        "qwen3_vl",
        "gemma3",
        "gemma4",
        "phi4",
        "phi3-odd",
        "ministral3",
        "gpt_oss",
        "glm_moe_dsa",
        "longcat-odd",
    ],
)
@pytest.mark.parametrize("budget", [{}, {"kv_budget": 64}], ids=["whole", "budget"])
def test_drafters_and_a_warm_cache_change_no_bit(tiny, tiny_gguf, variant, budget):
    prompt = IDS[:20] * 7
    plain = LLM(tiny(variant), spec_type="none", **budget)
    expected = plain.generate(prompt, **SAMPLING)
    warm = plain.generate(prompt, **SAMPLING)
    assert outcome(warm) == outcome(expected)
    assert warm.timings.cache_n > 0
    for kind in (kind for kind in SPEC_TYPES if kind.startswith(("ngram", "auto"))):
        assert outcome(LLM(tiny(variant), spec_type=kind, **budget).generate(prompt, **SAMPLING)) == outcome(expected)
    has_gguf = variant != "longcat-odd"
    draft_model = tiny_gguf(variant, "q4_0") if has_gguf else tiny(variant, routed_scaling_factor=0.5)
    drafting = LLM(tiny(variant), spec_type="draft-simple", spec_draft_model=draft_model, **budget)
    drafted = drafting.generate(prompt, **SAMPLING)
    assert outcome(drafted) == outcome(expected)
    assert 0 < drafted.timings.draft_n_accepted < drafted.timings.draft_n
