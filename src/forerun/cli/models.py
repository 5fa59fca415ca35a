"""The models that `serve` and `batch` are given."""

from collections.abc import Mapping, Sequence
from typing import Any

from forerun.checkpoint.setups import with_setup
from forerun.errors import ArgumentError
from forerun.options.params import ModelParams

FOR_ONE_MODEL = ("spec_draft_model", "lora", "chat_template", "lookup_cache_static", "lookup_cache_dynamic")


def params_of(model: str, options: Mapping[str, Any]) -> ModelParams:
    """The flags, over its set-up."""
    return ModelParams.among(with_setup(model, options))


def check_flags_for(models: Sequence[str], options: Mapping[str, Any], *, on_ray: bool) -> None:
    ModelParams.among(options)
    if len(set(models)) == 1:
        return
    if on_ray:
        raise ArgumentError("On Ray, name exactly one model.")
    for name in filter(options.get, FOR_ONE_MODEL):
        label = ModelParams.definitions()[name].label
        raise ArgumentError(f"{label} belongs to one model. With several, put it in that model's set-up.")
