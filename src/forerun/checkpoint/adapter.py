"""Reads a LoRA adapter (Hu et al., arXiv:2106.09685), as PEFT saves it or as GGUF."""

import math
import os
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from forerun.checkpoint.checkpoint import Checkpoint
from forerun.checkpoint.experts import unstack_experts
from forerun.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from forerun.checkpoint.folder import NOT_TEXT, our_name
from forerun.checkpoint.gguf_file import read_gguf
from forerun.checkpoint.gguf_layout import GgufLayout
from forerun.checkpoint.gguf_model import in_our_layout
from forerun.checkpoint.hub import fetch_adapter
from forerun.checkpoint.identity import files_digest
from forerun.checkpoint.mtp import NO_HEAD
from forerun.checkpoint.safetensors_file import read_safetensors
from forerun.checkpoint.source import parse_name
from forerun.checkpoint.tensor import Source, Tensor
from forerun.checkpoint.types import Bytes, Floats, WeightType
from forerun.errors import ForerunWarning, ModelError

_PEFT_FACTOR = re.compile(r"(.+)\.lora_(?:(A|B)(?:\.default)?\.weight|embedding_(A|B))")
_GGUF_FACTOR = re.compile(r"(.+)\.lora_([ab])")
# Settings of PEFT that change what an adapter means, with the values at which they do not.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # the others also change the base model
    **dict.fromkeys(("use_dora", "use_qalora", "fan_in_fan_out", "lora_bias"), (False,)),
    **dict.fromkeys(("layer_replication", "target_parameters", "trainable_token_indices"), ([], {})),
    **dict.fromkeys(("arrow_config", "kasa_config", "monteclora_config", "velora_config", "use_bdlora"), (False,)),
    "alora_invocation_tokens": (),
}


@dataclass(frozen=True)
class Adapter:
    """Its tensors are named and ordered as a model's would be in its format, before the family's fix-up."""

    changes: Checkpoint  # to add
    replacements: Checkpoint  # whole tensors that were trained too
    digest: str


@dataclass(eq=False)
class _Product(Source):
    """scale * left @ right, for one matrix or a stack. A factor that is `turned` is stored transposed."""

    left: Tensor
    right: Tensor
    scale: float
    turned: tuple[bool, bool]
    type = WeightType.F32

    def factors(self, matrix: int) -> list[Floats]:
        stored = [each.unstacked()[matrix] if len(each.shape) == 3 else each for each in (self.left, self.right)]
        return [each.floats().T if turned else each.floats() for each, turned in zip(stored, self.turned, strict=True)]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        pairs = zip((self.left, self.right), self.turned, strict=True)
        return [each.shape[::-1] if turned else each.shape for each, turned in pairs]

    def floats(self, start: int, stop: int) -> Floats:
        height, width = self.shapes[0][-2], self.shapes[1][-1]
        parts = []
        for matrix in range(start // (height * width), -(-stop // (height * width))):
            left, right = self.factors(matrix)
            rows = slice(max(0, start // width - matrix * height), stop // width - matrix * height)
            # In doubles, the order in which BLAS sums is lost in the rounding.
            parts.append(self.scale * left[rows].astype(np.float64) @ right)
        return np.concatenate(parts, dtype=np.float32).ravel()

    def read(self, start: int, stop: int) -> Bytes:
        return self.floats(start, stop).view(np.uint8)


def _change(
    name: str, pair: Mapping[str, Tensor], scale_for: Callable[[int], float], turned: tuple[bool, bool]
) -> Tensor:
    """An embedding's table has its inputs as rows, so there A is the left factor, and some factors are `turned`."""
    path = next(iter(pair.values())).path
    if len(pair) < 2:
        raise ModelError(f"{path} has only one of the two factors of {name}.")
    product = _Product(*((pair["a"], pair["b"]) if any(turned) else (pair["b"], pair["a"])), 1, turned)
    left, right = product.shapes
    if not (
        len(left) == len(right) in (2, 3) and left[:-2] == right[:-2] and left[-1] == right[-2] and all(left + right)
    ):
        raise ModelError(f"{path} is damaged: the factors of {name} are {list(left)} and {list(right)}.")
    if not all(np.isfinite(factor.floats()).all() for factor in pair.values()):
        raise ModelError(f"{path} has NaN or infinite values in the factors of {name}. Its training may have diverged.")
    product.scale = scale_for(left[-1])
    return Tensor(name, (*left[:-1], right[-1]), path, product, WeightType.F32)


def _number(value: object, key: str, source: Path) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ModelError(f"{source} has a bad config: {key} must be a number, not {value!r:.60}.")
    return value


def _peft_scale(config: Mapping[str, Any], module: str, source: Path) -> Callable[[int], float]:
    patterns = config.get("alpha_pattern") or {}
    try:
        alphas = [alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module)]
    except (re.error, AttributeError):
        raise ModelError(f"{source} has a bad config: alpha_pattern must map patterns to numbers.") from None
    alpha = _number(alphas[0] if alphas else config.get("lora_alpha", 8), "lora_alpha", source)
    return lambda rank: alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _read_peft(weights: Path) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    source = weights.with_name(ADAPTER_CONFIG)
    if not weights.exists() and (pickle := weights.with_suffix(".bin")).exists():
        raise ModelError(f"{pickle} is a pickle, which Forerun never reads. Save the adapter again, as safetensors.")
    if not (source.exists() and weights.exists()):
        raise ModelError(f"{weights.parent} is no LoRA adapter: it needs {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}.")
    config = read_json(source)
    for key, neutral in _NEUTRAL.items():
        if config.get(key) not in (None, *neutral):
            raise ModelError(
                f"{source} has {key} = {config[key]!r:.60}, which Forerun cannot apply. Merge it with PEFT."
            )
    pairs: dict[tuple[str, bool], dict[str, Tensor]] = {}
    replacements = {}
    for stored, tensor in read_safetensors(weights).items():
        name = stored.removeprefix("base_model.model.")
        if NOT_TEXT.match(name):
            continue
        if match := _PEFT_FACTOR.fullmatch(name):
            pairs.setdefault((match[1], bool(match[3])), {})[(match[2] or match[3]).lower()] = tensor
        else:
            name = our_name(name.replace(".base_layer.", "."))
            replacements[name] = tensor.renamed(name)
    changes = (
        _change(our_name(f"{module}.weight"), pair, _peft_scale(config, module, source), (is_table, is_table))
        for (module, is_table), pair in pairs.items()
    )
    return {change.name: change for change in changes}, replacements


def _warn_of_shuffled_factors(metadata: Mapping[str, Any], stored: Mapping[str, Tensor], model: str) -> None:
    """Ollama reorders A for RoPE where B needs it, in one of two ways that its file does not tell apart."""
    is_ollamas = metadata.get("general.version") == "v0.2" and "llama.attention.head_count" in metadata
    if is_ollamas and any(re.search(r"\.attn_[qk]\.", name) for name in stored):
        message = (
            f"Ollama's converter shuffled the query and key factors of the adapter for {model}, so it will not act as "
            "it was trained to. Run the base model with the adapter's own folder as --lora."
        )
        warnings.warn(message, ForerunWarning, stacklevel=2)


def _read_gguf(path: Path, layout: GgufLayout, base: Checkpoint) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    metadata, stored = read_gguf(path)
    if metadata.get("adapter.type") != "lora" or "adapter.alora.invocation_tokens" in metadata:
        raise ModelError(f"{path} is no plain LoRA adapter.")
    if (architecture := metadata.get("general.architecture")) != layout.architecture:
        raise ModelError(f"{path} is an adapter for {architecture!s:.60}, and {base.name} is {layout.architecture}.")
    _warn_of_shuffled_factors(metadata, stored, base.name)
    alpha = _number(metadata.get("adapter.lora.alpha", 0), "adapter.lora.alpha", path)
    pairs: dict[str, dict[str, Tensor]] = {}
    replacements = {}
    for name, tensor in stored.items():
        if match := _GGUF_FACTOR.fullmatch(name):
            pairs.setdefault(match[1], {})[match[2]] = tensor
        else:
            replacements[name] = tensor
    changes = {
        name: _change(name, pair, lambda rank: alpha / rank if alpha else 1, (False, name == "token_embd.weight"))
        for name, pair in pairs.items()
    }
    config = base.config
    return unstack_experts(in_our_layout(changes, layout, config)), in_our_layout(replacements, layout, config)


def adapter_files(path: Path) -> list[Path]:
    """The weights, and then any config, of the adapter that has this folder or file."""
    if path.is_dir() or path.name == ADAPTER_CONFIG:
        path = (path if path.is_dir() else path.parent) / ADAPTER_WEIGHTS
    return [path, path.with_name(ADAPTER_CONFIG)] if path.suffix == ".safetensors" else [path]


def read_adapter(name: str | os.PathLike[str], layout: GgufLayout, base: Checkpoint) -> Adapter:
    """`base.config` needs a head_dim, for GGUF's order of rows."""
    found = parse_name(name)
    files = adapter_files(found if isinstance(found, Path) else fetch_adapter(*found))
    path = files[0]
    is_peft = path.suffix == ".safetensors"
    changes, replacements = _read_peft(path) if is_peft else _read_gguf(path, layout, base)
    if not changes:
        raise ModelError(f"{name} is no LoRA adapter for text: it has no factors for the language model.")
    blank = Checkpoint(str(name), path, base.config, {}, {}, NO_HEAD, None if is_peft else {})
    return Adapter(replace(blank, tensors=changes), replace(blank, tensors=replacements), files_digest(files))
