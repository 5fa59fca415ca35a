"""Serves from several copies of the model, behind Ray Serve's proxy."""

import contextlib
import logging
import threading
from dataclasses import replace

from fastapi import FastAPI

from forerun.cluster.connection import LOCAL, LOOPBACK, Loading, connected, share_of
from forerun.errors import ForerunError
from forerun.options.params import ModelParams
from forerun.server.app import create_app
from forerun.server.guards import Access
from forerun.server.listen import announce
from forerun.service.catalog import Catalog
from forerun.service.pool import ModelPool, PoolSettings
from forerun.service.service import Service

_APPLICATION = "forerun"


def _stay_on_loopback() -> None:
    """Serve is about to open a port that takes pickles from any address, and has no setting for it."""
    import ray
    from ray.serve._private import replica

    if ray.util.get_node_ip_address() == LOOPBACK:
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, f"{LOOPBACK}:0")


class _Replica:
    def __init__(self, loading: Loading, cpus: int, access: Access, settings: PoolSettings) -> None:
        _stay_on_loopback()
        entry = loading.entry(cpus)
        self._app = create_app(Service(ModelPool(Catalog([entry]), replace(settings, machine=entry.params))), access)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app


def serve_replicas(
    address: str,
    replicas: int | None,
    model: str,
    params: ModelParams,
    *,
    listen_on: tuple[str, int],
    access: Access,
    settings: PoolSettings,
) -> None:
    """Until it is interrupted."""
    loading, (host, port) = Loading.checked(model, params), listen_on
    with connected(address) as nodes, contextlib.ExitStack() as stack:
        from ray import serve

        cpus, replicas = share_of(nodes, params.threads, replicas)
        quiet = {"log_level": "WARNING", "enable_access_log": False}
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        deployment = serve.deployment(
            serve.ingress()(_Replica),
            name="model",
            num_replicas=replicas,
            ray_actor_options={"num_cpus": cpus},
            max_ongoing_requests=settings.max_queue,
            max_queued_requests=settings.max_queue,
            logging_config=quiet,
        )
        if address != LOCAL:
            # A running proxy keeps its own address, which our check for an API key has not seen.
            if (status := serve.status()).proxies or status.applications:
                raise ForerunError(
                    "Ray Serve is running on that cluster. Stop it with `serve shutdown`, or use another."
                )
            stack.callback(serve.shutdown)
        try:
            serve.start("HeadOnly", {"host": host, "port": port}, logging_config=quiet)
            serve.run(deployment.bind(loading, cpus, access, settings), name=_APPLICATION)
        except (RuntimeError, ValueError, serve.exceptions.RayServeException) as error:
            raise ForerunError(f"Ray Serve could not start: {str(error).strip().splitlines()[-1]:.400}") from None
        logging.getLogger("forerun").info("on Ray: %d × %d CPUs", replicas, cpus)
        announce(host, port)
        threading.Event().wait()
