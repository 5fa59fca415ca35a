"""The default drafter: it asks every source at hand, and plans each round for the most tokens in its time.

A drafted token is worth the chance that it and all before it are right. A row or a draft step is bought only if
it should bring tokens faster than the round does without it, so nothing is drafted where nothing pays.
Times are in one-row passes of the target. A free source is one that has no weights to read.
"""

import math
import time
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from forerun.speculation.acceptance import MODEL_SOURCES, NO_TOKEN, AcceptanceModel, Guess, Guesses
from forerun.speculation.costs import PassCosts
from forerun.speculation.drafter_stats import DrafterStats
from forerun.speculation.model_drafter import SHORT_BACKLOG, ModelDrafter, Round
from forerun.speculation.payoff import Payoff
from forerun.speculation.protocol import Drafter, DraftRequest, Verification
from forerun.speculation.text_sources import TextSources

_ROW_GROUPS = (1, 2, 4)  # kernels take rows in tiles, so a few more may cost less for each than one more
_EXPLORATION_PERIOD = 128  # rounds, so that exploring takes under 1% of them


class _Proposal(NamedTuple):
    token: int
    worth: float  # the chance that it and all before it are right
    guesses: Guesses
    free: Guess  # the best without a model
    model: ModelDrafter | None = None  # that had a say


@dataclass(eq=False)
class _Plan(Round):
    model: ModelDrafter | None = None
    proposals: list[_Proposal] = field(default_factory=list)

    @property
    def worth(self) -> float:
        return self.proposals[-1].worth if self.proposals else 1.0

    @property
    def too_short(self) -> bool:
        return len(self.proposals) < self.request.n_min


@dataclass
class _Account:
    """Of one step, until the next settles it."""

    rounds: int = 0  # sequences that it planned for
    token_time: float = 1.0  # of plain decoding in that batch
    draft_time: float = 0.0  # of the drafted rows and of draft steps
    accepted: int = 0
    seconds: float = 0.0  # in the planner itself, and not in a model
    cold_seconds: float = 0.0  # that a pass with drafts lost to its new shape


class Auto(Drafter):
    default_length = 32  # only a cap, since the price ends a draft; it must stay under SHORT_BACKLOG

    def __init__(self, costs: PassCosts, models: Sequence[ModelDrafter]) -> None:
        self.reads = tuple(name for model in models for name in model.reads)
        self.reads_last = tuple(name for model in models for name in model.reads_last)
        self._costs = costs
        self._stats = {model: DrafterStats(model) for model in models}
        self._sources = TextSources()
        # By whether sampling is greedy, and by the model that joins the free sources.
        self._acceptance = {
            (greedy, model): AcceptanceModel(model is not None) for greedy in (False, True) for model in (None, *models)
        }
        self._plans: dict[Hashable, _Plan] = {}
        self._step_time = 0.0  # spent on draft steps in this round
        self._rounds = 0  # that had something to send
        self._account = _Account()
        self.payoff = Payoff()
        self._batch_payoff = Payoff()  # against cold passes: a lone sequence's shapes soon recur, but a batch's do not

    def draft(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        started = time.perf_counter()
        self._settle()
        if len(requests) > 1 and self._batch_payoff.sits_out():
            requests = [request._replace(limit=0) for request in requests]
        drafts = self._plan(requests)
        batch, account = requests[0], self._account
        account.rounds = sum(request.limit > 0 for request in requests)
        account.token_time = self._costs(batch.batch_sequences) / batch.batch_sequences
        account.draft_time = self._draft_time(batch, sum(map(len, drafts)))
        account.seconds += time.perf_counter() - started
        return drafts

    def observe(self, verification: Verification) -> None:
        started = time.perf_counter()
        self._sources.observe(verification)
        for model in self._stats:
            model.observe(verification)
        self._account.accepted += verification.accepted
        if verification.drafted:
            self._account.cold_seconds = self._costs.cold_seconds
        self._account.seconds += time.perf_counter() - started

    def release(self, key: Hashable) -> None:
        self._plans.pop(key, None)
        self._sources.release(key)
        for model in self._stats:
            model.release(key)

    def _settle(self) -> None:
        account, self._account = self._account, _Account()
        if account.rounds and self._costs.unit_seconds:
            saved = account.accepted - account.draft_time / account.token_time
            token_seconds = self._costs.unit_seconds * account.token_time
            self.payoff.record(account.rounds, saved, account.seconds / token_seconds)
            if account.rounds > 1:
                self._batch_payoff.record(account.rounds, saved, account.cold_seconds / token_seconds)

    def _plan(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        plans = [_Plan(request, request.tokens[:], trimmed=True) for request in requests]
        drafting = [plan for plan in plans if plan.request.limit]
        batch = requests[0]
        for plan in drafting:
            self._sources.follow(plan.request)
            self._learn(plan.request)
            self._plans[plan.request.key] = plan
        followers = self._assign_models(plans, batch.batch_sequences)
        self._step_time = 0.0
        for model in self._stats:
            self._size_blocks(model, [plan for plan in drafting if plan.model is model], batch)

        growing, drafted, accepted = drafting, 0, 0.0
        trusted = 2 * (max(self._costs.most_rows, batch.batch_rows) + 1)  # rows; beyond them the curve is a guess
        while growing and (batch.batch_rows + drafted < trusted or growing[0].too_short):
            rate = self._rate(batch, drafted, accepted)
            row_price = rate * self._row_cost(batch.batch_rows + drafted)
            grown = self._grow(growing, rate, row_price)
            drafted += len(grown)
            accepted += sum(plan.worth for plan in grown)
            promising = [plan for plan in grown if plan.worth > row_price or plan.too_short]
            growing = [plan for plan in promising if plan.depth < plan.request.limit]
        for model, stats in self._stats.items():
            self._catch_up(model, followers[model])
            if drafting and not self._step_time:
                stats.record_unused()
        lengths = self._choose_lengths(drafting, batch)
        return [plan.draft[: lengths[plan]] for plan in plans]

    def _draft_time(self, batch: DraftRequest, drafted: int) -> float:
        return self._costs(batch.batch_rows + drafted) - self._costs(batch.batch_rows) + self._step_time

    def _rate(self, batch: DraftRequest, drafted: int, accepted: float) -> float:
        """Tokens for each unit of time in this round. The time of reading prompts is left out."""
        round_time = self._costs(batch.batch_sequences) + self._draft_time(batch, drafted)
        return (batch.batch_sequences + accepted) / round_time

    def _row_cost(self, rows: int) -> float:
        """Of one more row, alone or with a few others if that is cheaper."""
        return min((self._costs(rows + more) - self._costs(rows)) / more for more in _ROW_GROUPS)

    def _learn(self, request: DraftRequest) -> None:
        """The text has gone on, which judges the last plan's tokens whether or not they were sent."""
        plan = self._plans.get(request.key)
        if plan is None:
            return
        start = len(plan.text) - len(plan.proposals)
        for proposal, truth in zip(plan.proposals, request.tokens[start:], strict=False):
            free_guesses = {source: each for source, each in proposal.guesses.items() if source not in MODEL_SOURCES}
            self._acceptance[request.sampler.is_greedy, None].learn(free_guesses, truth)
            if proposal.model:
                self._acceptance[request.sampler.is_greedy, proposal.model].learn(proposal.guesses, truth)
                gain = 0 if plan.too_short else (proposal.token == truth) - (proposal.free.token == truth)
                self._stats[proposal.model].record_outcome(proposal.free.chance, gain)
            if proposal.token != truth:
                break

    def _assign_models(self, plans: Sequence[_Plan], sequences: int) -> dict[ModelDrafter, list[_Plan]]:
        """Each plan gets the best model that has read its text. Gives the plans that each model should keep up with."""
        token_time = self._costs(sequences) / sequences
        savings = {  # the time that a round's first step should save each request
            model: stats.gain(0) * token_time - self._row_cost(sequences) - stats.token_cost / len(plans)
            for model, stats in self._stats.items()
        }
        followers: dict[ModelDrafter, list[_Plan]] = {model: [] for model in savings}
        for model in sorted(savings, key=savings.__getitem__):  # the best comes last, and stays
            for plan in plans:
                backlog = model.backlog(plan.request)
                if backlog <= SHORT_BACKLOG:
                    plan.model = model
                if plan.model is model or self._stats[model].repays(backlog, plan.request.room, savings[model]):
                    followers[model].append(plan)
        return followers

    def _size_blocks(self, model: ModelDrafter, plans: Sequence[_Plan], batch: DraftRequest) -> None:
        """A block's length is set before its pass: the best for a usual round, and one more for a sure one."""
        if model.block_size == 1 or not plans:
            return
        stats = self._stats[model]

        def rate(length: int) -> float:
            rows = length * len(plans)
            round_time = self._costs(batch.batch_sequences) + self._draft_time(batch, rows)
            tokens = batch.batch_sequences + len(plans) * stats.accepted(length)
            return tokens / (round_time + model.size * self._costs(rows))

        best = max(range(1, min(model.block_size, self.default_length) + 1), key=rate)
        for plan in plans:
            plan.block = max(best + 1, plan.request.n_min)

    def _grow(self, plans: Sequence[_Plan], rate: float, row_price: float) -> list[_Plan]:
        """Adds a token to each plan for which there is one, and gives those plans."""
        proposals = {plan: self._ask_free_sources(plan) for plan in plans}
        for model, stats in self._stats.items():
            served = {plan: proposals[plan] for plan in plans if plan.model is model}
            if paid_for := [plan for plan in served if model.has_block(plan)]:
                self._step(model, paid_for, proposals)
            unpaid = {plan: proposal for plan, proposal in served.items() if not model.has_block(plan)}
            if stepping := _worth_a_step(stats, unpaid, rate, row_price):
                self._step(model, stepping, proposals)
        grown = [plan for plan in plans if proposals[plan].token != NO_TOKEN]
        for plan in grown:
            plan.proposals.append(proposals[plan])
            plan.text.append(proposals[plan].token)
        return grown

    def _ask_free_sources(self, plan: _Plan) -> _Proposal:
        sampler = plan.request.sampler
        if forced := sampler.forced(plan.text):  # by a grammar, so it is certain
            return _Proposal(forced[0], plan.worth, {}, Guess(forced[0], 1.0))
        guesses = self._sources.guesses(plan.request.key, plan.text)
        best = self._best(plan, guesses, None)
        return _Proposal(best.token, plan.worth * best.chance, guesses, best)

    def _best(self, plan: _Plan, guesses: Guesses, model: ModelDrafter | None) -> Guess:
        sampler = plan.request.sampler
        ranked = self._acceptance[sampler.is_greedy, model].ranked(guesses)
        return next((guess for guess in ranked if sampler.permitted(plan.text, [guess.token])), Guess(NO_TOKEN, 0))

    def _step(self, model: ModelDrafter, plans: Sequence[_Plan], proposals: dict[_Plan, _Proposal]) -> None:
        """Gives the model its say in the proposals of these plans."""
        stats = self._stats[model]
        started, is_a_pass = time.perf_counter(), not model.has_block(plans[0])
        rows = model.next_logits(plans)
        for plan, logits in zip(plans, rows, strict=True):
            proposal = proposals[plan]
            token = plan.draw(logits)
            if logits is not None and token is not None:
                sureness = plan.request.sampler.sureness(logits, plan.text, token)
                guesses = {**proposal.guesses, "model": [(token, sureness)]}
                if plan.confidence is not None:
                    guesses["confidence"] = [(token, plan.confidence)]
                best = self._best(plan, guesses, model)
                proposals[plan] = _Proposal(best.token, plan.worth * best.chance, guesses, proposal.free, model)
            else:
                plan.model = None
                if logits is not None:  # the step was paid for, and brought nothing
                    stats.record_outcome(proposal.free.chance, 0)
        seconds = time.perf_counter() - started
        self._account.seconds -= seconds
        if is_a_pass and self._costs.unit_seconds and any(logits is not None for logits in rows):
            stats.record_step(seconds / self._costs.unit_seconds)
            self._step_time += stats.step_cost

    def _catch_up(self, model: ModelDrafter, plans: Sequence[_Plan]) -> None:
        backlog = sum(model.backlog(plan.request) for plan in plans)
        started = time.perf_counter()
        model.finish(plans)
        seconds = time.perf_counter() - started
        self._account.seconds -= seconds
        rows = backlog - sum(model.backlog(plan.request) for plan in plans)
        if rows > SHORT_BACKLOG and self._costs.unit_seconds:
            self._stats[model].record_prefill(seconds / self._costs.unit_seconds, rows)

    def _choose_lengths(self, plans: Sequence[_Plan], batch: DraftRequest) -> Counter[_Plan]:
        """How many tokens of each plan to send: the likeliest ones, as many as give the highest rate."""
        spans = []  # tokens that are sent together: their mean worth, their number and their plan
        for plan in plans:
            worths = [proposal.worth for proposal in plan.proposals]
            first = max(1, plan.request.n_min)  # fewer would be discarded
            if len(worths) >= first:
                spans.append((sum(worths[:first]) / first, first, plan))
                spans += [(worth, 1, plan) for worth in worths[first:]]
        spans.sort(key=lambda span: span[0], reverse=True)
        # Item n of each is for a pass with the first n spans.
        drafted = list(accumulate((length for _, length, _ in spans), initial=0))
        accepted = list(accumulate((worth * length for worth, length, _ in spans), initial=0.0))
        taken = max(range(len(spans) + 1), key=lambda n: self._rate(batch, drafted[n], accepted[n]))
        if spans:
            # Costs are learnt by comparing passes with and without a draft, so now and then it does the opposite.
            self._rounds += 1
            if self._rounds.bit_count() == 1 or self._rounds % _EXPLORATION_PERIOD == 0:  # most often at first
                taken = 0 if taken else 1
        return Counter(plan for _, length, plan in spans[:taken] for _ in range(length))


def _worth_a_step(stats: DrafterStats, proposals: dict[_Plan, _Proposal], rate: float, row_price: float) -> list[_Plan]:
    benefits = {}  # of the plans that would repay their own row of the step
    for plan, proposal in proposals.items():
        gain = plan.worth * stats.gain(proposal.free.chance) - max(0, row_price - proposal.worth)
        benefit = gain * stats.reach(plan.block)
        if plan.too_short and plan.depth and plan.proposals[0].model and proposal.free.chance < 1:
            benefit = math.inf  # the steps so far are lost unless the draft becomes long enough to be sent
        if benefit > rate * stats.row_cost:
            benefits[plan] = benefit
    return list(benefits) if sum(benefits.values()) > rate * stats.step_cost else []
