"""Compares a model that has a prompt cache with one that has none."""

from forerun import LLM
from support.drafting import FEW_TOKENS
from support.tiny import outcome, random_ids

OPTIONS = {"max_tokens": 20, "temperature": 1, "seed": 1, **FEW_TOKENS}
MODELS = [
    ("llama", 0, "none"),
    ("qwen3_5", 0, "none"),
    ("qwen3_5", 1, "mtp"),
    ("qwen3_5", 3, "mtp"),
    ("deepseek_v3", 1, "mtp"),
]


def ids(count, seed=0):
    """With no end-of-turn token."""
    return [token % 250 + 10 for token in random_ids(count, seed)]


def warm_and_cold(path, **options):
    return LLM(path, batch_size=100, **options), LLM(
        path, batch_size=100, **options | {"cache_ram": 0, "cache_dir": None}
    )


def timings(models, prompt, **options):
    warm, cold = (llm.generate(prompt, **OPTIONS | options) for llm in models)
    assert outcome(warm) == outcome(cold)
    assert (cold.timings.cache_n, warm.timings.cache_n + warm.timings.prompt_n) == (0, len(prompt))
    return warm.timings, cold.timings, prompt + warm.token_ids
