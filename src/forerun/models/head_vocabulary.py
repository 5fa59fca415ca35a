"""The embedding and the output matrix of an EAGLE-3 or block head, which are its own or the target's."""

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoint.checkpoint import Checkpoint
from forerun.checkpoint.tensor import Tensor
from forerun.errors import ModelError
from forerun.models.decoder import Decoder
from forerun.models.weights import Weights


def pop_target_ids(tensors: dict[str, Tensor], checkpoint: Checkpoint) -> NDArray[np.int64] | None:
    """The target's id for each token of the head's vocabulary, if it has one of its own."""
    tensors.pop("t2d", None)
    if not (stored := tensors.pop("d2t", None)):
        return None
    ids = stored.ids()
    return ids + np.arange(len(ids)) if checkpoint.gguf_metadata is None else ids  # folders store offsets


def take_table(weights: Weights, name: str, vocab_size: int, width: int) -> Tensor:
    """One that tokens index. It may lack the target's padding rows, which it could be fed."""
    own = weights.peek(name)
    table = weights.take(name, own.shape[0] if own else vocab_size, width)
    if table.shape[0] < vocab_size:
        table = weights.taken[-1] = table.reordered(np.minimum(np.arange(vocab_size), table.shape[0] - 1))
    return table


def take_embedding(weights: Weights, target: Decoder, width: int) -> Tensor:
    name = "model.embed_tokens.weight"
    if weights.peek(name) or width != target.config.hidden_size:
        return take_table(weights, name, target.config.vocab_size, width)
    return target.embed_tokens


def take_output(weights: Weights, target: Decoder, width: int, target_ids: NDArray[np.int64] | None) -> Tensor:
    name, vocab_size = "lm_head.weight", target.config.vocab_size
    if target_ids is not None:
        if not 0 <= target_ids.min() <= target_ids.max() < vocab_size:
            raise ModelError(f"its d2t leads outside the {vocab_size:,} tokens of the vocabulary.")
        return weights.take(name, len(target_ids), width)
    if (own := weights.peek(name)) or width != target.config.hidden_size:
        return weights.take(name, own.shape[0] if own else vocab_size, width)
    return target.lm_head
