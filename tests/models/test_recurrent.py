"""The families with convolutions or Mamba-2, through every way in which a state is cut, copied or taken back."""

import json

import numpy as np
import pytest
from safetensors.torch import load_file

from forerun import LLM, ModelError
from forerun.backends.devices import open_backend
from forerun.backends.ops import UNDO_TOKENS, Recurrence, Segment
from forerun.models.model_spec import ModelSpec
from support.devices import DEVICES
from support.gguf_files import rewrite
from support.tiny import edit_json, random_ids

IDS = random_ids(150)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", ["lfm2-odd", "granite-h-moe", "granite-h-odd"])
def test_any_unsettled_tokens_are_taken_back_without_another_pass(tiny, variant, device):
    """Two sequences share each pass, and each follows its true tokens with wrong ones."""
    program = open_backend(device, 2).load(ModelSpec.open(tiny(variant), None).backbone, "f32", [8], states=2)
    pages, dice = ([0, 1, 2, 3], [4, 5, 6, 7]), np.random.default_rng(0)
    expected = program.run([Segment(IDS, 0, [(0, pages[0])], {"logits": len(IDS)}, Recurrence(0, 0, len(IDS)))])
    positions, settled = [0, 0], [0, 0]
    while max(positions) < len(IDS):
        segments, rows = [], []
        for slot, position in enumerate(positions):
            true = IDS[position : position + dice.choice([1, 1, 2, 5, 16, 35])]
            wrong = [7] * dice.choice([0, 0, 3, UNDO_TOKENS])
            end = position + len(true)
            settles = int(dice.integers(max(settled[slot], end + len(wrong) - UNDO_TOKENS), end + 1))
            state = Recurrence(slot, settled[slot], settles)
            wanted = {"logits": len(true + wrong)}
            segments.append(Segment(true + wrong, position, [(position, pages[slot])], wanted, state))
            rows += [*range(position, end), *[-1] * len(wrong)]
            positions[slot], settled[slot] = end, settles
        logits, rows = program.run(segments)["logits"], np.array(rows)
        tolerance = 0 if device == "cpu" else 2e-4
        np.testing.assert_allclose(logits[rows >= 0], expected["logits"][rows[rows >= 0]], rtol=0, atol=tolerance)


def test_lfm2_is_read_as_its_first_releases_describe_it(tiny, editable):
    folder = editable("lfm2")
    config = json.loads((folder / "config.json").read_text())
    older = {"full_attn_idxs": [1], "block_ff_dim": config["intermediate_size"], "tie_embedding": True}
    dropped = dict.fromkeys(("layer_types", "intermediate_size", "tie_word_embeddings", "rope_parameters"))
    edit_json(folder / "config.json", **older, **dropped)
    np.testing.assert_array_equal(LLM(folder).logits(IDS), LLM(tiny("lfm2")).logits(IDS))


def test_the_first_qwen3_next_files_have_one_fused_projection(tiny, tiny_gguf, tmp_path):
    stored = load_file(tiny("qwen3_next") / "model.safetensors")

    def fuse(tensors):
        for layer in (0, 2):
            del tensors[f"blk.{layer}.attn_qkv.weight"], tensors[f"blk.{layer}.attn_gate.weight"]
            tensors[f"blk.{layer}.ssm_in.weight"] = stored[
                f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"
            ].numpy()

    older = rewrite(tiny_gguf("qwen3_next"), tmp_path / "older.gguf", edit=fuse)
    np.testing.assert_array_equal(LLM(older).logits(IDS), LLM(tiny("qwen3_next")).logits(IDS))


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("lfm2", {"layer_types": ["conv", "sliding_attention", "conv"]}, "sliding_attention"),
        ("lfm2", {"conv_L_cache": 17}, "conv_L_cache must be at most 16"),
        ("lfm2_moe", {"use_expert_bias": False}, "use_expert_bias"),
        ("granite-h", {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ("granite-h", {"mamba_n_groups": 3}, "mamba_n_groups must be a divisor"),
        ("granite-h", {"mamba_n_heads": 5}, "mamba_n_heads must be a divisor"),
        ("granite-h", {"layer_types": None}, "Mamba in every layer"),
        ("qwen3_next", {"norm_topk_prob": False}, "norm_topk_prob"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_name(editable, variant, changes, message):
    edit_json((folder := editable(variant)) / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        LLM(folder)
