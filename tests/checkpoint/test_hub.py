"""The real hub client, against a stand-in hub on loopback."""

import errno
import functools
import hashlib
import json
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote, urlsplit

import gguf
import pytest

from forerun import LLM, ForerunWarning, ModelError
from forerun.checkpoint.hub import _asking, choose_gguf
from forerun.system import format_bytes
from support.commands import forerun
from support.eagle3 import Head
from support.gguf_files import rewrite


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).strip("/").split("/")
        self.server.requests.append(parts)
        listing = parts[0] == "api"
        repo = "/".join(parts[2:4] if listing else parts[:2])
        files = self.server.repos.get(repo)
        name = "/".join(parts[4:])
        if files is None:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if listing:
            entries = [{"type": "file", "path": path, "size": len(data), "oid": "0"} for path, data in files.items()]
            return self.answer(200, json.dumps(entries).encode(), {})
        if repo == "org/gated":
            return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        if name in self.server.refused:
            return self.answer(403, b"", {})
        commit = self.server.commit if parts[3] == "main" else parts[3]
        self.server.commit = self.server.next_commit or self.server.commit
        return self.answer(200, files[name], {"ETag": hashlib.sha1(files[name]).hexdigest(), "X-Repo-Commit": commit})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tiny, tiny_gguf, tmp_path):
    rewrite(tiny_gguf("llama", "q8_0"), tmp_path / "tiny-Q8_0.gguf", split_max_tensors=12)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests, server.refused, server.commit, server.next_commit = [], set(), "1" * 40, None
    server.repos = {
        "org/folder": {path.name: path.read_bytes() for path in tiny(max_shard_size="200KB").iterdir()}
        | {"pytorch_model.bin": b"x"},
        "org/gguf": {f"Q8_0/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")}
        | {"tiny-Q4_K_M.gguf": tiny_gguf("llama", "q4_0").read_bytes()},
    }
    server.repos["org/gated"] = server.repos["org/gguf"]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_XET": "1",
    }
    server.run = lambda *arguments, stdin=b"", **more: forerun(*arguments, stdin=stdin, env=environment | more)
    server.inspect = functools.partial(server.run, "inspect")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("name", "shown"), [("org/folder", "20 F32"), ("org/gguf:q8_0", "15 Q8_0"), ("hf.co/org/gguf", "14 Q4_0")]
)
def test_a_model_is_downloaded_once_and_then_needs_no_network(hub, name, shown):
    status, out, _ = hub.inspect(name)
    assert status == 0
    assert shown in out
    assert not any("pytorch_model.bin" in request for request in hub.requests)
    hub.requests.clear()
    assert shown in hub.inspect(name)[1]
    assert not hub.requests


def test_an_unfinished_download_is_completed(hub):
    hub.refused.add(max(name for name in hub.repos["org/folder"] if name.endswith(".safetensors")))
    status, _, error = hub.inspect("org/folder")
    assert status == 2
    assert "could not be downloaded" in error
    hub.refused.clear()
    assert hub.inspect("org/folder")[0] == 0


@pytest.mark.parametrize(
    ("name", "environment", "message"),
    [
        ("org/absent", {}, "neither a local path nor a model on the hub"),
        ("org/gguf:Q2_K", {}, "has no Q2_K file. Name one of these: Q8_0/tiny-Q8_0-00001-of-00002.gguf, tiny-Q4_K_M"),
        ("org/folder", {"HF_HUB_OFFLINE": "1"}, "you are offline"),
        ("org/gated", {}, "is gated"),
    ],
)
def test_a_model_that_cannot_be_fetched_gets_one_message(hub, name, environment, message):
    status, _, error = hub.inspect(name, **environment)
    assert status == 2
    assert message in error
    assert "Traceback" not in error


def test_a_tag_matches_a_whole_name_part_of_a_model_file():
    files = ["m-BF16.gguf", "m-F16.gguf", "mmproj-F16.gguf", "m-IQ4_K_M.gguf", "m.Q4_K_M.gguf", "mtp-Q8_0.gguf"]
    assert choose_gguf(files, "f16", "repo") == "m-F16.gguf"
    assert choose_gguf(files, None, "repo") == "m.Q4_K_M.gguf"
    assert choose_gguf(files, "m-BF16.gguf", "repo") == "m-BF16.gguf"
    for tag in ("Q4_K", "Q8_0"):
        with pytest.raises(ModelError, match=f"no {tag} file"):
            choose_gguf(files, tag, "repo")


def test_a_refused_connection_is_being_offline(hub):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        assert (
            "you are offline" in hub.inspect("org/gguf", HF_ENDPOINT=f"http://127.0.0.1:{silent.getsockname()[1]}")[2]
        )


def parts(stem, count):
    return [f"{stem}-{index:05}-of-{count:05}.gguf" for index in range(count, 0, -1)]


# As Unsloth, bartowski, Qwen and TheBloke name their files.
UNSLOTH = [
    *parts("UD-Q4_K_XL/Qwen3.5-122B-A10B-UD-Q4_K_XL", 3),
    *parts("Q4_K_M/Qwen3.5-122B-A10B-Q4_K_M", 3),
    *parts("BF16/Qwen3.5-122B-A10B-BF16", 5),
    *("mmproj-BF16.gguf", "mmproj-F16.gguf", "imatrix_unsloth.gguf", "MTP/mtp-Qwen3.5-122B-A10B-Q8_0.gguf"),
]
BARTOWSKI = [
    f"Meta-Llama-3.1-8B-Instruct-{tag}.gguf" for tag in ("Q4_0_4_4", "Q4_0", "Q4_K_L", "Q4_K_M", "Q6_K_L", "Q6_K")
]
QWEN = [*parts("qwen2.5-7b-instruct-q4_k_m", 2), "qwen2.5-7b-instruct-q2_k.gguf"]
THE_BLOKE = [f"mistral-7b-instruct-v0.2.{tag}.gguf" for tag in ("Q3_K_M", "Q4_K_M", "Q4_K_S")]


@pytest.mark.parametrize(
    ("files", "tag", "wanted"),
    [
        (UNSLOTH, ":UD-Q4_K_XL", UNSLOTH[:3]),
        (UNSLOTH, ":q4_k_xl", UNSLOTH[:3]),
        (UNSLOTH, "", UNSLOTH[3:6]),
        (UNSLOTH, ":BF16", UNSLOTH[6:11]),
        (UNSLOTH, ":F16", []),
        (UNSLOTH, ":Q8_0", []),
        (BARTOWSKI, ":Q4_0", BARTOWSKI[1:2]),
        (BARTOWSKI, ":Q6_K", BARTOWSKI[5:]),
        (QWEN, "", QWEN[:2]),
        (THE_BLOKE, "", THE_BLOKE[1:2]),
    ],
)
def test_the_names_of_real_repositories(hub, files, tag, wanted):
    hub.repos["org/real"] = {name: name.encode() for name in ["README.md", *files]}
    error = hub.inspect(f"org/real{tag}")[2]
    assert {"/".join(request[4:]) for request in hub.requests if request[0] != "api"} == set(wanted)
    assert ("Name one of these: BF16/" in error) == (not wanted)


def test_a_tag_may_be_a_folder_or_stand_inside_a_name():
    files = ["m-Q4_K_M-imat.gguf", "Q8_0/model.gguf", "m-Q5_0-imat.gguf", "m-large-Q5_0.gguf", "MMPROJ-Q8_0.gguf"]
    assert [choose_gguf(files, tag, "repo") for tag in (None, "q8_0", "Q5_0")] == [files[0], files[1], files[3]]


def test_a_tag_is_not_what_a_file_was_made_from():
    for tag in ("BF16", "K", "30B"):
        with pytest.raises(ModelError, match="Name one of these"):
            choose_gguf(["Nano-30B-BF16.Q2_K.gguf", "Nano-30B-BF16.Q8_0.gguf"], tag, "repo")
    with pytest.raises(ModelError, match="in full: MTP-m-Q4_K_M"):
        choose_gguf(["MTP-m-Q4_K_M.gguf"], None, "repo")


def test_use_mtp_fetches_the_head_beside_the_model(hub, tiny_gguf, tmp_path):
    def part(is_head):
        def keep(tensors):
            for name in [name for name in tensors if name.startswith("blk.") and name.startswith("blk.3.") != is_head]:
                del tensors[name]

        return rewrite(tiny_gguf("qwen3_5", head_layers=1), tmp_path / f"{is_head}", edit=keep).read_bytes()

    hub.repos["org/apart"] = {"m-Q4_K_M.gguf": part(False), "MTP/mtp-m-Q8_0.gguf": part(True)}
    command = ("run", "org/apart", "Hi", "-n", "2")
    assert hub.run(*command, "--draft-model", "none")[0] == hub.run(*command)[0] == 0
    assert not any("MTP" in request for request in hub.requests)
    for environment in ({}, {"HF_HUB_OFFLINE": "1"}):
        status, _, report = hub.run(*command, "--use-mtp", **environment)
        assert (status, "draft-mtp" in report) == (0, True), report
    assert "no MTP head" in hub.run("run", "org/gguf", "Hi", "--use-mtp")[2]
    assert "The draft head of org/gguf" in hub.run("run", "org/gguf", "Hi", "--use-mtp", HF_HUB_OFFLINE="1")[2]


@pytest.mark.parametrize("layout", ["gguf", "safeailab"])
def test_a_head_comes_with_its_model_or_with_a_later_pull(hub, tiny_gguf, tmp_path, layout):
    path = Head().save(tmp_path / "head", layout)
    head = {"eagle3-m-F32.gguf": path} if layout == "gguf" else {f"eagle3/{own.name}": own for own in path.iterdir()}
    head = {name: own.read_bytes() for name, own in head.items()}
    model = {"m-Q4_K_M.gguf": tiny_gguf().read_bytes(), "eagle3-other-F32.gguf": b"x"}
    hub.repos |= {"org/both": model | head, "org/later": model}

    def drafts(repo, **environment):
        status, _, report = hub.run("run", repo, "Hi", "-n", "2", **environment)
        assert status == 0, report
        return "draft-eagle3) with eagle3" in report

    assert (drafts("org/both"), drafts("org/later")) == (True, False)
    hub.repos["org/later"] = model | head
    assert hub.run("pull", "org/later")[0] == 0
    assert drafts("org/later", HF_HUB_OFFLINE="1")
    assert not any("eagle3-other-F32.gguf" in request for request in hub.requests)


def test_a_file_from_an_earlier_revision_is_still_found_offline(hub):
    assert hub.inspect("org/gguf")[0] == 0
    hub.commit = "2" * 40
    assert hub.inspect("org/gguf:Q8_0")[0] == 0
    assert "14 Q4_0" in hub.inspect("org/gguf", HF_HUB_OFFLINE="1")[1]


def test_local_faults_are_found_before_or_told_apart_from_the_network(hub, tmp_path):
    status, _, error = hub.run("run", "org/folder", "Hi", "--draft-model", "absent.gguf")
    assert (status, hub.requests) == (2, [])
    assert "absent.gguf does not exist" in error
    (tmp_path / "file").touch()
    assert "set HF_HOME to another folder" in hub.inspect("org/folder", HF_HOME=str(tmp_path / "file"))[2]


def test_a_draft_head_is_fetched_by_name_and_then_found_offline(hub, tiny, tmp_path):
    hub.repos["org/head"] = {
        path.name: path.read_bytes() for path in Head().save(tmp_path / "head", "safeailab").iterdir()
    }
    for environment in ({}, {"HF_HUB_OFFLINE": "1"}):
        status, _, report = hub.run("run", tiny(), "Hi", "-n", "2", "-md", "org/head", **environment)
        assert (status, "draft-eagle3" in report) == (0, True), report


def test_a_clef_comes_with_its_head_even_after_an_unfinished_download(hub, clef):
    hub.repos["org/clef"] = {path.name: path.read_bytes() for path in clef.iterdir()}
    hub.refused.add("joint_head.safetensors")
    assert hub.inspect("org/clef")[0] == 2
    hub.refused.clear()
    assert "by its Clef head" in hub.inspect("org/clef")[1]


def test_a_head_that_came_before_the_weights_is_not_the_model(hub, tiny):
    files = {path.name: path.read_bytes() for path in tiny().iterdir()}
    hub.repos["org/headed"] = files | {"mtp.safetensors": b"\2\0\0\0\0\0\0\0{}"}
    hub.refused.add("model.safetensors")
    assert "could not be downloaded" in hub.inspect("org/headed")[2]
    hub.refused.clear()
    assert hub.inspect("org/headed")[0] == 0


def test_another_quantisation_stands_in_only_with_a_warning_and_never_for_a_full_disk():
    def failing(error):
        return _asking("org/repo", mock.Mock(side_effect=error), lambda: "m-Q2_K.gguf")

    with pytest.warns(ForerunWarning, match="m-Q2_K.gguf is used"):
        failing(OSError("502"))
    for error in (OSError(errno.ENOSPC, "full"), RuntimeError(f"I/O error: full (os error {errno.ENOSPC})")):
        with pytest.raises(ModelError, match="Make room"):
            failing(error)


def fetched(hub):
    return {"/".join(request[4:]) for request in hub.requests if request[0] != "api"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma2"}, "architecture 'gemma2'"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"quantization": {"bits": 4, "group_size": 32, "mode": "mxfp4"}}, "mxfp4"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"quantization_config": {"quant_method": "fp8", "transform_config": {"R1": {}}}}, "rotated"),
    ],
)
def test_a_model_that_cannot_run_is_refused_from_its_config_alone(hub, changes, message):
    files = hub.repos["org/folder"]
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | changes).encode()
    status, _, error = hub.run("run", "org/folder", "Hi")
    assert (status, fetched(hub)) == (2, {"config.json"})
    assert message in error


@pytest.mark.parametrize("left_out", ["generation_config.json", "chat_template.jinja"])
def test_a_snapshot_that_another_program_left_incomplete_is_completed(hub, tmp_path, left_out):
    files = hub.repos["org/folder"]
    config = json.loads(files["tokenizer_config.json"])
    files["chat_template.jinja"] = config.pop("chat_template").encode()
    files["tokenizer_config.json"] = json.dumps(config).encode()
    root = tmp_path / "home/hub/models--org--folder"
    (snapshot := root / "snapshots" / hub.commit).mkdir(parents=True)
    (root / "refs").mkdir()
    (root / "refs/main").write_text(hub.commit)
    for name in files.keys() - {left_out}:
        (snapshot / name).write_bytes(files[name])

    status, _, error = hub.inspect("org/folder", HF_HUB_OFFLINE="1")
    assert (status, "hf download org/folder" in error) == (0, True)
    hub.commit = "2" * 40  # completing is no reason to update
    assert hub.inspect("org/folder")[0] == 0
    assert fetched(hub) == {left_out}
    assert (snapshot / left_out).exists()


def test_a_model_that_has_no_generation_config_is_not_looked_up_again(hub):
    del hub.repos["org/folder"]["generation_config.json"]
    assert hub.inspect("org/folder")[0] == 0
    hub.requests.clear()
    assert (hub.inspect("org/folder")[0], hub.requests) == (0, [])


@pytest.mark.parametrize("kind", ["dflash", "eagle3", "DSpark"])
def test_a_drafter_beside_a_model_is_not_the_model(kind):
    model = "a-model-with-a-long-name-Q8_0.gguf"
    for drafter in (f"{kind}-m-Q8_0.gguf", f"{kind}/m-Q8_0.gguf", f"m-{kind}-Q8_0.gguf"):
        assert [choose_gguf([drafter, model], tag, "repo") for tag in (None, "Q8_0")] == [model, model]
        assert choose_gguf([drafter, model], drafter, "repo") == drafter


def test_an_adapter_is_refused_as_one(tmp_path):
    (writer := gguf.GGUFWriter(tmp_path / "lora.gguf", "llama")).add_type("adapter")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with pytest.raises(ModelError, match="LoRA adapter"):
        LLM(tmp_path / "lora.gguf")


@pytest.mark.parametrize("name", ["org/folder", "org/gguf:q8_0"])
def test_a_repository_that_changes_during_the_download_gives_one_revision(hub, name):
    hub.next_commit = "2" * 40
    assert hub.inspect(name)[0] == 0


def test_models_are_pulled_listed_and_removed(hub, embedder, tmp_path):
    def listed():
        return {
            model["name"]: model["kind"]
            for model in json.loads(hub.run("list", "--json", OLLAMA_MODELS=str(tmp_path))[1])["models"]
        }

    def stored():
        return sum(path.lstat().st_size for path in (tmp_path / "home/hub").rglob("*") if path.is_file())

    folder = embedder("bert", "max", dense=True)
    files = (path for path in folder.rglob("*") if path.is_file())
    hub.repos["org/embed"] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
    assert listed() == {}
    assert hub.run("pull", "org/folder", "org/gguf", "org/gguf:q8_0", "org/embed")[0] == 0
    hub.requests.clear()
    chats = dict.fromkeys(("org/folder", "org/gguf:Q4_K_M", "org/gguf:Q8_0"), "chat")
    assert listed() == chats | {"org/embed": "embedding"}

    before, size = stored(), sum(len(data) for name, data in hub.repos["org/gguf"].items() if "Q8_0" in name)
    for answer in (b"", b"n\n"):
        status, _, log = hub.run("rm", "org/gguf:Q8_0", stdin=answer)
        assert (status, f"frees {format_bytes(size)}" in log, stored()) == (2, True, before)
    assert hub.run("rm", "org/gguf:Q8_0", stdin=b"y\n")[0] == 0
    assert before - stored() >= size
    assert hub.run("rm", "org/folder", "--yes")[0] == 0  # every repository here has the same commit
    assert listed().keys() == {"org/gguf:Q4_K_M", "org/embed"}
    assert hub.requests == []
    for name, words in [("org/folder", "not in the cache"), ("ollama:a", "ollama rm a"), (tmp_path, "of your own")]:
        assert words in hub.run("rm", name, "--yes")[2]
