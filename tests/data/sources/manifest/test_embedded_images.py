import json
import shutil

import duckdb
import numpy as np
import pytest

import reptile
from reptile import UserError
from reptile.data.sources.file_listing import read_input_bytes
from reptile.data.sources.registry import create_source_directory, open_source
from reptile.data.sources.synthetic import draw_scribble
from tests.data.sources.helpers import list_source
from tests.support.images import encode_image

CLASS_NAMES = ["gamma", "alpha", "beta"]
IMAGES = [encode_image(draw_scribble(0, index % 3, index)) for index in range(9)]
IMAGE_COLUMN = "{'bytes': content, 'path': null::varchar} as image"


def write_shard(path, columns=f"{IMAGE_COLUMN}, id % 3 as label", class_columns=("label",)):
    """Write IMAGES as Hugging Face does. `columns` is SQL over `id` and `content`."""
    features = {name: {"names": CLASS_NAMES, "_type": "ClassLabel"} for name in class_columns}
    metadata = json.dumps({"info": {"features": {"image": {"_type": "Image"}, **features}}})
    path.parent.mkdir(parents=True, exist_ok=True)
    with duckdb.connect() as database:
        database.execute("create table images (id integer, content blob)")
        database.executemany("insert into images values (?, ?)", list(enumerate(IMAGES)))
        database.execute(
            f"copy (select {columns} from images order by id) to '{path}' "
            f"(format parquet, kv_metadata {{huggingface: '{metadata}'}})"
        )
    return path


@pytest.mark.parametrize("form", ["file", "directory", "archive"])
def test_parquet_gives_images_with_class_names(tmp_path, form):
    root = tmp_path / "set [1]"
    sources = {
        "file": write_shard(root / "data" / "train-00000-of-00001.parquet"),
        "directory": root,
        "archive": shutil.make_archive(tmp_path / "set", "zip", root),
    }
    with create_source_directory() as directory:
        examples = open_source(sources[form], directory).examples
        assert [read_input_bytes(example.input) for example in examples] == IMAGES
    assert [example.label for example in examples] == CLASS_NAMES * 3
    assert {example.split for example in examples} == {"train"}


def test_evaluate_accepts_parquet_with_images(tmp_path):
    path = write_shard(tmp_path / "images.parquet")
    assert reptile.evaluate("handwriting", path, ways=3, episodes=2).ways == 3


def test_build_stores_parquet_class_names(tmp_path, build_store):
    store = build_store(write_shard(tmp_path / "images.parquet"))
    assert store.names.tolist() == sorted(CLASS_NAMES)
    assert np.diff(store.offsets).tolist() == [3, 3, 3]


def test_parquet_text_labels_are_read_without_class_names(tmp_path):
    path = write_shard(tmp_path / "a.parquet", "content as image, 'c' || id % 3 as species", ())
    assert [example.label for example in list_source(path).examples] == ["c0", "c1", "c2"] * 3


def test_parquet_withheld_labels_are_skipped(tmp_path):
    write_shard(tmp_path / "train-0.parquet")
    write_shard(tmp_path / "test-0.parquet", f"{IMAGE_COLUMN}, -1 as label")
    source = list_source(tmp_path)
    assert [example.split for example in source.examples] == ["train"] * 9
    assert "Skipped 9 images whose labels are withheld (−1)." in source.messages


@pytest.fixture
def two_label_shard(tmp_path):
    columns = f"{IMAGE_COLUMN}, id % 3 as fine_label, id % 2 as coarse_label"
    return write_shard(tmp_path / "a.parquet", columns, ("fine_label", "coarse_label"))


def test_parquet_error_names_both_label_columns(two_label_shard):
    with pytest.raises(UserError, match=r"\(fine_label, coarse_label\).*--label-column"):
        list_source(two_label_shard)


def test_parquet_label_column_resolves_ambiguity(two_label_shard):
    examples = list_source(two_label_shard, label_column="coarse_label").examples
    assert [example.label for example in examples[:3]] == ["gamma", "alpha", "gamma"]


def test_parquet_error_names_both_image_columns(tmp_path):
    columns = f"{IMAGE_COLUMN}, {{'bytes': content}} as mask, id % 3 as label"
    with pytest.raises(UserError, match=r"\(image, mask\).*--path-column"):
        list_source(write_shard(tmp_path / "a.parquet", columns))


def test_parquet_configurations_are_not_merged(tmp_path):
    for configuration in ("cropped", "full"):
        write_shard(tmp_path / configuration / "train-0.parquet")
    with pytest.raises(UserError, match="may be different datasets"):
        list_source(tmp_path)


def test_parquet_error_names_corrupt_file(tmp_path):
    path = write_shard(tmp_path / "a.parquet")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match=r"Cannot read the table .*a\.parquet"):
        list_source(path)
