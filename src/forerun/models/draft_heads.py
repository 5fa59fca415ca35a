"""The table of the draft heads that come in files of their own, with layers of their own kind."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoint.checkpoint import Checkpoint
from forerun.models.auxiliary import DraftHead
from forerun.models.decoder import Decoder
from forerun.models.dflash import BlockHead
from forerun.models.dflash_files import block_type, read_block_head
from forerun.models.eagle3 import Eagle3, is_eagle3, read_eagle3
from forerun.models.gemma4_assistant import Assistant, is_assistant, read_assistant
from forerun.models.settings import Settings
from forerun.models.weights import Weights

Ids: TypeAlias = NDArray[np.int64] | None


class HeadKind(NamedTuple):
    title: str
    spec_type: str
    read: Callable[[Checkpoint], tuple[Checkpoint, Ids]]  # takes out its table of ids, which is no weight
    build: Callable[[Decoder, Settings, Weights, Ids], DraftHead]


_BLOCK_TITLES = {"draft-dflash": "DFlash head", "draft-dspark": "DSpark head", "draft-dflash2": "DFlash2 head"}


def head_kind(checkpoint: Checkpoint) -> HeadKind | None:
    if is_eagle3(checkpoint):
        return HeadKind("EAGLE-3 head", Eagle3.spec_type, read_eagle3, Eagle3)
    if is_assistant(checkpoint):
        return HeadKind("assistant", Assistant.spec_type, read_assistant, Assistant)
    if spec_type := block_type(checkpoint):
        return HeadKind(_BLOCK_TITLES[spec_type], spec_type, read_block_head, BlockHead)
    return None
