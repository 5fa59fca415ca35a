"""Starts some attention heads as induction heads, which a short training would not find by itself.

Each looks for earlier rows whose own token is this row's next one, and votes for the token that followed there.
Tokens are matched by their codes, which are the first columns of the head's embedding.
"""

import torch
from torch.nn import functional

from forerun.checkpoint.types import Floats
from forerun.models.layers import Attention
from forerun.training.parameters import Parameters

_MOST_HEADS = 4
_STILL = 2e-3  # radians for each position: RoPE leaves such columns nearly alone
_MATCH_SCORE, _VOTE = 12.0, 4.0  # in logits, of attention and of the output


def regression(inputs: torch.Tensor, targets: torch.Tensor, ridge: float = 0.01) -> torch.Tensor:
    """The matrix, as a layer would hold it, that best turns one into the other."""
    moments = inputs.T @ inputs
    moments.diagonal().add_(ridge * moments.diagonal().mean())
    return torch.linalg.solve(moments, inputs.T @ targets).T  # type: ignore[no-any-return]


class Copying:
    """It works on the CPU, since not every device can solve."""

    def __init__(self, mixer: Attention, frequencies: Floats) -> None:
        self._mixer = mixer
        self.heads = min(_MOST_HEADS, mixer.kv_heads // 3)
        self._columns = (torch.tensor(frequencies).repeat(2) < _STILL).nonzero()[:, 0]
        self.key_width = len(self._columns) if self.heads else 0
        self.code_width = self.heads * mixer.head_dim

    def reader(self, states: torch.Tensor, embeddings: torch.Tensor) -> torch.Tensor:
        """Finds, in a row's state, the start of its own token's code."""
        return regression(states, embeddings[:, : self.key_width])

    def plant(
        self, weights: Parameters, gains: torch.Tensor, own_size: float, embeddings: torch.Tensor, outputs: torch.Tensor
    ) -> None:
        """The attention's input has the next token's code times `gains`, and after the embedding the row's own code.

        `outputs` are what a unit of the residual adds to the logits of the tokens with those `embeddings`.
        """
        mixer, size, device, width = self._mixer, self._mixer.head_dim, weights.device, embeddings.shape[1]
        q, k, v = (
            weights[each.weight][: self.code_width].zero_() for each in (mixer.q_proj, mixer.k_proj, mixer.v_proj)
        )
        next_code = (torch.eye(self.code_width, 2 * width) / gains[: self.code_width, None]).to(device)
        own_code = torch.eye(2 * width)[width : width + self.key_width].to(device) / own_size
        gain = (_MATCH_SCORE * size**0.5 / self.key_width) ** 0.5
        q.unflatten(0, (self.heads, size))[:, self._columns] = gain * next_code[: self.key_width]
        k.unflatten(0, (self.heads, size))[:, self._columns] = gain * own_code
        v.copy_(next_code)
        votes = regression(outputs, functional.rms_norm(embeddings[:, : self.code_width], [self.code_width]))
        weights[mixer.o_proj.weight][:, : self.code_width] = (votes.T * _VOTE / self.code_width).to(device)
