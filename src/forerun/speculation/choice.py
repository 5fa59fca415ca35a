"""Turns the speculation options into a drafter and its limits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from forerun.errors import ArgumentError
from forerun.speculation.draft_simple import DraftSimple
from forerun.speculation.ngram_simple import NgramSimple
from forerun.speculation.protocol import Drafter

_NGRAM_DRAFTERS = {
    "ngram-simple": NgramSimple(),
    # Short, because a CPU pays for every row: a miss then costs little.
    "auto": NgramSimple(n=3, m=3),
}


@dataclass(frozen=True)
class Speculation:
    name: str
    drafter: Drafter
    n_max: int
    n_min: int = 0
    p_min: float = 0


def uses_draft_model(options: Mapping[str, Any], has_draft_model: bool) -> bool:
    if options["spec_type"] == "draft-simple" and not has_draft_model:
        raise ArgumentError(
            "spec_type draft-simple needs a draft model: load with spec_draft_model (--draft-model), "
            "or use ngram-simple, which needs none."
        )
    return has_draft_model and options["spec_type"] in ("auto", "draft-simple")


def draft_limit(options: Mapping[str, Any], has_draft_model: bool) -> int:
    """Also checks the options, which can thus be done before anything is loaded."""
    if options["spec_type"] == "none":
        return 0
    n_max: int | None = options["spec_n_max"]
    if uses_draft_model(options, has_draft_model):
        n_max = DraftSimple.default_length if n_max is None else n_max
    else:
        longest = _NGRAM_DRAFTERS[options["spec_type"]].default_length
        n_max = longest if n_max is None else min(n_max, longest)
    if options["spec_n_min"] > n_max:
        raise ArgumentError(
            f"spec_n_min (--draft-min) is {options['spec_n_min']}, but drafts have at most {n_max} tokens. "
            "Lower it, or allow longer drafts with spec_n_max (--draft-max) or another spec_type."
        )
    return n_max


def choose_speculation(options: Mapping[str, Any], model_drafter: Drafter | None) -> Speculation | None:
    if not (n_max := draft_limit(options, model_drafter is not None)):
        return None
    if model_drafter and uses_draft_model(options, has_draft_model=True):
        name, drafter = "draft-simple", model_drafter
    else:
        name, drafter = options["spec_type"], _NGRAM_DRAFTERS[options["spec_type"]]
    return Speculation(
        "auto (3-grams)" if name == "auto" else name, drafter, n_max, options["spec_n_min"], options["spec_p_min"]
    )
