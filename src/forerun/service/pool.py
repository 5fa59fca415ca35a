"""Loads models as requests ask for them, and lets the idle ones go when memory is short or their time is up."""

import asyncio
import contextlib
import logging
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

import anyio
import anyio.to_thread

from forerun.decisions.calibration import Calibration
from forerun.loading.loader import load, planned_bytes
from forerun.loading.machine import Machine
from forerun.loading.specs import open_models
from forerun.models.model_spec import ModelSpec
from forerun.options.params import LoadParams, PoolParams
from forerun.service.catalog import Catalog, Entry
from forerun.service.errors import ApiError
from forerun.service.presets import Presets
from forerun.service.queue import RequestQueue
from forerun.service.resident import Resident, free, opening_for_a_client
from forerun.service.served import ServedModel

_KEEP_ALIVE_SECONDS = 1800  # longer than Ollama's: a prompt cache that took minutes to fill leaves with its model
_LONGEST_WAIT_SECONDS = 600  # for a busy model to finish
_log = logging.getLogger("forerun")


@dataclass(frozen=True)
class PoolSettings:
    """What a command says of all its models."""

    presets: Presets = field(default_factory=Presets)
    calibration: Calibration = field(default_factory=lambda: Calibration({}))
    max_queue: int = 256  # for each model: sequences that may run or wait
    limits: PoolParams = field(default_factory=PoolParams)
    machine: LoadParams = field(default_factory=LoadParams)  # its device and threads


@dataclass(eq=False)
class Slot:
    resident: Resident | None = None
    users: set[object] = field(default_factory=set)  # a ticket for each request that has it
    waiting: set[object] = field(default_factory=set)  # and for each that wants it
    arrival: asyncio.Task[ApiError | None] | None = None
    is_leaving: bool = False  # if so, new requests wait, or a stream of them would keep others out for ever
    last_used: float = field(default_factory=time.time)
    keep_alive: float = math.inf
    asked_keep_alive: float | None = None  # by the last request that named one; as in Ollama, others leave it be
    expiry: asyncio.TimerHandle | None = None


class ModelPool:
    """One event loop uses it at a time. An only model is loaded at once, and plans for the whole machine."""

    def __init__(self, catalog: Catalog, settings: PoolSettings) -> None:
        self.catalog = catalog
        self.presets = settings.presets
        self._settings = settings
        limit, keep_alive = settings.limits.max_memory, settings.limits.keep_alive
        is_alone = catalog.only is not None
        self.machine = None if is_alone and not limit else Machine(settings.machine, limit.count if limit else None)
        self._keep_alive: float = (math.inf if is_alone else _KEEP_ALIVE_SECONDS) if keep_alive is None else keep_alive
        self._slots: defaultdict[str, Slot] = defaultdict(Slot)
        self.ctx_sizes: dict[str, int] = {}  # of the models that have been loaded
        self._one_load = asyncio.Lock()  # it is given in the order of asking
        self._own_thread = anyio.CapacityLimiter(1)
        self._news = asyncio.Event()  # for the load that waits for room
        self._freeing: set[asyncio.Task[None]] = set()
        self._refusal: ApiError | None = None
        if only := catalog.only:
            self._slots[only.name].resident = self._load(only, ())

    @property
    def loaded(self) -> dict[str, Slot]:
        return {name: slot for name, slot in self._slots.copy().items() if slot.resident}

    @property
    def residents(self) -> list[Resident]:
        return [resident for slot in self.loaded.values() if (resident := slot.resident)]

    def resident(self, name: str) -> Resident | None:
        return slot.resident if (slot := self._slots.get(name)) else None

    @contextlib.asynccontextmanager
    async def using(self, entry: Entry, keep_alive: float | None = None) -> AsyncIterator[Resident]:
        """The model stays for as long as the block lasts."""
        slot, ticket = self._slots[entry.name], object()
        try:
            if slot.resident and not slot.is_leaving:
                slot.users.add(ticket)
            else:
                await self._wait_for(entry, slot, ticket)
            if keep_alive is not None:
                slot.asked_keep_alive = keep_alive
            slot.keep_alive = self._keep_alive if slot.asked_keep_alive is None else slot.asked_keep_alive
            assert slot.resident
            yield slot.resident
        finally:
            slot.waiting.discard(ticket)
            slot.users.discard(ticket)
            self._rest(entry.name, slot)
            if slot.arrival and not slot.waiting:
                self._news.set()

    def dismiss(self, entry: Entry) -> None:
        """It leaves as soon as it is idle."""
        slot = self._slots[entry.name]
        slot.keep_alive = 0
        slot.asked_keep_alive = None
        self._rest(entry.name, slot)

    def turn_away(self, refusal: ApiError) -> None:
        """Ends every call with this error at once, and later ones too."""
        self._refusal = refusal
        self._news.set()
        for resident in self.residents:
            resident.queue.turn_away(refusal)

    def close(self) -> None:
        for resident in self.residents:
            resident.close()

    async def _wait_for(self, entry: Entry, slot: Slot, ticket: object) -> None:
        if len(slot.waiting) >= self._settings.max_queue:
            raise ApiError(
                429, f"Too many requests wait for {entry.name}. Try again, or raise --max-queue.", "queue_full"
            )
        slot.waiting.add(ticket)
        slot.arrival = slot.arrival or asyncio.create_task(self._bring_in(entry, slot))
        if error := await asyncio.shield(slot.arrival):
            raise ApiError(error.status, str(error), error.code)  # each request needs a traceback of its own

    async def _bring_in(self, entry: Entry, slot: Slot) -> ApiError | None:
        """All who wait for it become its users at once, so it cannot leave before each has had it."""
        deadline = asyncio.get_running_loop().time() + _LONGEST_WAIT_SECONDS  # its time in the line counts too
        try:
            async with self._one_load:
                if slot.resident is None:
                    entry, specs, nbytes = await anyio.to_thread.run_sync(self._plan, entry, limiter=self._own_thread)
                    await self._make_room(slot, nbytes, deadline)
                    slot.resident = await anyio.to_thread.run_sync(
                        self._load_for_a_client, entry, specs, limiter=self._own_thread
                    )
                    slot.keep_alive = self._keep_alive
                if self._refusal:
                    raise self._refusal
                slot.users |= slot.waiting
                slot.waiting.clear()
                self._rest(entry.name, slot)  # they may all have given up
        except ApiError as error:
            return error.with_traceback(None)
        finally:
            slot.arrival = None
        return None

    def _plan(self, entry: Entry) -> tuple[Entry, Sequence[ModelSpec], int]:
        with opening_for_a_client(entry):
            entry = self.catalog.current(entry)
            specs = open_models(entry.model, entry.params)
            return entry, specs, planned_bytes(specs, entry.params, self.machine) if self.machine else 0

    def _load_for_a_client(self, entry: Entry, specs: Sequence[ModelSpec]) -> Resident:
        with opening_for_a_client(entry):
            _log.info("loading %s", entry.name)
            return self._load(entry, specs)

    def _load(self, entry: Entry, specs: Sequence[ModelSpec]) -> Resident:
        runtime = load(entry.model, entry.params, specs, machine=self.machine)
        self.ctx_sizes[entry.name] = runtime.ctx_size
        model = ServedModel(runtime, self.presets, self._settings.calibration)
        return Resident(entry, model, RequestQueue(runtime.engine, self._settings.max_queue))

    async def _make_room(self, wanted: Slot, nbytes: int, deadline: float) -> None:
        try:
            while not await self._has_room_after_one_move(wanted, nbytes, deadline):
                pass
        except TimeoutError:
            raise ApiError(503, "The memory is held by models that are still busy. Try again.") from None
        finally:
            for slot in self._slots.values():
                slot.is_leaving = False

    async def _has_room_after_one_move(self, wanted: Slot, nbytes: int, deadline: float) -> bool:
        while self._freeing:
            await asyncio.wait(self._freeing)
        if self._refusal:
            raise self._refusal
        if not wanted.waiting:  # so no model need leave, or keep its requests waiting
            raise ApiError(503, "No request waits for this model any more.")
        if not self.machine:
            return True
        by_age = sorted(self.loaded.items(), key=lambda item: item[1].last_used)
        idle = [(name, slot) for name, slot in by_age if not slot.users]
        is_short = sum(resident.nbytes for resident in self.residents) + nbytes > self.machine.memory
        if idle and (is_short or self.machine.lacks(nbytes)):
            self._unload(*idle[0], "to make room")
            return False
        if not (is_short and by_age):
            return True
        if not any(slot.is_leaving for _, slot in by_age):
            by_age[0][1].is_leaving = True
        self._news.clear()
        async with asyncio.timeout_at(deadline):
            await self._news.wait()
        return False

    def _rest(self, name: str, slot: Slot) -> None:
        """Starts its clock, if it is idle."""
        slot.last_used = time.time()
        if slot.expiry:
            slot.expiry.cancel()
        if slot.users or not slot.resident:
            return
        self._news.set()
        if slot.keep_alive == 0:
            self._unload(name, slot, "as asked")
        elif slot.keep_alive < math.inf:
            slot.expiry = asyncio.get_running_loop().call_later(
                slot.keep_alive, self._unload, name, slot, "as it is idle"
            )

    def _unload(self, name: str, slot: Slot, why: str) -> None:
        if slot.users or not slot.resident:
            return
        _log.info("unloading %s, %s", name, why)
        task = asyncio.create_task(anyio.to_thread.run_sync(free, [slot.resident]))
        slot.resident = None
        slot.asked_keep_alive = None
        slot.is_leaving = False
        self._freeing.add(task)
        task.add_done_callback(self._freeing.discard)
