"""Turns a model's graph into a list of a back end's operations, fused, and for no more rows than are wanted.

Most tokens of a prompt only fill caches. So an operation runs for every token only if some cache or recurrent state
depends on it, and otherwise for the rows of the outputs that do.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from forerun.backends.fusion import fuse
from forerun.backends.graph import KvCache, Rows, in_order
from forerun.backends.ops import Ops, Value
from forerun.backends.state import KvLayer, kv_layer_of, state_bytes_of

Demand: TypeAlias = frozenset[str] | None  # the outputs whose rows are needed; None for all rows

# These have no input, or a row depends on those before it, or they choose rows themselves.
_ON_ALL_ROWS = {
    "input",
    "embed",
    "embed_from_file",
    "rope_angles",
    "position_scale",
    "convolve",
    "delta_rule",
    "selective_scan",
    "block_convolve",
    "store",
    "store_keys",
    "select",
    "unselected",
}
# These need every row of the inputs at these places: their keys and values.
_ATTENDING = {
    "attention": (1, 2),
    "block_attention": (1, 2),
    "full_attention": (1, 2),
    "latent_attention": (1,),
    "sparse_attention": (1,),
    "choose_keys": (1,),
}


class Instruction(NamedTuple):
    """A call of the method of `Ops` with this name. Values are numbered."""

    operation: str
    inputs: tuple[int, ...]
    arguments: Mapping[str, Any]
    results: tuple[int, ...]


def _demands(nodes: Sequence[Rows], outputs: Mapping[str, Rows]) -> dict[Rows, Demand]:
    demands: dict[Rows, Demand] = dict.fromkeys(nodes, frozenset())

    def need(node: Rows, more: Demand) -> None:
        known = demands[node]
        demands[node] = None if known is None or more is None else known | more

    for name, node in outputs.items():
        need(node, frozenset([name]))
    for node in reversed(nodes):
        if node.operation in _ON_ALL_ROWS:
            need(node, None)
        for index, source in enumerate(node.inputs):
            need(source, _demand_on_input(node, index, demands[node]))
    for node in nodes:
        if node.operation == "part":  # all parts come from one call
            demands[node] = demands[node.inputs[0]]
    return demands


def _demand_on_input(node: Rows, index: int, own: Demand) -> Demand:
    return None if index in _ATTENDING.get(node.operation, ()) else own


class _Recorder:
    def __init__(self, nodes: Sequence[Rows], outputs: Mapping[str, Rows]) -> None:
        self.instructions: list[Instruction] = []
        self.kv_layers: list[KvLayer] = []
        self._demands = _demands(nodes, outputs)
        self._values: dict[tuple[Rows, Demand], int] = {}
        self._value_count = 0
        self._parts: dict[Rows, tuple[int, ...]] = {}
        self._layer_of: dict[KvCache, int] = {}
        self._projections: dict[tuple[Rows, Demand], list[Rows]] = defaultdict(list)
        for node in filter(_is_plain_projection, nodes):
            self._projections[node.inputs[0], self._demands[node]].append(node)
        for node in nodes:
            self._record(node, self._demands[node])
        self.outputs = {name: self._value(node, frozenset([name])) for name, node in outputs.items()}

    def _record(self, node: Rows, rows: Demand) -> None:
        if (node, rows) in self._values:
            return
        if node.operation == "part":
            self._values[node, rows] = self._parts[node.inputs[0]][node.arguments["index"]]
            return
        inputs = [self._value(source, _demand_on_input(node, i, rows)) for i, source in enumerate(node.inputs)]
        if node.operation == "split":
            self._parts[node] = self._emit("split", inputs, node.arguments, len(node.arguments["widths"]))
        elif _is_plain_projection(node):
            # Together they quantise their input once, and wait at one barrier.
            siblings = self._projections[node.inputs[0], rows]
            layers = [sibling.arguments["layer"] for sibling in siblings]
            results = self._emit("linears", inputs, {"layers": layers}, len(siblings))
            self._values |= {(sibling, rows): result for sibling, result in zip(siblings, results, strict=True)}
        elif node.operation == "attention":
            self._values[node, rows] = self._attend(node, inputs)
        else:
            if node.operation in ("latent_attention", "sparse_attention", "choose_keys", "store", "store_keys"):
                self.kv_layers.append(kv_layer_of(node))
            [self._values[node, rows]] = self._emit(node.operation, inputs, node.arguments)

    def _attend(self, node: Rows, inputs: Sequence[int]) -> int:
        cache: KvCache = node.arguments["cache"]
        scale, sinks = node.arguments["scale"], node.arguments["sinks"]
        if cache in self._layer_of:
            assert sinks is None
            return self._emit("borrowed_attention", inputs[:1], {"layer": self._layer_of[cache], "scale": scale})[0]
        self._layer_of[cache] = len(self.kv_layers)
        self.kv_layers.append(kv_layer_of(node))
        arguments = {"kv_heads": cache.heads, "scale": scale, "window": cache.window, "sinks": sinks}
        return self._emit("attention", inputs, arguments)[0]

    def _value(self, node: Rows, rows: Demand) -> int:
        """Just these rows of it."""
        if (node, rows) not in self._values:
            assert rows is not None
            computed = self._values[node, self._demands[node]]
            [self._values[node, rows]] = self._emit("select", [computed], {"outputs": tuple(sorted(rows))})
        return self._values[node, rows]

    def _emit(
        self, operation: str, inputs: Sequence[int], arguments: Mapping[str, Any], result_count: int = 1
    ) -> tuple[int, ...]:
        results = tuple(range(self._value_count, self._value_count + result_count))
        self._value_count += result_count
        self.instructions.append(Instruction(operation, tuple(inputs), arguments, results))
        return results


def _is_plain_projection(node: Rows) -> bool:
    return node.operation == "linear" and len(node.inputs) == 1


def _store(stored: Rows | KvCache, outputs: Mapping[str, Rows]) -> Rows:
    if isinstance(stored, Rows):
        return Rows("store", stored.width, (stored,))
    # A cache group of its own could change which group a KV budget limits, and so the text.
    attending = (node for node in in_order(list(outputs.values())) if node.operation == "attention")
    windows = {node.arguments["cache"].window for node in attending}
    arguments = {"kv_heads": stored.heads, "window": 0 if 0 in windows else max(windows, default=0)}
    return Rows("store_keys", stored.keys.width, (stored.keys, stored.values), arguments)


class Recording:
    """A network as back ends load it. Each of `stored` is one more KV layer, for Program.read_rows() or for a guest."""

    def __init__(self, outputs: Mapping[str, Rows], stored: Sequence[Rows | KvCache] = ()) -> None:
        roots = fuse([*outputs.values(), *(_store(each, outputs) for each in stored)])
        nodes = in_order(roots)
        recorder = _Recorder(nodes, dict(zip(outputs, roots, strict=False)))
        self.outputs = tuple(outputs)
        self.instructions = recorder.instructions
        self.kv_layers = recorder.kv_layers
        self.state_bytes = sum(map(state_bytes_of, nodes))  # of recurrent state, for each sequence
        self.left_in_files = {node.arguments["stored"] for node in nodes if node.operation == "embed_from_file"}
        self._output_values = recorder.outputs
        self._last_reader = {value: index for index, each in enumerate(self.instructions) for value in each.inputs}

    def forward(self, ops: Ops[Value]) -> dict[str, Value]:
        values: dict[int, Value] = {}
        for index, (operation, inputs, arguments, results) in enumerate(self.instructions):
            result = getattr(ops, operation)(*(values[each] for each in inputs), **arguments)
            values.update(zip(results, result if operation in ("linears", "split") else [result], strict=True))
            for value in inputs:
                if self._last_reader[value] == index:  # a back end that computes at once gets the memory back
                    values.pop(value, None)
        return {name: values[value] for name, value in self._output_values.items()}

    def step_bytes(self, scored_tokens: int | None = None) -> float:
        """Of the matrices that one row reads, with logits for so many tokens or for all."""
        return sum(_matrix_bytes(instruction, scored_tokens) for instruction in self.instructions)


def _matrix_bytes(instruction: Instruction, scored_tokens: int | None) -> float:
    match instruction.operation, instruction.arguments:
        case "linear", {"layer": layer}:
            tensors = [layer.weight]
        case "linears", {"layers": layers}:
            tensors = [layer.weight for layer in layers]
        case "glu", {"gate": gate, "up": up}:
            tensors = [gate.weight, up.weight]
        case "linear_by_head", {"weights": weights}:
            tensors = [weights]
        case "experts", {"experts": experts, "routing": routing}:
            tensors = [tensor for expert in experts[: routing.active] for tensor in expert]
        case "logits", {"table": table}:
            tensors = [table if scored_tokens is None else table.rows(0, min(table.shape[0], scored_tokens))]
        case _:
            tensors = []
    return float(sum(tensor.nbytes for tensor in tensors))
