"""The sampling that a model asks for: in its Ollama Modelfile, in its own files, or by its maker's advice."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

from forerun.checkpoint.checkpoint import Checkpoint
from forerun.errors import ArgumentError, ForerunWarning
from forerun.models.families import advised_sampling
from forerun.options.params import SamplingParams
from forerun.text.loading import own_templates
from forerun.text.tokenizer import Tokenizer

_SAME_NAMES = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")
_GENERATION_CONFIG = {name: name for name in (*_SAME_NAMES, "repetition_penalty")}
_OLLAMA = {name: name for name in (*_SAME_NAMES, "seed", "stop")} | {
    "repeat_penalty": "repetition_penalty",
    "num_predict": "max_tokens",
}
# Ways of sampling that Forerun lacks, with the value that turns each off.
_LACKING = {
    "mirostat": 0,
    "xtc_probability": 0,
    "typical_p": 1,
    "tfs_z": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
}


def _ignore(source: str, why: object) -> None:
    warnings.warn(f"Ignoring a default of {source}: {why}", ForerunWarning, stacklevel=2)


def _as_options(values: Mapping[str, Any], names: Mapping[str, str], source: str) -> dict[str, Any]:
    for name, off in _LACKING.items():
        if values.get(name) not in (None, off):
            _ignore(source, f"Forerun has no {name}.")
    options = {}
    for theirs, ours in names.items():
        try:
            if (value := SamplingParams.check(ours, values.get(theirs))) is not None:
                options[ours] = value
        except ArgumentError as error:
            _ignore(source, error)
    return options


def _from_files(checkpoint: Checkpoint, vocab_size: int) -> dict[str, Any]:
    config = checkpoint.generation_config
    options = _as_options(config, _GENERATION_CONFIG, checkpoint.name)
    if config.get("do_sample") is False:
        options["temperature"] = 0.0
    elif config.get("do_sample"):
        options.setdefault("temperature", 1.0)
    if isinstance(suppressed := config.get("suppress_tokens"), list) and suppressed:
        known = (token for token in suppressed if type(token) is int and 0 <= token < vocab_size)
        options["logit_bias"] = dict.fromkeys(known, -math.inf)
    return options


def _from_ollama(checkpoint: Checkpoint, tokenizer: Tokenizer) -> dict[str, Any]:
    params = dict(checkpoint.modelfile.params)
    if params.get("num_predict") in (0, -1, -2):  # Ollama's ways of setting no limit
        del params["num_predict"]
    if params.get("repeat_last_n") == 0:
        params["repeat_penalty"] = 1.0
    options = _as_options(params, _OLLAMA, checkpoint.name)
    # Most of a Modelfile's stops spell control tokens, and mean the token.
    controls = {added.content: token for token, added in tokenizer.added.items() if added.special}
    stops = (controls.get(stop, stop) for stop in options.pop("stop", ()))
    if others := [stop for stop in stops if stop not in tokenizer.end_ids]:
        options["stop"] = others
    return options


def sampling_defaults(checkpoint: Checkpoint, tokenizer: Tokenizer, vocab_size: int) -> dict[str, Any]:
    options = _from_files(checkpoint, vocab_size)
    if "temperature" not in options:  # files that name one have said how to sample
        options = {**advised_sampling(checkpoint, own_templates(checkpoint).default or ""), **options}
    options |= _from_ollama(checkpoint, tokenizer)
    return options | checkpoint.setup.sampling if checkpoint.setup else options
