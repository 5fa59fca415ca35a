"""The tensors decide whether there is a head, and a model runs whatever is wrong with it."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from forerun import LLM, ArgumentError, ForerunWarning, ModelError
from support.gguf_files import rewrite
from support.heads import edit_tensors
from support.tiny import edit_json, random_ids

IDS = random_ids(40)
pytestmark = pytest.mark.filterwarnings("error::forerun.ForerunWarning")


def logits(path, **options):
    """The backbone's, and the head's or why there is none."""
    model = LLM(path, kv_type="f32", **options).model
    main = model.forward_hidden(IDS, model.new_caches())
    if not model.has_mtp:
        return main.logits, model.mtp_detection
    return main.logits, model.forward_mtp(IDS[1:], main.hidden[:-1], model.new_mtp_caches()).logits


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def renamed(pattern, replacement):
    return lambda tensors: {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}


def without(pattern):
    def drop(tensors):
        for name in [name for name in tensors if re.search(pattern, name)]:
            del tensors[name]

    return drop


def as_mlx(tensors, raw="$^"):
    """Converts as mlx-lm does, but keeps the head, and leaves raw the norms that match."""
    converted = {}
    for name, tensor in tensors.items():
        is_gain = tensor.ndim == 1 and "norm" in name and "linear_attn" not in name and not re.search(raw, name)
        converted["language_model." + name] = (
            tensor.movedim(2, 1).contiguous() if "conv1d" in name else tensor + is_gain
        )
    return converted


@pytest.mark.parametrize(
    ("variant", "change", "prefix"),
    [
        ("qwen3_5", None, "mtp."),
        ("qwen3_5", as_mlx, "language_model.mtp."),
        ("qwen3_5", renamed(r"^model\.", "model.language_model."), "mtp."),
        ("qwen3_5", lambda t: t | {"mtp.embed_tokens.weight": t["model.embed_tokens.weight"].clone()}, "mtp."),
        ("glm4_moe", None, "model.layers.2."),
        ("glm4v_moe", None, "model.language_model.layers.2."),
    ],
)
def test_each_known_prefix_gives_the_same_head(tiny, editable, variant, change, prefix):
    folder = edit_tensors(editable(variant, head_layers=1), change or dict)
    assert LLM(folder).model.mtp_detection == prefix
    assert_same(logits(folder), logits(tiny(variant, 1)))


@pytest.mark.parametrize(
    ("variant", "change", "reason"),
    [
        ("qwen3_5", renamed("^mtp", "language_model.model.mtp"), "unknown prefix 'language_model.model.mtp.'"),
        ("qwen3_5", renamed("^mtp.fc", "language_model.mtp.fc"), "mixed among the prefixes"),
        ("qwen3_5", without("^mtp.norm"), "lacks the tensor mtp.norm.weight"),
        ("qwen3_5", without("^mtp.layers"), "lacks the tensor mtp.layers.0"),
        ("qwen3_5", renamed("^mtp.layers.0", "mtp.layers.1"), "lacks the tensor mtp.layers.0"),
        ("qwen3_5", lambda t: t | {"mtp.extra.weight": t["mtp.fc.weight"].clone()}, "account for: mtp.extra.weight"),
        ("qwen3_5", lambda t: t | {"mtp.fc.weight": t["mtp.fc.weight"][:9].clone()}, r"mtp.fc.weight is \[9, 128\]"),
        ("qwen3_5", lambda t: as_mlx(t, raw="^mtp"), "is raw"),
        ("qwen3_5", lambda t: as_mlx(t, raw="^mtp.*q_norm"), "q_norm.weight is raw"),
        ("qwen3_5", lambda t: t | {"mtp.fc.weight": t["mtp.fc.weight"].to(torch.uint8)}, "mtp.fc.weight as I8"),
        ("qwen3_5", renamed("^mtp", "mtp_head"), "unknown prefix 'mtp_head.'"),
        ("deepseek_v3", without("eh_proj"), "lacks the tensor model.layers.2.eh_proj"),
        ("deepseek_v3", renamed("model.layers.2.enorm", "mtp.enorm"), "mixed among the prefixes"),
    ],
)
def test_an_unusable_head_is_left_out_with_a_warning(tiny, editable, variant, change, reason):
    folder = edit_tensors(editable(variant, head_layers=1), change)
    with pytest.warns(ForerunWarning, match=reason):
        main, finding = logits(folder)
    assert re.search(reason, finding)
    np.testing.assert_allclose(main, logits(tiny(variant))[0], atol=1e-4)
    with pytest.warns(ForerunWarning), pytest.raises(ValueError, match=reason):
        LLM(folder, use_mtp=True)
    assert not LLM(folder, use_mtp=False).model.has_mtp


def test_a_converted_head_with_small_gains_is_not_taken_for_raw(editable):
    def shrink(tensors):
        tensors["mtp.pre_fc_norm_embedding.weight"].fill_(-0.73)
        return as_mlx(tensors)

    assert LLM(edit_tensors(editable("qwen3_5", head_layers=1), shrink)).model.has_mtp


def test_a_config_neither_hides_a_head_nor_invents_one(tiny, editable):
    edit_json((hidden := editable("deepseek_v3", head_layers=1)) / "config.json", num_nextn_predict_layers=0)
    assert_same(logits(hidden), logits(tiny("deepseek_v3", 1)))
    edit_json((stripped := editable("qwen3_5")) / "config.json", mtp_num_hidden_layers=1)
    assert "declares an MTP head" in logits(stripped)[1]


@pytest.mark.parametrize("blocks", [3, 4])
def test_a_gguf_head_that_is_not_declared_is_found(tiny_gguf, tmp_path, blocks):
    source, keys = (
        tiny_gguf("qwen3_5", head_layers=1),
        {"qwen35.nextn_predict_layers": None, "qwen35.block_count": blocks},
    )
    assert_same(logits(rewrite(source, tmp_path / "a.gguf", keys=keys)), logits(source))


def test_a_gguf_head_that_was_stripped_can_come_from_its_own_file(tiny_gguf, tmp_path):
    source = tiny_gguf("qwen3_5", head_layers=1)
    backbone = rewrite(source, tmp_path / "model.gguf", edit=without(r"blk\.3\."))
    head = rewrite(source, tmp_path / "mtp-model.gguf", edit=without(r"blk\.[012]\."))
    assert "declares an MTP head" in logits(backbone, spec_draft_model="none")[1]
    assert_same(logits(backbone), logits(source))
    assert_same(logits(backbone, spec_draft_model=head), logits(source))
    assert_same(logits(backbone, use_mtp=True), logits(source))
    assert_same(logits(backbone, spec_draft_model=source, use_mtp=True), logits(source))
    with pytest.raises(ModelError, match="only a draft head"):
        LLM(head)
    with pytest.raises(ArgumentError, match=r"is no MTP head for.*qwen35, not qwen3\."):
        LLM(tiny_gguf("qwen3"), spec_draft_model=head)
    with pytest.raises(ArgumentError, match="is an MTP head"):
        LLM(backbone, spec_draft_model=head, spec_type="draft-simple")


def test_a_declared_head_never_takes_a_layer_of_the_backbone(tiny_gguf, editable, tmp_path):
    source = tiny_gguf("glm4_moe")
    declared = rewrite(source, tmp_path / "a.gguf", keys={"glm4moe.nextn_predict_layers": 1})
    np.testing.assert_array_equal(logits(declared)[0], logits(source)[0])
    edit_json((folder := editable("glm4_moe")) / "config.json", num_hidden_layers=1, num_nextn_predict_layers=1)
    with pytest.raises(ModelError, match=r"does not account for: model.layers.1"):
        LLM(folder)


def test_later_gguf_blocks_may_leave_their_own_parts_to_the_first(tiny_gguf, tmp_path):
    source = tiny_gguf("qwen3_5", head_layers=2)
    models = [
        LLM(path).model for path in (source, rewrite(source, tmp_path / "a.gguf", edit=without(r"blk\.4\.nextn")))
    ]
    np.testing.assert_array_equal(*(m.forward_mtp([1], np.ones((1, 64)), m.new_mtp_caches(), 1).logits for m in models))


def test_a_gguf_head_without_an_output_norm_takes_the_backbones(tiny_gguf, tmp_path):
    source, name = tiny_gguf("glm4_moe", head_layers=1), "blk.2.nextn.shared_head_norm.weight"
    copied = rewrite(source, tmp_path / "a.gguf", edit=lambda t: t.update({name: t["output_norm.weight"]}))
    assert_same(logits(rewrite(source, tmp_path / "b.gguf", edit=without(name))), logits(copied))


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("place", ["folder", "lone file", "mtp_file", "usual name", "index"])
def test_a_safetensors_head_can_be_apart_from_its_model(tiny, editable, tmp_path, place, converted):
    folder, apart = editable("qwen3_5", head_layers=1), tmp_path / "head"
    tensors = load_file(edit_tensors(folder, as_mlx if converted else dict) / "model.safetensors")
    edit_tensors(folder, without("mtp"))
    head = {name.partition("mtp.")[2]: tensor for name, tensor in tensors.items() if "mtp." in name}
    apart.mkdir()
    if place == "folder":
        save_file(head, apart / "model.safetensors")
        text_config = json.loads((folder / "config.json").read_text())
        edit_json(apart / "config.json", model_type="qwen3_5_mtp", text_config=text_config)
    elif place == "lone file":
        save_file(renamed("^", "mtp.")(head), apart := apart / "mtp.safetensors")
    elif place == "usual name":
        save_file(head, folder / "mtp.safetensors")
    elif place == "index":
        save_file(renamed("^", "mtp.")(head), folder / "extra.safetensors")
        edit_json(
            folder / "model.safetensors.index.json", weight_map={"a": "model.safetensors", "b": "extra.safetensors"}
        )
    else:
        edit_json(folder / "config.json", mtp_file="extra.safetensors")
        with pytest.warns(ForerunWarning, match=r"extra.safetensors, which its config names as mtp_file, is missing"):
            LLM(folder)
        save_file(head, folder / "extra.safetensors")
    assert_same(
        logits(folder, spec_draft_model=apart if place in ("folder", "lone file") else None), logits(tiny("qwen3_5", 1))
    )
