"""The prompt cache on disk. A new LLM stands for a restart, unless the process itself must die."""

import os
import random
import shutil
import signal
import subprocess
import sys
from array import array
from collections import Counter

import pytest

from forerun import LLM, ArgumentError, ForerunWarning
from forerun.cache.boundaries import Boundaries, Excerpt, Text
from forerun.cache.folder import Entry, Folder
from forerun.cache.scope import Scope
from support.caching import MODELS, ids, timings, warm_and_cold
from support.devices import TORCH_DEVICES
from support.pools import assert_nothing_is_lost
from support.tiny import edit_json

DIES_IN_A_WRITE = """
import os, pathlib, signal, sys, forerun
replace, calls = pathlib.Path.replace, iter(range(int(sys.argv[3])))
def dying(partial, path):
    if next(calls, None) is None:
        os.truncate(partial, partial.stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)
    replace(partial, path)
pathlib.Path.replace = dying
forerun.LLM(sys.argv[1], cache_dir=sys.argv[2]).generate(list(range(10, 210)))
"""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def files(folder):
    return sorted((folder / "forerun-prompts").iterdir())


@pytest.mark.parametrize("options", [{}, {"cache_ram": 0}, *({"device": name} for name in TORCH_DEVICES)], ids=str)
@pytest.mark.parametrize(("variant", "layers", "spec_type"), MODELS)
def test_a_turn_after_a_restart_computes_only_the_new_exchange(tiny, folder, variant, layers, spec_type, options):
    def turn(prompt):
        models = warm_and_cold(tiny(variant, layers), spec_type=spec_type, cache_dir=folder, **options)
        result = timings(models, prompt, **{"logprobs": None} if "device" in options else {})
        assert_nothing_is_lost(models[0])
        return result

    *_, text = turn(ids(150))
    for length in (9, 70):
        warm, cold, text = turn(text + ids(length, length))
        assert warm.prompt_n == length + max(1, layers)
        assert (warm.draft_n, warm.draft_n_accepted) == (cold.draft_n, cold.draft_n_accepted)
    assert turn(ids(150))[0].prompt_n <= max(1, layers)


@pytest.mark.parametrize(("variant", "layers", "spec_type"), MODELS)
def test_whatever_is_damaged_or_lost_the_reply_is_the_cold_one(tiny, folder, variant, layers, spec_type):
    rng, texts, hits = random.Random(0), [ids(200)], 0
    for step in range(30):
        if step % 3 == 0:
            models = warm_and_cold(tiny(variant, layers), spec_type=spec_type, cache_dir=folder, cache_disk=1)
        start = (base := rng.choice(texts))[: rng.choice([len(base), rng.randrange(len(base))])][:300]
        warm, _, text = timings(models, start + ids(rng.randrange(1, 70), step))
        texts.append(text)
        hits += step % 3 == 0 and warm.cache_n > 0
        assert sum(file.stat().st_size for file in files(folder)) <= 1 << 20
        data = bytearray((victim := rng.choice(files(folder))).read_bytes())
        if data:
            data[rng.randrange(min(len(data), rng.choice([30, 300, len(data)])))] ^= 64
        victim.write_bytes(rng.choice([data, data, data[: len(data) // 2], b""]))
        if step % 5 == 0:
            victim.unlink()
    assert hits


def test_other_weights_or_settings_are_a_miss(editable, folder, monkeypatch):
    model = editable()

    def hit(**options):
        return timings(warm_and_cold(model, cache_dir=folder, **options), ids(100))[0].cache_n > 0

    assert [hit(), hit(threads=1), hit(kv_type="f32"), hit(quant="q8_0")] == [False, True, False, False]
    edit_json(model / "config.json", rms_norm_eps=0.01)
    assert [hit(), hit()] == [False, True]
    before, data = (weights := model / "model.safetensors").stat(), weights.read_bytes()
    weights.write_bytes(data[:-8] + bytes(8))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not hit()
    monkeypatch.setattr("forerun.runner.fingerprint.build_digest", lambda: "another")
    assert not hit()
    monkeypatch.setenv("FORERUN_ISA", "scalar")
    assert not hit()


@pytest.mark.parametrize("whole_writes", [0, 2, 4])
@pytest.mark.parametrize("variant", ["llama", "qwen3_5"])
def test_a_process_that_is_killed_in_a_write_leaves_a_sound_cache(tiny, folder, variant, whole_writes):
    done = subprocess.run([sys.executable, "-c", DIES_IN_A_WRITE, tiny(variant), folder, str(whole_writes)])
    assert done.returncode == -signal.SIGKILL
    warm, *_ = timings(warm_and_cold(tiny(variant), cache_dir=folder), list(range(10, 210)))
    assert warm.cache_n == (min(199, 64 * whole_writes) if variant == "llama" else 0)


def test_a_text_beyond_the_limit_keeps_its_start_and_nobody_elses_files_go(tiny, folder):
    (theirs := folder / "forerun-prompts" / "notes.kv").parent.mkdir(parents=True)
    theirs.write_bytes(b"mine")
    model, options = tiny(max_position_embeddings=4096), {"cache_dir": folder, "cache_disk": 1, "kv_type": "f32"}
    for seed in (0, 1):
        timings(warm_and_cold(model, **options), ids(4000, seed))
    assert 64 <= timings(warm_and_cold(model, **options), ids(4000, 1))[0].cache_n < 3900
    assert theirs.read_bytes() == b"mine"
    assert {path.stat().st_mode & 0o77 for path in (theirs.parent, *files(folder)) if path != theirs} == {0}


def test_two_running_models_share_a_folder_that_may_be_deleted(tiny, folder):
    first, second = (warm_and_cold(tiny(), cache_dir=folder) for _ in range(2))
    for seed in (0, 1):
        timings(first, ids(100, seed))
        assert timings(second, ids(100, seed))[0].cache_n == 99
        shutil.rmtree(folder)


def test_a_full_disk_is_one_warning(tiny, folder, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    models = warm_and_cold(tiny(), cache_dir=folder)
    monkeypatch.setattr("pathlib.Path.replace", full)
    with pytest.warns(ForerunWarning, match="No space") as caught:
        timings(models, ids(200))
    assert (len(caught), [file.name for file in files(folder)]) == (1, ["journal"])


def test_a_folder_that_cannot_be_used_is_named(tiny, folder):
    folder.touch()
    with pytest.raises(ArgumentError, match=r"Cannot keep the prompt cache in .*cache.*--cache-dir"):
        LLM(tiny(), cache_dir=folder)


def entry_of(tokens, ends=(), anchor="0" * 32):
    return Entry(anchor, Excerpt(array("i", tokens).tobytes(), frozenset({*ends, len(tokens)})))


def stored(folder):
    return {file.name for file in files(folder)} - {"journal"}


def test_a_request_does_the_same_work_however_many_files_there_are(tiny, tmp_path, monkeypatch):
    def work(count):
        folder, calls = tmp_path / str(count), Counter()
        llm = LLM(tiny(), cache_dir=folder, cache_ram=0, spec_type="none")
        llm.generate(ids(40), max_tokens=1)
        # Texts that differ in their first page all have one anchor.
        [anchor] = {name.partition("-")[0] for name in stored(folder)}
        other = Folder(folder, 1 << 30)
        for number in range(count):
            other.write(entry_of([5, number], anchor=anchor), b"rows", [])
        llm.generate(ids(100, 1), max_tokens=1)
        other.write(entry_of([6], anchor=anchor), b"rows", [])

        def counted(owner, name):
            original = getattr(owner, name)
            patch.setattr(owner, name, lambda *args, **named: calls.update([name]) or original(*args, **named))

        with monkeypatch.context() as patch:
            for name in ("stat", "listdir", "scandir", "open", "utime", "unlink", "replace"):
                counted(os, name)
            counted(Folder, "_read_header")
            counted(Boundaries, "match")
            counted(Excerpt, "continues")
            assert llm.generate(ids(40) + ids(100, 2), max_tokens=1).timings.cache_n == 40
        return calls

    few = work(20)
    assert few == work(400)
    assert few["match"] > 0 == few["listdir"]


@pytest.mark.parametrize("count", [10, 200])
def test_making_room_looks_only_at_the_file_that_leaves(folder, monkeypatch, count):
    entries = [entry_of([number]) for number in range(count + 1)]
    cache = Folder(folder, count * 10_100)
    for entry in entries[:-1]:
        cache.write(entry, bytes(10_050), [])
    before, looked_at, stat = stored(folder), [], os.stat
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", lambda path, **named: looked_at.append(path.name) or stat(path, **named))
        assert cache.write(entries[-1], bytes(10_050), [])
    [gone] = before - stored(folder)
    assert looked_at == [gone, entries[-1].name]


@pytest.mark.parametrize("seed", range(3))
def test_processes_agree_on_the_files_and_on_which_was_used_longest_ago(folder, seed):
    rng, limit, size = random.Random(seed), 1 << 20, 100_000
    caches, by_use = [Folder(folder, limit) for _ in range(3)], []
    for step in range(200):
        journal = folder / "forerun-prompts" / "journal"
        if journal.exists() and rng.random() < 0.05:
            journal.write_bytes(rng.choice([b"", rng.randbytes(50)]))
        cache = rng.choice(caches)
        cache.refresh()
        assert all(entry in cache.entries(entry.anchor, entry.excerpt.key) for entry in by_use)
        if by_use and rng.random() < 0.4:
            entry = by_use.pop(rng.randrange(len(by_use)))
        else:
            entry = entry_of([step])
            assert cache.write(entry, bytes(size), [])
        cache.touch([entry])
        by_use = [*by_use, entry][-(limit // size) :]
        assert stored(folder) == {entry.name for entry in by_use}
        assert sum(file.stat().st_size for file in files(folder)) <= limit


def test_the_few_entries_that_are_tried_hold_the_longest_match(folder):
    rng, cache = random.Random(0), Folder(folder, 1 << 30)
    boundaries = Boundaries([], lambda token: b"%d" % token, 0)
    entries = [entry_of(rng.choices(range(3), k=rng.randint(4, 9)), rng.sample(range(1, 5), 2)) for _ in range(200)]
    for entry in entries:
        cache.write(entry, b"rows", [])
    for _ in range(50):
        text = Text(array("i", rng.choices(range(3), k=9)), Scope(), ())
        tried = cache.entries("0" * 32, text.tokens.tobytes())
        found, best = (max(boundaries.match(each.excerpt, text) for each in among) for among in (tried, entries))
        assert found == best
        assert len(tried) < 50


def test_a_reply_that_is_tokenised_anew_is_found_behind_newer_texts(folder):
    cache = Folder(folder, 1 << 30)
    boundaries = Boundaries([], lambda token: b"%d" % token, 0)
    cache.write(entry_of([7, 8, 9, 1, 2], ends=[2]), b"rows", [])
    for number in range(100, 130):
        cache.write(entry_of([7, number], ends=[1]), b"rows", [])
    text = Text(array("i", [7, 8, 9, 12, 5]), Scope(), ())
    assert max(boundaries.match(each.excerpt, text) for each in cache.entries("0" * 32, text.tokens.tobytes())) == 3
