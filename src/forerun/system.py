"""What this process may use of the machine. Containers allow less than they show."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def _numbers(path: Path) -> list[int]:
    """Empty if the file is absent or says "max"."""
    try:
        return [int(word) for word in path.read_text().split()]
    except (OSError, ValueError):
        return []


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's groups in cgroup v1 and v2, and their parents, whose limits bind too."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        path = Path(group.lstrip("/"))
        for mount in {controllers, controller} if controllers else {""}:
            yield from (root / "sys/fs/cgroup" / mount / level for level in (path, *path.parents))


def cpu_quota(root: Path = Path("/")) -> float | None:
    quotas = []
    for folder in _cgroup_folders("cpu", root):
        limit = _numbers(folder / "cpu.max") or (
            _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        )
        if len(limit) == 2 and min(limit) > 0:
            quotas.append(limit[0] / limit[1])
    return min(quotas, default=None)


def default_threads(root: Path = Path("/")) -> int:
    """Rounds a quota down: spinning past it freezes the process for the rest of each period."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if (quota := cpu_quota(root)) is not None:
        limits.append(int(quota))
    return max(1, min(limits))


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that the process can still take without swapping or being killed."""
    process = psutil.Process()
    usage = process.memory_info()
    limits = [psutil.virtual_memory().available]
    for folder in _cgroup_folders("memory", root):
        # The group's own count includes file cache, which gives way; so count this process alone.
        for limit in _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes"):
            limits.append(limit - usage.rss)
    if hasattr(psutil, "RLIMIT_AS") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        limits.append(limit - usage.vms)
    return max(0, min(limits))


def format_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:,.2f} GiB"
