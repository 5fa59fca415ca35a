"""FP8 folders against the same weights as PyTorch expands them."""

import shutil

import numpy as np
import pytest
import torch

from forerun import LLM, ModelError, _native
from forerun.jobs.convert import convert
from forerun.jobs.describe import describe
from forerun.options.params import ModelParams
from support.heads import edit_tensors
from support.tiny import edit_json, random_ids, reference_logits

IDS = random_ids(70)
BLOCKWISE = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}


def quantised(folder, block, scale_dtype=torch.float32, suffix="_scale_inv"):
    """Rewrites the folder, and gives a copy that holds the rounded weights as floats."""
    expanded, rounded = shutil.copytree(folder, folder.with_name("expanded")), {}

    def quantise(tensors):
        for name in [name for name in tensors if "proj" in name and tensors[name].ndim > 1 and "visual" not in name]:
            weight = tensors[name]
            scales = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / 440
            scales = scales.to(scale_dtype)
            rows, columns = (torch.arange(size) // step for size, step in zip(weight.shape[-2:], block, strict=True))
            spread = scales.float()[..., rows, :][..., columns]
            tensors |= {name: (weight / spread).to(torch.float8_e4m3fn), name + suffix: scales}
            rounded[name] = tensors[name].float() * spread

    edit_tensors(folder, quantise)
    per_row = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    config = BLOCKWISE | {"weight_block_size": list(block)} if suffix == "_scale_inv" else per_row
    edit_json(folder / "config.json", quantization_config=config)
    return edit_tensors(expanded, lambda tensors: tensors | rounded)


@pytest.mark.parametrize(
    ("variant", "block", "options"),
    [
        ("deepseek_v3", (128, 128), {}),
        ("deepseek_v3", (24, 32), {"scale_dtype": torch.bfloat16}),
        ("qwen3_5_moe", (32, 64), {}),
        ("qwen3_5", (16, 16), {}),
        ("glm4_moe", (1, 4096), {"suffix": "_scale"}),
    ],
)
def test_logits_are_those_of_the_expanded_weights(editable, variant, block, options):
    expanded = quantised(folder := editable(variant, head_layers=1), block, **options)
    models = [LLM(path, kv_type="f32").model for path in (folder, expanded)]
    main = models[0].forward_hidden(IDS, models[0].new_caches())
    np.testing.assert_allclose(main.logits, reference_logits(expanded, IDS), atol=3e-4)
    np.testing.assert_array_equal(
        *(m.forward_mtp(IDS[1:], main.hidden[:-1], m.new_mtp_caches()).logits for m in models)
    )


@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_every_byte_has_its_value(editable, monkeypatch, isa):
    monkeypatch.setenv("FORERUN_ISA", isa)
    folder, name = editable(), "model.embed_tokens.weight"
    expanded = shutil.copytree(folder, folder.with_name("expanded"))
    values = torch.tensor([byte for byte in range(256) if byte & 0x7F != 0x7F] * 105, dtype=torch.uint8)
    table = values[: 416 * 64].reshape(416, 64).view(torch.float8_e4m3fn)
    edit_tensors(folder, lambda tensors: tensors | {name: table, name + "_scale": torch.tensor(-0.01)})
    edit_tensors(expanded, lambda tensors: tensors | {name: table.float() * torch.tensor(-0.01)})
    np.testing.assert_array_equal(LLM(folder).logits(IDS), LLM(expanded).logits(IDS))


def test_weights_stay_near_8_bits_and_can_be_quantised_or_converted(editable, tmp_path):
    expanded = quantised(folder := editable("deepseek_v3"), (128, 128))
    assert "FP8" in describe(folder, ModelParams())["tensor_types"]
    np.testing.assert_array_equal(LLM(folder, quant="q4_0").logits(IDS), LLM(expanded, quant="q4_0").logits(IDS))
    convert(folder, tmp_path / "model.gguf")
    expected = LLM(folder).logits(IDS)
    assert np.median(np.abs(LLM(tmp_path / "model.gguf").logits(IDS) - expected)) < 0.1 * expected.std()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, name: tensors.pop(name + "_scale_inv"), "_scale_inv is missing"),
        (lambda tensors, name: tensors.update({name + "_scale_inv": torch.ones(3, 3)}), "does not cover"),
        (lambda tensors, name: tensors[name].view(torch.uint8).fill_(0x7F), "holds NaN"),
    ],
)
def test_damage_is_named(editable, change, message):
    quantised(folder := editable(), (32, 32))
    edit_tensors(folder, lambda tensors: change(tensors, "model.layers.0.mlp.up_proj.weight"))
    with pytest.raises(ModelError, match=message):
        LLM(folder)
