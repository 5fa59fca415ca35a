"""Starts llama-server or Forerun's on loopback."""

import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))
FORERUN_SERVE = [sys.executable, "-m", "forerun", "serve"]


class Server(NamedTuple):
    url: str
    pid: int


@contextmanager
def server(command: list[Any]) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                try:
                    LOOPBACK.open(f"http://127.0.0.1:{port}/health").close()
                    break
                except OSError:
                    time.sleep(0.2)
            else:
                sys.exit(f"This failed: {' '.join(command)}")
            yield Server(f"http://127.0.0.1:{port}", process.pid)
        finally:
            process.terminate()
