"""What the tests of drafters share."""

from array import array

from forerun import DraftRequest
from forerun.speculation.model_drafter import Round

# A random drafter is often right only if there is little to choose from.
FEW_TOKENS = {"logit_bias": {40: 30, 50: 30, 60: 30}, "logprobs": 2}
SHORT_NGRAMS = {
    **{
        f"spec_ngram_{kind}_size_{name}": size
        for kind in ("simple", "map_k", "map_k4v")
        for name, size in (("n", 3), ("m", 4))
    },
    "spec_ngram_mod_n_match": 4,
    "spec_ngram_mod_n_min": 2,
    "spec_ngram_mod_n_max": 6,
}


def question(text, limit=99, prompt_length=1, key="key"):
    return DraftRequest(key, array("i", text), prompt_length, limit, 999, 0, None)


def record_draft_steps(monkeypatch):
    """Fills a dictionary from each round's text to its steps' tokens and logits."""
    steps, draw = {}, Round.draw

    def record(each, logits):
        token = draw(each, logits)
        steps.setdefault(tuple(each.request.tokens), []).append((token, logits.copy()))
        return token

    monkeypatch.setattr(Round, "draw", record)
    return steps
