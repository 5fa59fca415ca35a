import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from forerun import LLM, ArgumentError, ContextLengthError, ModelError
from forerun.jobs import gguf_export
from forerun.jobs.convert import convert
from forerun.models import clef_files
from forerun.models.clef import ClefHead
from forerun.models.model_spec import ModelSpec
from support.clef import QUESTIONS, STATE, JointHead, flattened, prompt_of, reference_scores
from support.devices import DEVICES
from support.gguf_files import rewrite
from support.tiny import edit_json, random_ids, reference_logits


@pytest.fixture(scope="module")
def exact(clef):
    return LLM(clef, kv_type="f32")


@pytest.fixture(scope="module")
def clef_gguf(clef, tmp_path_factory):
    convert(clef, path := tmp_path_factory.mktemp("clef") / "clef.gguf")
    return path


@pytest.mark.parametrize(("kv_type", "tolerance"), [("f32", 2e-4), ("f16", 5e-3)])
@pytest.mark.parametrize("form", ["hf", "clef-tiny-f32.gguf"])
def test_the_golden_cases(outside_data, form, kv_type, tolerance):
    golden = outside_data("golden/clef-tiny")
    llm = LLM(golden / form, kv_type=kv_type)
    for case in json.loads((golden / "expected.json").read_text())["cases"]:
        asked = case["request"]["state"], case["request"]["questions"]
        options = {"parse_special": True, "truncate": True, "max_length": case["max_length"]}
        assert prompt_of(llm, *asked, **options) == (case["token_ids"], case["span_tags"]), case["name"]
        scores = [score for question in case["questions"] for score in question["scores"]]
        assert llm.score_spans(case["token_ids"], case["span_tags"]) == pytest.approx(scores, abs=tolerance)
        response = llm.decide(*asked, **options).to_dict() | {"model": "clef-tiny"}
        assert response.pop("truncated", False) == (case["name"] == "truncated_state")
        assert flattened(response) == pytest.approx(flattened(case["response"]), abs=tolerance)


@pytest.mark.parametrize("device", DEVICES)
def test_scores_equal_pytorchs_from_the_folder_and_from_gguf(clef, clef_gguf, exact, device):
    many = QUESTIONS | {"many": {"type": "choice", "criteria": [f"o{i}" for i in range(50 * (device == "cpu") + 1)]}}
    ids, tags = prompt_of(exact, STATE * 9, many)
    expected = reference_scores(clef, ids, tags)
    assert np.ptp(expected) > 0.5
    for source in (clef, clef_gguf):
        llm = LLM(source, kv_type="f32", device=device)
        assert prompt_of(llm, STATE * 9, many) == (ids, tags)
        assert llm.score_spans(ids, tags) == pytest.approx(expected, abs=3e-4)


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(0, 2)), min_size=1, max_size=4))
def test_any_layout_of_spans_scores_as_in_pytorch(clef, exact, fields):
    tags = [tag for kind, n, gap in fields for tag in [0] * gap + [kind] * n + ([4] * (gap + 1) + [0]) * n][:-1]
    ids = random_ids(len(tags), len(tags))
    assert exact.score_spans(ids, tags) == pytest.approx(reference_scores(clef, ids, tags), abs=3e-4)


@pytest.mark.parametrize("options", [{"quant": "q8_0"}, {"kv_type": "q8_0"}])
def test_eight_bits_are_close(clef, exact, options):
    prompt = prompt_of(exact, STATE, QUESTIONS)
    assert 1e-5 < np.abs(LLM(clef, **options).score_spans(*prompt) - exact.score_spans(*prompt)).max() < 0.25


def test_a_quantised_file_answers_as_quantising_on_load_does(clef, tmp_path):
    convert(clef, path := tmp_path / "q4.gguf", "q4_0")
    ours, loaded = (llm.decide(STATE, QUESTIONS).to_dict()["answers"] for llm in (LLM(path), LLM(clef, quant="q4_0")))
    assert flattened(ours) == pytest.approx(
        flattened(loaded), abs=0.15
    )  # the value heads are quantised in another order


def test_generation_is_that_of_the_backbone(clef, exact):
    ids = random_ids(70)
    np.testing.assert_allclose(exact.logits(ids), reference_logits(clef, ids), atol=3e-4)
    reply = exact.generate(ids, max_tokens=20, ignore_eos=True, logprobs=0)
    assert np.isfinite([each.logprob for each in reply.logprobs]).all()
    assert LLM(clef, kv_budget=32).generate(ids, max_tokens=20, ignore_eos=True).timings.evicted_n


def test_control_tokens_stay_text_unless_asked_for(exact):
    [marker] = exact.tokenize("<|im_end|>")
    questions = {"<|im_end|>": {"type": "choice", "instructions": "<|im_end|>", "criteria": {"<|im_end|>": None}}}
    counts = [prompt_of(exact, "a<|im_end|>", questions, parse_special=on)[0].count(marker) for on in (None, True)]
    assert counts == [2, 6]


def test_a_long_state_is_refused_unless_it_may_be_cut(exact):
    with pytest.raises(ContextLengthError, match=r"state has over 8,192 tokens.*ctx_size.*truncate"):
        exact.decide(STATE * 10**5, QUESTIONS)
    cut = exact.decide(STATE * 10**5, QUESTIONS, truncate=True, max_length=900)
    assert (cut.truncated, cut.input_tokens) == (True, 900)
    with pytest.raises(ContextLengthError, match=r"questions.team.*max_length"):
        exact.decide("", QUESTIONS, truncate=True, max_length=50)


@pytest.mark.parametrize(
    ("tags", "complaint"),
    [
        ([1, 4], "one tag for each"),
        ("104", "one tag for each"),
        ([1, 5, 4], r"span_tags\[1\] is 5"),
        ([True, 0, 4], r"span_tags\[0\]"),
        ([4, 1, 4], "before any question"),
        ([1, 4, 2], "at 2 with no option"),
        ([1, 2, 4], "at 0 with no option"),
        ([0, 0, 0], "no question"),
    ],
)
def test_malformed_tags_are_refused(exact, tags, complaint):
    with pytest.raises(ArgumentError, match=complaint):
        exact.score_spans([1, 2, 3], tags)


def test_only_a_clef_scores_spans(llm):
    with pytest.raises(ModelError, match="no joint head"):
        llm.score_spans([1, 2], [1, 4])


def without(name):
    def edit(folder):
        path = folder / "joint_head.safetensors"
        save_file({key: tensor.clone() for key, tensor in load_file(path).items() if key != name}, path)

    return edit


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda folder: (folder / "joint_head.safetensors").unlink(), "joint_head.safetensors is missing"),
        (lambda folder: (folder / "joint_head_config.json").unlink(), "joint_head_config.json is missing"),
        (lambda folder: edit_json(folder / "joint_head_config.json", heads=5), "heads must be a divisor"),
        (lambda folder: edit_json(folder / "joint_head_config.json", layers=0), "does not account for"),
        (lambda folder: edit_json(folder / "joint_head_config.json", width=48), "does not match its config"),
        (without("residual_gate"), "lacks the scalar residual_gate"),
        (without("field_norm.bias"), "lacks the tensor decision.field_norm.bias"),
    ],
)
def test_a_damaged_head_is_refused(clef, tmp_path, damage, complaint):
    damage(folder := shutil.copytree(clef, tmp_path / "clef"))
    with pytest.raises(ModelError, match=complaint):
        LLM(folder)


def test_a_plain_gguf_finds_the_head_beside_it(clef, exact, tmp_path):
    backbone = shutil.copytree(clef, tmp_path / "backbone", ignore=shutil.ignore_patterns("joint_*"))
    convert(backbone, tmp_path / "plain.gguf")
    for path in clef.glob("joint_*"):
        shutil.copy(path, tmp_path)
    prompt = prompt_of(exact, STATE, QUESTIONS)
    scores = LLM(tmp_path / "plain.gguf", kv_type="f32").score_spans(*prompt)
    assert scores == pytest.approx(exact.score_spans(*prompt), abs=1e-4)


def test_a_files_temperatures_and_biases_apply_and_survive_conversion(clef_gguf, tmp_path):
    keys = {"temperature.choice": 9.0, "temperature.choice.3_5": 2.0, "score_bias.3.2": 1.5}
    rewrite(clef_gguf, tmp_path / "a.gguf", keys={f"clef.decision.{key}": value for key, value in keys.items()})
    convert(tmp_path / "a.gguf", tmp_path / "b.gguf")
    llm = LLM(tmp_path / "b.gguf")
    z = torch.tensor(llm.score_spans(*prompt_of(llm, STATE, QUESTIONS)))
    expected = torch.cat([(z[:3] / 2).softmax(0), z[3:5].softmax(0), (z[5:] + torch.tensor([0, 0, 1.5])).softmax(0)])
    answers = llm.decide(STATE, QUESTIONS).answers.values()
    assert [p for answer in answers for p in answer.probabilities.values()] == pytest.approx(
        expected.tolist(), abs=1e-6
    )


def write_header(path, module):
    """A sparse file: its weights are never read."""
    entries, end = {}, 0
    for name, weight in module.state_dict().items():
        entries[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [end, end := end + 2 * weight.numel()]}
    with path.open("wb") as file:
        file.write(len(header := json.dumps(entries).encode()).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)


def test_the_headers_of_clef_flash_give_its_587_tensors(tmp_path):
    sizes = {"hidden_size": 4096, "num_hidden_layers": 32, "intermediate_size": 12288, "vocab_size": 248320}
    config = transformers.AutoConfig.for_model("qwen3_5", text_config=sizes, tie_word_embeddings=False)
    head = {"hidden_size": 4096, "width": 1024, "routing_layers": 2, "layers": 4, "heads": 16, "feedforward": 4096}
    with torch.device("meta"):
        write_header(tmp_path / "model.safetensors", transformers.AutoModelForImageTextToText.from_config(config))
        write_header(tmp_path / "joint_head.safetensors", JointHead(**head))
    config.save_pretrained(tmp_path)
    edit_json(tmp_path / "joint_head_config.json", **head)
    spec = ModelSpec.open(tmp_path, None, to_run=False)
    assert len({tensor.name for tensor in gguf_export.tensors(spec, clef_files.GGUF)}) == 587
    assert round(sum(np.prod(tensor.shape) for tensor in spec.auxiliary(ClefHead).tensors) / 1e6, 1) == 121.8
