"""A head is trained on exactly what it computes when it drafts."""

import itertools

import numpy as np
import pytest
import torch

from forerun import LLM
from forerun.jobs import head_export
from forerun.models.model_spec import ModelSpec
from forerun.options.params import ModelParams
from forerun.runner.runner import Chunk
from forerun.training.corpus import TrainingText
from forerun.training.heads import KINDS, Sample
from forerun.training.parameters import Parameters
from forerun.training.teacher import Teacher
from forerun.training.token_table import token_table
from forerun.training.unrolled import STEPS, Batch, Unrolled
from support.drafting import record_draft_steps
from support.tiny import VOCAB_SIZE, make_checkpoint, random_ids

CPU = torch.device("cpu")
FAMILIES = ["llama3", "llama-biased", "qwen2", "qwen3-yarn", "qwen3_5_moe", "glm4_moe", "deepseek_v3"]


def states_of(teacher, tokens):
    chunk = Chunk(teacher._runtime.engine.new_cache(), tokens, {"states": len(tokens)})
    return teacher._runtime.engine.model.backbone.forward([chunk])[0]["states"].copy()


@pytest.mark.parametrize(
    ("kind", "variant"), [*(("mtp", f) for f in FAMILIES), *(("eagle3", f) for f in ("llama3", "llama-odd", "qwen3_5"))]
)
def test_every_step_has_the_logits_that_the_written_file_drafts_with(tiny, tmp_path, monkeypatch, kind, variant):
    monkeypatch.setattr(head_export, "_stored", lambda tensor, _: tensor)
    target = ModelSpec.open(tiny(variant), None)
    head = KINDS[kind](target.network)
    if kind == "eagle3":
        head.embedding.values = target.network.embed_tokens.floats()[::-1].copy()
        monkeypatch.setattr(head_export, "_WORTH_A_COPY", 2)
    weights = Parameters(head.network.tensors, CPU)
    sizes = torch.linspace(0.5, 2, (len(head.taps) + 1) * target.network.config.hidden_size)
    with torch.no_grad():
        for values in weights.trained.values():
            values += 0.1 * torch.randn(values.shape, generator=torch.Generator().manual_seed(1))
    tensors = head.finished(weights.trained, sizes)
    head_export.HeadFile(target, head).write(tmp_path / "head.gguf", tensors)

    steps = record_draft_steps(monkeypatch)
    llm = LLM(tiny(variant), spec_draft_model=tmp_path / "head.gguf", spec_type=kind, kv_type="f32")
    llm.generate(random_ids(20), max_tokens=8, spec_n_max=STEPS, ignore_eos=True)
    rounds = {text: drafted for text, drafted in steps.items() if len(drafted) == STEPS}
    assert len(rounds) > 1

    teacher = Teacher(target, head.taps, ModelParams(kv_type="f32"), ())
    texts = [[*text, *(token for token, _ in drafted)] for text, drafted in rounds.items()]
    states = [states_of(teacher, tokens[:-1]) for tokens in texts]
    unused = [np.zeros(each.shape, np.int16) for each in states]
    batch = Batch(
        [TrainingText(10, np.array(tokens[1:]), each) for tokens, each in zip(texts, unused, strict=True)], CPU
    )
    features = head.features(torch.from_numpy(np.concatenate(states)), weights, sizes)
    for step, guessed in enumerate(Unrolled(weights, batch, features).run(head.network.networks[0])):
        logits = guessed[np.cumsum(batch.drafting) - 1] @ weights[target.network.lm_head].T
        np.testing.assert_allclose(logits.detach(), [drafted[step][1] for drafted in rounds.values()], atol=2e-3)


def test_the_recorded_states_are_those_of_the_recorded_tokens_even_after_preemption(tiny):
    teacher = Teacher(ModelSpec.open(tiny(), None), [0, 1], ModelParams(ctx_size=256), ())
    held = teacher._runtime.engine.new_cache()
    held.reserve(held.reach(1 << 30) - 1024)  # leaves room for a few of the texts at a time
    texts = list(itertools.islice(teacher.write(0, lambda under_way: False), 8))
    held.keep(0)
    whole = [text for text in texts if text.prompt_length < 128]  # a longer prompt lost its first token
    assert len({text.next_tokens.tobytes() for text in whole}) > 3
    for text in whole:
        expected = states_of(
            teacher, [*teacher._runtime.tokenizer.encode("<|im_start|>"), *text.next_tokens[:-1].tolist()]
        )
        np.testing.assert_allclose(torch.from_numpy(text.states).view(torch.bfloat16).float(), expected, rtol=2**-8)


@torch.no_grad()
def test_a_new_eagle3_head_already_goes_on_with_a_repeated_passage(tmp_path):
    target = ModelSpec.open(make_checkpoint(tmp_path, "llama", hidden_size=256), None).network
    head = KINDS["eagle3"](target)
    weights, sizes = Parameters(head.network.tensors, CPU), torch.ones(4 * 256)
    embeddings, outputs = weights[target.embed_tokens], weights[target.lm_head]
    noise = np.random.default_rng(0).standard_normal((VOCAB_SIZE, 512), np.float32)
    head.embedding.values = token_table(target.embed_tokens, 64, np.arange(VOCAB_SIZE), noise.__getitem__, bool)
    states = torch.cat([embeddings / embeddings.std(), torch.from_numpy(noise), torch.zeros(VOCAB_SIZE, 256)], 1)
    sample = Sample(states, torch.arange(VOCAB_SIZE), torch.arange(VOCAB_SIZE))
    head.initialise(weights, sizes, sample)
    head.meet_context(weights, sizes, sample, residual_size=3)

    tokens = np.tile(np.random.default_rng(0).permutation(VOCAB_SIZE)[:50], 2)
    batch = Batch([TrainingText(51, tokens[1:], np.zeros((99, 1), np.int16))], CPU)
    guessed = next(
        Unrolled(weights, batch, head.features(states[tokens[:-1]], weights, sizes)).run(head.network.networks[0])
    )
    assert np.mean((guessed @ outputs.T).argmax(1).numpy() == tokens[batch.rows + 2]) > 0.5
