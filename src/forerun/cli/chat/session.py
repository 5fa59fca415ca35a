"""What a chat holds, and what a message and each command do to it."""

import re
import secrets
import textwrap
from dataclasses import replace as with_fields
from pathlib import Path
from typing import Any, cast

import click
from msgspec.structs import replace

from forerun.cli.chat import conversation as files
from forerun.cli.chat import settings
from forerun.cli.chat.conversation import Conversation
from forerun.cli.chat.model import ChatModel
from forerun.cli.chat.paths import typed_path
from forerun.cli.flags import check_encoding
from forerun.cli.input import read_file
from forerun.cli.output import say
from forerun.cli.reply import Display, print_reply
from forerun.engine.results import Completion
from forerun.errors import ArgumentError, ContextLengthError
from forerun.options import ChatOptions
from forerun.text.messages import checked_turns

_ENCODING_FLAG = re.compile(r"(?:^|\s+)--encoding[ =](\S+)\s*")
_RECAP_MESSAGES = 2
_RECAP_WIDTH = 200


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


class Session:
    """A command gets the rest of its line. If it raises, the conversation is as it was."""

    def __init__(self, model: ChatModel, conversation: Conversation, display: Display, encoding: str) -> None:
        self._model = model
        self._conversation = conversation
        self._display = display
        self._encoding = encoding
        self._earlier: list[tuple[str, Conversation]] = []  # each change's name, and what it replaced
        self._file: Path | None = None  # what /save last wrote, or /load read

    def send(self, text: str) -> None:
        asked = self._conversation.with_question(text)
        reply = self._reply(asked, asked.options)
        if reply.text:
            self._change("the last message and its reply", asked, messages=[*asked.messages, reply.message])
        else:
            say("There was no reply, so that message was left out.")

    def regenerate(self, _: str) -> None:
        messages = self._conversation.messages
        if messages and messages[-1]["role"] == "assistant":
            messages = messages[:-1]
        if not messages:
            raise ArgumentError("There is no reply to make again. Send a message first.")
        options = self._conversation.options | {"seed": secrets.randbits(63)}
        reply = self._reply(replace(self._conversation, messages=messages), options)
        if reply.finish_reason == "cancelled" or not reply.text:
            say("The earlier reply stays.")
            return
        self._change("/regen", self._conversation, messages=[*messages, reply.message])
        if self._model.runtime.builder.params(cast(ChatOptions, options)).temperature == 0:
            say("At temperature 0, a prompt always gets the same reply. For another, try /set temperature 0.8.")

    def undo(self, _: str) -> None:
        if not self._earlier:
            raise ArgumentError("There is nothing to undo.")
        change, self._conversation = self._earlier.pop()
        if change in ("/load", "/clear"):  # or a bare /save would write another conversation over that file
            self._file = None
        say(f"Took back {change}.")

    def clear(self, _: str) -> None:
        self._change("/clear", self._conversation, messages=[], attachments=[])
        self._file = None
        say("The conversation is forgotten. /undo brings it back.")

    def set(self, text: str) -> None:
        if not text:
            self._show_settings()
            return
        name, value = settings.split_assignment(text)
        if name == "system":
            self.system(value)
        elif name == "think":
            self.think(value or "on")
        elif name in settings.SWITCHES:
            switch = {name: settings.parse_switch(name, value or "on")}
            self._display = with_fields(self._display, **switch)
            say(f"{name} is {settings.shown(switch[name])}.")
        else:
            settings.check_name(name)
            if value:
                options = settings.with_option(self._conversation.options, name, value)
                self._model.runtime.builder.params(cast(ChatOptions, options))  # which checks token ids
                self._change(f"/set {name}", self._conversation, options=options)
            say(f"{name} is {self._shown_option(name)}.")

    def system(self, text: str) -> None:
        if text:
            self._change("/system", self._conversation, system=None if text == settings.DEFAULT else text)
        system = self._conversation.system
        say("The system message is the model's own, if it has one." if system is None else f"System: {system}")

    def think(self, text: str) -> None:
        if text:
            think = None if text == settings.DEFAULT else settings.parse_switch("/think", text)
            self._change("/think", self._conversation, think=think)
        think = self._conversation.think
        say("Reasoning is left to the model." if think is None else f"Reasoning is {settings.shown(think)}.")
        if text and not self._can_switch_reasoning():
            say("warning: This model's template has no switch for reasoning, so that changes nothing.")

    def read(self, text: str) -> None:
        flag = _ENCODING_FLAG.search(text)
        encoding = check_encoding(flag[1]) if flag else self._encoding
        path = typed_path(_ENCODING_FLAG.sub("", text), "/read FILE").absolute()  # so that - is no standard input
        document = read_file(path, encoding)
        attached = replace(self._conversation, attachments=[*self._conversation.attachments, document])
        try:
            tokens = len(self._model.runtime.builder.fitting(self._prompt_ids(attached, "?"), with_reply=True))
        except ContextLengthError:
            raise ArgumentError(f"{path.name} does not fit. {self._full_context_advice()}") from None
        self._change("/read", attached)
        say(f"{path.name} will follow your next message. That takes {tokens:,} of {self._ctx_size:,} tokens.")

    def save(self, text: str) -> None:
        path = self._file if self._file and not text else typed_path(text, "/save FILE")
        if path.exists() and not path.is_file():
            raise ArgumentError(f"{path} is not a plain file. Name one, such as chat.json.")
        if path.exists() and path != self._file and not click.confirm(f"Replace {path}?", err=True):
            say("Nothing was saved.")
            return
        files.save(self._conversation, self._model.name, path)
        self._file = path
        say(f"Saved {_count(len(self._conversation.messages), 'message')} to {path}.")

    def load(self, text: str) -> None:
        path = typed_path(text, "/load FILE")
        if not path.exists():
            raise ArgumentError(f"{path} does not exist. /load opens a file from /save, and /model changes the model.")
        loaded, model, is_ours = files.load(path, self._conversation)
        try:
            settings.check_options(loaded.options)
        except ArgumentError as error:
            raise ArgumentError(f"{path} cannot be loaded: {error}") from None
        self._change("/load", loaded)
        self._file = path if is_ours else None
        self._recap(path)
        if model and model != self._model.name:
            say(f"It was saved with {model:.200}, and goes on with {self._model.name}. /model changes that.")

    def model(self, text: str) -> None:
        if text:
            self._model.switch(settings.split_words(text))
        say(f"The model is {self._model.name}, with a context of {self._ctx_size:,} tokens.")

    @property
    def _ctx_size(self) -> int:
        return self._model.runtime.ctx_size

    def _change(self, name: str, conversation: Conversation, **fields: Any) -> None:
        self._earlier.append((name, self._conversation))
        self._conversation = replace(conversation, **fields)

    def _reply(self, asked: Conversation, options: dict[str, Any]) -> Completion:
        runtime = self._model.runtime
        try:
            request = runtime.builder.chat(asked.prompt(), asked.template_variables(), cast(ChatOptions, options))
        except ContextLengthError:
            raise ArgumentError(f"That message was left out. {self._full_context_advice()}") from None
        return print_reply(runtime, request, self._display.suited_to(options))

    def _full_context_advice(self) -> str:
        return (
            f"The context holds {self._ctx_size:,} tokens. Make room with /undo or /clear, "
            f"or load a larger one with /model -c {2 * self._ctx_size}."
        )

    def _prompt_ids(self, conversation: Conversation, question: str) -> list[int]:
        asked = conversation.with_question(question)
        return list(self._model.runtime.builder.chat_prompt(asked.prompt(), asked.template_variables(), {}).ids)

    def _can_switch_reasoning(self) -> bool:
        return self._prompt_ids(Conversation(think=True), "?") != self._prompt_ids(Conversation(think=False), "?")

    def _shown_option(self, name: str) -> str:
        default = getattr(self._model.runtime.builder.defaults, name)
        return settings.shown(self._conversation.options.get(name, default))

    def _show_settings(self) -> None:
        values = {name: self._shown_option(name) for name in settings.OPTIONS}
        values |= {name: settings.shown(getattr(self._display, name)) for name in settings.SWITCHES}
        for name, value in values.items():
            say(f"  {name:<20} {value}")

    def _recap(self, path: Path) -> None:
        messages = self._conversation.messages
        say(f"Loaded {_count(len(messages), 'message')} from {path}.")
        for name in self._conversation.options:
            say(f"{name} is {self._shown_option(name)}.")
        for turn in checked_turns(messages)[-_RECAP_MESSAGES:] if messages else ():
            say(f"  {turn['role']}: {textwrap.shorten(turn['content'] or '', _RECAP_WIDTH, placeholder=' ...')}")
