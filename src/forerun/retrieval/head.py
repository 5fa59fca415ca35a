"""The layers between a pooled vector and a model's result. They are too small to be worth a pass."""

from collections.abc import Sequence

import numpy as np

from forerun.checkpoint.pipeline import Dense
from forerun.checkpoint.types import Floats
from forerun.engine.prefill import PrefillRequest
from forerun.errors import ModelError


class Head:
    def __init__(self, layers: Sequence[Dense], width: int, model: str) -> None:
        self._model = model
        self._layers = []
        for weight, bias, tanh in layers:
            if weight.shape[1:] != (width,) or (bias and bias.shape != weight.shape[:1]):
                raise ModelError(f"{model} does not match its config: {weight.name} is {list(weight.shape)}.")
            width = weight.shape[0]
            self._layers.append((weight.floats(), bias.floats() if bias else np.float32(0), tanh))
        self.width = width

    def __call__(self, finished: PrefillRequest) -> Floats:
        if finished.error:
            raise finished.error
        vector = finished.results[0]
        for weight, bias, tanh in self._layers:
            vector = np.einsum("oi,i->o", weight, vector) + bias  # BLAS would sum by its threads' shares
            vector = np.tanh(vector) if tanh else vector
        if not np.isfinite(vector).all():
            raise ModelError(f"{self._model} gave a result that is not finite. Its weights may be damaged.")
        return vector
