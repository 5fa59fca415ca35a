"""Chat templates for Ollama's models that have none in Jinja."""

from importlib import resources

_MAY_THINK = "{% if add_generation_prompt and enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
_THINKS = "{% if add_generation_prompt and enable_thinking is not false %}{{ '<think>\\n' }}{% endif %}" + _MAY_THINK
_KEEPS_REASONING = "{% set thinks = true %}"
_ALWAYS_REASONS = "{% set thinks = 'always' %}"
_HERMES = ("hermes_tools", "qwen")
_HERMES_SIGN = "<args-json-object>"  # SmolLM2's template has <tool_call> too, around another form
# The first whose signs are all in the model's Go template or the name of its renderer: files, and text around them.
_BY_SIGNS: tuple[tuple[tuple[str, ...], str, tuple[str, ...], str], ...] = (
    (("<|channel|>", "<|message|>"), "", ("harmony",), ""),
    (("renderer:gemma4-large",), "{% set is_large = true %}", ("gemma4",), ""),
    (("renderer:gemma4",), "", ("gemma4",), ""),
    (("<start_of_turn>",), "", ("gemma3",), ""),
    (("<|start_header_id|>", ".Tools"), "", ("llama3_tools",), ""),
    (("<|start_header_id|>",), "", ("llama3",), ""),
    (("[SYSTEM_PROMPT]", "[ARGS]", "[CALL_ID]"), "{% set has_ids = true %}", ("mistral3_tools",), ""),
    (("[SYSTEM_PROMPT]", "[ARGS]"), "", ("mistral3_tools",), ""),
    (("[SYSTEM_PROMPT]",), "", ("mistral3",), ""),
    (("renderer:glm-4.7",), "", ("glm4",), ""),
    (("renderer:lfm2",), "", ("lfm2",), ""),
    (("renderer:qwen3.5",), _ALWAYS_REASONS, ("xml_calls", "qwen3_5_tools", "qwen"), _THINKS),
    (("renderer:qwen3-coder",), "", ("xml_calls", "qwen3_coder_tools", "qwen"), ""),
    (("renderer:qwen3", "thinking"), _KEEPS_REASONING, _HERMES, _THINKS),
    (("renderer:qwen3",), "", _HERMES, ""),
    (("<|im_start|>", _HERMES_SIGN, "<think>"), _KEEPS_REASONING, _HERMES, _MAY_THINK),
    (("<|im_start|>", _HERMES_SIGN), "", _HERMES, ""),
    (("<|im_start|>", "<think>"), "", ("chatml",), _MAY_THINK),
    (("<|im_start|>",), "", ("chatml",), ""),
)


def _read(name: str) -> str:
    return (resources.files("forerun.text") / f"templates/{name}.jinja").read_text("utf-8")


def built_in_template(go_template: str, renderer: str) -> str | None:
    """None for a model that only continues text, or whose turns we do not know."""
    described = f"renderer:{renderer}" if renderer else go_template
    for signs, before, names, after in _BY_SIGNS:
        if all(sign in described for sign in signs):
            return before + "".join(map(_read, names)) + after
    return None
