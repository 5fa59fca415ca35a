"""Folders that mlx-lm wrote, against MLX's own arithmetic."""

import json
import math

import numpy as np
import pytest

from forerun import LLM, ModelError, _native
from forerun.backends.cpu import CpuBackend
from forerun.backends.graph import Linear, concat, embed
from forerun.backends.ops import Segment
from forerun.jobs.convert import convert
from forerun.jobs.describe import describe
from forerun.models.opening import open_checkpoint
from forerun.options.params import ModelParams
from support.networks import network_of, rounded_to_int8
from support.tiny import edit_json, random_ids

mx = pytest.importorskip("mlx.core")
mlx_lm = pytest.importorskip("mlx_lm")

IDS = random_ids(70)


def quantised_matrix(folder, bits, group, name="table", settings=None):
    """Saves one, and gives what MLX expands it to."""
    weights = mx.array(np.random.default_rng(bits).normal(size=(83, 384)), mx.bfloat16)
    codes, scales, biases = mx.quantize(weights, group, bits)
    mx.save_safetensors(
        str(folder / "model.safetensors"), {f"{name}.weight": codes, f"{name}.scales": scales, f"{name}.biases": biases}
    )
    edit_json(folder / "config.json", quantization=settings or {"bits": bits, "group_size": group, "mode": "affine"})
    return np.array(mx.dequantize(codes, scales.astype(mx.float32), biases.astype(mx.float32), group, bits))


@pytest.mark.parametrize("group", [32, 64, 128])
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_every_width_unpacks_exactly_and_multiplies(tmp_path, monkeypatch, bits, group):
    expected = quantised_matrix(tmp_path, bits, group)
    table = open_checkpoint(tmp_path).tensors["table.weight"]
    np.testing.assert_array_equal(table.floats(), expected)
    assert 8 * table.nbytes / expected.size <= max(bits, 4) + (0.5 if bits <= 4 and group > 32 else 1)
    network = network_of(concat(embed(table), Linear(table)(embed(table))))
    results = []
    for isa in _native.instruction_sets():
        monkeypatch.setenv("FORERUN_ISA", isa)
        program = CpuBackend(2).load(network, "f32", [])
        for rows in (83, 3):
            results.append(program.run([Segment(range(rows), 0, [], {"out": rows})])["out"])
            np.testing.assert_array_equal(results[-1], results[0][:rows])
    np.testing.assert_array_equal(results[0][:, :384], expected)
    np.testing.assert_allclose(results[0][:, 384:], rounded_to_int8(expected) @ expected.T, atol=2e-3)


def mlx_folder(source, out, **options):
    config = json.loads((source / "config.json").read_text())
    # mlx-lm reads these as the released configs spell them.
    rope = config.get("rope_parameters", {})
    legacy = {"rope_theta": rope.get("rope_theta"), "rope_scaling": rope if rope.get("rope_type") == "yarn" else None}
    legacy |= {
        "model_type": config["model_type"].removesuffix("_text"),
        "partial_rotary_factor": rope.get("partial_rotary_factor", 1),
    }
    if config["model_type"].startswith("qwen3_5"):
        text = config.get("text_config", config) | {"full_attention_interval": 2}
        legacy = {"model_type": legacy["model_type"], "text_config": text}
    edit_json(source / "config.json", **legacy)
    mlx_lm.convert(str(source), str(out), **options)
    return out


def mlx_logits(folder):
    model, _ = mlx_lm.load(str(folder))
    model.set_dtype(mx.float32)
    return np.array(model(mx.array([IDS]))[0])


def mixed_bits(path, module, *config):
    return False if "v_proj" in path else {"bits": 6, "group_size": 32} if "down_proj" in path else True


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("qwen3_5", {}),
        ("qwen3_5", {"quantize": True, "q_bits": 4, "q_group_size": 32, "quant_predicate": mixed_bits}),
        ("qwen3_5_moe", {"quantize": True, "q_bits": 4}),
        ("deepseek_v3", {"quantize": True, "q_bits": 5, "q_group_size": 32}),
        ("glm4_moe", {"quantize": True, "q_bits": 8, "q_group_size": 32}),
    ],
)
def test_converted_models_match_mlx(editable, tmp_path, variant, options):
    folder = mlx_folder(editable(variant), tmp_path / "mlx", dtype="bfloat16", **options)
    expected = mlx_logits(folder)
    np.testing.assert_allclose(LLM(folder, quant="f32", kv_type="f32").logits(IDS), expected, atol=1e-3)
    convert(folder, tmp_path / "model.gguf")
    for path in (folder, tmp_path / "model.gguf"):  # with 8-bit activations
        assert np.median(np.abs(LLM(path).logits(IDS) - expected)) < 0.06 * expected.std()


def test_4_bit_weights_stay_about_4_bits(editable, tmp_path):
    folder = mlx_folder(editable("qwen3_5", intermediate_size=1024), tmp_path / "mlx", quantize=True, q_bits=4)
    matrices = [t for t in open_checkpoint(folder).tensors.values() if t.type.name == "MLX4"]
    assert 8 * sum(t.nbytes for t in matrices) == 4.5 * sum(math.prod(t.shape) for t in matrices)
    assert describe(folder, ModelParams())["weight_bytes"] < 1.02 * (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize("key", ["language_model.mtp.layers.0.mlp.up_proj", "mtp.layers.0.mlp.up_proj"])
def test_a_heads_overrides_follow_it_to_our_prefix(tmp_path, key):
    settings = {"bits": 4, "group_size": 64, key: {"bits": 8, "group_size": 32}}
    expected = quantised_matrix(tmp_path, 8, 32, "language_model.mtp.layers.0.mlp.up_proj", settings)
    np.testing.assert_array_equal(
        open_checkpoint(tmp_path).head.tensors["mtp.layers.0.mlp.up_proj.weight"].floats(), expected
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 4, "group_size": 32, "mode": "mxfp4"}, "mode 'mxfp4'"),
        ({"bits": 7, "group_size": 64}, "7 bits"),
        ({"bits": 8, "group_size": 64}, "do not make 8 bits in groups of 64"),
    ],
)
def test_other_formats_are_refused_by_name(tmp_path, settings, message):
    quantised_matrix(tmp_path, 4, 64, settings=settings)
    with pytest.raises(ModelError, match=message):
        LLM(tmp_path)
