"""A model in memory: its backbone, and the layers of its draft heads."""

import threading

from forerun.backends.ops import Backend
from forerun.errors import NotEnoughMemoryError
from forerun.models.eagle3 import Tapped
from forerun.runner.blueprint import Blueprint
from forerun.runner.memory import MemoryPlan
from forerun.runner.runner import Runner
from forerun.system import format_bytes


class LoadedModel:
    def __init__(self, blueprint: Blueprint, backend: Backend, kv_type: str, plan: MemoryPlan) -> None:
        self.config, self.ctx_size, self.head_finding = blueprint.network.config, plan.ctx_size, blueprint.head_finding
        self.lock = threading.RLock()  # over the pools, for a whole step
        try:
            states, eagle3 = plan.states if blueprint.state_bytes else 0, blueprint.eagle3
            self.backbone = Runner(
                Tapped(eagle3) if eagle3 else blueprint.network, backend, kv_type, plan.pages, states
            )
            self.eagle3 = Runner(eagle3, backend, kv_type, plan.pages) if eagle3 else None
            self.head = [Runner(layer, backend, kv_type, plan.pages) for layer in blueprint.head]
        except MemoryError:
            raise NotEnoughMemoryError(
                f"The system refused memory for {blueprint.checkpoint.name}, whose weights take "
                f"{format_bytes(blueprint.weight_bytes)}. Set ctx_size (-c) lower, or use fewer bits (--quant q4_0)."
            ) from None

    def reclaim(self) -> None:
        """Frees the caches whose handles were dropped. Needs the lock."""
        for runner in (self.backbone, *self.head):
            runner.pool.reclaim()
