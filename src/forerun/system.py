"""What this process may use of the machine. Containers allow less than they show."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

# A server or a batch prepares requests on up to 40 threads; the rest are the engine's and the libraries'.
_HELPER_THREADS = 48
_USUAL_STACK_BYTES = 8 << 20
_MALLOC_ARENAS = 2
_ARENA_BYTES = 128 << 20  # glibc maps twice an arena's size, to align it
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_M_ARENA_MAX = -8  # of mallopt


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


def _listed_cpus(path: Path) -> set[int]:
    """From a list such as 0-3,8."""
    try:
        ends = [part.split("-") for part in path.read_text().split(",")]
        return {cpu for run in ends for cpu in range(int(run[0]), int(run[-1]) + 1)}
    except (OSError, ValueError):
        return set()


def numa_nodes(root: Path = Path("/")) -> list[int]:
    """Those that have CPUs which this process may use, if there are several."""
    if sys.platform != "linux":
        return []
    allowed = os.sched_getaffinity(0)
    folders = (root / "sys/devices/system/node").glob("node[0-9]*")
    nodes = sorted(int(node.name.removeprefix("node")) for node in folders if _listed_cpus(node / "cpulist") & allowed)
    return nodes if len(nodes) > 1 else []


def _allowed_cores(root: Path) -> int:
    """Physical cores of every kind. Of a core's hardware threads, only the first counts."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if sys.platform != "linux":
        return cores
    cpus = root / "sys/devices/system/cpu"
    siblings = {cpu: _listed_cpus(cpus / f"cpu{cpu}/topology/thread_siblings_list") for cpu in os.sched_getaffinity(0)}
    if all(siblings.values()):
        return len({min(threads) for threads in siblings.values()})
    return min(cores, len(siblings))


def default_threads(root: Path = Path("/")) -> int:
    """Rounds a quota down: spinning past it freezes the process for the rest of each period."""
    limits = [_allowed_cores(root)]
    if (quota := cpu_quota(root)) is not None:
        limits.append(int(quota))
    return max(1, min(limits))


def _room_under(limit_name: str, usage_name: str) -> float:
    process = psutil.Process()
    if sys.platform != "linux" or (limit := process.rlimit(getattr(psutil, limit_name))[0]) == psutil.RLIM_INFINITY:
        return math.inf
    return float(limit - getattr(process.memory_info(), usage_name))


def address_space() -> float:
    """Bytes that the process can still map, files included."""
    return _room_under("RLIMIT_AS", "vms")


def room_to_reserve() -> float:
    """Bytes that the process can map and still start its threads. Under ulimit, even untouched pages count."""
    if sys.platform != "linux":
        return math.inf
    stack = psutil.Process().rlimit(psutil.RLIMIT_STACK)[0]
    stack = _USUAL_STACK_BYTES if stack == psutil.RLIM_INFINITY else stack
    threads = _HELPER_THREADS + default_threads()  # the tokenizer starts one for each core
    room = min(address_space() - _MALLOC_ARENAS * _ARENA_BYTES, _room_under("RLIMIT_DATA", "data"))
    return room - threads * stack


def share_malloc_arenas() -> None:
    """glibc reserves 64 MiB for each new thread, up to eight times a core, which would use up any ulimit -v."""
    if (
        sys.platform == "linux"
        and address_space() < math.inf
        and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None))
    ):
        mallopt(_M_ARENA_MAX, _MALLOC_ARENAS)


def keep_freed_memory() -> None:
    """glibc gives large blocks back at once. Training would fault the same ones in again at every step."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it takes
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that the process can still take without swapping or being killed."""
    usage = psutil.Process().memory_info()
    limits = [psutil.virtual_memory().available, address_space(), _room_under("RLIMIT_DATA", "data")]
    for folder in _cgroup_folders("memory", root):
        # The group's own count includes file cache, which gives way; so count this process alone.
        for limit in _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes"):
            limits.append(limit - usage.rss)
    return max(0, int(min(limits)))


def format_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:,.2f} GiB"
