"""Preprocessors for feature vectors and for the encoded rows of a table."""

import hashlib
from typing import Any, override

import numpy as np

from reptile.config import REGRESSION_BACKBONES, Recipe
from reptile.data.fingerprints import compute_fingerprints
from reptile.data.preprocessors.base import (
    LoadedExample,
    LoadedQuery,
    PreprocessedExample,
    Preprocessor,
    get_settings_without_augmentation,
)
from reptile.system.arrays import Float32Array


class FeaturePreprocessor(Preprocessor):
    """Validates feature vectors and converts them to float32."""

    default_recipe = "features"
    rejects_unsupported_settings = True

    @override
    def load_for_store(self, raw: Any) -> PreprocessedExample:
        features = self._convert_to_features(raw)
        digest = hashlib.sha256(features.tobytes()).digest()
        return PreprocessedExample(features, digest, compute_fingerprints([features])[0])

    @override
    def load_query(self, raw: Any, *, validate: bool, reject_photos: bool) -> LoadedQuery:
        return LoadedQuery(self._convert_to_features(raw), is_valid=True)

    @override
    def _load_raw_example(self, raw: Any) -> LoadedExample:
        features = self._convert_to_features(raw)
        return LoadedExample(features, features.tobytes())

    @override
    def _get_required_settings(self, recipe: Recipe) -> dict[str, Any]:
        settings = get_settings_without_augmentation()
        if recipe.network.backbone not in REGRESSION_BACKBONES:
            settings["network.backbone"] = "mlp"
        return settings

    def _convert_to_features(self, raw: Any) -> Float32Array:
        features = np.asarray(raw)
        if features.shape != self.input_spec.shape or features.dtype.kind not in "buif":
            raise ValueError(
                f"expected a row of {self.input_spec.shape[0]} numbers, "
                f"got shape {features.shape} and dtype {features.dtype}"
            )
        with np.errstate(over="ignore"):
            features = features.astype(np.float32)
        if not np.isfinite(features).all():
            raise ValueError("it has missing or infinite values")
        return features


class TablePreprocessor(FeaturePreprocessor):
    """Handles the rows of a regression table, which `tabular.encoding` has encoded."""

    default_recipe = "table"
    is_table = True

    @override
    def get_data_settings(self) -> dict[str, Any]:
        schema = self.input_spec.table
        assert schema is not None
        columns = {"task": schema.task, "target": schema.target.name, "order": schema.order}
        return super().get_data_settings() | columns

    @override
    def _get_required_settings(self, recipe: Recipe) -> dict[str, Any]:
        settings = super()._get_required_settings(recipe)
        del settings["augment.task_shift"]
        return settings
