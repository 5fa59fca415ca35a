"""A token's result depends on its own sequence and nothing else."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from forerun import LLM
from forerun.loading import loader
from forerun.runner.memory import MemoryPlan
from support.pools import assert_nothing_is_lost
from support.tiny import outcome, random_ids

OPTIONS = {"max_tokens": 70, "temperature": 0.8, "seed": 3, "logprobs": 2, "ignore_eos": True}


@pytest.mark.parametrize(("quant", "kv_type"), [(None, "f32"), ("q4_0", "f16")])
@pytest.mark.parametrize("variant", ["qwen3", "glm4_moe"])
def test_logits_are_bit_equal_across_threads_and_chunk_sizes(tiny, variant, quant, kv_type):
    ids = random_ids(600)
    results = {
        LLM(tiny(variant), quant=quant, kv_type=kv_type, threads=threads, batch_size=size).logits(ids).tobytes()
        for threads in (1, 2, 3)
        for size in (1, 7, 64, 1000)
    }
    assert len(results) == 1


def test_a_real_models_logits_are_bit_equal_across_threads_chunks_and_neighbours(smollm):
    ids, results = random_ids(280), set()
    for threads, size in ((1, 512), (2, 5), (3, 100)):
        llm = LLM(smollm, quant="q4_0", threads=threads, batch_size=size)
        neighbours = [llm.stream("Once upon a time", ignore_eos=True) for _ in range(threads - 1)]
        results.add(llm.logits(ids).tobytes())
        assert all(stream._cursor._request.pieces for stream in neighbours)
    assert len(results) == 1


@pytest.mark.parametrize("pages", [1000, 7], ids=["roomy", "preempting"])
def test_neighbours_in_a_batch_change_nothing(tiny, tiny_gguf, monkeypatch, pages):
    prompts = [random_ids(length, length) for length in (1, 300, 63, 64, 65, 250, *range(2, 36))]
    alone = LLM(tiny(), quant="q8_0", spec_type="none")
    monkeypatch.setattr(loader, "plan_memory", lambda *_: MemoryPlan(448, pages, 0))
    llm = LLM(
        tiny_gguf("llama", "q8_0"),
        spec_type="draft-simple",
        spec_draft_model=tiny_gguf("llama", "q4_0"),
        batch_size=50,
        threads=3,
    )
    replies = llm.generate_batch(prompts, **OPTIONS)
    assert [outcome(reply) for reply in replies] == [outcome(alone.generate(prompt, **OPTIONS)) for prompt in prompts]
    assert sum(reply.timings.draft_n_accepted for reply in replies) > 0
    assert_nothing_is_lost(llm)


def test_threads_that_share_a_model_each_get_their_own_answer(tiny):
    llm = LLM(tiny(), spec_draft_model=tiny(seed=1))
    prompts = [random_ids(30, index % 3) for index in range(24)]

    def ask(index):
        if index % 2:
            return llm.generate(prompts[index], **OPTIONS)
        stream = llm.stream(prompts[index], **OPTIONS)
        assert "".join(stream) == stream.result.text
        return stream.result

    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(ask, range(24)))
    assert [outcome(reply) for reply in replies] == [outcome(llm.generate(prompt, **OPTIONS)) for prompt in prompts]
