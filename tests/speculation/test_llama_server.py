"""On the same float32 files, each type drafts and accepts as many tokens as llama.cpp's does."""

import contextlib
import itertools
import shutil
import subprocess

import pytest
import torch

from forerun import LLM
from forerun.jobs.convert import convert
from forerun.options.params import ModelParams
from forerun.speculation.ngram_table import read_table
from support.assistants import Assistant
from support.block_heads import BlockHead
from support.drafting import SHORT_NGRAMS
from support.eagle3 import Head
from support.heads import edit_tensors
from support.llama_server import running_llama_server
from support.tiny import VOCAB_SIZE, random_ids, reference_model
from support.training import predictable, train

pytestmark = pytest.mark.filterwarnings("ignore:spec_ngram_mod_n_match")
PROMPT = [(40, 50, 60)[token % 3] for token in random_ids(90)]
BIAS = {40: 30, 50: 30, 60: 30}


@contextlib.contextmanager
def llama_server(model, bias=BIAS, **options):
    names = ModelParams.definitions()
    flags = {
        next(f for f in names[name].flags.split() if f.startswith("--spec")): value for name, value in options.items()
    }
    body = {"n_predict": 200, "temperature": 0, "logit_bias": list(bias.items())}
    with running_llama_server(model, flags) as post:
        yield lambda prompt: post(
            "/completion", body | {"prompt": prompt, "return_tokens": True, "cache_prompt": False}
        )


@pytest.mark.parametrize(
    "spec_type", ["ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-map-k,ngram-mod"]
)
def test_ngram_types_count_alike(llama_cpp, tiny_gguf, spec_type):
    options = {"spec_type": spec_type, **SHORT_NGRAMS}
    with llama_server(tiny_gguf(), **options) as complete:
        theirs = complete(PROMPT)
    ours = LLM(tiny_gguf(), kv_type="f32", **options).generate(PROMPT, max_tokens=200, logit_bias=BIAS)
    assert ours.token_ids == theirs["tokens"]
    assert 0 < ours.timings.draft_n_accepted == theirs["timings"]["draft_n_accepted"]
    assert ours.timings.draft_n == theirs["timings"]["draft_n"]


def test_an_eagle3_head_counts_alike(llama_cpp, tiny_gguf, tmp_path):
    # llama.cpp's drafters see no logit bias, so this head has only the tokens that the bias allows.
    head, target = Head(taps=(1, 0, 2), vocabulary=tuple(BIAS)), tiny_gguf(num_hidden_layers=5)
    options = {
        "spec_type": "draft-eagle3",
        "spec_draft_model": head.save(tmp_path / "head", "gguf", target),
        "spec_n_max": 3,
    }
    with llama_server(target, **options) as complete:
        theirs = complete(PROMPT)
    ours = LLM(target, kv_type="f32", **options).generate(PROMPT, max_tokens=200, logit_bias=BIAS)
    assert ours.token_ids == theirs["tokens"]
    assert 0 < ours.timings.draft_n_accepted == theirs["timings"]["draft_n_accepted"]


def check_counts(target, bias, **options):
    with llama_server(target, bias, **options) as complete:
        theirs = complete(PROMPT)
    ours = LLM(target, kv_type="f32", **options).generate(PROMPT, max_tokens=200, logit_bias=bias)
    assert ours.token_ids == theirs["tokens"]
    assert 0 < ours.timings.draft_n_accepted == theirs["timings"]["draft_n_accepted"]
    assert ours.timings.draft_n == theirs["timings"]["draft_n"]


def test_an_assistant_counts_alike(llama_cpp, tiny, tiny_gguf, tmp_path):
    head, target = Assistant.of(tiny("gemma4")), tiny_gguf("gemma4")
    table = head.model.lm_head.weight
    table[[40, 50, 60]] = 99 * torch.stack([table[1], table[2], -table[1] - table[2]])  # one of them always wins
    path = head.save(tmp_path / "head.gguf", target)
    check_counts(target, BIAS, spec_type="draft-mtp", spec_draft_model=path, spec_n_max=3, spec_p_min=0)


def with_a_lively_choice_of_three(folder, head):
    """Their logits ignore the usual states of the model and of the head, or both would repeat one token."""
    states = [reference_model(folder).model(torch.tensor([PROMPT]))[0][0, 30:].detach()]
    rows = head.reference(folder, lambda *inputs: states.append(head.final_states(*inputs)) or states[-1])
    for end in range(70, 90):
        rows(PROMPT[:end], [0] * 4)
    usual = torch.cat([torch.linalg.svd(part).Vh[:4] for part in (states[0], torch.cat(states[1:]))])
    first, second = 60 * torch.linalg.svd(usual).Vh[-2:]

    def edit(tensors):
        tensors["lm_head.weight"][list(BIAS)] = torch.stack([first, second, -first - second])
        return tensors

    return edit_tensors(folder, edit)


@pytest.mark.parametrize(
    ("head", "p_min"),
    [
        (BlockHead(), 0),
        (BlockHead(window=37, extras=("sinks", "embedding")), 0.9),
        (BlockHead("dspark"), 0.5),
        (BlockHead("dspark", from_anchor=False, vocabulary=tuple(BIAS), causal=True), 0),
        (BlockHead("dflash2"), 0),
    ],
)
def test_a_block_head_counts_alike(llama_cpp, editable, tmp_path, head, p_min):
    folder = with_a_lively_choice_of_three(editable("qwen3", num_hidden_layers=3, tie_word_embeddings=False), head)
    convert(folder, target := tmp_path / "model.gguf")
    # Published files have been through llama-quantize, which drops outer axes of one.
    llama_cpp("llama-quantize", head.save(tmp_path / "saved.gguf", target), path := tmp_path / "head.gguf", "COPY")
    options = {"spec_type": f"draft-{head.kind}", "spec_draft_model": path, "spec_n_max": 4, "spec_p_min": p_min}
    check_counts(target, {}, **options)


def test_a_trained_eagle3_head_is_accepted_as_often(llama_cpp, tmp_path):
    convert(predictable(tmp_path / "model"), target := tmp_path / "model.gguf")
    train(target, tmp_path / "head.gguf", ticks=200, disk=1 << 23)
    options = {"spec_type": "draft-eagle3", "spec_draft_model": tmp_path / "head.gguf", "spec_n_max": 1}
    with llama_server(target, {}, **options) as complete:
        theirs = complete(PROMPT)
    ours = LLM(target, kv_type="f32", **options).generate(PROMPT, max_tokens=200)
    assert ours.token_ids == theirs["tokens"]
    assert 3 < ours.timings.draft_n_accepted == pytest.approx(theirs["timings"]["draft_n_accepted"], abs=3)


@pytest.mark.skipif(not shutil.which("llama-lookup-create"), reason="needs llama-lookup-create on the PATH")
def test_tables_go_both_ways(tiny_gguf, llm, tmp_path):
    static, dynamic, merged = (tmp_path / name for name in ("static", "dynamic", "merged"))
    (tmp_path / "text").write_text(text := "a" * 3 + " quick brown fox" * 20)
    command = ["llama-lookup-create", "-m", tiny_gguf(), "-f", tmp_path / "text", "-lcs", static, "-c", "512"]
    subprocess.run(command, check=True, capture_output=True)
    ids = llm.tokenize(text)
    assert read_table(static, VOCAB_SIZE).keys() == set(itertools.pairwise(ids[:-1]))
    with LLM(tiny_gguf(), spec_type="ngram-cache", lookup_cache_static=static, lookup_cache_dynamic=dynamic) as ours:
        timings = ours.generate(ids[-4:-3], max_tokens=4, logit_bias={ids[-3]: 99}).timings
        assert timings.draft_n >= 2
    subprocess.run(["llama-lookup-merge", dynamic, dynamic, merged], check=True, capture_output=True)
    doubled = {
        ngram: {t: 2 * n for t, n in counts.items()} for ngram, counts in read_table(dynamic, VOCAB_SIZE).items()
    }
    assert read_table(merged, VOCAB_SIZE) == doubled != {}
