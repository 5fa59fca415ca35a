"""Tiny checkpoints in the real on-disk layouts, with values from transformers and GGUF files from llama.cpp."""

import json
from unittest import mock

import numpy as np
import pytest
import torch

from forerun import LLM
from forerun.backends.pytorch import weights
from forerun.engine.generation import Generation
from forerun.models.opening import open_checkpoint
from forerun.text.loading import load_tokenizer
from support.devices import DEVICES

FORMS = ["hf", "model-f32.gguf"]
# Family, model, and the head if it is in another file.
FILES = [
    *((family, form, None) for family in ("qwen3_5", "deepseek_v3", "glm4_moe") for form in FORMS),
    ("qwen3_5", "model-fused-bf16.gguf", None),
    ("qwen3_5", "model-f32.gguf", "mtp-head-bf16.gguf"),
    ("qwen3_5", "hf", "mtp-head-bf16.gguf"),
]


@pytest.fixture(
    scope="module",
    params=[(*files, device) for files in FILES for device in DEVICES],
    ids=lambda case: "-".join(filter(None, case)),
)
def golden(outside_data, request):
    family, model, head, device = request.param
    folder = outside_data(f"golden/{family}-tiny")
    expected = dict(np.load(folder / "expected.npz")) | json.loads((folder / "expected.json").read_text("utf-8"))
    with mock.patch.object(weights, "half_type", return_value=torch.float32):  # as the values were computed
        return LLM(folder / model, kv_type="f32", spec_draft_model=head and folder / head, device=device), expected


def test_the_backbone_and_the_first_draft_depth_match(golden):
    llm, expected = golden
    ids, model = expected["prompt_ids"] + expected["greedy_ids"], llm.model
    main = model.forward_hidden(ids, model.new_caches())
    step = model.forward_mtp(ids[1:], main.hidden[:-1], model.new_mtp_caches())
    ours = [*main, *step]
    for rows, name in zip(
        ours, ["hidden_pre_norm", "hidden_post_norm", "logits", "mtp_hidden", "mtp_logits"], strict=True
    ):
        np.testing.assert_allclose(rows, expected[name], atol=1e-3, err_msg=name)
    np.testing.assert_array_equal(main.logits, llm.logits(ids))


def test_deeper_drafts_match(golden):
    llm, expected = golden
    ids, model = expected["prompt_ids"] + expected["greedy_ids"], llm.model
    hidden, caches = model.forward_hidden(ids, model.new_caches()).hidden, model.new_mtp_caches()
    for pairs, by_depth in enumerate(expected["draft_logits"], len(expected["prompt_ids"])):
        tokens, states = ids[caches.pairs_fed() + 1 : pairs + 1], hidden[caches.pairs_fed() : pairs]
        for logits in by_depth:
            step = model.forward_mtp(tokens, states, caches)
            np.testing.assert_allclose(step.logits[-1], logits, atol=1e-3)
            tokens, states = [step.logits[-1].argmax()], step.recycle_hidden[-1:]
        caches.truncate_to(pairs)


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_tokens_and_accepted_counts_match(golden, monkeypatch, depth):
    llm, expected = golden
    rounds, commit = [], Generation.commit

    def record(request, fed, draft, *rest):
        made, accepted = len(request.pieces), request._accepted
        commit(request, fed, draft, *rest)
        if draft:
            assert draft == expected["drafts"][made - 1][: len(draft)]
            rounds.append(request._accepted - accepted)

    monkeypatch.setattr(Generation, "commit", record)
    reply = llm.chat(expected["messages"], max_tokens=33, temperature=0, spec_type="draft-mtp", spec_n_max=depth)
    assert reply.token_ids[:32] == expected["greedy_ids"]
    counts = expected["accepted_per_round"][str(depth)]
    assert rounds[: len(counts)] == counts
    assert reply.timings.draft_n_accepted == sum(rounds)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("family", ["glm4_moe", "deepseek_v3", "qwen3_5"])
def test_tokenizers_give_the_expected_ids(outside_data, family, form):
    folder = outside_data(f"golden/{family}-tiny")
    cases = json.loads((folder / "expected.json").read_text("utf-8"))["tokenizer_cases"]
    tokenizer = load_tokenizer(open_checkpoint(folder / form), 384)
    assert [tokenizer.encode(case["text"], add_special=False) for case in cases] == [case["ids"] for case in cases]
