"""Pairs a model with what drafts for it, and refuses a bad pair before any weights are read."""

from forerun.checkpoint.checkpoint import Checkpoint
from forerun.errors import ArgumentError
from forerun.models.draft_heads import head_kind
from forerun.models.model_spec import ModelSpec
from forerun.models.mtp import MtpHead
from forerun.runner.trained_head import check_trained_for
from forerun.text.loading import load_tokenizer
from forerun.text.tokenizer import Tokenizer

_EXTRA_TOKENS = 128
_PADDING_ROWS = 1024


def check_tokenizer(target: ModelSpec, other: Checkpoint, tokenizer: Tokenizer) -> None:
    """Ids that only one of them has are harmless: they are never passed to the other."""
    ours, theirs = target.tokenizer.spellings(), tokenizer.spellings()
    rows, their_rows = target.network.config.vocab_size, other.config.get("vocab_size")
    if (token := min((t for t in ours.keys() & theirs.keys() if ours[t] != theirs[t]), default=None)) is not None:
        why = f"token {token} is {theirs[token]!r} in one and {ours[token]!r} in the other"
    elif ours and theirs and abs(len(ours) - len(theirs)) > _EXTRA_TOKENS:
        why = f"{len(theirs):,} tokens against {len(ours):,}"
    elif not (ours and theirs) and type(their_rows) is int and abs(rows - their_rows) > _PADDING_ROWS:
        why = f"{their_rows:,} tokens against {rows:,}"
    else:
        return
    raise ArgumentError(
        f"{other.name} cannot draft for {target.checkpoint.name}: their tokenizers differ ({why}). "
        "Use a drafter that was made for this family."
    )


def head_type(other: Checkpoint) -> str | None:
    """The spec_type that drafts with it. None for a whole model."""
    if kind := head_kind(other):
        return kind.spec_type
    return MtpHead.spec_type if other.is_only_a_head else None


def with_head(target: ModelSpec, other: Checkpoint, quant: str | None) -> ModelSpec:
    """The head is the last of its auxiliaries. A whole model lends its MTP head."""
    check_trained_for(other, target)
    check_tokenizer(target, other, load_tokenizer(other, target.network.config.vocab_size))
    if kind := head_kind(other):
        return target.with_draft_head(other, kind, quant)
    return target.with_head_from(other, quant)
