"""Fusing and pruning change no result, and leave few operations on few rows."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from forerun.backends import graph
from forerun.backends.devices import open_backend
from forerun.backends.graph import Expert, KvCache, Linear, Routing
from forerun.backends.recorder import Recording
from forerun.checkpoint.tensor import Tensor
from forerun.checkpoint.types import WeightType
from forerun.models.model_spec import ModelSpec
from support.devices import DEVICES
from support.networks import Loaded

WIDTH, ROWS = 24, 9
ACTIVATIONS = {
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x) ** 2,
}


@pytest.fixture(scope="module")
def tensor(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("tensors"), itertools.count()

    def make(*shape, values=None):
        path = folder / str(name := next(names))
        values = np.random.default_rng(name).normal(0, shape[-1] ** -0.5, shape) if values is None else values
        np.asarray(values, np.float32).tofile(path)
        return Tensor.in_file(path.name, shape, path, 0, WeightType.F32)

    return make


def values(tensor):
    return torch.tensor(tensor.floats(), dtype=torch.float64)


def run(recording, device, wanted, rows=ROWS):
    program = Loaded(open_backend(device, 1), recording, "f32", 2)
    return program.run(list(range(rows)), 0, [0, 1], wanted)


def attended(q, k, v, window=0):
    visible = torch.ones(ROWS, ROWS, dtype=torch.bool).tril()
    visible = visible.triu(1 - window) if window else visible
    return (0.3 * q @ k.T).masked_fill(~visible, -torch.inf).softmax(1) @ v


STEPS = [
    "linear",
    "residual",
    "swiglu",
    "geglu",
    "add",
    "multiply",
    "scale",
    "cap",
    "column",
    "experts",
    "attend",
    "borrow",
]


@settings(max_examples=120)
@given(data=st.data(), device=st.sampled_from(DEVICES))
def test_any_graph_gives_what_its_operations_do_one_by_one(tensor, data, device):
    table = tensor(ROWS, WIDTH)
    known, caches = [(graph.embed(table) * 3, values(table) * 3)], []

    def any_known():
        return data.draw(st.sampled_from(known[::-1]))

    def projected(x, value, width=WIDTH):
        weight = tensor(width, WIDTH)
        return Linear(weight)(x), value @ values(weight).T

    for step in data.draw(st.lists(st.sampled_from([*STEPS, *ACTIVATIONS]), min_size=1, max_size=9)):
        (x, a), (y, b) = any_known(), any_known()
        p, c = projected(x, a)
        if step in ACTIVATIONS:
            new = y * graph.activate(x, step), b * ACTIVATIONS[step](a)
        elif step == "column":
            gate, g = projected(x, a, 1)
            new = graph.sigmoid(gate) * y + x * gate, g.sigmoid() * b + a * g
        elif step == "experts":
            expert, (router, _) = Expert(*(tensor(WIDTH, WIDTH) for _ in range(3))), projected(x, a, 1)
            gate, up, down = map(values, expert)
            routed = graph.experts(x, router, [expert], Routing(1, sigmoid=False, normalize=True))
            new = routed, (functional.silu(a @ gate.T) * (a @ up.T)) @ down.T
        elif step in ("attend", "borrow"):
            if step == "attend" or not caches:
                window = data.draw(st.sampled_from([0, 3]))
                caches.append((KvCache(p, y, 1, window), (c, b, window)))
            new = graph.attention(x, caches[-1][0], 0.3), attended(a, *caches[-1][1])
        else:
            up, u = projected(x, a)
            new = {
                "linear": (p, c),
                "residual": (y + p, b + c),
                "swiglu": (graph.silu(p) * up, functional.silu(c) * u),
                "geglu": (graph.activate(p, "gelu_tanh") * up, ACTIVATIONS["gelu_tanh"](c) * u),
                "add": (x + y, a + b),
                "multiply": (x * y, a * b),
                "scale": (0.7 * x, 0.7 * a),
                "cap": (graph.cap(x, 0.5), 0.5 * (a / 0.5).tanh()),
            }[step]
        known.append(new)

    outputs = {"last": known[-1], "other": any_known()}
    wanted = {name: data.draw(st.integers(0, ROWS)) for name in outputs}
    results = run(Recording({name: rows for name, (rows, _) in outputs.items()}), device, wanted)
    for name, (_, expected) in outputs.items():
        tolerance = 1e-4 * max(1, float(expected.abs().max()))
        np.testing.assert_allclose(results[name], expected[ROWS - wanted[name] :], atol=tolerance)


@pytest.mark.parametrize("device", DEVICES)
def test_a_cap_leaves_a_logit_that_was_left_out(tensor, device):
    table = tensor(1, 4, values=[-np.inf, -1e9, 0.5, np.inf])
    [capped] = run(Recording({"out": graph.cap(graph.embed(table), 30)}), device, {"out": 1}, rows=1)["out"]
    np.testing.assert_allclose(capped, [-np.inf, -30, 30 * np.tanh(0.5 / 30), 30], rtol=1e-6)


@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh"])
def test_activations_are_exact_to_rounding_over_their_whole_range(tensor, kind):
    table = tensor(1, 40001, values=np.linspace(-20, 20, 40001))
    [found] = run(Recording({"out": graph.activate(graph.embed(table), kind)}), "cpu", {"out": 1}, rows=1)["out"]
    np.testing.assert_allclose(found, ACTIVATIONS[kind](values(table).double())[0], rtol=3e-7, atol=4e-7)


@pytest.mark.parametrize("variant", ["llama", "qwen3_5_moe", "glm4_moe", "deepseek_v3"])
def test_no_sum_product_or_activation_of_a_layer_is_left_unfused(tiny, variant):
    operations = Counter(each.operation for each in ModelSpec.open(tiny(variant), None).backbone.instructions)
    assert not operations.keys() & {"add", "multiply", "activate"}
    assert operations["rope_angles"] == 1


def test_the_last_layer_computes_only_keys_and_values_for_all_rows(tiny):
    selected, on_all_rows = set(), []
    for each in ModelSpec.open(tiny(), None).backbone.instructions:
        if each.operation == "select" or (each.inputs and each.inputs[0] in selected):
            selected |= set(each.results)
        elif each.operation == "linears":
            on_all_rows.append([layer.weight.name.split(".")[-2] for layer in each.arguments["layers"]])
        elif each.operation in ("glu", "logits"):
            on_all_rows.append(each.operation)
    assert on_all_rows == [["q_proj", "k_proj", "v_proj"], "glu", ["k_proj", "v_proj"]]
