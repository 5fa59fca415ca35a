"""A conversation, and the file that it is saved in."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from forerun.errors import ArgumentError
from forerun.files import replacing
from forerun.text.messages import SYSTEM_ROLES, Turns, checked_turns
from forerun.textfile import read_text

FORMAT = "forerun-conversation"
VERSION = 1

_ROLES = ("user", "assistant", "tool", *SYSTEM_ROLES)


class Conversation(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Each change makes a new one, so that /undo can go back to the last."""

    system: str | None = None
    think: bool | None = None
    options: dict[str, Any] = msgspec.field(default_factory=dict)  # sampling keywords, as plain data
    messages: list[dict[str, Any]] = msgspec.field(default_factory=list)
    attachments: list[str] = msgspec.field(default_factory=list)  # texts that follow the next message

    def prompt(self) -> list[dict[str, Any]]:
        opening = [] if self.system is None else [{"role": "system", "content": self.system}]
        return [*opening, *self.messages]

    def template_variables(self) -> dict[str, object]:
        return {} if self.think is None else {"enable_thinking": self.think}

    def with_question(self, text: str) -> "Conversation":
        question = {"role": "user", "content": "\n\n".join([text, *self.attachments])}
        return msgspec.structs.replace(self, messages=[*self.messages, question], attachments=[])


class Loaded(NamedTuple):
    conversation: Conversation
    model: str | None  # that it was saved with
    is_ours: bool  # or saving over it would drop what the other program keeps there


def save(conversation: Conversation, model: str, path: Path) -> None:
    """Only its owner can read the file."""
    content = {"format": FORMAT, "version": VERSION, "model": model, **msgspec.structs.asdict(conversation)}
    text = json.dumps(content, ensure_ascii=False, indent=2) + "\n"
    try:
        with replacing(path.resolve()) as partial:
            partial.touch(0o600)
            partial.write_text(text, "utf-8", errors="backslashreplace")  # which is JSON's own escape
    except OSError as error:
        raise ArgumentError(f"Cannot write {path}: {error.strerror}. Try another place.") from None


def _read_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ArgumentError(f"{path} is not valid JSON ({error}). To show a text to the model, use /read.") from None
    if isinstance(content, list):
        return {"messages": content}
    if not isinstance(content, dict) or "messages" not in content:
        raise ArgumentError(f'{path} is not a conversation: it has no "messages". To show it to the model, use /read.')
    return content


def _check_version(version: object, path: Path) -> None:
    if version == VERSION:
        return
    if isinstance(version, int) and version > VERSION:
        raise ArgumentError(f"{path} has version {version}, and this Forerun reads {VERSION}. Upgrade Forerun.")
    raise ArgumentError(f'{path} must have "version": {VERSION}, not {version!r:.40}.')


def _checked_turns(messages: list[dict[str, Any]]) -> Turns:
    """Stricter than an API, since these files are edited by hand and a template would pass over a slip."""
    turns = checked_turns(messages) if messages else []
    for index, (message, turn) in enumerate(zip(messages, turns, strict=True)):
        if turn["role"] not in _ROLES:
            raise ArgumentError(f"messages[{index}] has the role {turn['role']!r:.40}. Use one of {', '.join(_ROLES)}.")
        if "content" not in message and "tool_calls" not in turn:
            raise ArgumentError(f"messages[{index}] has no 'content'. Put its text under that name.")
    return turns


def load(path: Path, current: Conversation) -> Loaded:
    """Another program's messages take the current settings."""
    content = _read_object(path)
    model = content.pop("model", None)
    is_ours = content.pop("format", None) == FORMAT
    if is_ours:
        _check_version(content.pop("version", None), path)
    else:
        given = {key: value for key, value in content.items() if key in ("system", "messages")}
        content = {"system": current.system, "think": current.think, "options": current.options} | given
    try:
        loaded = msgspec.convert(content, Conversation)
        turns = _checked_turns(loaded.messages)
    except (msgspec.ValidationError, ArgumentError) as error:
        raise ArgumentError(f"{path} cannot be loaded: {str(error).rstrip('.')}.") from None
    if turns and turns[0]["role"] in SYSTEM_ROLES:
        loaded = msgspec.structs.replace(loaded, system=turns[0]["content"], messages=loaded.messages[1:])
    return Loaded(loaded, model if isinstance(model, str) else None, is_ours)
