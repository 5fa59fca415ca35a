"""Gives a tiny folder the form of its family's releases, which is the only one that Ollama's converter reads."""

import json
from pathlib import Path
from typing import Any

import sentencepiece
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from forerun.text.pretokenizers import SPLIT_RULES
from support.heads import edit_tensors
from support.tiny import edit_json
from support.vocabularies import sentencepiece_model

Config = dict[str, Any]
Tensors = dict[str, torch.Tensor]

# Ollama takes these for granted, whatever the folder says.
_SPLIT_RULES = {
    "deepseek_v3": "deepseek-v3",
    "glm4_moe_lite": "glm4",
    "gpt_oss": "gpt-4o",
    "lfm2": "lfm2",
    "lfm2_moe": "lfm2",
    "ministral3": "tekken",
    "mistral3": "tekken",
    "phi3": "gpt-4o",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe": "qwen35",
}
_WITH_NO_BOS = ("glm4_moe_lite", "gpt_oss", "phi3")
_ONLY_MULTIMODAL = {"gemma4_text": "Gemma4", "qwen3_5_text": "Qwen3_5"}


def _with_older_rope(config: Config) -> Config:
    """Most releases are older than `rope_parameters`."""
    rope = dict(config.pop("rope_parameters"))
    if "full_attention" in rope:
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if rope["rope_type"] != "default":
        config["rope_scaling"] = rope | {"type": rope["rope_type"]}
    return config


def _release_config(config: Config) -> Config:
    kind, text = config["model_type"], config.get("text_config", config)
    if not kind.startswith(("gemma4", "qwen3_5", "ministral3")):
        _with_older_rope(text)
    if kind == "gpt_oss":
        config["experts_per_token"] = config["num_experts_per_tok"]
        config["initial_context_length"] = config["rope_scaling"]["original_max_position_embeddings"]
    if kind == "gemma3":  # Ollama knows these only by a release's number of layers
        config |= {key: text[key] for key in ("num_attention_heads", "num_key_value_heads")}
    if kind in ("deepseek_v3", "glm4_moe_lite"):
        config |= {"scoring_func": "sigmoid", "first_k_dense_replace": 1}
    if kind == "qwen3_vl_moe":
        text |= {"norm_topk_prob": True, "num_experts": text.pop("num_local_experts", text.get("num_experts"))}
    if kind == "gemma4_text":
        own = next(iter(config.pop("per_layer_config").values()))
        config["global_head_dim"] = own["head_dim"]
        config["num_global_key_value_heads"] = own.get("num_key_value_heads")
    if kind in _ONLY_MULTIMODAL:
        architectures = [f"{_ONLY_MULTIMODAL[kind]}ForConditionalGeneration"]
        return {"architectures": architectures, "model_type": kind.removesuffix("_text"), "text_config": config}
    return config


def _with_mxfp4_experts(tensors: Tensors) -> Tensors:
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), generator=generator, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 123, blocks, generator=generator, dtype=torch.uint8)
    return tensors


def _release_tensors(kind: str, tensors: Tensors) -> Tensors:
    """Matrices are rounded to values that F16 holds, so that Ollama's conversion loses nothing."""
    tensors = {name: tensor.half().float() for name, tensor in tensors.items()}
    if kind in _ONLY_MULTIMODAL:
        return {name.replace("model.", "model.language_model.", 1): tensor for name, tensor in tensors.items()}
    if kind == "qwen3_vl_moe":
        return {name: each.mT.contiguous() if ".experts." in name else each for name, each in tensors.items()}
    if kind == "gemma3":
        return {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in tensors.items()}
    return _with_mxfp4_experts(tensors) if kind == "gpt_oss" else tensors


def _write_gemma_tokenizer(folder: Path, *, with_sentencepiece: bool) -> None:
    """It puts no space before a text."""
    model = sentencepiece_model(add_dummy_prefix=False)
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model)
    vocab = {pieces.id_to_piece(i): i for i in range(len(pieces))}
    splits = ((piece[:cut], piece[cut:]) for piece in vocab for cut in range(len(piece) - 1, 0, -1))
    merges = [(left, right) for left, right in splits if left in vocab and right in vocab]
    core = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", "▁")
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", vocab["<s>"])])
    core.add_special_tokens(["<unk>", "<s>", "</s>"])
    core.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", bos_token="<s>", eos_token="</s>", pad_token="<unk>")
    if with_sentencepiece:
        (folder / "tokenizer.model").write_bytes(model)


def _write_split_rule(folder: Path, kind: str) -> None:
    rule, core = SPLIT_RULES[_SPLIT_RULES[kind]], Tokenizer.from_file(str(folder / "tokenizer.json"))
    core.pre_tokenizer = rule.pre_tokenizer()
    core.normalizer = normalizers.NFC() if rule.nfc else None
    core.model.ignore_merges = rule.ignore_merges
    if kind in _WITH_NO_BOS:
        core.post_processor = processors.ByteLevel()
        edit_json(folder / "tokenizer_config.json", bos_token=None)
    core.save(str(folder / "tokenizer.json"))


def as_released(folder: Path) -> Path:
    config = json.loads((folder / "config.json").read_text())
    kind = config["model_type"]
    (folder / "config.json").write_text(json.dumps(_release_config(config)))
    edit_tensors(folder, lambda tensors: _release_tensors(kind, tensors))
    if kind.startswith("gemma"):
        _write_gemma_tokenizer(folder, with_sentencepiece=kind.startswith("gemma3"))
    elif kind in _SPLIT_RULES:
        _write_split_rule(folder, kind)
    elif kind == "llama" and config["tie_word_embeddings"]:  # SmolLM, which is known by this marker
        core = Tokenizer.from_file(str(folder / "tokenizer.json"))
        core.add_special_tokens(["<empty_output>"])
        core.save(str(folder / "tokenizer.json"))
    if kind.startswith("qwen3_vl"):
        edit_json(folder / "preprocessor_config.json")
    return folder
