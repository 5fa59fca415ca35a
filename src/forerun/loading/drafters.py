"""Makes the drafters that a loaded model has, by their spec_type."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from forerun.backends.recorder import Recording
from forerun.errors import ForerunWarning
from forerun.models.dflash import BlockHead
from forerun.models.eagle3 import Eagle3
from forerun.models.gemma4_assistant import Assistant
from forerun.models.model_spec import ModelSpec
from forerun.models.mtp import MtpHead
from forerun.options.params import Name, NgramParams
from forerun.runner.loaded import LoadedModel
from forerun.speculation.draft_assistant import DraftAssistant
from forerun.speculation.draft_dflash import drafter_for
from forerun.speculation.draft_eagle3 import DraftEagle3
from forerun.speculation.draft_mtp import DraftMtp
from forerun.speculation.draft_simple import DraftSimple
from forerun.speculation.model_drafter import ModelDrafter
from forerun.speculation.ngram_cache import NgramCache
from forerun.speculation.ngram_map_k import NgramMapK
from forerun.speculation.ngram_map_k4v import NgramMapK4v
from forerun.speculation.ngram_mod import NgramMod
from forerun.speculation.ngram_simple import NgramSimple
from forerun.speculation.protocol import Drafter
from forerun.speculation.shortlist import Vocabulary, scored_tokens

_SHORTEST_USEFUL_MATCH = 16


def _table(name: Name | None) -> Path | None:
    return Path(name).expanduser() if name else None


def ngram_drafters(params: NgramParams, vocab_size: int) -> dict[str, Drafter]:
    match = params.spec_ngram_mod_n_match
    if match < _SHORTEST_USEFUL_MATCH:
        message = f"spec_ngram_mod_n_match is {match}: below {_SHORTEST_USEFUL_MATCH}, long drafts are mostly wrong."
        warnings.warn(message, ForerunWarning, stacklevel=4)
    return {
        "ngram-simple": NgramSimple(params.spec_ngram_simple_size_n, params.spec_ngram_simple_size_m),
        "ngram-map-k": NgramMapK(params.spec_ngram_map_k_size_n, params.spec_ngram_map_k_size_m),
        "ngram-map-k4v": NgramMapK4v(
            params.spec_ngram_map_k4v_size_n, params.spec_ngram_map_k4v_size_m, params.spec_ngram_map_k4v_min_hits
        ),
        "ngram-mod": NgramMod(match, params.spec_ngram_mod_n_min, params.spec_ngram_mod_n_max),
        "ngram-cache": NgramCache(_table(params.lookup_cache_static), _table(params.lookup_cache_dynamic), vocab_size),
    }


def model_drafters(specs: Sequence[ModelSpec], loaded: Sequence[LoadedModel], batch_size: int) -> dict[str, Drafter]:
    """Takes what open_models() gave, before and after loading."""
    target, drafters = specs[0], dict[str, ModelDrafter]()
    vocab_size, special = target.network.config.vocab_size, [*target.tokenizer.end_ids, *target.tokenizer.added]
    whole = target.backbone.step_bytes()

    def sized(network: Recording) -> tuple[Vocabulary, float]:
        scored = scored_tokens(network, vocab_size)
        return Vocabulary(vocab_size, special, scored), network.step_bytes(scored) / whole

    if len(loaded) > 1:
        drafters["draft-simple"] = DraftSimple(loaded[1], *sized(specs[1].backbone), batch_size)
    if eagle3 := target.auxiliary(Eagle3):
        drafters["draft-eagle3"] = DraftEagle3(
            loaded[0].runners_of(Eagle3), *sized(eagle3.networks[0]), eagle3.target_ids
        )
    if head := target.auxiliary(MtpHead):
        drafters["draft-mtp"] = DraftMtp(loaded[0].runners_of(MtpHead), *sized(head.networks[0]))
    if assistant := target.auxiliary(Assistant):
        drafters["draft-mtp"] = DraftAssistant(assistant, loaded[0].guests[Assistant], *sized(assistant.guests[0]))
    if block := target.auxiliary(BlockHead):
        drafters[block.spec_type] = drafter_for(block)(block, loaded[0].guests[BlockHead], *sized(block.guests[0]))
    if kv_budget := loaded[0].kv_budget:
        for drafter in drafters.values():
            drafter.window = kv_budget.capacity
    return {**drafters}
