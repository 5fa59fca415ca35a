"""Opens a model and whatever drafts for it, and refuses a bad pair before any weights are read."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

from forerun.checkpoint.source import open_checkpoint, parse_name
from forerun.errors import ArgumentError, ForerunWarning
from forerun.runner.blueprint import Blueprint
from forerun.runner.model import no_head
from forerun.speculation.choice import no_draft_model, requested_type
from forerun.speculation.draft_simple import check_same_tokenizer


def open_models(model: str | os.PathLike[str], options: Mapping[str, Any]) -> list[Blueprint]:
    """The target, with its head if that may be used; then the draft model, if one is used."""
    kind, draft, quant = requested_type(options), options["spec_draft_model"], options["quant"]
    if draft is None and kind == "draft-simple":
        raise no_draft_model()
    if draft is not None and kind not in ("auto", "draft-simple", "draft-mtp"):
        warnings.warn(f"spec_type {kind} uses no draft model, so {draft} is not loaded.", ForerunWarning, stacklevel=3)
        draft = None
    if draft is not None:
        parse_name(draft)  # a mistyped path should not wait for the target's download
    checkpoint, other = open_checkpoint(model), None if draft is None else open_checkpoint(draft)
    if other and (other.is_only_a_head or kind == "draft-mtp"):
        if options["use_mtp"] is False or kind == "draft-simple":
            raise ArgumentError(f"{draft} is an MTP head, which only spec_type draft-mtp or auto can draft with.")
        return [Blueprint.of(checkpoint, quant, skip_head="another was given").with_head_from(other, quant)]
    target = Blueprint.of(checkpoint, quant, skip_head="use_mtp=False left it out" * (options["use_mtp"] is False))
    if kind == "draft-mtp" and not target.head:
        raise no_head(target.head_finding)
    if other is None:
        return [target]
    drafter = Blueprint.of(other, quant, skip_head="it only drafts")
    check_same_tokenizer(target, drafter)
    return [target, drafter]
