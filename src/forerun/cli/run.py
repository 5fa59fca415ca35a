"""forerun run

Its time to the first token is a target, so the slow parts of a start are begun before the rest is imported.
"""

import contextlib
import gc
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from forerun.cli.flags import PATH, encoding_flag, json_flag, model_argument, think_flag, with_options
from forerun.cli.input import read_documents, with_constraints_read
from forerun.cli.models import params_of
from forerun.cli.output import INTERRUPTED, is_terminal
from forerun.errors import ArgumentError
from forerun.options import ChatOptions
from forerun.options.fields import subset
from forerun.options.params import CONSTRAINTS, CallParams, ModelParams, SamplingParams, SpeculationParams
from forerun.text.sandbox import start_renderer

if TYPE_CHECKING:
    from forerun.loading.runtime import Runtime


def _gather_prompt(prompt: str | None, files: Sequence[Path], encoding: str) -> str | None:
    """None means that the user wants to chat."""
    if prompt is None and not files and sys.stdin.isatty():
        return None
    if prompt and files and os.path.isfile(prompt):  # noqa: PTH113 (pathlib's raises on a long text)
        raise ArgumentError(
            f"{prompt} is a file, but its name would be taken as the prompt. Put -f before each file: "
            f"-f {files[-1]} -f {prompt}"
        )
    parts = [prompt, *read_documents(files, encoding)]
    if not (text := "\n\n".join(filter(None, parts))):
        raise ArgumentError("The prompt is empty. Give it as an argument, with -f FILE, or on standard input.")
    return text


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Modules and a model last as long as the process, so there is no point in searching them, now or later."""
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()


def _load(model: str, params: ModelParams, options: dict[str, Any], sampling: ChatOptions) -> "Runtime":
    with _no_garbage_collection():
        start_renderer()
        from forerun.loading.preload import Preload

        with Preload(model, params) as preload:
            preload.open_if_local()
            from forerun.cli.reply import check_flags
            from forerun.loading.loader import load

            check_flags(options, sampling)
            if is_terminal(sys.stdout):  # now, while the weights are being packed
                importlib.import_module("forerun.cli.screen")
            return load(model, params, preload=preload)


@click.command
@model_argument
@click.argument("prompt", required=False, help="In quotes. Leave it out to chat.")
@click.option("-f", "--file", "files", type=PATH, multiple=True, help="A text to put after the prompt; repeatable.")
@click.option("--system", "-sys", help="The system message.")
@think_flag
@click.option("--raw", is_flag=True, help="Continue the text, with no chat template.")
@click.option("--markdown/--no-markdown", default=True, help="Render the reply's Markdown on a terminal.")
@click.option("-v", "--verbose", is_flag=True, help="Show the speed and the accepted drafts after each reply.")
@click.option("--show-drafts", is_flag=True, help="Tint the accepted draft tokens green.")
@json_flag
@encoding_flag
@with_options(ModelParams)
@with_options(CallParams, only=[*SamplingParams.definitions(), "kv_protect", *CONSTRAINTS])
def run(
    model: str,
    prompt: str | None,
    files: Sequence[Path],
    encoding: str,
    system: str | None,
    think: bool | None,
    raw: bool,
    markdown: bool,
    verbose: bool,
    show_drafts: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Stream a reply, or chat. Files and then piped input follow the prompt.

    Sampling defaults come from the model's files, or else from its maker's advice. With neither, it is greedy.

    Example: forerun run HuggingFaceTB/SmolLM2-360M-Instruct "Why is the sky blue?" --quant q8_0
    """
    options = with_constraints_read(options)
    sampling = subset(ChatOptions, options)
    CallParams.of(sampling)  # a bad flag should not wait for the input
    params = params_of(model, options)
    if raw and (system is not None or think is not None):
        raise ArgumentError("--raw skips the chat template, which --system, --think and --no-think need.")
    if sampling.get("logprobs") is not None and not as_json:
        raise ArgumentError("--logprobs needs --json, where they are printed.")
    if show_drafts and as_json:
        raise ArgumentError("--show-drafts tints the text, which --json does not print as it comes. Drop one of them.")
    if sampling.get("kv_protect") and params.kv_budget is None:
        raise ArgumentError("--kv-protect needs a budget. Set --kv-budget.")
    text = _gather_prompt(prompt, files, encoding)
    if sampling.get("kv_protect") and text is None:
        raise ArgumentError("--kv-protect needs a prompt to look in. In a chat, --system is protected.")
    if raw and text is None:
        raise ArgumentError("--raw needs a text to continue: an argument, -f FILE or standard input.")

    if prompt and prompt.strip() and text != prompt:  # an instruction beside a document
        sampling["kv_protect"] = [*(sampling.get("kv_protect") or ()), prompt]

    runtime = _load(model, params, options, sampling)
    from forerun.cli.reply import Display, print_reply

    display = Display(as_json=as_json, show_drafts=show_drafts, verbose=verbose, markdown=markdown and not raw)
    if text is None:
        from forerun.cli.chat.conversation import Conversation
        from forerun.cli.chat.loop import chat
        from forerun.cli.chat.model import ChatModel
        from forerun.cli.chat.session import Session

        chat_model = ChatModel(model, options, runtime)
        del runtime  # or /model could not free it
        speculation = SpeculationParams.definitions()  # these are the loaded model's defaults already
        own = {name: value for name, value in sampling.items() if name not in speculation}
        chat(Session(chat_model, Conversation(system=system, think=think, options=own), display, encoding))
        return
    opening = [] if system is None else [{"role": "system", "content": system}]
    asked = text if raw else [*opening, {"role": "user", "content": text}]
    request = runtime.builder.completion_or_chat(asked, {} if think is None else {"enable_thinking": think}, sampling)
    if print_reply(runtime, request, display.suited_to(sampling)).finish_reason == "cancelled":
        sys.exit(INTERRUPTED)
