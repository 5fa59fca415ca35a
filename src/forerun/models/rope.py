"""The frequencies of rotary position embeddings, and the ways of stretching them to longer contexts."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from forerun.checkpoint.types import Floats
from forerun.models.settings import Settings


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
    theta: float
    linear_factor: float = 1
    llama3: tuple[float, float, float, int] | None = None  # factor, low, high, original context
    yarn: Yarn | None = None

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
            case "yarn" if theta > 1:
                return cls(theta, yarn=Yarn.parse(settings))
            case other:
                raise settings.unsupported(f"RoPE scaling of type {other!r}")

    def frequencies(self, head_dim: int) -> Floats:
        """Before any scaling. Rounded step by step to float32, as transformers does."""
        exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
        return np.reciprocal((self.theta ** exponents.astype(np.float64)).astype(np.float32))

    @property
    def scale(self) -> float:
        """Of the cosines and sines."""
        return self.yarn.attention_factor if self.yarn else 1

    def scaled_frequencies(self, dim: int, stored_divisors: Floats | None) -> Floats:
        frequencies = self.frequencies(dim) / np.float32(self.linear_factor)
        if self.yarn:
            frequencies *= self.yarn.multipliers(self.theta, dim)
        divisors = self.llama3_divisors(dim) if stored_divisors is None else stored_divisors
        return frequencies if divisors is None else frequencies / divisors

    def llama3_divisors(self, head_dim: int) -> Floats | None:
        """1 for short wavelengths, `factor` for long ones, and a blend between."""
        if self.llama3 is None:
            return None
        factor, low, high, context = self.llama3
        turns = context * self.frequencies(head_dim).astype(np.float64) / (2 * math.pi)
        blend = np.interp(turns, (low, high), (0, 1))
        return (1 / ((1 - blend) / factor + blend)).astype(np.float32)
