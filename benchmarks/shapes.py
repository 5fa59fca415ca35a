"""Writes quantised files of random weights at real models' sizes, and compares their logits in both engines."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import tokenizers
import torch
import transformers
from common import parser, peer_program, table_head, table_row
from safetensors.torch import save_file

from forerun import LLM
from forerun.jobs.convert import convert

_QWEN = {
    "head_dim": 256,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3.5-0.8b": {
        **_QWEN,
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "linear_num_value_heads": 16,
        "vocab_size": 248320,
        "tie_word_embeddings": True,
    },
    "qwen3.5-35b-a3b-4-layers": {
        **_QWEN,
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 4,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "linear_num_value_heads": 32,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "vocab_size": 8192,
    },
    "clef-flash-4-layers": {
        **_QWEN,
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 4,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 32,
        "vocab_size": 8192,
    },
    "gemma-4-e2b": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 35,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "use_double_wide_mlp": True,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 20,
        "final_logit_softcapping": 30.0,
    },
    "gpt-oss-20b-4-layers": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 4,
        "num_local_experts": 32,
        "vocab_size": 8192,
    },
    "lfm2.5-1.2b": {
        "model_type": "lfm2",
        "num_hidden_layers": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        "hidden_size": 2048,
    },
    "granite-4.0-h-1b": {
        "model_type": "granitemoehybrid",
        "num_hidden_layers": 40,
        "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4,
        "position_embedding_type": "nope",
        "hidden_size": 1536,
        "intermediate_size": 4096,
        "shared_intermediate_size": 4096,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
        "attention_multiplier": 1 / 128,
        "residual_multiplier": 0.22,
        "vocab_size": 100352,
        "tie_word_embeddings": True,
    },
    "glm-4.5-air-3-layers": {
        "model_type": "glm4_moe",
        "num_hidden_layers": 3,
        "hidden_size": 4096,
        "intermediate_size": 10944,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "attention_bias": True,
        "n_routed_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1408,
        "vocab_size": 8192,
    },
    "llama-3.1-8b": {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 32768,
    },
    "qwen3-4b": {
        "model_type": "qwen3",
        "num_hidden_layers": 1,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 151936,
        "tie_word_embeddings": True,
    },
    "qwen3-30b-a3b-12-layers": {
        "model_type": "qwen3_moe",
        "norm_topk_prob": True,
        "num_hidden_layers": 1,
        "head_dim": 128,
        "vocab_size": 32768,
    },
}
REPEATED = {
    "llama-3.1-8b": 32,
    "qwen3-4b": 36,
    "qwen3-30b-a3b-12-layers": 12,
}  # one layer is made, and copied so many times
WITH_MTP_HEAD = {"qwen3.5-0.8b"}
JOINT_HEADS = {
    "clef-flash-4-layers": {"width": 1024, "routing_layers": 2, "layers": 4, "heads": 16, "feedforward": 4096}
}
TEXT = "The quick brown fox jumps over 12345 lazy dogs, and then it sleeps."


def tensor_shapes(config: transformers.PreTrainedConfig, with_head: bool) -> dict[str, torch.Size]:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    if with_head:
        block = {name: shape for name, shape in shapes.items() if name.startswith("model.layers.3.")}
        shapes |= {name.replace("model.layers.3", "mtp.layers.0"): shape for name, shape in block.items()}
        norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        shapes |= {f"mtp.{name}.weight": shapes["model.norm.weight"] for name in norms}
        shapes["mtp.fc.weight"] = torch.Size([config.hidden_size, 2 * config.hidden_size])
    return shapes


def random_tensors(config: transformers.PreTrainedConfig, with_head: bool) -> Iterator[tuple[str, torch.Tensor]]:
    torch.manual_seed(0)
    noise = torch.randn(10_000_019, dtype=torch.bfloat16)  # a prime, so that no two rows repeat it alike
    for name, shape in tensor_shapes(config, with_head).items():
        if "norm" in name:
            zero_centred = config.model_type.startswith("qwen") and "linear_attn" not in name
            is_unscaled = config.model_type.startswith("gemma4") and ".q_norm." in name
            yield name, torch.full(shape, shape[0] ** -0.5 if is_unscaled else 1.0 - zero_centred)
        elif name.endswith("layer_scalar"):
            yield name, torch.ones(shape)
        elif config.model_type == "gpt_oss" and name.endswith("_proj"):  # its experts are released in MXFP4
            blocks = torch.randint(256, (shape[0], shape[2], shape[1] // 32, 16), dtype=torch.uint8)
            yield f"{name}_blocks", blocks
            yield f"{name}_scales", torch.full(blocks.shape[:3], 119, dtype=torch.uint8)
        else:
            # With a large embedding, each layer changes the state only in part, as trained layers do.
            scale = 3 if "embed" in name else shape[-1] ** -0.5
            values = (scale * noise.roll(int(torch.randint(len(noise), ())))).repeat(shape.numel() // len(noise) + 1)
            yield name, values[: shape.numel()].view(shape).clone()


def repeat_layer(source: Path, layers: int, out: Path) -> None:
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(out, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            value = layers if name.endswith(".block_count") else field.contents()
            writer.add_key_value(name, value, *field.types)
    for tensor in reader.tensors:
        for name in dict.fromkeys(tensor.name.replace("blk.0.", f"blk.{layer}.") for layer in range(layers)):
            writer.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_model(shape: str, out: Path, quantize: Path) -> None:
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        folder, config = Path(scratch), transformers.AutoConfig.for_model(**json.loads(json.dumps(SHAPES[shape])))
        config.save_pretrained(folder)
        for index, (name, tensor) in enumerate(random_tensors(config, shape in WITH_MTP_HEAD)):
            save_file({name: tensor}, folder / f"{index}.safetensors")
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        vocabulary = {token: index for index, token in enumerate([*alphabet, "th"])}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("t", "h")]))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
        tokenizer.save(str(folder / "tokenizer.json"))
        if shape in JOINT_HEADS:
            sys.path.append(str(Path(__file__).parents[1] / "tests"))
            from support.clef import add_joint_head

            add_joint_head(folder, config.hidden_size, **JOINT_HEADS[shape])
        convert(folder, folder / "bf16.gguf")
        mix = "MXFP4_MOE" if config.model_type == "gpt_oss" else "Q4_K_M"
        subprocess.run([quantize, folder / "bf16.gguf", folder / "out.gguf", mix], check=True, capture_output=True)
        if shape in REPEATED:
            repeat_layer(folder / "out.gguf", REPEATED[shape], folder / "deep.gguf")
        (folder / ("deep.gguf" if shape in REPEATED else "out.gguf")).replace(out)


def compare_logits(model: Path, results: Path) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "results.gguf"
        subprocess.run(
            [results, "-m", model, "-p", TEXT, "-c", "512", "--output", out], check=True, capture_output=True
        )
        stored = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(out).tensors}
    ours = LLM(model).logits(stored["tokens"])
    theirs = stored["logits"].reshape(ours.shape)
    errors = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
    return (
        f"{np.median(errors):.2%} ({errors.max():.2%})",
        f"{(ours.argmax(1) == theirs.argmax(1)).sum()} of {len(ours)}",
    )


def main() -> None:
    options = parser(__doc__)
    options.add_argument("folder", type=Path, help="where the files go; those that are there already are kept")
    options.add_argument("--shape", choices=SHAPES, action="append", help="make only these")
    arguments = options.parse_args()
    quantize, results = (peer_program(arguments.peer, name) for name in ("llama-quantize", "llama-results"))
    arguments.folder.mkdir(parents=True, exist_ok=True)
    table_head("Model", "Difference of a row of logits, median (largest)", "Same top token")
    for name in arguments.shape or SHAPES:
        if not (model := arguments.folder.resolve() / f"{name}.gguf").exists():
            write_model(name, model, quantize)
        if name not in JOINT_HEADS:  # llama.cpp gives no logits for it
            table_row(name, *compare_logits(model, results))


if __name__ == "__main__":
    main()
