"""Files go both ways between Forerun and llama.cpp, and mean the same in both."""

import json
import re

import numpy as np
import pytest

from forerun import LLM
from forerun.jobs.convert import convert
from forerun.jobs.perplexity import measure_perplexity
from forerun.textfile import read_text
from support.tiny import random_ids
from support.vocabularies import AWKWARD_TEXTS


def peer_perplexity(llama_cpp, model, text, ctx_size, chunks):
    flags = ("-m", model, "-f", text, "-c", ctx_size, "--chunks", chunks, "--no-escape")
    for _ in range(3):  # on a busy machine it can exit successfully without printing its last line
        done = llama_cpp("llama-perplexity", *flags)
        if estimate := re.search(rb"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr):
            return float(estimate[1])
    pytest.fail(f"llama-perplexity gave no estimate: {done.stderr[-2000:]}")


@pytest.mark.parametrize("variant", ["llama", "llama3", "llama-biased", "qwen2", "qwen3", "qwen3_moe", "glm4_moe"])
def test_llama_cpp_runs_what_we_convert(llama_cpp, tiny_gguf, tmp_path, variant):
    text = "The quick brown fox jumps over 12345 lazy dogs, doesn't it? 你好\n" * 30
    (tmp_path / "text").write_text(text, encoding="utf-8")
    ours = measure_perplexity(LLM(tiny_gguf(variant), ctx_size=128), text, 3).perplexity
    assert ours == pytest.approx(peer_perplexity(llama_cpp, tiny_gguf(variant), tmp_path / "text", 128, 3), rel=2e-3)


@pytest.mark.parametrize("variant", ["llama", "llama3", "qwen3"])
def test_llama_cpp_gives_our_token_ids(llama_cpp, tiny_gguf, variant):
    text = "<|im_start|>".join(AWKWARD_TEXTS).replace("\u0301", "") + "<think>."
    done = llama_cpp("llama-tokenize", "-m", tiny_gguf(variant), "--stdin", "--ids", "--no-escape", stdin=text.encode())
    assert json.loads(done.stdout) == LLM(tiny_gguf(variant)).tokenize(text)


def test_we_run_what_llama_cpp_splits(llama_cpp, tiny_gguf, tmp_path, llm):
    llama_cpp("llama-gguf-split", "--split-max-tensors", 8, tiny_gguf(), tmp_path / "part")
    split = LLM(tmp_path / "part-00002-of-00003.gguf")
    np.testing.assert_array_equal(split.logits(random_ids(9)), llm.logits(random_ids(9)))


@pytest.mark.parametrize("quant", ["Q8_0", "Q4_0", "Q4_K_M"])
def test_perplexity_is_within_one_percent_on_what_llama_quantize_writes(llama_cpp, smollm, wikitext, tmp_path, quant):
    convert(smollm, tmp_path / "bf16.gguf")
    llama_cpp("llama-quantize", tmp_path / "bf16.gguf", model := tmp_path / "quantised.gguf", quant)
    ours = measure_perplexity(LLM(model, ctx_size=512), read_text(wikitext), 8).perplexity
    assert ours == pytest.approx(peer_perplexity(llama_cpp, model, wikitext, 512, 8), rel=0.01)
