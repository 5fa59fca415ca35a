"""What clients are told of the models, with none of them loaded for it. Each dialect puts this in its own words."""

import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from forerun.checkpoint.setups import find_setup
from forerun.loading.library import Card, card_of
from forerun.loading.specs import open_models
from forerun.models.model_spec import ModelSpec
from forerun.replies.shape import Shaper
from forerun.runner.memory import SHARED_CONTEXT
from forerun.service.catalog import Entry
from forerun.service.pool import ModelPool, Slot
from forerun.service.resident import opening_for_a_client
from forerun.text.infill import infill_markers

_UNKNOWN = Card("chat", "", "gguf", "", 0, 0, 0, 0)  # of a model that cannot be opened; its requests say why
_MENTIONS_THINKING = re.compile("think|thought|reasoning", re.IGNORECASE)


@dataclass(frozen=True)
class Listed:
    name: str
    card: Card
    ctx_size: int


@dataclass(frozen=True)
class Details:
    """They need the tokenizer, which takes up to a second to read."""

    template: str
    system: str | None
    named_tokens: Mapping[str, str]
    sampling: Mapping[str, Any]
    thinks: bool
    infills: bool
    sizes: Mapping[str, int]  # by GGUF's keys
    metadata: Mapping[str, Any]  # of a GGUF file, with None for each list
    tensors: Sequence[tuple[str, str, tuple[int, ...]]]  # name, type, shape


def _thinks(spec: ModelSpec) -> bool:
    """Markers alone do not show it: a family's models share one vocabulary, whether they reason or not."""
    if not _MENTIONS_THINKING.search(spec.tokenizer.chat_template or ""):
        return False
    shaper = Shaper(spec.tokenizer, spec.network.config.vocab_size, spec.family.tool_format)
    return bool(shaper.layout(with_tools=False).frame.reasoning_open)


def _details_of(spec: ModelSpec) -> Details:
    tokenizer, config = spec.tokenizer, spec.network.config
    metadata = (spec.checkpoint.gguf_metadata or {}).items()
    return Details(
        template=tokenizer.chat_template or "",
        system=spec.system_prompt,
        named_tokens=tokenizer.named_tokens,
        sampling=spec.sampling_defaults(),
        thinks=_thinks(spec),
        infills=spec.checkpoint.generates and infill_markers(tokenizer) is not None,
        sizes={
            "block_count": config.num_hidden_layers,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "attention.head_count": config.num_attention_heads,
            "vocab_size": config.vocab_size,
        },
        metadata={key: value if isinstance(value, str | int | float) else None for key, value in metadata},
        tensors=[
            (tensor.name, tensor.type.name, tensor.shape)
            for tensor in ((spec.found and spec.found.alone) or spec).tensors
        ],
    )


class Listing:
    """Its methods may block."""

    def __init__(self, pool: ModelPool) -> None:
        self._pool = pool
        self._details: dict[str, tuple[object, Details]] = {}  # with what they were read from
        self._one_reading = threading.Lock()  # a client may ask about all models at once

    def all(self) -> list[Listed]:
        self._pool.catalog.refresh()
        return [self._listed(entry) for entry in self._pool.catalog.entries.values()]

    def one(self, name: object) -> Listed:
        return self._listed(self._pool.catalog.find(name))

    def loaded(self) -> list[tuple[Listed, Slot, int]]:
        """With the bytes that are planned for each."""
        slots = self._pool.loaded.values()
        return [(self._listed(each.entry), slot, each.nbytes) for slot in slots if (each := slot.resident)]

    def details(self, name: object) -> tuple[Listed, Details]:
        entry = self._pool.catalog.find(name)
        with self._one_reading, opening_for_a_client(entry):
            resident = self._pool.resident(entry.name)
            loaded = resident.model.runtime.engine.model.spec if resident else None
            entry = resident.entry if resident else self._pool.catalog.current(entry)
            listed = self._listed(entry)
            origin = (entry, listed.card, loaded.checkpoint.setup if loaded else find_setup(entry.model))
            if entry.name not in self._details or self._details[entry.name][0] != origin:
                self._details[entry.name] = origin, _details_of(loaded or open_models(entry.model, entry.params)[0])
            return listed, self._details[entry.name][1]

    def _listed(self, entry: Entry) -> Listed:
        card = card_of(entry.model) or _UNKNOWN
        if known := self._pool.ctx_sizes.get(entry.name):
            return Listed(entry.name, card, known)
        ctx_size = entry.params.ctx_size or min(card.context, SHARED_CONTEXT)
        return Listed(entry.name, card, ctx_size if card.kind == "chat" else min(ctx_size, card.context))
