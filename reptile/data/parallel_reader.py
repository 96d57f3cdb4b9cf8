"""Ordered, parallel conversion of many inputs, with a bounded number of results in memory."""

import multiprocessing
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from loky import ProcessPoolExecutor

from reptile.data.imaging.decoding import ImageInput
from reptile.data.remote_files import RemoteFile
from reptile.errors import UserError
from reptile.system.process import get_cpu_count

_MIN_PARALLEL_SECONDS = 0.6  # of remaining work; starting the processes takes about half of this
_MIN_SECONDS_PER_INPUT = 5e-5  # below this, pickling an input costs as much as converting it
_MIN_TIMED_INPUTS = 2
_SECONDS_PER_BATCH = 0.1
_PENDING_BATCHES_PER_PROCESS = 3
_CONCURRENT_DOWNLOADS = 16  # in each process; a small object's time is mostly latency


class LazyInput(NamedTuple):
    """An image or a feature vector that is read only when it is converted.

    Attributes:
        name: The name used in messages, usually a path.
        content: The input, or a picklable function that returns it.
    """

    name: str
    content: ImageInput | Callable[[], ImageInput]

    def load[T](self, convert: Callable[[ImageInput], T]) -> T:
        """Read the content and convert it.

        Args:
            convert: Applied to the content. It raises ValueError for an invalid input.

        Returns:
            The result of `convert`.

        Raises:
            UserError: If the input is unreadable or invalid. The message includes `name`.
        """
        try:
            content = self.content() if callable(self.content) else self.content
            return convert(content)
        except ValueError as error:
            raise UserError(f"Cannot use {self.name}: {error}. Fix or remove it.") from error


def read_inputs[T](inputs: Sequence[LazyInput], convert: Callable[[ImageInput], T]) -> Iterator[T]:
    """Convert inputs in order, and stop at the first invalid one.

    Args:
        inputs: The inputs to read.
        convert: A picklable function, applied to the content of each input.

    Returns:
        An iterator of the result for each input.

    Raises:
        UserError: While iterating, if an input is unreadable or invalid.
    """
    return raise_first_error(read_inputs_or_errors(inputs, convert))


def raise_first_error[T](results: Iterable[T | UserError]) -> Iterator[T]:
    """Yield `results` up to the first that is a `UserError`, and raise that."""
    for result in results:
        if isinstance(result, UserError):
            raise result
        yield result


def read_inputs_or_errors[T](
    inputs: Sequence[LazyInput],
    convert: Callable[[ImageInput], T],
    process_count: int | None = None,
    thread_count: int = 1,
) -> Iterator[T | UserError]:
    """Convert inputs in order, in a process pool if the first few show that it is faster.

    Args:
        inputs: The inputs to read.
        convert: A picklable function, applied to the content of each input.
        process_count: The size of the pool; 1 never starts one. Default: the CPU count.
        thread_count: The number of converting threads, if no pool can start.

    Yields:
        For each input, its result or the error that it raised.
    """
    process_count = process_count or get_cpu_count()
    if process_count == 1 or multiprocessing.current_process().daemon:
        yield from _read_in_process(inputs, convert, thread_count)
        return
    elapsed_seconds = 0.0
    for index, lazy_input in enumerate(inputs):
        timed_count = index - 1  # the first input includes the time of lazy imports
        if timed_count >= _MIN_TIMED_INPUTS:
            seconds_per_input = elapsed_seconds / timed_count
            if _is_pool_faster(seconds_per_input, len(inputs) - index):
                batch_size = 1 + int(_SECONDS_PER_BATCH / seconds_per_input)
                if isinstance(lazy_input.content, RemoteFile):
                    batch_size = max(batch_size, _CONCURRENT_DOWNLOADS)
                yield from _read_in_pool(inputs[index:], convert, batch_size, process_count)
                return
        start_time = time.perf_counter()
        result = _read_input(lazy_input, convert)
        if index > 0:
            elapsed_seconds += time.perf_counter() - start_time
        yield result


def _is_pool_faster(seconds_per_input: float, remaining_count: int) -> bool:
    remaining_seconds = seconds_per_input * remaining_count
    return seconds_per_input > _MIN_SECONDS_PER_INPUT and remaining_seconds > _MIN_PARALLEL_SECONDS


def _read_in_pool[T](
    inputs: Sequence[LazyInput],
    convert: Callable[[ImageInput], T],
    batch_size: int,
    process_count: int,
) -> Iterator[T | UserError]:
    # Unlike the standard library's pool, loky's does not import the user's script again.
    pool = ProcessPoolExecutor(process_count, env={"OPENBLAS_NUM_THREADS": "1"})
    pending: deque[Future[list[T | UserError]]] = deque()
    try:
        for start in range(0, len(inputs), batch_size):
            pending.append(pool.submit(_read_batch, inputs[start : start + batch_size], convert))
            if len(pending) > _PENDING_BATCHES_PER_PROCESS * process_count:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(kill_workers=True)


def _read_batch[T](
    inputs: Sequence[LazyInput], convert: Callable[[ImageInput], T]
) -> list[T | UserError]:
    return list(_read_in_process(inputs, convert, thread_count=1))


def _read_in_process[T](
    inputs: Sequence[LazyInput], convert: Callable[[ImageInput], T], thread_count: int
) -> Iterator[T | UserError]:
    available_inputs: Iterable[LazyInput | UserError] = inputs
    if any(isinstance(lazy_input.content, RemoteFile) for lazy_input in inputs):
        available_inputs = _map_concurrently(_download_input, inputs, _CONCURRENT_DOWNLOADS)
    read_input = partial(_read_input, convert=convert)
    if thread_count == 1:
        return map(read_input, available_inputs)
    return _map_concurrently(read_input, available_inputs, thread_count)


def _map_concurrently[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int
) -> Iterator[R]:
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, items, buffersize=4 * thread_count)


def _download_input(lazy_input: LazyInput) -> LazyInput | UserError:
    return _read_input(lazy_input, partial(LazyInput, lazy_input.name))


def _read_input[T](
    lazy_input: LazyInput | UserError, convert: Callable[[ImageInput], T]
) -> T | UserError:
    if isinstance(lazy_input, UserError):
        return lazy_input
    try:
        return lazy_input.load(convert)
    except UserError as error:
        return error
