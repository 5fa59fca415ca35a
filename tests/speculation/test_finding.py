import json
import logging
import shutil

import pytest

from forerun import LLM, ArgumentError, ForerunWarning
from forerun.checkpoint.head_names import heads_for
from forerun.checkpoint.head_places import heads_at_hand, new_head_path
from forerun.checkpoint.hub import gguf_models
from forerun.loading import preload
from forerun.runner import memory
from support.assistants import Assistant
from support.block_heads import BlockHead
from support.commands import forerun
from support.eagle3 import Head

pytestmark = pytest.mark.filterwarnings("error::forerun.ForerunWarning")


@pytest.fixture
def model(tiny_gguf, tmp_path):
    return shutil.copy(tiny_gguf(), tmp_path / "Tiny-1B-F32.gguf")


def heads_of(llm):
    return [name for name in llm._runtime.drafters.named if name.startswith("draft-")]


@pytest.mark.parametrize(
    ("model", "name", "is_its_head"),
    [
        ("Qwen3-4B-Q4_K_M.gguf", "dspark_qwen3_4b_block7", True),
        ("Qwen3-4B-UD-Q2_K_XL.gguf", "Qwen3-4B-DFlash-b16", True),
        ("LFM2.5-2.6B-Q4_0.gguf", "LFM2.5-2.6B-DSpark-Q8_0.gguf", True),
        ("gemma-4-E2B-it-Q4_0-00001-of-00002.gguf", "gemma-4-E2B-it-assistant.Q8_0.gguf", True),
        ("gemma-4-E2B-it-Q4_0.gguf", "MTP/gemma-4-E2B-it-Q8_0-MTP.gguf", True),
        ("org/gemma-4-E2B-it", "assistant", True),
        ("Qwen3-4B-Q4_K_M.gguf", "dflash-Qwen3-40B.gguf", False),
        ("Qwen3.5-4B-Q4_K_M.gguf", "eagle3-Qwen3-4B.gguf", False),
        ("Qwen3.5-4B-Q4_K_M.gguf", "Qwen3.5-4B-MTP-Q8_0.gguf", False),
        ("Qwen3-4B-Q4_K_M.gguf", "eagle3-Qwen3-4B-Instruct-2507.gguf", False),
        ("open-7B.gguf", "openassistant-7B.gguf", False),
    ],
)
def test_names(model, name, is_its_head):
    assert bool(heads_for(model, [name, model])) == is_its_head


def test_the_best_head_is_the_one_most_like_the_model():
    files = ["eagle3-m-9B-Q5_0.gguf", "dspark-m.gguf", "mtp-m-9B-BF16.gguf", "mtp-m-9B-Q4_0.gguf", "mtp-m-9B-Q8_0.gguf"]
    assert [heads_for(f"m-9B-{tag}.gguf", files)[0].name for tag in ("Q5_0", "Q4_0")] == [files[4], files[3]]
    assert gguf_models(
        [
            *files,
            "dflash2-m.gguf",
            "dflash_m.gguf",
            "eagle3.gguf",
            "assistant-m.gguf",
            "gemma-4-assistant-F16.gguf",
            "m.gguf",
        ]
    ) == ["m.gguf"]


@pytest.mark.parametrize("name", ["dspark-tiny-1b.gguf", "Tiny-1B-DSpark", "dspark/Tiny-1B-F32-head.gguf"])
def test_a_head_beside_a_file_is_used_and_named(model, tmp_path, caplog, name):
    (tmp_path / "dspark").mkdir()
    head = BlockHead("dspark").save(tmp_path / name)
    with caplog.at_level(logging.INFO, "forerun"):
        assert heads_of(LLM(model)) == ["draft-dspark"]
    assert caplog.messages[0].endswith(f"drafter: auto (text, draft-dspark) with {head.name}")
    assert json.loads(forerun("inspect", model, "--json")[1])["draft_head"] == {
        "type": "draft-dspark",
        "path": str(head),
    }


@pytest.mark.parametrize("place", ["gemma4-assistant", "gemma4/assistant", "gemma4/mtp-gemma4.gguf"])
def test_an_assistant_in_or_beside_a_folder_is_used(editable, tmp_path, place):
    folder = editable("gemma4")
    Assistant.of(folder).save(tmp_path / place)
    assert heads_of(LLM(folder)) == ["draft-mtp"]
    assert heads_of(LLM(folder, use_mtp=False)) == []


def test_options_choose_among_heads(model, tiny, tmp_path):
    BlockHead("dspark").save(tmp_path / "dspark-Tiny-1B.gguf")
    Head().save(tmp_path / "eagle3-Tiny-1B", "safeailab")
    for options, expected in [
        ({}, ["draft-dspark"]),
        ({"spec_type": "eagle3"}, ["draft-eagle3"]),
        ({"spec_type": "ngram-mod"}, []),
        ({"spec_draft_model": "none"}, []),
        ({"spec_draft_model": tiny()}, ["draft-simple"]),
    ]:
        assert heads_of(LLM(model, **options)) == expected


def test_a_block_head_is_known_by_its_tensors(model, tmp_path):
    BlockHead("dflash2").save(tmp_path / "Tiny-1B-DFlash-b16.gguf")
    assert heads_of(LLM(model, spec_type="dflash2")) == ["draft-dflash2"]


def test_heads_that_do_not_match_are_passed_over(model, tmp_path):
    BlockHead("dspark", outputs_tapped=(0, 9)).save(tmp_path / "dspark-Tiny-1B.gguf")
    (tmp_path / "dflash-Tiny-1B.gguf").write_bytes(b"GGUF")
    Head().save(tmp_path / "eagle3-Tiny-1B", "safeailab")
    shutil.copy(model, tmp_path / "Tiny-1B-assistant.gguf")  # a fine-tune
    with pytest.warns(ForerunWarning, match="is not used") as warned:
        assert heads_of(LLM(model)) == ["draft-eagle3"]
    assert [str(each.message).split()[3] for each in warned] == ["dspark-Tiny-1B.gguf", "dflash-Tiny-1B.gguf"]
    with pytest.raises(ArgumentError, match="is no DSpark head"):
        LLM(model, spec_type="dspark")


def test_a_head_that_does_not_fit_in_memory_is_passed_over(model, tmp_path, monkeypatch):
    BlockHead(sizes={"intermediate_size": 8192}).save(tmp_path / "dflash-Tiny-1B.gguf")
    monkeypatch.setattr(preload, "available_memory", lambda: memory._WORKING_BYTES + (4 << 20))
    with pytest.warns(ForerunWarning, match="does not fit in memory"):
        llm = LLM(model)
    assert (heads_of(llm), llm._runtime.ctx_size) == ([], 1024)


def test_a_found_head_takes_nothing_from_a_budget_in_bytes(model, tmp_path):
    BlockHead().save(tmp_path / "dflash-Tiny-1B.gguf")
    with pytest.warns(ForerunWarning, match="take from the KV budget"):
        assert heads_of(LLM(model, kv_budget="64KiB")) == []
    assert heads_of(LLM(model, kv_budget=128)) == ["draft-dflash"]


def test_a_new_head_goes_where_it_will_be_found(model, editable, tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_HEADS_DIR", str(tmp_path / "heads"))
    folder = editable()
    for name, path, expected in [
        (model, model, "eagle3-Tiny-1B.gguf"),
        (folder, folder, "llama/eagle3-llama.gguf"),
        ("org/Some-1B-GGUF:Q8_0", model, "heads/eagle3-Some-1B.gguf"),
    ]:
        new = new_head_path(str(name), path, "eagle3")
        assert new == tmp_path / expected
        new.parent.mkdir(exist_ok=True)
        new.touch()
        assert [found for _, found in heads_at_hand(str(name), path)] == [new]
