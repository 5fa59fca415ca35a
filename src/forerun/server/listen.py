"""Opens the socket, and serves until it is told to stop."""

import asyncio
import ipaddress
import logging
import math
import socket
import time
from types import FrameType

import uvicorn

from forerun.errors import ArgumentError
from forerun.server.app import create_app
from forerun.server.guards import Access
from forerun.service.errors import ApiError
from forerun.service.service import Service

_DRAIN_SECONDS = 60
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # browsers refuse to open "all addresses"


class _Server(uvicorn.Server):
    """uvicorn would cut replies off, with tracebacks. Here they end with an error that clients understand."""

    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self._service = service
        self._deadline = math.inf

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:
            self._deadline = 0
        else:
            self._deadline = time.monotonic() + _DRAIN_SECONDS
            super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.create_task(super().shutdown(sockets))
        while not draining.done() and time.monotonic() < self._deadline:
            await asyncio.wait([draining], timeout=0.1)
        self._service.pool.turn_away(ApiError(503, "The server is shutting down."))
        await asyncio.wait([draining], timeout=2)
        for connection in list(self.server_state.connections):  # clients that have stopped sending or reading
            connection.transport.abort()
        await draining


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


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def announce(host: str, port: int) -> None:
    page = _url(_LOOPBACK_OF.get(host, host), port)
    logging.getLogger("forerun").info("serving on %s/v1 with the page at %s/", _url(host, port), page)


def serve(service: Service, bound: socket.socket, access: Access) -> None:
    app = create_app(service, access)
    config = uvicorn.Config(app, log_level="warning", access_log=False)
    bound.listen(config.backlog)
    announce(*bound.getsockname()[:2])
    try:
        _Server(config, service).run([bound])
    finally:
        service.pool.close()
