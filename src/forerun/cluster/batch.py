"""Answers a batch on Ray Data. The driver alone reads the input and writes the results."""

import contextlib
import logging
import pickle
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from forerun.cluster.connection import Loading, connected, share_of
from forerun.errors import ForerunError, InternalError
from forerun.jobs.batch.answerer import Answerer
from forerun.jobs.batch.items import Answering, Item, Outcome
from forerun.jobs.batch.settings import BatchParams
from forerun.service.catalog import Entry

_TASK_ITEMS = 64  # what a worker that dies can lose
# A dataset is held whole, and its workers load the model anew, so a huge input goes in parts.
_DATASET_BYTES = 256 << 20


def _from_worker(error: ForerunError) -> ForerunError:
    kind = InternalError if isinstance(error, InternalError) else ForerunError
    return kind(f"On a worker: {error}")


class _Worker:
    def __init__(self, loading: Loading, cpus: int, params: BatchParams) -> None:
        self._answerer: Answerer | ForerunError
        try:
            self._answerer = Answerer([loading.entry(cpus)], params)
        except ForerunError as error:  # Ray would only try again
            self._answerer = _from_worker(error)

    def __call__(self, row: Mapping[str, bytes]) -> dict[str, bytes]:
        return {"outcomes": pickle.dumps(self._outcomes(pickle.loads(row["items"])))}

    def _outcomes(self, items: list[Item]) -> list[Outcome | ForerunError]:
        """An error comes last, and stops the driver."""
        if isinstance(self._answerer, ForerunError):
            return [self._answerer]
        outcomes: list[Outcome | ForerunError] = []
        try:
            outcomes.extend(self._answerer.answers(items, lambda: None))
        except ForerunError as error:
            outcomes.append(_from_worker(error))
        return outcomes


def _next_tasks(items: Iterator[Item]) -> list[dict[str, bytes]]:
    tasks, size = [], 0
    while size < _DATASET_BYTES and (some := list(islice(items, _TASK_ITEMS))):
        tasks.append({"items": pickle.dumps(some)})
        size += len(tasks[-1]["items"])
    return tasks


def _outcomes_of(dataset: Any) -> Iterator[Outcome | ForerunError]:
    try:
        for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for outcomes in batch["outcomes"].to_pylist():
                yield from pickle.loads(outcomes)
    except Exception as error:  # Ray has given up on its own retries, and its errors share no class
        cause = str(error).strip().rpartition("\n")[2]
        raise InternalError(
            f"Ray failed ({type(error).__name__}: {cause:.300}). The same command goes on from the last result."
        ) from None


@contextlib.contextmanager
def answering_on_ray(address: str, entry: Entry, params: BatchParams) -> Iterator[Answering]:
    loading = Loading.checked(entry.model, entry.params)
    with connected(address) as nodes:
        import ray.data

        cpus, workers = share_of(nodes, entry.params.threads, None)
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order, context.enable_progress_bars = True, False
        context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        logging.getLogger("forerun").info("on Ray: %d × %d CPUs", workers, cpus)

        def answers(items: Iterable[Item], on_finished: Callable[[], None]) -> Generator[Outcome, None, None]:
            source = iter(items)
            while tasks := _next_tasks(source):
                pool = ray.data.ActorPoolStrategy(
                    min_size=1, max_size=workers, initial_size=min(workers, len(tasks)), max_tasks_in_flight_per_actor=1
                )
                dataset = ray.data.from_items(tasks, override_num_blocks=len(tasks)).map(
                    _Worker, fn_constructor_args=(loading, cpus, params), compute=pool, num_cpus=cpus
                )
                for outcome in _outcomes_of(dataset):
                    if isinstance(outcome, ForerunError):
                        raise outcome
                    yield outcome
                    on_finished()

        yield answers
