"""Writes a trained head as GGUF: EAGLE-3 as llama.cpp has it, and MTP as a file with only that layer."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from forerun.checkpoint import gguf_settings
from forerun.checkpoint.gguf_writer import write_gguf
from forerun.checkpoint.tensor import Tensor
from forerun.checkpoint.types import WeightType, block_of
from forerun.errors import ModelError
from forerun.jobs import gguf_export
from forerun.models import eagle3
from forerun.models.model_spec import ModelSpec
from forerun.runner.trained_head import stamp
from forerun.training.heads import NewEagle3, NewHead

_WORTH_A_COPY = 0.75  # of the bytes of the target's output matrix


def _stored(tensor: Tensor, wanted: WeightType) -> Tensor:
    # The taps' columns differ in size by too much to share a block's scale.
    exact = tensor.name == "fc.weight" or tensor.shape[-1] % block_of(wanted)[0]
    return replace(tensor, type=WeightType.BF16 if exact else wanted)


def _eagle3_settings(head: NewEagle3) -> dict[str, Any]:
    keys = {
        key: head.config[ours] for key, ours in gguf_settings.settings_of(eagle3.GGUF).items() if ours in head.config
    }
    keys |= dict.fromkeys(("attention.value_length", "rope.dimension_count"), head.config["head_dim"])
    return gguf_export.under_architecture(keys | {"target_layers": head.taps}, eagle3.GGUF)


class HeadFile:
    """Is made before the training, so that what GGUF cannot say is refused at once."""

    def __init__(self, target: ModelSpec, head: NewHead) -> None:
        self._head = head
        if isinstance(head, NewEagle3):
            self._layout = eagle3.GGUF
            self._metadata = _eagle3_settings(head)
        else:
            self._layout = target.family.gguf
            try:
                self._metadata = gguf_export.settings(target.network.config, self._layout, head_layers=1)
            except ModelError as error:
                raise ModelError(f"{error} An MTP head is of its model's architecture: use --kind eagle3.") from None
        self._metadata |= stamp(target)
        with contextlib.suppress(ModelError):  # only llama.cpp needs it, and it cannot run such a target
            self._metadata |= gguf_export.tokenizer(target)

    def write(self, path: Path, tensors: Sequence[Tensor]) -> None:
        stored_as, output = WeightType.Q8_0, self._head.target.lm_head
        if isinstance(self._head, NewEagle3):
            stored_as = WeightType.Q4_0  # a step is then much cheaper, and is right nearly as often
            if _stored(output, stored_as).nbytes < _WORTH_A_COPY * output.nbytes:
                tensors = [*tensors, output.renamed("lm_head.weight")]
        stored = [_stored(tensor, stored_as) for tensor in tensors]
        written = gguf_export.to_write(stored, self._head.network.config, self._layout)
        write_gguf(path, self._layout.architecture, self._metadata, written, lambda done, total: None)
