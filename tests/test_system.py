import json
import os
import sys
from pathlib import Path

import psutil
import pytest

from forerun import LLM, system
from forerun.backends import packer
from support.commands import forerun


def machine(root, groups, files):
    for name, content in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content + "\n")
    return root


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {}, 12),
        ("0::/", {"cpu.max": "max 100000"}, 12),
        ("0::/", {"cpu.max": "765000 100000"}, 7),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "300000 100000"}, 3),
        (
            "2:cpu,cpuacct:/job",
            {"cpu,cpuacct/job/cpu.cfs_quota_us": "400000", "cpu,cpuacct/job/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("2:cpu,cpuacct:/docker/id", {"cpu/cpu.cfs_quota_us": "250000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 12),
    ],
)
def test_threads_respect_affinity_and_quotas(tmp_path, monkeypatch, groups, files, expected):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32 if logical else 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12), raising=False)
    assert system.default_threads(machine(tmp_path, groups, files)) == expected


def test_threads_do_not_exceed_the_physical_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32 if logical else 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    assert system.default_threads(tmp_path) == 16


@pytest.mark.parametrize(
    ("groups", "file"), [("0::/a/b", "a/memory.max"), ("4:memory:/a", "memory/a/memory.limit_in_bytes")]
)
def test_memory_respects_the_cgroup_limit(tmp_path, groups, file):
    limit = psutil.Process().memory_info().rss + (100 << 20)
    assert system.available_memory(machine(tmp_path, groups, {file: str(limit)})) == pytest.approx(100 << 20, rel=0.1)


def devices(root, files):
    for name, content in files.items():
        (path := root / "sys/devices/system" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")
    return root


@pytest.mark.parametrize(("allowed", "expected"), [(range(20), 14), (range(4), 2), ([0, 2, 19], 3)])
def test_threads_default_to_the_allowed_cores_of_both_kinds(tmp_path, monkeypatch, allowed, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    siblings = [f"{n & ~1}-{n | 1}" if n < 12 else n for n in range(20)]  # six cores have two threads
    files = {f"cpu/cpu{n}/topology/thread_siblings_list": each for n, each in enumerate(siblings)}
    assert system.default_threads(devices(tmp_path, files)) == expected


@pytest.mark.parametrize(("allowed", "expected"), [(range(16), [0, 1]), (range(4, 8), []), ([3, 12], [0, 1])])
def test_weights_are_spread_only_over_nodes_whose_cpus_are_used(tmp_path, monkeypatch, allowed, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    files = {"node/node0/cpulist": "0-3,8-11", "node/node1/cpulist": "4-7,12-15", "node/node2/cpulist": ""}
    assert system.numa_nodes(devices(tmp_path, files)) == expected


@pytest.mark.skipif(not Path("/proc/self/numa_maps").exists(), reason="needs Linux with NUMA")
def test_the_system_is_asked_to_interleave_the_weights(tiny, monkeypatch):
    def interleaved():
        return Path("/proc/self/numa_maps").read_text().count("interleave:0")

    before = interleaved()
    monkeypatch.setattr(packer, "numa_nodes", lambda: [0])
    with LLM(tiny()):
        assert interleaved() > before


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
@pytest.mark.parametrize(("limit", "gib"), [("RLIMIT_AS", 2), ("RLIMIT_DATA", 1.5)])
def test_under_a_ulimit_the_kv_pool_leaves_room_for_a_batchs_threads(tiny, tmp_path, limit, gib):
    def restrict():
        psutil.Process().rlimit(getattr(psutil, limit), (int(gib * 2**30),) * 2)

    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"prompt": f"Say {n}"}) + "\n" for n in range(150)))
    model = tiny(max_position_embeddings=1 << 24)  # its pool would take any amount
    # The tunable lets glibc make as many arenas as it would on eight cores.
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.arena_max=64"}
    files = (tmp_path / "in.jsonl", tmp_path / "out.jsonl")
    status, _, report = forerun("batch", model, *files, "-n", "1", preexec_fn=restrict, env=environment)
    assert status == 0, report
    results = [json.loads(line) for line in files[1].read_text().splitlines()]
    assert [result["response"]["status_code"] for result in results] == [200] * 150
