"""Places are shared between requests, and a stream that nobody reads gives up its own."""

import contextlib
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from forerun import LLM
from forerun.engine.engine import MAX_RUNNING
from forerun.engine.stream import LEAD
from forerun.loading import loader
from forerun.runner.memory import MemoryPlan
from support.pools import assert_nothing_is_lost
from support.serving import serving
from support.stepping import Passes, settle
from support.tiny import outcome, random_ids

OPTIONS = {"max_tokens": 100, "temperature": 1.5, "seed": 2, "logprobs": 1, "ignore_eos": True}


def cramped(monkeypatch, model, pages, **options):
    monkeypatch.setattr(loader, "plan_memory", lambda *_: MemoryPlan(256, pages, 3))
    return LLM(model, **options)


@pytest.mark.parametrize(("count", "length"), [(32, 3), (32, 100), (100, 3)])
def test_a_short_request_starts_at_once_beside_a_wide_one(tiny, monkeypatch, count, length):
    llm = LLM(tiny(), spec_type="none", cache_ram=0, threads=1)
    prompts, options = [random_ids(length, seed) for seed in range(count)], OPTIONS | {"max_tokens": 8}
    alone = [outcome(llm.generate(prompt, **options)) for prompt in ("short", *prompts[-2:])]
    passes = Passes(llm, monkeypatch, stop_at=2)
    with ThreadPoolExecutor(1) as pool:
        wide = pool.submit(llm.generate_batch, prompts, **options)
        assert passes.stopped.wait(60)
        short = llm.stream("short", **options)
        passes.go_on.set()
        assert [outcome(reply) for reply in (short.result, *wide.result()[-2:])] == alone
    assert passes.of(short._cursor._request) == list(range(3, 3 + 8))
    assert max(map(len, passes.chunks)) <= MAX_RUNNING
    assert_nothing_is_lost(llm)


def test_unread_streams_stop_after_their_lead_and_hold_no_place(tiny, monkeypatch):
    llm = LLM(tiny(), spec_type="none", threads=1)
    passes = Passes(llm, monkeypatch)
    streams = [llm.stream([seed], **OPTIONS) for seed in range(MAX_RUNNING + 1)]
    settle(llm)
    assert {stream._cursor._request.cache.length - 1 for stream in streams} == {LEAD + 1}  # the first step beyond it
    before = len(passes)
    reply = llm.generate([7], **OPTIONS)
    assert [len(chunks) for chunks in passes.chunks[before:]] == [1] * 100
    assert outcome(streams[7].result) == outcome(reply)
    assert len(passes.of(streams[7]._cursor._request)) == 100  # it kept its pages, which nobody needed


@pytest.mark.parametrize("cache_ram", [0, 16])
@pytest.mark.parametrize("variant", ["llama", "qwen3_5"])
def test_streams_read_in_any_order_share_too_few_pages_and_get_what_they_would_alone(
    tiny, monkeypatch, variant, cache_ram
):
    rng = random.Random(cache_ram)
    prompts = [random_ids(rng.randrange(70, 150), seed) for seed in range(5)]
    alone = LLM(tiny(variant), spec_type="none", threads=1).generate_batch(prompts, **OPTIONS)
    llm = cramped(monkeypatch, tiny(variant), 4, cache_ram=cache_ram, batch_size=50, threads=1)
    reports = [None, None, None, lambda *_: None, lambda *_: None]
    streams = [llm.stream(p, on_prompt_progress=report, **OPTIONS) for p, report in zip(prompts, reports, strict=True)]
    texts, unread = dict.fromkeys(streams, ""), streams.copy()
    settle(llm)
    assert outcome(llm.generate(prompts[0], **OPTIONS)) == outcome(alone[0])
    while unread:
        stream = rng.choice(unread)
        pieces = [next(stream, "") for _ in range(rng.randrange(1, 50))]
        texts[stream] += "".join(pieces)
        if not pieces[-1]:
            unread.remove(stream)
    assert list(texts.values()) == [reply.text for reply in alone]
    assert [outcome(stream.result) for stream in streams] == list(map(outcome, alone))
    assert_nothing_is_lost(llm)


def test_a_client_that_stops_reading_pauses_its_stream_and_later_gets_all_of_it(tiny):
    """Its many alternatives fill the socket's buffers within some hundreds of steps."""
    plain = {"prompt": "a", "ignore_eos": True, "spec_type": "none", "temperature": 0, "max_tokens": 1500}
    wide = plain | {"stream": True, "n": 12, "logprobs": 20}
    with (
        serving(tiny(max_position_embeddings=2000), "-t", 1) as server,
        contextlib.closing(server.open("/v1/completions", wide)) as connection,
    ):
        unread = connection.getresponse()
        beside = json.loads(server.ask("/v1/completions", plain).text)["choices"][0]["text"]
        assert server.metric("sequences") == 12  # they began first, and would have ended first
        events = [json.loads(line[6:]) for line in unread if line.startswith(b"data: {")]
    choices = [event["choices"][0] for event in events]
    assert {"".join(each["text"] for each in choices if each["index"] == index) for index in range(12)} == {beside}
