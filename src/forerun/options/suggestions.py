"""Guesses which option an unknown name was meant to be."""

import difflib
from collections.abc import Collection

from forerun.options import ChatOptions, ModelOptions

# What llama-cpp-python, Ollama, vLLM, transformers and OpenAI call each. These are suggested, and never accepted.
_OTHER_NAMES = {
    "ctx_size": ("n_ctx", "num_ctx", "ctx", "context", "context_length", "max_model_len", "max_seq_len"),
    "threads": ("n_threads", "num_thread", "num_threads"),
    "batch_size": ("n_batch", "num_batch"),
    "device": ("n_gpu_layers", "gpu_layers", "num_gpu", "gpu", "device_map"),
    "quant": ("quantization", "quantize", "dtype", "torch_dtype"),
    "kv_type": ("type_k", "type_v", "cache_type_k", "cache_type_v", "kv_cache_dtype"),
    "lora": ("lora_path", "adapter", "adapter_path"),
    "spec_draft_model": ("draft_model", "assistant_model", "speculative_model"),
    "max_tokens": ("n_predict", "num_predict", "max_new_tokens", "max_completion_tokens", "max_output_tokens"),
    "temperature": ("temp",),
    "repetition_penalty": ("repeat_penalty",),
    "stop": ("stop_sequences", "stop_strings", "stop_token_ids", "reverse_prompt"),
    "logprobs": ("top_logprobs", "n_probs"),
    "json_schema": ("response_format", "format", "schema", "guided_json", "response_model"),
    "tools": ("functions",),
}
_OUR_NAME = {other: ours for ours, others in _OTHER_NAMES.items() for other in others}
_HOW_TO = {
    "stream": "Call stream() for a reply that comes in pieces.",
    "system": 'Put {"role": "system", "content": ...} first among the messages.',
    "think": 'Pass chat_template_kwargs={"enable_thinking": ...}.',
    "enable_thinking": 'Pass chat_template_kwargs={"enable_thinking": ...}.',
}


def our_name(name: str) -> str:
    """The keyword for a name that is written as a flag, or as another engine has it."""
    keyword = name.lstrip("-").replace("-", "_").lower()
    return _OUR_NAME.get(keyword, keyword)


def hint_for(name: str, known: Collection[str]) -> str:
    """A sentence for an error about this name, where only the known ones are allowed."""
    if name in _HOW_TO and "temperature" in known:
        return _HOW_TO[name]
    candidates = [*known, *ModelOptions.__annotations__, *ChatOptions.__annotations__]
    close = difflib.get_close_matches(our_name(name), candidates, n=1)
    meant = close[0] if close else None
    if meant in known:
        return f"Did you mean {meant}?"
    if meant in ModelOptions.__annotations__ and "ctx_size" not in known:
        return f"Did you mean {meant}? It is set when the model is loaded."
    if meant in ChatOptions.__annotations__ and not {"ctx_size", "temperature"}.isdisjoint(known):
        return f"Did you mean {meant}? It is given with each call."
    return f"The options here are: {', '.join(known)}."
