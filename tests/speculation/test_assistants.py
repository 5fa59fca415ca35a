import numpy as np
import pytest

from forerun import LLM, ArgumentError
from support.assistants import Assistant
from support.devices import TORCH_DEVICES
from support.drafting import record_draft_steps
from support.tiny import random_ids


@pytest.mark.parametrize(
    ("variant", "clusters", "file", "device"),
    [
        *(("gemma4", clusters, file, "cpu") for clusters in (0, 52) for file in ("head", "head.gguf")),
        ("gemma4-moe", 13, "head", "cpu"),
        *(("gemma4", 13, "head", device) for device in TORCH_DEVICES),
    ],
)
def test_every_step_has_the_logits_of_transformers(tiny, tmp_path, monkeypatch, variant, clusters, file, device):
    target, steps = tiny(variant), record_draft_steps(monkeypatch)
    head = Assistant.of(target, clusters, kept=32 if file.endswith(".gguf") else 3)  # GGUF has no key for it
    path = head.save(tmp_path / file)
    llm = LLM(target, spec_type="draft-mtp", spec_draft_model=path, kv_type="f32", device=device, batch_size=70)
    assert llm.generate(random_ids(150), max_tokens=12, temperature=3, seed=1).timings.draft_n > 9
    reference = head.reference(target)
    for text, drafted in steps.items():
        draft, logits = zip(*drafted, strict=True)
        np.testing.assert_allclose(logits, reference(text, draft), atol=5e-4)


def test_it_takes_one_state_from_a_prompt(tiny, tmp_path, monkeypatch):
    llm = LLM(tiny("gemma4"), spec_draft_model=Assistant.of(tiny("gemma4")).save(tmp_path / "head"), batch_size=64)
    runner, wanted = llm._engine.model.backbone, []
    forward = runner.forward
    monkeypatch.setattr(runner, "forward", lambda chunks: wanted.append(chunks[0].wanted["hidden"]) or forward(chunks))
    llm.generate(random_ids(150), max_tokens=1)
    assert wanted == [0, 0, 1]


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("llama", {}, "it is for Gemma 4, not llama"),
        ("gemma4", {"hidden_size": 96}, "states of width 64, not 96"),
        ("gemma4", {"global_head_dim": 32}, "4 heads of 48 do not fit 2 of 32"),
    ],
)
def test_one_for_another_model_is_refused(tiny, tmp_path, variant, changes, message):
    with pytest.raises(ArgumentError, match=f"is no assistant for .*{message}"):
        LLM(tiny(variant, **changes), spec_draft_model=Assistant.of(tiny("gemma4")).save(tmp_path / "head"))
