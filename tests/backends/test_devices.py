"""The PyTorch back end as a product."""

import gc
import subprocess
import sys
import types
import weakref

import numpy as np
import pytest
import torch

from forerun import LLM, ArgumentError, NotEnoughMemoryError
from forerun.backends import devices
from forerun.backends.pytorch import backend, slabs, weights
from forerun.backends.pytorch.rowwise import DeviceRows, RowOps
from support.devices import TORCH_DEVICES
from support.drafting import FEW_TOKENS
from support.eagle3 import Head
from support.tiny import VARIANTS, random_ids, reference_logits
from support.training import train

FAMILIES = ["llama", "qwen3_5", "deepseek_v3", "glm4_moe"]


@pytest.fixture(params=TORCH_DEVICES)
def device(request):
    return request.param


@pytest.fixture
def meta(monkeypatch):
    """A device that holds no values: mixing it with the CPU, or reading from it, raises. Gives the copies made."""
    copies = []

    def to_host(tensors):
        assert {tensor.device.type for tensor in tensors} == {"meta"}
        copies.append(len(tensors))
        return [np.zeros(tensor.shape, np.float32) for tensor in tensors]

    monkeypatch.setattr(devices, "torch_device", lambda name: torch.device("meta"))
    monkeypatch.setattr(backend, "to_host", to_host)
    return copies


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)


def test_the_default_path_imports_no_torch(tiny):
    done = python(
        "import sys, forerun.cli.main, forerun.server.app\n"
        f"llm = forerun.LLM({str(tiny(head_layers=1))!r}, kv_budget=128)\n"
        "llm.generate('Hello', max_tokens=9, spec_type='mtp')\n"
        "print('torch' in sys.modules)"
    )
    assert done.stdout == "False\n", done.stderr


@pytest.mark.parametrize("command", [["run", "{}", "Hi", "--device", "gpu"], ["train-head", "{}", "{}.gguf"]])
def test_a_missing_extra_is_named(tiny, command):
    arguments = ["forerun", *(part.format(tiny()) for part in command)]
    done = python(f"import sys, forerun.cli.main as m; sys.modules['torch'] = None; sys.argv = {arguments}; m.main()")
    assert done.returncode == 2
    assert "pip install 'forerun[torch]'" in done.stderr


@pytest.mark.parametrize("name", ["cuda:99", "xpu:99", "npu:99"])
def test_a_missing_device_is_named(tiny, name):
    with pytest.raises(ArgumentError, match=f"The device {name} cannot be used"):
        LLM(tiny(), device=name)


def test_gpu_passes_over_a_broken_accelerator_and_never_probes_an_npu(tiny, monkeypatch):
    model, probed = tiny(), []  # made first: transformers looks for NPUs too

    def broken(kind):
        def is_available():
            probed.append(kind)
            raise RuntimeError("the driver is too old")

        return is_available

    monkeypatch.setitem(sys.modules, "torch_npu", types.ModuleType("torch_npu"))
    monkeypatch.setattr(torch, "npu", types.SimpleNamespace(is_available=None), raising=False)
    for kind in ("cuda", "mps", "xpu", "npu"):
        monkeypatch.setattr(getattr(torch, kind), "is_available", broken(kind))
    assert LLM(model, device="torch-cpu").generate("Hi", max_tokens=2).token_ids
    assert not probed
    with pytest.raises(ArgumentError, match=r"cuda failed \(the driver is too old\); mps failed"):
        LLM(model, device="gpu")
    assert probed == ["cuda", "mps", "xpu"]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_same_tokens_with_drafts_in_a_batch_and_from_a_warm_cache(tiny, device, family):
    model, prompts = tiny(family, head_layers=1), [random_ids(length) for length in (150, 7, 70)]
    options = {"max_tokens": 16, "temperature": 1, "seed": 3, **FEW_TOKENS}
    native = LLM(model, kv_type="f32", spec_type="none").generate_batch(prompts, **options)
    expected, llm = [reply.token_ids for reply in native], LLM(model, device=device, kv_type="f32")
    assert [llm.generate(prompt, spec_type="none", **options).token_ids for prompt in prompts] == expected
    again = llm.generate_batch(prompts, spec_type="mtp", spec_n_max=3, **options)
    assert [reply.token_ids for reply in again] == expected
    assert again[0].timings.cache_n > 100
    assert 0 < sum(r.timings.draft_n_accepted for r in again) < sum(r.timings.draft_n for r in again)


@pytest.mark.parametrize("kind", ["draft-simple", "draft-eagle3", "draft-mtp"])
def test_the_drafter_lands_on_the_targets_device(tiny, tmp_path, meta, kind):
    target = tiny(head_layers=1, num_hidden_layers=5)
    draft = {"draft-simple": tiny(), "draft-eagle3": Head().save(tmp_path / "head", "safeailab")}.get(kind)
    llm = LLM(target, device="cuda:1", spec_type=kind, spec_draft_model=draft)
    meta.clear()
    timings = llm.generate(random_ids(20), max_tokens=9, spec_n_max=2).timings
    target_passes = timings.predicted_n - timings.draft_n_accepted
    assert len(meta) >= target_passes + timings.draft_n > target_passes


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_makes_one_copy_to_the_host(tiny, meta, family, kv_type):
    llm = LLM(tiny(family), device="gpu", kv_type=kv_type, spec_type="none")
    meta.clear()
    llm.generate_batch([random_ids(9), random_ids(30)], max_tokens=5, ignore_eos=True)
    assert len(meta) == 5


def test_quantised_weights_are_expanded_only_if_they_fit(tiny_gguf, monkeypatch):
    path = tiny_gguf(quant="q4_0")
    monkeypatch.setattr(backend, "free_memory", lambda device: 3 * path.stat().st_size)
    monkeypatch.setattr(weights.DeviceWeights, "stacked", None)
    with pytest.raises(NotEnoughMemoryError):
        LLM(path, device="torch-cpu")


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory")])
def test_a_full_device_is_a_clear_error(tiny, tmp_path, monkeypatch, error):
    def full(*arguments):
        raise error

    llm = LLM(tiny(), device="torch-cpu")
    monkeypatch.setattr(slabs.Slabs, "reach", full)
    monkeypatch.setattr(torch.Tensor, "backward", full)
    with pytest.raises(NotEnoughMemoryError, match="Lower ctx_size"):
        llm.generate("Hi")
    with pytest.raises(NotEnoughMemoryError, match="same command"):
        train(tiny(), tmp_path / "head.gguf", ticks=4)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
@pytest.mark.parametrize("spec_type", ["auto", "draft-simple"])
def test_closing_frees_the_weights_at_once(tiny, family, spec_type):
    llm = LLM(tiny(family, head_layers=1), device="torch-cpu", spec_draft_model=tiny(family))
    llm.generate(random_ids(80), max_tokens=9, spec_type=spec_type)
    held = weakref.ref(llm._engine.model.backbone.program._weights)
    gc.disable()
    try:
        llm.close()
        assert held() is None
    finally:
        gc.enable()


def test_half_precision_stays_close(tiny_gguf, device, monkeypatch):
    if device == "torch-cpu":
        monkeypatch.setattr(weights, "half_type", lambda device: torch.bfloat16)
    ids, path = random_ids(40), tiny_gguf(quant="q8_0")
    ours, native = LLM(path, device=device).logits(ids), LLM(path).logits(ids)
    assert 0 < np.linalg.norm(ours - native) < 0.08 * np.linalg.norm(native)


@pytest.mark.parametrize(
    ("name", "variant"),
    [(name, variant) for name in TORCH_DEVICES for variant in (VARIANTS if name == "gpu" else FAMILIES[:2])],
)
def test_half_precision_is_as_close_as_that_of_transformers(tiny, monkeypatch, name, variant):
    if name == "torch-cpu":
        monkeypatch.setattr(weights, "half_type", lambda device: torch.bfloat16)
    folder, ids = tiny(variant, dtype=torch.bfloat16), random_ids(100)
    theirs = reference_logits(folder, ids, dtype=torch.bfloat16, experts_implementation="eager")
    exact, ours = reference_logits(folder, ids), LLM(folder, device=name).logits(ids)
    # Medians, since rounding sends a few tokens to other experts.
    our_error, their_error = (np.median(np.linalg.norm(each - exact, axis=1)) for each in (ours, theirs))
    assert 0.1 * their_error < our_error < 1.2 * their_error


def test_a_head_that_was_trained_on_a_device_drafts_on_the_cpu(tiny, tmp_path, device):
    train(tiny(), tmp_path / "head.gguf", device=device, ticks=4)
    llm = LLM(tiny(), spec_draft_model=tmp_path / "head.gguf", spec_type="eagle3")
    assert llm.generate("Hi", max_tokens=9, ignore_eos=True).timings.draft_n


def test_an_expert_that_is_not_chosen_may_overflow():
    held = {"gate": [1.0, 1e30], "up": [1.0, 1e30], "down": [1.0, 1.0]}
    ops = RowOps(types.SimpleNamespace(stacked=lambda names: torch.tensor(held[names[0]])[:, None, None]))
    ops._route = lambda logits, routing: (torch.zeros(3, 1, dtype=torch.long), torch.ones(3, 1))
    x = DeviceRows(torch.ones(3, 1), (3,))
    assert torch.allclose(
        ops.experts(x, x, x, experts=[tuple(held)] * 2, routing=None, activation="silu", biases=None).data,
        1 + torch.nn.functional.silu(x.data),
    )
