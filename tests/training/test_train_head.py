import hashlib
import re
import shutil
from contextlib import closing

import filelock
import gguf
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from forerun import LLM, ArgumentError, ModelError, NotEnoughMemoryError
from forerun.checkpoint.types import WeightType, encode
from forerun.cli.train_head import train_head as train_head_command
from forerun.jobs import train_head
from forerun.jobs.prompts import BUILT_IN
from forerun.loading.pairing import with_head
from forerun.models.eagle3 import Eagle3
from forerun.models.model_spec import ModelSpec
from forerun.models.opening import open_checkpoint
from forerun.options.params import ModelParams
from forerun.runner import trained_head
from forerun.training.corpus import Corpus, TrainingText
from forerun.training.heads import NewEagle3, Sample
from forerun.training.lone_rows import RowSampler, UnrolledAlone
from forerun.training.parameters import Parameters
from forerun.training.prompts import Prompts
from forerun.training.teacher import Teacher
from forerun.training.token_table import token_table
from forerun.training.unrolled import Batch, Unrolled
from support.commands import forerun
from support.devices import DEVICES
from support.tiny import make_checkpoint, reference_model
from support.training import predictable, train

TRAINERS = [name for name in DEVICES if name != "torch-cpu"]  # which trains as "cpu" does


@pytest.fixture(scope="module")
def head(tiny, tmp_path_factory):
    train(tiny(), path := tmp_path_factory.mktemp("trained") / "head.gguf")
    return path


def interrupt(stage, at):
    def on_progress(label, done, total):
        if label.startswith(stage) and done >= at:
            raise KeyboardInterrupt

    return on_progress


@pytest.mark.parametrize("device", TRAINERS)
@pytest.mark.parametrize("kind", ["eagle3", "mtp"])
def test_acceptance_rises_with_training_and_the_text_stays(tmp_path, kind, device):
    model, acceptance, prompts = predictable(tmp_path / "model"), {}, [prompt.text for prompt in BUILT_IN]
    plain = [reply.token_ids for reply in LLM(model, spec_type="none").generate_batch(prompts, max_tokens=40)]
    for name, ticks in (("brief", 2), ("longer", 200)):
        train(model, tmp_path / name, kind, ticks, disk=1 << 23, device=device)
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


def test_by_default_the_head_goes_where_runs_find_it(tiny_gguf, tmp_path):
    model = shutil.copy(tiny_gguf(), tmp_path / "Tiny-F32.gguf")
    (tmp_path / "prompts.txt").write_text("Où est la gare ?\n")
    status, out, error = forerun("train-head", model, "--minutes", "0.02", "-f", tmp_path / "prompts.txt", "-t", "1")
    assert (status, "will find it" in out) == (0, True), error
    assert "draft-eagle3) with eagle3-Tiny.gguf" in forerun("run", model, "Hi", "-n", "2")[2]


def test_the_users_prompts_come_first_and_only_a_few_times_each():
    prompts = Prompts([" river"], 0, own := [f"Own {n}" for n in range(20)])
    asked = [prompts.next() for _ in range(400)]
    assert sum(prompt in own for prompt in asked[:40]) > 20
    assert {asked.count(prompt) for prompt in own} == {4}


@pytest.mark.parametrize("variant", ["llama", "qwen3_5"])
def test_a_tokens_states_are_the_models(tiny, variant):
    spec, tokens = ModelSpec.open(tiny(variant), None), np.arange(150)
    with closing(Teacher(spec, [0, 1, 1], ModelParams.of({"kv_type": "f32"}), ())) as teacher:
        states = teacher.token_states(tokens)
    for token in (0, 149):
        text = torch.tensor([[*spec.tokenizer.encode("Some words:"), token]])
        stream = reference_model(tiny(variant))(text, output_hidden_states=True).hidden_states
        np.testing.assert_allclose(states[token], torch.cat([stream[1][0, -1], stream[-1][0, -1]]).detach(), atol=1e-3)


def test_rows_are_drawn_with_their_own_futures(tmp_path):
    corpus = Corpus(tmp_path / "texts", 2)
    for text in range(60):
        tokens = 100 * text + np.arange(10 + text, dtype=np.int32)
        corpus.add(TrainingText(3, tokens, np.repeat(tokens, 2).reshape(-1, 2).astype(np.int16)), 0)
    sampler = RowSampler(corpus, 1, torch.device("cpu"), 0)
    for rows in (sampler.draw(300, 2) for _ in range(20)):
        first = rows.states.view(torch.int16)[:, 0]
        assert (rows.tokens == first + torch.arange(3)[:, None]).all()
        assert (rows.final_states.view(torch.int16)[..., 0] == rows.tokens[1:]).all()
        assert (first % 100 >= 2).all()
        assert not set((first // 100).tolist()) & set(corpus.held_back)


def test_an_eagle3_head_learns_without_context_what_it_then_does_with_it(tiny):
    target = ModelSpec.open(tiny(hidden_size=256, num_hidden_layers=4), None).network
    head, noise = NewEagle3(target), np.random.default_rng(0)
    order, states = np.arange(416), noise.standard_normal((60, 1024), np.float32)
    head.embedding.values = token_table(
        target.embed_tokens, 64, order, lambda tokens: noise.standard_normal((len(tokens), 512), np.float32), bool
    )
    text = TrainingText(
        5, noise.integers(416, size=60, dtype=np.int32), encode(states, WeightType.BF16).view(np.int16).reshape(60, -1)
    )
    batch, weights = Batch([text], torch.device("cpu")), Parameters(head.network.tensors, torch.device("cpu"))
    with torch.no_grad():
        head.initialise(weights, torch.ones(1024), Sample(batch.states, batch.next_tokens, torch.arange(416)))
        features = head.features(batch.states, weights, torch.ones(1024))
        in_context = next(Unrolled(weights, batch, features).run(head.network.networks[0]))
        alone = next(
            UnrolledAlone(weights, features[batch.rows]).run(head.without_context, batch.next_tokens[None, batch.rows])
        )
    np.testing.assert_allclose(alone, in_context, atol=0.02)


def test_a_later_version_is_refused(tiny, head, monkeypatch):
    monkeypatch.setattr(trained_head, "_VERSION", 0)
    with pytest.raises(ModelError, match="version 1, from a later Forerun"):
        LLM(tiny(), spec_draft_model=head)


@pytest.mark.parametrize("device", TRAINERS)
def test_it_goes_on_where_it_was_interrupted(tiny, tmp_path, device):
    out, work, seen = tmp_path / "head.gguf", tmp_path / "head.gguf.work", []
    with pytest.raises(KeyboardInterrupt):
        train(tiny(), out, ticks=60, device=device, on_progress=interrupt("Training", 20))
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

    assert "Resuming" in train(tiny(), out, ticks=60, device=device, on_progress=watch)[0]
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


@pytest.mark.parametrize(("speed_up", "is_said"), [(1.1, True), (1.199, False), (1.3, False)])
def test_the_command_says_when_a_head_does_not_pay(tiny, tmp_path, monkeypatch, speed_up, is_said):
    monkeypatch.setattr(train_head, "measure_head", lambda *_: train_head.Worth(0.4, speed_up, 1.2))
    monkeypatch.setattr(train_head, "train_head", lambda *_: None)
    monkeypatch.setattr(train_head, "is_found", lambda *_: True)
    done = CliRunner().invoke(train_head_command, [str(tiny()), str(tmp_path / "head.gguf")], catch_exceptions=False)
    assert (done.exit_code, "does not pay" in done.stdout) == (0, is_said)


def test_the_command(tiny, tmp_path):
    command = ("train-head", tiny(), tmp_path / "head.gguf", "--kind", "mtp", "--threads", 1, "--minutes")
    status, out, _ = forerun(*command, 0.01)
    assert status == 0
    assert re.search(r"acceptance: \d+\.\d%\nSpeed-up over plain decoding: \d+\.\d\dx with the head", out)
    for minutes, message in ((1, "already exists"), (0, "positive"), ("nan", "positive")):
        status, _, err = forerun(*command, minutes)
        assert status == 2
        assert message in err
