"""Files from llama.cpp's own converter give the logits of transformers."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from forerun import LLM
from support.assistants import Assistant
from support.block_heads import BlockHead
from support.drafting import record_draft_steps
from support.heads import edit_tensors
from support.tiny import edit_json, random_ids, reference_logits

IDS = random_ids(150)

# The converter knows splitting rules by what they make of released vocabularies, so it must be told ours.
CONVERTER = """
import os, runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
import conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "lfm2"
import conversion.gemma, conversion.glm, conversion.phi
for family in (conversion.gemma.Gemma4Model, conversion.glm.GlmMoeDsaModel, conversion.phi.Phi3MiniModel):
    family.set_vocab = conversion.base.TextModel._set_vocab_gpt2
script, folders = sys.argv[1] + "/convert_hf_to_gguf.py", sys.argv[2:]
for folder in folders:
    sys.argv = [script, folder, "--outtype", "f32", "--outfile", folder + "/theirs.gguf"]
    sys.argv += ["--target-model-dir", folder + "/target"] * os.path.exists(folder + "/target")
    runpy.run_path(script, run_name="__main__")
"""


def as_released(tensors):
    return {name: tensor.mT.contiguous() if ".experts." in name else tensor for name, tensor in tensors.items()}


@pytest.fixture
def source():
    return os.environ.get("FORERUN_LLAMA_CPP_SOURCE") or pytest.skip(
        "set FORERUN_LLAMA_CPP_SOURCE to llama.cpp's source"
    )


def test_we_run_what_llama_cpp_converts(source, tiny, editable):
    names = ("lfm2", "lfm2_moe", "granite-h", "granite-h-moe", "gemma3-vision", "gemma4-moe", "phi4")
    folders = {
        name: editable(name) for name in (*names, "ministral3", "gpt_oss", "glm_moe_dsa", "qwen3_vl", "qwen3_vl_moe")
    }
    folders["gemma4"] = editable("gemma4", vocab_size=406, vocab_size_per_layer_input=406)  # it would cut one table
    folders["qwen3_next"] = editable("qwen3_next", head_layers=1)
    edit_json(folders["qwen3_next"] / "config.json", mtp_num_hidden_layers=1)
    edit_json(folders["granite-h"] / "config.json", intermediate_size=96)  # it takes this for the shared MLP's
    for name in ("granite-h", "granite-h-moe"):
        edit_json(folders[name] / "config.json", layer_types=["mamba", "attention", "mamba"])  # as released
    edit_tensors(folders["qwen3_vl_moe"], as_released)
    expected = {
        name: reference_logits(tiny(name) if name == "qwen3_vl_moe" else folder, IDS)
        for name, folder in folders.items()
    }
    subprocess.run([sys.executable, "-c", CONVERTER, source, *folders.values()], check=True)
    for name, folder in folders.items():
        llm = LLM(folder / "theirs.gguf", kv_type="f32")
        logits = llm.logits(IDS)  # for Gemma 3 it drops the padding of the vocabulary
        np.testing.assert_allclose(logits, expected[name][:, : logits.shape[1]], atol=3e-4, err_msg=name)
        assert llm.model.has_mtp == (name == "qwen3_next")


def as_gemma(folder):
    """DSpark's layers for Gemma 4: with sandwiches and a scalar, and with no projection for the values."""

    def edit(tensors):
        for layer in ("layers.0.", "layers.1."):
            del tensors[f"{layer}self_attn.v_proj.weight"]
            for shift, name in enumerate(("pre", "post"), 1):
                tensors[f"{layer}{name}_feedforward_layernorm.weight"] = tensors["norm.weight"].roll(shift)
            tensors[f"{layer}layer_scalar"] = tensors["norm.weight"][:1].clone()
        return tensors | {"lm_head.weight": tensors["markov_head.markov_w2.weight"].repeat(1, 2)}

    own = {"attention_k_eq_v": True, "global_head_dim": 16, "num_global_key_value_heads": 2, "head_dim": 8}
    edit_json(
        folder / "config.json", architectures=["Gemma4DSparkModel"], model_type="gemma4_dspark", rope_theta=None, **own
    )
    return edit_tensors(folder, edit)


def test_a_draft_head_that_it_converts_drafts_as_its_folder_does(source, tiny, tmp_path, monkeypatch):
    speculators = BlockHead("dspark", from_anchor=False, vocabulary=tuple(range(0, 400, 2)))
    heads = [
        ("dflash", "qwen3", BlockHead(window=37, extras=("sinks", "embedding")).save(tmp_path / "dflash")),
        ("dflash", "qwen3", BlockHead("dspark").save(tmp_path / "adjacent")),
        ("dflash", "qwen3", speculators.save(tmp_path / "speculators")),
        ("dflash", "qwen3", BlockHead("dflash2", causal=True).save(tmp_path / "dflash2")),
        ("dflash", "gemma4", as_gemma(BlockHead("dspark").save(tmp_path / "gemma"))),
        ("mtp", "gemma4", Assistant.of(tiny("gemma4")).save(tmp_path / "assistant")),
    ]
    edit_json(tmp_path / "adjacent/config.json", rope_is_neox_style=False)
    for kind, variant, folder in heads:
        if kind == "dflash":
            (folder / "target").symlink_to(tiny(variant))
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(tiny(variant) / name, folder)
    subprocess.run([sys.executable, "-c", CONVERTER, source, *(folder for *_, folder in heads)], check=True)
    steps = record_draft_steps(monkeypatch)
    for kind, variant, folder in heads:
        logits = []
        for head in (folder, folder / "theirs.gguf"):
            LLM(tiny(variant), spec_type=kind, spec_draft_model=head, kv_type="f32").generate(IDS, max_tokens=6)
            logits.append([row[:406] for drafted in steps.values() for _, row in drafted])  # it drops padding rows
            steps.clear()
        assert logits[0]
        np.testing.assert_allclose(*logits, atol=1e-4, err_msg=folder.name)
