"""What loading gives: the parts that every front end works with."""

from collections.abc import Sequence
from dataclasses import dataclass

from forerun.cache.budget import Budget
from forerun.decisions.decider import Decider
from forerun.engine.builder import RequestBuilder
from forerun.engine.engine import Engine
from forerun.engine.generation import Generation
from forerun.engine.results import Completion
from forerun.retrieval.retriever import Retriever
from forerun.runner.kv_budget import KvBudget
from forerun.runner.memory import MemoryPlan
from forerun.speculation.choice import Drafters
from forerun.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Runtime:
    """One model, ready to run. `builder`, `decider` and `retriever` make requests, and `engine` runs them."""

    name: str
    ctx_size: int
    vocab_size: int
    tokenizer: Tokenizer
    engine: Engine
    builder: RequestBuilder
    decider: Decider
    retriever: Retriever
    drafters: Drafters
    plan: MemoryPlan
    kv_budget: KvBudget | None
    cache_budget: Budget

    def complete(self, requests: Sequence[Generation]) -> list[Completion]:
        self.engine.run(requests)
        return [request.completion() for request in requests]

    def close(self) -> None:
        """Saves what the drafters keep on disk. Memory is freed once nothing refers to the engine."""
        self.engine.call(self.drafters.close)
