import json
import os

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from forerun import LLM, ModelError
from forerun.loading.specs import open_models
from forerun.models.opening import open_checkpoint
from forerun.options.params import ModelParams
from support.devices import DEVICES
from support.gguf_files import rewrite
from support.tiny import VARIANTS, edit_json, random_ids, reference_logits, reference_model

IDS = random_ids(300)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(tiny, variant, device):
    logits = LLM(tiny(variant), kv_type="f32", device=device).logits(IDS)
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, reference_logits(tiny(variant), IDS), atol=3e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_half_precision_folders_match_transformers(tiny, dtype):
    folder = tiny("qwen2", dtype=dtype, max_shard_size="60KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    np.testing.assert_allclose(LLM(folder, kv_type="f32").logits(IDS), reference_logits(folder, IDS), atol=3e-4)


def test_an_index_that_was_copied_from_another_model_is_passed_over(tiny, editable):
    folder = editable(max_shard_size="100KB")
    edit_json(folder / "model.safetensors.index.json", weight_map={"a": "model-00001-of-00099.safetensors"})
    np.testing.assert_array_equal(LLM(folder).logits(IDS), LLM(tiny()).logits(IDS))


def test_rope_settings_are_also_read_as_older_transformers_wrote_them(tiny, editable):
    folder = editable("llama3")
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    edit_json(folder / "config.json", rope_parameters=None, rope_theta=rope.pop("rope_theta"), rope_scaling=rope)
    np.testing.assert_array_equal(LLM(folder).logits(IDS), LLM(tiny("llama3")).logits(IDS))


@pytest.mark.parametrize("stated", [{}, {"sliding_window": None}])
def test_a_window_that_is_absent_or_null_is_read_as_transformers_does(editable, stated):
    config = json.loads((path := editable("mistral") / "config.json").read_text())
    del config["sliding_window"]
    path.write_text(json.dumps(config | stated))
    [spec] = open_models(path.parent, ModelParams.of({}))
    expected = transformers.AutoConfig.from_pretrained(path.parent).sliding_window
    assert {layer.window for layer in spec.backbone.kv_layers} == {expected or 0}


def test_a_gguf_file_is_known_by_its_magic_number(tiny_gguf, tmp_path):
    (misnamed := tmp_path / "model.safetensors").write_bytes(tiny_gguf().read_bytes())
    np.testing.assert_array_equal(LLM(misnamed).logits(IDS), LLM(tiny_gguf()).logits(IDS))


@pytest.mark.parametrize("factor", [1, 2])
def test_a_stored_head_in_a_tied_model_is_used_if_it_differs(tiny, editable, factor):
    folder = editable()
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] * factor}, folder / "model.safetensors")
    np.testing.assert_array_equal(LLM(folder).logits(IDS), factor * LLM(tiny()).logits(IDS))


def test_smollm2_matches_transformers(smollm):
    messages = [{"role": "user", "content": "Explain how a rainbow forms, step by step."}]
    prompt = transformers.AutoTokenizer.from_pretrained(smollm).apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    expected = reference_model(smollm).generate(**prompt, max_new_tokens=64, do_sample=False)[0].tolist()
    llm = LLM(smollm, kv_type="f32")
    reply = llm.chat(messages, max_tokens=64, temperature=0)
    assert len(reply.token_ids) == 64
    assert reply.token_ids == expected[reply.timings.prompt_n :]
    assert np.abs(llm.logits(expected) - reference_logits(smollm, expected)).max() < 2e-3


@pytest.mark.skipif(not os.environ.get("FORERUN_REAL_MODELS"), reason="set FORERUN_REAL_MODELS to download Granite")
def test_granite_matches_transformers(wikitext):
    folder = open_checkpoint("ibm-granite/granite-4.0-350m").path
    llm = LLM(folder, kv_type="f32")
    ids = llm.tokenize(wikitext.read_text(encoding="utf-8")[:3000])[:300]
    assert np.abs(llm.logits(ids) - reference_logits(folder, ids)).max() < 2e-3


@pytest.mark.parametrize("as_gguf", [False, True])
def test_long_rope_takes_its_factors_from_the_context_and_never_from_the_text(tiny, tiny_gguf, as_gguf):
    model = (tiny_gguf if as_gguf else tiny)("phi4")
    short, long = (LLM(model, kv_type="f32", ctx_size=size).logits(IDS[:60]) for size in (64, 65))
    np.testing.assert_allclose(short, reference_logits(tiny("phi4"), IDS[:60]), atol=3e-4)
    np.testing.assert_allclose(long, reference_logits(tiny("phi4"), IDS)[:60], atol=3e-4)
    assert np.abs(short - long).max() > 0.1


def test_experts_are_read_with_inputs_as_rows_or_as_columns(tiny, editable):
    tensors = load_file(path := editable("qwen3_vl_moe") / "model.safetensors")
    turned = {name: stack.mT.contiguous() for name, stack in tensors.items() if ".experts." in name}
    assert {stack.ndim for stack in turned.values()} == {3}
    save_file(tensors | turned, path)
    np.testing.assert_array_equal(LLM(path.parent).logits(IDS), LLM(tiny("qwen3_vl_moe")).logits(IDS))


def test_ministral_is_read_as_ollama_writes_it(tiny_gguf, tmp_path):
    keys = {"attention.temperature_scale": None, "rope.scaling.yarn_log_multiplier": None, "spatial_merge_size": 2}
    keys |= {"rope.scaling_beta": 0.3, "rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": 1.0}
    keys = {f"mistral3.{key}": value for key, value in keys.items()} | {"tokenizer.ggml.pre": "default"}
    model = rewrite(tiny_gguf("ministral3"), tmp_path / "ollama.gguf", keys=keys)
    np.testing.assert_array_equal(LLM(model).logits(IDS), LLM(tiny_gguf("ministral3")).logits(IDS))


def test_granite_is_read_as_llama_cpp_converts_it(tiny_gguf, tmp_path):
    """Its converter describes Mamba layers and experts that the model lacks."""
    source = tiny_gguf("granite-4")
    keys = {"ssm.conv_kernel": 4, "ssm.inner_size": 128, "expert_count": 0, "expert_used_count": 0}
    keys |= {"attention.head_count_kv": [2, 2], "expert_shared_feed_forward_length": 96}
    model = rewrite(source, tmp_path / "model.gguf", keys={f"granite.{key}": value for key, value in keys.items()})
    np.testing.assert_array_equal(LLM(model).logits([5, 6, 7]), LLM(source).logits([5, 6, 7]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba'.*llama, mistral, .*qwen2"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"sliding_window": 128}, "sliding_window = 128"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"rope_scaling": {"type": "longrope", "factor": 4.0}}, "'longrope'"),
        ({"layer_types": ["linear_attention", "full_attention"]}, "linear_attention"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, "'dynamic'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"hidden_size": "64"}, "hidden_size must be a whole number"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"intermediate_size": 128}, r"gate_proj.weight is \[160, 64\], not \[128, 64\]"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "does not account for: model.layers.1"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_name(editable, changes, message):
    folder = editable()
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        LLM(folder)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "rwkv7"}, "architecture 'rwkv7'"),
        ({"llama.expert_count": 8}, "llama.expert_count = 8"),
        ({"llama.attention.max_alibi_bias": 8.0}, "llama.attention.max_alibi_bias"),
        ({"llama.attention.causal": False}, "llama.attention.causal"),
        ({"llama.rope.dimension_count": 8}, "partial_rotary_factor = 0.5"),
        ({"llama.rope.scaling.type": "longrope"}, "'longrope'"),
        ({"llama.attention.head_count_kv": [2, 1]}, r"head_count_kv must be the same in every layer, not \[2, 1\]"),
    ],
)
def test_gguf_keys_that_we_cannot_honour_are_refused_by_name(tiny_gguf, tmp_path, keys, message):
    with pytest.raises(ModelError, match=message):
        LLM(rewrite(tiny_gguf(), tmp_path / "changed.gguf", keys=keys))


def test_harmless_gguf_keys_load_and_other_converters_end_tokens_add_to_the_known_ones(tiny_gguf, tmp_path, llm):
    keys = {
        "llama.use_parallel_residual": True,
        "llama.rope.scaling.attn_factor": 1.0,
        "llama.expert_count": 0,
        "tokenizer.ggml.forerun.end_token_ids": None,
        "tokenizer.ggml.eos_token_ids": [7],
    }
    other = LLM(rewrite(tiny_gguf(), tmp_path / "other.gguf", keys=keys))
    np.testing.assert_array_equal(other.logits(IDS), llm.logits(IDS))
    for end in (7, *llm.tokenize("<|endoftext|>")):
        assert other.generate("a", logit_bias={end: 100}, max_tokens=2).token_ids == [end]
