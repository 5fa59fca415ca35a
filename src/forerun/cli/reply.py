"""Prints one reply as it is generated."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from forerun.cli.output import note, progress, summary
from forerun.engine.results import Completion
from forerun.llm import LLM
from forerun.options import CallOptions
from forerun.text.chat import Message

_GREEN, _PLAIN = "\x1b[32m", "\x1b[39m"


@dataclass(frozen=True)
class Replier:
    llm: LLM
    options: CallOptions
    template_variables: Mapping[str, object]
    as_json: bool
    show_drafts: bool = False

    def reply(self, prompt: str | Sequence[Message]) -> Completion:
        """Ctrl-C ends the reply, whose finish_reason is then "cancelled"."""
        with (
            progress("Reading the prompt") as report,
            self.llm.stream(
                prompt, chat_template_kwargs=self.template_variables, on_prompt_progress=report, **self.options
            ) as stream,
        ):
            try:
                for piece in stream:
                    if not self.as_json:
                        sys.stdout.write(f"{_GREEN}{piece}{_PLAIN}" if self.show_drafts and stream.drafted else piece)
                        sys.stdout.flush()
            except KeyboardInterrupt:
                stream.close()
            completion = stream.result
        print(json.dumps(completion.to_dict(), ensure_ascii=False) if self.as_json else "", flush=True)
        note(summary(completion, self.llm.ctx_size))
        return completion
