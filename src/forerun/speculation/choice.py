"""Turns the speculation options into a drafter and its limits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from forerun.errors import ArgumentError
from forerun.runner.model import no_head
from forerun.speculation.ngram_simple import NgramSimple
from forerun.speculation.protocol import Drafter

_AUTO_LENGTH = 3  # short, because a CPU pays for every row: a miss then costs little
_NGRAMS, _SHORT_NGRAMS = NgramSimple(), NgramSimple(n=3, m=_AUTO_LENGTH)


@dataclass(frozen=True)
class Speculation:
    name: str
    drafter: Drafter
    n_max: int
    n_min: int = 0
    p_min: float = 0


def requested_type(options: Mapping[str, Any]) -> str:
    kind = {"mtp": "draft-mtp"}.get(options["spec_type"], options["spec_type"])
    if (
        (kind not in ("auto", "draft-mtp"))
        if options["use_mtp"]
        else (options["use_mtp"] is False and kind == "draft-mtp")
    ):
        raise ArgumentError(f"use_mtp={options['use_mtp']} contradicts spec_type {kind}. Set only one of them.")
    return "draft-mtp" if options["use_mtp"] else str(kind)


def inherited(loaded: Mapping[str, Any], call: Mapping[str, object]) -> dict[str, Any]:
    """The options from loading, less the one that a call's own spec_type or use_mtp overrules."""
    defaults = dict(loaded)
    if call.get("spec_type") is not None:
        defaults["use_mtp"] = None
    elif call.get("use_mtp") is True:
        defaults["spec_type"] = "auto"
    elif call.get("use_mtp") is False and loaded["spec_type"] in ("mtp", "draft-mtp"):
        defaults["spec_type"] = "none"
    return defaults


@dataclass(frozen=True)
class Drafters:
    """Those that were loaded with a model."""

    draft_model: Drafter | None
    head: Drafter | None
    head_finding: str

    def choose(self, options: Mapping[str, Any]) -> Speculation | None:
        if (kind := requested_type(options)) == "none":
            return None
        name, drafter = self._named(kind, options["use_mtp"] is not False)
        n_max = options["spec_n_max"]
        if n_max is None or isinstance(drafter, NgramSimple):
            usual = _AUTO_LENGTH if kind == "auto" else drafter.default_length
            n_max = usual if n_max is None else min(n_max, usual)
        if options["spec_n_min"] > n_max:
            raise ArgumentError(
                f"spec_n_min (--draft-min) is {options['spec_n_min']}, but drafts have at most {n_max} tokens. "
                "Lower it, or allow longer drafts with spec_n_max (--draft-max) or another spec_type."
            )
        return Speculation(name, drafter, n_max, options["spec_n_min"], options["spec_p_min"]) if n_max else None

    def _named(self, kind: str, may_use_head: bool) -> tuple[str, Drafter]:
        if self.draft_model and kind in ("auto", "draft-simple"):
            return "draft-simple", self.draft_model
        if self.head and may_use_head and kind in ("auto", "draft-mtp"):
            return "draft-mtp", self.head
        if kind == "draft-mtp":
            raise no_head(self.head_finding)
        if kind == "draft-simple":
            raise no_draft_model()
        return ("auto (3-grams)", _SHORT_NGRAMS) if kind == "auto" else (kind, _NGRAMS)


def no_draft_model() -> ArgumentError:
    return ArgumentError(
        "spec_type draft-simple needs a draft model: load with spec_draft_model (--draft-model), "
        "or use ngram-simple, which needs none."
    )
