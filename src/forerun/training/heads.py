"""The two kinds of head that can be trained: their shapes, and how they start. Both run the code that drafts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn import functional

from forerun.backends.graph import Rows, concat, split
from forerun.backends.recorder import Recording
from forerun.checkpoint.tensor import InMemory, Tensor
from forerun.checkpoint.types import WeightType
from forerun.models.decoder import Decoder
from forerun.models.eagle3 import Eagle3
from forerun.models.layers import RmsNorm
from forerun.models.mtp import MtpHead
from forerun.models.settings import Settings
from forerun.training.copying import Copying
from forerun.training.parameters import NewWeights, Parameters, with_values
from forerun.training.token_table import CONSTANT

_HEAD_DIM, _MOST_HEADS = 64, 16
_QUICK_PAIRS = 6
_OWN_SCORE = 14.0  # for each of those pairs, so that the row before scores some 8 less than a row itself


class Sample(NamedTuple):
    """What a head's weights are fitted to."""

    states: torch.Tensor  # of some rows
    own_tokens: torch.Tensor  # of those rows
    common_tokens: torch.Tensor


class NewHead(ABC):
    """`sizes` has the root mean square of each recorded column. A few are far larger than the rest."""

    network: Eagle3 | MtpHead
    final_norm: RmsNorm
    taps: Sequence[int] = ()  # the layers whose inputs are recorded, before the final state
    without_context: Recording | None = None  # the network as it is while no row attends to another

    def __init__(self, target: Decoder) -> None:
        self.target = target

    @abstractmethod
    def initialise(self, weights: Parameters, sizes: torch.Tensor, sample: Sample) -> None: ...

    def meet_context(self, weights: Parameters, sizes: torch.Tensor, sample: Sample, residual_size: float) -> None:  # noqa: B027
        """Follows the training without context."""

    @abstractmethod
    def features(self, states: torch.Tensor, weights: Parameters, sizes: torch.Tensor) -> torch.Tensor:
        """The network's input at the first step."""

    def finished(self, values: dict[Tensor, torch.Tensor], sizes: torch.Tensor) -> list[Tensor]:
        return [with_values(tensor, own) for tensor, own in values.items()]


class NewMtp(NewHead):
    network: MtpHead

    def __init__(self, target: Decoder) -> None:
        super().__init__(target)
        self.network = MtpHead(target, NewWeights(), depth=1)
        self.final_norm = self.network.layers[0].norm

    def initialise(self, weights: Parameters, sizes: torch.Tensor, sample: Sample) -> None:
        weights[self.network.layers[0].hnorm.weight].copy_(sizes.square().mean().sqrt() / sizes)

    def features(self, states: torch.Tensor, weights: Parameters, sizes: torch.Tensor) -> torch.Tensor:
        return states


class NewEagle3(NewHead):
    """The next token gets in only through attention. So the heads that do not copy attend to their own row."""

    network: Eagle3

    def __init__(self, target: Decoder) -> None:
        super().__init__(target)
        width, layers = target.config.hidden_size, target.config.num_hidden_layers
        heads = max(1, min(_MOST_HEADS, width // _HEAD_DIM))
        # The last tap is as late as llama.cpp allows: with little text, a head cannot learn to do later layers' work.
        self.taps = [0, layers // 2, layers - 1]
        self.config = {
            "vocab_size": target.config.vocab_size,
            "max_position_embeddings": target.config.max_position_embeddings,
            "hidden_size": width,
            "target_hidden_size": width,
            "num_hidden_layers": 1,
            "intermediate_size": width,
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "head_dim": _HEAD_DIM,
            "rms_norm_eps": target.config.rms_norm_eps,
            "rope_theta": 1e12,  # so that most columns hardly turn, and can match tokens at any distance
        }
        settings = Settings(self.config | {"eagle_aux_hidden_state_layer_ids": self.taps}, "A new head")
        network = self.network = Eagle3(target, settings, NewWeights(), None)
        self.embedding = InMemory()  # to be filled from token_table()
        shape = target.embed_tokens.shape
        network.embed_tokens = Tensor("model.embed_tokens.weight", shape, Path(), self.embedding, WeightType.F32)
        self.final_norm = network.norm
        self.copying = Copying(network.self_attn, network.config.rope.frequencies)
        self.without_context = network.record(self._own_values)

    def _own_values(self, pair: Rows) -> Rows:
        mixer, copied = self.network.self_attn, self.copying.code_width
        values = mixer.v_proj(pair)
        if copied:
            votes, own = split(values, copied, values.width - copied)
            values = concat(votes * 0, own)
        return mixer.o_proj(values)

    def initialise(self, weights: Parameters, sizes: torch.Tensor, sample: Sample) -> None:
        mixer, width, copied = self.network.self_attn, self.target.config.hidden_size, self.copying.code_width
        for each in (mixer.q_proj, mixer.k_proj):
            by_head = weights[each.weight].mul_(0.1)[copied:].unflatten(0, (-1, _HEAD_DIM))
            by_head[:, :_QUICK_PAIRS] = 0
            by_head[:, :_QUICK_PAIRS, width - 1] = (_OWN_SCORE * _HEAD_DIM**0.5) ** 0.5 / CONSTANT
        values = weights[mixer.v_proj.weight].mul_(0.3)[copied:, copied:width]
        values.diagonal().add_(1)
        weights[mixer.o_proj.weight].mul_(2)[:, :copied] = 0
        own = weights[self.network.embed_tokens][sample.own_tokens].float().cpu()
        reader = self.copying.reader((sample.states / sizes)[:, :width].cpu(), own)
        weights[self.network.fc.weight][: len(reader), :width] = reader

    def meet_context(self, weights: Parameters, sizes: torch.Tensor, sample: Sample, residual_size: float) -> None:
        if not self.copying.heads:
            return
        network = self.network
        features = self.features(sample.states, weights, sizes)
        normed = functional.rms_norm(features, features.shape[1:], weights[network.hidden_norm.weight])
        own_size = float(normed[:, : self.copying.key_width].square().mean().sqrt())
        embeddings = weights[network.embed_tokens][sample.common_tokens].float()
        outputs = weights[self.target.lm_head][sample.common_tokens] * weights[network.norm.weight] / residual_size
        gains = weights[network.input_layernorm.weight]
        self.copying.plant(weights, gains.cpu(), own_size, embeddings.cpu(), outputs.float().cpu())

    def features(self, states: torch.Tensor, weights: Parameters, sizes: torch.Tensor) -> torch.Tensor:
        """The first tap is the row's own token, and only feeds the fixed columns by which it can be copied."""
        fc, width, keys = weights[self.network.fc.weight], self.target.config.hidden_size, self.copying.key_width
        scaled = states[:, : 3 * width] / sizes[: 3 * width]
        code = functional.linear(scaled[:, :width], fc.detach()[:keys, :width])
        return torch.cat([code, functional.linear(scaled[:, width:], fc[keys:, width:])], 1).float()

    def finished(self, values: dict[Tensor, torch.Tensor], sizes: torch.Tensor) -> list[Tensor]:
        fc, width, keys = self.network.fc.weight, self.target.config.hidden_size, self.copying.key_width
        used = torch.block_diag(values[fc][:keys, :width], values[fc][keys:, width:])
        trained = super().finished(values | {fc: used / sizes[: fc.shape[1]].cpu()}, sizes)
        return [*trained, self.network.embed_tokens]


KINDS: dict[str, type[NewHead]] = {"eagle3": NewEagle3, "mtp": NewMtp}
