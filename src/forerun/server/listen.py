"""Opens the socket, and serves until it is told to stop."""

import ipaddress
import logging
import socket

import uvicorn

from forerun.errors import ArgumentError
from forerun.llm import LLM
from forerun.server.app import create_app
from forerun.server.guards import Access
from forerun.server.worker import Worker

_DRAIN_SECONDS = 60


def bind(host: str, port: int, *, may_expose: bool) -> socket.socket:
    """It takes no connections until it is served."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not may_expose and not ipaddress.ip_address(address[0]).is_loopback:
            raise ArgumentError(
                f"Listening on {host} would let other machines use this model. "
                "Set --api-key, or pass --no-api-key if the network is trusted."
            )
        bound = socket.socket(family, kind, socket.IPPROTO_TCP)  # asyncio sends small events at once only if told this
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise ArgumentError(f"Cannot listen on {host}:{port}: {reason}. Choose another --host or --port.") from None
    return bound


def serve(llm: LLM, name: str, bound: socket.socket, access: Access, max_queue: int) -> None:
    worker = Worker(llm._engine, max_queue)
    app = create_app(llm, name, worker, access)
    config = uvicorn.Config(app, log_level="warning", access_log=False, timeout_graceful_shutdown=_DRAIN_SECONDS)
    bound.listen(config.backlog)
    host, port = bound.getsockname()[:2]
    logging.getLogger("forerun").info("serving on http://%s:%d/v1", f"[{host}]" if ":" in host else host, port)
    try:
        uvicorn.Server(config).run([bound])
    finally:
        worker.stop()
        llm.close()
