"""Files that Ollama's own converter writes from tiny folders."""

import shutil

import numpy as np
import peft
import pytest
import torch

from forerun import LLM, ForerunWarning
from forerun.models.model_spec import ModelSpec
from forerun.models.opening import open_checkpoint
from support.heads import add_head
from support.releases import as_released
from support.tiny import VOCAB_SIZE, edit_json, make_checkpoint, random_ids, reference_model
from support.tools import TOOLS
from support.vocabularies import AWKWARD_TEXTS

IDS = random_ids(90)  # past the windows
# The folders hold only values that F16 has, so the two differ in the order of float32 sums alone.
TOLERANCE = 1e-3
_ONE_GROUP = {"n_group": 1, "topk_group": 1}  # Ollama writes no groups of experts
_GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
# name: (variant, changes)
MODELS = {
    **{name: (name, {}) for name in ("llama", "llama3", "qwen2", "gemma3", "gemma4", "gemma4-moe")},
    **{name: (name, {}) for name in ("mistral3", "ministral3", "phi4", "lfm2", "lfm2_moe", "qwen3_next")},
    **{name: (name, {}) for name in ("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe")},
    "gemma3-vision": ("gemma3-vision", {"rope_parameters": _GEMMA_ROPE}),
    "gpt_oss": ("gpt_oss-odd", {"intermediate_size": 64, "layer_types": None}),
    "phi3": ("phi3-odd", {}),
    "deepseek_v3": ("deepseek_v3", _ONE_GROUP),
    "glm4_moe_lite": ("glm4_moe_lite", _ONE_GROUP),
}


@pytest.fixture
def create(ollama, tmp_path, monkeypatch):
    """create(variant, head_layers=0, **changes) stores the model m, and gives the folder that it was made from."""
    monkeypatch.setenv("OLLAMA_MODELS", str(ollama.store))

    def add(variant, head_layers=0, **changes):
        folder = make_checkpoint(tmp_path / variant, variant, **changes)
        if head_layers:
            add_head(folder, variant, head_layers)
            shutil.rmtree(folder / "block0")
        ollama.create("m", f"FROM {as_released(folder)}")
        return folder

    return add


def logits(model, **options):
    return LLM(model, kv_type="f32", ctx_size=128, spec_type="none", **options).logits(IDS)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_has_the_logits_and_tokens_of_its_folder(create, name):
    variant, changes = MODELS[name]
    folder = create(variant, **changes)
    np.testing.assert_allclose(logits("ollama:m"), logits(folder), atol=TOLERANCE)
    found, expected = (ModelSpec.open(model, None).tokenizer for model in ("ollama:m", folder))
    assert (found.add_bos, found.add_eos) == (expected.add_bos, expected.add_eos)
    assert found.end_ids >= expected.end_ids
    for text in [*AWKWARD_TEXTS, "a<|im_end|> b</s>c [PAD0]"]:
        assert found.encode(text) == expected.encode(text)
    assert [found.token_bytes(token) for token in range(VOCAB_SIZE)] == list(
        map(expected.token_bytes, range(VOCAB_SIZE))
    )


@pytest.mark.parametrize("variant", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
def test_an_mtp_head_is_that_of_its_folder(create, variant):
    folder = create(variant, head_layers=1)
    assert LLM("ollama:m", ctx_size=128).model.mtp_detection == "mtp."
    found, expected = (open_checkpoint(model).head.tensors for model in ("ollama:m", folder))
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_allclose(found[name].floats(), tensor.floats(), atol=1e-6, err_msg=name)


def create_adapted(ollama, base, folder, modules):
    """Stores the model `adapted`."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=modules, init_lora_weights=False)
    peft.get_peft_model(reference_model(base), config).half().save_pretrained(folder, save_embedding_layers=False)
    shutil.copy(folder / "adapter_model.safetensors", folder / "model.safetensors")  # the only name that it looks for
    ollama.create("adapted", f"FROM {base}\nADAPTER {folder}")


def test_an_adapter_acts_as_its_folder_does(create, ollama, tmp_path):
    base, adapter = create("llama3"), tmp_path / "adapter"
    create_adapted(ollama, base, adapter, ["v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"])
    expected = logits(base, lora=adapter)
    # The sum is rounded to F16, as the weights are: each by up to 1 part in 2,000.
    np.testing.assert_allclose(logits("ollama:adapted"), expected, atol=0.02)
    assert np.abs(logits(base) - expected).max() > 0.5


def test_an_adapter_that_ollama_shuffled_is_named(create, ollama, tmp_path):
    base, adapter = create("llama3"), tmp_path / "adapter"
    create_adapted(ollama, base, adapter, ["q_proj", "k_proj"])
    with pytest.warns(ForerunWarning, match="shuffled the query and key"):
        found = logits("ollama:adapted")
    assert np.abs(found - logits(base, lora=adapter)).max() > 0.5


@pytest.mark.parametrize(
    ("line", "call"),
    [
        ('TEMPLATE "<|im_start|><args-json-object>{{ .Prompt }}"', '{"name": "edit", "arguments": {"path": "a"}}'),
        ('TEMPLATE "<|start_header_id|>{{ .Tools }}{{ .Prompt }}"', '{"name": "edit", "parameters": {"path": "a"}}'),
        ('TEMPLATE "[SYSTEM_PROMPT][ARGS]{{ .Prompt }}"', '[TOOL_CALLS]edit[ARGS]{"path": "a"}'),
        ('TEMPLATE "[SYSTEM_PROMPT][CALL_ID][ARGS]{{ .Prompt }}"', "[TOOL_CALLS]edit[CALL_ID]"),
        ("RENDERER qwen3.5", "<function=edit>\n<parameter=path>\na\n"),
        ("RENDERER qwen3-coder", "<function=edit>\n<parameter=path>\na\n"),
        ("RENDERER lfm2", "<|tool_call_start|>[edit(path='a')]"),
        ("RENDERER glm-4.7", "<tool_call>edit<arg_key>path</arg_key>"),
        ("RENDERER gemma4", '<|tool_call>call:edit{path:<|"|>a<|"|>}'),
    ],
)
def test_a_model_with_no_jinja_template_is_shown_calls_in_its_familys_form(ollama, editable, monkeypatch, line, call):
    monkeypatch.setenv("OLLAMA_MODELS", str(ollama.store))
    folder = as_released(editable("llama3", max_position_embeddings=4096))
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    ollama.create("m", f"FROM {folder}\n{line}")
    made = {"id": "call_abc123def456", "type": "function", "function": {"name": "edit", "arguments": '{"path": "a"}'}}
    chat = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": [made]},
        {"role": "tool", "tool_call_id": made["id"], "content": "Done"},
    ]
    llm = LLM("ollama:m")
    ids = llm._runtime.builder.chat_prompt(chat, None, {"tools": TOOLS}).ids
    prompt = ModelSpec.open("ollama:m", None).tokenizer.core.decode(ids, skip_special_tokens=False)
    assert all(part in prompt for part in ("edit_all", call, "Done"))
