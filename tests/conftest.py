import functools
import os
import shutil
import signal
import subprocess
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["FORERUN_MODELS_FILE"] = str(Path(__file__).with_name("no-such-models.toml"))
os.environ["FORERUN_HEADS_DIR"] = str(Path(__file__).with_name("no-such-heads"))
os.environ["FORERUN_HISTORY_FILE"] = ""
os.environ["OMP_WAIT_POLICY"] = "passive"  # or PyTorch's threads spin on the other worker's core

import pytest
from hypothesis import settings

from forerun import LLM, ModelError
from forerun.jobs.convert import convert
from forerun.models.opening import open_checkpoint
from forerun.speculation.payoff import Payoff
from support.clef import make_clef
from support.heads import add_head
from support.ollama_server import running_ollama
from support.tiny import make_checkpoint

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would our children


@pytest.fixture(autouse=True)
def auto_always_drafts(request, monkeypatch):
    """On tiny models auto would soon step aside, and then tests of exactness would have no drafts to check."""
    if not request.node.get_closest_marker("payoff"):
        monkeypatch.setattr(Payoff, "sits_out", lambda _: False)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(variant, head_layers=0, **changes) is a shared model folder. Do not edit it: use `editable`."""

    @functools.cache
    def make(variant="llama", head_layers=0, **changes):
        folder = make_checkpoint(tmp_path_factory.mktemp(variant), variant, **changes)
        return add_head(folder, variant, head_layers) if head_layers else folder

    return make


@pytest.fixture(scope="session")
def tiny_gguf(tiny, tmp_path_factory):
    @functools.cache
    def make(variant="llama", quant=None, **changes):
        path = tmp_path_factory.mktemp("gguf") / "model.gguf"
        convert(tiny(variant, **changes), path, quant)
        return path

    return make


@pytest.fixture(scope="session")
def clef(tmp_path_factory):
    return make_clef(tmp_path_factory.mktemp("clef"))


@pytest.fixture
def editable(tiny, tmp_path):
    return lambda variant="llama", **changes: Path(shutil.copytree(tiny(variant, **changes), tmp_path / variant))


@pytest.fixture(scope="session")
def llm(tiny):
    return LLM(tiny(), spec_type="none")


@pytest.fixture(scope="session")
def smollm(downloaded):
    return downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def outside_data():
    def find(name):
        if not (path := Path(os.environ.get("FORERUN_TEST_DATA", "")) / name).exists():
            pytest.skip(f"set FORERUN_TEST_DATA to a folder that has {name}")
        return path

    return find


@pytest.fixture(scope="session")
def wikitext(outside_data):
    return outside_data("data/perplexity.txt")


@pytest.fixture(scope="session")
def llama_cpp():
    """llama_cpp(program, *arguments) runs one of its programs and gives the finished process."""
    if not (folder := os.environ.get("FORERUN_LLAMA_CPP")):
        pytest.skip("set FORERUN_LLAMA_CPP to the folder of llama.cpp's programs")

    def run(program, *arguments, stdin=b""):
        done = subprocess.run([Path(folder) / program, *map(str, arguments)], input=stdin, capture_output=True)
        assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
        return done

    return run


@pytest.fixture(scope="session")
def ollama():
    if not (program := os.environ.get("FORERUN_OLLAMA")):
        pytest.skip("set FORERUN_OLLAMA to Ollama's program")
    with running_ollama(program) as server:
        yield server


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    """embedder(family, pooling, **options) is a shared sentence-transformers folder."""
    from support.encoders import make_embedder

    return functools.cache(
        lambda family="bert", *more, **options: make_embedder(
            tmp_path_factory.mktemp("embedder"), family, *more, **options
        )
    )


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    from support.encoders import make_reranker

    return functools.cache(
        lambda family="bert", **config: make_reranker(tmp_path_factory.mktemp("reranker"), family, **config)
    )


@pytest.fixture(scope="session")
def downloaded():
    def find(name):
        try:
            return open_checkpoint(name).path
        except ModelError as error:
            pytest.skip(f"needs {name}: {error}")

    return find
