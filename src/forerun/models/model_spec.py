"""All that can be known of a model, and checked, before its weights are loaded."""

import functools
import os
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from forerun.backends.recorder import Recording
from forerun.checkpoint.checkpoint import Checkpoint
from forerun.checkpoint.gguf_names import DECISION_HEAD
from forerun.checkpoint.mtp import StoredHead
from forerun.checkpoint.quantize import needs_floats, quantized, with_gguf_types, with_native_types, with_quant
from forerun.checkpoint.tensor import Tensor
from forerun.checkpoint.types import FLOAT_TYPES, TensorType, WeightType
from forerun.errors import ArgumentError, ForerunWarning, ModelError
from forerun.models import clef_files
from forerun.models.auxiliary import Auxiliary, DraftHead
from forerun.models.clef import ClefHead
from forerun.models.decoder import Decoder
from forerun.models.draft_heads import HeadKind, head_kind
from forerun.models.families import build_network, family_of, find_family
from forerun.models.family import Family
from forerun.models.mtp import MtpHead
from forerun.models.opening import open_checkpoint
from forerun.models.sampling_defaults import sampling_defaults
from forerun.models.settings import Settings
from forerun.models.weights import Weights
from forerun.text.loading import load_tokenizer
from forerun.text.sandbox import public_name
from forerun.text.tokenizer import Tokenizer

TRAINED_HEAD_KEY = "forerun.head.version"

Kind = TypeVar("Kind", bound=Auxiliary)


def _mtp_head(checkpoint: Checkpoint, network: Decoder) -> tuple[MtpHead | None, str]:
    stored, finding = checkpoint.head, checkpoint.head.finding
    try:
        if stored.tensors:
            return MtpHead.of(network, stored), finding
    except ModelError as error:
        finding = str(error).removesuffix(".")
    if stored.tensors or stored.unusable:
        warnings.warn(f"The MTP head of {checkpoint.name} is left out: {finding}.", ForerunWarning, stacklevel=2)
    return None, finding


def _networks(checkpoint: Checkpoint) -> tuple[Decoder, ClefHead | None]:
    if not isinstance(config := checkpoint.config.get(clef_files.CONFIG_KEY), dict):
        return build_network(checkpoint), None
    own = {name: tensor for name, tensor in checkpoint.tensors.items() if name.startswith(DECISION_HEAD)}
    network = build_network(replace(checkpoint, tensors={n: t for n, t in checkpoint.tensors.items() if n not in own}))
    source = f"The joint head of {checkpoint.name}"
    head = ClefHead(network, Settings(config, source), weights := Weights(own, source))
    weights.refuse_leftovers()
    return network, head


class FoundHead(NamedTuple):
    """One whose file nobody named."""

    head: DraftHead
    path: Path
    alone: "ModelSpec | None"  # the model without it, unless its type was asked for


@dataclass(frozen=True)
class ModelSpec:
    checkpoint: Checkpoint
    network: Decoder
    tokenizer: Tokenizer
    auxiliaries: tuple[Auxiliary, ...]
    head_finding: str  # the prefix that its MTP head's tensors had, or why there is none
    found: FoundHead | None = None

    @classmethod
    def open(
        cls,
        model: str | os.PathLike[str],
        quant: str | None,
        *,
        lora: str | os.PathLike[str] | None = None,
        to_run: bool = True,
    ) -> Self:
        return cls.of(open_checkpoint(model, lora), quant, to_run=to_run)

    @classmethod
    def of(
        cls,
        checkpoint: Checkpoint,
        quant: str | None,
        *,
        to_run: bool = True,
        skip_head: str = "",
        chat_template: str | None = None,
    ) -> Self:
        """Tensors get types that have kernels or, unless `to_run`, that GGUF has. `skip_head` gives the reason."""
        if checkpoint.is_only_a_head or head_kind(checkpoint):
            raise ModelError(
                f"{checkpoint.name} holds only a draft head. Give it as spec_draft_model (--draft-model), "
                "when you run the model that it belongs to."
            )
        if skip_head:
            checkpoint = replace(checkpoint, head=StoredHead(skip_head))
        checkpoint = with_quant(checkpoint, quant, again=not to_run)
        checkpoint = with_native_types(checkpoint) if to_run else with_gguf_types(checkpoint)
        network, joint_head = _networks(checkpoint)
        tokenizer = load_tokenizer(checkpoint, network.config.vocab_size, chat_template)
        mtp_head, finding = _mtp_head(checkpoint, network)
        return cls(checkpoint, network, tokenizer, tuple(filter(None, (mtp_head, joint_head))), finding)

    def auxiliary(self, kind: type[Kind]) -> Kind | None:
        return next((each for each in self.auxiliaries if isinstance(each, kind)), None)

    def without(self, kind: type[Auxiliary]) -> Self:
        return replace(self, auxiliaries=tuple(each for each in self.auxiliaries if not isinstance(each, kind)))

    def with_auxiliary(self, auxiliary: Auxiliary) -> Self:
        """In place of any of its kind."""
        return replace(self, auxiliaries=(*self.without(type(auxiliary)).auxiliaries, auxiliary))

    def with_head_from(self, other: Checkpoint, quant: str | None) -> Self:
        try:
            ours = self.family.gguf.architecture
            if (theirs := find_family(other.config)) and theirs.gguf.architecture != ours:
                raise ModelError(f"it is of the architecture {theirs.gguf.architecture}, not {ours}.")
            if other.is_only_a_head:
                other = self.family.fix_up(replace(other, config=self.checkpoint.config))
            stored = self._as_drafter(replace(other, tensors={}), quant).head
            if not stored.tensors:
                raise ModelError(f"{stored.finding}.")
            return replace(self, head_finding=stored.finding).with_auxiliary(MtpHead.of(self.network, stored))
        except ModelError as error:
            raise ArgumentError(f"{other.name} is no MTP head for {self.checkpoint.name}: {error}") from None

    def with_draft_head(self, other: Checkpoint, kind: HeadKind, quant: str | None) -> Self:
        if self.auxiliary(ClefHead):
            raise ArgumentError(f"{self.checkpoint.name} is a Clef model, which takes no {kind.title}. Leave it out.")
        try:
            stored, ids = kind.read(other)
            weights = Weights(self._as_drafter(stored, quant).tensors, "it")
            head = kind.build(self.network, Settings(stored.config, "it"), weights, ids)
            weights.refuse_leftovers()
        except ModelError as error:
            raise ArgumentError(f"{other.name} is no {kind.title} for {self.checkpoint.name}: {error}") from None
        return self.with_auxiliary(head)

    def _as_drafter(self, head: Checkpoint, quant: str | None) -> Checkpoint:
        """A head in floats gets about as many bits as this model has, or a step would cost too much of a pass."""
        if TRAINED_HEAD_KEY in (head.gguf_metadata or {}):  # it is quantised already, as far as it can bear
            return with_native_types(head)
        if quant is None and (commonest := self.matrix_types[0]) not in FLOAT_TYPES:
            quant = "q8_0" if commonest in (WeightType.Q8_0, WeightType.Q6_K) else "q4_0"
        return with_native_types(quantized(head, quant))

    @property
    def family(self) -> Family:
        return family_of(self.checkpoint.config, self.checkpoint.name)

    @functools.cached_property
    def backbone(self) -> Recording:
        """Its pass, with all that the auxiliary networks tap."""
        activations = self.network.forward()
        outputs = {
            "logits": activations.logits,
            "hidden": activations.hidden,
            "hidden_pre_norm": activations.stream[-1],
        }
        taps = [auxiliary.taps(activations) for auxiliary in self.auxiliaries]
        for each in taps:
            outputs |= each.outputs
        return Recording(outputs, [rows for each in taps for rows in each.stored])

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.network.tensors, *(tensor for auxiliary in self.auxiliaries for tensor in auxiliary.tensors)]

    @property
    def held_tensors(self) -> list[Tensor]:
        """Those that take memory."""
        networks = [self.backbone, *(guest for auxiliary in self.auxiliaries for guest in auxiliary.guests)]
        in_files = {tensor for network in networks for tensor in network.left_in_files}
        return [tensor for tensor in self.tensors if tensor not in in_files]

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.held_tensors)

    @property
    def matrix_types(self) -> list[TensorType]:
        """The commonest first."""
        counts = Counter(tensor.type for tensor in self.network.tensors if not needs_floats(tensor))
        return [tensor_type for tensor_type, _ in counts.most_common()]

    @property
    def state_bytes(self) -> int:
        """Of recurrent state, for each sequence."""
        return self.backbone.state_bytes

    @property
    def lookahead(self) -> int:
        return max((auxiliary.lookahead for auxiliary in self.auxiliaries), default=0)

    @property
    def reach(self) -> int:
        """How far back any of its attention was trained to see."""
        trained = self.network.config.max_position_embeddings
        return min(trained, max((layer.window or trained for layer in self.backbone.kv_layers), default=trained))

    @property
    def sliding_windows(self) -> set[int]:
        """Those of the cache groups that a KV budget leaves alone: all but the one that sees furthest."""
        windows = {layer.window for layer in self.backbone.kv_layers}
        return windows - {0 if 0 in windows else max(windows, default=0)}

    def sampling_defaults(self) -> dict[str, Any]:
        """Checked options from Ollama, the model's files and its maker's advice. With none, the model is greedy."""
        return sampling_defaults(self.checkpoint, self.tokenizer, self.network.config.vocab_size)

    @property
    def system_prompt(self) -> str | None:
        """For chats that have none of their own: that of its set-up, or of an Ollama model's Modelfile."""
        setup = self.checkpoint.setup
        return setup.system if setup and setup.system is not None else self.checkpoint.modelfile.system

    @property
    def why_no_text(self) -> str | None:
        """None if it can generate."""
        if (pipeline := self.checkpoint.pipeline) is None or pipeline.generates:
            return None
        kind, method, route = (
            ("a reranking", "rerank", "/v1/rerank") if pipeline.ranks else ("an embedding", "embed", "/v1/embeddings")
        )
        name = public_name(self.checkpoint.name)
        return f"{name} is {kind} model, and writes no text. Call LLM.{method}(), or serve it and use {route}."
