"""Multi-token prediction (DeepSeek-V3, arXiv:2412.19437): one more layer of the family, as a draft head.

Row i pairs the backbone's state at i, after its final norm, with token i + 1, and predicts token i + 2.
A further layer pairs this one's row i with token i + 2, and so on.
"""

from collections.abc import Mapping

from forerun.backends.ops import Ops, Rows
from forerun.checkpoint.mtp import HEAD, StoredHead, head_layers, stored_name
from forerun.errors import ModelError
from forerun.models.decoder import Decoder
from forerun.models.layers import RmsNorm
from forerun.models.weights import Weights


class MtpLayer:
    outputs = ("logits", "hidden")

    def __init__(self, backbone: Decoder, weights: Weights, name: str) -> None:
        self.backbone, self.config = backbone, backbone.config
        width, first = self.config.hidden_size, len(weights.taken)
        self.enorm = RmsNorm(self.config, weights, f"{name}.enorm")
        self.hnorm = RmsNorm(self.config, weights, f"{name}.hnorm")
        self.eh_proj = weights.linear(f"{name}.eh_proj", width, 2 * width)
        self.block = backbone.new_layer(weights, name)
        self.norm = RmsNorm(self.config, weights, f"{name}.shared_head.norm")
        self.tensors, self.mixer = weights.taken[first:], self.block.mixer
        self.embed_tokens, self.lm_head = backbone.embed_tokens, backbone.lm_head

    def forward(self, ops: Ops[Rows]) -> Mapping[str, Rows]:
        token, state = ops.embed(self.embed_tokens), ops.input(self.config.hidden_size)
        x = ops.linear(ops.concat(self.enorm(ops, token), self.hnorm(ops, state)), self.eh_proj)
        hidden = self.norm(ops, self.block(ops, x, self.backbone.angles(ops), self.outputs))
        logits = ops.logits(ops.select(hidden, "logits"), self.lm_head)
        return {"logits": logits, "hidden": ops.select(hidden, "hidden")}


def build_head(backbone: Decoder, stored: StoredHead) -> list[MtpLayer]:
    """Raises ModelError unless the tensors make whole layers, with none left over."""
    weights = Weights(stored.tensors, f"the head under {stored.finding!r}")
    try:
        layers = [MtpLayer(backbone, weights, f"{HEAD}{index}") for index in range(head_layers(stored.tensors))]
        weights.refuse_leftovers()
    except ModelError as error:
        raise ModelError(stored_name(str(error), stored.finding)) from None
    return layers
