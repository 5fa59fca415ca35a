"""The planner, on a simulated clock: each pass takes the time that the test says it does."""

import functools
import random
import time
from array import array

import numpy as np
import pytest

import forerun
from forerun.runner.runner import GuestRunner, Runner
from forerun.speculation.acceptance import AcceptanceModel
from forerun.speculation.auto import Auto
from forerun.speculation.costs import PassCosts
from forerun.speculation.model_drafter import Round
from forerun.speculation.payoff import Payoff
from forerun.speculation.protocol import Verification
from forerun.speculation.recycling import Recycling
from forerun.speculation.text_sources import TextSources
from support.block_heads import BlockHead
from support.drafting import FEW_TOKENS
from support.tiny import random_ids

pytestmark = pytest.mark.payoff
LLM = functools.partial(forerun.LLM, cache_ram=0)  # each prompt is sent twice
# No token comes twice, so only a model can guess this text.
UNGUESSABLE = {"max_tokens": 300, "presence_penalty": 100, "ignore_eos": True}
REPETITIVE = {"max_tokens": 300, "logit_bias": {5: 99}}


class Machine:
    def __init__(self, monkeypatch, llm, row_cost, free_rows=1, draft_cost=0.1, planning=0.0):
        self.llm, self.now, self.draft_rows, forward = llm, 0.0, 0, Runner.forward
        noise = random.Random(0)

        def timed(runner, chunks):
            if rows := sum(len(chunk.tokens) for chunk in chunks):
                is_target = runner is llm._engine.model.backbone
                cost = (1 + row_cost * max(0, rows - free_rows)) * (1 if is_target else draft_cost)
                self.now += cost * noise.uniform(0.97, 1.03)
                self.draft_rows += rows * (not is_target)
            return forward(runner, chunks)

        def timed_plan(auto, requests):
            self.now += planning * len(requests)
            return plan(auto, requests)

        plan = Auto._plan
        monkeypatch.setattr(Auto, "_plan", timed_plan)
        monkeypatch.setattr(Runner, "forward", timed)
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)

    def speed_up(self, prompts, **options):
        """Of whole requests."""
        times = [self.now]
        for spec_type in ("none", "auto"):
            self.replies = self.llm.generate_batch(prompts, spec_type=spec_type, **options)
            times.append(self.now)
        return (times[1] - times[0]) / (times[2] - times[1])


def with_draft_model(tiny, **changes):
    llm = LLM(tiny(), spec_draft_model=tiny(**changes))
    llm._runtime.drafters.named["draft-simple"].size = 0.1  # as the simulated clock has it
    llm._runtime.drafters._autos.clear()
    return llm


def test_cheap_rows_are_used_to_the_full(tiny, monkeypatch):
    assert Machine(monkeypatch, LLM(tiny()), row_cost=0.02).speed_up([[1]], **REPETITIVE) > 6


def test_rows_that_cost_more_than_a_pass_are_left_alone(tiny, monkeypatch):
    assert Machine(monkeypatch, LLM(tiny()), row_cost=1.5).speed_up([[1]], **REPETITIVE) > 0.95


@pytest.mark.parametrize("row_cost", [0.02, 0.3])
def test_a_useless_draft_model_is_soon_given_up(tiny, monkeypatch, row_cost):
    machine = Machine(monkeypatch, with_draft_model(tiny, seed=1), row_cost)
    assert machine.speed_up([random_ids(20)], **UNGUESSABLE) > 0.95
    assert machine.draft_rows > 0
    assert machine.speed_up([random_ids(20, 1)], **UNGUESSABLE) > 0.97


def test_a_perfect_draft_model_is_used_only_if_it_is_cheap(tiny, monkeypatch):
    with monkeypatch.context() as patch:
        assert Machine(patch, with_draft_model(tiny), row_cost=0.05).speed_up([[1]], **UNGUESSABLE) > 2.5
    assert Machine(monkeypatch, with_draft_model(tiny), 0.05, draft_cost=1.5).speed_up([[1]], **UNGUESSABLE) > 0.95


def with_block_head(tiny, tmp_path, monkeypatch, acceptance, **machine):
    """Its pass takes 0.15 of the target's, and each of its rows is made right with that chance."""
    llm = LLM(tiny(), spec_draft_model=BlockHead(block_size=16).save(tmp_path / "head"))
    text, noise = [1, *llm.generate([1], spec_type="none", **UNGUESSABLE).token_ids], random.Random(1)
    drafter, machine = llm._runtime.drafters.named["draft-dflash"], Machine(monkeypatch, llm, **machine)
    drafter.size, machine.blocks, forward = 0.15, [], GuestRunner.forward
    llm._runtime.drafters._autos.clear()

    def timed(runner, chunks):
        machine.now += 0.15 * bool(chunks)
        machine.blocks += [chunk.wanted["logits"] for chunk in chunks]
        return forward(runner, chunks)

    def logits(blocks):
        tokens = (text[len(each.text)] if noise.random() < acceptance else noise.randrange(400) for each in blocks)
        return [500 * np.eye(1, 416, token, np.float32)[0] for token in tokens]

    monkeypatch.setattr(GuestRunner, "forward", timed)
    monkeypatch.setattr(drafter, "_logits", logits)
    return machine


@pytest.mark.parametrize(
    ("costs", "lengths", "least"),
    [({"row_cost": 0.3, "free_rows": 4}, range(3, 6), 2.0), ({"row_cost": 0.01}, range(7, 16), 2.8)],
)
def test_a_block_is_as_long_as_its_rows_are_cheap(tiny, tmp_path, monkeypatch, costs, lengths, least):
    machine = with_block_head(tiny, tmp_path, monkeypatch, 0.8, **costs)
    assert machine.speed_up([[1]], **UNGUESSABLE) > least
    assert int(np.median(machine.blocks)) in lengths


def test_a_useless_block_head_is_given_up(tiny, tmp_path, monkeypatch):
    assert with_block_head(tiny, tmp_path, monkeypatch, 0, row_cost=0.1).speed_up([[1]], **UNGUESSABLE) > 0.95


def test_a_useless_head_is_given_up_and_reads_no_more_prompts(tiny, monkeypatch):
    machine = Machine(monkeypatch, LLM(tiny("qwen3", 1)), row_cost=0.05)
    assert machine.speed_up([random_ids(20)], **UNGUESSABLE) > 0.95
    assert machine.speed_up([random_ids(700)], max_tokens=3) > 0.97


def test_steps_that_p_min_throws_away_count_against_the_drafter(tiny, monkeypatch):
    machine = Machine(monkeypatch, with_draft_model(tiny, seed=1), row_cost=0.05, draft_cost=0.2)
    assert machine.speed_up([[1]], spec_p_min=0.95, **UNGUESSABLE) > 0.95


def test_drafts_are_planned_long_enough_for_n_min(tiny, monkeypatch):
    machine = Machine(monkeypatch, with_draft_model(tiny), row_cost=0.2, draft_cost=0.2)
    assert machine.speed_up([[1]], spec_n_min=4, **UNGUESSABLE) > 1.5


def test_a_drafter_that_fails_for_a_while_is_dropped_and_then_taken_back(tiny, monkeypatch):
    machine = Machine(monkeypatch, with_draft_model(tiny), row_cost=0.05)
    assert machine.speed_up([random_ids(100)], **UNGUESSABLE) > 2
    with monkeypatch.context() as patch:
        patch.setattr(Round, "draw", lambda each, logits: 0)
        assert machine.speed_up([random_ids(100, 1)], **UNGUESSABLE) > 0.9
    assert [machine.speed_up([random_ids(100, seed)], **UNGUESSABLE) for seed in (2, 3)][-1] > 2


def test_one_stall_does_not_switch_a_drafter_off(tiny, monkeypatch):
    machine = Machine(monkeypatch, with_draft_model(tiny), row_cost=0.05)
    machine.speed_up([[1]], **UNGUESSABLE)
    [stats] = next(iter(machine.llm._runtime.drafters._autos.values()))._stats.values()
    stats.record_prefill(200, 30)
    stats.record_step(200)
    assert machine.speed_up([random_ids(100)], **UNGUESSABLE) > 2


def test_a_long_prompt_is_not_read_for_a_short_reply(tiny, monkeypatch):
    machine = Machine(monkeypatch, with_draft_model(tiny), row_cost=0.12)
    machine.speed_up([random_ids(700)], max_tokens=6)
    assert machine.draft_rows == 0
    machine.speed_up([random_ids(700, 1)], max_tokens=300, ignore_eos=True)
    assert machine.draft_rows > 700


@pytest.mark.parametrize("planning", [0.1, 0.5, 2])
@pytest.mark.parametrize("sequences", [1, 4])
def test_a_planner_that_costs_more_than_it_brings_steps_aside(tiny, monkeypatch, planning, sequences):
    machine = Machine(monkeypatch, LLM(tiny()), row_cost=0.05, planning=planning)
    prompts = [random_ids(5, seed) for seed in range(sequences)]
    machine.speed_up(prompts, **UNGUESSABLE)
    assert machine.speed_up(prompts, temperature=9, seed=1, **UNGUESSABLE) > 0.9


def test_a_slow_planner_comes_back_for_text_that_pays(tiny, monkeypatch):
    machine = Machine(monkeypatch, LLM(tiny()), row_cost=0.02, planning=0.2)
    machine.speed_up([[1]], **UNGUESSABLE)
    assert machine.speed_up([[1]], **REPETITIVE) > 2


@pytest.mark.parametrize("sequences", [1, 64])
@pytest.mark.parametrize(("planning", "steps"), [(0.52, 175), (1000, 2048)])
def test_a_rest_lasts_as_many_steps_whatever_batch_earned_it(sequences, planning, steps):
    payoff = Payoff()
    payoff.record(1, saved=-8.02, planning=0)  # spends the first credit
    for _ in range(7):
        payoff.record(sequences, saved=0, planning=planning * sequences)
    assert sum(payoff.sits_out() for _ in range(9999)) == pytest.approx(steps, abs=1)


@pytest.mark.parametrize("variant", ["qwen3", "qwen3_5"])
def test_stepping_aside_and_back_changes_no_token(tiny, monkeypatch, variant):
    llm, rng = LLM(tiny(variant, 1)), random.Random(0)
    prompts, options = [random_ids(30, seed) for seed in range(3)], {"max_tokens": 80, "seed": 1, **FEW_TOKENS}
    expected = llm.generate_batch(prompts, spec_type="none", **options)
    monkeypatch.setattr(Payoff, "sits_out", lambda _: rng.random() < 0.3)
    replies = llm.generate_batch(prompts, **options)
    assert [reply.logprobs for reply in replies] == [reply.logprobs for reply in expected]
    assert sum(reply.timings.draft_n for reply in replies) > 0


def test_drafts_shrink_as_the_batch_fills(tiny, monkeypatch):
    def drafted(count):
        with monkeypatch.context() as patch:
            machine = Machine(patch, LLM(tiny()), row_cost=0.125, free_rows=8)
            options = {"max_tokens": 200, "temperature": 9, "seed": 1, "top_k": 3, "logit_bias": {5: 99, 6: 99, 7: 99}}
            assert machine.speed_up([random_ids(5, seed) for seed in range(count)], **options) > 0.95
            return sum(reply.timings.draft_n for reply in machine.replies) / count

    assert drafted(1) > 5 * drafted(24)


def test_the_cost_curve_is_found_on_a_machine_that_drifts():
    def true_cost(rows):
        return 1 + 0.02 * rows + 0.5 * (rows > 4)

    costs, rng, speed = PassCosts(), random.Random(0), 1.0
    for _ in range(400):
        rows, speed = rng.randint(1, 8), min(2, max(0.5, speed * rng.uniform(0.95, 1.05)))
        costs.record(rows, true_cost(rows) * speed * (5 if rng.random() < 0.02 else 1))
    for rows in range(1, 9):
        assert costs(rows) == pytest.approx(true_cost(rows) / true_cost(1), rel=0.1)


def best(acceptance, guesses):
    return next(acceptance.ranked(guesses))


def test_an_unsure_model_overrules_only_a_weak_match():
    acceptance, model = AcceptanceModel(with_model=True), {"model": [(1, 0.3)]}
    assert [best(acceptance, model | {"text": [(2, chance)]}).token for chance in (0.1, 0.9)] == [1, 2]
    assert best(acceptance, model | {"text": [(1, 0.3)]}).chance > best(acceptance, model).chance


def test_a_token_that_several_sources_name_beats_the_favourite_of_each():
    guesses = {"recycled": [(1, 0.3), (3, 0.2)], "lookahead": [(2, 0.3), (3, 0.2)]}
    assert best(AcceptanceModel(with_model=False), guesses).token == 3


def test_a_token_that_is_ruled_out_leaves_its_chance_to_the_others():
    acceptance = AcceptanceModel(with_model=False)
    _, second = acceptance.ranked({"text": [(1, 0.9)], "replies": [(2, 0.5)]})
    assert second == pytest.approx(best(acceptance, {"replies": [(2, 0.5)]}))


def test_calibration_learns_which_source_to_believe_and_how_far():
    acceptance, rng = AcceptanceModel(with_model=False), random.Random(0)
    guesses = {"text": [(1, 0.9)], "replies": [(2, 0.2)]}
    assert best(acceptance, guesses).token == 1
    for _ in range(500):
        acceptance.learn(guesses, 2 if rng.random() < 0.7 else 3)
    assert best(acceptance, guesses) == (2, pytest.approx(0.7, abs=0.12))


def test_recycling_recalls_what_was_usually_expected_after_a_token():
    table = Recycling()
    for favourite in (7, 7, 8):
        table.learn(3, [(favourite, 1.0)])
    table.learn(5, [(9, 1.0)])
    assert [[follower for follower, _ in table.predict(token)] for token in (3, 5, 4)] == [[7, 8], [9], []]


def test_the_spare_logits_of_a_pass_hint_at_the_right_positions():
    logits = np.full((4, 20), -np.inf, np.float32)
    for row, (first, second) in zip(logits, [(2, 10), (3, 11), (12, 3), (13, 14)], strict=True):
        row[[first, second]] = 1, 0
    # After token 1, the draft 2 was right, and then came 3 instead of 8 and 9.
    sources, text = TextSources(), array("i", [0, 1, 2, 3])
    sources.observe(Verification("key", text, 1, [1, 2, 8, 9], kept=2, drafted=3, rows={"logits": logits}))

    def hints(*draft):
        guesses = sources.guesses("key", text + array("i", draft))
        return {source: [token for token, _ in found] for source, found in guesses.items() if found}

    assert hints() == {"runners-up": [11], "lookahead": [12]}
    assert hints(15) == {"lookahead": [13, 14]}
    assert hints(15, 16) == {}
