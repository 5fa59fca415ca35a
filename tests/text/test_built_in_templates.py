"""They write what the makers' templates do, for the turns that they know."""

import os
from pathlib import Path

import pytest

from forerun.replies import formats
from forerun.replies.probing import layout_of
from forerun.text.built_in_templates import built_in_template
from forerun.text.sandbox import render
from support.tools import TOOLS, tokenizer_with, tool

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "Why?"},
]
HARMONY = built_in_template("<|channel|><|message|>", "")


def real(name):
    if not (folder := os.environ.get("FORERUN_TEMPLATES")):
        pytest.skip("set FORERUN_TEMPLATES to llama.cpp's folder of templates")
    return (Path(folder) / f"{name}.jinja").read_text(encoding="utf-8")


def written(template, messages=CHAT, **variables):
    named = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True}
    return render(template, {"messages": messages, **named, **variables}, "it")


@pytest.mark.parametrize(
    ("name", "go_template", "renderer"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", "<|im_start|>user", ""),
        ("Qwen-Qwen3-0.6B", "<|im_start|> <think>", ""),
        ("Qwen3.5-4B", "{{ .Prompt }}", "qwen3.5"),
        ("LFM2.5-Instruct", "{{ .Prompt }}", "lfm2"),
        ("GLM-4.7-Flash", "{{ .Prompt }}", "glm-4.7"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[SYSTEM_PROMPT]", ""),
        ("openai-gpt-oss-120b", "<|channel|><|message|>", ""),
    ],
)
@pytest.mark.parametrize("thinks", [True, False])
def test_a_chat_is_written_as_its_maker_writes_it(name, go_template, renderer, thinks):
    ours = built_in_template(go_template, renderer)
    assert written(ours, enable_thinking=thinks) == written(real(name), enable_thinking=thinks)


def test_gemma_and_llama():
    gemma_4 = built_in_template("", "gemma4")
    assert written(gemma_4, enable_thinking=True) == written(real("google-gemma-4-31B-it"), enable_thinking=True)
    assert written(built_in_template("<start_of_turn>", ""), CHAT[1:]) == written(
        real("google-gemma-2-2b-it"), CHAT[1:]
    )
    _, user, turns = written(real("meta-llama-Llama-3.1-8B-Instruct")).partition("<|start_header_id|>user")
    assert written(built_in_template("<|start_header_id|>", ""), CHAT[1:]) == "<s>" + user + turns


def test_harmony_writes_tools_calls_and_results():
    city = {"type": "string", "description": "Where."}
    days, tags = {"type": "integer", "default": 3}, {"type": "array", "items": {"type": "string"}}
    tools = [
        tool("weather", ["city"], city=city, days=days, tags=tags, unit={"type": "string", "enum": ["C", "F"]}),
        tool("now"),
    ]
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    called = [*CHAT, {"role": "assistant", "content": "", "thinking": "Look.", "tool_calls": [call]}]
    called.append({"role": "tool", "tool_call_id": "a", "content": "Cold"})
    for messages in (called, [*called, *CHAT[2:]]):
        variables = {"tools": tools, "reasoning_effort": "high"}
        assert written(HARMONY, messages, **variables) == written(real("openai-gpt-oss-120b"), messages, **variables)


HERMES_GO = '<|im_start|> {{ .Tools }} {"name": <function-name>, "arguments": <args-json-object>}'
# The maker's template: the Go template, the renderer, and the format of calls.
WITH_TOOLS = {
    "Qwen-Qwen2.5-7B-Instruct": (HERMES_GO, "", formats.HERMES),
    "Qwen-Qwen3-0.6B": (HERMES_GO + "<think>", "", formats.HERMES),
    "Qwen3-Coder": ("", "qwen3-coder", formats.QWEN3_5),
    "Qwen3.5-4B": ("", "qwen3.5", formats.QWEN3_5),
    "LFM2.5-8B-A1B": ("", "lfm2", formats.LFM2),
    "GLM-4.7-Flash": ("", "glm-4.7", formats.GLM),
    "google-gemma-4-31B-it": ("", "gemma4-large", formats.GEMMA4),
    "meta-llama-Llama-3.1-8B-Instruct": ("<|start_header_id|> {{ .Tools }}", "", formats.LLAMA3),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("[SYSTEM_PROMPT] [ARGS]", "", formats.MISTRAL),
    "Mistral-Small-3.2-24B-Instruct-2506": ("[SYSTEM_PROMPT] [CALL_ID] [ARGS]", "", formats.MISTRAL),
}
WEATHER = tool(
    "weather",
    ["city"],
    city={"type": "string", "description": "Where."},
    days={"type": "integer", "default": 3},
    tags={"type": "array", "items": {"type": "string"}},
    unit={"type": "string", "enum": ["C", "F"]},
    at={"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"]},
)


def calls_and_results(count, text):
    arguments = {"weather": {"city": "Oslo", "days": 2, "tags": ["a"], "exact": True, "at": {"x": 0.5}}, "now": {}}
    calls = [
        {"id": name[0] * 9, "type": "function", "function": {"name": name, "arguments": given}}
        for name, given in list(arguments.items())[:count]
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Cold"} for call in calls]
    return [{"role": "assistant", "content": text, "reasoning_content": "Look.", "tool_calls": calls}, *results]


@pytest.mark.parametrize("name", WITH_TOOLS)
@pytest.mark.parametrize("thinks", [True, False])
def test_tools_calls_and_results_are_written_as_their_maker_writes_them(name, thinks):
    go_template, renderer, form = WITH_TOOLS[name]
    ours, variables = (
        built_in_template(go_template, renderer),
        {"tools": [WEATHER, tool("now")], "enable_thinking": thinks},
    )
    # Ours keep a text before its calls. Gemma's own moves it after the results, and Mistral Small's drops it.
    for text in [""] if name.startswith(("google-gemma", "Mistral-Small")) else ["", "Wait."]:
        called = [*CHAT[:2], *calls_and_results(2 if form.following else 1, text)]
        for messages in (CHAT[:2], called, [*called, *CHAT[2:]]):
            assert written(ours, messages, **variables) == written(real(name), messages, **variables)


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_the_format_of_calls_is_recognised(name):
    go_template, renderer, form = WITH_TOOLS[name]
    ours = built_in_template(go_template, renderer)
    ends = ("<|eot_id|>", "<turn|>", "<|tool_response>", "<|observation|>")
    assert layout_of(tokenizer_with(ours, ends=ends), ours).written_calls is form
    bare = {"type": "function", "function": {"name": "bare"}}
    prompt = written(ours, CHAT[1:], tools=[*TOOLS, bare])
    assert all(word in prompt for word in ("edit_all", "note", "bare"))


@pytest.mark.parametrize(
    "go_template", ["<|im_start|>", "<|im_start|> <think>", "<|start_header_id|>", "[SYSTEM_PROMPT]"]
)
def test_a_model_that_ollama_gives_no_tools_has_no_form_for_them(go_template):
    ours = built_in_template(go_template, "")
    assert layout_of(tokenizer_with(ours), ours).written_calls is formats.GENERIC


def test_a_model_that_only_continues_text_gets_none():
    assert built_in_template("{{ .Prompt }}", "") is None
