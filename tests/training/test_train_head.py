import hashlib
import re
import shutil

import filelock
import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from forerun import LLM, ArgumentError, ModelError, NotEnoughMemoryError
from forerun.checkpoint.types import WeightType
from forerun.jobs import train_head
from forerun.jobs.prompts import BUILT_IN
from forerun.loading.pairing import with_head
from forerun.models.eagle3 import Eagle3
from forerun.models.model_spec import ModelSpec
from forerun.models.opening import open_checkpoint
from forerun.runner import trained_head
from forerun.training.corpus import Corpus, TrainingText
from forerun.training.prompts import Prompts
from support.commands import forerun
from support.tiny import make_checkpoint
from support.training import predictable, train


@pytest.fixture(scope="module")
def head(tiny, tmp_path_factory):
    train(tiny(), path := tmp_path_factory.mktemp("trained") / "head.gguf")
    return path


def interrupt(stage, at):
    def on_progress(label, done, total):
        if label.startswith(stage) and done >= at:
            raise KeyboardInterrupt

    return on_progress


@pytest.mark.parametrize("kind", ["eagle3", "mtp"])
def test_acceptance_rises_with_training_and_the_text_stays(tmp_path, kind):
    model, acceptance, prompts = predictable(tmp_path / "model"), {}, [prompt.text for prompt in BUILT_IN]
    plain = [reply.token_ids for reply in LLM(model, spec_type="none").generate_batch(prompts, max_tokens=40)]
    for name, ticks in (("brief", 2), ("longer", 200)):
        train(model, tmp_path / name, kind, ticks, disk=1 << 23)
        llm = LLM(model, spec_draft_model=tmp_path / name, spec_n_max=1)
        for spec_type in ("auto", kind):
            replies = llm.generate_batch(prompts, max_tokens=40, spec_type=spec_type)
            assert [reply.token_ids for reply in replies] == plain
        acceptance[name] = sum(r.timings.draft_n_accepted for r in replies) / sum(r.timings.draft_n for r in replies)
    assert acceptance["longer"] > acceptance["brief"] + 0.15
    assert sorted(path.name for path in tmp_path.iterdir()) == ["brief", "longer", "model"]


def test_a_head_serves_every_form_of_its_model_and_no_other(tiny, tiny_gguf, head, tmp_path):
    for form in (tiny(), tiny_gguf(quant="q4_0")):
        assert LLM(form, spec_draft_model=head, spec_type="eagle3").generate("Hi", max_tokens=9).timings.draft_n
    for other in (make_checkpoint(tmp_path / "twin", "llama", seed=5), tiny("qwen3")):
        with pytest.raises(ArgumentError, match=f"trained for {tiny().name}, and .*{other.name} is another model"):
            LLM(other, spec_draft_model=head)


def test_the_digest_is_that_of_the_format(tiny, head):
    stored = load_file(tiny() / "model.safetensors")
    norms = torch.cat(
        [stored[f"model.{n}.weight"] for n in ("layers.0.input_layernorm", "layers.1.input_layernorm", "norm")]
    )
    expected = hashlib.sha256(norms.bfloat16().view(torch.uint8).numpy().tobytes()).hexdigest()
    fields = gguf.GGUFReader(head).fields
    assert [fields[f"forerun.head.{key}"].contents() for key in ("version", "target_digest")] == [1, expected]


def test_quant_leaves_a_trained_head_alone(tiny, head):
    stored = with_head(ModelSpec.open(tiny(), None), open_checkpoint(head), "q8_0").auxiliary(Eagle3).tensors
    assert {tensor.type for tensor in stored if len(tensor.shape) > 1} >= {WeightType.BF16, WeightType.Q4_0}
    assert WeightType.Q8_0 not in {tensor.type for tensor in stored}


def test_writing_stops_on_time_and_keeps_the_replies_under_way(tiny, tmp_path):
    notes = train(tiny(), tmp_path / "head", ticks=2)
    texts, tokens = (int(n.replace(",", "")) for n in re.match(r"(\S+) texts, with (\S+) tokens", notes[0]).groups())
    assert texts >= 4
    assert tokens < 48 * texts  # whole replies have 192


def test_a_later_version_is_refused(tiny, head, monkeypatch):
    monkeypatch.setattr(trained_head, "_VERSION", 0)
    with pytest.raises(ModelError, match="version 1, from a later Forerun"):
        LLM(tiny(), spec_draft_model=head)


def test_it_goes_on_where_it_was_interrupted(tiny, tmp_path):
    out, work, seen = tmp_path / "head.gguf", tmp_path / "head.gguf.work", []
    with pytest.raises(KeyboardInterrupt):
        train(tiny(), out, ticks=60, on_progress=interrupt("Training", 20))
    texts = (work / "texts.bin").read_bytes()
    with pytest.raises(ArgumentError, match="unfinished work on a head of another kind"):
        train(tiny(), out, "mtp")
    with filelock.FileLock(work / "lock"), pytest.raises(ArgumentError, match="Another train-head"):
        train(tiny(), out)
    shutil.copytree(work, damaged := tmp_path / "other.work")
    (damaged / "state.npz").write_bytes(b"PK\3\4")
    with pytest.raises(ArgumentError, match=r"state\.npz is damaged"):
        train(tiny(), tmp_path / "other")

    def watch(label, done, total):
        seen.append((label, done))
        assert (work / "texts.bin").read_bytes() == texts

    assert "Resuming" in train(tiny(), out, ticks=60, on_progress=watch)[0]
    assert seen[0][0] == "Training"
    assert 12 < seen[0][1] <= 21
    assert out.exists()
    assert not work.exists()


def test_the_texts_stay_within_the_disk_bound(tiny, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(tiny(), tmp_path / "head", ticks=10**6, disk=1 << 21, on_progress=interrupt("Training", 0))
    assert 1 << 20 < (tmp_path / "head.work/texts.bin").stat().st_size <= 1 << 21
    with pytest.raises(ArgumentError, match="raise --disk"):
        train(tiny(), tmp_path / "small", disk=1000)


def test_the_best_checkpoint_is_the_one_written(tiny, tmp_path, monkeypatch):
    scores, norms = iter([0.1, 0.5, 0.2, 0.3]), []

    def agreement(student):
        norms.append(student.weights[student._head.final_norm.weight].detach().numpy().copy())
        return next(scores, 0)

    monkeypatch.setattr(train_head.Student, "agreement", agreement)
    assert "50.0%" in train(tiny(), tmp_path / "head", ticks=30)[-1]
    [written] = (t.data for t in gguf.GGUFReader(tmp_path / "head").tensors if t.name == "output_norm.weight")
    assert [np.array_equal(written, norm) for norm in norms[:3]] == [False, True, False]


def test_a_corpus_that_was_cut_anywhere_keeps_its_whole_texts(tmp_path):
    random, corpus = np.random.default_rng(0), Corpus(path := tmp_path / "texts", 3)
    texts = [
        TrainingText(2, random.integers(99, size=n, dtype=np.int32), np.full((n, 3), n, np.int16)) for n in (5, 9, 6)
    ]
    ends = []
    for seconds, text in enumerate(texts, 1):
        corpus.add(text, seconds)
        ends.append(corpus.size)
    data = path.read_bytes()
    for cut in range(len(data) + 1):
        path.write_bytes(data[:cut])
        corpus, whole = Corpus(path, 3), sum(end <= cut for end in ends)
        assert len(corpus) == corpus.seconds == whole
        corpus.add(texts[0], 9)
        np.testing.assert_equal([corpus[index] for index in range(whole + 1)], [*texts[:whole], texts[0]])


def test_prompts_vary_keep_braces_as_text_and_are_not_the_benchmarks():
    prompts = Prompts([f" {word}" for word in ("river", "rivers", "stone", "stones", "Berlin")], 0)
    prompts.remember("int main() { return {0}; }")
    made = {prompts.next() for _ in range(500)}
    assert len(made) > 100
    assert any("{ return {0}; }" in prompt for prompt in made)
    assert made.isdisjoint(prompt.text for prompt in BUILT_IN)


def test_what_cannot_be_trained_is_refused_before_any_work(tiny, tiny_gguf, clef, tmp_path, monkeypatch):
    with pytest.raises(ArgumentError, match="Clef model"):
        train(clef, tmp_path / "head")
    with pytest.raises(ArgumentError, match="the model itself"):
        train(tiny_gguf(), tiny_gguf())
    monkeypatch.setattr(train_head, "available_memory", lambda: 1000)
    with pytest.raises(NotEnoughMemoryError, match="Use --kind eagle3"):
        train(tiny("qwen3_moe"), tmp_path / "head", "mtp")
    assert not any(tmp_path.iterdir())


def test_the_command(tiny, tmp_path):
    command = ("train-head", tiny(), tmp_path / "head.gguf", "--kind", "mtp", "--threads", 1, "--minutes")
    status, out, _ = forerun(*command, 0.01)
    assert status == 0
    assert re.search(r"acceptance: \d+\.\d%\nSpeed-up over plain decoding: \d+\.\d\dx with the head", out)
    for minutes, message in ((1, "already exists"), (0, "positive"), ("nan", "positive")):
        status, _, err = forerun(*command, minutes)
        assert status == 2
        assert message in err
