"""Light operations give the same bits inside the tasks of a product as in stages of their own."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.backends import graph
from forerun.backends.cpu import CpuBackend
from forerun.backends.graph import KvCache, Linear
from forerun.backends.thread_tuner import ThreadTuner
from forerun.checkpoint.tensor import Tensor
from forerun.checkpoint.types import WeightType
from support.gguf_files import random_weights
from support.networks import Loaded, network_of

WIDTH, MOST_ROWS = 768, 140


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """Makes a network whose operations each read `between(...)` of the one before."""
    folder, names = tmp_path_factory.mktemp("tensors"), itertools.count()

    def build(head_dim, heads, between, layers=2):
        rng = np.random.default_rng(0)

        def stored(data, shape, weight_type):
            data.tofile(path := folder / str(next(names)))
            return Tensor.in_file(path.name, shape, path, 0, weight_type)

        def floats(*shape):
            return stored(rng.normal(size=shape).astype(np.float32), shape, WeightType.F32)

        def linear(x, channels, weight_type=WeightType.Q8_0):
            weights = stored(random_weights(weight_type, channels, x.width, rng), (channels, x.width), weight_type)
            return between(Linear(weights)(x))

        def rotated(x):
            normed = between(graph.rms_norm(x, floats(head_dim), 1e-6))
            return between(graph.rope(normed, np.geomspace(1, 1e-3, head_dim // 4, dtype=np.float32), head_dim))

        x = graph.embed(floats(MOST_ROWS, WIDTH))
        for _ in range(layers):
            h = between(graph.rms_norm(x, floats(WIDTH), 1e-6))
            queries, gates = linear(h, heads * head_dim), linear(h, heads * head_dim)
            keys, values = linear(h, head_dim, WeightType.Q6_K), linear(h, head_dim, WeightType.F16)
            mixed = between(graph.attention(rotated(queries), KvCache(rotated(keys), values, 1), 0.1))
            x = between(x + between(linear(between(mixed * graph.sigmoid(gates)), WIDTH) * 0.25))
            x = linear(between(graph.silu(linear(x, WIDTH)) * linear(x, WIDTH)), WIDTH, WeightType.Q4_K)
        return network_of(x)

    return build


def together(x):
    return x


def apart(x):
    return graph.concat(x)  # a copy, which nothing can follow


def run(loaded, rows):
    return loaded.run(list(range(rows)), 0, range(3), {"out": rows})["out"]


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    shape=st.sampled_from([(24, 4), (64, 9), (80, 8), (96, 3), (256, 2), (576, 1)]),
    rows=st.lists(st.integers(1, 9) | st.integers(1, MOST_ROWS), min_size=2, max_size=3),
    threads=st.sampled_from([1, 2, 7, 64]),
)
def test_no_bit_changes(network, shape, rows, threads):
    expected = run(Loaded(CpuBackend(1), network(*shape, apart), "f32", 3), max(rows))
    assert 0 < expected.std() < np.inf
    fused = Loaded(CpuBackend(threads), network(*shape, together), "f32", 3)
    fused.program._tuners = [ThreadTuner([threads])] * 2
    for count in rows:
        assert run(fused, count).tobytes() == expected[:count].tobytes()


def test_a_layer_has_stages_only_for_its_heavy_work(network):
    def stages(layers):
        loaded = Loaded(CpuBackend(2), network(64, 8, together, layers), "f32", 3)
        loaded.program.pool.start_trace()
        run(loaded, MOST_ROWS)
        return len(loaded.program.pool.finish_trace())

    assert stages(3) - stages(2) == len(["norm", "q, k and v", "cache", "attention", "output", "gate and up", "down"])
