"""The devices to test on. Where there is a GPU, `pytest -k gpu` runs its cases alone."""

import contextlib

from forerun import ArgumentError
from forerun.backends.devices import torch_device

TORCH_DEVICES = ["torch-cpu"]
with contextlib.suppress(ArgumentError):
    torch_device("gpu")
    TORCH_DEVICES.append("gpu")
DEVICES = ["cpu", *TORCH_DEVICES]
