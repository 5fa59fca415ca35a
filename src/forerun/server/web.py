"""Serves the web page. Its files hold nothing of the model's or of any user's, so they alone need no key."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool

from forerun.server.bodies import read_body
from forerun.server.replies import json_response
from forerun.service.errors import ApiError
from forerun.textfile import decode_text

MAX_MARKDOWN_BYTES = 256 << 10
MAX_ATTACHMENT_BYTES = 1 << 20

_FOLDER = files(__package__) / "page"
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
PAGE_FILES = {f"/{file.name}": file.name for file in _FOLDER.iterdir() if PurePath(file.name).suffix in _MEDIA_TYPES}
PAGE_FILES["/"] = "index.html"
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


async def _page_file(request: Request) -> Response:
    name = PAGE_FILES[request.scope["path"]]
    return Response((_FOLDER / name).read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[PurePath(name).suffix])


def _rendered(body: bytes) -> Response:
    from forerun.server.markdown.document import render  # a server whose page nobody opens does without its libraries

    return json_response({"nodes": render(body.decode(errors="replace"))})


async def _markdown(request: Request) -> Response:
    body = await read_body(request)
    if len(body) > MAX_MARKDOWN_BYTES:
        raise ApiError(413, f"Markdown may have at most {MAX_MARKDOWN_BYTES >> 10} KiB. Send it in parts.")
    return await run_in_threadpool(_rendered, body)


async def _attachment(request: Request, name: str = "The file") -> Response:
    """Reads a text file as the commands do."""
    body = await read_body(request)
    if len(body) > MAX_ATTACHMENT_BYTES:
        raise ApiError(413, f"{name} is larger than {MAX_ATTACHMENT_BYTES >> 20} MiB. Attach a part of it.")
    return json_response({"text": decode_text(body, name)})


def add_page(app: FastAPI) -> None:
    for path in PAGE_FILES:
        app.add_route(path, _page_file)
    app.post("/page/markdown")(_markdown)
    app.post("/page/attachment")(_attachment)
