"""Help in sections, with the common flags first, and suggestions for a flag that does not exist."""

import click

from forerun.cli.flags import SharedFlag
from forerun.options import params
from forerun.options.suggestions import our_name

_COMMON = ("quant", "ctx_size", "threads", "max_tokens", "temperature", "seed")
# A shared flag goes under the first heading that has it, and any other flag under the first of all.
_SECTIONS = {
    "Sampling": [*params.SamplingParams.definitions()],
    "Structured output": [*params.CONSTRAINTS],
    "Decisions": [*params.DecisionParams.definitions()],
    "Loading": ["device", "lora", "chat_template", "kv_type", "batch_size", "spec_type", "spec_draft_model"],
    "Prompt cache": [*params.CACHE_OPTIONS],
    "KV budget": ["kv_budget", "eviction", "kv_sinks", "kv_recent", "kv_protect"],
    "Speculation": [*params.SpeculationParams.definitions()],
    "N-gram drafters": [*params.NgramParams.definitions()],
}
_TUNING = ("Prompt cache", "KV budget", "Speculation", "N-gram drafters")  # only --help-all lists these
_FIRST = "Options"
_FLAG_COLUMN = 34


def _heading(flag: click.Option) -> str:
    if not isinstance(flag, SharedFlag) or flag.name in _COMMON:
        return _FIRST
    return next((heading for heading, names in _SECTIONS.items() if flag.name in names), _FIRST)


def _long_name(flag: click.Option) -> str:
    return next((name for name in flag.opts if name.startswith("--")), flag.opts[0])


def _row(flag: click.Option, context: click.Context, *, everything: bool) -> tuple[str, str] | None:
    row = flag.get_help_record(context)
    if row is None or everything or flag.secondary_opts or len(flag.opts) < 2:
        return row
    # Without llama.cpp's other spellings, which would give each flag a second line.
    short = [name for name in flag.opts if not name.startswith("--")][:1]
    value = "" if flag.is_flag else f" {flag.make_metavar(context)}"
    return ", ".join([*short, _long_name(flag)]) + value, row[1]


def _help(context: click.Context, *, everything: bool) -> str:
    command = context.command
    sections: dict[str, list[tuple[str, str]]] = {heading: [] for heading in (_FIRST, *_SECTIONS)}
    for flag in command.get_params(context):
        if isinstance(flag, click.Option):
            row = _row(flag, context, everything=everything)
            sections[_heading(flag)] += [row] if row else []
    formatter = context.make_formatter()
    command.format_usage(context, formatter)
    command.format_help_text(context, formatter)
    command.format_arguments(context, formatter)
    for heading, rows in sections.items():
        if rows and (everything or heading not in _TUNING):
            with formatter.section(heading):
                formatter.write_dl(rows, col_max=_FLAG_COLUMN)
    command.format_epilog(context, formatter)
    return formatter.getvalue().rstrip("\n")


class _SectionedContext(click.Context):
    def get_help(self) -> str:
        return _help(self, everything=False)


def _show_everything(context: click.Context, _flag: click.Parameter, wanted: bool) -> None:
    if wanted and not context.resilient_parsing:
        click.echo(_help(context, everything=True))
        context.exit()


def add_sections(command: click.Command) -> None:
    if command.context_class is _SectionedContext:
        return
    command.context_class = _SectionedContext
    headings = {_heading(flag) for flag in command.params if isinstance(flag, click.Option)}
    hidden = [heading for heading in _TUNING if heading in headings]
    if hidden:
        text = f"Also show these sections: {', '.join(hidden)}."
        click.option(
            "--help-all", is_flag=True, is_eager=True, expose_value=False, callback=_show_everything, help=text
        )(command)


def with_suggestion(error: click.UsageError) -> click.UsageError:
    """Click suggests by spelling alone, which does not lead from --n_ctx to --ctx-size."""
    if isinstance(error, click.NoSuchOption) and error.ctx:
        for flag in error.ctx.command.params:
            if isinstance(flag, click.Option) and flag.name == our_name(error.option_name):
                return click.UsageError(f"{error.message} Did you mean {_long_name(flag)!r}?", error.ctx)
    return error
