"""The one form in which every kind of model file ends."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from forerun.checkpoint.mtp import StoredHead
from forerun.checkpoint.ollama import Modelfile
from forerun.checkpoint.pipeline import Pipeline
from forerun.checkpoint.setups import Setup
from forerun.checkpoint.tensor import Tensor


@dataclass(frozen=True)
class Checkpoint:
    """Hardly more than headers has been read. Names are Hugging Face's throughout."""

    name: str  # as the user gave it
    path: Path
    config: dict[str, Any]
    generation_config: dict[str, Any]
    tensors: dict[str, Tensor]
    head: StoredHead
    gguf_metadata: dict[str, Any] | None = None
    modelfile: Modelfile = field(default_factory=Modelfile)  # empty unless Ollama holds the model
    stored_names: frozenset[str] = frozenset()  # of a folder's tensors, which show who converted it
    pipeline: Pipeline | None = None  # of an embedding or reranking model
    setup: Setup | None = None  # if it was opened by the name of one

    @property
    def is_only_a_head(self) -> bool:
        has_layers = any(name.startswith("model.layers.") for name in self.tensors)
        return not has_layers and (bool(self.head.tensors) or self.head.unusable)

    @property
    def generates(self) -> bool:
        return self.pipeline is None or self.pipeline.generates

    def renamed(self, spellings: Mapping[str, str]) -> Self:
        """Replaces these parts of the tensors' names, one after another."""

        def rename(tensor: Tensor) -> Tensor:
            name = tensor.name
            for own, usual in spellings.items():
                name = name.replace(own, usual)
            return tensor.renamed(name)

        return self.with_tensors(lambda tensors: {each.name: each for each in map(rename, tensors.values())})

    def with_tensors(self, change: Callable[[dict[str, Tensor]], dict[str, Tensor]]) -> Self:
        """Changes the backbone's, and the head's."""
        return replace(self, tensors=change(self.tensors), head=replace(self.head, tensors=change(self.head.tensors)))
