import os
import shutil
import zipfile

import numpy as np
import pytest

import reptile
from reptile import EpisodeLoader, Store, UserError
from reptile.data.sources import archives
from reptile.data.sources.synthetic import draw_scribble
from reptile.data.store import MAX_STRING_LENGTH
from tests.support.commands import run_reptile
from tests.support.datasets import make_feature_dataset
from tests.support.images import encode_image, make_photo, write_drawings
from tests.support.shared_data import SHARED_DATA, requires_shared_data


def assert_same_content(store, expected):
    for name in ("inputs", "offsets", "names", "groups", "splits"):
        assert np.array_equal(getattr(store, name), getattr(expected, name)), name


def test_build_reads_zip_with_stray_files_like_its_directory(
    drawing_directory, store, build_store, tmp_path
):
    stray_names = (
        ".DS_Store",
        "alphabet0/class0/Thumbs.db",
        "notes.txt",
        "alphabet0/class0/._1.png",
    )
    with zipfile.ZipFile(tmp_path / "my set.ZIP", "w") as archive:
        for path in drawing_directory.rglob("*.png"):
            name = f"my set/{path.relative_to(drawing_directory).with_suffix('.PNG')}"
            archive.write(path, name.replace("/", "\\"))
            archive.writestr(f"__MACOSX/{name}", b"resource fork")
        for name in stray_names:
            archive.writestr(f"my set/{name}", b"not an image")
    zip_store = build_store(tmp_path / "my set.ZIP")
    assert_same_content(zip_store, store)
    assert "notes.txt" in zip_store.messages[0]


def test_build_keeps_class_names_in_any_script(tmp_path, build_store):
    root = write_drawings(tmp_path / "set")
    for index, name in enumerate(["猫 と 犬", "cafe\u0301", "<b>$x"]):
        (root / f"class{index}").rename(root / name)
    assert build_store(root).names.tolist() == ["<b>$x", "café", "class3", "猫 と 犬"]


def test_build_rejects_overlong_class_name(build_store):
    features, labels = make_feature_dataset(class_count=3, example_count=2)
    names = np.array(["a", "b", "c" * 2000])[labels]
    with pytest.raises(UserError, match=r"class name 'c+'\.\.\. has 2,000 characters.* 512"):
        build_store((features, names))


def test_build_keeps_only_end_of_overlong_path(tmp_path, build_store):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for index, name in enumerate(["a/0.png", "a/1.png", "b/0.png", f"b/{'x' * 5000}.png"]):
            archive.writestr(name, encode_image(draw_scribble(0, 0, index)))
    longest_path = max(build_store(tmp_path / "set.zip").paths, key=len)
    assert len(longest_path) == MAX_STRING_LENGTH
    assert longest_path.endswith("x.png")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("loose.png", "class director"),
        ("class0/old/1.png", "ambiguous"),
        ("class0/a.JXL", "PNG"),
    ],
)
def test_build_names_misplaced_or_unreadable_image(tmp_path, build_store, name, message):
    root = write_drawings(tmp_path / "set")
    (root / name).parent.mkdir(exist_ok=True)
    (root / name).write_bytes(b"?")
    with pytest.raises(UserError, match=message) as error:
        build_store(root)
    assert name in str(error.value)


def test_build_rejects_oversized_archive(tmp_path, build_store, monkeypatch):
    archive = shutil.make_archive(tmp_path / "set", "zip", write_drawings(tmp_path / "set"))
    monkeypatch.setattr(archives, "MAX_ARCHIVE_BYTES", 100)
    with pytest.raises(UserError, match="limit"):
        build_store(archive)


def test_build_rejects_unknown_directory_beside_train(tmp_path, build_store):
    for directory in ("train/a", "train/b", "holdout/a", "holdout/b"):
        (tmp_path / "set" / directory).mkdir(parents=True)
        make_photo(0).save(tmp_path / "set" / directory / "1.png")
    with pytest.raises(UserError, match="training split beside holdout"):
        build_store(tmp_path / "set")


def test_build_reads_every_split_of_npz_and_names_other_arrays(tmp_path, build_store):
    features, labels = make_feature_dataset(class_count=8)
    np.savez(
        tmp_path / "set.npz",
        x_train=features,
        y_train=labels,
        x_dev=features + 1,
        y_dev=labels.astype(float),
        weights=labels,
    )
    store = build_store(tmp_path / "set.npz")
    assert len(store.inputs) == 2 * len(features)
    assert len(store.names) == 8
    assert "Skipped arrays: weights." in store.messages


def test_build_rejects_image_kind_for_features(build_store):
    with pytest.raises(UserError, match="features, not ink images"):
        build_store(make_feature_dataset(), kind="ink")


def test_build_rejects_npz_with_images_and_features(tmp_path, build_store):
    features, labels = make_feature_dataset()
    np.savez(tmp_path / "set.npz", images=features, features=features, labels=labels)
    with pytest.raises(UserError, match="both images and features"):
        build_store(tmp_path / "set.npz")


def test_build_keeps_rows_and_labels_of_compressed_npz(tmp_path, build_store):
    features, labels = make_feature_dataset()
    np.savez_compressed(tmp_path / "rows.npz", X=features, y=labels)
    store = build_store(tmp_path / "rows.npz")
    row_indices = [int(path.removeprefix("x[").removesuffix("]")) for path in store.paths]
    assert (store.inputs == features[row_indices]).all()
    assert (store.names.repeat(12) == labels[row_indices].astype(str)).all()


def test_build_reads_keras_npz_of_drawings(tmp_path, build_store):
    labels = np.arange(16) // 2
    images = np.stack([draw_scribble(0, index // 2, index) for index in range(16)])
    np.savez(
        tmp_path / "keras.npz",
        x_train=images[:12],
        y_train=labels[:12, None],
        x_test=images[12:],
        y_test=labels[12:],
    )
    store = build_store(tmp_path / "keras.npz")
    assert store.preprocessing.kind == "ink"
    assert store.get_class_index("test").names.tolist() == ["6", "7"]


def test_build_rejects_npz_that_needs_pickle(tmp_path, build_store):
    np.savez(tmp_path / "set.npz", x=np.zeros((2, 3)), y=np.array([{}, {}]))
    with pytest.raises(UserError, match=r"pickle|object"):
        build_store(tmp_path / "set.npz")


@pytest.mark.slow
def test_scribbles_are_hard_for_nearest_neighbor_on_pixels(build_store):
    store = build_store("scribbles")
    assert "synthetic" in str(store)
    loader = EpisodeLoader.from_store(
        store, "test", ways=20, shots=1, queries=1, seed=0, episodes=50
    )
    is_correct = []
    for episode in loader:
        differences = episode.query_inputs[:, None] / 255 - episode.support_inputs / 255
        is_correct.append(np.square(differences).sum((2, 3, 4)).argmin(1) == episode.query_labels)
    assert 0.1 < np.mean(is_correct) < 0.6


@pytest.mark.slow
def test_build_omniglot_offline_explains_local_files(tmp_path):
    proxies = dict.fromkeys(("https_proxy", "HTTPS_PROXY", "http_proxy"), "http://127.0.0.1:9")
    overrides = {"TFDS_DATA_DIR": str(tmp_path), "no_proxy": "", "NO_PROXY": ""}
    environment = os.environ | proxies | overrides
    process = run_reptile(
        "build", "omniglot", "-o", tmp_path / "out.h5", expected_status=2, env=environment
    )
    assert "directory of its images or zip" in process.stderr
    # A slow machine also prints progress.
    error_lines = [line for line in process.stderr.splitlines() if not line.endswith("elapsed")]
    assert len(error_lines) == 2


@requires_shared_data
@pytest.mark.slow
def test_build_omniglot_gives_same_store_from_zips_and_tfds(tmp_path, build_store, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(SHARED_DATA / "tfds"))
    zip_store = reptile.build(SHARED_DATA / "omniglot", tmp_path / "zips.h5")
    assert_same_content(build_store("omniglot"), zip_store)
    assert len(Store.open(zip_store.path).inputs) == 32_460
    assert zip_store.describe()["splits"] == {"train": 869, "validation": 95, "test": 659}
