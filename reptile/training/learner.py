"""`Learner`: one meta-step at a time, on episodes from the caller's own loop."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from reptile import __version__
from reptile.algorithm.meta_optimizer import MetaState
from reptile.algorithm.meta_step import run_meta_step
from reptile.backend.predictor import create_predictor
from reptile.config import Recipe
from reptile.data.encoder.weights import TOKEN_SPEC
from reptile.data.fingerprints import compute_fingerprints
from reptile.data.input_spec import InputSpec
from reptile.data.preprocessors import create_preprocessor
from reptile.data.preprocessors.detection import infer_input_spec
from reptile.data.sources.arrays import to_lazy_inputs
from reptile.errors import UserError, format_list
from reptile.evaluation.classification import calibrate_on_examples
from reptile.modeling.builtin_models import DEFAULT_MODEL_NAMES
from reptile.modeling.heads import create_classification_head
from reptile.modeling.model import Model, Provenance
from reptile.sampling.batches import (
    InnerLoopBatches,
    create_batch_indexer,
    make_classification_batches,
)
from reptile.sampling.episode import Episode
from reptile.system.arrays import AnyArray, IndexArray
from reptile.system.log import suppress_messages
from reptile.system.rng import RandomStream, create_rng
from reptile.training.adjustments import MIN_PROTOTYPICAL_SHOTS, Adjustment, OnConflict
from reptile.training.plan import KerasModel, get_backbone_settings, read_backbone_weights
from reptile.training.recipe_resolution import RecipeRequest

logger = logging.getLogger(__name__)

# The model is calibrated on the most recent classes.
_CALIBRATION_CLASS_COUNT = 64
_CALIBRATION_EXAMPLES_PER_CLASS = 10
_CALIBRATION_EPISODE_COUNT = 20

# A Learner neither samples tasks nor validates, and its model's recipe records that.
_UNUSED_SETTINGS = {
    "task.grouped": 0.0,
    "augment.rotated_classes": False,
    "augment.mirrored_classes": False,
    "evaluation.validations": 0,
    "data.split": None,
}


@dataclass(frozen=True)
class _EpisodeTaskSampler:
    """A `TaskSampler` over the (inputs, labels) of one meta-step's episodes."""

    tasks: Sequence[tuple[AnyArray, IndexArray]]
    recipe: Recipe

    def sample_task(self, step: int, task_index: int) -> InnerLoopBatches:
        recipe = self.recipe
        inputs, labels = self.tasks[task_index]
        batch_indexer = create_batch_indexer(
            recipe.network.objective,
            steps=recipe.inner.steps,
            shots=_compute_shots(recipe, labels),
            batch_size=recipe.inner.batch_size,
        )
        rng = create_rng(recipe.seed, RandomStream.TASKS, step, task_index)
        permutation = rng.permutation(len(labels))
        batch_indices = permutation[batch_indexer.make_batch_indices(labels[permutation], rng)]
        return make_classification_batches(inputs, labels, batch_indices, recipe.augment, rng)


class Learner:
    """The meta-step of `train`, in this process and without Ray.

    The recipe is resolved and the network built at the first step, to suit its episodes.

    Example:
        >>> learner = Learner(steps=50)
        >>> for _ in range(50):
        ...     loss = learner.step(loader.batch(2))
        >>> learner.model.save("model.h5")
    """

    def __init__(
        self,
        recipe: str | Path | None = None,
        *,
        steps: int | None = None,
        settings: Mapping[str, Any] | None = None,
        backbone: KerasModel | None = None,
        quiet: bool = False,
    ) -> None:
        """Validate the settings.

        Args:
            recipe: A built-in recipe or a TOML file. Default: the one for the input type.
            steps: Number of meta-steps over which the meta learning rate decays.
            settings: Settings that replace the recipe's, by dotted key.
            backbone: A Keras model that replaces the recipe's network. If it is built, training
                starts from its weights.
            quiet: Whether to hide messages.

        Raises:
            UserError: If a setting or the backbone is invalid.
        """
        overrides = {**(settings or {}), **get_backbone_settings(backbone)}
        if steps is not None:
            overrides["meta.steps"] = steps
        self._request = RecipeRequest(recipe, overrides)
        self._request.reject_invalid_settings(is_table=False)
        self._data_config = self._request.resolve_data_config()
        self._backbone_weights = read_backbone_weights(backbone)
        self._quiet = quiet
        self._state: MetaState | None = None
        self._cached_model: Model | None = None
        self._fingerprints_by_class: dict[Any, np.uint64] = {}
        self._recent_inputs_by_class: dict[Any, AnyArray] = {}  # least recently seen first

    def step(self, episodes: Episode | Sequence[Episode]) -> float:
        """Adapt to each episode, and take one meta-step.

        A task is all of an episode's examples: Reptile needs no separate query set.

        Args:
            episodes: One episode, stacked episodes, or a sequence of episodes.

        Returns:
            The mean inner-loop loss.

        Raises:
            UserError: If there are no episodes, they do not fit the network, or the meta learning
                rate has decayed to 0.
            RunError: If the update is not finite.
        """
        from reptile.backend.executor import LocalExecutor

        episodes = episodes.unstack() if isinstance(episodes, Episode) else list(episodes)
        if not episodes:
            raise UserError("A meta-step needs at least one episode; got none.")
        with suppress_messages(enabled=self._quiet):
            state = self._state or self._initialize_network(episodes)
            config = self._recipe.meta
            if state.step >= config.steps and not config.final_rate:
                raise UserError(
                    f"The meta learning rate is 0 after {state.step} steps. "
                    "Increase Learner's steps."
                )
            tasks = [self._prepare_task(episode) for episode in episodes]
            task_sampler = _EpisodeTaskSampler(tasks, self._recipe)
            executor = LocalExecutor(self._inner_loop, task_sampler, len(tasks))
            self._state, loss = run_meta_step(state, executor, config)
        self._cached_model = None
        return loss

    @property
    def model(self) -> Model:
        """The current model, calibrated on the most recent classes. It needs at least one step."""
        if self._state is None:
            raise UserError("There is no model before the first step. Call step first.")
        if self._cached_model is None:
            with suppress_messages(enabled=self._quiet):
                self._cached_model = self._create_calibrated_model(self._state)
        return self._cached_model

    def _initialize_network(self, episodes: Sequence[Episode]) -> MetaState:
        from reptile.backend.vectorized_inner_loop import create_inner_loop

        self._input_spec = self._infer_input_spec(episodes[0])
        self._preprocessor = create_preprocessor(self._input_spec)
        episode_rule = partial(self._match_episode_settings, episodes=episodes)
        self._recipe = self._request.resolve(self._input_spec, [episode_rule])
        self._inner_loop = create_inner_loop(self._recipe, self._input_spec.shape)
        parameters = self._inner_loop.create_initial_parameters()
        if self._preprocessor.is_pretrained:
            pretrained_model = Model.load(DEFAULT_MODEL_NAMES["photo"])
            parameters = parameters._replace(weights=pretrained_model.parameters.weights)
        if self._backbone_weights:
            parameters = self._backbone_weights.insert_into(parameters)
        return MetaState.create(parameters, self._recipe.meta)

    def _infer_input_spec(self, episode: Episode) -> InputSpec:
        if episode.preprocessing and episode.preprocessing.table:
            raise UserError("Learner supports classification only. For a table, use reptile.train.")
        if self._data_config.encoder:
            return TOKEN_SPEC
        if episode.preprocessing:
            return episode.preprocessing
        inputs = episode.support_inputs
        if inputs.ndim == 2:
            return InputSpec(kind="features", shape=inputs.shape[1:])
        return infer_input_spec(to_lazy_inputs(inputs), self._data_config)

    def _match_episode_settings(
        self, recipe: Recipe, episodes: Sequence[Episode]
    ) -> list[Adjustment]:
        """Record the task sizes of the first meta-step, which the caller's episodes determine."""
        labels = np.concatenate([episodes[0].support_labels, episodes[0].query_labels])
        settings = _UNUSED_SETTINGS | {
            "meta.batch_size": len(episodes),
            "task.shots": _compute_shots(recipe, labels),
        }
        if not recipe.network.has_output_layer:
            settings["task.ways"] = max(2, len(np.unique(labels)))
        user_overrides = self._request.user_overrides
        ignored_keys = [
            key for key, value in settings.items() if user_overrides.get(key, value) != value
        ]
        if ignored_keys:
            logger.warning(
                "Learner uses its episodes as given, so it ignores %s.", format_list(ignored_keys)
            )
        return [
            Adjustment(key, value, None, OnConflict.OVERRIDE) for key, value in settings.items()
        ]

    def _prepare_task(self, episode: Episode) -> tuple[AnyArray, IndexArray]:
        """Return the episode's network inputs and labels from 0, and record its classes."""
        inputs = np.concatenate([episode.support_inputs, episode.query_inputs])
        fingerprints = episode.marks
        if episode.preprocessing != self._input_spec:
            inputs, fingerprints = self._preprocessor.load_inputs(to_lazy_inputs(inputs))
        episode_labels = np.concatenate([episode.support_labels, episode.query_labels])
        _, first_indices, labels = np.unique(episode_labels, return_index=True, return_inverse=True)
        ways = len(first_indices)
        create_classification_head(self._recipe).validate_way_count(ways)

        if fingerprints is None:
            class_fingerprints = compute_fingerprints(inputs[first_indices])
        else:
            class_fingerprints = fingerprints[first_indices]
        for label, class_name in enumerate(episode.classes.tolist()[:ways]):
            self._fingerprints_by_class[class_name] = class_fingerprints[label]
            self._retain_for_calibration(class_name, inputs[labels == label])
        return inputs, labels

    def _retain_for_calibration(self, class_name: Any, inputs: AnyArray) -> None:
        recent_inputs = self._recent_inputs_by_class
        recent_inputs.pop(class_name, None)  # moves a known class to the end
        recent_inputs[class_name] = inputs[:_CALIBRATION_EXAMPLES_PER_CLASS]
        if len(recent_inputs) > _CALIBRATION_CLASS_COUNT:
            del recent_inputs[next(iter(recent_inputs))]

    def _create_calibrated_model(self, state: MetaState) -> Model:
        model = Model(
            recipe=self._recipe,
            preprocessing=self._input_spec,
            provenance=Provenance(
                source="episodes", is_synthetic=False, data_sha256="", release=__version__
            ),
            step=state.step,
            parameters=state.parameters,
            fingerprints=np.array(sorted(self._fingerprints_by_class.values()), np.uint64),
        )
        class_inputs = list(self._recent_inputs_by_class.values())
        labels = np.arange(len(class_inputs)).repeat([len(inputs) for inputs in class_inputs])
        predictor = create_predictor(model, thread_count=1)
        return calibrate_on_examples(
            model, predictor, np.concatenate(class_inputs), labels, _CALIBRATION_EPISODE_COUNT
        )


def _compute_shots(recipe: Recipe, labels: AnyArray) -> int:
    """Return the `task.shots` at which the inner loop uses all of a task's examples."""
    shots = int(np.unique(labels, return_counts=True)[1].max())
    if recipe.network.objective == "prototypical":  # each inner step takes new examples
        shots = math.ceil(shots / recipe.inner.steps)
    return max(MIN_PROTOTYPICAL_SHOTS, shots)
