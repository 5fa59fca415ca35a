"""Joins a Ray cluster, or starts one that stays on this machine."""

import contextlib
import importlib.util
import logging
import os
import secrets
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from forerun.checkpoint.setups import find_setup
from forerun.errors import ArgumentError, ForerunError
from forerun.loading.specs import open_models
from forerun.options.params import ModelParams
from forerun.service.catalog import Entry
from forerun.system import default_threads

LOCAL, LOOPBACK = "local", "127.0.0.1"
_PATHS = ("spec_draft_model", "cache_dir", "lookup_cache_static", "lookup_cache_dynamic")


class Loading(NamedTuple):
    """What a worker needs to load the model."""

    model: str
    params: ModelParams

    @classmethod
    def checked(cls, model: str, params: ModelParams) -> "Loading":
        """A mistake is reported here in one line, and not by each worker in a traceback."""
        if not importlib.util.find_spec("ray"):
            raise ArgumentError("This needs Ray. Install Forerun with the extra: pip install 'forerun[ray]'")
        if params.device != "cpu":
            raise ArgumentError("On Ray, workers are given CPUs only. Drop --device.")
        open_models(model, params)
        paths: dict[str, Any] = {name: _absolute(path) for name in _PATHS if (path := getattr(params, name))}
        return cls(_absolute(model), replace(params, **paths))

    def entry(self, cpus: int) -> Entry:
        threads = self.params.threads or min(cpus, default_threads())
        return Entry.of(self.model, replace(self.params, threads=threads))


def _absolute(name: str) -> str:
    return str(Path(name).absolute()) if Path(name).exists() and not find_setup(name) else name


@contextlib.contextmanager
def starting_offline() -> Iterator[None]:
    """A cluster that starts in here stays on loopback, and contacts nothing. Enter it before importing Ray."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, or Ray swaps 127.0.0.1 for a public address
    from ray._private.node import Node

    # Even with no dashboard and no statistics, that process asks three clouds' metadata services where it is.
    with mock.patch.object(Node, "start_api_server"):
        yield


def _require_own_token() -> None:
    """Other users can reach loopback too. They cannot read our environment, which Ray's processes inherit."""
    os.environ["RAY_AUTH_MODE"] = "token"
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)


@contextlib.contextmanager
def connected(address: str) -> Iterator[list[int]]:
    """Gives the CPUs of each node that has any."""
    if "://" in address:
        raise ArgumentError(f"--ray takes HOST:PORT or auto, not {address:.60}. Run this on a node of the cluster.")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # or Ray Data's own actors draw a long warning
    if address == LOCAL:
        _require_own_token()
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    with starting_offline() if address == LOCAL else contextlib.nullcontext():
        import ray

        own = {"_node_ip_address": LOOPBACK, "include_dashboard": False, "num_cpus": default_threads()}
        try:
            context = ray.init(address, **quiet, **(own if address == LOCAL else {}))
        except Exception as error:  # Ray raises that very class
            failure = "Ray could not start" if address == LOCAL else f"No Ray cluster answers at {address:.60}"
            raise ForerunError(f"{failure}: {error!s:.300}") from None
    try:
        if address == LOCAL:  # it has Ray's sockets, its logs, and any requests that spill to disk
            Path(context["session_dir"]).chmod(0o700)
        cpus = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        if not any(cpus):
            raise ArgumentError("The cluster has no CPUs. Start a worker node first.")
        yield list(filter(None, cpus))
    finally:
        ray.shutdown()


def share_of(nodes: list[int], threads: int | None, workers: int | None) -> tuple[int, int]:
    """The CPUs of each worker, and how many workers there are. By default, one fills the smallest node."""

    def fitting(cpus: int) -> int:
        return sum(node // cpus for node in nodes)

    sizes = [threads] if threads else range(min(nodes), 0, -1)
    if not (cpus := next((size for size in sizes if fitting(size) >= (workers or 1)), None)):
        raise ArgumentError(
            f"{workers or 1} × {threads or 1} threads do not fit on the cluster's {sum(nodes)} CPUs, in "
            f"{len(nodes)} node{'s' * (len(nodes) > 1)}. Lower --replicas or -t, or add nodes."
        )
    return cpus, workers or fitting(cpus)
