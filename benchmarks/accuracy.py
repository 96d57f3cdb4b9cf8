"""Episode accuracy on other inputs: scikit-learn's digits, and pixels as feature vectors."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import reptile
from reptile.evaluation.intervals import compute_mean_interval
from reptile.modeling.heads.prototype import normalize_rows, sum_by_class

DIGIT_PROTOCOLS = [(5, 1), (5, 5), (10, 1), (10, 5)]  # ways and shots
ACCURACY_EPISODES = 2000
CONFIDENCE_EPISODES = 100


def score_digits() -> None:
    """Print the handwriting model's accuracy and mean confidence on scikit-learn's digits."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    classifier = reptile.Classifier("handwriting", adapt=False, quiet=True)
    for ways, shots in DIGIT_PROTOCOLS:
        loader = reptile.EpisodeLoader(digits.images, digits.target, ways, shots, 15, seed=0)
        score = reptile.evaluate("handwriting", loader.take(ACCURACY_EPISODES))
        confidences = []
        for episode in loader.take(CONFIDENCE_EPISODES):
            classifier.fit(episode.support_inputs, episode.support_labels)
            confidences.append(classifier.predict_proba(episode.query_inputs).max(1))
        print(f"{score}; mean confidence {np.mean(confidences):.1%}")


def score_pixel_features(store_path: Path) -> None:
    """Print the accuracy of `features` and of nearest centroid on a store's flattened pixels."""
    image_store = reptile.Store.open(store_path)
    features = np.float32(image_store.inputs).reshape(len(image_store.inputs), -1) / 255
    labels = image_store.names.repeat(np.diff(image_store.offsets))
    with tempfile.TemporaryDirectory() as temporary_directory:
        store = reptile.build((features, labels), Path(temporary_directory, "features.h5"))
        test_classes = store.get_class_index("test")
        for score in reptile.train(store, out=Path(temporary_directory, "run")).held_out:
            # The run's own episodes also exclude the classes that are too small.
            is_eligible = test_classes.sizes >= score.shots + score.queries
            loader = reptile.EpisodeLoader.from_class_index(
                store.inputs,
                test_classes.select_classes(is_eligible),
                split="test",
                ways=score.ways,
                shots=score.shots,
                queries=score.queries,
                episodes=score.episodes,
                seed=0,
            )
            baseline = compute_mean_interval(list(map(_score_nearest_centroid, loader)))
            print(f"{score}; nearest centroid: {baseline.mean:.2%} ± {baseline.ci95:.2%}")


def _score_nearest_centroid(episode: reptile.Episode) -> float:
    class_sums = sum_by_class(normalize_rows(episode.support_inputs), episode.support_labels)
    similarities = episode.query_inputs @ normalize_rows(class_sums).T
    return np.mean(similarities.argmax(1) == episode.query_labels)


def main() -> None:
    """Run one of the two benchmarks."""
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    subparsers = parser.add_subparsers(dest="benchmark", required=True)
    subparsers.add_parser("digits", help=score_digits.__doc__)
    features_parser = subparsers.add_parser("features", help=score_pixel_features.__doc__)
    features_parser.add_argument("store", type=Path, help="a store of images")
    arguments = parser.parse_args()
    if arguments.benchmark == "digits":
        score_digits()
    else:
        score_pixel_features(arguments.store)


if __name__ == "__main__":
    main()
