"""The routes that describe the models. None loads one."""

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool

from forerun.server.bodies import read_body
from forerun.server.replies import json_response
from forerun.service.bodies import json_object
from forerun.service.llama_server.handlers import props
from forerun.service.ollama import models as ollama
from forerun.service.openai.handlers import model_card, model_list
from forerun.service.service import Service


def add_listings(app: FastAPI, service: Service) -> None:
    """FastAPI runs those that are plain functions on a thread, so they may read files."""
    listing = service.listing

    @app.get("/v1/models")
    def models() -> Response:
        return json_response(model_list(listing.all()))

    @app.get("/v1/models/{name:path}")
    def model(name: str) -> Response:
        return json_response(model_card(listing.one(name)))

    @app.get("/props")
    def properties(model: str | None = None) -> Response:
        return json_response(props(*listing.details(model), service.pool.presets))

    @app.api_route("/api/version", methods=["GET", "HEAD"])
    def version() -> Response:
        return json_response(ollama.VERSION)

    @app.api_route("/api/tags", methods=["GET", "HEAD"])
    def tags() -> Response:
        return json_response(ollama.tags(listing.all()))

    @app.get("/api/ps")
    def running() -> Response:
        return json_response({"models": [ollama.running(*each) for each in listing.loaded()]})

    @app.post("/api/show")
    async def show(request: Request) -> Response:
        def answer(body: bytes) -> Response:
            fields = json_object(body)
            return json_response(ollama.show(*listing.details(fields.get("model") or fields.get("name"))))

        return await run_in_threadpool(answer, await read_body(request))

    def refuse(request: Request) -> Response:
        raise ollama.store_refusal(request.scope["route"].path)

    for path in ollama.STORE_ROUTES:
        app.api_route(path, methods=["POST", "DELETE"])(refuse)
