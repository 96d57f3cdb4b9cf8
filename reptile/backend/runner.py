"""Runners preprocess examples and run networks for every stage but training."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import override

from reptile.backend.device import Device, resolve_device, validate_device
from reptile.backend.predictor import LocalPredictor, create_predictor
from reptile.data.example_reader import ExampleReader, LoaderSelector
from reptile.data.parallel_reader import LazyInput
from reptile.data.preprocessors import EncoderPreprocessor, Preprocessor
from reptile.errors import UserError, validate_integer
from reptile.modeling.model import Model
from reptile.modeling.predictor import EpisodeInputs
from reptile.system.arrays import AnyArray, Float32Array

logger = logging.getLogger(__name__)

type InputFunction[T] = Callable[[LocalRunner, Sequence[LazyInput]], Iterable[T]]
"""Computes one result for each of some inputs, independently of the others."""


class Runner(ExampleReader, ABC):
    """An `ExampleReader` and a `Predictor` for any model, on this machine or on a cluster."""

    _reported_device: Device | None = None

    @abstractmethod
    def map_inputs[T](
        self, function: InputFunction[T], inputs: Sequence[LazyInput], preprocessor: Preprocessor
    ) -> Iterable[T]:
        """Apply a function that reads inputs and runs a network on them.

        Args:
            function: A picklable function. It may be called on any consecutive part of `inputs`.
            inputs: The inputs.
            preprocessor: The preprocessor with which `function` reads them.

        Returns:
            The result for each input, in order, computed as they are consumed.
        """

    @abstractmethod
    def compute_outputs(self, model: Model, inputs: AnyArray) -> Float32Array:
        """Run `model` on each of `inputs`, as `Predictor.compute_outputs` describes."""

    @abstractmethod
    def predict_episodes(
        self, model: Model, episodes: Sequence[EpisodeInputs]
    ) -> list[Float32Array]:
        """Adapt `model` to each episode, as `Predictor.predict_episodes` describes."""

    def report_device(self, device: Device | None = None) -> None:
        """Log `device` unless it was the last one logged. None logs the CPU, if nothing was."""
        device = device or self._reported_device or "cpu"
        if device != self._reported_device:
            self._reported_device = device
            logger.info("Device: %s.", device.upper())


class LocalRunner(Runner):
    """A thread-safe runner that uses this machine, and no Ray."""

    def __init__(
        self, device: str = "auto", worker_count: int | None = None, decoding_thread_count: int = 1
    ) -> None:
        """Create a runner. With "auto", the device is chosen when a network first runs.

        Args:
            device: "auto", "cpu" or "gpu".
            worker_count: The number of decoding processes, and of threads that run a network.
                Default: the CPU count.
            decoding_thread_count: The number of decoding threads, if `worker_count` is 1.

        Raises:
            UserError: If an argument is invalid, or `device` is "gpu" and none is usable.
        """
        validate_runner_options(device, worker_count)
        super().__init__(worker_count, decoding_thread_count)
        self._requested_device = device
        self._worker_count = worker_count
        # One attribute, so that a concurrent reader never sees a model with another's predictor.
        self._predictor_cache: tuple[Model, LocalPredictor] | None = None
        if device == "gpu":
            resolve_device(device)

    @cached_property
    def device(self) -> Device:
        """The device that runs networks."""
        device = resolve_device(self._requested_device)
        self.report_device(device)
        return device

    def get_predictor(self, model: Model) -> LocalPredictor:
        """Return a predictor for `model`, reusing the last one to avoid recompilation."""
        if self._predictor_cache is not None:
            cached_model, predictor = self._predictor_cache
            if cached_model.has_same_network(model):
                return predictor
        predictor = create_predictor(model, self._worker_count, self.device)
        self._predictor_cache = (model, predictor)
        return predictor

    @override
    def select_device(self, preprocessor: Preprocessor) -> Device:
        return self.device if preprocessor.is_pretrained else "cpu"

    @override
    def read_examples_or_errors[T](
        self,
        preprocessor: Preprocessor,
        select_loader: LoaderSelector[T],
        inputs: Sequence[LazyInput],
    ) -> Iterator[T | UserError]:
        if self.select_device(preprocessor) == "cpu":
            return super().read_examples_or_errors(preprocessor, select_loader, inputs)
        from reptile.backend.photo_encoder import encode_deferred_examples

        assert isinstance(preprocessor, EncoderPreprocessor)
        decoder = replace(preprocessor, defers_encoding=True)
        return encode_deferred_examples(
            super().read_examples_or_errors(decoder, select_loader, inputs)
        )

    @override
    def map_inputs[T](
        self, function: InputFunction[T], inputs: Sequence[LazyInput], preprocessor: Preprocessor
    ) -> Iterable[T]:
        return function(self, inputs)

    @override
    def compute_outputs(self, model: Model, inputs: AnyArray) -> Float32Array:
        return self.get_predictor(model).compute_outputs(model, inputs)

    @override
    def predict_episodes(
        self, model: Model, episodes: Sequence[EpisodeInputs]
    ) -> list[Float32Array]:
        return self.get_predictor(model).predict_episodes(model, episodes)


def validate_runner_options(device: str, worker_count: int | None) -> None:
    """Raise `UserError` if `device` or `worker_count` is invalid."""
    validate_device(device)
    if worker_count is not None:
        validate_integer("workers", worker_count, minimum=1)
