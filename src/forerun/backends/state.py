"""What a network keeps for each sequence, as its graph shows it."""

from collections.abc import Sequence
from typing import NamedTuple

from forerun.backends.graph import Rows
from forerun.backends.ops import UNDO_TOKENS
from forerun.checkpoint.types import Floats

_FLOAT_BYTES = 4


class Rotation(NamedTuple):
    first_column: int  # of a key, where its rotated pairs begin
    frequencies: Floats


class KvLayer(NamedTuple):
    heads: int  # of its queries; 0 if its rows are only stored
    kv_heads: int
    key_dim: int
    value_dim: int = 0  # 0 if the values are part of the keys
    window: int = 0
    rotation: Rotation | None = None  # None if its keys say nothing of their positions
    chosen: int = 0  # how many keys a query attends to, if an indexer chooses them

    @property
    def is_for_guest(self) -> bool:
        return not self.heads and self.value_dim > 0

    @property
    def values(self) -> int:
        """For each token."""
        return self.kv_heads * (self.key_dim + self.value_dim)


class KvGroup(NamedTuple):
    """The KV layers that have one window, and so share pages. A layer that borrows another's is in no group."""

    window: int  # 0 if they see the whole text
    layers: dict[int, KvLayer]  # by their numbers in the network

    @property
    def values(self) -> int:
        """For each token."""
        return sum(layer.values for layer in self.layers.values())


def kv_groups(layers: Sequence[KvLayer]) -> list[KvGroup]:
    """In the order that back ends number them."""
    groups: dict[int, KvGroup] = {}
    for index, layer in enumerate(layers):
        groups.setdefault(layer.window, KvGroup(layer.window, {})).layers[index] = layer
    return list(groups.values())


def _rotation_of(keys: Rows, first_column: int = 0) -> Rotation | None:
    if keys.operation == "rope":
        return Rotation(first_column, keys.inputs[1].arguments["frequencies"])
    if keys.operation == "concat":
        last = keys.inputs[-1]
        return _rotation_of(last, first_column + (keys.width - last.width) // keys.arguments["runs"])
    if keys.operation == "scale":
        return _rotation_of(keys.inputs[0], first_column)
    # Eviction turns cached keys to new positions, which it cannot do through a norm's gains.
    assert all(source.operation != "rope" for source in keys.inputs), "RoPE must be the last step of a key"
    return None


def kv_layer_of(node: Rows) -> KvLayer:
    if node.operation == "store":
        return KvLayer(0, 1, node.width)
    if node.operation == "store_keys":
        (keys, values), heads = node.inputs, node.arguments["kv_heads"]
        window = node.arguments["window"]
        return KvLayer(0, heads, keys.width // heads, values.width // heads, window, _rotation_of(keys))
    queries, keys = node.inputs[:2]
    if node.operation == "choose_keys":
        return KvLayer(0, 1, keys.width)
    if node.operation in ("latent_attention", "sparse_attention"):
        chosen = node.inputs[2].width if node.operation == "sparse_attention" else 0
        return KvLayer(queries.width // keys.width, 1, keys.width, rotation=_rotation_of(keys), chosen=chosen)
    cache = node.arguments["cache"]
    key_dim = keys.width // cache.heads
    value_dim = cache.values.width // cache.heads
    return KvLayer(queries.width // key_dim, cache.heads, key_dim, value_dim, cache.window, _rotation_of(keys))


def state_bytes_of(node: Rows) -> int:
    """A recurrent operation holds its settled state, and a log of the tokens that it may have to take back."""
    if node.operation == "convolve":
        taps: int = node.arguments["taps"].shape[1]
        return _FLOAT_BYTES * node.width * (taps + UNDO_TOKENS)
    if node.operation == "delta_rule":
        rule = node.arguments["rule"]
        key_dim: int = rule.key_dim
        logged = len(rule.key_head_of) * key_dim + node.width
        return _FLOAT_BYTES * (key_dim * node.width + UNDO_TOKENS * logged)
    if node.operation == "selective_scan":  # its log goes back to the start of a chunk, of as many tokens again
        size: int = node.arguments["scan"].key_dim
        return _FLOAT_BYTES * (size * node.width + 2 * UNDO_TOKENS * sum(each.width for each in node.inputs))
    return 0
