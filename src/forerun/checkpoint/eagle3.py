"""EAGLE-3 heads, from GGUF and from both Hugging Face layouts, under the names of a one-layer Llama."""

import re
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoint.checkpoint import Checkpoint
from forerun.checkpoint.types import WeightType
from forerun.errors import ModelError

_RENAMES = {
    r"^(model\.)?(midlayer|layers\.0)\.": "model.layers.0.",
    r"^(norm|embed_tokens)\.": r"model.\1.",
    r"^model\.fc\.": "fc.",
}
_INTEGERS: dict[int, type[np.signedinteger]] = {WeightType.I64: np.int64, WeightType.I32: np.int32}


def is_eagle3(checkpoint: Checkpoint) -> bool:
    """Their configs name several architectures, a plain Llama among them."""
    return any(re.search(r"(midlayer|layers\.0)\.hidden_norm\.weight$", name) for name in checkpoint.tensors)


def read_eagle3(checkpoint: Checkpoint) -> tuple[Checkpoint, NDArray[np.int64] | None]:
    """The head, and the target's id for each token of its vocabulary if it has one of its own."""
    config = checkpoint.config
    for key in ("transformer_layer_config", "eagle_config"):
        config = config | (nested if isinstance(nested := config.get(key), dict) else {})
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor.renamed(name)
    tensors.pop("t2d", None)
    target_ids = None
    if stored := tensors.pop("d2t", None):
        if stored.type not in _INTEGERS or len(stored.shape) != 1 or not stored.shape[0]:
            raise ModelError(f"{checkpoint.name} is damaged: d2t is {stored.type.name} {list(stored.shape)}, not ids.")
        target_ids = stored.read(range(stored.shape[0])).view(_INTEGERS[stored.type]).ravel().astype(np.int64)
        if checkpoint.gguf_metadata is None:  # folders store offsets
            target_ids += np.arange(len(target_ids))
    return replace(checkpoint, config=config, tensors=tensors), target_ids
