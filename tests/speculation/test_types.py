"""Every type, and lists of them, give the reply of plain decoding."""

import pytest

from forerun import LLM, ArgumentError, Drafter, ForerunWarning
from forerun.options.parsers import SPEC_TYPES
from support.block_heads import BlockHead
from support.drafting import FEW_TOKENS, SHORT_NGRAMS
from support.eagle3 import Head
from support.tiny import outcome, random_ids

pytestmark = pytest.mark.filterwarnings("ignore:spec_ngram_mod_n_match")
PROMPTS = [random_ids(length, length) for length in (3, 70)]
LISTS = [
    "ngram-map-k,mtp",
    "draft-simple, ngram-simple",
    "eagle3,ngram-mod,draft-mtp",
    "ngram-cache,auto",
    "eagle3 and auto",
]


@pytest.mark.parametrize(
    "sampling", [{"temperature": 0, "frequency_penalty": 0.05}, {"temperature": 1, "seed": 2}], ids=["greedy", "seeded"]
)
@pytest.mark.parametrize("variant", ["qwen3", "qwen3_5"], ids=["dense", "hybrid"])
@pytest.mark.parametrize("spec_type", [*(kind for kind in SPEC_TYPES if kind != "none"), *LISTS])
def test_the_reply_is_that_of_plain_decoding(tiny, tmp_path, spec_type, variant, sampling):
    draft_model = None
    if "eagle3" in spec_type:
        draft_model = Head().save(tmp_path / "head", "speculators")
    elif spec_type.startswith(("draft-dflash", "draft-dspark")):
        draft_model = BlockHead(spec_type.removeprefix("draft-"), vocabulary=(1, 40, 50, 60)).save(tmp_path / "head")
    elif spec_type == "auto" or "draft-simple" in spec_type:
        draft_model = tiny(variant, seed=1)
    spec_type, options = spec_type.removeprefix("eagle3 and "), {"max_tokens": 150, **FEW_TOKENS, **sampling}
    llm = LLM(tiny(variant, 1), spec_type=spec_type, spec_draft_model=draft_model, batch_size=32, **SHORT_NGRAMS)
    plain = [outcome(llm.generate(prompt, spec_type="none", **options)) for prompt in PROMPTS]
    replies = [*(llm.generate(prompt, **options) for prompt in PROMPTS), *llm.generate_batch(PROMPTS, **options)]
    assert [outcome(reply) for reply in replies] == 2 * plain
    assert 0 < sum(r.timings.draft_n_accepted for r in replies) < sum(r.timings.draft_n for r in replies)


class Constant(Drafter):
    def __init__(self, draft):
        self.guess, self.seen = draft, []

    def draft(self, requests):
        return [self.guess for _ in requests]

    def observe(self, verification):
        self.seen.append((verification.drafted, verification.accepted))


def test_the_first_draft_of_a_list_wins_and_only_its_author_hears_of_it(llm):
    short, first, second = Constant([5]), Constant([5, 6, 5]), Constant([5, 5, 5])
    reply = llm.generate([1], spec_type=[short, first, second], spec_n_min=2, logit_bias={5: 99}, max_tokens=7)
    assert (reply.timings.draft_n, reply.timings.draft_n_accepted) == (6, 2)
    assert first.seen[:3] == [(0, 0), (3, 1), (3, 1)]
    assert set(short.seen) == set(second.seen) == {(0, 0)}


def test_a_users_drafter_hears_of_its_drafts_for_every_request_in_a_batch(llm):
    llm.generate_batch([[1], [2]], spec_type=(drafter := Constant([5])), logit_bias={5: 99}, max_tokens=5)
    assert drafter.seen[:4] == [(0, 0), (0, 0), (1, 1), (1, 1)]


@pytest.mark.parametrize(("name", "value"), [("reads", "hidden"), ("reads", ("hiden",)), ("default_length", -1)])
def test_a_users_drafter_with_a_bad_attribute_is_refused(llm, name, value):
    setattr(drafter := Constant([5]), name, value)
    with pytest.raises(ArgumentError, match=f"Constant.{name} must be"):
        llm.generate([1], spec_type=drafter)


def test_a_list_has_a_fixed_order_and_none_cancels_it(tiny):
    llm = LLM(tiny("qwen3_5", 1), spec_type=["mtp", "ngram-cache,NGRAM-SIMPLE"], spec_default=True)
    assert (
        llm._runtime.builder.completion([1], {}).speculation.name == "ngram-simple, ngram-mod, ngram-cache, draft-mtp"
    )
    assert llm._runtime.builder.completion([1], {"spec_type": "mtp,none"}).speculation is None


def test_a_drafter_that_raises_costs_only_its_drafts(llm):
    class Broken(Drafter):
        def draft(self, requests):
            requests[0].tokens.append(3)
            raise RuntimeError("out of order")

    with pytest.warns(ForerunWarning, match=r"Broken, whose draft\(\) failed.*out of order") as caught:
        reply = llm.generate([1, 2], spec_type=Broken(), max_tokens=9)
    assert len(caught) == 1
    assert outcome(reply) == outcome(llm.generate([1, 2], max_tokens=9))


def test_a_drafter_that_calls_its_own_llm_is_stopped(llm):
    class Recursive(Drafter):
        def draft(self, requests):
            return [llm.generate([1], max_tokens=2).token_ids for _ in requests]

    with pytest.warns(ForerunWarning, match="cannot generate with the LLM that it drafts for"):
        assert len(llm.generate([1, 2], spec_type=Recursive(), max_tokens=4).token_ids) == 4


def test_a_draft_model_of_another_kind_is_named(tiny, tmp_path):
    head = Head().save(tmp_path / "head", "safeailab")
    for spec_type, model, kind in (("draft-simple", head, "an EAGLE-3 head"), ("eagle3", tiny(), "a whole model")):
        with pytest.raises(ArgumentError, match=f"is {kind}, which only"):
            LLM(tiny(), spec_type=spec_type, spec_draft_model=model)
