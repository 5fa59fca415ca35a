"""forerun serve"""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from forerun.cli.flags import PATH, POSITIVE, RayCommand, ray_flag, think_flag, with_options
from forerun.cli.models import check_flags_for, params_of
from forerun.cli.output import note
from forerun.decisions.calibration import calibration_of
from forerun.errors import ArgumentError
from forerun.options import CallOptions
from forerun.options.fields import subset
from forerun.options.params import CallParams, ModelParams, PoolParams, SamplingParams
from forerun.textfile import read_text

if TYPE_CHECKING:
    from forerun.service.catalog import Catalog

_PRESETS = [name for name in SamplingParams.definitions() if name != "logprobs"]


def _api_keys(given: Sequence[str], file: Path | None) -> tuple[str, ...]:
    listed = [line.strip() for line in read_text(file).splitlines()] if file else []
    keys = [*given, *(line for line in listed if not line.startswith("#"))]
    if file and not any(keys[len(given) :]):
        raise ArgumentError(f"{file} has no keys. Put one on each line.")
    return tuple(filter(None, keys or [os.environ.get("FORERUN_API_KEY", "")]))


def _catalog(models: Sequence[str], options: Mapping[str, Any]) -> "Catalog":
    from forerun.loading.library import pull
    from forerun.service.catalog import Catalog, Entry, LocalCatalog

    params = partial(params_of, options=options)
    catalog = Catalog([Entry.of(model, params(model)) for model in models], params) if models else LocalCatalog(params)
    if not catalog.only:
        for entry in catalog.entries.values() if models else ():  # now, since no request may start a download
            pull(entry.model, entry.params)
        note(f"forerun: models: {', '.join(catalog.entries) or 'none yet. Get one with `forerun pull`.'}")
    return catalog


@click.command(cls=RayCommand)
@click.argument("models", nargs=-1, metavar="[MODEL]...", help="With none, all that `forerun list` shows.")
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", default=8080, help="0 takes any that is free.")
@click.option("--api-key", multiple=True, help="A key that clients may send; repeatable. By default FORERUN_API_KEY.")
@click.option("--api-key-file", type=PATH, help="A file of such keys, one on each line.")
@click.option("--no-api-key", is_flag=True, help="Listen beyond loopback without a key.")
@click.option("--allow-host", multiple=True, help="A name that clients may use for this server; repeatable.")
@click.option("--allow-origin", multiple=True, help="A site whose pages may call it; repeatable.")
@click.option(
    "--max-queue", type=POSITIVE, metavar="N", default=256, help="Sequences that may run or wait, for each model."
)
@click.option("--calibration", type=PATH, help="Temperatures for decisions, from `decide --fit`.")
@click.option("--replicas", type=POSITIVE, metavar="N", help="Copies of the model, on Ray Serve.")
@click.option("--system", "-sys", help="For chats with no system message.")
@think_flag
@ray_flag
@with_options(PoolParams)
@with_options(ModelParams)
@with_options(CallParams, only=_PRESETS)
def serve(
    models: Sequence[str],
    host: str,
    port: int,
    api_key: Sequence[str],
    api_key_file: Path | None,
    no_api_key: bool,
    allow_host: Sequence[str],
    allow_origin: Sequence[str],
    max_queue: int,
    calibration: Path | None,
    replicas: int | None,
    system: str | None,
    think: bool | None,
    ray: str | None,
    **options: Any,
) -> None:
    """Serve the OpenAI, Anthropic, Ollama and System One APIs, and a web page.

    Of several models, each is loaded when it is first asked for.
    Sampling flags apply to the requests that do not set their own.

    Example: forerun serve HuggingFaceTB/SmolLM2-360M-Instruct --quant q8_0
    """
    from forerun.server import listen
    from forerun.server.guards import Access
    from forerun.service.pool import ModelPool, PoolSettings
    from forerun.service.presets import Presets
    from forerun.service.service import Service

    sampling = subset(CallOptions, {name: options[name] for name in _PRESETS})
    CallParams.of(sampling)  # a bad flag should not wait for a request
    check_flags_for(models, options, on_ray=bool(replicas or ray))
    limits = PoolParams.among(options)
    keys = _api_keys(api_key, api_key_file)
    origins = tuple(origin.lower().rstrip("/") for origin in allow_origin)
    if bad := [origin for origin in origins if "://" not in origin]:
        raise ArgumentError(f"--allow-origin takes a whole origin such as http://localhost:3000, not {bad[0]!r}.")
    access = Access(keys, tuple(name.lower() for name in (host, *allow_host)), origins)
    machine = params_of(models[0], options) if len(models) == 1 else ModelParams.among(options)
    settings = PoolSettings(Presets(sampling, system, think), calibration_of(calibration), max_queue, limits, machine)
    with listen.bind(host, port, may_expose=bool(keys) or no_api_key) as bound:
        if not (replicas or ray):
            return listen.serve(Service(ModelPool(_catalog(models, options), settings)), bound, access)
        listen_on = bound.getsockname()[:2]  # Ray opens it again
    from forerun.cluster.connection import LOCAL
    from forerun.cluster.replicas import serve_replicas

    return serve_replicas(
        ray or LOCAL, replicas, models[0], machine, listen_on=listen_on, access=access, settings=settings
    )
