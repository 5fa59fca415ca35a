"""llama.cpp's server on loopback, in float32 throughout."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

_LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def running_llama_server(model, flags):
    """Gives post(path, body)."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = {"-m": model, "--host": "127.0.0.1", "--port": port, "-c": 1024, "-np": 1, **flags}
    flags |= {"-fa": "off", "-ctk": "f32", "-ctv": "f32"}
    program = Path(os.environ["FORERUN_LLAMA_CPP"]) / "llama-server"
    command = [program, "--offline", *(str(x) for pair in flags.items() for x in pair if x is not None)]

    def post(path, body):
        with _LOOPBACK.open(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode()) as response:
            return json.load(response)

    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError), _LOOPBACK.open(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.1)
            else:
                log.seek(0)
                raise RuntimeError(
                    f"llama-server ended with {process.returncode}: {log.read().decode(errors='replace')}"
                )
            yield post
        finally:
            process.terminate()
