"""How work is shared among threads, and how many of them a short pass gets."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from forerun import LLM
from forerun.backends.thread_tuner import ThreadTuner, ladder
from support.tiny import random_ids

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
WIDE_STATES = {"linear_value_head_dim": 80}  # which threads share by columns


@pytest.mark.parametrize("quant", [None, "q4_0"])
@pytest.mark.parametrize("variant", ["qwen3", "glm4_moe", "qwen3_5_moe", "deepseek_v3"])
def test_no_bit_changes_with_the_thread_count(tiny, monkeypatch, variant, quant):
    monkeypatch.setattr(ThreadTuner, "record", lambda *_: None)  # or it would soon use fewer
    model, results = tiny(variant, **WIDE_STATES if variant == "qwen3_5_moe" else {}), []
    for threads in (1, 2, 7, 64):
        with LLM(model, quant=quant, threads=threads, cache_ram=0) as llm:
            # The reply crosses into attention's second chunk, with drafts that are partly rejected.
            options = {"max_tokens": 16, "logprobs": 3, "seed": 1, "logit_bias": {40: 30, 50: 30}}
            replies = llm.generate_batch([random_ids(249), random_ids(3)], temperature=1, **options)
            alone = llm.generate(random_ids(250, 1), **options)
            results.append([llm.logits(random_ids(70)).tobytes(), [reply.logprobs for reply in (*replies, alone)]])
    assert all(result == results[0] for result in results)


def test_the_ladder_skips_counts_that_the_cores_cannot_run():
    assert ladder(16, 16) == [16, 12, 9, 6, 4, 3, 2, 1]
    assert ladder(64, 2) == [64, 2, 1]
    assert ladder(1, 8) == [1]


def tuned(tuner, seconds_with, passes=3000, seed=0):
    """The mean time of a pass, on a machine that drifts and sometimes stalls."""
    rng, speed, total = random.Random(seed), 1.0, 0.0
    for _ in range(passes):
        rows, speed = rng.choice([1, 1, 2, 4]), min(2, max(0.5, speed * rng.uniform(0.99, 1.01)))
        seconds = seconds_with(tuner.threads(rows))
        tuner.record(
            rows, seconds * (1 + rows / 10) * speed * rng.uniform(0.98, 1.02) * (1 + 4 * (rng.random() < 0.01))
        )
        total += seconds
    return total / passes


@pytest.mark.parametrize("seed", range(5))
def test_it_finds_where_memory_is_saturated(seed):
    def seconds_with(threads):
        return 1 / min(threads, 6) + 0.01 * threads

    tuner = ThreadTuner(ladder(16, 16))
    assert tuned(tuner, seconds_with, seed=seed) < 1.05 * seconds_with(6)  # the search included
    assert tuner.chosen == 6


@pytest.mark.parametrize("threads", [2, 16])
def test_trials_cost_little_where_every_thread_helps(threads):
    assert tuned(ThreadTuner(ladder(threads, threads)), lambda count: 1 / count) < 1.01 / threads


def test_it_gives_way_to_another_process_and_comes_back():
    tuner = ThreadTuner(ladder(4, 4))
    tuned(tuner, lambda count: 1 / count + (count == 4), passes=600)
    assert tuner.chosen == 3
    tuned(tuner, lambda count: 1 / count, passes=1200)
    assert tuner.chosen == 4


class TestSimulator:
    @pytest.fixture
    def cores(self, monkeypatch):
        monkeypatch.syspath_prepend(BENCHMARKS)
        return pytest.importorskip("cores")

    def test_a_stage_takes_as_long_as_its_busiest_core(self, cores):
        machine = cores.Machine([1, 1, 1], barrier=0.5)
        assert machine.seconds([cores.Stage(2, 0, [1] * 4), cores.Stage(0.25, 0, [])]) == 2 + 2 + 0.5 + 0.25

    def test_fast_cores_steal_from_slow_ones(self, cores):
        assert cores.Machine([1, 0.25], barrier=0).seconds([cores.Stage(0, 0, [1] * 10)]) == 8

    def test_bandwidth_caps_a_stage(self, cores):
        assert cores.Machine([1] * 8, barrier=0, bandwidth=10).seconds([cores.Stage(0, 50, [1] * 8)]) == 5

    @pytest.mark.parametrize("option", ["--threads=0", "--turns=0", "--bandwidth=nan", "--barrier=-1"])
    def test_it_refuses_an_impossible_machine(self, cores, monkeypatch, capsys, option):
        monkeypatch.setattr(sys, "argv", ["cores.py", "model", "-t", "2", option])
        with pytest.raises(SystemExit):
            cores.main()
        assert "must be at least" in capsys.readouterr().err

    def test_it_says_when_the_context_is_too_short(self, cores, tiny):
        recorder = cores.Recorder(LLM(tiny(), ctx_size=64, spec_type="none"))
        with pytest.raises(SystemExit, match="Lower --depth"):
            recorder.decode([cores.Run(1, traced=False)] * 9, depth=60)

    def test_it_prints_efficiencies(self, tiny):
        command = [sys.executable, BENCHMARKS / "cores.py", tiny(), "--threads", "16", "--json"]
        result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        assert 0 < result["decode"] < result["prefill"] <= 1  # Python takes most of a tiny model's step
