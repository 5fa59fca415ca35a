"""A model in memory: its backbone, and its auxiliary networks."""

import functools

from forerun.backends.ops import Backend
from forerun.backends.recorder import Recording
from forerun.backends.state import kv_groups
from forerun.cache.boundaries import Boundaries
from forerun.cache.budget import Budget
from forerun.cache.folder import Folder
from forerun.cache.prompts import CacheSetup
from forerun.errors import NotEnoughMemoryError
from forerun.models.auxiliary import Auxiliary
from forerun.models.model_spec import ModelSpec
from forerun.models.mtp import MtpHead
from forerun.runner.evictor import Evictor
from forerun.runner.fingerprint import fingerprint
from forerun.runner.kv_budget import KvBudget
from forerun.runner.kv_sizes import page_bytes
from forerun.runner.memory import MemoryPlan
from forerun.runner.runner import GuestRunner, PoolPlan, Runner
from forerun.system import format_bytes
from forerun.text.tokenizer import Tokenizer


def _turn_markers(tokenizer: Tokenizer) -> set[int]:
    """The tokens that open and close turns and their parts. Some vocabularies do not call them special."""
    template = tokenizer.chat_template or ""
    markers = set(tokenizer.end_ids)
    for token, added in tokenizer.added.items():
        if added.special or (added.content.startswith(("<", "[")) and added.content in template):
            markers.add(token)
    return markers


class LoadedModel:
    def __init__(
        self,
        spec: ModelSpec,
        backend: Backend,
        kv_type: str,
        plan: MemoryPlan,
        budget: Budget,
        folder: Folder | None,
    ) -> None:
        self.spec = spec
        self.config = spec.network.config
        self.ctx_size = plan.ctx_size
        self.head_finding = spec.head_finding
        self.kv_budget: KvBudget | None = None
        self.lookahead = spec.lookahead

        identity = fingerprint(spec, backend, kv_type) if folder else b""
        tokenizer = spec.tokenizer
        boundaries = Boundaries(_turn_markers(tokenizer), functools.cache(tokenizer.token_bytes), self.lookahead)

        def load(role: str, network: Recording, *, slides: bool = False) -> Runner:
            groups = []
            for group in kv_groups(network.kv_layers):
                window = group.window if slides else 0
                groups.append(PoolPlan(plan.window_pages.get(window, plan.pages), page_bytes(group, kv_type), window))
            if not (groups or network.state_bytes):
                return Runner(network, backend, kv_type, (), 0, CacheSetup(Budget(0), boundaries))
            setup = CacheSetup(budget, boundaries, folder, identity + role.encode())
            return Runner(network, backend, kv_type, groups, plan.states if network.state_bytes else 0, setup)

        try:
            # A head has a layer or two, and reads thousands of rows in one pass, so it keeps them all.
            self.backbone = load("backbone", spec.backbone, slides=True)
            self._auxiliaries = {
                type(each): [load(f"{each.name} {index}", network) for index, network in enumerate(each.networks)]
                for each in spec.auxiliaries
            }
            self.guests = {
                type(each): [GuestRunner(network, backend, self.backbone) for network in each.guests]
                for each in spec.auxiliaries
            }
        except NotEnoughMemoryError:
            raise
        except MemoryError:
            raise NotEnoughMemoryError(
                f"The system refused memory for {spec.checkpoint.name}, whose weights take "
                f"{format_bytes(spec.weight_bytes)}. Set ctx_size (-c) lower, or use fewer bits (--quant q4_0)."
            ) from None

    def runners_of(self, kind: type[Auxiliary]) -> list[Runner]:
        """One for each network of that auxiliary; none if the model lacks it."""
        return self._auxiliaries.get(kind, [])

    @property
    def head(self) -> list[Runner]:
        """The layers of its MTP head."""
        return self.runners_of(MtpHead)

    def limit(self, budget: KvBudget) -> None:
        self.kv_budget = budget
        self.backbone.caches.policy = Evictor(budget, self.spec, self.backbone.program)

    def reclaim(self) -> None:
        """Frees the caches whose handles were dropped."""
        for runner in (self.backbone, *self.head):
            runner.caches.reclaim()
