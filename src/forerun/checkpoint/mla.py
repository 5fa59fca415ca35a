"""Latent attention's up-projection is stored whole or in two parts. Models see the two."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from forerun.checkpoint.tensor import Tensor
from forerun.checkpoint.types import FLOAT_TYPES, OwnType, WeightType

_WHOLE = "kv_b_proj.weight"


def split_latent_projections(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """Gives embed_q [heads, rank, key part] and unembed_out [heads, value, rank].

    A tensor that does not fit the config is left for the model to refuse.
    """
    sizes: list[Any] = [config.get(key) for key in ("num_attention_heads", "qk_nope_head_dim", "v_head_dim")]
    if not all(type(size) is int and size > 0 for size in sizes):
        return dict(tensors)
    heads, key_dim, value_dim = sizes
    parts = {}
    for name, whole in tensors.items():
        if not name.endswith(_WHOLE) or whole.shape[:-1] != (heads * (key_dim + value_dim),):
            parts[name] = whole
            continue
        module, rank = name.removesuffix(_WHOLE), whole.shape[1]
        rows = np.arange(whole.shape[0]).reshape(heads, -1)
        # Transposing crosses the blocks of a quantised type, so that part becomes floats.
        exact = whole.type if whole.type in FLOAT_TYPES else WeightType.F32 if whole.type == OwnType.FP8 else None
        keys = whole.reordered(rows[:, :key_dim].ravel()).reshaped(heads, key_dim, rank)
        keys = keys.mapped(
            lambda stack: stack.swapaxes(1, 2), (rank, key_dim), WeightType.F16 if exact is None else exact
        )
        values = whole.reordered(rows[:, key_dim:].ravel()).reshaped(heads, value_dim, rank)
        for part in (keys.renamed(module + "embed_q.weight"), values.renamed(module + "unembed_out.weight")):
            parts[part.name] = part
    return parts
