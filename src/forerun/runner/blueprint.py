"""All that can be known of a model, and checked, before its weights are loaded."""

import os
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

from forerun.checkpoint.quantize import with_native_types, with_quant
from forerun.checkpoint.source import Checkpoint, open_checkpoint
from forerun.checkpoint.tensor import WeightType
from forerun.errors import ArgumentError, ForerunWarning
from forerun.models.decoder import Decoder
from forerun.models.families import build_network
from forerun.options import SamplingOptions, check_option
from forerun.text.loading import load_tokenizer
from forerun.text.tokenizer import Tokenizer

_MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Blueprint:
    checkpoint: Checkpoint
    network: Decoder
    tokenizer: Tokenizer

    @classmethod
    def open(cls, model: str | os.PathLike[str], quant: str | None, *, to_run: bool = True) -> Self:
        """`to_run` also converts the weight types that have no kernels."""
        checkpoint = with_quant(open_checkpoint(model), quant)
        if to_run:
            checkpoint = with_native_types(checkpoint)
        network = build_network(checkpoint)
        return cls(checkpoint, network, load_tokenizer(checkpoint, network.config.vocab_size))

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.network.tensors)

    @property
    def matrix_types(self) -> list[WeightType]:
        """The commonest first."""
        counts = Counter(tensor.type for tensor in self.network.tensors if len(tensor.shape) > 1)
        return [weight_type for weight_type, _ in counts.most_common()]

    def kv_bytes_per_token(self, kv_type: str) -> int:
        return self.network.kv_values_per_token() * {"f16": 2, "f32": 4}[kv_type]

    def sampling_defaults(self) -> dict[str, Any]:
        """What the model's generation config asks for. One that says nothing means greedy."""
        config = self.checkpoint.generation_config
        defaults = {}
        for name in _MODEL_DEFAULTS:
            try:
                if (value := check_option(SamplingOptions, name, config.get(name))) is not None:
                    defaults[name] = value
            except ArgumentError as error:
                warnings.warn(f"Ignoring a default of {self.checkpoint.name}: {error}", ForerunWarning, stacklevel=2)
        if config.get("do_sample") is False:
            defaults["temperature"] = 0.0
        elif config.get("do_sample"):
            defaults.setdefault("temperature", 1.0)
        return defaults
