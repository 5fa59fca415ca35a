import numpy as np
import pytest
import torch
import transformers

from forerun import LLM, ArgumentError, ModelError
from forerun.speculation.model_drafter import Round
from support.block_heads import MASK, BlockHead
from support.devices import TORCH_DEVICES
from support.drafting import FEW_TOKENS, record_draft_steps
from support.heads import edit_tensors
from support.tiny import VOCAB_SIZE, edit_json, random_ids

HEADS = {
    "dflash": BlockHead(),
    "windowed": BlockHead(window=37, extras=("sinks", "embedding")),
    "causal": BlockHead(window=37, causal=True),
    "dspark": BlockHead("dspark"),
    "speculators": BlockHead(
        "dspark", from_anchor=False, vocabulary=tuple(range(0, VOCAB_SIZE, 2)), extras=("no confidence",)
    ),
    "dflash2": BlockHead("dflash2"),
}


def check_steps(llm, steps, reference):
    reply = llm.generate(random_ids(150), max_tokens=14, temperature=3, seed=1, **FEW_TOKENS)
    assert reply.timings.draft_n > 9
    for text, drafted in steps.items():
        draft, logits = zip(*drafted, strict=True)
        np.testing.assert_allclose(logits, [row for row, _ in reference(text, draft)], atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "file", "device", "variant"),
    [
        *((name, file, "cpu", "qwen3") for name in HEADS for file in ("head", "head.gguf")),
        *((name, "head", device, "qwen3") for name in ("windowed", "dspark", "dflash2") for device in TORCH_DEVICES),
        *(("dspark", "head", "cpu", variant) for variant in ("qwen3_5", "gemma4", "gpt_oss")),
    ],
)
def test_every_row_has_the_logits_of_the_reference(tiny, tmp_path, monkeypatch, name, file, device, variant):
    head, target, steps = HEADS[name], tiny(variant), record_draft_steps(monkeypatch)
    options = {"kv_type": "f32", "device": device, "batch_size": 70}
    llm = LLM(target, spec_type=f"draft-{head.kind}", spec_draft_model=head.save(tmp_path / file), **options)
    check_steps(llm, steps, head.reference(target))
    text = random_ids(40)
    np.testing.assert_allclose(
        llm.logits(text), LLM(target, **options).logits(text), rtol=0, atol=0 if device == "cpu" else 1e-4
    )


def test_a_head_that_transformers_saved_has_its_logits(tiny, tmp_path, monkeypatch):
    head, steps = BlockHead(), record_draft_steps(monkeypatch)
    sizes = {key: value for key, value in head.sizes.items() if key not in ("model_type", "vocab_size")}
    config = transformers.MuseGlimmerAssistantConfig(**sizes, mask_token_id=MASK, target_layer_ids=[0, 1])
    theirs = transformers.MuseGlimmerAssistantModel(config).eval()
    names = {"fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight"}
    theirs.load_state_dict({names.get(name, name): weight for name, weight in head.weights.items()})
    theirs.save_pretrained(tmp_path)

    def final_states(block, taps):
        everything = torch.zeros(1, 1, len(block), len(taps) + len(block))
        return theirs(block[None], taps[None], {"sliding_attention": everything}, use_cache=False)[0][0]

    llm = LLM(tiny("qwen3"), spec_type="dflash", spec_draft_model=tmp_path, kv_type="f32")
    check_steps(llm, steps, head.reference(tiny("qwen3"), final_states))


def test_p_min_cuts_a_draft_by_the_heads_own_confidence(tiny, tmp_path, monkeypatch):
    head, seen, draw = HEADS["dspark"], [], Round.draw

    def record(each, logits):
        seen.append((each.request.tokens[:], each.draft, each.block, each.confidence, token := draw(each, logits)))
        return token

    monkeypatch.setattr(Round, "draw", record)
    llm = LLM(tiny(), spec_type="dflash", spec_draft_model=head.save(tmp_path / "head"), kv_type="f32", spec_p_min=0.6)
    llm.generate(random_ids(30), max_tokens=20)
    reference = head.reference(tiny())
    for text, draft, block, confidence, token in seen:
        expected = reference(text.tolist(), [*draft, *[0] * (block - len(draft))])[len(draft)][1]
        assert confidence == pytest.approx(expected, abs=1e-4)
        assert (token is None) == (confidence < 0.6)
    assert {token is None for *_, token in seen} == {False, True}


@pytest.mark.parametrize("kind", ["dflash", "dspark"])
def test_a_draft_takes_one_pass_and_ends_with_the_trained_block(tiny, tmp_path, monkeypatch, kind):
    llm = LLM(tiny(), spec_type=kind, spec_draft_model=HEADS[kind].save(tmp_path / "head"), spec_n_max=12)
    runner, passes = llm._runtime.drafters.named[f"draft-{kind}"]._runners[0], []
    forward = runner.forward
    monkeypatch.setattr(runner, "forward", lambda chunks: passes.extend(chunks) or forward(chunks))
    timings = llm.generate(random_ids(9), max_tokens=40).timings
    assert max(len(chunk.tokens) for chunk in passes) == 6
    assert sum(len(chunk.tokens) - HEADS[kind].idle_rows for chunk in passes) == timings.draft_n


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        ({"target_layer_ids": [0, 7]}, dict, r"layers \[1, 8\], and the model has 2"),
        ({"hidden_size": 128}, dict, "states of width 128, not 64"),
        ({"mask_token_id": 9999}, dict, "mask token is outside"),
        ({"mask_token_id": None}, dict, "mask_token_id must be"),
        ({"markov_head_type": "rnn"}, dict, "markov_head_type = 'rnn'"),
        ({}, lambda tensors: tensors | {"markov_head.joint_proj.weight": torch.ones(2, 2)}, "joint_proj"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(tiny, tmp_path, config, change, message):
    folder = edit_tensors(HEADS["dspark"].save(tmp_path / "head"), change)
    edit_json(folder / "config.json", **config)
    with pytest.raises(ArgumentError, match=f"is no DSpark head for .*{message}"):
        LLM(tiny(), spec_draft_model=folder)


def test_a_type_needs_its_own_kind_of_head(tiny, tmp_path):
    head = HEADS["dflash"].save(tmp_path / "head")
    with pytest.raises(ArgumentError, match="a DFlash head, which only spec_type draft-dflash or auto"):
        LLM(tiny(), spec_type="draft-dspark", spec_draft_model=head)
    with pytest.raises(ArgumentError, match="needs a DFlash2 head"):
        LLM(tiny(), spec_type="draft-dflash2")
    with pytest.raises(ModelError, match="only a draft head"):
        LLM(head)
