"""Gemma's windows, its table that stays in the file, and the ways in which its files are written."""

import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from forerun import LLM, ForerunError, ModelError
from forerun.backends.ops import NO_PAGE, PAGE_TOKENS
from forerun.cache.groups import LONGEST_PASS
from forerun.jobs.convert import convert
from forerun.models.model_spec import ModelSpec
from forerun.runner.kv_sizes import most_pages, page_bytes_by_window
from support.devices import DEVICES
from support.gguf_files import rewrite
from support.tiny import VOCAB_SIZE, edit_json, random_ids
from support.training import train

IDS = random_ids(100)


def test_gemma_3_is_read_as_its_releases_describe_it(tiny, editable):
    config = json.loads((path := editable("gemma3-vision") / "config.json").read_text())
    older = {
        "rope_local_base_freq": 500,
        "rope_scaling": {"rope_type": "linear", "factor": 8},
    }
    for key in ("layer_types", "rope_parameters", "_sliding_window_pattern", "tie_word_embeddings"):
        config["text_config"].pop(key, None)
    config["text_config"] |= older
    path.write_text(json.dumps(config))
    np.testing.assert_array_equal(LLM(path.parent).logits(IDS), LLM(tiny("gemma3-vision")).logits(IDS))


def test_gemma_4_is_read_as_its_releases_describe_it(tiny, editable):
    folder = editable("gemma4-moe")
    edit_json(folder / "config.json", per_layer_config=None, global_head_dim=48, num_global_key_value_heads=1)
    np.testing.assert_array_equal(LLM(folder).logits(IDS), LLM(tiny("gemma4-moe")).logits(IDS))


def test_the_unused_projections_of_a_layer_that_shares_a_cache_are_passed_over(tiny, editable):
    tensors = load_file(path := editable("gemma4") / "model.safetensors")
    unused = {
        f"model.layers.5.self_attn.{n}.weight": tensors[f"model.layers.1.self_attn.{n}.weight"].clone()
        for n in ("k_proj", "v_proj", "k_norm")
    }
    save_file(tensors | unused, path)
    np.testing.assert_array_equal(LLM(path.parent).logits(IDS), LLM(tiny("gemma4")).logits(IDS))


def test_ollamas_gemma_3_gets_the_scaling_that_it_leaves_out(tiny_gguf, tmp_path):
    source = tiny_gguf("gemma3-vision")
    left_out = ("rope.scaling.type", "rope.scaling.factor", "rope.freq_base", "rope.freq_base_swa")
    keys = dict.fromkeys((*left_out, "attention.layer_norm_rms_epsilon"))
    keys |= {"rope.local.freq_base": 500.0, "context_length": 131_072, "mm.tokens_per_image": 256}
    keys = {f"gemma3.{key}": value for key, value in keys.items()}
    llm = LLM(rewrite(source, tmp_path / "ollama.gguf", keys=keys), ctx_size=512)
    np.testing.assert_array_equal(llm.logits(IDS), LLM(source).logits(IDS))


def test_windowed_layers_hold_only_their_window_and_sharing_layers_nothing(tiny):
    spec = ModelSpec.open(tiny("gemma4"), None)
    assert [layer.window for layer in spec.backbone.kv_layers] == [40, 0, 40, 0]
    assert set(page_bytes_by_window(spec, "f16")) == {0, 40}
    assert most_pages(40, 32_000) == most_pages(40, 1_000) < most_pages(0, 1_000)


@pytest.mark.parametrize("cache_ram", [0, 1024])
def test_a_text_of_32000_tokens_holds_only_the_window_in_the_windowed_layers(tiny, monkeypatch, cache_ram):
    llm = LLM(tiny("gemma4-unified", max_position_embeddings=32_768), cache_ram=cache_ram, spec_type="none")
    runner, held = llm._engine.model.backbone, []
    forward = runner.forward

    def watched(chunks):
        [chunk] = chunks
        held.append({table.pool.window: len(set(table.pages) - {NO_PAGE}) for table in chunk.cache.tables})
        return forward(chunks)

    monkeypatch.setattr(runner, "forward", watched)
    llm.generate(random_ids(32_000), max_tokens=20, ignore_eos=True)
    assert held[-1][0] * PAGE_TOKENS > 32_000
    assert held[-1][40] * PAGE_TOKENS <= 40 + 3 * PAGE_TOKENS
    assert max(pages[40] for pages in held) * PAGE_TOKENS <= 40 + LONGEST_PASS + 3 * PAGE_TOKENS


def test_the_embeddings_of_the_layers_take_no_memory(tiny):
    spec = ModelSpec.open(tiny("gemma4"), None)
    assert sum(tensor.nbytes for tensor in spec.tensors) - spec.weight_bytes == 4 * VOCAB_SIZE * 6 * 32


@pytest.mark.parametrize("device", DEVICES)
def test_a_file_that_changes_under_a_running_model_is_an_error(tiny_gguf, tmp_path, device):
    llm = LLM(shutil.copy(tiny_gguf("gemma4"), path := tmp_path / "model.gguf"), device=device)
    shutil.copy(tiny_gguf("gemma4", "f16"), path)
    with pytest.raises(ForerunError, match=r"model\.gguf has changed or moved"):
        llm.generate("Hi", max_tokens=1)


def test_a_model_with_a_relative_name_runs_after_a_change_of_directory(tiny_gguf, tmp_path, monkeypatch):
    monkeypatch.chdir(tiny_gguf("gemma4").parent)
    llm = LLM("model.gguf")
    monkeypatch.chdir(tmp_path)
    np.testing.assert_array_equal(llm.logits(IDS), LLM(tiny_gguf("gemma4")).logits(IDS))


@pytest.mark.parametrize("variant", ["gemma4", "gemma4-moe", "ministral3", "phi4"])
def test_a_trained_mtp_head_drafts_and_changes_no_token(tiny, tmp_path, variant):
    train(tiny(variant), head := tmp_path / "head.gguf", "mtp", 2)
    drafted = LLM(tiny(variant), spec_draft_model=head, spec_type="draft-mtp").generate(IDS, max_tokens=20)
    assert drafted.timings.draft_n > 0
    assert drafted.token_ids == LLM(tiny(variant), spec_type="none").generate(IDS, max_tokens=20).token_ids


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "silu"}, "hidden_activation"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 5}, "num_kv_shared_layers must be few enough"),
        ("gemma4", {"per_layer_config": {"5": {"head_dim": 48}}}, "per_layer_config"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_name(editable, variant, changes, message):
    edit_json((folder := editable(variant)) / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        LLM(folder)


def test_a_scale_that_gguf_cannot_say_is_not_converted(editable, tmp_path):
    edit_json((folder := editable("gemma3")) / "config.json", query_pre_attn_scalar=9)
    with pytest.raises(ModelError, match="query_pre_attn_scalar of its own, which GGUF cannot say"):
        convert(folder, tmp_path / "model.gguf")
