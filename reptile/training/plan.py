"""The training plan: a run's data, recipe and initial weights, validated before Ray starts."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from reptile import __version__
from reptile.algorithm.meta_optimizer import Parameters
from reptile.config import DataConfig, Recipe, collect_user_overrides
from reptile.data.fingerprints import Fingerprints, select_class_fingerprints
from reptile.data.input_spec import InputSpec
from reptile.data.preprocessors import create_preprocessor
from reptile.data.sources.base import DataSource
from reptile.data.store import Store
from reptile.data.store_builder import is_regression_source
from reptile.data.store_cache import is_hdf5_path, open_or_build_store
from reptile.errors import UserError
from reptile.modeling.builtin_models import DEFAULT_MODEL_NAMES
from reptile.modeling.model import Model, Provenance
from reptile.system.files import PathLike
from reptile.training.recipe_resolution import RecipeRequest

if TYPE_CHECKING:
    import keras

    from reptile.backend.custom_backbone import BackboneWeights

type KerasModel = keras.Model  # lazy, so that a signature can be inspected without TensorFlow

RUN_HASH_LENGTH = 6  # hexadecimal digits in a default run directory's name


@dataclass(frozen=True)
class TrainingPlan:
    """Everything that determines a run's result.

    Attributes:
        recipe_name: The built-in recipe's name, or the stem of the recipe file.
        recipe: The resolved recipe.
        store: The data, with the network's inputs as `inputs`.
        initial_model: The model to start from, or None for a random initialization.
        custom_modules: Modules that define a custom backbone's layers, for workers to import.
        backbone_weights: The weights of a custom backbone that was already built.
    """

    recipe_name: str
    recipe: Recipe
    store: Store
    initial_model: Model | None
    custom_modules: tuple[str, ...]
    backbone_weights: BackboneWeights | None

    @property
    def provenance(self) -> Provenance:
        """The data and initial weights, as the run's models record them."""
        initial_weights_sha256 = None
        if self.initial_model:
            initial_weights_sha256 = self.initial_model.weights_sha256
        elif self.backbone_weights:
            initial_weights_sha256 = self.backbone_weights.sha256
        return Provenance(
            source=self.store.source,
            is_synthetic=self.store.is_synthetic,
            data_sha256=self.store.data_sha256,
            initial_weights_sha256=initial_weights_sha256,
            release=__version__,
        )

    @property
    def training_fingerprints(self) -> Fingerprints:
        """Fingerprints of the classes that this run, or the initial model, trains on."""
        class_index = self.store.get_class_index("train")
        fingerprints = select_class_fingerprints(self.store.fingerprints, class_index)
        if self.initial_model:
            return np.union1d(fingerprints, self.initial_model.fingerprints)
        return fingerprints

    @property
    def source_slug(self) -> str:
        """The source's name up to its first character that is unsafe in a directory name."""
        return re.split(r"[^\w-]", self.store.source)[0] or "data"

    @property
    def default_run_name(self) -> str:
        """`SOURCE-RECIPE-HASH`. Defaults are not hashed, so a new recipe key does not change it."""
        settings = self.recipe.model_dump_json(exclude={"cluster"}, exclude_defaults=True)
        identity = f"{settings} {self.store.data_sha256} {self.provenance.initial_weights_sha256}"
        digest = hashlib.sha256(identity.encode()).hexdigest()
        return f"{self.source_slug}-{self.recipe_name}-{digest[:RUN_HASH_LENGTH]}"

    def create_initial_model(self, seeded_parameters: Parameters) -> Model:
        """Create the run's model at step 0.

        Args:
            seeded_parameters: The network's random initialization from the recipe's seed.

        Returns:
            A model with the initial model's or the backbone's weights, where there are any.
        """
        parameters = seeded_parameters
        if self.initial_model:
            # Adam's moments restart, to match its bias correction at step 0.
            parameters = self.initial_model.parameters._replace(moments=seeded_parameters.moments)
        if self.backbone_weights:
            parameters = self.backbone_weights.insert_into(parameters)
        return Model(
            recipe=self.recipe,
            preprocessing=self.store.preprocessing,
            provenance=self.provenance,
            step=0,
            parameters=parameters,
            fingerprints=self.training_fingerprints,
        )

    def list_differences(self, model: Model) -> list[str]:
        """Compare this plan with the run that produced a model.

        Args:
            model: A final model, or the model of a checkpoint.

        Returns:
            A clause for each difference. It is empty if they are the same run.
        """
        previous = model.provenance
        current = self.provenance
        differences = []
        if not self._has_same_data(model):
            differences.append(
                f"the store was {previous.source} ({previous.data_sha256[:8]}) "
                f"and is now {current.source} ({current.data_sha256[:8]})"
            )
        previous_settings = model.recipe.flatten()
        for key, value in self.recipe.flatten().items():
            # Cluster settings may change on resume, and the data's hash covers data settings.
            if previous_settings[key] != value and not key.startswith(("cluster.", "data.")):
                differences.append(
                    f"{key} was {previous_settings[key]!r:.40} and is now {value!r:.40}"
                )
        if previous.initial_weights_sha256 != current.initial_weights_sha256:
            differences.append("it started from other initial weights")
        return differences

    def _has_same_data(self, model: Model) -> bool:
        if model.provenance.data_sha256 == self.store.data_sha256:
            return True
        if model.provenance.release == __version__:
            return False
        # Another release may preprocess the same images differently, which changes the hash but
        # not the fingerprints. An unfinished run may continue on them.
        is_unfinished = model.step < model.recipe.meta.steps
        if is_unfinished and np.array_equal(model.fingerprints, self.training_fingerprints):
            return True
        return model.provenance.data_sha256 == self.store.legacy_data_sha256


def make_plan(
    data: DataSource | Store,
    recipe: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    init: PathLike | Model | None = None,
    backbone: KerasModel | None = None,
) -> TrainingPlan:
    """Open or build the store, and resolve the recipe for it.

    Args:
        data: A store, a source, a data frame or (inputs, labels).
        recipe: A built-in recipe or a TOML file. Default: the one for the input type.
        overrides: Settings that replace the recipe's, by dotted key.
        init: A model to start from. It fixes the network and the preprocessing.
        backbone: A Keras model that replaces the recipe's network.

    Returns:
        The plan.

    Raises:
        UserError: If the data, the settings and the initial model are invalid or inconsistent.
    """
    initial_model = None if init is None else Model.load(init)
    request = _create_request(recipe, overrides or {}, initial_model, backbone)
    required_spec = initial_model.preprocessing if initial_model else None
    data_config = request.resolve_data_config()
    request.reject_invalid_settings(is_table=_infer_is_table(data, data_config, required_spec))
    store = open_or_build_store(data, data_config, required_spec)

    uses_encoder = store.tokens is not None if data_config.encoder is None else data_config.encoder
    if uses_encoder and not initial_model:
        store = store.with_token_inputs()
        initial_model = Model.load(DEFAULT_MODEL_NAMES["photo"])

    resolved_recipe = request.resolve_for_store(store)
    if initial_model and _has_linear_head(initial_model):
        required_ways = initial_model.recipe.task.ways
        if resolved_recipe.task.ways != required_ways:
            raise UserError(
                f"The --init model's linear head needs task.ways = {required_ways}; "
                f"got {resolved_recipe.task.ways}."
            )
    return TrainingPlan(
        recipe_name=Path(request.get_recipe_name(store.preprocessing)).stem,
        recipe=resolved_recipe,
        store=store,
        initial_model=initial_model,
        custom_modules=_find_custom_modules(resolved_recipe),
        backbone_weights=read_backbone_weights(backbone),
    )


def get_backbone_settings(backbone: KerasModel | None) -> Mapping[str, Any]:
    """Return the `network` settings that describe `backbone`; none if it is None."""
    if backbone is None:
        return {}
    from reptile.backend.custom_backbone import serialize_backbone

    return serialize_backbone(backbone)


def read_backbone_weights(backbone: KerasModel | None) -> BackboneWeights | None:
    """Return a copy of the weights of `backbone`, or None if it is None or not built."""
    if backbone is None or not backbone.built:
        return None
    from reptile.backend.custom_backbone import BackboneWeights

    return BackboneWeights.from_backbone(backbone)


def _create_request(
    recipe: str | Path | None,
    overrides: Mapping[str, Any],
    initial_model: Model | None,
    backbone: KerasModel | None,
) -> RecipeRequest:
    """Add the network settings of the initial model or the backbone to the user's overrides."""
    if initial_model is None:
        return RecipeRequest(recipe, {**overrides, **get_backbone_settings(backbone)})

    user_overrides = collect_user_overrides(recipe, overrides)
    network_overrides = {
        key: value for key, value in user_overrides.items() if key.startswith("network.")
    }
    initial_network = initial_model.recipe.network
    network = initial_model.recipe.with_overrides(network_overrides).network
    comparable_network = network.model_copy(update={"precision": initial_network.precision})
    if backbone is not None or comparable_network != initial_network:
        raise UserError(
            "--init keeps the model's network. Omit the backbone and the network settings "
            "other than network.precision."
        )
    if recipe is None and _has_linear_head(initial_model):
        raise UserError("The --init model has a linear head. Pass its recipe with --recipe.")
    preprocessor = create_preprocessor(initial_model.preprocessing)
    if preprocessor.is_pretrained:
        recipe = recipe or preprocessor.default_recipe
    network_settings = {f"network.{name}": value for name, value in network}
    return RecipeRequest(recipe, {**overrides, **network_settings})


def _infer_is_table(
    data: DataSource | Store, data_config: DataConfig, required_spec: InputSpec | None
) -> bool | None:
    """Return whether `data` is a regression table, without reading it; None for a store."""
    if isinstance(data, Store) or (isinstance(data, str | Path) and is_hdf5_path(data)):
        return None
    return is_regression_source(data, data_config, required_spec.table if required_spec else None)


def _has_linear_head(model: Model) -> bool:
    return model.recipe.network.head == "linear"


def _find_custom_modules(recipe: Recipe) -> tuple[str, ...]:
    if recipe.network.custom is None:
        return ()
    from reptile.backend.custom_backbone import find_custom_layer_modules

    return find_custom_layer_modules(recipe.network.custom)
