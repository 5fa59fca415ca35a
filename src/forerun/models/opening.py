"""Opens a model's files with what its family knows of them."""

import os

from forerun.checkpoint.checkpoint import Checkpoint
from forerun.checkpoint.source import read_checkpoint
from forerun.models import clef_files, dflash_files, eagle3, gemma4_assistant
from forerun.models.draft_heads import head_kind
from forerun.models.families import FAMILIES, check_config, find_family
from forerun.models.lora import with_lora


def open_checkpoint(model: str | os.PathLike[str], lora: str | os.PathLike[str] | None = None) -> Checkpoint:
    """A draft head that is alone in its files may name no family, so it is left for its model's to fix up."""
    layouts = [layout for family in FAMILIES.values() for layout in (family.gguf, *family.also_reads)]
    layouts += [clef_files.GGUF, eagle3.GGUF, dflash_files.GGUF, gemma4_assistant.GGUF]
    checkpoint = read_checkpoint(model, {layout.architecture: layout for layout in layouts}, check_config)
    family = find_family(checkpoint.config)
    if family is None or checkpoint.is_only_a_head or head_kind(checkpoint):
        return checkpoint
    checkpoint = family.fix_up(checkpoint)
    for adapter in (checkpoint.modelfile.adapter, lora):
        if adapter is not None:
            checkpoint = with_lora(checkpoint, adapter)
    return clef_files.with_joint_head(checkpoint)
