"""Rewrites a graph so that plain operations run inside the kernels beside them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from forerun.backends.graph import Gating, Rows, in_order

# These can add a residual as they store their results. It is one more input, after so many.
_INPUTS_BEFORE_RESIDUAL = {"linear": 1, "experts": 2}


class _Fuser:
    def __init__(self, roots: Sequence[Rows]) -> None:
        nodes = in_order(roots)
        uses = Counter([*roots, *(source for node in nodes for source in node.inputs)])
        self._shared: set[Rows] = set()  # what others read too cannot vanish into one reader
        self._angles: dict[tuple[bytes, float], Rows] = {}
        self.fused: dict[Rows, Rows] = {}
        for node in nodes:
            self.fused[node] = self._fuse(replace(node, inputs=tuple(self.fused[each] for each in node.inputs)))
            if uses[node] > 1:
                self._shared.add(self.fused[node])

    def _fuse(self, node: Rows) -> Rows:
        match node.operation:
            case "add":
                return self._sum(node)
            case "multiply":
                return self._product(node)
            case "activate" if node.arguments["kind"] == "silu" and self._is_own(node.inputs[0], "convolve"):
                [convolved] = node.inputs
                if not convolved.arguments["silu"]:
                    return replace(convolved, arguments={**convolved.arguments, "silu": True})
            case "rope_angles":
                key = (node.arguments["frequencies"].tobytes(), node.arguments["scale"])
                return self._angles.setdefault(key, node)
        return node

    def _is_own(self, node: Rows, operation: str) -> bool:
        return node.operation == operation and node not in self._shared

    def _sum(self, node: Rows) -> Rows:
        first, second = node.inputs
        return self._with_residual(second, first, node) or self._with_residual(first, second, node) or node

    def _with_residual(self, node: Rows, residual: Rows, total: Rows) -> Rows | None:
        if node in self._shared or node.operation not in _INPUTS_BEFORE_RESIDUAL:
            return None
        count = _INPUTS_BEFORE_RESIDUAL[node.operation]
        if len(node.inputs) > count:
            # It has one already: x + (shared expert + experts) becomes (x + shared expert) + experts.
            residual = self._sum(replace(total, inputs=(residual, node.inputs[count])))
        return replace(node, inputs=(*node.inputs[:count], residual), serial=total.serial)

    def _product(self, node: Rows) -> Rows:
        for x, activated in (node.inputs, node.inputs[::-1]):
            if not self._is_own(activated, "activate") or x.width < node.width:
                continue
            [gate] = activated.inputs
            kind = activated.arguments["kind"]
            if kind not in get_args(Gating):
                continue
            if gate.width == x.width and self._are_projections_of_one_input(gate, x):
                layers = {"gate": gate.arguments["layer"], "up": x.arguments["layer"]}
                return replace(node, operation="glu", inputs=x.inputs, arguments=layers | {"activation": kind})
            return replace(node, operation="gate", inputs=(x, gate), arguments={"activation": kind})
        return node

    def _are_projections_of_one_input(self, first: Rows, second: Rows) -> bool:
        are_linear = self._is_own(first, "linear") and self._is_own(second, "linear")
        return are_linear and len(first.inputs) == 1 and first.inputs == second.inputs


def fuse(roots: Sequence[Rows]) -> list[Rows]:
    """The same roots, of a graph with fewer operations."""
    fused = _Fuser(roots).fused
    return [fused[root] for root in roots]
