"""Describes a model from its headers, without loading it."""

import contextlib
import math
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

from forerun.backends.cpu import instruction_set
from forerun.errors import NotEnoughMemoryError
from forerun.loading.finding import affordable, with_found_head
from forerun.models.clef import ClefHead
from forerun.models.model_spec import ModelSpec
from forerun.models.mtp import MtpHead
from forerun.options.params import ModelParams
from forerun.runner.kv_sizes import kv_bytes
from forerun.runner.memory import plan_memory
from forerun.system import available_memory, default_threads


def _draft_head(spec: ModelSpec, params: ModelParams) -> dict[str, str] | None:
    """The one in a file of its own that a load would use."""
    if params.draft_model:
        return {"type": "named", "path": str(params.draft_model)}
    if params.spec_draft_model is not None:
        return None
    specs: Sequence[ModelSpec] = [with_found_head(spec, params)]
    with contextlib.suppress(NotEnoughMemoryError):  # of the model alone, which the sizes show
        specs = affordable(
            specs, lambda each: plan_memory(each, params.kv_type, params.ctx_size, available_memory(), can_map=True)
        )
    return {"type": found.head.spec_type, "path": str(found.path)} if (found := specs[0].found) else None


def describe(model: str | os.PathLike[str], params: ModelParams) -> dict[str, Any]:
    spec = ModelSpec.open(model, params.quant, lora=params.lora)
    config, tensors = spec.network.config, spec.tensors
    head = spec.auxiliary(MtpHead)
    context = params.ctx_size or config.max_position_embeddings
    return {
        "path": str(spec.checkpoint.path),
        "family": config.model_type,
        "parameters": sum(math.prod(tensor.shape) for tensor in tensors),
        "layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "attention_heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads,
        "head_dim": config.head_dim,
        "vocab_size": config.vocab_size,
        "mtp_layers": len(head.layers) if head else 0,
        "mtp_detection": spec.head_finding,
        "draft_head": _draft_head(spec, params),
        "has_joint_head": spec.auxiliary(ClefHead) is not None,
        "has_chat_template": spec.tokenizer.chat_template is not None,
        "end_token_ids": sorted(spec.tokenizer.end_ids),
        "tensor_types": dict(Counter(tensor.type.name for tensor in tensors).most_common()),
        "stored_types": dict(Counter(tensor.stored_type.name for tensor in tensors).most_common()),
        "weight_bytes": spec.weight_bytes,
        "ctx_size": context,
        "kv_bytes": kv_bytes(spec, params.kv_type, context),
        "state_bytes": spec.state_bytes,
        "available_bytes": available_memory(),
        "kernels": instruction_set(),
        "threads": default_threads(),
        "tensors": [{"name": tensor.name, "shape": tensor.shape, "type": tensor.type.name} for tensor in tensors],
    }
