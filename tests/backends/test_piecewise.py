"""Light operations give the same bits inside the tasks of a product as in stages of their own."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.backends import graph
from forerun.backends.cpu import CpuBackend
from forerun.backends.graph import DeltaRule, KvCache, Linear
from forerun.backends.ops import Recurrence, Segment
from forerun.backends.thread_tuner import ThreadTuner
from forerun.checkpoint.tensor import Tensor
from forerun.checkpoint.types import WeightType
from support.gguf_files import random_weights
from support.networks import network_of

WIDTH, MOST_ROWS, MOST_SEGMENTS = 768, 140, 4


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

        decay = stored(np.full(3, -0.1, np.float32), (3,), WeightType.F32)
        x = graph.embed(floats(MOST_ROWS, WIDTH))
        for _ in range(layers):
            h = between(graph.rms_norm(x, floats(WIDTH), 1e-6))
            queries, gates = linear(h, heads * head_dim), linear(h, heads * head_dim)
            keys, values = linear(h, head_dim, WeightType.Q6_K), linear(h, head_dim, WeightType.F16)
            mixed = between(graph.attention(rotated(queries), KvCache(rotated(keys), values, 1), 0.1))
            rule = DeltaRule(1, 32, [0, 0, 0], decay, floats(3))
            recalled = graph.delta_rule(linear(h, 64 + 3 * 80), linear(h, 3), linear(h, 3), rule)
            recalled = between(graph.rms_norm(between(recalled), floats(80), 1e-6))
            x = between((x + linear(recalled, WIDTH, WeightType.F16)) * 0.5)  # or fusion would reorder the two sums
            x = between(x + between(linear(between(mixed * graph.sigmoid(gates)), WIDTH) * 0.25))
            x = linear(between(graph.silu(linear(x, WIDTH)) * linear(x, WIDTH)), WIDTH, WeightType.Q4_K)
        return network_of(x)

    return build


def together(x):
    return x


def apart(x):
    return graph.concat(x)  # a copy, which nothing can follow


def load(network, threads):
    program = CpuBackend(threads).load(network, "f32", [3 * MOST_SEGMENTS], MOST_SEGMENTS)
    program._tuners = [ThreadTuner([threads])] * 2
    return program


def run(program, batch):
    """Each segment has so many rows, and wants so many of them."""
    segments = [
        Segment(range(rows), 0, [(0, range(3 * i, 3 * i + 3))], {"out": min(rows, wanted)}, Recurrence(i, 0, rows))
        for i, (rows, wanted) in enumerate(batch)
    ]
    return program.run(segments)["out"]


counts = st.integers(0, 9) | st.integers(1, MOST_ROWS)


@settings(max_examples=16, deadline=None, derandomize=True)
@given(
    shape=st.sampled_from([(24, 4), (64, 9), (80, 8), (96, 3), (256, 2), (576, 1)]),
    others=st.lists(st.tuples(counts, counts), max_size=MOST_SEGMENTS - 1),
    threads=st.sampled_from([1, 2, 7, 64]),
)
def test_no_bit_changes(network, shape, others, threads):
    unfused, fused = load(network(*shape, apart), 1), load(network(*shape, together), threads)
    for batch in ([(1, 1)], [*others, (5, 3)], [(2, 2), (0, 0), (3, 3)]):
        expected = run(unfused, batch)
        assert 0 < expected.std() < np.inf
        assert run(fused, batch).tobytes() == expected.tobytes()


def test_a_layer_has_stages_only_for_its_heavy_work(network):
    def stages(layers):
        program = load(network(64, 8, together, layers), 2)
        program.pool.start_trace()
        run(program, [(MOST_ROWS, MOST_ROWS)])
        return len(program.pool.finish_trace())

    mixing = ["projections", "cache", "attention", "its output", "delta rule", "its output"]
    assert stages(3) - stages(2) == len(["norm", *mixing, "gate and up", "down"])
