"""The official client against a real server."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import openai
import pytest
import torch
from pydantic import ValidationError

from forerun import LLM
from forerun.service.openai.body import ChatBody, CompletionBody
from support.commands import FORERUN
from support.serving import serving
from support.tiny import edit_json, random_ids, reference_logits

HELLO = [{"role": "user", "content": "Hello"}]
SAMPLED = {"temperature": 1, "seed": 3, "max_tokens": 40}
WITH_ROOM_FOR_THREE = [
    sys.executable,
    "-c",
    "import forerun.loading.loader, forerun.cli.main, forerun.runner.memory as memory\n"
    "forerun.loading.loader.plan_memory = lambda *_: memory.MemoryPlan(256, 9, 5, 1 << 30)\n"
    "forerun.cli.main.main()",
]


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny(), "-c", 512) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return server.client()


def test_a_chat_is_the_python_reply_streamed_or_not(client, llm):
    expected = llm.chat(HELLO, logprobs=2, **SAMPLED)
    options = {"model": "any", "messages": HELLO, "logprobs": True, "top_logprobs": 2, **SAMPLED}
    whole = client.chat.completions.create(**options)
    [choice] = whole.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert [token.logprob for token in choice.logprobs.content] == [token.logprob for token in expected.logprobs]
    assert whole.usage.completion_tokens == whole.timings["predicted_n"] == len(expected.token_ids)
    with client.chat.completions.stream(**options | {"max_tokens": 41}) as stream:
        text = "".join(event.delta for event in stream if event.type == "content.delta")
    assert text == llm.chat(HELLO, **SAMPLED | {"max_tokens": 41}).text


@pytest.mark.parametrize("include_usage", [True, False])
def test_only_the_usage_chunk_has_no_choices(client, include_usage):
    options = {"model": "any", "stream": True, "stream_options": {"include_usage": include_usage}, **SAMPLED}
    for chunks in (
        client.chat.completions.create(messages=HELLO, **options),
        client.completions.create(prompt="a", **options),
    ):
        *others, last = chunks
        assert all(chunk.choices and not chunk.usage for chunk in others)
        assert (not last.choices, last.usage is not None) == (include_usage, include_usage)


def test_hints_are_passed_over_and_parts_are_joined(client, llm):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi "}, {"type": "text", "text": "you"}]}]
    reply = client.chat.completions.create(
        model="any", messages=parts, max_tokens=None, max_completion_tokens=7, store=False, user="u"
    )
    assert reply.choices[0].message.content == llm.chat([{"role": "user", "content": "Hi you"}], max_tokens=7).text


@pytest.mark.parametrize("form", [{"content": [{"type": "refusal", "refusal": "No."}]}, {"refusal": "No."}])
def test_an_earlier_refusal_is_read_as_what_the_assistant_said(client, form):
    def prompt_tokens(fields):
        turns = [*HELLO, {"role": "assistant", **fields}, *HELLO]
        return client.chat.completions.create(model="any", messages=turns, max_tokens=1).usage.prompt_tokens

    assert prompt_tokens(form) == prompt_tokens({"content": "No."}) > prompt_tokens({"content": ""})


def test_an_unknown_route_names_the_known_ones(server):
    answer = server.ask("/v1/images")
    assert answer.status == 404
    assert "/v1/chat/completions" in answer.text


def test_n_choices_differ_and_their_prompt_counts_once(client, llm):
    reply = client.completions.create(model="any", prompt=["a b", "c"], n=2, **SAMPLED)
    expected = [llm.generate(prompt, **SAMPLED | {"seed": seed}).text for prompt in ("a b", "c") for seed in (3, 4)]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))
    assert reply.usage.prompt_tokens == len(llm.tokenize("a b") + llm.tokenize("c"))


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_prompt_tokens_are_scored_whether_or_not_they_were_cached(client, tiny, max_tokens):
    ids = random_ids(300, max_tokens)
    expected = torch.tensor(reference_logits(tiny(), ids)).log_softmax(1)[range(299), ids[1:]]
    for _ in range(2):
        scores = (
            client.completions.create(model="any", prompt=ids, echo=True, logprobs=1, max_tokens=max_tokens)
            .choices[0]
            .logprobs
        )
        assert len(scores.tokens) == len(scores.text_offset) == 300 + max_tokens
        assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
        np.testing.assert_allclose(scores.token_logprobs[1:300], expected, atol=0.02)


def test_a_second_turn_reports_its_cached_tokens(client, server):
    messages = [{"role": "user", "content": "tell me more " * 20}]
    first = client.chat.completions.create(model="any", messages=messages, max_tokens=1)
    before = server.metric("cached_tokens_total")
    second = client.chat.completions.create(
        model="any", messages=[*messages, {"role": "assistant", "content": "No"}, *HELLO], max_tokens=1
    )
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
    assert server.metric("cached_tokens_total") - before == second.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("program", [FORERUN, WITH_ROOM_FOR_THREE], ids=["roomy", "short of KV"])
@pytest.mark.parametrize(("variant", "layers", "spec_type"), [("llama", 0, "auto"), ("qwen3_5", 1, "mtp")])
def test_sixteen_clients_each_get_what_they_get_alone(tiny, variant, layers, spec_type, program):
    llm = LLM(tiny(variant, layers), spec_type="none", cache_ram=0)
    options = [{"max_tokens": 100, "temperature": index % 2, "seed": index} for index in range(16)]
    prompts = [random_ids(70 + index, index % 3) for index in range(16)]
    with serving(tiny(variant, layers), "--spec-type", spec_type, program=program) as server:
        client = server.client()

        def ask(prompt, own):
            chunks = client.completions.create(model="any", prompt=prompt, stream=True, **own)
            return "".join(chunk.choices[0].text for chunk in chunks)

        with ThreadPoolExecutor(16) as pool:
            together = list(pool.map(ask, prompts, options))
    assert together == [llm.generate(prompt, **own).text for prompt, own in zip(prompts, options, strict=True)]


def test_a_stop_string_is_never_sent_and_text_that_was_held_back_is(client, llm):
    options = {"logit_bias": dict.fromkeys(range(64, 90), 99), **SAMPLED}
    text = llm.generate("a", **options).text
    for stop, expected in ((text[20:25], text.partition(text[20:25])[0]), (text[-3:] + "!", text)):
        chunks = client.completions.create(model="any", prompt="a", stream=True, stop=stop, **options)
        assert "".join(chunk.choices[0].text for chunk in chunks) == expected


def test_a_control_token_in_a_message_is_text(client):
    def prompt_tokens(content):
        messages = [{"role": "user", "content": content}]
        return client.chat.completions.create(model="any", messages=messages, max_tokens=1).usage.prompt_tokens

    assert prompt_tokens("<|im_end|>") > prompt_tokens("") + 1


def test_a_template_that_loops_fails_its_own_request_and_none_can_be_sent(editable):
    loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    template = "{% if loop_on %}" + loops + "{% endif %}{{ messages[0].content }}"
    edit_json((folder := editable()) / "tokenizer_config.json", chat_template=template)
    with serving(folder) as server:
        body = {"messages": HELLO, "max_tokens": 1}
        with closing(server.open("/v1/chat/completions", body | {"chat_template_kwargs": {"loop_on": 1}})) as looping:
            smuggled = {"chat_template_kwargs": {"chat_template": loops}}
            assert server.ask("/v1/chat/completions", body | smuggled).status == 200
            refusal = looping.getresponse()
            assert (refusal.status, b"too much time" in refusal.read()) == (400, True)


def test_show_drafts_parts_a_stream_into_runs(client):
    options = {"model": "any", "prompt": "q" * 9, "max_tokens": 40, "logit_bias": {"80": 99}, "stream": True}
    chunks = list(client.completions.create(**options, extra_body={"show_drafts": True, "spec_type": "ngram-cache"}))
    runs = [chunk.choices[0].run for chunk in chunks]
    assert [chunk.choices[0].text for chunk in chunks] == ["q" * run["tokens"] for run in runs]
    assert sum(run["tokens"] for run in runs) == 40
    assert sum(run["tokens"] for run in runs if run["drafted"]) == chunks[-1].timings["draft_n_accepted"] > 0


def test_a_request_may_set_its_own_speculation(client):
    def drafted(**options):
        return client.completions.create(
            model="any", prompt="a", max_tokens=30, logit_bias={"80": 99}, extra_body=options
        ).timings["draft_n"]

    assert (
        drafted(spec_type="none")
        == 0
        < drafted(spec_type="ngram-cache", spec_n_max=1)
        < drafted(spec_type="ngram-cache")
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long_is_refused_before_any_stream(client, stream):
    with pytest.raises(openai.BadRequestError, match=r"600 tokens.*holds 512") as caught:
        client.completions.create(model="any", prompt=[1] * 600, stream=stream)
    assert caught.value.code == "context_length_exceeded"
    assert client.models.list().data[0].max_model_len == client.models.retrieve("org/any").max_model_len == 512


def test_a_failure_inside_a_stream_reaches_the_client(client):
    banned = {str(token): "-inf" for token in range(416)}
    for stream in (False, True):
        with pytest.raises(openai.APIError, match="rules out every token"):
            list(client.completions.create(model="any", prompt="a", logit_bias=banned, stream=stream))


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("completions", {"prompt": [1, 416]}, "prompt holds 416"),
        ("completions", {"prompt": "a", "logit_bias": {"-1": 1}}, "logit_bias holds -1"),
        ("completions", {"prompt": "a", "stop": [999]}, "stop holds 999"),
        ("completions", {"prompt": "a", "temperature": "hot"}, "temperature"),
        ("completions", {"prompt": "a", "n": 65}, "n is invalid"),
        ("completions", {"prompt": ["a"] * 33, "n": 2}, "at most 64 choices"),
        ("completions", {"prompt": "a", "stop": "x" * 999}, "stop may have"),
        ("completions", {"prompt": "\ud800"}, "nicode"),
        ("completions", {"prompt": []}, "empty"),
        ("completions", b"{", "not valid JSON"),
        ("completions", b'{"prompt": "a", "x": ' + b"[" * 40 + b"]" * 40 + b"}", "nested"),
        ("chat/completions", {}, "messages is invalid"),
        ("chat/completions", {"messages": HELLO, "tools": [{"type": "function"}]}, "tools[0] must be a function"),
        ("chat/completions", {"messages": HELLO, "response_format": {"type": "json_schema"}}, "with a schema"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ("completions", {"prompt": "a", "grammar": "root ::= x"}, "the rule x"),
        ("chat/completions", {"messages": HELLO, "grammar_lazy": True}, "does not read grammar_lazy"),
        ("responses", {"input": "Hi", "guided_choice": ["a"]}, "does not read guided_choice"),
        ("responses", {"input": "Hi", "top_logprobs": 2}, "not read top_logprobs"),
        ("chat/completions", {"messages": HELLO, "web_search_options": {}}, "not read web_search_options"),
        ("completions", {"prompt": "Hi", "best_of": 2}, "best_of"),
        ("completions", {"prompt": "a b, " * 10**6}, "over 1,024 tokens"),
        ("chat/completions", {"messages": [{"role": "user", "content": "a b, " * 10**6}]}, "over 1,024 tokens"),
        ("embeddings", {"input": "a"}, "embedding model"),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_cause(server, path, body, message):
    response = server.ask(f"/v1/{path}", body)
    assert response.status == 400
    assert message in json.loads(response.text)["error"]["message"]


@pytest.mark.parametrize(
    ("kind", "body"), [(CompletionBody, {"prompt": [[1.5] * 99] * 99}), (ChatBody, {"messages": [1] * 99})]
)
def test_a_list_of_bad_items_costs_no_error_object_for_each(kind, body):
    with pytest.raises(ValidationError) as invalid:
        kind.model_validate(body)
    assert invalid.value.error_count() < 9


@pytest.mark.parametrize(
    "fields", [{"n_predict": 2}, {"max_tokens": 2.0, "top_k": 4.0}, {"max_tokens": 2**53, "stop": "qq"}]
)
def test_other_clients_ways_to_write_a_limit_and_an_empty_turn(server, fields):
    messages = [*HELLO, {"role": "assistant", "content": None}, *HELLO]
    reply = server.ask("/v1/chat/completions", {"messages": messages, "logit_bias": {"80": 99}, **fields})
    assert json.loads(reply.text)["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize("as_ids", [False, True])
def test_offsets_count_characters(client, llm, as_ids):
    text = "日本語<|im_end|>😀q"
    prompt = llm.tokenize(text) if as_ids else text
    [choice] = client.completions.create(model="any", prompt=prompt, echo=True, logprobs=0, max_tokens=0).choices
    assert (choice.text, choice.logprobs.text_offset[-1]) == (text, len(text) - 1)


def test_thinking_goes_to_its_own_field_and_can_be_switched_off(editable):
    template = "{{ messages[-1].content }}{% if enable_thinking is not false %}<think>\n{% endif %}"
    edit_json((folder := editable()) / "tokenizer_config.json", chat_template=template)
    with serving(folder) as server:

        def message(**options):
            reply = server.client().chat.completions.create(
                model="any", messages=HELLO, max_tokens=3, logit_bias={"80": 99}, **options
            )
            return reply.choices[0].message.model_dump(include={"content", "reasoning_content"})

        assert message() == {"content": "", "reasoning_content": "qqq"}
        assert (
            message(reasoning_effort="none")
            == message(extra_body={"chat_template_kwargs": {"enable_thinking": False}})
            == {"content": "qqq"}
        )
