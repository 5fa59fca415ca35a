"""Rotary position embeddings, and the ways of stretching them to longer contexts."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from forerun.backends.graph import Rows, rope
from forerun.checkpoint.gguf_names import ROPE_TABLES
from forerun.checkpoint.types import Floats
from forerun.models.settings import Settings

UNROTATED = float(np.float32(1e30))  # the divisor by which GGUF says that a pair does not turn


@dataclass(frozen=True)
class Yarn:
    """Peng et al., arXiv:2309.00071. Fields have the names of config.json."""

    factor: float
    original_max_position_embeddings: int
    beta_fast: float
    beta_slow: float
    truncate: bool
    attention_factor: float  # of the cosines and sines
    mscale_all_dim: float  # latent attention corrects its softmax by this instead; 0 for none

    @classmethod
    def parse(cls, settings: Settings) -> Self:
        context = settings.size("max_position_embeddings", 2048)
        original = settings.size("original_max_position_embeddings", context)
        factor = settings.positive("factor", context / original)
        mscale, all_dim = (settings.positive(key) if settings.get(key) else 0 for key in ("mscale", "mscale_all_dim"))
        both = mscale and all_dim
        usual = cls.correction(factor, mscale) / cls.correction(factor, all_dim) if both else cls.correction(factor)
        betas = settings.positive("beta_fast", 32), settings.positive("beta_slow", 1)
        truncate = bool(settings.get("truncate", True))
        return cls(factor, original, *betas, truncate, settings.positive("attention_factor", usual), all_dim)

    @staticmethod
    def correction(factor: float, weight: float = 1) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    def multipliers(self, theta: float, dim: int) -> Floats:
        """1 for pairs that turned more than beta_fast times in training, 1 / factor below beta_slow, and a blend."""
        turns = np.array([self.beta_fast, self.beta_slow])
        low, high = dim * np.log(self.original_max_position_embeddings / (2 * math.pi * turns)) / (2 * math.log(theta))
        low, high = (math.floor(low), math.ceil(high)) if self.truncate else (low, high)
        low, high = max(low, 0), min(high, dim - 1)
        ramp = np.clip((np.arange(dim // 2, dtype=np.float64) - low) / (high - low or 0.001), 0, 1)
        return np.asarray(1 - ramp + ramp / self.factor, np.float32)


@dataclass(frozen=True)
class Rope:
    dim: int  # how many of a head's first columns it rotates
    theta: float
    linear_factor: float = 1
    yarn: Yarn | None = None
    divisors: tuple[float, ...] | None = None  # of each frequency
    magnitude: float = 1  # of the cosines and sines, beside YaRN's

    @classmethod
    def plain(cls, settings: Settings, dim: int) -> Self:
        if dim % 2 or dim < 2:
            raise settings.invalid("head_dim", "even")
        return cls(dim, settings.positive("rope_theta", 10000))

    @classmethod
    def parse(cls, settings: Settings, dim: int) -> Self:
        plain = cls.plain(settings, dim)
        if settings.get("rope_divisors") is not None:  # GGUF has these in place of the settings that they follow from
            plain = replace(plain, divisors=listed_divisors(settings, "rope_divisors", dim))
        match settings.get("rope_type", "default"):
            case "default":
                return plain
            case "linear":
                return replace(plain, linear_factor=settings.positive("factor"))
            case "llama3":
                return replace(plain, divisors=_llama3_divisors(settings, plain.unscaled_frequencies))
            case "yarn" if plain.theta > 1:
                return replace(plain, yarn=Yarn.parse(settings))
            case other:
                raise settings.unsupported(f"RoPE scaling of type {other!r}")

    @classmethod
    def proportional(cls, settings: Settings, dim: int) -> Self:
        """Only the quickest pairs turn, at the frequencies that they have in the whole head."""
        pairs = min(dim // 2, int(settings.positive("partial_rotary_factor", 1) * dim // 2))
        divisors = (settings.positive("factor", 1),) * pairs + (UNROTATED,) * (dim // 2 - pairs)
        return replace(cls.plain(settings, dim), divisors=divisors)

    @property
    def unscaled_frequencies(self) -> Floats:
        """Rounded step by step to float32, as transformers does."""
        exponents = np.arange(0, self.dim, 2, dtype=np.float32) / np.float32(self.dim)
        return np.reciprocal((self.theta ** exponents.astype(np.float64)).astype(np.float32))

    @functools.cached_property
    def frequencies(self) -> Floats:
        frequencies = self.unscaled_frequencies / np.float32(self.linear_factor)
        if self.yarn:
            frequencies *= self.yarn.multipliers(self.theta, self.dim)
        if self.divisors:
            divisors = np.array(self.divisors, np.float32)
            frequencies = np.where(divisors < UNROTATED, frequencies / divisors, np.float32(0))
        return frequencies

    def __call__(self, x: Rows, head_dim: int, *, adjacent: bool = False) -> Rows:
        scale = self.magnitude * (self.yarn.attention_factor if self.yarn else 1)
        return rope(x, self.frequencies, head_dim, scale=scale, adjacent=adjacent)


def partial_rotary_dim(settings: Settings, head_dim: int) -> int:
    dim = int(head_dim * settings.positive("partial_rotary_factor") + 1e-6)
    if dim % 2 or not 0 < dim <= head_dim:
        raise settings.invalid("partial_rotary_factor", "an even number of a head's columns, as a share")
    return dim


def listed_divisors(settings: Settings, key: str, dim: int) -> tuple[float, ...]:
    divisors = settings.get(key)
    is_whole = isinstance(divisors, list) and len(divisors) == dim // 2
    if not is_whole or not all(type(each) in (int, float) and 0 < each < 1e38 for each in divisors):
        tensor = next(name for name, setting in ROPE_TABLES.items() if setting == key)
        raise settings.invalid(key, f"{dim // 2} positive numbers (in GGUF, the tensor {tensor})")
    return tuple(map(float, divisors))


def _llama3_divisors(settings: Settings, frequencies: Floats) -> tuple[float, ...]:
    """1 for short wavelengths, `factor` for long ones, and a blend between."""
    factor, low, high = map(settings.positive, ("factor", "low_freq_factor", "high_freq_factor"))
    turns = settings.size("original_max_position_embeddings") * frequencies.astype(np.float64) / (2 * math.pi)
    blend = np.interp(turns, (low, high), (0, 1))
    return tuple((1 / ((1 - blend) / factor + blend)).astype(np.float32).tolist())
