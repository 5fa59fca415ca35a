"""What a start may import. Each of these libraries costs as much as several tokens."""

import subprocess
import sys

import pytest

import forerun

HEAVY = {
    *("anyio", "asyncio", "fastapi", "filelock", "gguf", "huggingface_hub", "jinja2", "llguidance", "platformdirs"),
    *("prompt_toolkit", "pydantic", "ray", "rich", "torch", "tqdm", "uvicorn", "yaml"),
    *("forerun.cluster", "forerun.jobs", "forerun.server", "forerun.service", "forerun.training"),
}
AFTER_PACKING_STARTS = {"tokenizers", "forerun.engine", "forerun.replies", "forerun.runner", "forerun.speculation"}
FOR_A_MODEL = {"numpy", "msgspec", "psutil", "forerun._native", *AFTER_PACKING_STARTS}


def imported_by(code, *arguments):
    listing = "import atexit, sys; atexit.register(lambda: print(*sys.modules))\n"
    command = [sys.executable, "-c", listing + code, *map(str, arguments)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    modules = set(done.stdout.splitlines()[-1].split())
    assert "forerun" in modules
    return modules


def imported_by_command(*arguments):
    return imported_by("from forerun.cli.main import main; main()", *arguments)


@pytest.mark.parametrize("flags", [[], ["--raw"]])
def test_a_reply_needs_no_heavy_library(tiny_gguf, flags):
    assert not imported_by_command("run", tiny_gguf("llama", "q8_0"), "Hi", "-n", 1, *flags) & HEAVY


@pytest.mark.parametrize("flag", ["--version", "--help"])
def test_the_version_and_the_help_need_nothing_of_a_model(flag):
    assert not imported_by_command(flag) & (HEAVY | FOR_A_MODEL)


def test_packing_starts_before_the_engine_is_imported():
    assert not imported_by("import forerun.cli.run, forerun.loading.preload") & AFTER_PACKING_STARTS


def test_the_package_gives_its_names_when_they_are_asked_for():
    assert set(forerun.__all__) <= set(dir(forerun))
    assert [getattr(forerun, name).__name__ for name in forerun.__all__] == forerun.__all__
    assert not hasattr(forerun, "Lm")
