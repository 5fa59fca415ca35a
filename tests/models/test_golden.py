"""Tiny checkpoints in the real on-disk layouts, with values from transformers and GGUF files from llama.cpp."""

import json

import numpy as np
import pytest

from forerun import LLM
from forerun.checkpoint.source import open_checkpoint
from forerun.text.loading import load_tokenizer

FORMS = ["hf", "model-f32.gguf"]


@pytest.mark.parametrize("form", FORMS)
def test_glm4_moe_gives_the_expected_logits_and_tokens(outside_data, form):
    folder = outside_data("golden/glm4_moe-tiny")
    expected = json.loads((folder / "expected.json").read_text("utf-8"))
    llm = LLM(folder / form, kv_type="f32")
    logits = llm.logits(expected["prompt_ids"] + expected["greedy_ids"])
    np.testing.assert_allclose(logits, np.load(folder / "expected.npz")["logits"], atol=1e-3)
    assert llm.chat(expected["messages"], max_tokens=32, temperature=0).token_ids == expected["greedy_ids"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("family", ["glm4_moe", "deepseek_v3", "qwen3_5"])
def test_tokenizers_give_the_expected_ids(outside_data, family, form):
    folder = outside_data(f"golden/{family}-tiny")
    cases = json.loads((folder / "expected.json").read_text("utf-8"))["tokenizer_cases"]
    tokenizer = load_tokenizer(open_checkpoint(folder / form), 384)
    assert [tokenizer.encode(case["text"], add_special=False) for case in cases] == [case["ids"] for case in cases]
