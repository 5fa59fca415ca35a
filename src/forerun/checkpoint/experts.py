"""Experts are stored one by one or in stacks. Models see them one by one."""

import re
from collections.abc import Iterator, Mapping

from forerun.checkpoint.tensor import Tensor
from forerun.errors import ModelError

MAX_EXPERTS = 1024
SINGLE_EXPERT = re.compile(r"(.+\.experts)\.\d+\.(\w+\.weight)")
_STACK = re.compile(r"(.+\.experts)\.(gate|up|down|gate_up)_proj(\.weight)?")
_MAX_TENSORS = 1 << 17  # about twice as many as the largest models have


def _views(stack: Tensor, prefix: str, roles: list[str]) -> Iterator[Tensor]:
    count, rows, columns = stack.shape
    for index, matrix in enumerate(stack.reshaped(count * len(roles), rows // len(roles), columns).unstacked()):
        yield matrix.renamed(f"{prefix}.{index // len(roles)}.{roles[index % len(roles)]}_proj.weight")


def unstack_experts(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A fused stack has each expert's gate rows first. A malformed one is left for the model to refuse."""
    single: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        match = _STACK.fullmatch(name)
        roles = match[2].split("_") if match else []
        if match and len(tensor.shape) == 3 and tensor.shape[0] <= MAX_EXPERTS and tensor.shape[1] % len(roles) == 0:
            single |= {view.name: view for view in _views(tensor, match[1], roles)}
        else:
            single[name] = tensor
        if len(single) > _MAX_TENSORS:
            raise ModelError(f"{tensor.path} is damaged: it claims over {_MAX_TENSORS:,} tensors. Download it again.")
    return single
