"""Runs chat templates, which come with downloaded models, in processes that can be stopped."""

import atexit
import contextlib
import marshal
import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from forerun.errors import ArgumentError, ForerunError, ModelError

_PATIENCE_SECONDS = 0.25  # for a busy process, before another is started


class _Renderers:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._all: set[subprocess.Popen[bytes]] = set()
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()

    def ask(self, source: str, pickled: bytes) -> tuple[str, str]:
        process = self._take()
        assert process.stdin
        assert process.stdout
        try:
            marshal.dump((source, pickled), process.stdin)
            process.stdin.flush()
            outcome, text = marshal.load(process.stdout)
        except BaseException as error:
            self._stop(process)
            if isinstance(error, EOFError | OSError):
                return "exhausted", ""
            raise
        self._idle.put(process)
        return outcome, text

    def close(self) -> None:
        for process in list(self._all):
            self._stop(process)

    def _take(self) -> "subprocess.Popen[bytes]":
        with contextlib.suppress(queue.Empty):
            while self._all:
                if (process := self._idle.get(timeout=_PATIENCE_SECONDS)).poll() is None:
                    return process
                self._stop(process)
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("renderer.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
        except OSError as error:
            raise ForerunError(f"Cannot start {sys.executable} to run the chat template: {error.strerror}.") from None
        self._all.add(process)
        return process

    def _stop(self, process: "subprocess.Popen[bytes]") -> None:
        self._all.discard(process)
        with contextlib.suppress(OSError), process:
            process.kill()


_renderers = _Renderers()
atexit.register(_renderers.close)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_renderers.forget)


def render(source: str, variables: Mapping[str, object], model: str) -> str:
    """ArgumentError means that the template may take other messages; ModelError, that it is at fault."""
    try:
        pickled = pickle.dumps(variables)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ArgumentError(f"Messages and chat_template_kwargs must be plain data, as in JSON: {error}") from None
    match _renderers.ask(source, pickled):
        case "rendered", text:
            return text
        case "rejected", reason:
            raise ArgumentError(f"The chat template of {model} rejected the messages: {reason}")
        case "unparsed", reason:
            raise ModelError(f"The chat template of {model} cannot be parsed: {reason}")
    raise ModelError(
        f"The chat template of {model} was stopped: it took too much time or memory, or wrote too much. "
        "Send fewer messages, or use plain text: generate() or --raw."
    )
