"""One line of a results file: OpenAI's batch record, marked with what it answers, and under which settings."""

import contextlib
import json
from typing import Any, NamedTuple, Self

from forerun.errors import ArgumentError
from forerun.jobs.batch.items import Item, Outcome
from forerun.jobs.batch.settings import Settings

VERSION = 2
OPENING = b'{"forerun": {"version": '


def _name(line: int) -> str:
    return f"batch_req_{line}"


class Record(NamedTuple):
    fields: dict[str, Any]

    @classmethod
    def of(cls, outcome: Outcome, model: str, settings: Settings) -> Self:
        name = _name(outcome.line)
        mark = {"version": VERSION, "model": model, "digest": outcome.digest, "settings": settings}
        if outcome.reached_limit:
            mark["reached_limit"] = True
        response = {"status_code": outcome.status, "request_id": name, "body": outcome.body}
        error = None
        if outcome.status != 200:
            cause = outcome.body["error"]
            message = f"Line {outcome.line}: {cause['message']}"
            error = {"code": cause.get("code") or cause["type"], "message": message, "line": outcome.line}
        return cls(
            {
                "forerun": mark,
                "id": name,
                "custom_id": outcome.custom_id,
                "response": response if outcome.status else None,
                "error": error,
            }
        )

    @classmethod
    def parse(cls, text: bytes, source: object) -> Self | None:
        """None if Forerun did not write it."""
        fields: Any = None
        with contextlib.suppress(ValueError, RecursionError):
            fields = json.loads(text) if text.startswith(OPENING) else None
        match fields:
            case {"forerun": {"version": 1, "model": str(), "digest": str()}, "error": dict() | None}:
                return cls(fields)
            case {"forerun": {"version": 2, "settings": dict(), "digest": str()}, "error": dict() | None}:
                return cls(fields)
            case {"forerun": {"version": version}} if version not in (1, VERSION):
                raise ArgumentError(f"{source} has version {version!r:.20}, not {VERSION}. Upgrade Forerun.")
        return None

    @property
    def model(self) -> str:
        return str(self.fields["forerun"].get("model"))

    @property
    def settings(self) -> Settings | None:
        """Version 1 has none."""
        mark = self.fields["forerun"]
        return None if mark["version"] == 1 else dict(mark["settings"])

    @property
    def error(self) -> str | None:
        error = self.fields["error"]
        return None if error is None else str(error.get("message"))

    @property
    def reached_limit(self) -> bool:
        return bool(self.fields["forerun"].get("reached_limit"))

    def answers(self, item: Item) -> bool:
        digest: str = self.fields["forerun"]["digest"]
        if self.fields.get("response") is None and digest == item.digest_as_text:
            return True
        if self.settings is not None:
            return digest == item.digest
        # Version 1 spelled unreadable bytes in another way.
        is_still_no_request = bool(item.fault and self.error) and self.fields.get("response") is None
        return digest == item.digest_with_flags or is_still_no_request

    def is_about(self, item: Item) -> bool:
        """Whether the item may be this record's line, corrected or read under other flags."""
        return self.fields.get("custom_id") == item.custom_id or self.fields.get("id") == _name(item.line)

    def under(self, settings: Settings) -> Self:
        return type(self)(self.fields | {"forerun": self.fields["forerun"] | {"settings": settings}})

    def encoded(self) -> bytes:
        # Half a surrogate pair comes out as the escape that JSON has for it.
        return json.dumps(self.fields, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
