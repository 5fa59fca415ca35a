"""Files go both ways between Forerun and llama.cpp, and mean the same in both."""

import json
import re

import gguf
import numpy as np
import pytest

from forerun import LLM
from forerun.jobs.convert import convert
from forerun.jobs.perplexity import measure_perplexity
from forerun.models.model_spec import ModelSpec
from forerun.textfile import read_text
from support.gguf_files import rewrite
from support.heads import HEADED
from support.tiny import VARIANTS, random_ids
from support.vocabularies import AWKWARD_TEXTS


def peer_perplexity(llama_cpp, model, text, ctx_size, chunks, *more_flags):
    flags = ("-m", model, "-f", text, "-c", ctx_size, "--chunks", chunks, "--no-escape", *more_flags)
    for _ in range(3):  # on a busy machine it can exit successfully without printing its last line
        done = llama_cpp("llama-perplexity", *flags)
        if estimate := re.search(rb"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr):
            return float(estimate[1])
    pytest.fail(f"llama-perplexity gave no estimate: {done.stderr[-2000:]}")


@pytest.mark.parametrize("variant", [name for name in VARIANTS if not name.endswith("-odd")])
def test_llama_cpp_runs_what_we_convert(llama_cpp, tiny_gguf, tmp_path, variant):
    model = tiny_gguf(variant, head_layers=int(variant in HEADED))
    text = "The quick brown fox jumps over 12345 lazy dogs, doesn't it? 你好\n" * 30
    (tmp_path / "text").write_text(text, encoding="utf-8")
    # Float32 throughout, or rounding would now and then route a token to another expert.
    ours = measure_perplexity(LLM(model, ctx_size=128, kv_type="f32")._runtime, text, 3).perplexity
    flags = ("-fa", "off", "-ctk", "f32", "-ctv", "f32")
    assert ours == pytest.approx(peer_perplexity(llama_cpp, model, tmp_path / "text", 128, 3, *flags), rel=1e-4)


@pytest.mark.parametrize("variant", [name for name in VARIANTS if not name.endswith("-odd")])
def test_we_run_what_llama_quantize_rewrites(llama_cpp, tiny_gguf, tmp_path, variant):
    """It drops outer axes of one."""
    model = tiny_gguf(variant, head_layers=int(variant in HEADED))
    llama_cpp("llama-quantize", model, copy := tmp_path / "copy.gguf", "COPY")
    np.testing.assert_array_equal(LLM(copy).logits(random_ids(9)), LLM(model).logits(random_ids(9)))


@pytest.mark.parametrize("variant", ["llama", "llama3", "qwen3"])
def test_llama_cpp_gives_our_token_ids(llama_cpp, tiny_gguf, variant):
    text = "<|im_start|>".join(AWKWARD_TEXTS).replace("\u0301", "") + "<think>."
    done = llama_cpp("llama-tokenize", "-m", tiny_gguf(variant), "--stdin", "--ids", "--no-escape", stdin=text.encode())
    assert json.loads(done.stdout) == LLM(tiny_gguf(variant)).tokenize(text)


@pytest.mark.parametrize(
    "rule", ["qwen35", "deepseek-v3", "glm4", "solar-open", "youtu", "tekken", "dbrx", "smaug-bpe", "refact"]
)
def test_llama_cpp_splits_text_as_we_do(llama_cpp, tiny_gguf, tmp_path, rule):
    model = rewrite(tiny_gguf("qwen3"), tmp_path / "rule.gguf", keys={"tokenizer.ggml.pre": rule})
    text = " ".join([*AWKWARD_TEXTS, "theThe THEthe It's a/b.\n/the 한글the，the 12345"]).replace("\u0301", "")
    done = llama_cpp("llama-tokenize", "-m", model, "--stdin", "--ids", "--no-escape", stdin=text.encode())
    assert json.loads(done.stdout) == LLM(model).tokenize(text)


def test_we_run_what_llama_cpp_splits(llama_cpp, tiny_gguf, tmp_path, llm):
    llama_cpp("llama-gguf-split", "--split-max-tensors", 8, tiny_gguf(), tmp_path / "part")
    split = LLM(tmp_path / "part-00002-of-00003.gguf")
    np.testing.assert_array_equal(split.logits(random_ids(9)), llm.logits(random_ids(9)))


@pytest.mark.parametrize("quant", ["Q8_0", "Q4_0", "Q4_K_M"])
def test_perplexity_is_within_one_percent_on_what_llama_quantize_writes(llama_cpp, smollm, wikitext, tmp_path, quant):
    convert(smollm, tmp_path / "bf16.gguf")
    llama_cpp("llama-quantize", tmp_path / "bf16.gguf", model := tmp_path / "quantised.gguf", quant)
    ours = measure_perplexity(LLM(model, ctx_size=512)._runtime, read_text(wikitext), 8).perplexity
    assert ours == pytest.approx(peer_perplexity(llama_cpp, model, wikitext, 512, 8), rel=0.01)


@pytest.mark.parametrize("quant", ["q4_k_m", "q5_k_m", "q6_k"])
@pytest.mark.parametrize("tied", [False, True])
def test_our_k_quants_have_the_types_and_the_error_of_llama_quantize(llama_cpp, tiny_gguf, tmp_path, quant, tied):
    sizes = {"hidden_size": 256, "num_hidden_layers": 9, "tie_word_embeddings": tied}
    llama_cpp("llama-quantize", tiny_gguf(**sizes), tmp_path / "theirs.gguf", quant)
    exact, ours, theirs = (
        {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) == 2}
        for path in (tiny_gguf(**sizes), tiny_gguf("llama", quant, **sizes), tmp_path / "theirs.gguf")
    )
    for name, tensor in exact.items():
        assert ours[name].tensor_type == theirs[name].tensor_type, name
        decoded = (gguf.dequantize(file[name].data, file[name].tensor_type) for file in (ours, theirs))
        our_error, their_error = (np.linalg.norm(each - tensor.data) for each in decoded)
        assert our_error < 1.01 * their_error, name


@pytest.mark.parametrize("quant", ["Q1_0", "Q2_0", "TQ2_0", "IQ3_S"])
def test_types_of_few_bits_mean_the_same_in_both(llama_cpp, tiny_gguf, tmp_path, quant):
    source = tiny_gguf(hidden_size=256, intermediate_size=512)
    llama_cpp("llama-quantize", "--token-embedding-type", "f32", source, tmp_path / "theirs.gguf", quant)
    convert(tmp_path / "theirs.gguf", model := tmp_path / "model.gguf")
    llama_cpp("llama-quantize", "--allow-requantize", model, floats := tmp_path / "floats.gguf", "F32")
    expected, ours = (ModelSpec.open(path, None).checkpoint.tensors for path in (floats, model))
    assert quant in {tensor.type.name for tensor in ours.values()}
    for name, tensor in ours.items():
        np.testing.assert_array_equal(tensor.floats(), expected[name].floats(), err_msg=name)
    logits, exact = (LLM(path).logits(random_ids(30)) for path in (model, floats))
    assert np.linalg.norm(logits - exact) < 0.1 * np.linalg.norm(exact)  # only activations are rounded
