"""The table of model families."""

from forerun.checkpoint.source import Checkpoint
from forerun.errors import ModelError
from forerun.models import glm4_moe, llama, qwen2, qwen3, qwen3_moe
from forerun.models.config import Settings
from forerun.models.decoder import Decoder
from forerun.models.weights import Weights

FAMILIES = {
    "llama": llama.build,
    "qwen2": qwen2.build,
    "qwen3": qwen3.build,
    "qwen3_moe": qwen3_moe.build,
    "glm4_moe": glm4_moe.build,
}


def build_network(checkpoint: Checkpoint) -> Decoder:
    """Checks the config and every tensor's name and shape, before any matrix is loaded."""
    family = checkpoint.config.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise ModelError(
            f"{checkpoint.name} has the architecture {family!r:.60}, which Forerun does not support. "
            f"It runs: {', '.join(FAMILIES)}."
        )
    weights = Weights(checkpoint.tensors, checkpoint.name)
    network = FAMILIES[family](Settings(checkpoint.config, checkpoint.name), weights)
    weights.refuse_leftovers()
    return network
