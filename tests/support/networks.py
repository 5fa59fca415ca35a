"""Networks of a few operations, for testing kernels."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Network:
    body: object
    outputs: tuple = ("out",)

    def forward(self, ops):
        return {"out": ops.select(self.body(ops), "out")}


def rounded_to_int8(x):
    blocks = x.reshape(len(x), -1, 32)
    scales = np.abs(blocks).max(axis=2, keepdims=True) / np.float32(127)
    inverse = np.divide(1, scales, out=np.zeros_like(scales), where=scales > 0)
    return (np.rint(blocks * inverse).astype(np.float64) * scales).reshape(x.shape)
