import asyncio
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from forerun import LLM, ArgumentError, AsyncLLM, ForerunError, Noul
from support.stepping import Passes, settle
from support.tiny import random_ids

ENDLESS = {"max_tokens": 900, "ignore_eos": True}


@pytest.fixture(scope="module")
def async_llm(tiny):
    return AsyncLLM(tiny(), spec_type="none")


def test_it_has_every_method_with_the_same_arguments():
    names = [name for name, _ in inspect.getmembers(LLM, inspect.isfunction) if not name.startswith("_")]
    assert len(names) > 10
    for name in ("__init__", *names):
        ours, theirs = (inspect.signature(getattr(kind, name)).parameters for kind in (AsyncLLM, LLM))
        assert ours == theirs, name


def test_fifty_calls_share_steps_hold_no_threads_and_equal_their_replies_alone(async_llm, llm, monkeypatch):
    calls = [(f"Count to {n}.", {"max_tokens": 4 + n % 9, "temperature": n % 3, "seed": n}) for n in range(50)]
    passes = Passes(async_llm, monkeypatch, stop_at=0)
    submit, submitted = async_llm._engine.submit, []
    monkeypatch.setattr(async_llm._engine, "submit", lambda each: (submit(each), submitted.append(each)))

    async def main():
        # With the engine held, all fifty can reach it through one thread only if none keeps that thread.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        replies = asyncio.gather(*(async_llm.chat(text, logprobs=0, **options) for text, options in calls))
        async with asyncio.timeout(60):
            while len(submitted) < 50:
                await asyncio.sleep(0.01)
        passes.go_on.set()
        return await replies

    for reply, (text, options) in zip(asyncio.run(main()), calls, strict=True):
        alone = llm.chat(text, logprobs=0, **options)
        assert (reply.text, reply.logprobs) == (alone.text, alone.logprobs)
    assert max(map(len, passes.chunks)) > 10


async def read_all(stream):
    return [piece async for piece in stream]


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.generate("a", **ENDLESS),
        lambda model: model.generate_batch(["a", "b"], **ENDLESS),
        lambda model: read_all(model.stream("a", **ENDLESS)),
        lambda model: model.stream("a", **ENDLESS).result(),
        lambda model: model.logits(random_ids(1000)),
    ],
)
def test_a_cancelled_call_stops_within_a_step(async_llm, monkeypatch, call):
    passes = Passes(async_llm, monkeypatch, stop_at=1)

    async def main():
        task = asyncio.create_task(call(async_llm))
        assert await asyncio.to_thread(passes.stopped.wait, 60)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        passes.go_on.set()
        settle(async_llm)

    asyncio.run(main())
    assert len(passes) == 2


def test_a_stream_joins_to_the_reply_and_reports_its_prompt_on_the_loop(async_llm, llm):
    prompt, reports = random_ids(300), []

    def report(done, total):
        reports.append((done, total, threading.current_thread()))

    async def main():
        async with async_llm.stream(prompt, max_tokens=70, ignore_eos=True, on_prompt_progress=report) as stream:
            return await read_all(stream), await stream.result()

    pieces, result = asyncio.run(main())
    assert "".join(pieces) == result.text == llm.generate(prompt, max_tokens=70, ignore_eos=True).text
    assert reports[-1] == (300, 300, threading.current_thread())


def test_a_stream_that_is_closed_or_dropped_leaves_the_engine(async_llm):
    async def main():
        async with async_llm.stream("a", **ENDLESS) as stream:
            first = await anext(stream)
        assert await read_all(stream) == []
        async for _ in async_llm.stream("b", **ENDLESS):
            break
        unstarted = async_llm.stream("c", **ENDLESS)
        await unstarted.close()
        return first, await stream.result(), await unstarted.result()

    first, closed, unstarted = asyncio.run(main())
    assert (closed.text, closed.finish_reason) == (first, "cancelled")
    assert (unstarted.text, unstarted.finish_reason) == ("", "cancelled")
    settle(async_llm)
    assert not async_llm._engine._queue.groups


def test_other_calls_and_errors_are_those_of_llm(tiny, llm):
    questions = {"q": Noul("Is it?")}

    async def main():
        async with AsyncLLM(tiny()) as model:
            np.testing.assert_array_equal(await model.logits([1, 2, 3]), llm.logits([1, 2, 3]))
            assert await model.decide("It is.", questions) == llm.decide("It is.", questions)
            assert await model.generate_batch([]) == []
            with pytest.raises(ArgumentError, match="Did you mean top_k"):
                await read_all(model.stream("a", topk=1))
        with pytest.raises(ForerunError, match="closed"):
            await model.chat("Hi")

    asyncio.run(main())


def test_a_stream_that_is_open_when_the_model_closes_still_finishes(tiny, llm):
    async def main():
        async with AsyncLLM(tiny()) as model:
            stream = model.stream("a", max_tokens=5)
        return await stream.result()

    assert asyncio.run(main()).token_ids == llm.generate("a", max_tokens=5).token_ids
