"""The routes."""

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from forerun.errors import ForerunError
from forerun.server.bodies import read_body
from forerun.server.guards import Access, Guard
from forerun.server.listings import add_listings
from forerun.server.replies import ExchangeResponse, error_response
from forerun.server.request_id import REQUEST_ID, WithRequestId
from forerun.server.web import add_page
from forerun.service.errors import ApiError
from forerun.service.ollama import PREFIX as OLLAMA_PREFIX
from forerun.service.routes import HANDLERS
from forerun.service.served import Client
from forerun.service.service import Service


def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        prefix = OLLAMA_PREFIX if request.url.path.startswith(OLLAMA_PREFIX) else "/v1/"
        routes = sorted({r.path for r in request.app.routes if r.path.startswith(prefix) and "{" not in r.path})
        hint = f" The API's routes are {', '.join(routes)}." if error.status_code == 404 else ""
        error = ApiError(error.status_code, f"{request.method} {request.url.path:.100}: {error.detail}.{hint}")
    elif not isinstance(error, ForerunError):
        error = ApiError(400, "The body was cut off.")
    return error_response(request.url.path, ApiError.of(error))


def create_app(service: Service, access: Access) -> FastAPI:
    app = FastAPI(openapi_url=None)
    # The last is outermost. A page that may call must be able to read that its key is wrong.
    app.add_middleware(Guard, refusal=access.wrong_key)
    app.add_middleware(
        CORSMiddleware,
        allow_origins=access.origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["Retry-After", REQUEST_ID],
    )
    app.add_middleware(Guard, refusal=access.stranger)
    app.add_middleware(WithRequestId)
    for kind in (ForerunError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refusal)
    add_page(app)

    async def post(request: Request) -> Response:
        path = request.scope["route"].path
        if path == "/v1/systemone" and request.headers.get("content-type", "").lower().startswith("multipart/"):
            raise ApiError(415, "Forerun decides on text alone. Send JSON, without assets.", param="assets")
        client = Client(access.key_in(request.headers))
        return ExchangeResponse(
            service.exchange(path, await read_body(request), client, request.query_params.get("model"))
        )

    for path in HANDLERS:
        app.post(path)(post)
    add_listings(app, service)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics")
    async def report() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app
