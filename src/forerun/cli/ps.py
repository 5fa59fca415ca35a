"""forerun ps"""

import http.client
import json
from contextlib import closing
from datetime import UTC, datetime
from typing import Any

import click

from forerun.cli.flags import json_flag
from forerun.cli.output import print_table
from forerun.errors import ArgumentError
from forerun.system import format_bytes

_A_YEAR = 3e7  # in seconds


def _ask(host: str, port: int, api_key: str | None) -> Any:
    try:
        with closing(http.client.HTTPConnection(host, port, timeout=30)) as connection:
            connection.request("GET", "/api/ps", headers={"Authorization": f"Bearer {api_key}"} if api_key else {})
            response = connection.getresponse()
            body = json.load(response)
    except (OSError, ValueError, http.client.HTTPException):
        raise ArgumentError(
            f"No Forerun answers at {host}:{port}. Start `forerun serve`, or set --host and --port."
        ) from None
    if response.status == 401:
        raise ArgumentError("That server needs its API key. Set FORERUN_API_KEY, or pass --api-key.")
    if not isinstance(body, dict) or "models" not in body:
        raise ArgumentError(f"{host}:{port} gave no list of models: {body!s:.300}")
    return body


def _until(model: dict[str, Any]) -> str:
    if model.get("requests"):
        return f"busy ({model['requests']})"
    seconds = (datetime.fromisoformat(model["expires_at"]) - datetime.now(UTC)).total_seconds()
    if seconds > _A_YEAR:
        return "for ever"
    return f"{seconds / 60:.0f} minutes from now" if seconds > 90 else f"{max(0, seconds):.0f} seconds from now"


@click.command
@click.option("--host", default="127.0.0.1", help="The server's address.")
@click.option("--port", type=click.IntRange(1, 65535), metavar="N", default=8080, help="Its port.")
@click.option("--api-key", envvar="FORERUN_API_KEY", help="By default FORERUN_API_KEY.")
@json_flag
def ps(host: str, port: int, api_key: str | None, as_json: bool) -> None:
    """List the models that a running server has loaded, with the memory that is planned for each.

    Example: forerun ps
    """
    body = _ask(host, port, api_key)
    if as_json:
        print(json.dumps(body))
        return
    rows = [
        (each["name"], format_bytes(each["size"]), str(each["context_length"]), _until(each)) for each in body["models"]
    ]
    print_table(("NAME", "MEMORY", "CONTEXT", "UNTIL"), *rows)
