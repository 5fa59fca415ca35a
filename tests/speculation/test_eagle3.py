import numpy as np
import pytest

from forerun import LLM, ArgumentError, ModelError
from support.devices import TORCH_DEVICES
from support.drafting import FEW_TOKENS, record_draft_steps
from support.eagle3 import LAYOUTS, Head
from support.heads import edit_tensors
from support.tiny import edit_json, random_ids

HEADS = {
    "plain": Head(),
    "the target's matrices": Head(vocabulary=None, taps=(0, 3, 5)),
    "narrow": Head(width=48, options=("norm_before_residual", "norm_before_fc")),
}
FOLDERS_ONLY = {"more norms": Head(options=("fc_norm", "norm_output")), "default taps": Head(taps=())}


@pytest.mark.parametrize(
    ("name", "layout", "device"),
    [
        *((name, layout, "cpu") for name in HEADS for layout in LAYOUTS),
        *((name, "speculators", "cpu") for name in FOLDERS_ONLY),
        *(("narrow", "safeailab", device) for device in TORCH_DEVICES),
    ],
)
def test_every_draft_step_has_the_logits_of_the_reference(tiny, tmp_path, monkeypatch, name, layout, device):
    head, target, steps = (HEADS | FOLDERS_ONLY)[name], tiny(num_hidden_layers=5), record_draft_steps(monkeypatch)
    path = head.save(tmp_path / "head", layout)
    llm = LLM(target, spec_type="eagle3", spec_draft_model=path, kv_type="f32", device=device, batch_size=70)
    reply = llm.generate(random_ids(150), max_tokens=16, temperature=3, seed=1, **FEW_TOKENS)
    assert 0 < reply.timings.draft_n_accepted < reply.timings.draft_n
    reference = head.reference(target)
    for text, drafted in steps.items():
        draft, logits = zip(*drafted, strict=True)
        np.testing.assert_allclose(logits, reference(text, draft), atol=3e-4)
    alone = LLM(target, kv_type="f32", device=device).logits(text)
    np.testing.assert_allclose(llm.logits(text), alone, rtol=0, atol=0 if device == "cpu" else 1e-4)


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, dict, r"taps the layers \[1, 2, 9\].*from 0 to 2"),
        ({"target_hidden_size": 128}, dict, "states of width 128, not 64"),
        ({"vocab_size": 32000}, dict, "32,000 tokens against 416"),
        ({}, lambda tensors: tensors | {"d2t": tensors["d2t"] + 99}, "d2t leads outside"),
        ({"norm_before_fc": True}, dict, "lacks the tensor input_norm.weight"),
    ],
)
def test_a_head_for_another_model_is_refused(tiny, tmp_path, config, change, message):
    folder = edit_tensors(Head().save(tmp_path / "head", "safeailab"), change)
    edit_json(folder / "config.json", **config)
    with pytest.raises(ArgumentError, match=message):
        LLM(tiny(), spec_draft_model=folder)


def test_a_heads_tokenizer_is_compared_too(tiny, tiny_gguf, tmp_path):
    with pytest.raises(ArgumentError, match=r"tokenizers differ \(token"):
        LLM(tiny(), spec_draft_model=Head().save(tmp_path / "head", "gguf", tokenizer_from=tiny_gguf("qwen2")))


def test_a_heads_embedding_may_lack_the_padding_rows(tiny, tmp_path):
    llm = LLM(
        tiny(vocab_size=500), spec_type="eagle3", spec_draft_model=Head(width=48).save(tmp_path / "head", "safeailab")
    )
    assert llm.generate([499], max_tokens=9, logit_bias={450: 99}).timings.draft_n > 0


def test_a_head_is_no_model(tmp_path):
    with pytest.raises(ModelError, match="only a draft head"):
        LLM(Head().save(tmp_path / "head", "safeailab"))
