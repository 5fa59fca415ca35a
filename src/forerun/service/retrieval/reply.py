"""The response to many texts that are each read once."""

from collections.abc import Callable, Sequence

from forerun.retrieval.pooling import Pooled
from forerun.service.errors import ApiError
from forerun.service.reply import Json, Reply

MAX_TEXTS = 8192


def check_count(texts: Sequence[object], field: str) -> None:
    if len(texts) > MAX_TEXTS:
        raise ApiError(400, f"{field} may have at most {MAX_TEXTS:,} texts. Send them in parts.", param=field)


class PooledReply(Reply):
    """`describe` is given the number of tokens that were read."""

    queues_as_one = True

    def __init__(self, requests: Sequence[Pooled], describe: Callable[[int], Json]) -> None:
        super().__init__(requests)
        self._describe = describe

    def whole(self) -> Json:
        return self._describe(sum(request.length for request in self.requests))


def reply_to(requests: Sequence[Pooled], describe: Callable[[int], Json]) -> Reply | Json:
    return PooledReply(requests, describe) if requests else describe(0)
