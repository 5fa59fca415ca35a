"""From the text around a gap to a request, for every dialect that can ask for that."""

from collections.abc import Sequence
from dataclasses import replace

from forerun.engine.builder import TokenizedPrompt
from forerun.engine.generation import Generation
from forerun.options.params import CallParams
from forerun.service.errors import ApiError
from forerun.service.served import ServedModel
from forerun.text.infill import OtherFile, infill_ends, infill_markers, infill_prompt
from forerun.text.messages import mended

_ROOM_FOR_A_REPLY = 256  # that other files must leave, unless the request says how long it may be


def infill_generation(
    model: ServedModel,
    params: CallParams,
    prefix: str,
    suffix: str,
    others: Sequence[OtherFile] = (),
    kind: type[Generation] = Generation,
) -> Generation:
    runtime, tokenizer = model.runtime, model.runtime.tokenizer
    if infill_markers(tokenizer) is None:
        message = f"{runtime.name} has no tokens for filling in the middle, so it takes no suffix. Use a code model."
        raise ApiError(400, message, param="suffix")
    prefix, suffix = mended(prefix), mended(suffix)
    tokenizer.refuse_beyond(prefix + suffix, runtime.ctx_size)
    room = runtime.ctx_size - min(params.max_tokens or _ROOM_FOR_A_REPLY, runtime.ctx_size // 2)
    ids = infill_prompt(tokenizer, prefix, suffix, [OtherFile(*map(mended, other)) for other in others], room)
    stops = (*(params.stop or ()), *infill_ends(tokenizer))
    return runtime.builder.generation(TokenizedPrompt(ids), replace(params, stop=stops), kind)
