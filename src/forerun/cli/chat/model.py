"""The model that a chat talks to, which /model replaces."""

import gc
from collections.abc import Mapping, Sequence
from typing import Any

import click

from forerun.cli.flags import with_options
from forerun.cli.help import with_suggestion
from forerun.cli.models import FOR_ONE_MODEL, params_of
from forerun.errors import ArgumentError
from forerun.loading.loader import load
from forerun.loading.runtime import Runtime
from forerun.loading.specs import open_models
from forerun.options.params import ModelParams

_NOT_PASSED_ON = (*FOR_ONE_MODEL, "spec_type", "use_mtp")


@click.command(add_help_option=False)
@click.argument("model", required=False)
@with_options(ModelParams)
def _arguments(**_: Any) -> None:
    """Only its parser is used."""


def _parse(words: Sequence[str]) -> dict[str, Any]:
    try:
        given = _arguments.make_context("/model", list(words)).params
    except click.UsageError as error:
        raise ArgumentError(with_suggestion(error).format_message()) from None
    return {name: value for name, value in given.items() if value is not None}


class ChatModel:
    """Nothing else may keep the runtime, since its memory must be free before the next one is loaded."""

    def __init__(self, name: str, flags: Mapping[str, Any], runtime: Runtime) -> None:
        self.name = name
        self._flags = flags
        self._runtime: Runtime | None = runtime

    @property
    def runtime(self) -> Runtime:
        if self._runtime is None:  # it made way for a model that then failed to load
            self._runtime = load(self.name, params_of(self.name, self._flags))
        return self._runtime

    def switch(self, words: Sequence[str]) -> None:
        """Takes a model, flags for loading, or both. After any error, the chat goes on with the old model."""
        given = _parse(words)
        name = given.pop("model", self.name)
        dropped = () if name == self.name else _NOT_PASSED_ON
        flags = {key: value for key, value in self._flags.items() if key not in dropped} | given
        params = params_of(name, flags)
        specs = open_models(name, params)
        if specs[0].why_no_text:
            raise ArgumentError(specs[0].why_no_text)
        self._unload()
        self._runtime = load(name, params, specs)
        self.name = name
        self._flags = flags

    def _unload(self) -> None:
        if self._runtime:
            self._runtime.close()
        self._runtime = None
        gc.unfreeze()  # `run` froze the first model
        gc.collect()
