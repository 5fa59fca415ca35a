"""All that decides a batch's answers besides its lines. Each record holds it, so that a file never has a mix."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from forerun.checkpoint.identity import description_digest, weights_digest
from forerun.decisions.calibration import Calibration
from forerun.loading.specs import open_models
from forerun.models import lora
from forerun.options import CallOptions
from forerun.options.params import (
    CACHE_OPTIONS,
    CallParams,
    DecisionParams,
    ModelParams,
    NgramParams,
    PoolParams,
    SpeculationParams,
)
from forerun.runner.kv_budget import KvBudget
from forerun.service.catalog import Entry
from forerun.textfile import read_text

Settings: TypeAlias = dict[str, Any]  # what the command does not set is left out, so that new options spoil no old file

# Any other option counts, so a new one is safe without a line here.
_ONLY_FOR_SPEED = {
    "threads",
    "batch_size",
    "spec_draft_model",
    *CACHE_OPTIONS,
    *SpeculationParams.definitions(),
    *NgramParams.definitions(),
}
# These change only an answer that reaches them.
_LIMITS = ("ctx_size", "max_length", "truncate")
_LONGEST_VALUE = 40
_GROUPS = (ModelParams, CallParams, DecisionParams)
_OF_THE_MODEL = {
    "weights": "the model's weights",
    "description": "the model's config, tokenizer or template",
    "setup": "the system prompt or the sampling of its set-up",
    "models": "the list of models",
}
_OF_READING = {
    "raw": "--raw",
    "embed": "--embed",
    "id_column": "--id-column",
    "state_column": "--state-column",
    "prompt": "--prompt",
}


@dataclass(frozen=True)
class BatchParams:
    """What the command says of all lines."""

    loading: ModelParams  # a model's set-up adds to these
    sampling: CallOptions  # only those that it sets: the others come from the line or the model
    deciding: DecisionParams
    calibration: Calibration
    reading: Mapping[str, object] = field(default_factory=dict)  # the flags that say how lines become requests
    limits: PoolParams = field(default_factory=PoolParams)


def _brief(value: object) -> Any:
    """As it will be read back. The order of a schema's keys counts, since answers follow it."""
    text = json.dumps(value)
    return json.loads(text) if len(text) <= _LONGEST_VALUE else f"#{hashlib.sha256(text.encode()).hexdigest()[:16]}"


def _sampling_flags(given: CallOptions) -> Settings:
    """Even at Forerun's own default, a flag overrules the model's."""
    params = CallParams.of(given)
    flags: Settings = {}
    for name, as_given in given.items():
        if name not in _ONLY_FOR_SPEED:
            parsed = getattr(params, name)
            flags[name] = as_given if parsed is None else parsed  # None is what -n -1 means
    if params.json_schema:
        flags["json_schema"] = params.json_schema.plain
    return flags


def settings_of(entries: Sequence[Entry], params: BatchParams) -> Settings:
    """It loads no weights. Where several models differ, it has a digest of all their values."""
    each = {entry.name: _settings_of_one(entry, params) for entry in entries}
    joined = {}
    for key in sorted({key for settings in each.values() for key in settings}):
        values = [(name, settings.get(key)) for name, settings in sorted(each.items())]
        is_shared = all(value == values[0][1] for _, value in values)
        joined[key] = values[0][1] if is_shared else _brief(values)
    if len(each) > 1 or params.limits.max_memory:  # they get shorter contexts, and lines choose among them
        joined["models"] = _brief(sorted(each))
    return joined


def _settings_of_one(entry: Entry, params: BatchParams) -> Settings:
    loading = entry.params
    values = {name: value for name, value in params.reading.items() if value} | _sampling_flags(params.sampling)
    for group in (loading, params.deciding):
        for name, option in group.definitions().items():
            value = getattr(group, name)
            if name not in _ONLY_FOR_SPEED and value != option.default and value is not False:
                values[name] = value

    specs = open_models(entry.model, loading)
    if budget := KvBudget.of(loading, specs):
        values["kv_budget"] = budget.tokens  # a size in bytes is shared with the drafters
    if template := loading.chat_template:
        values["chat_template"] = read_text(Path(template))
    values["calibration"] = sorted(params.calibration.temperatures.items()) or None
    checkpoint = specs[0].checkpoint
    values["lora"] = checkpoint.config.get(lora.DIGESTS)
    if (setup := checkpoint.setup) and (setup.system is not None or setup.sampling):
        values["setup"] = [setup.system, sorted(setup.sampling.items())]
    values["weights"] = weights_digest(checkpoint)
    values["description"] = description_digest(checkpoint)
    return {name: _brief(value) for name, value in sorted(values.items()) if value is not None}


def differing(old: Settings, new: Settings) -> list[str]:
    return sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))


def only_lifts_limits(old: Settings, new: Settings) -> bool:
    def is_lifted(name: str) -> bool:
        if name == "truncate":
            return name in new
        before, now = old.get(name), new.get(name)
        return not (isinstance(before, int) and isinstance(now, int)) or now > before

    return all(name in _LIMITS and is_lifted(name) for name in differing(old, new))


def describe_difference(old: Settings, new: Settings) -> str:
    def describe(name: str) -> str:
        if name in _OF_THE_MODEL:
            return _OF_THE_MODEL[name]
        before, now = (f"{settings.get(name, 'the default')!s:.60}" for settings in (old, new))
        known = [group.definitions()[name] for group in _GROUPS if name in group.definitions()]
        label = known[0].label if known else _OF_READING.get(name, f"{name:.60}")
        return label if "#" in before + now else f"{label}, which was {before} and is now {now}"

    names = differing(old, new)
    return "; ".join(map(describe, ["weights"] if "weights" in names else names))
