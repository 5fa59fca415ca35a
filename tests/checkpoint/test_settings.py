"""Each setting of a model is honoured, known to change nothing, or refused."""

import json

import numpy as np
import pytest
import transformers

from forerun import LLM, ModelError
from forerun.models.families import FAMILIES, check_config
from forerun.models.model_spec import ModelSpec
from forerun.models.settings import Settings
from support.gguf_files import rewrite
from support.tiny import edit_json, random_ids, reference_logits

IDS = random_ids(40)
# They are for training or generation, follow from other keys, or count only with a key that is refused.
INERT = {
    *("initializer_range", "embedding_initializer_range", "attention_dropout", "pretraining_tp", "use_cache"),
    *("output_router_logits", "router_aux_loss_coef", "qk_head_dim", "max_window_layers", "full_attn_idxs"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "num_nextn_predict_layers", "num_mtp_layers"),
    *("embd_pdrop", "resid_pdrop", "_sliding_window_pattern"),
    *("hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout", "type_vocab_size"),
}


def logits(model):
    return LLM(model, kv_type="f32").logits(IDS)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_key_of_transformers_is_read_or_known_to_change_nothing(family, monkeypatch):
    known = transformers.CONFIG_MAPPING
    name = next(name for name in (f"{family}_text", family, *FAMILIES[family].aliases) if name in known)
    config = known["ministral3" if family == "mistral3" else name]().to_dict()  # the text tower
    read, get = set(), Settings.get
    monkeypatch.setattr(Settings, "get", lambda self, key, default=None: read.add(key) or get(self, key, default))
    if family == "granitemoehybrid":  # this family has the models with no Mamba layers and no experts
        config = {key: value for key, value in config.items() if not key.startswith(("mamba_", "time_step_"))}
        config |= {"layer_types": ["attention"] * config["num_hidden_layers"], "num_local_experts": 0}
        read |= {"num_experts_per_tok"}
    if family == "granitehybrid":  # by default no layer attends, which is refused
        config["layer_types"] = ["mamba", "attention"] * (config["num_hidden_layers"] // 2)
        read |= {"mamba_conv_bias", "mamba_d_head", "mamba_chunk_size"}  # the tensors show two; one is for speed alone
    if family == "gemma4":
        config |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8}
        read |= {"vocab_size_per_layer_input"}  # the table's shape is checked
    if family == "glm_moe_dsa":  # transformers does not read it either
        read |= {"mlp_bias"}
    check_config(config | {"head_dim": 128}, "it")  # the default sizes of GLM give an odd one
    if config.get("use_sliding_window") is False or family == "qwen3_vl_moe":  # which has none, or refuses it
        read |= {"sliding_window"}
    if "kv_lora_rank" in config:  # latent attention has one KV head, as wide as other keys say
        read |= {"num_key_value_heads", "head_dim"}
    assert config.keys() - read - INERT - transformers.PretrainedConfig().to_dict().keys() == set()


def test_yarn_with_an_attn_factor_is_the_same_in_both_formats_and_in_transformers(editable, tiny_gguf, tmp_path):
    folder, factor = editable("qwen3-yarn"), 0.8278
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    edit_json(folder / "config.json", rope_parameters=rope | {"attn_factor": factor})
    keys = {"qwen3.rope.scaling.yarn_attn_factor": factor, "qwen3.rope.scaling.yarn_ext_factor": 1.0}
    for model in (folder, rewrite(tiny_gguf("qwen3-yarn"), tmp_path / "model.gguf", keys=keys)):
        np.testing.assert_allclose(logits(model), reference_logits(folder, IDS), atol=1e-3)


def test_rope_settings_may_be_given_for_the_kind_of_layer(editable, tiny):
    folder = editable("qwen3-yarn")
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    edit_json(folder / "config.json", rope_parameters={"full_attention": rope})
    np.testing.assert_array_equal(logits(folder), logits(tiny("qwen3-yarn")))


@pytest.mark.parametrize("normalised", [True, False])
def test_experts_are_read_as_ollama_writes_them(tiny, tiny_gguf, tmp_path, normalised):
    keys = {"qwen3moe.norm_top_k_prob": normalised, "qwen3moe.expert_feed_forward_length": None}
    model = rewrite(tiny_gguf("qwen3_moe"), tmp_path / "model.gguf", keys=keys)
    expected = reference_logits(tiny("qwen3_moe", norm_topk_prob=normalised), IDS)
    np.testing.assert_allclose(logits(model), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("key", "neutral", "other"),
    [
        ("attention.head_dim", 32, 16),
        ("attention.scale", 32**-0.5, 0.5),
        ("norm_top_k_prob", True, False),
        ("hidden_activation", "silu", "gelu"),
        ("embedding_length_out", 64, 8),
        ("logit_scale", 1.0, 0.5),
        ("swiglu_clamp_exp", [0.0, 0.0], [0.0, 7.0]),
        ("rope.scaling.yarn_ext_factor", -1.0, 0.5),
    ],
)
def test_a_gguf_key_is_refused_only_where_it_changes_something(tiny_gguf, tmp_path, key, neutral, other):
    def with_value(value):
        return rewrite(tiny_gguf("glm4_moe"), tmp_path / "model.gguf", keys={f"glm4moe.{key}": value})

    np.testing.assert_array_equal(logits(with_value(neutral)), logits(tiny_gguf("glm4_moe")))
    with pytest.raises(ModelError, match=key):
        LLM(with_value(other))


@pytest.mark.parametrize(
    "keys",
    [
        {"prism.hadamard.sign_values": [1, -1]},
        {"general.weights_rotated": True},
        {"tokenizer.ggml.normalizer.lowercase": True},
    ],
)
def test_keys_outside_the_architecture_can_refuse_a_file(tiny_gguf, tmp_path, keys):
    with pytest.raises(ModelError, match=next(iter(keys))):
        ModelSpec.open(rewrite(tiny_gguf(), tmp_path / "model.gguf", keys=keys), None)


def test_a_folder_of_rotated_weights_is_refused(editable):
    folder = editable()
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "transform_config": {}})
    assert ModelSpec.open(folder, None).tensors
    (folder / "hadamard_packing.json").write_text("{}")
    with pytest.raises(ModelError, match="rotated"):
        ModelSpec.open(folder, None)
