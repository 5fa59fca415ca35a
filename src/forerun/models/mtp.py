"""Multi-token prediction (DeepSeek-V3, arXiv:2412.19437): one more layer of the family, as a draft head.

Row i pairs the backbone's state at i, after its final norm, with token i + 1, and predicts token i + 2.
A further layer pairs this one's row i with token i + 2, and so on.
"""

import functools
from collections.abc import Sequence
from typing import Self

from forerun.backends.graph import concat, embed, features, logits
from forerun.backends.recorder import Recording
from forerun.checkpoint.mtp import HEAD, StoredHead, head_layers, stored_name
from forerun.errors import ModelError
from forerun.models.auxiliary import DraftHead
from forerun.models.decoder import Decoder
from forerun.models.layers import RmsNorm
from forerun.models.weights import Weights


class MtpLayer:
    def __init__(self, backbone: Decoder, weights: Weights, depth: int) -> None:
        self.backbone = backbone
        self.config = config = backbone.config
        self.enorm = RmsNorm(config, weights.under("enorm"))
        self.hnorm = RmsNorm(config, weights.under("hnorm"))
        self.eh_proj = weights.linear("eh_proj", config.hidden_size, 2 * config.hidden_size)
        self.block = backbone.new_layer(config, weights, config.num_hidden_layers + depth)
        self.norm = RmsNorm(config, weights.under("shared_head.norm"))

    def record(self) -> Recording:
        token, state = embed(self.backbone.embed_tokens), features(self.config.hidden_size)
        hidden = self.norm(self.block(self.eh_proj(concat(self.enorm(token), self.hnorm(state)))))
        return Recording({"logits": logits(hidden, self.backbone.lm_head), "hidden": hidden})


class MtpHead(DraftHead):
    name = "mtp"
    spec_type = "draft-mtp"

    def __init__(self, backbone: Decoder, weights: Weights, depth: int) -> None:
        self.layers = [MtpLayer(backbone, weights.under(f"{HEAD}{index}"), index) for index in range(depth)]
        self.config = backbone.config
        self.tensors = weights.taken
        self.lookahead = depth

    @classmethod
    def of(cls, backbone: Decoder, stored: StoredHead) -> Self:
        """Raises ModelError unless the tensors make whole layers, with none left over."""
        weights = Weights(stored.tensors, f"the head under {stored.finding!r}")
        try:
            head = cls(backbone, weights, head_layers(stored.tensors))
            weights.refuse_leftovers()
        except ModelError as error:
            raise ModelError(stored_name(str(error), stored.finding)) from None
        return head

    @functools.cached_property
    def networks(self) -> Sequence[Recording]:
        return [layer.record() for layer in self.layers]
