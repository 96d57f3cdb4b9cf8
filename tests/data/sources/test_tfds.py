import os

import pytest

from tests.support.commands import run_reptile

DATASET_MODULE = """
import numpy as np
import tensorflow_datasets as tfds

class Shapes(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    MANUAL_DOWNLOAD_INSTRUCTIONS = "Request shapes.tar from its authors."
    label = tfds.features.ClassLabel(names=list("abcdef"))

    def _info(self):
        features = {"image": tfds.features.Image(), "label": self.label}
        return self.dataset_info_from_configs(features=tfds.features.FeaturesDict(features))

    def _split_generators(self, manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for index in range(18):
            pixels = np.random.default_rng(index).integers(0, 256, (9, 9, 3), np.uint8)
            yield index, {"image": pixels, "label": index % 6}

class ManualDownload(Shapes):
    def _split_generators(self, manager):
        manager.manual_dir

class MissingDependency(Shapes):
    def _split_generators(self, manager):
        import a_missing_module

class Unlabeled(MissingDependency):
    label = tfds.features.Text()
"""
# Only the child process that prepares the dataset needs it registered.
SITE_CUSTOMIZATION = "import os\nif 'TFDS_RETRY_TRIES' in os.environ:\n    import test_datasets"

pytestmark = pytest.mark.slow


@pytest.fixture
def build_dataset(tmp_path):
    (tmp_path / "test_datasets").mkdir()
    (tmp_path / "test_datasets" / "__init__.py").write_text(DATASET_MODULE)
    (tmp_path / "sitecustomize.py").write_text(SITE_CUSTOMIZATION)
    variables = {"PYTHONPATH": str(tmp_path), "TFDS_DATA_DIR": str(tmp_path / "tfds")}

    def build(name, **options):
        arguments = (f"tfds:{name}", "-o", tmp_path / "out.h5", "--size=9", "--kind=photo")
        return run_reptile("build", *arguments, env=os.environ | variables, **options)

    return build


def test_build_reads_tfds_dataset(build_dataset):
    assert "18 examples (9×9×3 photo) in 6 classes" in build_dataset("shapes").stdout


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("manual_download", "Request shapes.tar"),
        ("missing_dependency", "needs the Python module a_missing_module"),
        ("unlabeled", "one class label each"),  # detected before any download
    ],
)
def test_tfds_error_names_root_cause(build_dataset, name, message):
    assert message in build_dataset(name, expected_status=2).stderr
