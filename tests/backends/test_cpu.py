import os
import platform
import shutil
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from forerun import LLM, ArgumentError, _native
from support.tiny import random_ids


def test_an_instruction_set_that_the_cpu_lacks_is_refused(tiny, monkeypatch):
    monkeypatch.setenv("FORERUN_ISA", "avx1024")
    with pytest.raises(ArgumentError, match=r"avx1024.*scalar"):
        LLM(tiny())


@pytest.mark.parametrize("quant", [None, "q4_0"])
@pytest.mark.parametrize("variant", ["qwen3", "glm4_moe", "qwen3_5_moe", "qwen3_5-odd", "deepseek_v3-odd"])
def test_every_instruction_set_gives_the_same_logits(tiny, monkeypatch, variant, quant):
    results = set()
    for isa in _native.instruction_sets():
        monkeypatch.setenv("FORERUN_ISA", isa)
        results.add(LLM(tiny(variant), quant=quant).logits(random_ids(300)).tobytes())
    assert len(results) == 1


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user on x86")
@pytest.mark.parametrize(("cpu", "isa"), [("Nehalem", "scalar"), ("Haswell", "avx2")])
def test_an_older_cpu_gets_kernels_that_it_can_run(tiny_gguf, tmp_path, cpu, isa):
    model, ids = tiny_gguf("qwen3", "q4_0"), random_ids(70)
    script = (
        "import sys, numpy; from forerun import LLM, _native; "
        "print(_native.instruction_sets()[0]); llm = LLM(sys.argv[1]); "
        f"numpy.save(sys.argv[2], llm.logits({ids})); "
        "print(llm.generate('a', max_tokens=9, temperature=1, seed=1).token_ids)"
    )
    environment = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS")}
    command = ["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", script, model, tmp_path / "logits.npy"]
    printed = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    llm = LLM(model)
    assert printed.splitlines() == [isa, str(llm.generate("a", max_tokens=9, temperature=1, seed=1).token_ids)]
    np.testing.assert_array_equal(np.load(tmp_path / "logits.npy"), llm.logits(ids))


def test_more_threads_than_cpus_give_the_same_reply(tiny, llm):
    crowded = LLM(tiny(), threads=4 * os.cpu_count())
    options = {"max_tokens": 100, "logprobs": 0, "ignore_eos": True}
    assert crowded.generate("Hello", **options).logprobs == llm.generate("Hello", **options).logprobs


@pytest.mark.skipif(sys.platform != "linux", reason="reads thread states as Linux reports them")
def test_idle_workers_sleep_and_closing_ends_them(tiny):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    before = threads()
    llm = LLM(tiny(), threads=3)
    llm.generate([1, 2, 3], max_tokens=20)
    time.sleep(0.2)
    workers = [psutil.Process(thread) for thread in threads() - before]
    assert len(workers) == 3  # the engine's own, and two that help it
    switches = [worker.num_ctx_switches() for worker in workers]
    time.sleep(0.2)
    assert [worker.status() for worker in workers] == [psutil.STATUS_SLEEPING] * 3
    assert [worker.num_ctx_switches() for worker in workers] == switches
    llm.close()
    time.sleep(0.1)
    assert not threads() - before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_use_and_drop_the_model(tiny):
    script = (
        "import os, sys, time, forerun; llm = forerun.LLM(sys.argv[1], threads=2); "
        "first = llm.generate([1, 2], max_tokens=9).token_ids; time.sleep(0.1); child = os.fork(); "
        "assert llm.generate([1, 2], max_tokens=9).token_ids == first; llm.close(); "
        "sys.exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))"
    )
    assert subprocess.run([sys.executable, "-c", script, tiny()], timeout=120).returncode == 0


def test_rows_that_are_cut_short_for_many_threads_give_the_same_logits(tiny):
    results = {LLM(tiny(), quant="q4_0", threads=threads).logits(random_ids(131)).tobytes() for threads in (1, 2, 16)}
    assert len(results) == 1


def test_a_profile_names_the_operations_since_the_last_one(tiny):
    llm = LLM(tiny())
    program = llm._engine.model.backbone.program
    assert program.take_profile() == {}
    llm.logits(random_ids(8))
    kinds = {"Attention", "Logits", "Project", "Rowwise", "Glu"}
    assert {kind for kind, seconds in program.take_profile().items() if seconds > 0} >= kinds
    assert not any(program.take_profile().values())
