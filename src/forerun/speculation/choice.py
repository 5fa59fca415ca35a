"""Turns the speculation options into the drafters of one request."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from forerun.errors import ArgumentError
from forerun.options.params import CallParams, SpeculationParams
from forerun.options.parsers import SPEC_TYPES
from forerun.runner.model import no_head
from forerun.speculation.auto import Auto
from forerun.speculation.chain import Chain, Guarded
from forerun.speculation.costs import PassCosts
from forerun.speculation.forced import FORCED
from forerun.speculation.model_drafter import ModelDrafter
from forerun.speculation.ngram_cache import NgramCache
from forerun.speculation.protocol import Drafter

NEEDS = {
    "draft-simple": "a draft model",
    "draft-eagle3": "an EAGLE-3 head",
    "draft-dflash": "a DFlash head",
    "draft-dspark": "a DSpark head",
    "draft-dflash2": "a DFlash2 head",
}


def serves(own_type: str, requested: str) -> bool:
    """As in llama.cpp, draft-dflash stands for any block head."""
    return own_type == requested or (requested == "draft-dflash" and own_type in ("draft-dspark", "draft-dflash2"))


def requested_types(params: SpeculationParams) -> list[Any]:
    """Users' own drafters, then ours in the order in which they are tried. Empty for none."""
    kinds = list(params.spec_type)
    if params.spec_n_max is not None and params.spec_n_min > params.spec_n_max:
        raise _too_short(params.spec_n_min, params.spec_n_max)
    contrary = "none" if params.use_mtp else "draft-mtp"
    if params.use_mtp is not None and contrary in kinds:
        raise ArgumentError(f"use_mtp={params.use_mtp} contradicts spec_type {contrary}. Set only one of them.")
    added = []
    if params.use_mtp:
        added.append("draft-mtp")
    if params.spec_default:
        added.append("ngram-mod")
    if added:
        kinds = [kind for kind in kinds if kind != "auto"] + added
    if "none" in kinds:
        return []
    names = [name for name in SPEC_TYPES if name in kinds]
    if "auto" in names and (clash := next((name for name in names if name.startswith("draft-")), None)):
        raise ArgumentError(f"spec_type auto already drafts with {clash} when that pays. Name only one of them.")
    return [kind for kind in kinds if not isinstance(kind, str)] + sorted(names, key="auto".__eq__)


def inherited(loaded: CallParams, call: Mapping[str, object]) -> CallParams:
    """The options from loading, less those that a call's own spec_type or use_mtp overrules."""
    if call.get("spec_type") is not None:
        return replace(loaded, use_mtp=None, spec_default=False)
    if call.get("use_mtp") is True:
        kinds = tuple(kind for kind in loaded.spec_type if kind != "none")
        return replace(loaded, spec_type=kinds or ("auto",))
    if call.get("use_mtp") is False:
        kinds = tuple(kind for kind in loaded.spec_type if kind != "draft-mtp")
        return replace(loaded, spec_type=kinds or ("none",))
    return loaded


def no_weights(kind: str) -> ArgumentError:
    return ArgumentError(
        f"spec_type {kind} needs {NEEDS[kind]}: load with one as spec_draft_model (--draft-model), "
        "or use auto or an ngram type, which need none."
    )


def _too_short(n_min: int, n_max: int) -> ArgumentError:
    return ArgumentError(
        f"spec_n_min (--draft-min) is {n_min}, but drafts have at most {n_max} tokens. "
        "Lower it, or allow longer drafts with spec_n_max (--draft-max) or another spec_type."
    )


class Drafters:
    """Those of one loaded model. Their tables and what they have learnt last as long as it does."""

    def __init__(self, named: Mapping[str, Drafter], costs: PassCosts, head_finding: str, vocab_size: int) -> None:
        self.named, self._costs, self._head_finding, self._vocab_size = named, costs, head_finding, vocab_size
        self._autos: dict[tuple[str, ...], Auto] = {}

    def choose(self, params: SpeculationParams, *, guided: bool = False) -> Chain | None:
        links, names = [], []
        n_max = params.spec_n_max
        for kind in requested_types(params):
            name, drafter = self._drafter(kind, params.use_mtp is not False)
            # An n-gram type has a length of its own, which the user's limit can only shorten.
            usual = drafter.default_length
            links.append(
                (drafter, usual if n_max is None else min(n_max, usual) if name.startswith("ngram") else n_max)
            )
            names.append(name)
        if not (longest := max((length for _, length in links), default=0)):
            return None
        if params.spec_n_min > longest:
            raise _too_short(params.spec_n_min, longest)
        if guided and not any(isinstance(drafter, Auto) for drafter, _ in links):  # which weighs them itself
            links.append((FORCED, FORCED.default_length if n_max is None else n_max))
        first = links[0][0]  # auto comes last, so if it is first it is alone
        return Chain(
            tuple(links), params.spec_n_min, ", ".join(names), first.payoff if isinstance(first, Auto) else None
        )

    def apart(self) -> "Drafters":
        """The same, but that nothing which these learn reaches those."""
        named = {
            name: each if isinstance(each, ModelDrafter) else copy.deepcopy(each) for name, each in self.named.items()
        }
        return Drafters(named, self._costs, self._head_finding, self._vocab_size)

    def close(self) -> None:
        if isinstance(cache := self.named["ngram-cache"], NgramCache):
            cache.save()

    def _drafter(self, kind: str | Drafter, may_use_head: bool) -> tuple[str, Drafter]:
        if not isinstance(kind, str):
            return type(kind).__name__, Guarded(kind, self._vocab_size)
        if kind == "auto":
            models = {name: each for name, each in self.named.items() if isinstance(each, ModelDrafter)}
            used = tuple(name for name in models if may_use_head or name != "draft-mtp")
            if used not in self._autos:
                self._autos[used] = Auto(self._costs, [models[name] for name in used])
            return f"auto ({', '.join(['text', *used])})", self._autos[used]
        if not (name := next((name for name in self.named if serves(name, kind)), None)):
            raise no_head(self._head_finding) if kind == "draft-mtp" else no_weights(kind)
        return name, self.named[name]
