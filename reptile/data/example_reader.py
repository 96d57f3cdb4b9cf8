"""The one interface through which every stage preprocesses examples."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from reptile.data.parallel_reader import LazyInput, raise_first_error, read_inputs_or_errors
from reptile.data.preprocessors import Preprocessor
from reptile.errors import UserError

type LoaderSelector[T] = Callable[[Preprocessor], Callable[[Any], T]]
"""Returns a `load_*` method. A reader may pass it a variant of the caller's preprocessor."""


class ExampleReader:
    """Preprocesses examples on this machine's CPUs. Higher layers extend it to GPUs and Ray."""

    def __init__(self, process_count: int | None = None, thread_count: int = 1) -> None:
        """Create a reader.

        Args:
            process_count: The size of the pool that a long read starts. Default: the CPU count.
            thread_count: The number of decoding threads, if `process_count` is 1.
        """
        self._process_count = process_count
        self._decoding_thread_count = thread_count

    def select_device(self, preprocessor: Preprocessor) -> str:
        """Return where `preprocessor` runs: "cpu" or "gpu". Their tokens differ slightly."""
        return "cpu"

    def read_examples[T](
        self,
        preprocessor: Preprocessor,
        select_loader: LoaderSelector[T],
        inputs: Sequence[LazyInput],
    ) -> Iterator[T]:
        """Like `read_examples_or_errors`, but raise the `UserError` of the first invalid input."""
        return raise_first_error(self.read_examples_or_errors(preprocessor, select_loader, inputs))

    def read_examples_or_errors[T](
        self,
        preprocessor: Preprocessor,
        select_loader: LoaderSelector[T],
        inputs: Sequence[LazyInput],
    ) -> Iterator[T | UserError]:
        """Prepare a preprocessor, and load inputs with it in order.

        Args:
            preprocessor: The preprocessor for this kind of input.
            select_loader: Selects the method that loads each input.
            inputs: The inputs to read.

        Returns:
            An iterator of each input's result, or of the error that it raised.
        """
        preprocessor.prepare()
        return read_inputs_or_errors(
            inputs, select_loader(preprocessor), self._process_count, self._decoding_thread_count
        )


CPU_READER = ExampleReader()
