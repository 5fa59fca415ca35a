"""Several models on one port, in too little memory for all of them."""

import asyncio
import contextlib
import json
import random
import shutil
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from forerun import LLM
from forerun.jobs.convert import convert
from forerun.options.params import ModelParams
from forerun.service import pool
from forerun.service.catalog import Catalog, Entry
from forerun.service.served import Client
from forerun.service.service import Service
from support.commands import forerun
from support.serving import serving
from support.tiny import make_checkpoint

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    for seed, (name, variant) in enumerate({"a": "llama", "b": "qwen3", "c": "qwen3_5"}.items()):
        convert(make_checkpoint(folder / variant, variant, seed=seed), folder / f"{name}.gguf")
    return {name: folder / f"{name}.gguf" for name in "abc"}


def loaded(server):
    return {model["name"]: model["size"] for model in json.loads(server.ask("/api/ps").text)["models"]}


def chat(server, model, text="Hello", **options):
    messages = [{"role": "user", "content": text}]
    return server.client().chat.completions.create(model=model, messages=messages, **{"max_tokens": 8} | options)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def memory_for(files):
    """The flag that leaves room for so many of them, and not for one more."""
    with serving(*files.values()) as server:
        empty = psutil.Process(server.process.pid).memory_info().rss
        assert loaded(server) == {}
        for name in files:
            chat(server, name)
        largest = max(loaded(server).values())
    return lambda count: ("--max-memory", f"{(empty + (count + 0.4) * largest) / 2**20:.0f}MiB")


def test_mixed_requests_each_get_their_own_reply_in_memory_for_two(files, memory_for):
    chance = random.Random(0)
    asked = [(chance.choice("abc"), f"Question {index % 7}", index % 2 == 0) for index in range(200)]
    alone = {name: LLM(path) for name, path in files.items()}

    def ask(request):
        name, text, stream = request
        reply = chat(server, name, text, stream=stream)
        assert len(loaded(server)) <= 2
        if not stream:
            return reply.model, reply.choices[0].message.content
        chunks = list(reply)
        return chunks[0].model, "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    with serving(*files.values(), *memory_for(2)) as server, ThreadPoolExecutor(8) as clients:
        replies = list(clients.map(ask, asked))
    for (name, text, _), reply in zip(asked, replies, strict=True):
        assert reply == (name, alone[name].chat([{"role": "user", "content": text}], max_tokens=8).message["content"])


def test_the_least_recently_used_leaves(files, memory_for):
    with serving(*files.values(), *memory_for(2)) as server:
        for name in "abac":
            chat(server, name)
        assert loaded(server).keys() == {"a", "c"}


def test_a_busy_model_stays_and_the_next_waits_for_it(tiny_gguf, files, memory_for):
    endless = tiny_gguf(max_position_embeddings=30_000)
    with serving(endless, files["b"], *memory_for(1)) as server, ThreadPoolExecutor() as clients:
        body = {"model": "model", "messages": HELLO, "ignore_eos": True, "max_tokens": 29_000, "stream": True}
        connection = server.open("/v1/chat/completions", body)
        response = connection.getresponse()
        waiting = clients.submit(chat, server, "b")
        time.sleep(0.5)
        assert (loaded(server).keys(), waiting.done()) == ({"model"}, False)
        response.close()
        connection.close()
        assert waiting.result(60).model == "b"
        assert loaded(server).keys() == {"b"}


def test_a_client_that_leaves_while_it_waits_keeps_nobody_waiting(tiny_gguf, files, memory_for):
    endless = tiny_gguf(max_position_embeddings=30_000)
    with serving(endless, files["b"], *memory_for(1)) as server:
        body = {"model": "model", "messages": HELLO, "ignore_eos": True, "max_tokens": 29_000, "stream": True}
        with contextlib.closing(server.open("/v1/chat/completions", body)) as busy, busy.getresponse():
            with contextlib.closing(server.open("/v1/chat/completions", {"model": "b", "messages": HELLO})):
                time.sleep(1)
            assert chat(server, "model").model == "model"
            assert loaded(server).keys() == {"model"}


def test_an_idle_model_leaves_when_its_time_is_up(files):
    with serving(files["a"], files["b"], "--keep-alive", "300ms") as server:
        server.ask("/api/generate", {"model": "a", "keep_alive": "1h"})
        chat(server, "b")
        until(lambda: loaded(server).keys() == {"a"})


def test_a_model_that_leaves_is_freed_before_the_next_is_loaded(files, monkeypatch):
    programs, load = [], pool.load

    def watched(*arguments, **keywords):
        assert all(program() is None for program in programs)
        runtime = load(*arguments, **keywords)
        programs.append(weakref.ref(runtime.engine.model.backbone.program))
        return runtime

    async def ask_each():
        for name in "abcab":
            body = {"model": name, "messages": HELLO, "max_tokens": 4, "json_schema": {"type": "object"}}
            assert (await service.answer("/v1/chat/completions", json.dumps(body).encode(), Client()))[0] == 200

    monkeypatch.setattr(pool, "load", watched)
    catalog = Catalog([Entry.of(path, ModelParams()) for path in files.values()])
    service = Service(pool.ModelPool(catalog, pool.PoolSettings()))
    service.pool.machine.memory = 200 << 20
    asyncio.run(ask_each())
    assert len(programs) == 5


def test_names(files, tmp_path):
    damaged = shutil.copy(files["a"], tmp_path / "damaged.gguf")
    damaged.write_bytes(damaged.read_bytes()[:-5000])
    with serving(files["a"], files["b"], damaged) as server:
        assert chat(server, "A:latest").model == "a"
        for name in (str(files["c"]), "HuggingFaceTB/SmolLM2-135M-Instruct", "../a"):
            with pytest.raises(openai.NotFoundError, match="There are: a, b, damaged"):
                chat(server, name)
        assert "Name one of this server's models" in server.ask("/v1/chat/completions", {"messages": HELLO}).text
        assert server.ask("/v1/completions?model=b", {"prompt": "Hi", "max_tokens": 1}).status == 200
        with pytest.raises(openai.InternalServerError, match=r"damaged cannot be loaded: damaged\.gguf is cut off"):
            chat(server, "damaged")
        assert chat(server, "b").model == "b"
        status, table, _ = forerun("ps", "--port", server.port)
        assert (status, [line.split()[0] for line in table.splitlines()]) == (0, ["NAME", "a", "b"])


@pytest.mark.parametrize(
    ("more", "message"),
    [(["--lora", "x"], "belongs to one model"), (["--ray"], "exactly one"), (["--keep-alive", "soon"], "10m")],
)
def test_flags_that_cannot_work_are_refused(files, more, message):
    status, _, log = forerun("serve", files["a"], files["b"], "--port", 0, *more)
    assert (status, message in log) == (2, True), log


def test_two_files_cannot_have_one_name(files, tmp_path):
    status, _, log = forerun("serve", files["a"], shutil.copy(files["b"], tmp_path / "a.gguf"), "--port", 0)
    assert (status, "would both be called a" in log) == (2, True)
