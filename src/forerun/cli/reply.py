"""Prints one reply as it is generated."""

import json
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from forerun.cli.output import CONTROL_CHARACTER, is_terminal, note, printable, progress, say
from forerun.engine.cycles import is_cycling
from forerun.engine.generation import Generation
from forerun.engine.results import Completion, Timings
from forerun.engine.stream import Stream
from forerun.loading.runtime import Runtime
from forerun.options import ChatOptions
from forerun.options.params import CONSTRAINTS, CallParams, NgramParams
from forerun.replies.answer import answer_rule
from forerun.speculation.choice import requested_types

_GREEN, _PLAIN = "\x1b[32m", "\x1b[39m"


def check_flags(options: Mapping[str, object], sampling: ChatOptions) -> None:
    """A bad grammar should not wait for a download, and a flag that does nothing should say so."""
    answer_rule(CallParams.of(sampling))
    kinds = requested_types(CallParams.among(options))
    for name, option in NgramParams.definitions().items():
        kind = "ngram-cache" if name.startswith("lookup") else re.sub(r"^--spec-|-(size|min|n)-.*", "", option.flags)
        if options[name] is not None and kind not in kinds:
            note(f"warning: {option.flags.split()[-1]} has no effect without --spec-type {kind}.")


@dataclass(frozen=True, kw_only=True)
class Display:
    as_json: bool = False
    show_drafts: bool = False
    verbose: bool = False
    markdown: bool = True
    verbatim: bool = False  # not even wrapped

    def suited_to(self, options: Mapping[str, object]) -> Self:
        """In a constrained answer, and with control tokens shown, every character matters."""
        is_exact = any(map(options.get, CONSTRAINTS)) or options.get("skip_special_tokens") is False
        return replace(self, verbatim=is_exact)

    @property
    def uses_screen(self) -> bool:
        return is_terminal(sys.stdout) and not (self.as_json or self.show_drafts or self.verbatim)


def _show_on_screen(stream: Stream, display: Display) -> None:
    from forerun.cli.screen import Screen  # Rich is slow to import, and a pipe does not need it

    screen = Screen(markdown=display.markdown)
    try:
        for _ in stream:
            for section in stream.sections:
                screen.write(section)
    finally:
        screen.close()


def _write_pieces(stream: Stream, display: Display) -> None:
    """A file or a pipe gets exactly what the model wrote."""
    must_be_printable = sys.stdout.isatty()
    try:
        for piece in stream:
            text = printable(piece) if must_be_printable else piece
            sys.stdout.write(f"{_GREEN}{text}{_PLAIN}" if display.show_drafts and stream.drafted else text)
            sys.stdout.flush()
    finally:
        print(flush=True)


def _as_json(completion: Completion) -> str:
    """JSON itself escapes only the first 32 control characters."""
    text = json.dumps(completion.to_dict(), ensure_ascii=False)
    return CONTROL_CHARACTER.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _tokens(count: int, per_second: float) -> str:
    tokens = "1 token" if count == 1 else f"{count} tokens"
    return f"{tokens} at {per_second:.1f}/s" if per_second else tokens


def _statistics(timings: Timings) -> str:
    cached = f" after {timings.cache_n} cached" if timings.cache_n else ""
    parts = [
        f"prompt: {_tokens(timings.prompt_n, timings.prompt_per_second)}{cached}",
        f"reply: {_tokens(timings.predicted_n, timings.predicted_per_second)}",
    ]
    if timings.draft_n:
        share = timings.draft_n_accepted / timings.draft_n
        parts.append(f"drafts: {timings.draft_n_accepted} of {timings.draft_n} accepted ({share:.0%})")
    if timings.evicted_n:
        parts.append(f"evicted: {timings.evicted_n} tokens")
    return " | ".join(parts)


def _why_cut_off(request: Generation, ctx_size: int) -> str:
    if request.length >= ctx_size:
        return "because the context is full. Raise -c."
    if is_cycling(request.tokens, request.prompt_length):
        return "because it keeps repeating itself."
    return "at max_tokens (-n)."


def print_reply(runtime: Runtime, request: Generation, display: Display) -> Completion:
    """Ctrl-C ends the reply, whose finish_reason is then "cancelled"."""
    with progress("Reading the prompt") as report, Stream(runtime.engine, request, report) as stream:
        try:
            if display.uses_screen:
                _show_on_screen(stream, display)
            elif display.as_json:
                for _ in stream:
                    pass
            else:
                _write_pieces(stream, display)
        except KeyboardInterrupt:
            stream.close()
        completion = stream.result
    if display.as_json:
        print(_as_json(completion), flush=True)
    if completion.finish_reason == "cancelled":
        say("Stopped.")
    elif completion.finish_reason == "length":
        say(f"The reply was cut off {_why_cut_off(request, runtime.ctx_size)}")
    if display.verbose or display.show_drafts:
        say(_statistics(completion.timings))
    return completion
