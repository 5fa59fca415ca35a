"""A real server process on loopback."""

import contextlib
import http.client
import json
import re
import subprocess
from dataclasses import dataclass

import anthropic
import openai

from support.commands import FORERUN


@dataclass
class Server:
    process: subprocess.Popen
    port: int

    def client(self, api_key="none"):
        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1", api_key=api_key, max_retries=0, http_client=direct
        )

    def anthropic(self):
        direct = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(
            base_url=f"http://127.0.0.1:{self.port}", api_key="none", max_retries=0, http_client=direct
        )

    def open(self, path, body=None, method=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(
            method or ("GET" if body is None else "POST"),
            path,
            data,
            {k.replace("_", "-"): v for k, v in headers.items()},
        )
        return connection

    def ask(self, path, body=None, **more):
        """The response, with its `text`."""
        with contextlib.closing(self.open(path, body, **more)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
        return response

    def metric(self, name):
        return float(re.search(rf"^forerun_{name} (.+)$", self.ask("/metrics").text, re.MULTILINE)[1])


@contextlib.contextmanager
def serving(*models_and_flags, program=FORERUN):
    command = [*program, "serve", "--port", 0, *models_and_flags]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(int(found[1]) for line in process.stderr if (found := re.search(r":(\d+)/v1", line)))
            yield Server(process, port)
        finally:
            process.kill()
        assert "Traceback" not in (log := process.stderr.read()), log
