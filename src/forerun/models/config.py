"""The settings of a decoder. A feature that we lack is refused by name."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from forerun.checkpoint.experts import MAX_EXPERTS
from forerun.checkpoint.tensor import Floats
from forerun.errors import ModelError

# Settings that change the arithmetic, with the values at which they do not.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "use_sliding_window": (False,),
    "is_causal": (True,),
    "rope_interleaved": (False,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "clip_qkv": (),
    "dual_chunk_attention_config": (),
    "use_mrope": (False,),
    "mrope_section": (),
}
_MAX_SIZE = 1 << 24  # of any one dimension


class Settings:
    """Typed look-ups in a config, whose failures name the key and the model."""

    def __init__(self, values: Mapping[str, Any], source: str) -> None:
        self._values, self._source = values, source

    def get(self, key: str, default: Any = None) -> Any:
        value = self._values.get(key)
        return default if value is None else value

    def invalid(self, key: str, needed: str) -> ModelError:
        return ModelError(f"{self._source} has a bad config: {key} must be {needed}, not {self.get(key)!r:.60}.")

    def unsupported(self, feature: str) -> ModelError:
        return ModelError(f"{self._source} needs {feature:.200}, which Forerun does not support.")

    def refuse_unless(self, key: str, *neutral: object) -> None:
        if (value := self.get(key)) is not None and value not in neutral:
            raise self.unsupported(f"{key} = {value!r}")

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= _MAX_SIZE:
            raise self.invalid(key, f"a whole number from {least} to {_MAX_SIZE}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 1e30:
            raise self.invalid(key, "a positive number")
        return float(value)

    def with_rope_of(self, key: str) -> "Settings":
        if not isinstance(nested := self.get(key, {}), dict):
            raise self.invalid(key, "an object")
        renamed = {"rope_type": nested["type"]} if "type" in nested else {}
        return Settings({**self._values, **renamed, **nested}, self._source)


@dataclass(frozen=True)
class Rope:
    theta: float
    linear_factor: float = 1
    llama3: tuple[float, float, float, int] | None = None  # factor, low, high, original context

    @classmethod
    def parse(cls, settings: Settings) -> Self:
        theta = settings.positive("rope_theta", 10000)
        match settings.get("rope_type", "default"):
            case "default":
                return cls(theta)
            case "linear":
                return cls(theta, linear_factor=settings.positive("factor"))
            case "llama3":
                factor, low, high = map(settings.positive, ("factor", "low_freq_factor", "high_freq_factor"))
                return cls(theta, llama3=(factor, low, high, settings.size("original_max_position_embeddings")))
            case other:
                raise settings.unsupported(f"RoPE scaling of type {other!r}")

    def frequencies(self, head_dim: int) -> Floats:
        """Before any scaling. Rounded step by step to float32, as transformers does."""
        exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
        return np.reciprocal((self.theta ** exponents.astype(np.float64)).astype(np.float32))

    def llama3_divisors(self, head_dim: int) -> Floats | None:
        """1 for short wavelengths, `factor` for long ones, and a blend between."""
        if self.llama3 is None:
            return None
        factor, low, high, context = self.llama3
        turns = context * self.frequencies(head_dim).astype(np.float64) / (2 * math.pi)
        blend = np.interp(turns, (low, high), (0, 1))
        return (1 / ((1 - blend) / factor + blend)).astype(np.float32)


@dataclass(frozen=True)
class ExpertConfig:
    num_local_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    norm_topk_prob: bool
    sigmoid: bool = False
    routed_scaling_factor: float = 1.0
    n_group: int = 1
    topk_group: int = 1
    n_shared_experts: int = 0
    first_k_dense_replace: int = 0

    @classmethod
    def parse(cls, settings: Settings, count_key: str, **of_family: Any) -> Self:
        count = settings.size(count_key, settings.get("num_local_experts"))
        config = cls(count, settings.size("num_experts_per_tok"), settings.size("moe_intermediate_size"), **of_family)
        if count > MAX_EXPERTS:
            raise settings.unsupported(f"{count} experts in a layer")
        if count % config.n_group:
            raise settings.invalid("n_group", f"a divisor of the {count} experts")
        if config.topk_group > config.n_group:
            raise settings.invalid("topk_group", "at most n_group")
        if config.num_experts_per_tok > (reachable := count // config.n_group * config.topk_group):
            raise settings.invalid("num_experts_per_tok", f"at most {reachable}")
        return config


@dataclass(frozen=True)
class DecoderConfig:
    """Fields have the names of config.json."""

    model_type: str
    vocab_size: int
    max_position_embeddings: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    rope: Rope
    rotary_dim: int  # how much of each head is rotated
    experts: ExpertConfig | None

    @classmethod
    def parse(
        cls,
        settings: Settings,
        *,
        default_head_dim: int | None = None,
        default_rms_eps: float = 1e-6,
        default_rotary_share: float = 1,
        experts: ExpertConfig | None = None,
    ) -> Self:
        # transformers 5 nests the RoPE settings in rope_parameters, and earlier versions in rope_scaling.
        settings = settings.with_rope_of("rope_parameters").with_rope_of("rope_scaling")
        _refuse_missing_features(settings)
        if default_rotary_share == 1:
            settings.refuse_unless("partial_rotary_factor", 1)
        for key in () if experts else ("num_experts", "num_local_experts"):
            settings.refuse_unless(key, 0)
        width, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
        head_dim = settings.size("head_dim", default_head_dim or width // heads)
        config = cls(
            model_type=settings.get("model_type"),
            vocab_size=settings.size("vocab_size"),
            max_position_embeddings=settings.size("max_position_embeddings", 2048),
            hidden_size=width,
            intermediate_size=settings.size("intermediate_size"),
            num_hidden_layers=settings.size("num_hidden_layers"),
            num_attention_heads=heads,
            num_key_value_heads=settings.size("num_key_value_heads", heads),
            head_dim=head_dim,
            rms_norm_eps=settings.positive("rms_norm_eps", default_rms_eps),
            tie_word_embeddings=bool(settings.get("tie_word_embeddings")),
            rope=Rope.parse(settings),
            rotary_dim=int(head_dim * settings.positive("partial_rotary_factor", default_rotary_share) + 1e-6),
            experts=experts,
        )
        if heads % config.num_key_value_heads:
            raise settings.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
        if config.head_dim % 2:
            raise settings.invalid("head_dim", "even")
        if config.rotary_dim % 2 or not 0 < config.rotary_dim <= head_dim:
            raise settings.invalid("partial_rotary_factor", "an even number of a head's columns, as a share")
        return config


def _refuse_missing_features(settings: Settings) -> None:
    for key, neutral in _NEUTRAL.items():
        settings.refuse_unless(key, *neutral)
    # Qwen configs name a window that use_sliding_window then switches off.
    if settings.get("sliding_window") and settings.get("model_type") == "llama":
        raise settings.unsupported(f"sliding_window = {settings.get('sliding_window')!r}")
    if not isinstance(layer_types := settings.get("layer_types", []), list):
        raise settings.invalid("layer_types", "a list")
    for kind in layer_types:
        if kind != "full_attention":
            raise settings.unsupported(f"layer_types with {kind!r}")
    if keys := settings.get("unsupported_gguf_keys"):
        raise settings.unsupported(", ".join(keys))
