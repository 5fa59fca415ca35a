import logging
import math
import sys

import numpy as np
import pytest

from forerun import (
    LLM,
    ArgumentError,
    ContextLengthError,
    ForerunError,
    ForerunWarning,
    NotEnoughMemoryError,
    _native,
    submitted,
)
from forerun.jobs.convert import convert
from forerun.loading import preload
from support.tiny import VOCAB_SIZE, edit_json, random_ids


@pytest.mark.parametrize("bad", [-1, VOCAB_SIZE, 2**40])
def test_a_bad_token_id_is_refused_by_field(llm, bad):
    calls = {
        "The prompt": [
            lambda: llm.generate([1, bad]),
            lambda: llm.logits([bad]),
            lambda: llm.generate_batch([[1], [bad]]),
        ],
        "logit_bias": [lambda: llm.generate([1], logit_bias={bad: 1})],
        "stop": [lambda: llm.stream([1], stop=["a", bad])],
    }
    for field, attempts in calls.items():
        for attempt in attempts:
            with pytest.raises(ArgumentError, match=f"{field} holds {bad}.*0 to {VOCAB_SIZE - 1}"):
                attempt()
    assert len(llm.generate(np.array([1, 2]), max_tokens=3).token_ids) == 3


@pytest.mark.parametrize("prompt", ["", [], None, 5, b"a", [1.5], [True], [[1]], ["a"], np.array(3), {1, 2}], ids=repr)
def test_what_is_no_prompt_is_refused(llm, prompt):
    with pytest.raises(ValueError, match="prompt"):
        llm.generate(prompt)


def test_a_long_prompt_is_refused_with_both_counts(tiny):
    llm = LLM(tiny(), ctx_size=50)
    with pytest.raises(ContextLengthError, match="has 50 tokens, but the context holds 50, reply included"):
        llm.stream(random_ids(50))
    with pytest.raises(ContextLengthError, match="has 51 tokens"):
        llm.logits(random_ids(51))
    assert len(llm.logits(random_ids(50))) == 50
    assert len(llm.generate(random_ids(49)).token_ids) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temprature": 1}, "Unknown option 'temprature'. Did you mean temperature"),
        ({"threads": 1}, "Unknown option 'threads'.*when the model is loaded"),
        ({"max_new_tokens": 1}, r"Did you mean max_tokens\?$"),
        ({"tool": []}, "Did you mean tools"),
        ({"stream": True}, r"Call stream\(\)"),
        ({"xyzzy": 1}, "The options here are: max_tokens"),
        ({"temperature": -1}, r"temperature \(--temp\) must be a number from 0"),
        ({"temperature": math.nan}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"top_p": "0.9"}, "top_p"),
        ({"max_tokens": 2.5}, "max_tokens"),
        ({"seed": 2**64}, "seed"),
        ({"stop": ""}, "stop"),
        ({"stop": np.array(3)}, "stop"),
        ({"ignore_eos": "no"}, "ignore_eos"),
        ({"logit_bias": {1: math.inf}}, "logit_bias"),
        ({"logit_bias": {1.5: 1}}, "logit_bias"),
    ],
)
def test_a_bad_option_is_named(llm, options, message):
    with pytest.raises(ArgumentError, match=message):
        llm.generate("a", **options)


@pytest.mark.parametrize(
    "options", [{"quant": "q3"}, {"threads": 0}, {"kv_type": "q2"}, {"device": "tpu"}, {"n_ctx": 9}]
)
def test_a_bad_load_option_is_named_before_the_model_is_sought(options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        LLM("absent.gguf", **options)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "tokenizer_config.json"])
def test_any_named_end_token_ends_the_turn_unseen(editable, tmp_path, llm, file):
    folder = editable()
    (letter,) = llm.tokenize("x")
    if file == "tokenizer_config.json":
        edit_json(folder / file, eos_token="<|endoftext|>")
        (end,) = llm.tokenize("<|endoftext|>")
    else:
        edit_json(folder / file, eos_token_id=[5, 6, 7, letter, 9])
        end = letter
    convert(folder, tmp_path / "model.gguf")
    for model in (LLM(folder), LLM(tmp_path / "model.gguf")):
        reply = model.generate("a", logit_bias={end: 100})
        assert (reply.text, reply.token_ids, reply.finish_reason) == ("", [end], "stop")
        assert end not in model.generate("a", logit_bias={end: 100}, ignore_eos=True, max_tokens=5).token_ids


def test_defaults_come_from_the_generation_config(editable, tmp_path, llm):
    folder, defaults = editable(), {"temperature": 1.5, "top_k": 5, "top_p": 0.75, "repetition_penalty": 1.25}
    edit_json(folder / "generation_config.json", do_sample=True, **defaults)
    convert(folder, tmp_path / "model.gguf")
    options = {"max_tokens": 30, "seed": 1}
    for model in (LLM(folder), LLM(tmp_path / "model.gguf")):
        assert model.generate("a", **options).token_ids == llm.generate("a", **options, **defaults).token_ids
        greedy = model.generate("a", temperature=0, repetition_penalty=1, **options)
        assert greedy.token_ids == llm.generate("a", **options).token_ids


def test_without_a_seed_each_call_draws_anew(llm):
    first, second = llm.generate_batch(["a", "a"], temperature=2, max_tokens=40, ignore_eos=True)
    assert first.token_ids != second.token_ids


def test_memory_bounds_the_default_context_and_refuses_what_cannot_fit(tiny, monkeypatch):
    folder = tiny(max_position_embeddings=1 << 20)  # 256 bytes of KV for each token
    monkeypatch.setattr(preload, "available_memory", lambda: 138 << 20)
    assert 20_000 < LLM(folder).ctx_size < 40_000
    with pytest.raises(
        NotEnoughMemoryError, match=r"24 MiB for a context of 100,000.*138 MiB.*Set ctx_size \(-c\) to 39"
    ):
        LLM(folder, ctx_size=100_000)
    monkeypatch.setattr(preload, "available_memory", lambda: 1 << 20)
    with pytest.raises(NotEnoughMemoryError, match="Use fewer bits"):
        LLM(folder)


def test_a_context_beyond_the_trained_one_warns(tiny):
    with pytest.warns(ForerunWarning, match="trained on 1,024"):
        assert LLM(tiny(), ctx_size=2000).ctx_size == 2000


def test_loading_logs_kernels_threads_and_drafter_in_one_line(tiny, caplog):
    with caplog.at_level(logging.INFO, "forerun"), LLM(tiny(), threads=3, spec_draft_model=tiny()) as llm:
        (line,) = caplog.messages
    assert f"{_native.instruction_sets()[0]} kernels, 3 threads, drafter: auto (text, draft-simple)" in line
    with pytest.raises(ForerunError, match="closed"):
        llm.generate("a")


@pytest.mark.parametrize(("name", "hint"), [("n_ctx", r"ctx_size\?$"), ("temperature", "given with each call")])
def test_a_keyword_from_elsewhere_leads_to_ours(name, hint):
    with pytest.raises(ArgumentError, match=hint):
        LLM("absent.gguf", **{name: 1})


def test_chat_takes_a_text_as_the_users_message(llm):
    reply = llm.chat("Hello", max_tokens=8)
    assert reply.token_ids == llm.chat([{"role": "user", "content": "Hello"}], max_tokens=8).token_ids
    assert reply.token_ids != llm.generate("Hello", max_tokens=8).token_ids


@pytest.mark.parametrize(
    ("progress_bar", "is_terminal", "shown"),
    [(None, False, False), (None, True, True), (False, True, False), (True, False, True)],
)
def test_a_long_batch_shows_its_progress_where_it_is_seen(llm, monkeypatch, capsys, progress_bar, is_terminal, shown):
    monkeypatch.setattr(submitted, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    replies = llm.generate_batch(["a", "b", "c"], max_tokens=4, progress_bar=progress_bar)
    assert replies[2].token_ids == llm.generate("c", max_tokens=4).token_ids
    assert ("3/3" in capsys.readouterr().err) == shown


def test_results_read_well_and_their_text_stays_text(llm):
    reply = llm.generate("Hello", regex="<img src=x>")
    assert (str(reply), repr(reply)) == ("<img src=x>", "Completion(text='<img src=x>', finish_reason='stop')")
    assert "&lt;img src=x&gt;</pre>" in reply._repr_html_()
    question = {"type": "score", "instructions": "How good?", "criteria": ["<poor>", "good"]}
    decision = llm.decide("Fine.", {"<q>": question})
    share = decision.answers["<q>"].probabilities["0"]
    assert f"<caption>&lt;q&gt;</caption><tr><th>&lt;poor&gt;</th><td>{share:.1%}</td>" in decision._repr_html_()
