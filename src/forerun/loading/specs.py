"""Opens a model and whatever drafts for it."""

import os
import warnings
from collections.abc import Callable

from forerun.checkpoint.checkpoint import Checkpoint
from forerun.checkpoint.head_places import is_to_download
from forerun.checkpoint.source import parse_name
from forerun.errors import ArgumentError, ForerunWarning
from forerun.loading.finding import with_found_head
from forerun.loading.pairing import check_tokenizer, head_type, with_head
from forerun.models.auxiliary import DraftHead
from forerun.models.families import for_context
from forerun.models.model_spec import ModelSpec
from forerun.models.opening import open_checkpoint
from forerun.options.params import ModelParams
from forerun.runner.model import no_head
from forerun.speculation.choice import NEEDS, no_weights, requested_types, serves
from forerun.system import share_malloc_arenas
from forerun.text.template_files import read_template

_KINDS = NEEDS | {"draft-simple": "a whole model", "draft-mtp": "an MTP head"}


def _kind_of(other: Checkpoint, kinds: list[str], params: ModelParams) -> str:
    """The type that the file serves, if it is wanted. A whole model lends its head if only that is."""
    lends_head = "draft-mtp" in kinds and "draft-simple" not in kinds and bool(other.head.tensors)
    kind = head_type(other) or ("draft-mtp" if lends_head else "draft-simple")
    is_missing = any(name in NEEDS and not serves(kind, name) for name in kinds)
    is_wanted = any(name == "auto" or serves(kind, name) for name in kinds)
    if is_missing or not is_wanted or (kind == "draft-mtp" and params.use_mtp is False):
        raise ArgumentError(f"{other.name} is {_KINDS[kind]}, which only spec_type {kind} or auto can draft with.")
    return kind


def _check_heads(target: ModelSpec, kinds: list[str]) -> None:
    own = [each.spec_type for each in target.auxiliaries if isinstance(each, DraftHead)]
    for kind in kinds:
        if kind in _KINDS and kind != "draft-simple" and not any(serves(each, kind) for each in own):
            raise no_head(target.head_finding) if kind == "draft-mtp" else no_weights(kind)


def open_models(
    model: str | os.PathLike[str], params: ModelParams, open_target: Callable[[], Checkpoint] | None = None
) -> list[ModelSpec]:
    """The target, with the heads that may be used; then the draft model, if there is one."""
    share_malloc_arenas()  # the tokenizer is read on a thread, and a batch has opened no back end yet
    draft, quant = params.draft_model, params.quant
    names = [kind for kind in requested_types(params) if isinstance(kind, str)]
    if draft is None and "draft-simple" in names:
        raise no_weights("draft-simple")
    if draft is not None and not any(name == "auto" or name in _KINDS for name in names):
        message = f"spec_type {','.join(names) or 'none'} uses no draft model, so {draft} is not loaded."
        warnings.warn(message, ForerunWarning, stacklevel=4)
        draft = None
    for name in filter(None, (draft, params.lora)):
        parse_name(name)  # a mistyped path should not wait for the target's download
    template = read_template(params.chat_template) if params.chat_template else None
    is_new = is_to_download(model)
    checkpoint = for_context(open_target() if open_target else open_checkpoint(model, params.lora), params.ctx_size)
    other = None if draft is None else for_context(open_checkpoint(draft), params.ctx_size)
    kind = other and _kind_of(other, names, params)
    skip_head = ""
    if kind == "draft-mtp":
        skip_head = "another was given"
    elif params.use_mtp is False:
        skip_head = "use_mtp=False left it out"
    target = ModelSpec.of(checkpoint, quant, skip_head=skip_head, chat_template=template)
    models = [target]
    if other and kind == "draft-simple":
        models.append(ModelSpec.of(other, quant, skip_head="it only drafts"))
        check_tokenizer(target, other, models[1].tokenizer)
    elif other:
        models[0] = with_head(target, other, quant)
    elif params.spec_draft_model is None:
        models[0] = with_found_head(target, params, is_new=is_new)
    _check_heads(models[0], names)
    return models
