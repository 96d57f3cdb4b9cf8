"""Training objectives: each head's inner-loop loss, and any output layer that it needs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, override

from reptile.backend.layer_factory import LayerFactory, Tensor
from reptile.backend.layers import FeatureScale
from reptile.backend.runtime import keras, tf
from reptile.config import NetworkConfig, Recipe, TaskConfig
from reptile.modeling.heads.gaussian_process import MIN_NOISE_STD
from reptile.sampling.batches import PADDING, QUERY, SUPPORT


@dataclass(frozen=True)
class Objective(ABC):
    """What the inner loop minimizes."""

    network: NetworkConfig
    task: TaskConfig

    TOLERATES_TF32: ClassVar[bool] = True

    def apply_output_layer(self, inputs: Tensor, features: Tensor, factory: LayerFactory) -> Tensor:
        """Append the head's layer, if it has one, to a backbone.

        Args:
            inputs: The network's symbolic input.
            features: The backbone's output, shape (batch, width).
            factory: Creates the layers.

        Returns:
            The network's output, shape (batch, outputs).
        """
        return features

    @abstractmethod
    def compute_loss(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Compute the scalar loss of one batch.

        Args:
            outputs: The network's output, shape (batch, outputs).
            labels: Class indices, shape (batch,); or targets and roles, shape (batch, 2).
        """


class CrossEntropyObjective(Objective):
    """Softmax cross-entropy on a dense layer with one output for each class."""

    @override
    def apply_output_layer(self, inputs: Tensor, features: Tensor, factory: LayerFactory) -> Tensor:
        return factory.apply_dense(features, self.task.ways)

    @override
    def compute_loss(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return _compute_cross_entropy(outputs, labels)


class PrototypicalObjective(Objective):
    """Cross-entropy on each example's scaled cosine to each prototype, left out of its own."""

    @override
    def compute_loss(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return _compute_cross_entropy(self.compute_logits(outputs, labels), labels)

    def compute_logits(self, embeddings: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Compute leave-one-out logits from the Gram matrix, so that the width is paid once.

        For a unit example x in a class whose sum is s, the cosine is x · (s − x) / |s − x|,
        where |s − x|² = s · s − 2 x · s + x · x.

        Args:
            embeddings: Shape (batch, width).
            labels: Class indices, each of which occurs at least twice, shape (batch,).

        Returns:
            Shape (batch, batch // 2). Unused class indices get a large negative value.
        """
        normalized = tf.math.l2_normalize(embeddings, 1)
        gram = tf.matmul(normalized, normalized, transpose_b=True)
        membership = tf.one_hot(labels, labels.shape[0] // 2)  # (batch, classes)
        x_dot_s = gram @ membership
        s_dot_s = tf.reduce_sum(membership * x_dot_s, 0)
        x_dot_x = membership * tf.linalg.diag_part(gram)[:, None]  # 0 outside its own class
        dot_products = x_dot_s - x_dot_x
        squared_norms = s_dot_s - 2 * membership * x_dot_s + x_dot_x
        cosines = dot_products * tf.math.rsqrt(tf.maximum(squared_norms, 1e-6))
        is_used = tf.reduce_any(membership > 0, 0)
        return self.network.scale * tf.where(is_used, cosines, -1e4)


class SquaredErrorObjective(Objective):
    """Mean squared error of one output, over all rows but the padding."""

    @override
    def apply_output_layer(self, inputs: Tensor, features: Tensor, factory: LayerFactory) -> Tensor:
        return factory.apply_dense(features, 1)

    @override
    def compute_loss(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        targets, roles = tf.unstack(labels, axis=1)
        mask = tf.cast(roles != PADDING, tf.float32)
        return tf.reduce_sum(mask * (outputs[:, 0] - targets) ** 2) / tf.reduce_sum(mask)


class GaussianProcessObjective(Objective):
    """Mean negative log likelihood of each query row, given the support rows.

    `GaussianProcessHead` describes the model and the outputs.
    """

    TOLERATES_TF32 = False  # the Cholesky factorization needs all of float32's digits

    # Initial scales, in standard deviations of the target.
    FEATURE_SCALE = 0.1
    INTERCEPT_SCALE = 1.0
    NOISE_SCALE = 0.5

    @override
    def apply_output_layer(self, inputs: Tensor, features: Tensor, factory: LayerFactory) -> Tensor:
        def concatenate_columns(*parts: Tensor) -> Tensor:
            return keras.layers.Concatenate(dtype="float32")(parts)

        def scale_features(x: Tensor) -> Tensor:
            return FeatureScale(self.FEATURE_SCALE)(x)

        ones = 0 * features[:, :1] + 1
        mean_inputs = concatenate_columns(scale_features(features), scale_features(inputs))
        mean = factory.apply_dense(mean_inputs, 1)
        noise_std = FeatureScale(self.NOISE_SCALE)(ones)
        # Tasks may differ in their intercept, and in the effect of each input and hidden unit.
        random_effects = [scale_features(inputs), scale_features(features)]
        intercept = FeatureScale(self.INTERCEPT_SCALE)(ones)
        return concatenate_columns(mean, noise_std, intercept, *random_effects)

    @override
    def compute_loss(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        targets, roles = tf.unstack(labels, axis=1)
        shots = self.task.shots  # the support rows come first, padded to this length
        support_mask = tf.cast(roles[:shots, None] == SUPPORT, tf.float32)
        query_mask = tf.cast(roles[shots:] == QUERY, tf.float32)
        residuals = targets - outputs[:, 0]
        features = outputs[:, 2:]
        noise_variances = outputs[:, 1] ** 2 + MIN_NOISE_STD**2
        support_features = support_mask * features[:shots]
        query_features = features[shots:]

        # With LLᵀ the support's covariance, r its residuals and k a query's covariance with it,
        # the query's mean moves by (L⁻¹k) · (L⁻¹r) and its variance falls by |L⁻¹k|².
        covariance = tf.matmul(support_features, support_features, transpose_b=True)
        diagonal = noise_variances[:shots] + 1e-5 * tf.linalg.diag_part(covariance)  # with jitter
        cholesky = tf.linalg.cholesky(covariance + tf.linalg.diag(diagonal))
        cross_covariance = tf.matmul(support_features, query_features, transpose_b=True)
        right_hand_sides = tf.concat([support_mask * residuals[:shots, None], cross_covariance], 1)
        whitened = tf.linalg.triangular_solve(cholesky, right_hand_sides)
        whitened_residuals = whitened[:, :1]  # (shots, 1)
        whitened_covariance = whitened[:, 1:]  # (shots, queries)

        errors = residuals[shots:] - tf.reduce_sum(whitened_covariance * whitened_residuals, 0)
        prior_variances = tf.reduce_sum(query_features**2, 1)
        posterior_variances = prior_variances - tf.reduce_sum(whitened_covariance**2, 0)
        variances = tf.maximum(posterior_variances, 0) + noise_variances[shots:]
        negative_log_likelihoods = (errors**2 / variances + tf.math.log(variances)) / 2
        return tf.reduce_sum(query_mask * negative_log_likelihoods) / tf.reduce_sum(query_mask)


OBJECTIVES: dict[str, type[Objective]] = {
    "cross_entropy": CrossEntropyObjective,
    "prototypical": PrototypicalObjective,
    "squared_error": SquaredErrorObjective,
    "gaussian_process": GaussianProcessObjective,
}


def create_objective(recipe: Recipe) -> Objective:
    """Create the objective that trains the head of `recipe`."""
    return OBJECTIVES[recipe.network.objective](recipe.network, recipe.task)


def _compute_cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    targets = tf.one_hot(labels, logits.shape[1])
    return -tf.reduce_mean(tf.reduce_sum(targets * tf.nn.log_softmax(logits), 1))
