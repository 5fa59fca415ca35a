import json

import numpy as np
import pytest
import torch

from forerun import LLM, ModelError
from forerun.jobs.convert import convert
from forerun.models.model_spec import ModelSpec
from support.devices import DEVICES
from support.gguf_files import rewrite
from support.heads import edit_tensors
from support.tiny import edit_json, outcome, random_ids, reference_logits

IDS = random_ids(700)


@pytest.mark.parametrize("device", DEVICES)
def test_more_keys_than_a_chunk_are_chosen_for_more_heads_than_a_bundle(tiny, device):
    sizes = {"num_attention_heads": 50, "num_key_value_heads": 50, "index_n_heads": 50, "index_topk": 300}
    folder = tiny("glm_moe_dsa", **sizes, num_hidden_layers=2, index_topk_pattern="FS")
    logits = LLM(folder, kv_type="f32", device=device).logits(IDS)
    np.testing.assert_allclose(logits, reference_logits(folder, IDS), atol=3e-4)


def test_the_indexer_matters_only_past_its_count(tiny, editable):
    edit_json((folder := editable("glm_moe_dsa")) / "config.json", index_topk=200)
    sparse, dense = (LLM(model).logits(IDS[:200]) for model in (tiny("glm_moe_dsa"), folder))
    np.testing.assert_array_equal(sparse[:90], dense[:90])
    assert np.abs(sparse[90:] - dense[90:]).max(axis=1).min() > 1e-3


def test_among_equal_scores_the_earliest_keys_are_chosen(editable):
    def level(tensors):
        for name in (name for name in tensors if "weights_proj" in name):
            tensors[name].zero_()

    llm = LLM(edit_tensors(editable("glm_moe_dsa"), level))
    last = llm.logits(IDS[:200])[-1]
    np.testing.assert_array_equal(llm.logits([*IDS[:90], *IDS[300:409], IDS[199]])[-1], last)
    assert np.abs(llm.logits([*IDS[:89], *IDS[300:410], IDS[199]])[-1] - last).max() > 1e-3


def test_a_budget_is_lowered_to_what_the_indexer_chooses(tiny):
    budget = LLM(tiny("glm_moe_dsa"), kv_budget=500)._runtime.kv_budget
    assert budget.capacity == 90


def test_a_file_with_no_indexer_types_is_known_by_its_context(tiny_gguf, tmp_path):
    source = tiny_gguf("glm_moe_dsa", num_hidden_layers=7, index_topk_pattern="FFFFFFF")
    for context, pattern in ((202752, "FFFFFFF"), (1 << 20, "FFFSSSF")):
        keys = {"glm-dsa.attention.indexer.types": None, "glm-dsa.context_length": context}
        network = ModelSpec.open(rewrite(source, tmp_path / f"{context}.gguf", keys=keys), None).network
        assert [layer.indexer is not None for layer in network.layers] == [kind == "F" for kind in pattern]


def test_longcat_drafts_with_the_head_under_its_own_names(tiny, editable):
    layer = "model.layers.0."

    def add_head(tensors):
        for name in [name for name in tensors if name.startswith(layer) and ".0." in name.removeprefix(layer)]:
            own = name.removeprefix(layer).replace(".0.", ".").replace("mlps.", "transformer_layer.mlp.")
            if not own.startswith("mlp."):
                tensors[f"model.mtp.layers.0.{own}"] = tensors[name].clone()
        norms = ("layers.0.enorm.m", "layers.0.hnorm.m", "norm")
        tensors |= {f"model.mtp.{name}.weight": torch.ones(64) for name in norms}
        tensors["model.mtp.layers.0.eh_proj.weight"] = torch.eye(64, 128)
        tensors["model.mtp.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()

    llm = LLM(edit_tensors(editable("longcat-odd"), add_head))
    assert llm.model.mtp_detection == "model.mtp."
    options = {"max_tokens": 30, "ignore_eos": True}
    drafted = llm.generate(IDS[:20], spec_type="draft-mtp", spec_n_max=1, **options)
    assert drafted.timings.draft_n > 0
    assert outcome(drafted) == outcome(LLM(tiny("longcat-odd")).generate(IDS[:20], **options))


def test_longcat_counts_its_layers_as_released(tiny, editable):
    path = editable("longcat-odd") / "config.json"
    assert json.loads(path.read_text())["num_layers"] == 2
    edit_json(path, num_hidden_layers=4)
    np.testing.assert_array_equal(LLM(path.parent).logits(IDS[:9]), LLM(tiny("longcat-odd")).logits(IDS[:9]))


def test_longcat_has_no_gguf(tiny, tmp_path):
    with pytest.raises(ModelError, match="GGUF cannot say"):
        convert(tiny("longcat-odd"), tmp_path / "model.gguf")
