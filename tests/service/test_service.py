import asyncio
import json
import threading

import httpx2
import pytest

from forerun.options.params import ModelParams
from forerun.server import replies
from forerun.server.app import create_app
from forerun.server.guards import Access
from forerun.service.blockwise import BlockwiseReply
from forerun.service.catalog import Catalog, Entry
from forerun.service.openai.choices import ReplyChoice
from forerun.service.pool import ModelPool, PoolSettings
from forerun.service.served import Client
from forerun.service.service import Service

HELLO = [{"role": "user", "content": "Hello"}]
SHORT = {"max_tokens": 6, "ignore_eos": True}
BODIES = {
    "/v1/chat/completions": {"messages": HELLO, "n": 3, "top_logprobs": 20, **SHORT},
    "/v1/completions": {"prompt": "Hello", "n": 3, "logprobs": 20, "echo": True, **SHORT},
    "/v1/responses": {"input": "Hello", **SHORT},
    "/v1/messages": {"messages": HELLO, **SHORT},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/v1/systemone": {"state": "Hello", "questions": {"q": {"type": "noul", "instructions": "Is it?"}}},
}
OF_THE_MOMENT = {"id", "created", "created_at", "timings"}


@pytest.fixture(scope="module")
def service(tiny):
    catalog = Catalog([Entry.of(tiny(), ModelParams(threads=1, cache_ram=0))])
    running = Service(ModelPool(catalog, PoolSettings(max_queue=8)))
    yield running
    running.pool.close()


def post(service, path, body):
    """The event loop runs on the calling thread."""

    async def ask():
        transport = httpx2.ASGITransport(create_app(service, Access()))
        async with httpx2.AsyncClient(transport=transport, base_url="http://localhost", trust_env=False) as client:
            return await client.post(path, content=json.dumps(body))

    return asyncio.run(ask())


def lasting(value):
    if isinstance(value, dict):
        return {name: lasting(item) for name, item in value.items() if name not in OF_THE_MOMENT}
    return list(map(lasting, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(("change", "status"), [({}, 200), ({"temperature": -1, "rotations": 0}, 400)])
def test_a_handler_answers_the_same_with_and_without_http(service, path, change, status):
    body = BODIES[path] | change
    direct_status, direct = asyncio.run(service.answer(path, json.dumps(body).encode(), Client()))
    response = post(service, path, body)
    assert response.status_code == direct_status == status
    assert lasting(response.json()) == lasting(direct)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", list(BODIES)[:4])
def test_a_body_is_built_and_serialised_off_the_event_loop(service, monkeypatch, path, stream):
    building, serialising = set(), set()

    def watch(owner, name, threads):
        original = getattr(owner, name)

        def watched(*arguments, **keywords):
            threads.add(threading.current_thread())
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, watched)

    watch(ReplyChoice, "take", building)
    watch(BlockwiseReply, "_news_since", building)
    watch(replies, "_event_lines" if stream else "json_response", serialising)
    assert post(service, path, BODIES[path] | {"stream": stream}).status_code == 200
    assert building
    assert serialising
    assert threading.current_thread() not in building | serialising


def test_half_a_surrogate_pair_is_echoed_as_its_escape(service):
    response = post(service, "/v1/responses", BODIES["/v1/responses"] | {"metadata": {"note": "\ud83d"}})
    assert response.json()["metadata"] == {"note": "\ud83d"}
