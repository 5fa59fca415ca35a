"""PEFT is the oracle, and runs its adapters unmerged."""

import os
import subprocess
import sys

import gguf
import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from forerun import LLM, ArgumentError, ModelError
from forerun.checkpoint.types import decode
from forerun.jobs.convert import convert
from forerun.models.model_spec import ModelSpec
from support.tiny import edit_json, outcome, random_ids, reference_model

IDS = random_ids(50)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def adapt(base, folder, *, seed=0, size=0.05, **settings):
    """Saves a random adapter, and gives the logits with it."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model, generator = peft.get_peft_model(reference_model(base), config), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                weight *= "lora_" not in name
                weight += size * torch.randn(weight.shape, generator=generator)
        model.save_pretrained(folder, save_embedding_layers=False)
        return model(torch.tensor([IDS]), use_cache=False).logits[0].numpy()


def distance(logits, expected):
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("as_gguf", [False, True])
@pytest.mark.parametrize(
    "variant", ["llama", "phi4", "gemma3", "gemma4", "gpt_oss", "qwen3_vl", "youtu", "lfm2", "granite-h"]
)
def test_a_merged_adapter_gives_the_logits_of_peft(tiny, tiny_gguf, tmp_path, variant, as_gguf):
    targets = {"target_modules": ["in_proj", "q_proj", "input_linear"]} if variant == "granite-h" else {}
    expected = adapt(tiny(variant), tmp_path, **targets)
    model = (tiny_gguf if as_gguf else tiny)(variant)
    np.testing.assert_allclose(LLM(model, lora=tmp_path, kv_type="f32", ctx_size=64).logits(IDS), expected, atol=3e-4)
    assert distance(LLM(model, ctx_size=64).logits(IDS), expected) > 0.05


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "rank_pattern": {"v_proj": 7}, "alpha_pattern": {"layers.1.mlp.up_proj": 20}},
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["k_proj"], "modules_to_save": ["lm_head", "input_layernorm"]},
    ],
    ids=["scales", "embedding", "head", "whole tensors"],
)
def test_its_settings_are_honoured_on_a_tied_model(tiny, tmp_path, settings):
    expected = adapt(tiny(), tmp_path / "adapter", **settings)
    np.testing.assert_allclose(LLM(tiny(), lora=tmp_path / "adapter", kv_type="f32").logits(IDS), expected, atol=3e-4)
    convert(tiny(), merged := tmp_path / "merged.gguf", lora=tmp_path / "adapter")
    np.testing.assert_allclose(LLM(merged, kv_type="f32").logits(IDS), expected, atol=3e-4)


@pytest.mark.parametrize("quant", ["q4_0", "q8_0", "bf16"])
def test_a_change_smaller_than_a_step_of_the_weights_is_kept(tiny, tiny_gguf, tmp_path, quant):
    adapt(tiny(), tmp_path, size=0.01)

    def change(model):
        name = "model.layers.0.mlp.up_proj.weight"
        adapted, plain = (ModelSpec.open(model, None, lora=lora).checkpoint.tensors[name] for lora in (tmp_path, None))
        rounded = adapted.read(range(adapted.shape[0]))
        return (decode(rounded, adapted.type) - plain.floats()).ravel()

    wanted = change(tiny())
    assert change(tiny_gguf("llama", quant)) @ wanted / (wanted @ wanted) == pytest.approx(1, abs=0.1)


def test_adapters_share_no_prompt_cache(tiny, tmp_path):
    options = {"max_tokens": 3, "logprobs": 1}
    for seed in range(2):
        adapt(tiny(), tmp_path / "adapter", seed=seed)
        with LLM(tiny(), lora=tmp_path / "adapter", cache_dir=tmp_path / "cache") as llm:
            reply = llm.generate(IDS * 3, **options)
        assert reply.timings.cache_n == 0
        assert outcome(reply) == outcome(LLM(tiny(), lora=tmp_path / "adapter").generate(IDS * 3, **options))


def test_an_adapter_from_llama_cpp_gives_the_logits_of_peft(tiny, tiny_gguf, tmp_path):
    if not (source := os.environ.get("FORERUN_LLAMA_CPP_SOURCE")):
        pytest.skip("set FORERUN_LLAMA_CPP_SOURCE to a checkout of llama.cpp")
    targets = ["embed_tokens", "q_proj", "k_proj", "down_proj", "lm_head"]
    expected = adapt(tiny("llama3"), tmp_path / "peft", target_modules=targets)
    flags = ["--base", tiny("llama3"), "--outtype", "f32", "--outfile", adapter := tmp_path / "adapter.gguf"]
    subprocess.run([sys.executable, f"{source}/convert_lora_to_gguf.py", tmp_path / "peft", *flags], check=True)
    for model in (tiny("llama3"), tiny_gguf("llama3")):
        np.testing.assert_allclose(LLM(model, lora=adapter, kv_type="f32").logits(IDS), expected, atol=3e-4)
    with pytest.raises(ModelError, match=r"an adapter for llama, and .* is qwen2"):
        LLM(tiny("qwen2"), lora=adapter)


def test_what_cannot_be_applied_is_refused(tiny, tiny_gguf, tmp_path):
    adapt(tiny(), folder := tmp_path / "adapter")
    for model in (folder, folder / "adapter_model.safetensors"):
        with pytest.raises(ModelError, match=r"is a LoRA adapter.*--lora"):
            LLM(model)
    with pytest.raises(ModelError, match=r"does not fit .*the model has it as"):
        LLM(tiny("llama-odd"), lora=folder)
    for other in (tiny(), tiny_gguf()):
        with pytest.raises(ModelError, match=r"is no (plain )?LoRA adapter"):
            LLM(tiny(), lora=other)
    edit_json(folder / "adapter_config.json", use_dora=True)
    with pytest.raises(ModelError, match="use_dora = True"):
        LLM(tiny(), lora=folder)


@pytest.mark.parametrize(
    "settings", [{"lora_bias": True}, {"trainable_token_indices": [3]}, {"kasa_config": {}}, {"lora_alpha": True}]
)
def test_a_setting_that_we_cannot_honour_is_refused_by_name(tiny, tmp_path, settings):
    adapt(tiny(), tmp_path)
    edit_json(tmp_path / "adapter_config.json", **settings)
    with pytest.raises(ModelError, match=next(iter(settings)) + "( =| must)"):
        LLM(tiny(), lora=tmp_path)


def test_an_adapter_whose_training_diverged_is_refused(tiny, tmp_path):
    adapt(tiny(), tmp_path)
    tensors = load_file(path := tmp_path / "adapter_model.safetensors")
    next(iter(tensors.values()))[0, 0] = torch.nan
    save_file(tensors, path)
    with pytest.raises(ModelError, match="NaN or infinite values in the factors"):
        LLM(tiny(), lora=tmp_path)


def test_a_pickled_adapter_is_refused_as_one(tiny, tmp_path):
    adapt(tiny(), tmp_path)
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(ModelError, match=r"adapter_model\.bin is a pickle"):
        LLM(tiny(), lora=tmp_path)


@pytest.mark.parametrize("file", ["adapter_model.safetensors", "adapter_config.json"])
def test_either_file_names_an_adapter_and_convert_overwrites_neither(tiny, tmp_path, file):
    expected = adapt(tiny(), tmp_path)
    with pytest.raises(ArgumentError, match="is the adapter being merged"):
        convert(tiny(), tmp_path / file, lora=tmp_path, overwrite=True)
    np.testing.assert_allclose(LLM(tiny(), lora=tmp_path / file, kv_type="f32").logits(IDS), expected, atol=3e-4)


@pytest.mark.parametrize("quant", ["q4_0", "q8_0"])
def test_an_adapter_may_change_only_some_experts(tiny_gguf, tmp_path, quant):
    module = "base_model.model.model.layers.0.mlp.experts.1.up_proj"
    factors = {f"{module}.lora_A.weight": torch.ones(4, 64), f"{module}.lora_B.weight": torch.full((96, 4), 0.1)}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    edit_json(tmp_path / "adapter_config.json", lora_alpha=4)
    model = tiny_gguf("qwen3_moe", quant)
    logits = LLM(model, lora=tmp_path).logits(IDS)
    assert distance(logits, LLM(model).logits(IDS)) > 0.05
    convert(model, merged := tmp_path / "merged.gguf", lora=tmp_path)
    np.testing.assert_array_equal(LLM(merged).logits(IDS), logits)


def test_a_gguf_adapter_fits_a_folder_of_gemma_4_as_released(tiny_gguf, editable, tmp_path):
    writer = gguf.GGUFWriter(adapter := tmp_path / "adapter.gguf", "gemma4")
    writer.add_string("adapter.type", "lora")
    for factor, shape in (("a", (4, 64)), ("b", (160, 4))):
        writer.add_tensor(f"blk.0.ffn_up.weight.lora_{factor}", np.full(shape, 0.1, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    edit_json((folder := editable("gemma4")) / "config.json", per_layer_config=None, global_head_dim=48)
    np.testing.assert_array_equal(*(LLM(model, lora=adapter).logits(IDS) for model in (folder, tiny_gguf("gemma4"))))
