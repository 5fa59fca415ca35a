"""Finds a draft head that is named for the model. One that would do harm is passed over with a warning."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from forerun.checkpoint.head_places import fetch_head, heads_at_hand
from forerun.errors import ForerunError, ForerunWarning, NotEnoughMemoryError
from forerun.loading.pairing import head_type, with_head
from forerun.models.auxiliary import DraftHead
from forerun.models.clef import ClefHead
from forerun.models.model_spec import FoundHead, ModelSpec
from forerun.models.mtp import MtpHead
from forerun.models.opening import open_checkpoint
from forerun.options.params import ModelParams
from forerun.options.parsers import ByteSize
from forerun.runner.kv_sizes import kv_bytes_per_token
from forerun.runner.memory import MemoryPlan
from forerun.speculation.choice import requested_types, serves

_LEAST_CONTEXT = 0.75  # of what the model would have alone


def _pass_over(path: Path, why: str) -> None:
    warnings.warn(f"The draft head {path.name} is not used. {why}", ForerunWarning, stacklevel=3)


def _wanted_types(params: ModelParams, has_mtp: bool) -> Callable[[str], bool]:
    names = [kind for kind in requested_types(params) if isinstance(kind, str)]

    def is_wanted(spec_type: str) -> bool:
        if spec_type == MtpHead.spec_type and (has_mtp or params.use_mtp is False):
            return False
        return any(name == "auto" or serves(spec_type, name) for name in names)

    return is_wanted


def download_head(
    model: str, path: Path, params: ModelParams, *, has_mtp: bool = False, is_needed: bool = False
) -> None:
    is_wanted = _wanted_types(params, has_mtp)
    try:
        fetch_head(model, path, lambda head: is_wanted(head.spec_type))
    except ForerunError as error:
        if is_needed:
            raise
        warnings.warn(
            f"{error} The model runs without one, and `forerun pull` looks again.", ForerunWarning, stacklevel=2
        )


def with_found_head(target: ModelSpec, params: ModelParams, *, is_new: bool = False) -> ModelSpec:
    """The hub is asked only for a model that `is_new` to the cache, or for a type that was named and is not here."""
    checkpoint, has_mtp = target.checkpoint, target.auxiliary(MtpHead) is not None
    is_wanted = _wanted_types(params, has_mtp)
    named = [kind for kind in requested_types(params) if isinstance(kind, str) and kind.startswith("draft-")]
    is_needed = any(map(is_wanted, named))
    if not checkpoint.generates or target.auxiliary(ClefHead) or not (is_needed or is_wanted("auto")):
        return target

    def candidates() -> list[Path]:
        heads = heads_at_hand(checkpoint.name, checkpoint.path)
        # Any block head may be named for DFlash.
        return [path for head, path in heads if is_wanted(head.spec_type) or head.mark == "dflash"]

    if (is_new or is_needed) and not candidates():
        download_head(checkpoint.name, checkpoint.path, params, has_mtp=has_mtp, is_needed=is_needed)
    for path in candidates():
        try:
            other = open_checkpoint(path)
            if not (spec_type := head_type(other)) or not is_wanted(spec_type):
                continue
            paired = with_head(target, other, params.quant)
        except ForerunError as error:
            if is_needed:
                raise
            _pass_over(path, str(error))
            continue
        if not is_needed and _takes_from_the_budget(paired, target, params):
            _pass_over(path, "Its cache would take from the KV budget, and change replies. Give the budget in tokens.")
            continue
        head = paired.auxiliaries[-1]
        assert isinstance(head, DraftHead)
        return replace(paired, found=FoundHead(head, path, None if is_needed else target))
    return target


def _takes_from_the_budget(paired: ModelSpec, alone: ModelSpec, params: ModelParams) -> bool:
    with_it, without = (kv_bytes_per_token(spec, params.kv_type) for spec in (paired, alone))
    return isinstance(params.kv_budget, ByteSize) and with_it > without


def affordable(specs: Sequence[ModelSpec], plan: Callable[[Sequence[ModelSpec]], MemoryPlan]) -> Sequence[ModelSpec]:
    """Without a head that was only found, if the memory is needed for the model and its context."""
    if not (found := specs[0].found) or not found.alone:
        return specs
    alone = plan([found.alone])
    try:
        both = plan(specs)
        if both.mapped == alone.mapped and both.ctx_size >= _LEAST_CONTEXT * alone.ctx_size:
            return specs
    except NotEnoughMemoryError:
        pass
    _pass_over(
        found.path, "It does not fit in memory beside the model and its context. A smaller ctx_size (-c) makes room."
    )
    return [found.alone]
