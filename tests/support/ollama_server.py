"""Ollama's server on loopback, with a home and a store of its own, and its cloud features off."""

import contextlib
import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_PATIENCE = 120  # seconds


@dataclass(frozen=True)
class OllamaServer:
    program: str
    host: str
    home: Path

    @property
    def url(self) -> str:
        return f"http://{self.host}"

    @property
    def store(self) -> Path:
        return self.home / "models"

    @property
    def environment(self) -> dict[str, str]:
        """The user's own settings and proxies stay out."""
        own = {"OLLAMA_HOST": self.host, "OLLAMA_MODELS": str(self.store), "OLLAMA_NO_CLOUD": "1"}
        return own | {"HOME": str(self.home), "PATH": os.environ["PATH"]}

    def create(self, name: str, modelfile_text: str) -> None:
        """FROM must be an absolute path or a model in this store: Ollama would pull any other."""
        modelfile = self.home / "Modelfile"
        modelfile.write_text(modelfile_text, encoding="utf-8")
        command = [self.program, "create", name, "-f", str(modelfile)]
        done = subprocess.run(command, env=self.environment, capture_output=True, timeout=_PATIENCE)
        if done.returncode:
            raise RuntimeError(f"ollama create failed: {done.stderr.decode(errors='replace')[-200:]}")


def _comes_up(process: subprocess.Popen[bytes], url: str) -> bool:
    deadline = time.monotonic() + _PATIENCE
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), _LOOPBACK.open(f"{url}/api/version", timeout=_PATIENCE):
            return True
        time.sleep(0.1)
    return False


@contextlib.contextmanager
def running_ollama(program: str) -> Iterator[OllamaServer]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile() as log:
        server = OllamaServer(program, f"127.0.0.1:{port}", Path(home))
        with subprocess.Popen([program, "serve"], env=server.environment, stdout=log, stderr=log) as process:
            try:
                if not _comes_up(process, server.url):
                    log.seek(0)
                    raise RuntimeError(f"Ollama did not start: {log.read().decode(errors='replace')}")
                yield server
            finally:
                process.terminate()
