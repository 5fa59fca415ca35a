"""When models come and go, and what is said of them, without HTTP."""

import asyncio
import contextlib
import json
import math
import shutil

import pytest

from forerun.options.params import ModelParams, PoolParams
from forerun.service import pool
from forerun.service.catalog import Catalog, Entry
from forerun.service.errors import ApiError
from forerun.service.served import Client
from forerun.service.service import Service


@pytest.fixture
def serve(tiny_gguf, tmp_path):
    """serve(names, **limits) is a service with a copy of one model under each name."""
    with contextlib.ExitStack() as stack:

        def make(names, **limits):
            paths = [shutil.copy(tiny_gguf(), tmp_path / f"{name}.gguf") for name in names]
            catalog = Catalog([Entry.of(path, ModelParams(threads=1)) for path in paths])
            service = Service(pool.ModelPool(catalog, pool.PoolSettings(limits=PoolParams.of(limits))))
            stack.callback(service.pool.close)
            return service

        yield make


async def ask(service, model, **fields):
    body = json.dumps({"model": model, "prompt": "Hi", "max_tokens": 1, **fields}).encode()
    return (await service.answer("/v1/completions", body, Client()))[0]


@contextlib.asynccontextmanager
async def filled_by_a_busy_model(service):
    async with service.pool.using(service.pool.catalog.find("a")) as resident:
        service.pool.machine.memory = int(1.5 * resident.nbytes)
        yield service.pool.loaded["a"]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("names", ["a", "ab"])
def test_a_keep_alive_holds_until_another_is_named_or_the_model_leaves(serve, names):
    async def after(**fields):
        assert await ask(service, "a", **fields) == 200
        return {name: slot.keep_alive for name, slot in service.pool.loaded.items()}

    async def run():
        assert await after() == {"a": 3600}
        assert await after(keep_alive=-1) == {"a": math.inf}
        assert await after() == {"a": math.inf}
        assert await after(keep_alive=0) == {}
        assert await after() == {"a": 3600}

    service = serve(names, keep_alive="1h")
    asyncio.run(run())


def test_a_request_that_gives_up_stops_pushing_a_busy_model_out(serve):
    async def run():
        async with filled_by_a_busy_model(service) as busy:
            waiting = asyncio.create_task(ask(service, "b"))
            await until(lambda: busy.is_leaving)
            waiting.cancel()
            assert await asyncio.wait_for(ask(service, "a"), 60) == 200
        assert service.pool.loaded.keys() == {"a"}
        assert await ask(service, "b") == 200
        assert service.pool.loaded.keys() == {"b"}

    service = serve("ab")
    asyncio.run(run())


def test_the_wait_for_room_includes_the_time_behind_other_loads(serve, monkeypatch):
    async def refused(name):
        with pytest.raises(ApiError, match="still busy"):
            async with service.pool.using(service.pool.catalog.find(name)):
                pass

    async def run():
        loop = asyncio.get_running_loop()
        async with filled_by_a_busy_model(service) as busy:
            both = asyncio.gather(refused("b"), refused("c"))
            await until(lambda: busy.is_leaving)
            clock = loop.time
            monkeypatch.setattr(loop, "time", lambda: clock() + 601)
            await asyncio.wait_for(both, 60)
            assert await ask(service, "a") == 200

    service = serve("abc")
    asyncio.run(run())


def test_a_model_thinks_only_if_its_template_does(tiny_gguf, tmp_path):
    (plain := tmp_path / "plain.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    entries = [
        Entry("own", str(tiny_gguf()), ModelParams()),
        Entry("plain", str(tiny_gguf()), ModelParams.of({"chat_template": str(plain)})),
    ]
    listing = Service(pool.ModelPool(Catalog(entries), pool.PoolSettings())).listing
    assert [listing.details(name)[1].thinks for name in ("own", "plain")] == [True, False]
