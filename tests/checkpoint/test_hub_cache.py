"""A Hugging Face cache as other programs and cut-off downloads leave it."""

import shutil

import pytest
import transformers
from huggingface_hub import constants
from huggingface_hub.utils import _cache_manager

from forerun import ArgumentError
from forerun.checkpoint.hub_cache import plan_removal
from forerun.loading.library import local_models
from support.encoders import make_network

COMMIT = "1" * 40


@pytest.fixture
def store(tmp_path, monkeypatch):
    """store(name, folder) caches a copy of the folder as org/name, and gives its snapshot."""
    for module in (constants, _cache_manager):
        monkeypatch.setattr(module, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))

    def add(name, folder):
        repo = tmp_path / f"hub/models--org--{name}"
        for each in ("refs", "blobs"):
            (repo / each).mkdir(parents=True)
        (repo / "refs/main").write_text(COMMIT)
        return shutil.copytree(folder, repo / "snapshots" / COMMIT)

    return add


@pytest.mark.parametrize("damaged", ["config.json", "model.safetensors.index.json", "model.safetensors"])
def test_a_damaged_model_hides_no_other_and_can_be_removed(store, tiny, damaged):
    store("good", tiny())
    bad = store("bad", tiny(max_shard_size="200KB") if "index" in damaged else tiny())
    (bad / damaged).write_text("{ cut")
    if damaged == "config.json":
        (bad / "tokenizer.json").unlink()
    assert list(local_models()) == ["org/good"]
    plan_removal("org/bad", None).execute()
    assert [path.name for path in bad.parents[2].iterdir()] == ["models--org--good"]


def test_a_model_that_runs_is_listed_though_the_library_cannot_scan_it(store, tiny):
    (store("odd", tiny()) / "README.md").symlink_to("gone")
    assert list(local_models()) == ["org/odd"]
    with pytest.raises(ArgumentError, match=r"damaged\. Delete its folder, .*models--org--odd"):
        plan_removal("org/odd", None)


def test_what_is_freed_includes_a_download_that_was_cut_off(store, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    for name, size in (("cut", 5000), ("other", 70)):
        (store(name, empty).parents[1] / "blobs/abc.incomplete").write_bytes(bytes(size))
    assert plan_removal("org/cut", None).expected_freed_size == 5000


def test_a_classifier_is_not_listed_as_a_reranker(store, reranker, tmp_path):
    store("ranks", reranker())
    kind = transformers.AutoModelForSequenceClassification
    store("classifies", make_network(tmp_path / "classifier", "bert", kind, num_labels=3))
    assert {name: card.kind for name, card in local_models().items()} == {"org/ranks": "reranking"}
